"""Parse the entries of the `attacks` setting, and expand swept settings."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attacks.entries import PART_BASES
from attacks.foreign.libraries import is_library_reference
from attacks.foreign.loops import create_loop
from attacks.registry import ATTACK_NAMES
from bench.common.errors import ConfigError
from bench.common.objects import is_object_reference
from bench.common.validation import validate_unique_names
from bench.config.schema import AttackGridConfig
from bench.config.values import parse_budget, parse_named_entry, parse_pixel_amount
from bench.models.user_code import derive_keyed_class, is_user_code_reference, load_definition

MAX_CELL_COUNT = 10_000
RUN_LEVEL_SETTINGS = {
    "svd_layer",
    "svd_beta",
    "svd_top_k",
    "input_size",
    "precision",
    "chunk_size",
    "compile",
}


def parse_attack(entry: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the label, the parts (names or users' code) and the settings of an attack `entry`."""
    settings = parse_named_entry(entry)
    name, parts = settings.pop("name", None), settings.pop("parts", None)
    if name is None and not parts:
        raise ConfigError(f"The attack entry {entry} needs a `name` or `parts`.")
    if not parts:
        parts = name = "+".join(
            part if is_user_code_reference(part) or is_library_reference(part) else part.lower()
            for part in str(name).split("+")
        )
    elif str(name).lower() in ATTACK_NAMES:
        # Tables would label it as the built-in attack.
        raise ConfigError(
            f"name={name} is a built-in attack. Give the entry with parts={parts} another name."
        )
    part_names = list(map(str, parts)) if isinstance(parts, list) else str(parts).split("+")
    if invalid_keys := settings.keys() & RUN_LEVEL_SETTINGS:
        raise ConfigError(
            f"The attack entry {entry} cannot set {min(invalid_keys)}: "
            "set it for the whole run or for a model."
        )
    for key, value in settings.items():
        if is_object_reference(value):
            raise ConfigError(
                f"The setting {key}={value} of an attack must be a plain value. Bind an object to "
                "the attack with functools.partial."
            )
    resolved_parts = [
        _load_user_part(part) if is_user_code_reference(part) else part for part in part_names
    ]
    return str(name or "+".join(part_names)), resolved_parts, settings


def _load_user_part(reference: str) -> Any:
    """Return the part class or the foreign loop that `reference` names."""
    definition, code_digest = load_definition(reference)
    if isinstance(definition, type) and issubclass(definition, PART_BASES):
        return derive_keyed_class(reference, definition, code_digest, PART_BASES)
    return create_loop(definition, code_digest)


def validate_sweep(config: AttackGridConfig, axes: Sequence[str], cells_per_point: int) -> None:
    """Raise ConfigError if the sweep over `axes` has too many cells, or repeats a value."""
    cell_count = cells_per_point * math.prod(len(getattr(config, axis)) or 1 for axis in axes)
    if cell_count > MAX_CELL_COUNT:
        raise ConfigError(
            f"The sweep has {cell_count:,} combinations, over the limit of {MAX_CELL_COUNT:,}."
        )
    for axis in axes:
        validate_unique_names(axis, map(str, getattr(config, axis)), "Remove the duplicate.")


def iter_sweep_points(
    config: AttackGridConfig, axes: Iterable[str]
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each combination of the `axes` that `config` sets, and its multi-valued subset."""
    values_by_axis = {axis: getattr(config, axis) for axis in axes if getattr(config, axis)}
    swept_axes = [axis for axis, values in values_by_axis.items() if len(values) > 1]
    for combination in itertools.product(*values_by_axis.values()):
        point = dict(zip(values_by_axis, combination, strict=True))
        yield point, {axis: point[axis] for axis in swept_axes}


def parse_fraction_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with each eps, step_size, sigma and string such as "8/255" as a float."""
    norm = str(settings.get("norm")).lower()
    return {key: _parse_value(key, value, norm) for key, value in settings.items()}


def _parse_value(key: str, value: Any, norm: str) -> Any:
    if isinstance(value, dict):
        return parse_fraction_values(value)
    if key in ("eps", "step_size") and isinstance(value, str):
        return parse_budget(key, value, norm)
    if isinstance(value, str) and (key == "sigma" or re.fullmatch(r"[\d.]+/255", value)):
        return parse_pixel_amount(key, value)
    return value
