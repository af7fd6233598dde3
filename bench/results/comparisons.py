"""Comparisons of one attack with its baselines, paired by image."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bench.config.sweeps import SVD_AXES, parse_sweep_point, remove_sweep_axes
from bench.results.intervals import Estimate
from bench.results.seeds import estimate_failure_ratio, estimate_rate_difference
from bench.results.studies import TransferStudy
from bench.results.transfer import (
    TransferRow,
    group_by_cell_and_victim,
    list_black_box_victims,
    stack_by_image,
)

SweepPoint = dict[str, str]


class PairedComparison(NamedTuple):
    """The transfer means of two cells, compared over all images and seeds."""

    reference: TransferRow  # Of the attack that is listed first.
    baseline: TransferRow
    difference: Estimate  # Of the success rates, in percentage points.
    failure_ratio: Estimate  # The first attack's failures, in % of the baseline's.


def iter_paired_comparisons(study: TransferStudy) -> Iterator[PairedComparison]:
    """Compare the cells of `study` that share a source, budget, targeting mode and sweep point.

    The reference is the attack that is listed first, with SVD if it has such a cell: the interval
    would not be valid for an attack that was selected by its result.
    """
    cells, groups = group_by_cell_and_victim(study.records), defaultdict(list)
    for row in study.summary.means:
        # Several runs may give one name to sources that are white-box for different victims.
        victims = tuple(sorted(list_black_box_victims(cells[row.cell])))
        groups[victims, row.source, study.budgets[row.cell], row.targeted].append(row)
    for (victims, *_), rows in groups.items():
        for reference, baseline in _pair_rows(rows):
            successes = stack_by_image(cells[reference.cell], victims, "is_fooled")
            baseline_successes = stack_by_image(cells[baseline.cell], victims, "is_fooled")
            mask = np.ones((len(successes), len(victims)), bool)
            difference = estimate_rate_difference(successes, baseline_successes, mask)
            failure_ratio = estimate_failure_ratio(successes, baseline_successes)
            yield PairedComparison(reference, baseline, difference, failure_ratio)


def _pair_rows(rows: list[TransferRow]) -> Iterator[tuple[TransferRow, TransferRow]]:
    """Pair rows of the first attack with those of each other attack at the same sweep point."""
    rows_by_attack: dict[str, list[TransferRow]] = defaultdict(list)
    for row in rows:
        rows_by_attack[row.attack].append(row)
    first_rows, *other_attacks = rows_by_attack.values()
    svd_sweeps = {remove_sweep_axes(row.sweep, *SVD_AXES) for row in first_rows if row.svd}
    reference_rows = [row for row in first_rows if row.svd or row.sweep not in svd_sweeps]
    references = _get_points(reference_rows)
    for baseline_rows in other_attacks:
        baselines = _get_points(baseline_rows)
        shared_values = _collect_values(references) & _collect_values(baselines)
        for reference, baseline in itertools.product(references, baselines):
            point, baseline_point = references[reference], baselines[baseline]
            # Values that only one attack has, such as its default steps, cannot be matched.
            mismatches = (point.items() ^ baseline_point.items()) & shared_values
            if not any(axis in point and axis in baseline_point for axis, _ in mismatches):
                yield reference, baseline


def _get_points(rows: list[TransferRow]) -> dict[TransferRow, SweepPoint]:
    """Return the swept settings of each of `rows`, which are of one attack."""
    points = {row: parse_sweep_point(row.sweep) for row in rows}
    schedules = {(point.get("steps"), point.get("step_size")) for point in points.values()}
    step_counts = {steps for steps, _ in schedules}
    if 1 < len(step_counts) == len(schedules):  # step_size is derived from steps, as in pgd.
        for point in points.values():
            point.pop("step_size", None)
    return points


def _collect_values(points: dict[TransferRow, SweepPoint]) -> set[tuple[str, str]]:
    return {item for point in points.values() for item in point.items()}
