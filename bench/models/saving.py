"""Serialize a timm classifier to files that `load_classifier` and timm's `local-dir:` both read."""

import json

import safetensors.torch

from bench.models.checkpoint_metadata import METADATA_KEY
from bench.models.classifier import Classifier
from bench.models.timm_loading import get_size_arguments


def can_save(model: Classifier) -> bool:
    """Return whether `model` is from timm and has no hub config, whose arguments would be lost."""
    return "timm" in model.facts["definition"] and not model.spec.model.startswith("hf")


def serialize_classifier(model: Classifier) -> dict[str, bytes | str]:
    """Return the files of `model` by name, in write order: config.json marks completion."""
    definition, size = model.facts["definition"], model.network_size
    assert size
    arguments = (definition["arguments"] or {}) | get_size_arguments(definition["timm"], size)
    config = {
        "architecture": definition["timm"],
        "num_classes": model.network.num_classes,
        "label_names": model.class_names or None,
        "model_args": arguments or None,
        "pretrained_cfg": {
            "input_size": [3, *size],
            "mean": model.facts["mean"],
            "std": model.facts["std"],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
        },
    }
    tensors = {
        name: tensor.detach().cpu().contiguous().clone()
        for name, tensor in model.network.state_dict().items()
    }
    # In the weights file, so that a copy of that file alone is still a complete model.
    metadata = {
        "config": config,
        "image_size": model.image_size,
        "seen_images": "".join(seen.encoded for seen in model.seen_images),
    }
    return {
        "model.safetensors": safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(metadata)}),
        "config.json": json.dumps(config, indent=2),
    }
