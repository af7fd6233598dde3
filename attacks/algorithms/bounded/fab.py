"""The targeted Fast Adaptive Boundary attack (Croce and Hein 2020,
https://arxiv.org/abs/1907.02044)."""

import torch
from torch import Tensor

from attacks.algorithms.bounded.geometry import compute_norm
from attacks.algorithms.bounded.losses import compute_margin_loss
from attacks.algorithms.bounded.search import Search
from attacks.algorithms.minimum_norm.margin import broadcast_per_image
from attacks.budgets import L2, Budget
from attacks.objectives.logits import compute_margin

MAX_CLEAN_WEIGHT = 0.1
OVERSHOOT = 1.05
BACKWARD_FACTOR = 0.9
MIN_NORM = 1e-8
MAX_NEWTON_ITERATIONS = 50
NEWTON_TOLERANCE = 1e-5  # Relative to the residual.


def run_fab(search: Search, rows: Tensor, steps: int, targets: Tensor) -> None:
    """Approach the boundary to each image's entry of `targets` (N,), for the images at `rows`.

    The iterates are not bounded. An image stops at the first misclassified one within the budget.
    """
    budget, clean = search.budget, search.clean[rows]
    x = clean
    for _ in range(steps):
        if not len(rows):
            return
        _, value, normal = search.compute_gradient(x, rows, compute_margin_loss, targets[rows])
        clean_value = value + (normal * (clean - x)).flatten(1).sum(1)
        move = project_onto_hyperplane(budget, x, normal, value)
        clean_move = project_onto_hyperplane(budget, clean, normal, clean_value)
        distance, clean_distance = (
            compute_norm(budget, delta).clamp_(min=MIN_NORM) for delta in (move, clean_move)
        )
        clean_weight = (distance / (distance + clean_distance)).clamp_(max=MAX_CLEAN_WEIGHT)
        x = x.add(move, alpha=OVERSHOOT).lerp_(clean.add(clean_move, alpha=OVERSHOOT), clean_weight)
        logits = search.compute_logits(x.clamp_(0, 1), rows)
        wrong = (compute_margin(logits, search.labels[rows]) < 0).nonzero()[:, 0]
        if not len(wrong):
            continue
        wrong_x, wrong_clean = x[wrong], clean[wrong]
        near = wrong[compute_norm(budget, wrong_x - wrong_clean).flatten() <= budget.eps]
        search.record(x[near], rows[near], logits[near])
        x[wrong] = wrong_clean.lerp_(wrong_x, BACKWARD_FACTOR)
        if (is_broken := search.progress.is_broken[rows]).any():
            rows, clean, x = rows[~is_broken], clean[~is_broken], x[~is_broken]


def project_onto_hyperplane(budget: Budget, x: Tensor, normal: Tensor, value: Tensor) -> Tensor:
    """Return the d of least norm for which `value` + <`normal`, d> = 0 and `x` + d is in [0, 1].

    `x` and `normal` are (N, C, H, W), and `value` is (N,). Where no d exists, it is the one that
    comes closest.

    Value i moves by min(level * rate_i, room_i). The resulting change of the inner product is
    concave and piecewise linear in the level, so Newton's method reaches the root from below in a
    few passes, where the usual method sorts.
    """
    magnitude = normal.abs()
    scale = magnitude.amax((1, 2, 3), keepdim=True).clamp_(min=1e-37)
    magnitude = magnitude.div_(scale).flatten(1)
    residual = (value.abs() / scale.flatten()).nan_to_num_(0)
    direction = normal.sign().mul_(broadcast_per_image(-value.sign().nan_to_num_(0)))
    room = (0.5 - x).mul_(direction).add_(0.5).flatten(1)
    rate = magnitude if isinstance(budget, L2) else magnitude.new_ones(len(x), 1)
    slopes = magnitude * rate if isinstance(budget, L2) else magnitude
    level = (residual / slopes.sum(1)).nan_to_num_(0)
    pending = torch.minimum(level[:, None] * rate, room)
    indices, move = torch.arange(len(x), device=x.device), torch.empty_like(pending)
    for _ in range(MAX_NEWTON_ITERATIONS):
        shortfall = residual - torch.linalg.vecdot(magnitude, pending)
        slope = (room - pending).sign_().mul_(slopes).sum(1)
        is_pending = (shortfall > NEWTON_TOLERANCE * residual) & (slope > 0)
        level = (level + shortfall / slope).nan_to_num_(0)
        if not is_pending.all():
            move[indices] = pending
            indices, level, residual, magnitude, slopes, rate, room = (
                t[is_pending] for t in (indices, level, residual, magnitude, slopes, rate, room)
            )
        pending = torch.minimum(level[:, None] * rate, room)
        if not len(indices):
            break
    move[indices] = pending
    return move.view_as(x).mul_(direction)
