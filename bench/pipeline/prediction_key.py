"""The key under which a model's prediction for an image is stored."""

from bench.models.classifier import Classifier
from datamodules.samples import Sample


def get_prediction_key(model: Classifier, sample: Sample) -> str:
    """Return the key of `sample` in the table of `model`. It includes what seeds random draws."""
    parts = [sample.id]
    if model.is_randomized and sample.original:
        parts.append(sample.original.id)
    if model.properties and model.properties.is_randomized:  # A defence's seed is in `model.key`.
        parts.append(str(model.seed))
    return "/".join(parts)
