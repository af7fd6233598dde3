"""Per-image records and the statistics computed from them. Does not import torch."""
