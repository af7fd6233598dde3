"""timm models: an id, a directory with timm's config.json, or a weights file."""

from pathlib import Path

import timm

from bench.common.errors import ConfigError
from bench.models.checkpoints import WEIGHTS_SUFFIXES, WeightsFile, read_weights
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec
from bench.models.timm_loading import is_timm_id, load_timm_directory, load_timm_model


def accepts_model(model: str) -> bool:
    path = Path(model).expanduser()
    return is_timm_id(model) or path.exists() or path.suffix.lower() in WEIGHTS_SUFFIXES


def load_model(spec: ModelSpec) -> Classifier:
    """Load `spec.model`. A weights file must state its architecture, or have a config beside it."""
    weights, path = read_weights(spec.weights), Path(spec.model).expanduser()
    if is_timm_id(spec.model):
        return load_timm_model(spec, spec.model, weights)
    if path.is_dir():
        return load_timm_directory(spec, path, weights)
    weights = WeightsFile(path)
    if (path.parent / "config.json").is_file():
        return load_timm_directory(spec, path.parent, weights)
    if (architecture := weights.metadata.architecture) and timm.is_model(architecture):
        return load_timm_model(spec, architecture, weights)
    raise ConfigError(
        f"{path} does not specify its architecture. Use TIMM_ID@{path}, "
        f"torchvision:NAME@{path} or FILE.py:FUNCTION@{path}."
    )
