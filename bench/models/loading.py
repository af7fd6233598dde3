"""Choose the adapter for the plain model that a `ModelSpec` names."""

from typing import Protocol

import timm

from bench.common.errors import ConfigError
from bench.common.validation import format_suggestion
from bench.config.model_presets import load_model_presets
from bench.models.adapters import exported, onnx, python, torchvision, transformers
from bench.models.adapters import timm as timm_adapter
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec
from defenses.registry import DEFENCE_CLASSES


class Adapter(Protocol):
    """Loads one kind of model. The `Classifier` that it returns states the model's capabilities."""

    def accepts_model(self, model: str) -> bool:
        """Return whether the setting `model` is of this kind, without a request or a download."""

    def load_model(self, spec: ModelSpec) -> Classifier:
        """Load `spec` with its preprocessing, or raise `ConfigError`."""


ADAPTERS: tuple[Adapter, ...] = (python, onnx, exported, transformers, timm_adapter, torchvision)


def load_classifier(spec: ModelSpec) -> Classifier:
    """Load `spec.model` with the first of `ADAPTERS` that accepts it."""
    if not spec.is_plain:
        raise ConfigError(f"{spec.name} is a defence or an ensemble; expected a plain model.")
    if spec.model.endswith(".py"):
        raise ConfigError(f"Name the function that builds the model: {spec.model}:FUNCTION.")
    for adapter in ADAPTERS:
        if adapter.accepts_model(spec.model):
            return adapter.load_model(spec)
    names = [*load_model_presets(), *DEFENCE_CLASSES, *timm.list_models(), *timm.list_pretrained()]
    names += torchvision.list_architectures()
    raise ConfigError(
        f"Model {spec.model!r} is not a timm, torchvision or Hugging Face id, a preset, a "
        f"directory, a file or file.py:function.{format_suggestion(spec.model, names)}"
    )
