"""Read weights files without executing code, and load them strictly."""

import argparse
import copy
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bench.common.errors import ConfigError
from bench.models.checkpoint_metadata import (
    CheckpointMetadata,
    parse_training_checkpoint,
    read_safetensors_metadata,
)
from bench.models.npy import read_npy

WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
# EMA weights come first, as in timm, whose training script reports their accuracy.
STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
AUXILIARY_HEAD_PREFIXES = ("AuxLogits.", "aux_logits.", "aux1.", "aux2.")  # Used in training only.
PICKLED_OBJECTS_MESSAGE = (
    "{} contains Python objects, and loading those can run code. "
    "Save only the weights: torch.save(model.state_dict(), FILE)."
)
LEGACY_FORMAT_MESSAGE = (
    "{} has the format of PyTorch before 1.6, which cannot be loaded without the risk of running "
    "code. If you trust it, convert it: torch.save(torch.load(FILE, weights_only=False), NEW_FILE)."
)


class MissingWeightsError(ConfigError):
    """Published weights are unavailable. With `skip_missing`, a run continues without the model."""


class WeightsFile:
    """The `tensors` and `metadata` of the safetensors, .npy or torch checkpoint at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        checkpoint = _read_checkpoint(path)
        candidates = (checkpoint.get(key) for key in STATE_DICT_KEYS)
        state = next((value for value in candidates if isinstance(value, Mapping)), checkpoint)
        self.tensors = {
            str(key).replace("_orig_mod.", ""): value  # `torch.compile` adds it at any depth.
            for key, value in state.items()
            if isinstance(value, Tensor)
        }
        if not self.tensors:
            if any(isinstance(value, _Placeholder) for value in state.values()):
                raise ConfigError(PICKLED_OBJECTS_MESSAGE.format(path))
            raise ConfigError(f"{path} contains no state dict.")
        self.metadata = _read_metadata(path, checkpoint)

    def with_tensors(self, tensors: dict[str, Tensor]) -> "WeightsFile":
        """Return a copy whose state dict is `tensors`, typically the same values under new keys."""
        weights = copy.copy(self)
        weights.tensors = tensors
        return weights

    def count_classes(self, head_name: str) -> int | None:
        """Return the output size of the layer `head_name`, or None if the file lacks that layer."""
        weight = self.find_weight(head_name)
        return None if weight is None else len(weight)

    def find_weight(self, layer_name: str) -> Tensor | None:
        """Return the weight of the layer `layer_name` below any prefix, if the file has it."""
        keys = [key for key in self.tensors if f".{key}".endswith(f".{layer_name}.weight")]
        return self.tensors[min(keys, key=len)] if keys else None

    def load_into(self, network: nn.Module, model_name: str) -> dict[str, Tensor]:
        """Load the tensors into `network`, or raise a `ConfigError` that names `model_name`.

        The key prefix of a wrapper such as DataParallel or a LightningModule is removed. Return
        the tensors outside that prefix.
        """
        expected = {
            key: value
            for key, value in network.state_dict().items()
            if not key.endswith("num_batches_tracked")
        }
        prefix = self._find_prefix(list(expected), model_name)
        actual = {
            key.removeprefix(prefix): value
            for key, value in self.tensors.items()
            if key.startswith(prefix) and not key.endswith("num_batches_tracked")
        }
        mismatches = {
            "missing": [key for key in expected if key not in actual],
            "unexpected": [
                key
                for key in actual
                if key not in expected and not key.startswith(AUXILIARY_HEAD_PREFIXES)
            ],
            "of the wrong shape": [
                key
                for key in expected
                if key in actual and actual[key].shape != expected[key].shape
            ],
        }
        if summary := ", ".join(
            f"{len(keys)} {reason} (such as {keys[0]})"
            for reason, keys in mismatches.items()
            if keys
        ):
            raise ConfigError(f"{self.path} does not match {model_name}. Tensors: {summary}.")
        state = network.state_dict()  # With the layers' versions, which MNASNet requires.
        state.update(actual)
        network.load_state_dict(state, strict=False)
        return {key: value for key, value in self.tensors.items() if not key.startswith(prefix)}

    def _find_prefix(self, expected_keys: list[str], model_name: str) -> str:
        first_key = next(iter(expected_keys), "")
        prefixes = [
            key.removesuffix(first_key)
            for key in self.tensors
            if f".{key}".endswith(f".{first_key}")
        ]
        complete_prefixes = [
            prefix
            for prefix in prefixes
            if all(prefix + key in self.tensors for key in expected_keys)
        ]
        if len(complete_prefixes) > 1:
            raise ConfigError(
                f"{self.path} contains several copies of {model_name}, under the prefixes "
                f"{complete_prefixes}; expected one."
            )
        return next(iter(complete_prefixes or prefixes), "")


def read_weights(filename: str | None) -> WeightsFile | None:
    """Return the file that the setting `weights` names, if it is set."""
    return WeightsFile(Path(filename).expanduser()) if filename else None


class _Placeholder:
    """Replaces a pickled object, such as a path among a LightningModule's hyperparameters."""

    def __new__(cls, *_: Any) -> "_Placeholder":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def _list_safe_globals(path: Path) -> list[Any]:
    """Map the globals that `path` names to `_Placeholder`, so that none is imported or called."""
    is_zip = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    placeholders = [(_Placeholder, name) for name in names if name != "argparse.Namespace"]
    return [argparse.Namespace, *placeholders]


def _has_legacy_format(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _read_metadata(path: Path, checkpoint: Mapping[str, Any]) -> CheckpointMetadata:
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors_metadata(path)
        return parse_training_checkpoint(checkpoint)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(
            f"{path} has invalid metadata: {error} Save only the state dict, and set mean, std "
            "and input_size."
        ) from error


def _read_checkpoint(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise ConfigError(f"There is no weights file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".npy":
            return read_npy(path)
        with torch.serialization.safe_globals(_list_safe_globals(path)):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The exception type depends on how the file is corrupt.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ConfigError(PICKLED_OBJECTS_MESSAGE.format(path)) from error
        if _has_legacy_format(path):
            raise ConfigError(LEGACY_FORMAT_MESSAGE.format(path)) from error
        raise ConfigError(
            f"{path} ({path.stat().st_size:,} bytes) is not a weights file, or is truncated."
        ) from error
    if isinstance(checkpoint, _Placeholder):
        raise ConfigError(PICKLED_OBJECTS_MESSAGE.format(path))
    if not isinstance(checkpoint, Mapping):
        raise ConfigError(f"{path} contains no state dict.")
    return checkpoint
