"""Intervals and SSIM against SciPy and scikit-image, and metrics against their records."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from skimage import data, metrics

from bench.pipeline.audit import compute_ssim
from bench.reporting.terminal import render_terminal
from bench.reporting.transfer import build_transfer_sections
from bench.results.comparisons import iter_paired_comparisons
from bench.results.intervals import compute_wilson_interval, estimate_mean_rate, estimate_ratio
from bench.results.stored_cells import BudgetSpec
from bench.results.studies import TransferStudy
from bench.results.transfer import summarize_records
from tests.bench.results.helpers import WHITE_BOX_VICTIM, build_records


@given(st.integers(1, 2000), st.floats(0, 1))
def test_wilson_interval_matches_scipy(count, rate):
    successes = round(rate * count)
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert compute_wilson_interval(successes, count)[1:] == pytest.approx(
        100 * np.array(expected), abs=1e-9
    )


def test_mean_rate_resamples_images_not_predictions():
    gains = np.random.default_rng(0).choice([-1.0, 0, 1], 1000, p=[0.03, 0.89, 0.08])
    expected = stats.bootstrap((gains,), np.mean, method="percentile", rng=0).confidence_interval
    # Five victims that always agree give no more evidence than one.
    actual = estimate_mean_rate(np.tile(gains[:, None], 5), np.ones((1000, 5), bool), minimum=-1)
    assert actual == pytest.approx([100 * gains.mean(), *(100 * np.array(expected))], abs=0.2)


@pytest.mark.parametrize("image_count", [8, 100])
def test_mean_rate_interval_covers_true_gain(image_count):
    draws = np.random.default_rng(0).choice(
        [-1.0, 0, 1], (150, image_count, 1), p=[0.02, 0.91, 0.07]
    )
    intervals = [
        estimate_mean_rate(gains, np.ones_like(gains, bool), minimum=-1) for gains in draws
    ]
    assert np.mean([low <= 5 <= high for _, low, high in intervals]) >= 0.92


def test_ratio_interval_matches_paired_bootstrap():
    denominators = np.random.default_rng(0).integers(0, 5, 1000) / 4
    numerators = denominators * np.random.default_rng(1).integers(0, 2, 1000)
    expected = stats.bootstrap(
        (numerators, denominators),
        lambda a, b: a.sum() / b.sum(),
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert estimate_ratio(numerators, denominators)[1:] == pytest.approx(
        100 * np.array(expected), abs=0.3
    )
    assert estimate_ratio(numerators, 0 * denominators).value is None
    assert estimate_ratio(np.ones(9), np.eye(9)[0]).high == np.inf


def build_study(records):
    """Return the study of `records`. A cell with a `sweep` has a larger budget."""
    budgets = {row.cell: BudgetSpec("linf", 1 if row.sweep else 0.5) for row in records}
    return TransferStudy([], records, summarize_records(records), budgets)


def test_summary_matches_known_values_in_any_record_order():
    predictions = {  # Clean, then without SVD, then with it; 1 is misclassified.
        WHITE_BOX_VICTIM: ("0000", "1111", "1111"),
        "a": ("0001", "0101", "1110"),
        "b": ("0011", "0011", "1011"),
    }
    records = [
        record
        for svd in (False, True)
        for victim, (clean, *adversarial) in predictions.items()
        for record in build_records(svd, victim, clean, adversarial[svd])
    ]
    summary = summarize_records(records)
    a, mean = summary.results[4], summary.means[1]
    assert (a.success_rate, a.svd_gain, a.svd_gain_correct) == pytest.approx((75, 25, 200 / 3))
    assert (mean.success_rate, mean.svd_gain, mean.clean_accuracy) == (75, 25, 62.5)
    assert mean.success_rate_correct == 75
    assert summary.means[0].svd_gain is None
    random.Random(0).shuffle(records)
    assert set(summarize_records(records).results) == set(summary.results)


def test_comparison_pairs_first_attack_within_budget_and_targeting_mode():
    cells = [  # Fooled on victims a and b.
        (False, "0000", "0000", {"attack": "first"}),
        (True, "1110", "1100", {"attack": "first"}),
        (False, "1000", "0100", {"attack": "weak"}),
        (False, "1111", "1110", {"attack": "strong"}),
        (False, "1111", "1111", {"attack": "weak", "sweep": "eps=1"}),
        (False, "1111", "1111", {"attack": "targeted", "target": 1}),
    ]
    study = build_study(
        [
            record
            for svd, a, b, columns in cells
            for victim, predictions in {WHITE_BOX_VICTIM: "1111", "a": a, "b": b}.items()
            for record in build_records(svd, victim, "0000", predictions, **columns)
        ]
    )
    assert [
        (comparison.baseline.attack, comparison.difference.value, comparison.failure_ratio.value)
        for comparison in iter_paired_comparisons(study)
    ] == [
        ("weak", 37.5, 50),
        ("strong", -25, 300),
    ]
    text = render_terminal(build_transfer_sections(study))
    assert "Paired comparison of first with SVD" in text and "+37.5 [" in text


def test_comparison_skips_sources_with_equal_names_and_different_weights():
    records = [
        replace(record, white_box=victim == white_box_victim)
        for attack, white_box_victim in {"first": "a", "second": "b"}.items()
        for victim in "abc"
        for record in build_records(False, victim, "00", "01", attack=attack)
    ]
    assert "Paired comparison" not in render_terminal(build_transfer_sections(build_study(records)))


def test_terminal_table_with_many_victims_fits_100_columns():
    names = [f"victim_{index}.with_a_long_tag" for index in range(9)]
    records = [record for name in names for record in build_records(False, name, "01", "11")]
    text = render_terminal(build_transfer_sections(build_study(records)))
    assert max(map(len, text.splitlines())) <= 100
    assert all(name in text for name in names)


@pytest.mark.parametrize("side", [11, 32, 200])
def test_ssim_matches_scikit_image(side, monkeypatch):
    monkeypatch.setattr("bench.pipeline.audit.STRIP_PIXELS", 5000)
    clean = data.chelsea()[:side, : side + 7]
    noisy = (clean + np.random.default_rng(0).choice([-16, 16], clean.shape)).clip(0, 255)
    expected = metrics.structural_similarity(
        clean / 255,
        noisy / 255,
        channel_axis=2,
        data_range=1,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    noisy, clean = (torch.tensor(x, dtype=torch.uint8).permute(2, 0, 1) for x in (noisy, clean))
    actual = compute_ssim(torch.stack([noisy, clean, noisy]), torch.stack([clean] * 3))
    assert actual == pytest.approx([expected, 1, expected], abs=1e-4)
    assert actual[2:] == compute_ssim(noisy[None], clean[None])
