"""The verifier paper's protocol: its Tables 2, 4 and 5 and its Figure 2, on the test split.

Each function takes `columns`, the records of one detector under one attack.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.common.arrays import Array
from bench.results.intervals import estimate_auc, estimate_proportion
from defenses.decisions import (
    Costs,
    SampleCategory,
    categorize_samples,
    count_decisions,
    find_best_k,
)


@dataclass(frozen=True)
class PaperRow:
    """The AUC of one detector under one attack, with the size of each category."""

    attack: str
    detector: str
    top_k: int | None  # With a k, the score is Algorithm 2's binary decision.
    set_crc: int
    set_mis: int
    set_adv: int
    auc: float | None  # SETadv against SETcrc.
    auc_low: float | None
    auc_high: float | None
    auc_all_correct: float | None  # Against every correctly classified clean image.
    adversarial_flagged: float | None = None
    clean_flagged: float | None = None  # Of every correctly classified clean image.
    accuracy: float | None = None  # Decisions a, b and c, of all images.
    source: str = ""


@dataclass(frozen=True)
class DecisionRow:
    """The decision counts and the cost of one verifier in one application."""

    attack: str
    detector: str
    application: str
    k: int  # Of least cost on the calibration split.
    n_a: int
    n_b: int
    n_c: int
    n_d: int
    n_e: int
    n_f: int
    cost: float  # Per image.
    accuracy: float
    clean_flagged: float | None
    k_without_misclassified: int
    accuracy_without_misclassified: float  # Decisions a and c, still of all images (Table 5).
    source: str = ""


@dataclass(frozen=True)
class TopKRow:
    """The top-k accuracy of one verifier under one attack."""

    attack: str
    detector: str
    k: int
    clean_accuracy: float  # The true class is in the verifier's top k.
    accuracy: float  # The same, on the adversarial version of each image that has one.
    source: str = ""


def is_verifier(columns: SimpleNamespace) -> bool:
    """Return whether the detector of `columns` ranks classes."""
    return not np.isnan(columns.clean_rank).any()


def get_categories_and_ranks(columns: SimpleNamespace, split: str) -> tuple[Array, Array]:
    """Return the `SampleCategory` and the rank of each image of `split` in `columns`.

    The rank is that of the adversarial image in SETadv, and of the clean image otherwise.
    """
    categories = categorize_samples(
        columns.label, columns.clean_prediction, columns.adversarial_prediction
    )
    is_adversarial = categories == SampleCategory.ADVERSARIAL
    ranks = np.where(is_adversarial, columns.adversarial_rank, columns.clean_rank)
    return categories[columns.split == split], ranks[columns.split == split]


def iter_paper_rows(columns: SimpleNamespace, top_k: list[int]) -> Iterator[PaperRow]:
    """Yield the row of the scores in `columns`, and for a verifier a row for each of `top_k`."""
    test = columns.split == "test"
    categories, ranks = get_categories_and_ranks(columns, "test")
    crc, mis, adv = (int((categories == category).sum()) for category in SampleCategory)
    correct = categories != SampleCategory.MISCLASSIFIED
    fooled = categories == SampleCategory.ADVERSARIAL

    def build_row(k: int | None, clean: Array, attacked: Array, **rates: Any) -> PaperRow:
        positives = np.where(fooled, attacked, np.nan)
        auc = estimate_auc(np.where(correct & ~fooled, clean, np.nan), positives)
        auc_all_correct = estimate_auc(np.where(correct, clean, np.nan), positives).value
        return PaperRow(
            *(columns.attack[0], columns.detector[0], k, crc, mis, adv, *auc, auc_all_correct),
            source=columns.source[0],
            **rates,
        )

    yield build_row(None, columns.clean_own_score[test], columns.adversarial_own_score[test])
    if not is_verifier(columns):
        return
    for k in top_k:
        clean, attacked = columns.clean_rank[test] > k, columns.adversarial_rank[test] > k
        yield build_row(
            k,
            clean,
            attacked,
            adversarial_flagged=estimate_proportion(attacked[fooled]).value,
            clean_flagged=estimate_proportion(clean[correct]).value,
            accuracy=100 * int(count_decisions(categories, ranks, k)[:3].sum()) / len(ranks),
        )


def build_decision_row(
    columns: SimpleNamespace, class_count: int, application: str, costs: Costs
) -> DecisionRow:
    """Return the test decisions in `columns` at the k, up to `class_count`, of least `costs`."""
    calibration = get_categories_and_ranks(columns, "calibration")
    categories, ranks = get_categories_and_ranks(columns, "test")
    k = find_best_k(*calibration, class_count, costs)
    reduced_k = find_best_k(*calibration, class_count, costs.without_misclassified())
    counts = count_decisions(categories, ranks, k)
    reduced_counts = count_decisions(categories, ranks, reduced_k)
    a, b, c, d, e, f = counts.tolist()
    clean = columns.clean_rank[columns.split == "test"][categories != SampleCategory.MISCLASSIFIED]
    return DecisionRow(
        *(columns.attack[0], columns.detector[0], application, k, a, b, c, d, e, f),
        cost=float(costs.compute_total(counts)) / len(ranks),
        accuracy=100 * (a + b + c) / len(ranks),
        clean_flagged=estimate_proportion(clean > k).value,
        k_without_misclassified=reduced_k,
        accuracy_without_misclassified=100 * int(reduced_counts[[0, 2]].sum()) / len(ranks),
        source=columns.source[0],
    )


def iter_top_k_rows(columns: SimpleNamespace, class_count: int) -> Iterator[TopKRow]:
    """Yield the top-k accuracy in `columns` for each k from 1 to `class_count`."""
    test = columns.split == "test"
    clean, attacked = columns.clean_label_rank[test], columns.adversarial_label_rank[test]
    attacked = np.where(np.isnan(attacked), clean, attacked)
    for k in range(1, class_count + 1):
        clean_accuracy, accuracy = (100 * float((ranks <= k).mean()) for ranks in (clean, attacked))
        yield TopKRow(
            columns.attack[0], columns.detector[0], k, clean_accuracy, accuracy, columns.source[0]
        )
