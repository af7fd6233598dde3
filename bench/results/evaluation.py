"""The metrics of `evaluate`, computed from the per-image records."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from bench.results.intervals import estimate_proportion, to_interval_columns
from bench.results.records import EvaluationRecord
from bench.results.stored_cells import BudgetSpec
from defenses.constants import ABSTAIN

MODEL_FLAG_FRACTION = 0.25


@dataclass(frozen=True)
class EvaluationRow:
    """One model at one budget. Rates are in % of all images, and counts are means per image."""

    model: str
    norm: str
    eps: float
    protocol: str
    images: int
    clean_accuracy: float | None
    robust_accuracy: float
    robust_accuracy_low: float
    robust_accuracy_high: float
    robust_accuracy_8bit: float
    forward_passes: float
    gradients: float
    seconds: float  # Of all images.
    flags: str
    success_rate: float  # With `robust_accuracy` and `abstention_rate`, it sums to 100.
    abstention_rate: float
    clean_abstention_rate: float
    attacks: str  # How many images each attack broke, as "apgd-ce=12 square=1".

    @property
    def budget(self) -> BudgetSpec:
        return BudgetSpec(self.norm, self.eps)


def group_by_model_and_eps(records: Iterable[EvaluationRecord]) -> list[list[EvaluationRecord]]:
    """Group `records`, in order of first occurrence."""
    groups = defaultdict(list)
    for record in records:
        groups[record.model, record.eps].append(record)
    return list(groups.values())


def summarize_evaluation(records: list[EvaluationRecord]) -> EvaluationRow:
    """Return the metrics of `records`, which are those of one model and one budget."""
    first = records[0]
    robust_accuracy = estimate_proportion(np.array([record.is_robust for record in records]))
    attack_counts = Counter(record.attack for record in records if record.attack)
    return EvaluationRow(
        model=first.model,
        norm=first.norm,
        eps=first.eps,
        protocol=first.protocol,
        images=len(records),
        clean_accuracy=_to_rate(r.is_correct for r in records) if first.labelled else None,
        robust_accuracy_8bit=_to_rate(record.is_robust_8bit for record in records),
        forward_passes=fmean(record.forward_passes for record in records),
        gradients=fmean(record.gradients for record in records),
        seconds=round(sum(record.seconds for record in records), 3),
        flags=" ".join(sorted({flag for record in records for flag in record.flags.split()})),
        success_rate=_to_rate(record.is_fooled for record in records),
        abstention_rate=_to_rate(record.adversarial_prediction == ABSTAIN for record in records),
        clean_abstention_rate=_to_rate(record.clean_prediction == ABSTAIN for record in records),
        attacks=" ".join(f"{name}={count}" for name, count in attack_counts.most_common()),
        **to_interval_columns("robust_accuracy", robust_accuracy),
    )


def count_flagged_failures(
    failures: Iterable[EvaluationRecord], records: list[EvaluationRecord]
) -> Counter[frozenset[str]]:
    """Count the `failures` of the attacks by their flags. They are among `records`.

    A flag that is common among the attacked images describes the model, so it applies to all.
    """
    attacked = [record for record in records if record.is_correct]
    counts = Counter(flag for record in attacked for flag in record.flags.split())
    common = {flag for flag in counts if counts[flag] >= MODEL_FLAG_FRACTION * len(attacked)}
    return Counter(frozenset(common.union(record.flags.split())) for record in failures)


def _to_rate(values: Iterable[bool]) -> float:
    return 100 * fmean(values)
