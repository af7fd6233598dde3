"""Parse and validate the model entries of a config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from attacks.core.logits import OUTPUT_KINDS
from bench.common.errors import ConfigError
from bench.common.validation import check_integer, check_number, check_settings
from bench.config.model_presets import load_model_presets
from bench.config.values import parse_named_entry
from bench.models.user_code import is_user_code_reference
from defenses.registry import DEFENCE_CLASSES

PRESET_LAYER_KEYS = ("svd", "feature")
MAX_ENSEMBLE_SIZE = 32
SORTED_CLASS_ORDER = "sorted"
SCREEN_DEFENCE = "screen"  # Its model is a run directory of `spillover detect`.


@dataclass(frozen=True)
class ModelSpec:
    """A model entry. Every field except `members` is also a key of the config mapping."""

    model: str  # What one of `bench.models.adapters` accepts.
    name: str
    weights: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    input_size: tuple[int, int] | None = None
    label_offset: int = 0
    svd_layer: str | None = None
    feature_layer: str | None = None
    output: str | None = None  # One of OUTPUT_KINDS; None infers it from a probe.
    output_key: str | int | None = None  # Selects the class scores among several outputs.
    class_names: tuple[str, ...] | None = None  # By class index.
    class_order: str | None = None  # "sorted": the class names are the data's sorted directories.
    # Its `name` and settings. If `model` is that name, the defence has its published backbone.
    defence: dict[str, Any] | None = field(default=None, hash=False)
    members: tuple["ModelSpec", ...] = ()  # Of an ensemble.

    @property
    def is_plain(self) -> bool:
        """Whether this is a single model without a defence."""
        return not self.defence and not self.members

    @property
    def plain_name(self) -> str:
        """`MODEL[@WEIGHTS]`, without any defence."""
        return f"{self.model}@{self.weights}" if self.weights else self.model

    def find_unspecified_settings(self, preprocessing: Mapping[str, Any]) -> set[str]:
        """Return those of "mean" and "input_size" that neither this nor `preprocessing` sets."""
        values = {"mean": self.mean or self.std, "input_size": self.input_size}
        return {name for name, value in values.items() if not value and name not in preprocessing}


def get_preset_layers(architecture: str) -> dict[str, str]:
    """Return the `svd` and `feature` layer names of the preset for `architecture`, if any."""
    presets = load_model_presets().values()
    matches = (preset for preset in presets if preset["model"].startswith(f"{architecture}."))
    return {key: layer for key, layer in next(matches, {}).items() if key in PRESET_LAYER_KEYS}


def parse_model(entry: Any) -> ModelSpec:
    """Parse `entry`: `[DEFENCE+]MODEL[@WEIGHTS]`, a mapping of fields, or an ensemble's list."""
    if isinstance(entry, list):
        return _build_ensemble_spec([parse_model(member) for member in entry])
    values = parse_named_entry(entry, "model")
    check_settings("A model", values, [field.name for field in fields(ModelSpec)][:-1])
    values = _parse_defence({key: value for key, value in values.items() if value is not None})
    if "model" not in values:
        raise ConfigError(f"The model entry {entry} lacks the required key `model`.")
    for key in values.keys() & {"model", "name", "weights", "svd_layer", "feature_layer"}:
        values[key] = str(values[key])
    if match := re.fullmatch(r"(.+\.py:\w+|(?:torchvision:)?[\w.-]+)@(.+)", values["model"]):
        values["model"], values["weights"] = match.groups()
    model = load_model_presets().get(values["model"].lower(), values)["model"]
    name = f"{model}@{values['weights']}" if "weights" in values else model
    if "defence" in values:
        name = _format_defended_name(values["defence"], name)
    values = {"name": name} | values | {"model": model}
    values |= parse_preprocessing(values)
    for key, choices in (("output", OUTPUT_KINDS), ("class_order", (SORTED_CLASS_ORDER,))):
        if key in values:
            values[key] = str(values[key]).lower()
            if values[key] not in choices:
                raise ConfigError(f"{key} must be {' or '.join(choices)}, not {values[key]!r}.")
    if "class_names" in values:
        if not isinstance(values["class_names"], list | tuple):
            raise ConfigError(f"class_names must be a list, not {values['class_names']!r}.")
        values["class_names"] = tuple(map(str, values["class_names"]))
    if not isinstance(values.get("label_offset", 0), int):
        raise ConfigError(f"label_offset must be an integer, not {values['label_offset']!r}.")
    if not isinstance(values.get("output_key", 0), str | int):
        raise ConfigError(f"output_key must be a name or an index, not {values['output_key']!r}.")
    return ModelSpec(**values)


def parse_preprocessing(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries `mean`, `std` and `input_size` of `values` as validated tuples."""
    parsed = {}
    for key in values.keys() & {"mean", "std"}:
        is_single = isinstance(values[key], list | tuple) and len(values[key]) == 1
        parsed[key] = _broadcast_value(key, values[key][0] if is_single else values[key], 3)
        for number in parsed[key]:
            check_number(f"{key} (of pixels in [0, 1])", number, 1e-6 if key == "std" else 0, 1)
    if "input_size" in values:
        parsed["input_size"] = _broadcast_value("input_size", values["input_size"], 2)
        for side_length in parsed["input_size"]:
            check_integer("input_size", side_length, high=8000)
    return parsed


def _build_ensemble_spec(members: list[ModelSpec]) -> ModelSpec:
    check_integer("The number of models in an ensemble", len(members), high=MAX_ENSEMBLE_SIZE)
    for member in members:
        if not member.is_plain:
            raise ConfigError(
                f"An ensemble takes plain models, without defences or ensembles, not {member.name}."
            )
    if len(offsets := {member.label_offset for member in members}) > 1:
        raise ConfigError(
            f"An ensemble's models must have one label_offset, not {sorted(offsets)}."
        )
    name = "+".join(member.name for member in members)
    return ModelSpec(name, name, label_offset=members[0].label_offset, members=tuple(members))


def _parse_defence(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with any `DEFENCE+` prefix of `model` moved to the mapping `defence`."""
    text = str(values.get("model", ""))
    prefix, _, backbone = text.partition("+")
    needs_backbone = prefix.lower() == SCREEN_DEFENCE or is_user_code_reference(prefix)
    is_defence = prefix.lower() in DEFENCE_CLASSES or (needs_backbone and backbone)
    if is_defence and not Path(text).exists():
        if "defence" in values:
            raise ConfigError(
                f"model={text} already includes a defence; remove defence={values['defence']}."
            )
        del values["model"]
        values["defence"] = prefix
        if backbone:
            values["model"] = backbone
    if "defence" not in values:
        return values
    defence = parse_named_entry(values["defence"])
    if "name" not in defence:
        raise ConfigError(f"The defence {defence} lacks the required key `name`.")
    name = defence["name"] = str(defence["name"])
    if not is_user_code_reference(name):
        name = defence["name"] = name.lower()
        model_keys = values.keys() - {"defence", "name", "label_offset"}
        if model_keys and "model" not in values:
            raise ConfigError(f"{min(model_keys)} requires `model`, which the {name} entry lacks.")
        values.setdefault("model", name)
    return values | {"defence": defence}


def _format_defended_name(defence: dict[str, Any], model: str) -> str:
    """Return `DEFENCE[(SETTINGS)][+MODEL]`. Only the published configuration has neither suffix."""
    name = defence["name"]
    if model == name == "nips-r3":
        return f"{name}(approximate)"
    settings = ",".join(f"{key}={value}" for key, value in defence.items() if key != "name")
    label = f"{name}({settings})" if settings else name
    return label if model == name else f"{label}+{model}"


def _broadcast_value(name: str, value: Any, length: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * length
    if len(values) != length:
        raise ConfigError(f"{name} must be a number or a list of {length} numbers, not {value}.")
    return values
