"""torchvision classifiers, with the preprocessing that is published with their weights."""

from typing import Any

import timm
import torch
from torch import nn
from torchvision import models

from bench.common.errors import ConfigError
from bench.common.validation import format_suggestion
from bench.models.adapters.common import standardize_class_names
from bench.models.checkpoints import MissingWeightsError, WeightsFile, read_weights
from bench.models.classifier import Classifier
from bench.models.published_weights import get_torchvision_preprocessing
from bench.models.spec import ModelSpec

PREFIX = "torchvision:"
# What torchvision sets when it loads published weights, and so what fine-tuned ones expect.
INCEPTION_ARGUMENTS = {"transform_input": True, "aux_logits": False, "init_weights": False}


def list_architectures() -> list[str]:
    """Return the names of torchvision's float classifiers."""
    return models.list_models(models)


def accepts_model(model: str) -> bool:
    name = model.partition(".")[0]
    return model.startswith(PREFIX) or (name in list_architectures() and not timm.is_model(name))


def load_model(spec: ModelSpec) -> Classifier:
    """Load `[torchvision:]NAME[.TAG]` with its published weights, or with `spec.weights`."""
    name, _, tag = spec.model.removeprefix(PREFIX).partition(".")
    published = _find_published_weights(name, tag)
    preprocessing = get_torchvision_preprocessing(published)
    if weights := read_weights(spec.weights):
        preprocessing |= weights.metadata.preprocessing
        input_size = spec.input_size or preprocessing["input_size"]
        network, class_names = _load_checkpoint(name, weights, input_size[0]), []
    else:
        network = _load_published_network(spec, name, published)
        class_names = standardize_class_names(published.meta["categories"])
    definition = {"torchvision": name}
    model = Classifier(spec, network, definition, class_names=class_names, **preprocessing)
    if weights:
        model.assumed_settings = spec.find_unspecified_settings(weights.metadata.preprocessing)
    return model


def _find_published_weights(name: str, tag: str) -> Any:
    if name not in (names := list_architectures()):
        raise ConfigError(
            f"torchvision has no classifier {name!r}.{format_suggestion(name, names)}"
        )
    by_tag = models.get_model_weights(name).__members__
    if (weights := by_tag.get(tag.upper() or "DEFAULT")) is None:
        raise ConfigError(f"{name} has no weights {tag!r}: expected one of {', '.join(by_tag)}.")
    return weights


def _load_published_network(spec: ModelSpec, name: str, weights: Any) -> nn.Module:
    try:
        # `get_model` unpickles the cached file without restrictions, so it is checked first.
        weights.get_state_dict(check_hash=True, weights_only=True)
        return models.get_model(name, weights=weights)
    except Exception as error:  # The download and the file format raise different types.
        reason = str(error).partition("\n")[0]
        raise MissingWeightsError(
            f"Cannot load {spec.model}: {reason} (Download {weights.url} into "
            f"{torch.hub.get_dir()}/checkpoints.)"
        ) from error


def _load_checkpoint(name: str, weights: WeightsFile, side_length: int) -> nn.Module:
    arguments: dict[str, Any] = {"image_size": side_length} if name.startswith("vit_") else {}
    if name in ("inception_v3", "googlenet"):
        arguments |= INCEPTION_ARGUMENTS
    try:
        network = models.get_model(name, **arguments)
    except AssertionError as error:  # A ViT's input size is not a multiple of its patch size.
        raise ConfigError(f"Invalid input_size={side_length} for {name}: {error}") from error
    head_name = next(reversed(network.state_dict())).rpartition(".")[0]
    if (class_count := weights.count_classes(head_name)) not in (None, 1000):
        network = models.get_model(name, num_classes=class_count, **arguments)
    weights.load_into(network, PREFIX + name)
    return network
