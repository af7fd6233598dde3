"""The summary of a training run."""

from pathlib import Path
from typing import Any

from bench.reporting.document import Note, Section
from bench.reporting.text import format_estimate
from bench.results.caveats import format_caveats
from bench.results.intervals import compute_wilson_interval
from bench.results.training import EpochRow


def build_training_sections(
    epochs: list[EpochRow], manifest: dict[str, Any], directory: Path
) -> list[Section]:
    """Return the test accuracy of the last of `epochs`, the caveats in `manifest`, and the
    `directory` of the classifier."""
    image_count = epochs[-1].test_images
    correct_count = round(epochs[-1].test_accuracy * image_count / 100)
    accuracy = format_estimate(compute_wilson_interval(correct_count, image_count), ".2f")
    lines = [f"Test accuracy, % of {image_count} images: {accuracy}", *format_caveats([manifest])]
    return [Note(lines), Note([f"Classifier: {directory}"], wrap=False)]
