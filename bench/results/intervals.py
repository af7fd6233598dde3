"""Percentages with 95% confidence intervals over images. `seeds` extends them to seeds."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from bench.common.arrays import Array

Z = NormalDist().inv_cdf(0.975)
RESAMPLE_COUNT = 10_000
MIN_SAMPLES_FOR_VARIANCE = 20
INTERVAL_SUFFIXES = ("", "_low", "_high")  # Of the three columns of an Estimate.


class Estimate(NamedTuple):
    """A value and its 95% confidence interval. All are None if the value is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def get_estimate(row: object, name: str) -> Estimate:
    """Return the estimate of the metric `name` from its three columns in `row`."""
    return Estimate(*(getattr(row, name + suffix) for suffix in INTERVAL_SUFFIXES))


def to_interval_columns(name: str, estimate: Estimate) -> dict[str, Any]:
    """Return `estimate` as the three columns of the metric `name`."""
    return {name + suffix: value for suffix, value in zip(INTERVAL_SUFFIXES, estimate, strict=True)}


def compute_wilson_interval(successes: float, count: float) -> Estimate:
    """Return the rate of `successes` in `count` trials, with Wilson's score interval."""
    if not count:
        return Estimate()
    center = (successes + Z**2 / 2) / (count + Z**2)
    half_width = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4) / (count + Z**2)
    return _to_percent(successes / count, max(center - half_width, 0), min(center + half_width, 1))


def estimate_proportion(flags: Array) -> Estimate:
    """Return the rate of true values in the (N,) booleans `flags`, with Wilson's interval."""
    return compute_wilson_interval(int(flags.sum()), len(flags))


def estimate_mean_rate(outcomes: Array, mask: Array, minimum: int = 0) -> Estimate:
    """Return the mean over victims of each victim's mean outcome.

    The interval is a percentile bootstrap over images, which keeps an image's victims and its pair
    together. Half an image is added at each extreme, as in Agresti and Min's interval: otherwise a
    few images with equal outcomes would give an interval of zero width.

    Args:
        outcomes: (images, victims) successes, or paired differences of successes.
        mask: (images, victims) booleans that select the outcomes to count.
        minimum: The lower bound of an outcome. The upper bound is 1.
    """
    victim_count = outcomes.shape[1]
    if not mask.any(0).all():
        return Estimate()
    rows = np.hstack([outcomes * mask, mask])
    extremes = [[bound] * victim_count + [1] * victim_count for bound in (minimum, 1)]
    totals = _resample_sums(rows, extremes)
    totals = totals[totals[:, victim_count:].all(1)]

    def compute_rate(sums: Array) -> Array:
        return (sums[..., :victim_count] / sums[..., victim_count:]).mean(-1)

    low, high = np.quantile(compute_rate(totals), [0.025, 0.975]) if len(totals) else (minimum, 1)
    return _to_percent(float(compute_rate(rows.sum(0))), low, high)


def estimate_ratio(numerators: Array, denominators: Array) -> Estimate:
    """Return the ratio of the sums of `numerators` and `denominators`, both (images,) in [0, 1].

    Images are resampled as in `estimate_mean_rate`. The upper bound is infinite if the sum of
    `denominators` is 0 in more than 2.5% of the resamples.
    """
    if not denominators.any():
        return Estimate()
    sums = _resample_sums(np.stack([numerators, denominators], 1), [[0, 1], [1, 0]])
    ratios = np.divide(sums[:, 0], sums[:, 1], out=np.full(len(sums), np.inf), where=sums[:, 1] > 0)
    low, high = np.quantile(ratios, [0.025, 0.975], method="inverted_cdf")
    return _to_percent(float(numerators.sum() / denominators.sum()), low, high)


def _resample_sums(rows: Array, extremes: list[list[int]]) -> Array:
    """Return the column sums of each resample of `rows` and the two half-weight `extremes`."""
    # Equal rows are one multinomial category, so that the cost does not grow with their number.
    categories, counts = np.unique(rows, axis=0, return_counts=True)
    categories, weights = np.vstack([categories, extremes]), np.append(counts, [0.5, 0.5])
    generator, probabilities = np.random.default_rng(0), weights / weights.sum()
    return np.vstack(
        [
            generator.multinomial(len(rows), probabilities, RESAMPLE_COUNT // 10) @ categories
            for _ in range(10)
        ]
    )


def estimate_auc(negatives: Array, positives: Array) -> Estimate:
    """Return the probability that a score of `positives` exceeds one of `negatives`.

    Both are (images,), with NaN where an image has no such score. Ties count half. The variance is
    DeLong's, with an image's two scores as one draw. The interval is Wilson's for the number of
    trials that would have this variance, so it stays within 0 to 100 and never has zero width.
    """
    min_count = min(int((~np.isnan(scores)).sum()) for scores in (negatives, positives))
    if not min_count:
        return Estimate()
    auc, influence = compute_auc_influence(negatives, positives)
    variance = float(influence @ influence)
    # The variance of the smaller class cannot be estimated from a few images.
    is_reliable = variance > 1e-18 and min_count >= MIN_SAMPLES_FOR_VARIANCE
    trial_count = auc * (1 - auc) / variance if is_reliable else min_count
    return compute_wilson_interval(auc * trial_count, trial_count)


def compute_auc_influence(negatives: Array, positives: Array) -> tuple[float, Array]:
    """Return the AUC in [0, 1] and each image's influence value, for scores as `estimate_auc`'s."""
    has_negative, has_positive = ~np.isnan(negatives), ~np.isnan(positives)
    negative_scores, positive_scores = negatives[has_negative], positives[has_positive]
    positive_placements = _compute_placements(positive_scores, negative_scores)
    negative_placements = 1 - _compute_placements(negative_scores, positive_scores)
    auc, influence = float(positive_placements.mean()), np.zeros(len(negatives))
    influence[has_positive] += (positive_placements - auc) / len(positive_scores)
    influence[has_negative] += (negative_placements - auc) / len(negative_scores)
    return auc, influence


def _compute_placements(scores: Array, reference: Array) -> Array:
    """Return the fraction of `reference` below each of `scores`, with ties counting half."""
    ordered = np.sort(reference)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(reference))


def _to_percent(value: float, low: float, high: float) -> Estimate:
    return Estimate(100 * value, 100 * float(min(low, value)), 100 * float(max(high, value)))
