"""The architecture, preprocessing and class names that a weights file records."""

import argparse
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from safetensors import safe_open
from torch import Tensor

from attacks.core.images import Size
from bench.models.classifier import Classifier
from bench.models.seen_images import SeenImages
from bench.models.spec import parse_preprocessing

METADATA_KEY = "spillover"  # In the header of a safetensors file that `train` or `detect` wrote.


@dataclass(frozen=True)
class CheckpointMetadata:
    architecture: str | None = None
    # Any of `mean`, `std` and `input_size`, as in a `ModelSpec`.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    model_arguments: dict[str, Any] = field(default_factory=dict)  # For `timm.create_model`.
    class_names: list[str] = field(default_factory=list)
    image_size: Size | None = None  # Training images were resized and center-cropped to this.
    seen_images: str | None = None  # `SeenImages.encoded`


def attach_metadata(model: Classifier, metadata: CheckpointMetadata) -> None:
    """Copy the class names, training image size and seen images of `metadata` to `model`."""
    model.class_names = model.class_names or metadata.class_names
    model.image_size = metadata.image_size
    if metadata.seen_images is not None:
        model.seen_images = (SeenImages(metadata.seen_images),)


def parse_timm_config(config: Mapping[str, Any]) -> CheckpointMetadata:
    """Return the metadata in `config`, the content of a timm `config.json`."""
    return CheckpointMetadata(
        config["architecture"],
        _parse_preprocessing(config.get("pretrained_cfg", config)),
        _filter_model_arguments(config.get("model_args")),
        [str(name) for name in config.get("label_names") or ()],
    )


def read_safetensors_metadata(path: Path) -> CheckpointMetadata:
    """Return the metadata in the header of the file at `path`, which is empty for other writers."""
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(METADATA_KEY)
    if text is None:
        return CheckpointMetadata()
    stored = json.loads(text)
    image_size = _parse_preprocessing({"img_size": stored["image_size"]}).get("input_size")
    return replace(
        parse_timm_config(stored["config"]),
        image_size=image_size,
        seen_images=stored["seen_images"],
    )


def parse_training_checkpoint(checkpoint: Mapping[str, Any]) -> CheckpointMetadata:
    """Parse the `arch` and `args` that timm's training script and its forks put in `checkpoint`."""
    args = checkpoint.get("args")
    args = vars(args) if isinstance(args, argparse.Namespace) else args
    args = args if isinstance(args, Mapping) else {}
    names = (checkpoint.get("arch"), args.get("model"))
    arguments = _filter_model_arguments(args.get("model_kwargs"))
    if isinstance(args.get("gp"), str):
        arguments["global_pool"] = args["gp"]
    architecture = next((name for name in names if isinstance(name, str)), None)
    return CheckpointMetadata(architecture, _parse_preprocessing(args), arguments)


def find_normalization_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the `mean` and `std` among a wrapper's `tensors`, or {} unless each occurs once."""
    values = {}
    for name in ("mean", "std"):
        matches = [
            tensor.flatten().tolist()
            for key, tensor in tensors.items()
            if key.lower().endswith(name) and tensor.numel() == 3 and "running_" not in key
        ]
        if len(matches) != 1:
            return {}
        values[name] = matches[0]
    return parse_preprocessing(values)


def _parse_preprocessing(values: Mapping[str, Any]) -> dict[str, Any]:
    size = values.get("input_size") or values.get("img_size")
    selected = {name: values.get(name) for name in ("mean", "std")}
    selected["input_size"] = size[-2:] if isinstance(size, list | tuple) else size
    return parse_preprocessing(
        {
            name: value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
            for name, value in selected.items()
            if value is not None
        }
    )


def _filter_model_arguments(arguments: Any) -> dict[str, Any]:
    """Drop the parameters of `create_model` itself, with which a file could load other files."""
    reserved = {*inspect.signature(timm.create_model).parameters, "num_classes"}
    items = arguments.items() if isinstance(arguments, Mapping) else ()
    return {name: value for name, value in items if name not in reserved}
