"""Parse an entry of the setting `expect`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common.errors import ConfigError
from bench.common.validation import check_name

GAIN_METRICS = ("svd_gain", "svd_gain_correct")
METRICS = (
    *("success_rate", "success_rate_correct", "clean_accuracy", *GAIN_METRICS),
    *("robust_accuracy", "robust_accuracy_8bit"),
    *("auc", "tpr_at_5_fpr", "false_alarms_at_5", "adaptive_success"),
)
SIDES = ("at_most", "at_least")
SELECTORS = ("source", "attack", "svd", "sweep", "victim", "detector", "model", "eps")
DEFAULT_MARGIN = 5.0  # Percentage points. No sample can show that a metric is no worse at all.


@dataclass(frozen=True)
class Expectation:
    figure: str  # The metric, under the name of its setting.
    side: str
    bound: float  # Of the metric, or of its difference from the stored run's.
    stored: Path | None
    where: dict[str, str]
    accepted_flags: tuple[str, ...]  # These do not prevent a pass.

    @property
    def text(self) -> str:
        bound = f"{self.stored} {self.bound:+g}" if self.stored else f"{self.bound:g}"
        return f"{self.figure} {self.side.replace('_', ' ')} {bound}"


def parse_expectation(entry: Any) -> list[Expectation]:
    """Return an expectation for each side that the mapping `entry` bounds."""
    if not isinstance(entry, dict) or "figure" not in entry or not entry.keys() & SIDES:
        raise ConfigError(
            f"expect: {entry} needs a figure and at_most or at_least, with a space after each "
            "colon, as in {figure: success_rate, at_most: 30}."
        )
    for key in entry:
        check_name("expect key", str(key), ("figure", "margin", "accept", *SIDES, *SELECTORS))
    metric = str(entry["figure"]).lower()
    if metric not in METRICS:
        raise ConfigError(f"expect: figure is one of {', '.join(METRICS)}, not {metric}.")
    selectors = {
        key: str(value).lower() if key == "svd" else str(value)
        for key, value in entry.items()
        if key in SELECTORS
    }
    sides = [side for side in SIDES if side in entry]
    accepted = entry.get("accept", [])
    flags = tuple(map(str, accepted if isinstance(accepted, list) else [accepted]))
    return [
        Expectation(metric, side, *_parse_bound(entry, metric, side), selectors, flags)
        for side in sides
    ]


def _parse_bound(entry: dict[str, Any], metric: str, side: str) -> tuple[float, Path | None]:
    bound, is_gain = _parse_percentage(entry[side]), metric in GAIN_METRICS
    if bound is None and isinstance(entry[side], str):
        if is_gain:
            raise ConfigError(f"expect: {metric} takes a number, not the run {entry[side]}.")
        margin = _parse_percentage(entry.get("margin", DEFAULT_MARGIN))
        if margin is None or not 0 <= margin <= 100:
            raise ConfigError(f"expect: margin is in points, from 0 to 100, not {entry['margin']}.")
        return margin if side == "at_most" else -margin, Path(entry[side]).expanduser()
    if bound is None or not (-100 if is_gain else 0) <= bound <= 100:
        raise ConfigError(f"expect: {side} is a percentage or a run directory, not {entry[side]}.")
    # Read as a percentage, a fraction would always pass.
    if side == "at_least" and 0 < bound < 1 and not is_gain:
        raise ConfigError(f"expect: {metric} is in %. Did you mean {side}: {100 * bound:g}?")
    return bound, None


def _parse_percentage(value: Any) -> float | None:
    try:
        number = float(str(value).removesuffix("%"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
