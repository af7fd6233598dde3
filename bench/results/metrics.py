"""A study's metrics in the uniform representation that expectations are checked against."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bench.common.arrays import Array
from bench.config.expectations import GAIN_METRICS
from bench.results.detection_records import group_by_attack_and_model, group_by_detector_and_attack
from bench.results.evaluation import count_flagged_failures, group_by_model_and_eps
from bench.results.flags import DEAD_GRADIENT, get_gradient_flags
from bench.results.intervals import (
    Estimate,
    Z,
    compute_auc_influence,
    estimate_auc,
    estimate_proportion,
)
from bench.results.paired_protocol import get_adaptive_masks, get_pair_mask
from bench.results.seeds import compute_rate_terms, widen_for_seeds
from bench.results.stored_cells import BudgetSpec
from bench.results.studies import DetectionStudy, EvaluationStudy, Study, TransferStudy
from bench.results.transfer import (
    TRANSFER_MEAN,
    RecordsByVictim,
    TransferRow,
    group_by_cell_and_victim,
    list_black_box_victims,
    stack_by_image,
)

SUCCESS_METRICS = ("success_rate", "success_rate_correct")
DETECTOR_METRICS = ("auc", "tpr_at_5_fpr", "false_alarms_at_5", "adaptive_success")
EVALUATION_ATTRIBUTES = {  # The attribute of an `EvaluationRecord` that each metric averages.
    "clean_accuracy": "is_correct",
    "robust_accuracy": "is_robust",
    "robust_accuracy_8bit": "is_robust_8bit",
    "success_rate": "is_fooled",
}

InfluenceValues = dict[str, float]  # Each image's term of the sampling error, in percentage points.


class MetricEstimate(NamedTuple):
    """One metric of one cell, victim or detector, which `selectors` identifies."""

    selectors: dict[str, str]
    estimate: Estimate
    influence: InfluenceValues
    budget: BudgetSpec | None = None
    # The change in points if the flagged failures of the attack were successes, by their flags.
    flagged_failures: Mapping[frozenset[str], float] = {}
    flags: Sequence[str] = ()  # Why the gradient of the attacked model is unreliable throughout.
    seed_terms: Sequence[Array] = ()  # The `terms` of `widen_for_seeds`.


def list_metric_estimates(study: Study, metric: str) -> list[MetricEstimate]:
    """Return one estimate of `metric` for each combination of selectors in `study`."""
    if isinstance(study, TransferStudy):
        estimates = _iter_transfer_estimates(study, metric)
    elif isinstance(study, EvaluationStudy):
        estimates = _iter_evaluation_estimates(study, metric)
    elif metric in (*SUCCESS_METRICS, "clean_accuracy"):
        estimates = _iter_attack_estimates(study, metric)
    elif metric in DETECTOR_METRICS:
        estimates = _iter_detector_estimates(study, metric)
    else:
        return []
    return list({tuple(estimate.selectors.items()): estimate for estimate in estimates}.values())


def estimate_difference(new: MetricEstimate, old: MetricEstimate) -> Estimate:
    """Return `new` minus `old`, paired on the images that both have.

    As in `estimate_mean_rate`, half an image is added at each extreme.
    """
    if new.estimate.value is None or old.estimate.value is None:
        return Estimate()
    variance = sum(
        (new.influence.get(image, 0) - old.influence.get(image, 0)) ** 2
        for image in new.influence.keys() | old.influence.keys()
    )
    image_count = min(len(new.influence), len(old.influence))
    half_width = Z * math.sqrt(variance + (100 / image_count) ** 2)
    value = new.estimate.value - old.estimate.value
    terms = [*new.seed_terms, *(-term for term in old.seed_terms)]
    return widen_for_seeds(Estimate(value, value - half_width, value + half_width), terms)


def _estimate_rate(images: Iterable[str], flags: Array) -> tuple[Estimate, InfluenceValues]:
    estimate = estimate_proportion(flags)
    influence = (100 * flags - (estimate.value or 0)) / max(len(flags), 1)
    return estimate, dict(zip(images, influence.tolist(), strict=True))


def _iter_evaluation_estimates(study: EvaluationStudy, metric: str) -> Iterator[MetricEstimate]:
    if metric not in EVALUATION_ATTRIBUTES:
        return
    for row, records in zip(study.rows, group_by_model_and_eps(study.records), strict=True):
        values = np.array([getattr(record, EVALUATION_ATTRIBUTES[metric]) for record in records])
        rate = _estimate_rate((record.image for record in records), values)
        if metric != "clean_accuracy":
            selectors = {"model": row.model, "eps": row.budget.text.removesuffix(" (L2)")}
            is_success = metric == "success_rate"
            failures = count_flagged_failures(
                itertools.compress(records, values != is_success), records
            )
            points = (100 if is_success else -100) / len(records)
            changes = {flags: points * count for flags, count in failures.items()}
            yield MetricEstimate(selectors, *rate, row.budget, changes)
        elif row.clean_accuracy is not None:
            yield MetricEstimate({"model": row.model}, *rate)


def _iter_transfer_estimates(study: TransferStudy, metric: str) -> Iterator[MetricEstimate]:
    cells = group_by_cell_and_victim(study.records)
    for row in study.rows:
        cell, is_mean = cells[row.cell], row.victim == TRANSFER_MEAN
        selectors = {"source": row.source, "attack": row.attack, "svd": str(row.svd).lower()}
        selectors |= {"sweep": row.sweep, "victim": row.victim}
        flags = get_gradient_flags(study.runs, row.source, row.white_box)
        if metric == "clean_accuracy" and not is_mean and row.clean_accuracy is not None:
            correct = {record.image: record.is_correct for record in cell[row.victim]}
            rate = _estimate_rate(correct, np.array(list(correct.values())))
            yield MetricEstimate({"victim": row.victim}, *rate)
        elif metric in GAIN_METRICS and row.svd_gain is not None:
            yield MetricEstimate(selectors, row.get_estimate(metric), {}, flags=flags)
        elif metric in SUCCESS_METRICS:
            estimate = _build_success_estimate(selectors, row, cell, metric)
            yield estimate._replace(budget=study.budgets[row.cell], flags=flags)


def _build_success_estimate(
    selectors: dict[str, str], row: TransferRow, cell: RecordsByVictim, metric: str
) -> MetricEstimate:
    """Return `metric`, one of SUCCESS_METRICS, of `row`. `cell` holds the records of its cell."""
    victims = list_black_box_victims(cell) if row.victim == TRANSFER_MEAN else [row.victim]
    fooled, correct, dead = (
        stack_by_image(cell, victims, name) for name in ("is_fooled", "is_correct", "dead_gradient")
    )
    mask = correct.all(1) | (metric == "success_rate")
    rates = (fooled.mean(1) * mask).sum(0) / np.maximum(mask.sum(0), 1)
    deviations = compute_rate_terms(fooled - rates, mask).mean(1) / row.images
    images = sorted({record.image for record in cell[victims[0]]})
    influence = dict(itertools.compress(zip(images, deviations.tolist(), strict=True), mask.any(1)))
    dead_rate = float(compute_rate_terms(dead * (1 - fooled), mask).mean())
    return MetricEstimate(
        selectors,
        row.get_estimate(metric),
        influence,
        flagged_failures={frozenset([DEAD_GRADIENT]): dead_rate},
        seed_terms=[compute_rate_terms(fooled, mask)],
    )


def _iter_detector_estimates(study: DetectionStudy, metric: str) -> Iterator[MetricEstimate]:
    classifier = study.attack_records[0].model
    for row, columns in zip(study.rows, group_by_detector_and_attack(study.records), strict=True):
        selectors = {"detector": row.detector, "attack": row.attack, "source": row.source}
        source = classifier if metric == "adaptive_success" else row.source or classifier
        flags = get_gradient_flags(study.runs, source, is_white_box=True)
        budget, threshold = study.budgets[row.attack], row.threshold_at_5
        images, pairs = columns.image, get_pair_mask(columns)
        clean, attacked = columns.clean_score[pairs], columns.adversarial_score[pairs]
        if threshold is None or (metric == "auc" and not pairs.any()):
            yield MetricEstimate(selectors, Estimate(), {}, budget, flags=flags)
        elif metric == "auc":
            values = (100 * compute_auc_influence(clean, attacked)[1]).tolist()
            influence = dict(zip(images[pairs], values, strict=True))
            estimate = estimate_auc(clean, attacked)
            yield MetricEstimate(selectors, estimate, influence, budget, flags=flags)
        elif metric == "tpr_at_5_fpr":
            rate = _estimate_rate(images[pairs], attacked > threshold)
            yield MetricEstimate(selectors, *rate, budget, flags=flags)
        elif metric == "adaptive_success":
            attempted, evaded = get_adaptive_masks(columns, threshold)
            eps = BudgetSpec("linf", row.adaptive_eps).text if row.adaptive_eps is not None else ""
            selectors = {"detector": row.detector, "adaptive_eps": eps}
            yield MetricEstimate(selectors, *_estimate_rate(images[attempted], evaded), flags=flags)
        else:  # false_alarms_at_5
            mask = (columns.split == "test") & (columns.clean_prediction == columns.label)
            rate = _estimate_rate(images[mask], columns.clean_score[mask] > threshold)
            yield MetricEstimate({"detector": row.detector}, *rate)


def _iter_attack_estimates(study: DetectionStudy, metric: str) -> Iterator[MetricEstimate]:
    for columns in group_by_attack_and_model(study.attack_records):
        attack, model = columns.attack[0], columns.model[0]
        # The attacked model has a fixed name, so that runs of different classifiers compare.
        victim = "classifier" if model == study.attack_records[0].model else model
        correct = columns.clean_prediction == columns.label
        if metric == "clean_accuracy":
            yield MetricEstimate({"victim": victim}, *_estimate_rate(columns.image, correct))
            continue
        fooled = columns.adversarial_prediction != columns.label
        mask = slice(None) if metric == "success_rate" else correct & ~np.isnan(columns.l2)
        dead_rate = estimate_proportion(((columns.dead_gradient == 1) & ~fooled)[mask]).value or 0
        rate = _estimate_rate(columns.image[mask], fooled[mask])
        selectors = {"attack": attack, "victim": victim, "source": columns.source[0]}
        source = columns.source[0] or study.attack_records[0].model
        flags = get_gradient_flags(study.runs, source, columns.white_box[0])
        failures = {frozenset([DEAD_GRADIENT]): dead_rate}
        yield MetricEstimate(selectors, *rate, study.budgets[attack], failures, flags)
