"""Checks of settings. Each raises a `ConfigError` that names the setting and the value."""

import difflib
import math
import pkgutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

from bench.common.errors import ConfigError

DEFAULT_MAX_INTEGER = 10_000
MAX_SAMPLE_COUNT = 1000  # Of the copies or neighbors of one part of an attack.


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the entry of `valid_names` nearest to `name`, or ""."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def check_name(category: str, name: str, valid_names: Collection[str]) -> None:
    """Require `name` to be in `valid_names`. `category` is a noun such as "attack"."""
    if name not in valid_names:
        hint = format_suggestion(name.lower(), valid_names)
        listing = f" Valid {category}s: {', '.join(dict.fromkeys(valid_names))}."
        raise ConfigError(f"Unknown {category} {name!r}.{hint or listing}")


def check_settings(owner: str, names: Iterable[object], valid_names: Collection[str]) -> None:
    """Require each of `names` to be one of the `valid_names` of the component `owner`."""
    for name in names:
        if name not in valid_names:
            raise ConfigError(
                f"{owner} has no setting {name!r}.{format_suggestion(str(name), valid_names)} "
                f"Its settings: {', '.join(valid_names) or 'none'}."
            )


def build_named(
    category: str, registry: Mapping[str, str], name_or_class: Any, settings: Mapping[str, Any]
) -> Any:
    """Instantiate a dataclass, or the one of that name in `registry`, with `settings`."""
    if isinstance(name_or_class, str):
        check_name(category, name_or_class, registry)
        name, cls = name_or_class, pkgutil.resolve_name(registry[name_or_class])
    else:
        name, cls = name_or_class.__name__, name_or_class
    check_settings(name, settings, [field.name for field in fields(cls) if field.compare])
    try:
        return cls(**settings)
    except (TypeError, ValueError) as error:  # A user's class may require or reject a setting.
        raise ConfigError(f"{name}: {error}") from error


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Require `value` to be a finite number in [`low`, `high`]."""
    if not isinstance(value, Real) or not low <= float(value) <= high or math.isinf(value):
        bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ConfigError(f"{name} must be a number {bounds}, not {value!r}.")


def check_integer(name: str, value: object, high: int = DEFAULT_MAX_INTEGER) -> None:
    """Require `value` to be an integer in [1, `high`]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= high:
        raise ConfigError(f"{name} must be a whole number from 1 to {high:,}, not {value!r}.")


def check_seed(seed: object) -> None:
    """Require `seed` to be an integer, of any sign and size."""
    if not isinstance(seed, Integral):
        raise ConfigError(f"seed must be an integer, not {seed!r}.")


def check_bool(name: str, value: object) -> None:
    """Require `value` to be a bool."""
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}.")


def check_kernel_size(name: str, size: int) -> None:
    """Require `size` to be an odd integer in [1, 255]."""
    check_integer(name, size, high=255)
    if size % 2 == 0:
        raise ConfigError(f"{name} must be odd, so that the kernel has a center, not {size}.")


def check_pixel_amount(name: str, value: float, maximum: float = 1) -> None:
    """Require `value` to be in [0, `maximum`). A larger one is nearly always meant in 1/255."""
    check_number(name, value)
    if value >= maximum:
        raise ConfigError(f"{name}={value:g} spans all of [0, 1]; did you mean {value:g}/255?")


def validate_unique_names(
    setting: str, names: Iterable[str], remedy: str = "Remove one, or give each its own `name`."
) -> None:
    """Require the `names` in the list `setting` to be distinct."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(f"{setting} has {name} twice. {remedy}")
