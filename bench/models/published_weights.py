"""Recognize a timm or torchvision model that still holds its published weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision
from huggingface_hub import try_to_load_from_cache
from torch import nn

from bench.models.checkpoint_metadata import CheckpointMetadata, parse_timm_config
from bench.models.checkpoints import WeightsFile
from bench.models.classifier import compute_tensor_digest


def is_library_model(module: nn.Module) -> bool:
    """Return whether `module` is a complete timm or torchvision model, which does not normalize."""
    cls = type(module)
    if cls.__module__.startswith("timm.models."):
        return hasattr(module, "pretrained_cfg")
    return cls.__module__.startswith("torchvision.models.") and hasattr(
        torchvision.models, cls.__name__
    )


def find_published_metadata(network: nn.Module) -> CheckpointMetadata | None:
    """Return the preprocessing published with the weights of the library model `network`.

    The architecture is insufficient, since users train it on any pixel range. So every
    parameter must occur in a published file. Only local caches are read.
    """
    for path, metadata in _iter_cached_weights(network):
        if path.is_file():
            published_digests = {
                compute_tensor_digest([tensor.flatten()])
                for tensor in WeightsFile(path).tensors.values()
            }
            if all(
                compute_tensor_digest([tensor.flatten()]) in published_digests
                for tensor in network.parameters()
            ):
                return metadata
    return None


def get_torchvision_preprocessing(weights: Any) -> dict[str, Any]:
    """Return the `mean`, `std` and `input_size` of `weights`, a member of a `WeightsEnum`."""
    transform = weights.transforms()
    return {
        "mean": transform.mean,
        "std": transform.std,
        "input_size": (transform.crop_size[0],) * 2,
    }


def _iter_cached_weights(network: Any) -> Iterator[tuple[Path, CheckpointMetadata]]:
    checkpoint_directory = Path(torch.hub.get_dir(), "checkpoints")
    if config := getattr(network, "pretrained_cfg", None):
        paths: list[Any] = [checkpoint_directory / Path(config.get("url") or "").name]
        for filename in ("model.safetensors", "pytorch_model.bin"):
            if repository := config.get("hf_hub_id"):
                paths.append(try_to_load_from_cache(repository, filename))
            if config.get("source") == "local-dir":
                paths.append(Path(config["file"], filename))
        metadata = parse_timm_config(config)
        yield from ((Path(path), metadata) for path in paths if isinstance(path, str | Path))
        return
    for name in torchvision.models.list_models(torchvision.models):
        if torchvision.models.get_model_builder(name).__module__ == type(network).__module__:
            for weights in torchvision.models.get_model_weights(name):
                preprocessing = get_torchvision_preprocessing(weights)
                path = checkpoint_directory / Path(weights.url).name
                yield path, CheckpointMetadata(preprocessing=preprocessing)
