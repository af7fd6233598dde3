"""Tables, plots, HTML and W&B runs. Does not import torch."""
