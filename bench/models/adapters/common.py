"""What several adapters need: optional packages, model files and ImageNet's class names."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo

from bench.common.errors import ConfigError
from bench.models.spec import ModelSpec

MIN_MATCHING_NAME_COUNT = 900  # Of ImageNet's 1,000.


def import_extra(module_name: str, extra: str, spec: ModelSpec) -> Any:
    """Return the module `module_name`, which the optional dependency group `extra` installs."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError(
            f"{spec.name} needs {module_name} ({error}). "
            f"Install it with: pip install 'spillover[{extra}]'"
        ) from error


def reject_weights(spec: ModelSpec) -> None:
    """Raise `ConfigError` if `spec`, a model that includes its weights, sets `weights`."""
    if spec.weights:
        raise ConfigError(f"{spec.model} includes its weights; remove weights={spec.weights}.")


def get_model_file(spec: ModelSpec) -> Path:
    """Return the path of `spec.model`, a file that holds a graph and its weights."""
    reject_weights(spec)
    if not (path := Path(spec.model).expanduser()).is_file():
        raise ConfigError(f"There is no model file {path}.")
    return path


def standardize_class_names(names: Sequence[str]) -> list[str]:
    """Return `names`, in one spelling if they are ImageNet's: models are matched by class name."""
    imagenet = ImageNetInfo("imagenet-1k").label_descriptions()
    assert isinstance(imagenet, list)
    match_count = sum(
        name.partition(",")[0].casefold() in description.casefold()
        for name, description in zip(names, imagenet, strict=False)
    )
    is_imagenet = len(names) == len(imagenet) and match_count >= MIN_MATCHING_NAME_COUNT
    return imagenet if is_imagenet else list(names)
