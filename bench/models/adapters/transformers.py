"""Hugging Face image classifiers, from a hub id or a directory, without remote code or pickles."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from PIL import Image
from torch import Tensor, nn

from bench.common.errors import ConfigError, SpilloverError
from bench.models.adapters.common import import_extra, reject_weights, standardize_class_names
from bench.models.checkpoints import WEIGHTS_SUFFIXES, MissingWeightsError, WeightsFile
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHTS_PATTERN = "model*.safetensors"
HUB_FILES = ["config.json", "preprocessor_config.json", "processor_config.json", WEIGHTS_PATTERN]
# With these, a config makes transformers fetch kernels or other models, or import other packages.
UNSAFE_KEY = re.compile(r"_implementation|^quantization_config$|^backbone$|^configuration_files$")
BUILT_IN_IMPLEMENTATIONS = (None, False, True, "eager", "sdpa")
# These do not affect the logits.
DESCRIPTIVE_KEYS = {"id2label", "label2id", "transformers_version", "_name_or_path"}


class TransformersNetwork(nn.Module):
    """Maps normalized pixels to the logits of `model`. `is_bgr` reverses the channel order."""

    def __init__(self, model: nn.Module, is_bgr: bool) -> None:
        super().__init__()
        self.model, self._is_bgr = model, is_bgr

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.flip(1) if self._is_bgr else pixels
        return self.model(pixel_values=pixels, return_dict=True).logits


def accepts_model(model: str) -> bool:
    path = Path(model).expanduser()
    if path.exists():
        config = _read_config(path)
        return "model_type" in config and "architecture" not in config
    # A mistyped local path is not sent to the hub.
    is_local = path.parent.is_dir() or path.suffix.lower() in WEIGHTS_SUFFIXES
    return bool(HUB_ID.fullmatch(model)) and not is_local


def load_model(spec: ModelSpec) -> Classifier:
    """Load `spec.model` with its class names and its processor's size and normalization."""
    reject_weights(spec)
    transformers = import_extra("transformers", "huggingface", spec)
    directory = Path(spec.model).expanduser()
    if not directory.is_dir():
        directory = _download_snapshot(spec.model)
    settings = _read_config(directory)
    _check_config(spec, settings)
    try:
        network = _load_network(transformers, spec, directory)
        channel_count = getattr(network.config, "num_channels", 3)
        preprocessing, is_bgr = _load_preprocessing(transformers, spec, directory, channel_count)
    except SpilloverError:
        raise
    except Exception as error:  # transformers raises many types for an invalid config.
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load {spec.name}: {type(error).__name__}: {reason}") from error
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    has_names = names != [f"LABEL_{index}" for index in range(len(names))] and len(names) > 1
    definition = {key: value for key, value in settings.items() if key not in DESCRIPTIVE_KEYS}
    return Classifier(
        spec,
        TransformersNetwork(network, is_bgr),
        {"transformers": definition, "bgr": is_bgr},
        class_names=standardize_class_names(names) if has_names else (),
        **preprocessing,
    )


def _read_config(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _download_snapshot(repository: str) -> Path:
    """Return the directory of `repository` in the hub's cache. A complete one needs no request."""
    try:
        filenames = "config.json", "preprocessor_config.json", "model.safetensors"
        paths = [try_to_load_from_cache(repository, filename) for filename in filenames]
        if all(isinstance(path, str) for path in paths):
            return Path(str(paths[0])).parent
        return Path(snapshot_download(repository, allow_patterns=HUB_FILES))
    except Exception as error:  # The hub client raises the types of its HTTP library too.
        reason = str(error).partition("\n")[0]
        raise MissingWeightsError(
            f"{repository} is not a local directory, and cannot be downloaded from "
            f"huggingface.co: {reason}"
        ) from error


def _check_config(spec: ModelSpec, settings: dict[str, Any]) -> None:
    if "architecture" in settings or settings.get("model_type") == "timm_wrapper":
        raise ConfigError(f"{spec.model} is a timm model. Use hf-hub:{spec.model}.")
    for key, value in _iter_settings(settings):
        if UNSAFE_KEY.search(key) and value not in BUILT_IN_IMPLEMENTATIONS:
            raise ConfigError(
                f"The config.json of {spec.model} sets {key}={value!r}, which can load other code. "
                "Remove it, or load the model in a function and use FILE.py:FUNCTION."
            )


def _iter_settings(settings: Any) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items() if isinstance(settings, dict) else ():
        yield key, value
        yield from _iter_settings(value)


def _load_network(transformers: Any, spec: ModelSpec, directory: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ConfigError(f"{spec.model} is a {config.model_type} model, not an image classifier.")
    if not (paths := sorted(directory.glob(WEIGHTS_PATTERN))):
        raise ConfigError(
            f"{spec.model} has no model.safetensors, and pickled weights are not read. "
            "Save it again with save_pretrained."
        )
    classes = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    classes = classes if isinstance(classes, tuple) else (classes,)  # DeiT has two heads.
    names = config.architectures or ()
    model_class = next((cls for cls in classes if cls.__name__ in names), classes[0])
    # Tensors instead of the directory, whose index or adapter config could name any other file.
    tensors = {key: value for path in paths for key, value in WeightsFile(path).tensors.items()}
    with redirect_stderr(io.StringIO()):  # Its progress bar ignores `progress=False`.
        network, report = model_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if "num_batches" not in key):
        raise ConfigError(
            f"{spec.model} is not a trained image classifier: its weights lack {len(missing)} "
            f"tensors of {model_class.__name__}, such as {missing[0]}."
        )
    return network


def _load_preprocessing(
    transformers: Any, spec: ModelSpec, directory: Path, channel_count: int
) -> tuple[dict[str, Any], bool]:
    """Return the processor's `mean`, `std` and `input_size`, and whether it outputs BGR.

    They are measured on constant images, since each processor has its own settings for them.
    """
    if not any(directory.glob("*processor_config.json")):
        if spec.mean and spec.std:
            return {}, False
        raise ConfigError(
            f"{spec.model} has no preprocessor_config.json. Save its image processor there, or "
            "set mean, std and input_size."
        )
    processor = transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)

    def process_color(color: str, side_length: int = 256) -> Tensor:
        image = Image.new("L" if channel_count == 1 else "RGB", (side_length,) * 2, color)
        return processor(images=image, return_tensors="pt")["pixel_values"][0].double()

    outputs = torch.stack([process_color(color) for color in ("black", "white", "red")])
    # The center, since a processor may pad.
    black, white, red = outputs[..., outputs.shape[2] // 2, outputs.shape[3] // 2]
    is_bgr = bool(((red - black) / (white - black)).argmax() == 2)
    statistics = {"mean": black / (black - white), "std": 1 / (white - black)}
    preprocessing: dict[str, Any] = {
        # Rounded, so that the key does not depend on the processor's rounding errors.
        name: [round(value, 6) + 0.0 for value in values.tolist()][:: -1 if is_bgr else 1]
        for name, values in statistics.items()
    }
    sizes = {tuple(process_color("black", side_length).shape[1:]) for side_length in (256, 320)}
    return preprocessing | {"input_size": sizes.pop() if len(sizes) == 1 else None}, is_bgr
