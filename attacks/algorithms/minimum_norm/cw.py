"""The L2 attack of Carlini and Wagner (2017), with one value of c."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.margin import MarginEvaluator, broadcast_per_image
from bench.common.validation import check_number

EARLY_STOP_CHECK_COUNT = 10  # Tests of whether an image's cost still decreases, over all steps.
ADAM_BETAS = 0.9, 0.999
MAX_TANH = 1 - 1e-6  # atanh(1) is infinite.


@dataclass
class CarliniWagner(MinimumNormAttack):
    """Adam on w, with x = (tanh(w) + 1) / 2, to minimize |x - clean|^2 + c * max(margin, -kappa).

    The margin is the true logit minus the largest other logit. The result is the nearest
    adversarial x, or the clean image. An image that has such an x stops when its cost increases.
    """

    type_id = "CarliniWagner"

    c: float = 1.0
    kappa: float = 0.0
    lr: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("c", "kappa", "lr"):
            check_number(name, getattr(self, name))

    @property
    def confidence(self) -> float:
        return self.kappa

    def _search(self, evaluator: MarginEvaluator, clean: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(clean), device=clean.device)
        best, best_distance = clean.clone(), clean.new_full((len(clean),), math.inf)
        w = (2 * clean - 1).clamp(-MAX_TANH, MAX_TANH).atanh()
        first_moment, second_moment = torch.zeros_like(w), torch.zeros_like(w)
        margin, distance, previous_cost = (best_distance.clone() for _ in range(3))
        for step in range(self.steps):
            tanh = w.tanh()
            x = (tanh + 1) / 2 if step else clean
            offset, previous_distance = x - clean[rows], distance
            distance, margin_gradient = offset.square().sum((1, 2, 3)), torch.zeros_like(x)
            is_nearer = distance < best_distance[rows]
            # Momentum moves an image far past the boundary. Until its distance decreases it cannot
            # be a new best, and is assumed to stay adversarial, where the margin adds no gradient.
            is_skipped = (margin < -self.kappa) & (distance > previous_distance) & ~is_nearer
            if (is_evaluated := ~is_skipped).any():
                margin[is_evaluated], margin_gradient[is_evaluated] = (
                    evaluator.compute_margin_and_gradient(x[is_evaluated], rows[is_evaluated])
                )
            needs_recheck = (margin <= -self.kappa) & is_nearer
            if not evaluator.is_full_precision and needs_recheck.any():
                logits = evaluator.compute_logits(x[needs_recheck])
                margin[needs_recheck] = evaluator.compute_margin(logits, rows[needs_recheck])
            is_improved = (margin < -self.kappa) & is_nearer
            best[rows[is_improved]] = x[is_improved]
            best_distance[rows[is_improved]] = distance[is_improved]

            is_unclamped = broadcast_per_image(margin >= -self.kappa)
            gradient = 2 * offset + self.c * margin_gradient * is_unclamped
            w = w - self.lr * _compute_adam_direction(
                gradient * (1 - tanh.square()) / 2, first_moment, second_moment, step + 1
            )

            if step % max(self.steps // EARLY_STOP_CHECK_COUNT, 1) == 0:
                cost = distance + self.c * margin.clamp(min=-self.kappa)
                row_distance = best_distance[rows]
                is_active = ((cost <= previous_cost) | row_distance.isinf()) & (row_distance > 0)
                state = rows, w, first_moment, second_moment, margin, distance, cost
                rows, w, first_moment, second_moment, margin, distance, previous_cost = (
                    tensor[is_active] for tensor in state
                )
                if not len(rows):
                    break
        return best, best_distance.isfinite()


def _compute_adam_direction(
    gradient: Tensor, first_moment: Tensor, second_moment: Tensor, step_count: int
) -> Tensor:
    """Return Adam's direction and update both moments in place. torch.optim cannot drop rows."""
    beta1, beta2 = ADAM_BETAS
    first_moment.lerp_(gradient, 1 - beta1)
    second_moment.lerp_(gradient.square(), 1 - beta2)
    denominator = (second_moment / (1 - beta2**step_count)).sqrt() + 1e-8
    return first_moment / (1 - beta1**step_count) / denominator
