"""Auto-PGD (Croce and Hein 2020, https://arxiv.org/abs/2003.01690)."""

import math

import torch
from torch import Tensor

from attacks.algorithms.bounded.geometry import compute_ascent_direction, draw_boundary_point
from attacks.algorithms.bounded.losses import Loss
from attacks.algorithms.bounded.search import Search
from attacks.algorithms.minimum_norm.margin import broadcast_per_image

STEP_WEIGHT = 0.75  # The remainder is the weight of the previous displacement.
MIN_INCREASE_SHARE = 0.75


def compute_checkpoints(steps: int) -> dict[int, int]:
    """Return the length of the window that ends at each checkpoint, by the steps done."""
    window, decrement, minimum = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    checkpoints, step = {}, window
    while step <= steps:
        checkpoints[step] = window
        window = max(window - decrement, minimum)
        step += window
    return checkpoints


def run_apgd(
    search: Search,
    rows: Tensor,
    loss: Loss,
    steps: int,
    targets: Tensor | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """Maximize `loss` for the images at `rows`, each until its first success.

    `targets` holds a class for each image of `search`. `start` holds the first iterates of `rows`;
    by default they are random. Return the (N,) best losses, which are -inf for other images and for
    broken ones.
    """
    final_losses = search.clean.new_full(search.labels.shape, -math.inf)
    if not len(rows):
        return final_losses
    budget, clean, checkpoints = search.budget, search.clean[rows], compute_checkpoints(steps)
    x = draw_boundary_point(budget, clean, search.get_keys(rows)) if start is None else start
    previous_x, best_x, best_gradient = x, x.clone(), torch.zeros_like(x)
    best_loss = final_losses[rows]
    previous_loss, checkpoint_loss = torch.zeros_like(best_loss), best_loss
    increase_count = torch.zeros_like(rows)
    step_size = torch.full_like(best_loss, 2 * budget.eps)
    for step in range(steps + 1):
        row_targets = None if targets is None else targets[rows]
        logits, current_loss, gradient = search.compute_gradient(x, rows, loss, row_targets)
        is_active = search.record(x, rows, logits)
        improved = (current_loss > best_loss).nonzero()[:, 0]
        best_x[improved], best_gradient[improved] = x[improved], gradient[improved]
        best_loss = torch.fmax(best_loss, current_loss)
        if step:  # As in the authors' code, the first step's loss is compared with 0.
            increase_count += current_loss > previous_loss
            previous_loss = current_loss
        if step in checkpoints:
            is_stalled = increase_count <= MIN_INCREASE_SHARE * checkpoints[step]
            is_stalled |= checkpoint_loss >= best_loss
            # An image whose step size was just halved is exempt from the second condition.
            checkpoint_loss = best_loss.masked_fill(is_stalled, -math.inf)
            step_size = step_size.where(~is_stalled, step_size / 2)
            x = best_x.where(broadcast_per_image(is_stalled), x)
            gradient = best_gradient.where(broadcast_per_image(is_stalled), gradient)
            increase_count.zero_()
        if not is_active.all():
            images = clean, x, previous_x, gradient, best_x, best_gradient
            clean, x, previous_x, gradient, best_x, best_gradient = (t[is_active] for t in images)
            rows, step_size, increase_count, best_loss, previous_loss, checkpoint_loss = (
                t[is_active]
                for t in (
                    rows,
                    step_size,
                    increase_count,
                    best_loss,
                    previous_loss,
                    checkpoint_loss,
                )
            )
        if step == steps or not len(rows):
            break
        direction = compute_ascent_direction(budget, gradient)
        ascended = budget.project(x.addcmul(direction, broadcast_per_image(step_size)), clean)
        if step:
            momentum = (x - previous_x).mul_(1 - STEP_WEIGHT)
            ascended = budget.project(momentum.add_(x.lerp(ascended, STEP_WEIGHT)), clean)
        previous_x, x = x, ascended
    final_losses[rows] = best_loss
    return final_losses
