"""The rows of the SVD paper's Tables 1 and 2."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bench.config.sweeps import SVD_AXES, format_cell_label, remove_sweep_axes
from bench.results.cka import CkaValues, estimate_jackknife_interval
from bench.results.intervals import Estimate

CLEAN_IMAGES_LABEL = "its clean images"


class CellId(NamedTuple):
    """Identifies a cell among those of one source."""

    attack: str
    svd: bool
    sweep: str

    @property
    def title(self) -> str:
        """The label of the cell in tables and captions."""
        return "clean" if self == CLEAN_CELL else format_cell_label(*self)


CLEAN_CELL = CellId("none", False, "")


@dataclass(frozen=True)
class CkaRow:
    """The CKA of one layer of a source, on the images of one cell."""

    source: str
    compared_with: str  # CLEAN_IMAGES_LABEL, or another model on the same images.
    attack: str
    svd: bool
    sweep: str
    layer: str
    images: int
    cka: float | None
    debiased: float | None
    debiased_low: float | None
    debiased_high: float | None
    svd_change: float | None  # Of `debiased`, from the same cell without SVD.
    svd_change_low: float | None
    svd_change_high: float | None


def build_cka_rows(
    source: str, compared_with: str, cells: dict[CellId, dict[str, CkaValues]]
) -> Iterator[CkaRow]:
    """Yield a row of `source` against `compared_with` for each cell and layer of `cells`."""
    for cell, layers in cells.items():
        baseline = cells.get(CellId(cell.attack, False, remove_sweep_axes(cell.sweep, *SVD_AXES)))
        for layer, (biased, debiased) in layers.items():
            change = Estimate()
            if cell.svd and baseline:
                change = estimate_jackknife_interval(debiased - baseline[layer].debiased)
            cka = None if math.isnan(biased) else biased
            metrics = (cka, *estimate_jackknife_interval(debiased), *change)
            yield CkaRow(source, compared_with, *cell, layer, len(debiased) - 1, *metrics)
