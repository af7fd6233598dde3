"""The data of charts, independent of the library that draws them."""

from typing import NamedTuple

from bench.config.sweeps import format_cell_label
from bench.results.intervals import Estimate

SUCCESS_RATE_LABEL = "success rate over all images, %"
BUDGET_AXES = {"linf": (255, "eps, in units of 1/255"), "l2": (1, "eps, L2 norm")}  # Scale, label.

Point = tuple[float, Estimate]


class Series(NamedTuple):
    name: str
    points: list[Point]
    svd: bool | None = None  # None if SVD fusion does not apply.
    sweep: str = ""
    has_intervals: bool = False  # And markers.

    @property
    def label(self) -> str:
        return format_cell_label(self.name, bool(self.svd), self.sweep)

    @property
    def group_label(self) -> str:
        """The label shared by the series with and without SVD."""
        return format_cell_label(self.name, False, self.sweep)


class Chart(NamedTuple):
    key: str  # Of the W&B panel.
    title: str
    x_label: str  # "quantity" or "quantity, unit".
    y_label: str
    series: list[Series]
    is_scatter: bool = False
    is_log_x: bool = False


class GainChart(NamedTuple):
    """The SVD gain of each cell of `source` on `victim`, by cell label."""

    source: str
    victim: str
    gains: dict[str, Estimate]
    attacks: dict[str, str]  # Which select the colors.

    @property
    def title(self) -> str:
        return f"From {self.source}: paired gain in {self.victim}"
