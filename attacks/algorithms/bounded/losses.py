"""Losses that the searches maximize. Each maps (N, classes) logits and (N,) labels to (N,)."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from attacks.objectives.logits import compute_margin

# The third argument is the (N,) target classes, or None for the largest wrong logit.
Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]

DLR_EPSILON = 1e-12


def compute_margin_loss(logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """Return the negative margin, whose gradient does not saturate at any scale of `logits`."""
    return -compute_margin(logits, labels, targets)


def compute_cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """Return the cross-entropy of `labels`. It takes no `targets`."""
    return F.cross_entropy(logits, labels, reduction="none")


def compute_dlr_loss(logits: Tensor, labels: Tensor, targets: Tensor | None) -> Tensor:
    """Return the difference of logits ratio (Croce and Hein 2020).

    Below four classes it is the negative margin: the ratio is undefined there, or constant where
    the true class and its rival are first and last.
    """
    loss = compute_margin_loss(logits, labels, targets)
    if logits.shape[1] < 4:
        return loss
    top = logits.topk(4).values
    low = top[:, 2] if targets is None else (top[:, 2] + top[:, 3]) / 2
    return loss / (top[:, 0] - low + DLR_EPSILON)


def rank_targets(logits: Tensor, labels: Tensor, target_count: int) -> Tensor:
    """Return up to `target_count` wrong classes per row, by descending logit."""
    wrong_logits = logits.nan_to_num().scatter(1, labels[:, None], -math.inf)
    return wrong_logits.topk(min(target_count, logits.shape[1] - 1)).indices
