"""Fit an attack to `max_gradients`, by changing its sample counts and its steps.

The cost of each candidate is measured, so a part needs to declare nothing.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from bench.common.errors import ConfigError
from bench.common.validation import DEFAULT_MAX_INTEGER, MAX_SAMPLE_COUNT


class SampleCount(NamedTuple):
    """The range of an integer setting, which is fitted if the cost depends on it."""

    default: int
    minimum: int = 1
    maximum: int = MAX_SAMPLE_COUNT


def fit_settings[Key](
    count_gradients: Callable[[int, Mapping[Key, int]], int],
    max_gradients: int,
    steps: int,
    has_fixed_steps: bool,
    candidates: Mapping[Key, SampleCount],
) -> tuple[int, dict[Key, int]]:
    """Return the steps and the sample counts of an attack that costs at most `max_gradients`.

    The counts shrink in proportion until `steps` steps fit, and then the steps use the whole
    budget. Only with `has_fixed_steps` do the counts grow above their defaults.

    Args:
        count_gradients: From the steps and some of `candidates` to the gradients per image. It
            raises `ConfigError` for invalid values.
    """

    def compute_cost(step_count: int, values: Mapping[Key, int]) -> float:
        try:
            return count_gradients(step_count, values)
        except ConfigError:
            return math.inf

    probe_steps = min(steps, 2)  # Variance tuning draws no neighbors in the last step.
    probe_cost = count_gradients(probe_steps, {})
    counts = {}
    for key, count in candidates.items():
        costs = {compute_cost(probe_steps, {key: count.default + change}) for change in (-1, 1)}
        if costs - {probe_cost, math.inf}:
            lower_values = range(count.minimum, count.default)
            valid = (n for n in lower_values if compute_cost(probe_steps, {key: n}) < math.inf)
            counts[key] = count._replace(minimum=next(valid, count.default))
    # Each entry raises by one the count that is lowest in proportion to its default.
    increments = sorted(
        (value / count.default, index, key)
        for index, (key, count) in enumerate(counts.items())
        for value in range(count.minimum, count.maximum if has_fixed_steps else count.default)
    )

    def get_values(increment_count: int) -> dict[Key, int]:
        keys = [key for *_, key in increments[:increment_count]]
        return {key: count.minimum + keys.count(key) for key, count in counts.items()}

    values = get_values(
        _find_last(lambda n: compute_cost(steps, get_values(n)), max_gradients, len(increments))
    )
    count_for_steps = cache(lambda step_count: count_gradients(step_count, values))
    if not has_fixed_steps:
        steps = _fit_steps(count_for_steps, max_gradients, steps)
    if (cost := count_for_steps(steps)) > max_gradients:
        raise ConfigError(
            f"max_gradients={max_gradients} is below the minimum cost of this attack, {cost} "
            f"gradients per image with steps={steps}. Explicit settings are not changed."
        )
    return steps, values


def fit_step_size(default_size: float, default_steps: int, steps: int, eps: float) -> float:
    """Return `default_size`, raised if `steps` steps would otherwise end short of both `eps` and
    the total length of `default_steps` steps."""
    return max(default_size, min(eps, default_size * default_steps) / steps)


def _fit_steps(count_gradients: Callable[[int], int], max_gradients: int, default: int) -> int:
    """Extrapolate, since counting takes time in proportion to the steps."""
    base = max(default, 2)
    step_cost = (count_gradients(base) - count_gradients(1)) / (base - 1)
    if step_cost <= 0:
        return default
    steps = base + math.floor((max_gradients - count_gradients(base)) / step_cost)
    steps = max(1, min(steps, DEFAULT_MAX_INTEGER))
    if count_gradients(steps) <= max_gradients:
        return steps
    return max(1, bisect_right(range(1, steps), max_gradients, key=count_gradients))


def _find_last(compute_cost: Callable[[int], float], max_cost: float, limit: int) -> int:
    """Return the last index up to `limit` at which the increasing `compute_cost` is at most
    `max_cost`, or 0. The bound doubles, so that no very costly candidate is evaluated."""
    high = 1
    while high <= limit and compute_cost(high) <= max_cost:
        high *= 2
    low = high // 2
    return low + bisect_right(range(low + 1, min(high, limit + 1)), max_cost, key=compute_cost)
