"""The rows of a training run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EpochRow:
    """The metrics of one epoch. Accuracies are in %."""

    epoch: int
    train_loss: float
    train_accuracy: float  # On the augmented images: shifted, noisy or attacked.
    test_accuracy: float  # Clean, in fp32.
    test_images: int
    seconds: float  # Of training, without evaluation.
