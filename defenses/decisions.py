"""The verifier paper's sample categories, decisions and cost-optimal k (Algorithms 1 to 3)."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bench.common.arrays import Array


class SampleCategory(IntEnum):
    CORRECT = 0  # SETcrc: classified correctly, and the attack failed.
    MISCLASSIFIED = 1  # SETmis
    ADVERSARIAL = 2  # SETadv


class Costs(NamedTuple):
    """The gain of each correct decision, then the cost of each incorrect one."""

    a: float  # Correct, accepted.
    b: float  # Misclassified, flagged.
    c: float  # Adversarial, flagged.
    d: float  # Correct, flagged.
    e: float  # Misclassified, accepted.
    f: float  # Adversarial, accepted.

    def compute_total(self, counts: Array) -> Array:
        """Return the total cost (Equation 1) of the (..., 6) decision `counts`."""
        return counts @ (np.array(self) * [-1, -1, -1, 1, 1, 1])

    def without_misclassified(self) -> "Costs":
        """Return a copy in which decisions on misclassified images cost 0."""
        return self._replace(b=0, e=0)


APPLICATIONS = {
    "autonomous-driving": Costs(0.3, 0.1, 0.5, 0.1, 0.3, 0.8),
    "health-care": Costs(0.7, 0.4, 0.1, 0.4, 0.1, 0.3),
    "face-recognition": Costs(0.7, 0.4, 0.2, 0.4, 0.2, 0.2),
    "inappropriate-content": Costs(0.7, 0.1, 0.2, 0.3, 0.1, 0.1),
}


def get_application_costs(custom_costs: Sequence[float] = ()) -> dict[str, Costs]:
    """Return the costs by application name, with any six `custom_costs` named "own"."""
    return APPLICATIONS | ({"own": Costs(*custom_costs)} if custom_costs else {})


def categorize_samples(labels: Array, clean: Array, adversarial: Array) -> Array:
    """Return the (N,) categories for the `clean` and `adversarial` predictions (Algorithm 1)."""
    categories = np.where(adversarial != labels, SampleCategory.ADVERSARIAL, SampleCategory.CORRECT)
    return np.where(clean != labels, SampleCategory.MISCLASSIFIED, categories)


def count_decisions(categories: Array, ranks: Array, k: int | Array) -> Array:
    """Return the (..., 6) counts of decisions a to f when `ranks` above each `k` are flagged.

    This is Algorithm 2. An image counts once, in its entry of `categories`, as Section 2.3.1
    defines. The `else` branches of Algorithm 3 would also count it in the other two categories.
    """
    groups = [np.sort(ranks[categories == category]) for category in SampleCategory]
    accepted = [np.searchsorted(group, k, side="right") for group in groups]
    flagged = [len(group) - count for group, count in zip(groups, accepted, strict=True)]
    return np.stack([accepted[0], flagged[1], flagged[2], flagged[0], accepted[1], accepted[2]], -1)


def find_best_k(categories: Array, ranks: Array, class_count: int, costs: Costs) -> int:
    """Return the smallest k in [1, class_count] with the minimum total of `costs` (Algorithm 3)."""
    counts = count_decisions(categories, ranks, np.arange(1, class_count + 1))
    return 1 + int(costs.compute_total(counts).round(9).argmin())
