"""The interface of objectives, and the objectives on logits."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from bench.common.validation import check_number

MIN_CALIBRATION_MARGIN = 1e-6  # The two largest logits can be equal, especially in bf16.


class Objective(ABC):
    """A score per row, which the attack maximizes."""

    targeted: ClassVar[bool] = False  # If true, it receives the target classes as `labels`.

    @abstractmethod
    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return (N,) scores for (N, classes) `logits` and (N,) `labels`. Rows are independent."""


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """-log softmax(logits)[label].

    Computed from each logit's difference to the true one. The usual form rounds the true class's
    probability to 1 on a confident model, which drops that class from the gradient.
    """

    type_id = "CrossEntropy"

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        label_indices = labels[:, None]
        differences = (logits - logits.gather(1, label_indices)).scatter_(1, label_indices, 0)
        return F.cross_entropy(differences, labels, reduction="none")


@dataclass(frozen=True)
class LogOdds(Objective):
    """logsumexp(other logits) - weight * logits[label]. With `weight` 1, its gradient has the
    cross-entropy's direction. Lowering the true class transfers better than raising the wrong
    class that the source prefers."""

    type_id = "LogOdds"

    weight: float = 2.0

    def __post_init__(self) -> None:
        check_number("odds weight", self.weight, high=1000)

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        odds = compute_log_odds_against(logits, labels)
        return odds - (self.weight - 1) * select_logits(logits, labels)


@dataclass(frozen=True)
class TargetedCrossEntropy(CrossEntropy):
    """log softmax(logits)[target]."""

    type_id = "TargetedCrossEntropy"
    targeted = True

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -super().__call__(logits, labels)


@dataclass(frozen=True)
class CalibratedTargetedCrossEntropy(TargetedCrossEntropy):
    """S4ST's loss: log softmax(logits / margin)[target], where the margin between the two largest
    logits is a constant in the backward pass. It does not saturate once the source is misled."""

    type_id = "CalibratedTargetedCrossEntropy"

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        first, second = logits.detach().topk(2).values.split(1, 1)
        return super().__call__(logits / (first - second).clamp(min=MIN_CALIBRATION_MARGIN), labels)


@dataclass(frozen=True)
class TargetLogit(Objective):
    """logits[target] (Zhao et al. 2021), which does not saturate once the source is misled."""

    type_id = "TargetLogit"
    targeted = True

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return select_logits(logits, labels)


def sum_objective(objective: Objective, logits: Tensor, labels: Tensor) -> Tensor:
    """Return a scalar whose gradient is that of the sum of `objective(logits, labels)`.

    The cross-entropy's gradient has a closed form, with half of autograd's operators.
    """
    if type(objective) not in (CrossEntropy, TargetedCrossEntropy):
        return objective(logits, labels).sum()  # A mean would depend on the size of the chunk.
    label_indices = labels[:, None]
    gradient = logits.detach().softmax(1).scatter_(1, label_indices, 0)
    # p - 1 as minus the sum of the others, which does not round to zero on a confident model.
    gradient.scatter_(1, label_indices, gradient.sum(1, keepdim=True).neg_())
    return logits.flatten().dot((gradient.neg_() if objective.targeted else gradient).flatten())


def select_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the (N,) entries of the (N, classes) `logits` at the (N,) `labels`."""
    return logits.gather(1, labels[:, None])[:, 0]


def compute_margin(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return the (N,) logits at `labels` minus those at `targets`, or minus the largest other."""
    true_logits = select_logits(logits, labels)
    if targets is None:
        return true_logits - logits.scatter(1, labels[:, None], -math.inf).amax(1)
    return true_logits - select_logits(logits, targets)


def compute_log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the (N,) log((1 - p) / p), where p is the softmax of `logits` at `labels`."""
    other_logits = logits.scatter(1, labels[:, None], -math.inf)
    return other_logits.logsumexp(1) - select_logits(logits, labels)
