"""The verifier paper's algorithms against their definitions, and threshold calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from defenses.calibration import calibrate_threshold
from defenses.decisions import (
    APPLICATIONS,
    SampleCategory,
    categorize_samples,
    count_decisions,
    find_best_k,
)

DECISIONS = {  # Section 2.3.1, by category and by whether the image is actual_rate.
    (SampleCategory.CORRECT, False): "a",
    (SampleCategory.MISCLASSIFIED, True): "b",
    (SampleCategory.ADVERSARIAL, True): "c",
    (SampleCategory.CORRECT, True): "d",
    (SampleCategory.MISCLASSIFIED, False): "e",
    (SampleCategory.ADVERSARIAL, False): "f",
}


def test_categorize_samples_matches_algorithm_1():
    categories = categorize_samples(
        np.array([3, 3, 3, 3]), np.array([3, 3, 1, 1]), np.array([3, 1, 1, 3])
    )
    assert categories.tolist() == [
        SampleCategory.CORRECT,
        SampleCategory.ADVERSARIAL,
        SampleCategory.MISCLASSIFIED,
        SampleCategory.MISCLASSIFIED,
    ]


@given(
    st.lists(
        st.tuples(st.sampled_from(SampleCategory), st.integers(2, 12)), min_size=1, max_size=30
    ),
    st.sampled_from(list(APPLICATIONS.values())),
)
def test_decision_counts_and_best_k_match_algorithms_2_and_3(images, costs):
    categories = np.array([category for category, _ in images])
    ranks = np.array([doubled_rank / 2 for _, doubled_rank in images])
    totals = []
    for k in range(1, 7):
        decisions = [
            DECISIONS[category, bool(rank > k)]
            for category, rank in zip(categories, ranks, strict=True)
        ]
        assert count_decisions(categories, ranks, k).tolist() == [
            decisions.count(name) for name in "abcdef"
        ]
        tenths = [
            round(10 * getattr(costs, name)) * (1 if name in "def" else -1) for name in decisions
        ]
        totals.append(sum(tenths))
    assert find_best_k(categories, ranks, 6, costs) == 1 + totals.index(min(totals))


@pytest.mark.parametrize(("count", "rate"), [(19, 5), (50, 5), (99, 1), (400, 1), (400, 5)])
def test_calibrate_threshold_bounds_false_positive_rate(count, rate):
    score_sets = np.random.default_rng(0).uniform(size=(3000, count))
    actual_rate = 100 * np.mean([1 - calibrate_threshold(scores, rate) for scores in score_sets])
    assert rate - 100 / count < actual_rate < rate * 1.04


def test_calibrate_threshold_returns_maximum_of_too_few_scores():
    assert calibrate_threshold(np.array([3.0, 7.0, 5.0]), 1) == 7
