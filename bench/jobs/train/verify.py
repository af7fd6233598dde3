"""Check that a trained classifier, loaded from its files, has the accuracy that was reported."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.common.errors import ConfigError
from bench.models.predictor import Predictor
from bench.models.spec import ModelSpec
from bench.models.timm_loading import load_timm_directory
from bench.storage.files import to_bytes
from datamodules.train import LabeledImageDataset

BATCH_SIZE = 256
IMAGES_PER_TOLERATED_CHANGE = 1000  # Rounding can decide a tie differently in another process.


def verify_saved_accuracy(
    files: Mapping[str, bytes | str],
    test: LabeledImageDataset,
    reported_accuracy: float,
    device: torch.device,
    scratch_directory: Path,
) -> None:
    """Raise ConfigError unless the model in `files` scores `reported_accuracy` % on `test`."""
    with TemporaryDirectory(dir=scratch_directory) as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(to_bytes(content))
        model = load_timm_directory(ModelSpec(directory, "The saved model"), Path(directory))
    model.to(device).validate({test.samples[0].size})
    predictor, correct_count = Predictor(model), 0
    predictor.prepare(len(test), test.samples[0].size)
    for indices in torch.arange(len(test)).split(BATCH_SIZE):
        images, labels = test[indices.tolist()]
        correct_count += int((torch.tensor(predictor.predict_classes(images)) == labels).sum())
    reported_count = round(reported_accuracy * len(test) / 100)
    if abs(correct_count - reported_count) > len(test) // IMAGES_PER_TOLERATED_CHANGE:
        raise ConfigError(
            f"Training reported a test accuracy of {reported_accuracy:.2f}%, but the saved model "
            f"scores {100 * correct_count / len(test):.2f}% when loaded again, so it was not "
            f"published. The checkpoint remains in {scratch_directory}."
        )
