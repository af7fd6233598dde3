"""Intervals over images and seeds, for attacks that ran on the same images with several seeds.

Each image is first averaged over the seeds. An interval over those averages already covers random
draws that are independent between images. Draws that a seed shares between images, as in an attack
that draws once per batch, are a random effect of the seed: `widen_for_seeds` adds its variance.
"""

import math
from collections.abc import Iterable

import numpy as np

from bench.common.arrays import Array
from bench.results.intervals import (
    Estimate,
    Z,
    compute_wilson_interval,
    estimate_mean_rate,
    estimate_ratio,
)


def estimate_rate(successes: Array, mask: Array) -> Estimate:
    """Return the mean over victims of each victim's success rate.

    Args:
        successes: (images, seeds, victims) zeros and ones.
        mask: (images, victims) booleans that select the outcomes to count.
    """
    image_means, (_, seed_count, victim_count) = successes.mean(1), successes.shape
    if victim_count == 1:
        estimate = _estimate_clustered_proportion(image_means[mask], seed_count)
    else:
        estimate = estimate_mean_rate(image_means, mask)
    return widen_for_seeds(estimate, [compute_rate_terms(successes, mask)], 0, 100)


def estimate_rate_difference(successes: Array, baseline: Array, mask: Array) -> Estimate:
    """Return the rate of `successes` minus that of `baseline`, paired by image.

    The arguments are as for `estimate_rate`. The two seed counts may differ.
    """
    estimate = estimate_mean_rate(successes.mean(1) - baseline.mean(1), mask, minimum=-1)
    terms = compute_rate_terms(successes, mask), -compute_rate_terms(baseline, mask)
    return widen_for_seeds(estimate, terms, -100, 100)


def estimate_failure_ratio(successes: Array, baseline: Array) -> Estimate:
    """Return the failures in `successes` in % of those in `baseline`, paired by image.

    Both are (images, seeds, victims). The two seed counts may differ.
    """
    failures, baseline_failures = 1 - successes.mean(2), 1 - baseline.mean(2)
    ratio = estimate_ratio(failures.mean(1), baseline_failures.mean(1))
    if ratio.value is None:
        return ratio
    terms = 100 * failures, -ratio.value * baseline_failures  # By the delta method.
    return widen_for_seeds(ratio, [term / baseline_failures.mean() for term in terms], minimum=0)


def compute_rate_terms(successes: Array, mask: Array) -> Array:
    """Return the (images, seeds) array whose mean is the value of `estimate_rate`."""
    weights = mask * len(mask) / np.maximum(mask.sum(0), 1)
    return 100 * (successes * weights[:, None]).mean(2)


def widen_for_seeds(
    estimate: Estimate,
    terms: Iterable[Array],
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> Estimate:
    """Return `estimate`, whose interval is over images, with the variance between seeds added.

    The quantile is Student's, with Satterthwaite's degrees of freedom.

    Args:
        terms: (images, seeds) arrays whose means sum to the estimate, to first order. Those of
            equal shape are paired.
        minimum: With `maximum`, the range of the estimated quantity.
    """
    paired_terms: dict[tuple[int, ...], Array] = {}
    for term in terms:
        paired_terms[term.shape] = paired_terms.get(term.shape, 0) + term
    components = [
        (variance, term.shape[1] - 1)
        for term in paired_terms.values()
        if (variance := _estimate_seed_variance(term)) > 1e-12
    ]
    value, low, high = estimate
    if not components or value is None or low is None or high is None:
        return estimate
    from scipy.special import stdtrit  # Slow to import.

    def widen_margin(margin: float) -> float:
        total = (margin / Z) ** 2 + sum(variance for variance, _ in components)
        degrees = total**2 / sum(variance**2 / count for variance, count in components)
        return float(stdtrit(degrees, 0.975)) * math.sqrt(total)

    low, high = value - widen_margin(value - low), value + widen_margin(high - value)
    return Estimate(value, float(max(low, minimum)), float(min(high, maximum)))


def _estimate_seed_variance(values: Array) -> float:
    """Return the variance of the mean of the (images, seeds) `values` that is due to the seeds'
    main effect, by two-way analysis of variance. The estimate is unbiased, and may be negative."""
    image_count, seed_count = values.shape
    if min(values.shape) < 2:
        return 0
    deviations = values - values.mean(1, keepdims=True)
    residual_variance = deviations.var(0, ddof=1).sum() / (seed_count - 1)
    return float(deviations.mean(0).var(ddof=1) - residual_variance / image_count) / seed_count


def _estimate_clustered_proportion(image_means: Array, seed_count: int) -> Estimate:
    """Return Wilson's interval for the number of independent trials that has the variance of the
    (images,) `image_means`. That is the image count if all seeds agree on every image."""
    count = float(len(image_means))
    if np.isin(image_means, (0, 1)).all():
        return compute_wilson_interval(int(image_means.sum()), count)
    rate = float(image_means.mean())
    # As in `estimate_mean_rate`, half an image is added at each extreme.
    variance = (np.square(image_means - rate).sum() + (rate**2 + (1 - rate) ** 2) / 2) / (count + 1)
    count *= float(np.clip(rate * (1 - rate) / variance, 1, seed_count))
    return compute_wilson_interval(rate * count, count)
