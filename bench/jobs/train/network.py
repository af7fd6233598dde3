"""The network that training starts from."""

import logging
import math
from dataclasses import replace
from typing import Any, NamedTuple

import timm
import torch

from bench.common.errors import ConfigError
from bench.config.schema import TrainConfig
from bench.models.classifier import Classifier
from bench.models.loading import load_classifier
from bench.models.spec import ModelSpec, parse_model
from bench.models.timm_loading import (
    get_size_arguments,
    get_timm_config,
    is_timm_id,
    wrap_timm_model,
)
from bench.models.user_code import is_user_code_reference

log = logging.getLogger(__name__)

INPUT_SIZE_MULTIPLE = 32


class InitialModel(NamedTuple):
    model: Classifier
    origin: str  # The key of the pretrained model, or else the name of the architecture.
    has_new_head: bool  # Whether a randomly initialized head sits on pretrained layers.


def build_initial_model(
    config: TrainConfig, class_names: list[str], image_side: int
) -> InitialModel:
    """Return `config.model` with a head for `class_names`, and by default an input size that suits
    images of `image_side` pixels."""
    spec = parse_model(config.model)
    if is_user_code_reference(spec.model) or spec.model.startswith(("hf-hub:", "hf_hub:")):
        raise ConfigError(
            f"`train` takes a timm id or a classifier's directory, not model={spec.model}."
        )
    is_timm = is_timm_id(spec.model)
    pretrained = config.pretrained
    if pretrained is None:
        pretrained = not is_timm or "." in spec.model or bool(spec.weights)
    if not pretrained and (spec.weights or not is_timm):
        raise ConfigError(f"pretrained=false needs a timm id, not model={config.model}.")
    side = config.input_size
    if not side and is_timm:
        side = _choose_input_side(spec, image_side, pretrained)
    spec = replace(spec, input_size=(side, side) if side else None)
    log.info("%s %s.", "Fine-tuning" if pretrained else "From scratch:", spec.name)
    build = _load_pretrained_model if pretrained else _create_untrained_model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)  # torch.manual_seed would seed every GPU.
        initial_model = build(spec, class_names)
    initial_model.model.class_names = class_names
    return initial_model


def _choose_input_side(spec: ModelSpec, image_side: int, pretrained: bool) -> int:
    """Pretrained weights gain accuracy from upsampled images, but the cost grows with the area."""
    timm_config = get_timm_config(spec.model)
    native_side = timm_config.input_size[-1] if timm_config else 224
    side = 2 * image_side if pretrained else image_side
    return min(native_side, INPUT_SIZE_MULTIPLE * math.ceil(side / INPUT_SIZE_MULTIPLE))


def _load_pretrained_model(spec: ModelSpec, class_names: list[str]) -> InitialModel:
    model = load_classifier(spec)
    network: Any = model.network
    if "timm" not in model.facts["definition"]:
        raise ConfigError(f"`train` takes a timm id or a timm directory, not model={spec.model}.")
    if has_new_head := model.class_names != class_names:
        network.reset_classifier(len(class_names))
    return InitialModel(model.eval(), model.key, has_new_head)


def _create_untrained_model(spec: ModelSpec, class_names: list[str]) -> InitialModel:
    arguments = get_size_arguments(spec.model, spec.input_size)
    network = timm.create_model(spec.model, num_classes=len(class_names), **arguments)
    return InitialModel(wrap_timm_model(spec, network, None), spec.model, has_new_head=False)
