"""Constants shared with modules that must not import torch."""

ABSTAIN = -1  # The predicted class of a defence that abstains.
