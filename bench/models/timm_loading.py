"""Load a timm model from an id, a checkpoint or a directory, never with random weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import try_to_load_from_cache
from torch import nn

from attacks.core.images import Size
from bench.common.errors import ConfigError
from bench.models.checkpoint_metadata import (
    CheckpointMetadata,
    attach_metadata,
    find_normalization_tensors,
    parse_timm_config,
)
from bench.models.checkpoints import WEIGHTS_SUFFIXES, MissingWeightsError, WeightsFile
from bench.models.classifier import Classifier
from bench.models.seen_images import SeenImages
from bench.models.spec import ModelSpec, get_preset_layers
from bench.models.user_code import convert_value_errors
from bench.storage.manifest import read_manifest
from bench.storage.store import read_job_name


def is_timm_id(text: str) -> bool:
    """Return whether `text` is a hub id, or a timm architecture with an optional valid tag."""
    if text.startswith(("hf-hub:", "hf_hub:")):
        return True
    architecture, _, tag = text.partition(".")
    if not timm.is_model(architecture):
        return False
    # A directory such as `resnet18/` may hold fine-tuned weights, which the id would not load.
    if Path(text).is_file() or Path(text, "config.json").is_file():
        return False
    return not tag or text in timm.models.get_arch_pretrained_cfgs(architecture)


def get_timm_config(timm_id: str) -> Any:
    """Return the `PretrainedCfg` of `timm_id`, or None if timm has not registered it."""
    return timm.get_pretrained_cfg(timm_id) if timm.is_model(timm_id) else None


def get_size_arguments(timm_id: str, input_size: Size | None) -> dict[str, Any]:
    """Return the `create_model` keywords for `input_size`; only fixed-size networks need any."""
    config = get_timm_config(timm_id)
    return {"img_size": input_size} if input_size and config and config.fixed_input_size else {}


def create_timm_network(timm_id: str, **arguments: Any) -> nn.Module:
    """Return `timm.create_model(timm_id, **arguments)`, or raise `ConfigError`."""
    try:
        return timm.create_model(timm_id, **arguments)
    except Exception as error:  # The hub client, the file formats and timm raise different types.
        reason = str(error).partition("\n")[0]
        message = f"Cannot load {timm_id}: {reason}"
        config = get_timm_config(timm_id)
        if config and config.hf_hub_id and arguments.get("pretrained"):
            raise MissingWeightsError(
                f"{message} (Download model.safetensors from "
                f"https://huggingface.co/{config.hf_hub_id}, and use {timm_id}@FILE.)"
            ) from error
        raise ConfigError(f"{message} (For a local weights file, use TIMM_ID@FILE.)") from error


def wrap_timm_model(spec: ModelSpec, network: Any, arguments: Any) -> Classifier:
    """Add the preprocessing of `network.pretrained_cfg`. `arguments` enter the model's key."""
    config = network.pretrained_cfg
    architecture, class_names = config["architecture"], config.get("label_names")
    with convert_value_errors(spec.name):  # The values may come from a user's config.json.
        return Classifier(
            spec,
            network,
            {"timm": architecture, "arguments": arguments},
            config["mean"],
            config["std"],
            tuple(config["input_size"][-2:]),
            get_preset_layers(architecture),
            [str(name) for name in class_names] if isinstance(class_names, list) else (),
        )


def load_timm_model(spec: ModelSpec, timm_id: str, weights: WeightsFile | None) -> Classifier:
    """Load `timm_id` with `weights`, or with its published weights if that is None."""
    if weights:
        return _load_checkpoint(spec, timm_id, weights)
    config, arguments = get_timm_config(timm_id), get_size_arguments(timm_id, spec.input_size)
    # Cached files are used without a request to the hub, so that a run needs no connection.
    if config and (path := _find_cached_file(config.hf_hub_id, "model.safetensors")):
        arguments["pretrained_cfg_overlay"] = {"file": path, "custom_load": False}
    repository = timm_id.partition(":")[2]
    config_path = _find_cached_file(repository, "config.json")
    if config_path and _find_cached_file(repository, "model.safetensors"):
        timm_id = f"local-dir:{Path(config_path).parent}"
    return wrap_timm_model(spec, create_timm_network(timm_id, pretrained=True, **arguments), None)


def load_timm_directory(
    spec: ModelSpec, directory: Path, weights: WeightsFile | None = None
) -> Classifier:
    """Load `directory/config.json` with `weights`, by default the directory's weights file."""
    weights = weights or WeightsFile(_find_weights_file(directory))
    config_path = directory / "config.json"
    try:
        config = json.loads(config_path.read_bytes())
        architecture = config["architecture"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{config_path} must be a timm JSON config with the key `architecture`. Otherwise use "
            f"TIMM_ID@{weights.path} or FILE.py:FUNCTION."
        ) from error
    network = create_timm_network(f"local-dir:{directory}")
    weights.load_into(network, architecture)
    model = wrap_timm_model(spec, network, config.get("model_args"))
    _attach_training_metadata(model, weights)
    return model


def _load_checkpoint(spec: ModelSpec, timm_id: str, weights: WeightsFile) -> Classifier:
    """The metadata of `weights` or of its `config.json` overrides the defaults of `timm_id`."""
    config = get_timm_config(timm_id)
    class_count = None
    if head := config and config.classifier:
        class_count = weights.count_classes(head if isinstance(head, str) else head[0])
    metadata = _read_adjacent_config(weights, timm_id, class_count) or weights.metadata
    tagged_id = metadata.architecture or ""
    if tagged_id.partition(".")[0] == timm_id and is_timm_id(tagged_id):
        timm_id = tagged_id  # The tag selects the default normalization.
    stem = weights.find_weight(config.first_conv) if config and config.first_conv else None
    if stem is not None and stem.shape[1:2] == (1,):
        metadata = replace(metadata, model_arguments=metadata.model_arguments | {"in_chans": 1})
    input_size = spec.input_size or metadata.preprocessing.get("input_size")
    arguments = metadata.model_arguments | get_size_arguments(timm_id, input_size)
    network: Any = create_timm_network(timm_id, num_classes=class_count, **arguments)
    wrapper_tensors = weights.load_into(network, timm_id)
    preprocessing = find_normalization_tensors(wrapper_tensors) | metadata.preprocessing
    network.pretrained_cfg = network.pretrained_cfg | preprocessing
    model = wrap_timm_model(spec, network, metadata.model_arguments or None)
    model.class_names = model.class_names or metadata.class_names
    model.assumed_settings = spec.find_unspecified_settings(preprocessing)
    _attach_training_metadata(model, weights)
    return model


def _attach_training_metadata(model: Classifier, weights: WeightsFile) -> None:
    """Attach the metadata of `weights`. Release 0.6.0 stored none, so its run directory is read."""
    attach_metadata(model, weights.metadata)
    directory = weights.path.parent
    is_output = weights.path.name == "model.safetensors" and read_job_name(directory) == "train"
    if is_output and not model.seen_images:
        model.seen_images = (SeenImages(run_directory=directory),)
        side_length = read_manifest(directory).get("config", {}).get("image_size")
        model.image_size = (side_length, side_length) if side_length else None


def _read_adjacent_config(
    weights: WeightsFile, timm_id: str, class_count: int | None
) -> CheckpointMetadata | None:
    """Return the `config.json` next to `weights` if it matches `timm_id` and `class_count`."""
    try:
        config = json.loads((weights.path.parent / "config.json").read_bytes())
        if (config["architecture"], config["num_classes"]) == (timm_id.split(".")[0], class_count):
            return parse_timm_config(config)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass  # Other tools also write files named config.json.
    return None


def _find_cached_file(repository: str | None, filename: str) -> str | None:
    if not repository:
        return None
    with convert_value_errors(f"hf-hub:{repository}"):  # The hub client validates the id.
        path = try_to_load_from_cache(repository, filename)
    return path if isinstance(path, str) else None


def _find_weights_file(directory: Path) -> Path:
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in WEIGHTS_SUFFIXES)
    filenames = [path.name for path in paths]
    # The hub stores one set of weights in two formats.
    if len(paths) != 1 and filenames != ["model.safetensors", "pytorch_model.bin"]:
        raise ConfigError(
            f"{directory} must contain exactly one weights file (found: "
            f"{', '.join(filenames) or 'none'}). Otherwise specify the file's path."
        )
    return paths[0]
