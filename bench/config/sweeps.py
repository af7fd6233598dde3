"""A cell's point in a sweep, as the text of the `sweep` column: "eps=8/255 svd_beta=0.3"."""

import re
from collections.abc import Mapping

ATTACK_AXES = ("eps", "steps", "step_size", "max_gradients", "seed")
SVD_AXES = ("svd_layer", "svd_beta", "svd_top_k")


def format_sweep_point(point: Mapping[str, object]) -> str:
    """Return the `sweep` text of `point`, which maps setting names to values."""
    return " ".join(f"{axis}={value}" for axis, value in point.items())


def parse_sweep_point(text: str) -> dict[str, str]:
    """Return the values in the `sweep` text `text`, by setting name."""
    return dict(re.findall(r"(\w+)=(.*?)(?= \w+=|$)", text))


def remove_sweep_axes(text: str, *axes: str) -> str:
    """Return the `sweep` text `text` without the settings `axes`."""
    return format_sweep_point(
        {axis: value for axis, value in parse_sweep_point(text).items() if axis not in axes}
    )


def format_cell_label(attack: str, svd: bool, sweep: str = "") -> str:
    """Return the label of a cell in tables, plots and captions, as "ti-dim with SVD eps=8/255"."""
    return f"{attack} with SVD {sweep}".rstrip() if svd else f"{attack} {sweep}".rstrip()
