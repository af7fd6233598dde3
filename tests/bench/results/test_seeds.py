"""Intervals over images and seeds, against simulations with a known true rate."""

import numpy as np
import pytest
from scipy import stats

from bench.results.intervals import compute_wilson_interval
from bench.results.seeds import estimate_failure_ratio, estimate_rate, estimate_rate_difference

IMAGE_COUNT, TRIAL_COUNT = 60, 150


def simulate_successes(generator, image_effects, strength, seed_count, seed_sigma):
    """Return (images, seeds, 2) successes of a probit model, and its true rate in %."""
    seed_effects = seed_sigma * generator.normal(size=(1, seed_count, 1))
    noise = generator.normal(size=(IMAGE_COUNT, seed_count, 2))
    latent = strength + image_effects[:, None, None] + seed_effects + noise
    return (latent > 0) * 1.0, 100 * stats.norm.cdf(strength / np.sqrt(2 + seed_sigma**2))


@pytest.mark.parametrize(
    ("seed_counts", "seed_sigma"),
    [((3, 3), 0), ((6, 5), 0.6)],
    ids=["independent draws", "draws shared by images"],
)
def test_intervals_cover_true_values(seed_counts, seed_sigma, monkeypatch):
    monkeypatch.setattr("bench.results.intervals.RESAMPLE_COUNT", 300)
    generator, mask, is_covered = np.random.default_rng(0), np.ones((IMAGE_COUNT, 2), bool), []
    for _ in range(TRIAL_COUNT):
        image_effects = generator.normal(size=IMAGE_COUNT)
        (first, rate), (second, baseline_rate) = (
            simulate_successes(generator, image_effects, strength, seed_count, seed_sigma)
            for strength, seed_count in zip((0.6, 0), seed_counts, strict=True)
        )
        cases = [
            (estimate_rate(first[..., :1], mask[:, :1]), rate),
            (estimate_rate(first, mask), rate),
            (estimate_rate_difference(first, second, mask), rate - baseline_rate),
            (estimate_failure_ratio(first, second), 100 * (100 - rate) / (100 - baseline_rate)),
        ]
        is_covered.append([low <= expected <= high for (_, low, high), expected in cases])
    assert np.mean(is_covered, axis=0).min() >= 0.9
    assert np.mean(is_covered) <= 0.99


def test_rate_with_identical_seeds_has_interval_of_one_seed():
    successes = np.tile((np.arange(40) < 25)[:, None, None] * 1.0, (1, 3, 1))
    assert estimate_rate(successes, np.ones((40, 1), bool)) == compute_wilson_interval(25, 40)


def test_rate_that_depends_only_on_seed_has_student_interval():
    seed_rates = np.array([0.4, 0.45, 0.5, 0.6])
    successes = (np.random.default_rng(0).random((50_000, 4, 1)) < seed_rates[:, None]) * 1.0
    expected = stats.ttest_1samp(100 * successes.mean((0, 2)), 0).confidence_interval()
    _, *actual = estimate_rate(successes, np.ones((50_000, 1), bool))
    assert actual == pytest.approx(list(expected), abs=0.1)
