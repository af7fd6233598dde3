"""Parsers of setting values."""

import math
from fractions import Fraction
from typing import Any

from bench.common.errors import ConfigError
from bench.common.validation import check_pixel_amount


def parse_pixel_amount(name: str, value: object, maximum: float = 1) -> float:
    """Parse the setting `name`, written as 0.03 or 16/255, into a number in [0, `maximum`)."""
    try:
        numerator, _, denominator = str(value).partition("/")
        amount = float(Fraction(float(numerator)) / Fraction(float(denominator or 1)))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ConfigError(f"{name}={value} is not a number or a fraction such as 16/255.") from None
    if amount < 0:
        raise ConfigError(f"{name}={value} is negative; it must be at least 0.")
    check_pixel_amount(name, amount, maximum)
    return amount


def parse_budget(name: str, value: object, norm: str) -> float:
    """Parse a budget in `norm`. An L2 budget covers the whole image, so it may exceed 1."""
    return parse_pixel_amount(name, value, math.inf if norm == "l2" else 1)


def parse_named_entry(entry: Any, key: str = "name") -> dict[str, Any]:
    """Return a new dict for `entry`, which is a mapping or else the value of `key`."""
    return (
        {str(k): value for k, value in entry.items()} if isinstance(entry, dict) else {key: entry}
    )
