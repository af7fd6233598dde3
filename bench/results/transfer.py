"""The metrics of `transfer` and `score`, computed from the per-image records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from bench.common.arrays import Array
from bench.config.sweeps import SVD_AXES, remove_sweep_axes
from bench.results.intervals import Estimate, get_estimate, to_interval_columns
from bench.results.records import CellName, TransferRecord
from bench.results.seeds import estimate_rate, estimate_rate_difference
from defenses.constants import ABSTAIN

TRANSFER_MEAN = "transfer mean"

RecordsByVictim = dict[str, list[TransferRecord]]  # Each image occurs once per seed.


@dataclass(frozen=True)
class TransferRow:
    """One cell against one victim, or against all but the white-box ones. Rates are in %,
    and are means over the cell's seeds."""

    source: str
    attack: str
    svd: bool
    victim: str
    images: int
    clean_accuracy: float | None
    success_rate: float | None
    success_rate_low: float | None
    success_rate_high: float | None
    success_rate_correct: float | None
    success_rate_correct_low: float | None
    success_rate_correct_high: float | None
    svd_gain: float | None
    svd_gain_low: float | None
    svd_gain_high: float | None
    svd_gain_correct: float | None
    svd_gain_correct_low: float | None
    svd_gain_correct_high: float | None
    ssim: float | None
    gradients: int | None
    seconds: float | None
    white_box: bool
    labels: str
    dead_gradients: int
    linf_levels: int
    precision: str
    svd_layer: str
    resized_back: bool
    victim_resize: str
    images_dir: str
    sweep: str
    targeted: bool
    feature_layer: str
    l2: float | None
    over_budget: int
    clean_abstention_rate: float
    abstention_rate: float
    backbone: str
    defence: str
    published: str
    missing_files: int
    seeds: int
    psnr: float | None
    lpips: float | None

    @property
    def cell(self) -> CellName:
        """The cell of this row."""
        return self.source, self.attack, self.svd, self.sweep

    def get_estimate(self, name: str) -> Estimate:
        """Return the metric `name` with its interval."""
        return get_estimate(self, name)


class TransferSummary(NamedTuple):
    """The rows of results.csv and of means.csv."""

    results: list[TransferRow]
    means: list[TransferRow]


def group_by_cell_and_victim(records: Iterable[TransferRecord]) -> dict[CellName, RecordsByVictim]:
    """Group `records`. Cells and victims are in order of first occurrence."""
    cells: dict[CellName, RecordsByVictim] = defaultdict(lambda: defaultdict(list))
    for record in records:
        cells[record.cell][record.victim].append(record)
    return cells


def list_black_box_victims(cell: RecordsByVictim) -> list[str]:
    """Return the victims that the transfer mean of `cell` averages."""
    return [victim for victim, records in cell.items() if not records[0].white_box]


def stack_by_image(cell: RecordsByVictim, victims: Sequence[str], attribute: str) -> Array:
    """Return `attribute` of the records of `cell` as (images, seeds, victims) floats.

    The images are sorted by name, so that the arrays of two cells are paired.
    """
    columns = [sorted(cell[victim], key=lambda record: record.image) for victim in victims]
    values = [[getattr(record, attribute) for record in column] for column in columns]
    image_count = len({record.image for record in columns[0]})
    return np.array(values, dtype=np.float64).T.reshape(image_count, -1, len(victims))


def summarize_records(records: Iterable[TransferRecord]) -> TransferSummary:
    """Return a row for each cell and victim of `records`, and each cell's transfer mean."""
    cells = group_by_cell_and_victim(records)
    summary = TransferSummary([], [])
    for (source, attack, svd, sweep), cell in cells.items():
        baseline_name = source, attack, False, remove_sweep_axes(sweep, *SVD_AXES)
        baseline = cells.get(baseline_name) if svd else None
        summary.results.extend(_build_row(victim, [victim], cell, baseline) for victim in cell)
        if victims := list_black_box_victims(cell):
            summary.means.append(_build_row(TRANSFER_MEAN, victims, cell, baseline))
    return summary


def _build_row(
    name: str, victims: list[str], cell: RecordsByVictim, baseline: RecordsByVictim | None
) -> TransferRow:
    """Return the row `name` of `cell` over `victims`. `baseline` is the same cell without SVD."""
    records = cell[victims[0]]
    first, is_mean = records[0], name == TRANSFER_MEAN
    fooled = stack_by_image(cell, victims, "is_fooled")
    correct = stack_by_image(cell, victims, "is_correct").all(1)
    baseline_fooled = stack_by_image(baseline, victims, "is_fooled") if baseline else None
    image_count, seed_count, _ = fooled.shape
    estimates: dict[str, Any] = {}
    for suffix, mask in (("", np.ones_like(correct)), ("_correct", correct)):
        rate, gain = estimate_rate(fooled, mask), Estimate()
        if baseline_fooled is not None:
            gain = estimate_rate_difference(fooled, baseline_fooled, mask)
        estimates |= to_interval_columns(f"success_rate{suffix}", rate)
        estimates |= to_interval_columns(f"svd_gain{suffix}", gain)
    clean_abstention_rate, abstention_rate = (
        100 * float((stack_by_image(cell, victims, attribute) == ABSTAIN).mean())
        for attribute in ("clean_prediction", "adversarial_prediction")
    )
    gradients = _compute_mean([record.gradients for record in records])
    seconds = _compute_mean([record.seconds for record in records])
    distances = [record.l2 for record in records if record.l2 is not None]
    return TransferRow(
        source=first.source,
        attack=first.attack,
        svd=first.svd,
        victim=name,
        images=image_count,
        seeds=seed_count,
        clean_accuracy=100 * float(correct.mean()) if first.labelled else None,
        ssim=_compute_mean([record.ssim for record in records if record.ssim is not None]),
        psnr=_compute_mean([record.psnr for record in records if record.linf_levels]),
        lpips=_compute_mean([record.lpips for record in records if record.file]),
        gradients=None if gradients is None else round(gradients),
        seconds=None if seconds is None else seconds * image_count,
        white_box=first.white_box,
        labels="data set" if first.labelled else "clean prediction",
        dead_gradients=len({record.image for record in records if record.dead_gradient}),
        linf_levels=max(record.linf_levels for record in records),
        precision=_join_unique(record.precision for record in records),
        svd_layer=first.svd_layer,
        resized_back=any(record.resized_back for record in records),
        victim_resize=_join_unique(
            record.victim_resize for victim in victims for record in cell[victim]
        ),
        images_dir=_join_unique(record.images_dir for record in records),
        sweep=first.sweep,
        targeted=first.target is not None,
        feature_layer=first.feature_layer,
        l2=max(distances) if len(distances) == len(records) else None,
        over_budget=sum(record.over_budget for record in records),
        missing_files=sum(not record.file for record in records),
        clean_abstention_rate=clean_abstention_rate,
        abstention_rate=abstention_rate,
        backbone="" if is_mean else first.backbone,
        defence="" if is_mean else first.defence,
        published="" if is_mean else first.published,
        **estimates,
    )


def _compute_mean(values: list[Any]) -> float | None:
    """Return the mean of `values`, or None if there are none or one of them is None."""
    return fmean(values) if values and None not in values else None


def _join_unique(values: Iterable[str]) -> str:
    return " ".join(sorted(set(values) - {""}))
