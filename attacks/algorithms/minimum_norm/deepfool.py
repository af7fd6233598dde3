"""DeepFool (Moosavi-Dezfooli et al. 2016), in L2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.base import MinimumNormAttack
from attacks.algorithms.minimum_norm.margin import MarginEvaluator, broadcast_per_image
from bench.common.validation import check_integer, check_number

MIN_STEP = 1e-4  # From the authors' code. Without it, x can converge without crossing the boundary.


@dataclass
class DeepFool(MinimumNormAttack):
    """x <- x + (1 + overshoot) * gap / |w|^2 * w, for the class whose linearized boundary is
    nearest: gap is the true logit minus that class's logit, and w is the gradient of -gap.

    Each step considers the `candidates` classes of highest logit, including the true class. w is
    set to zero at pixels that it would move out of [0, 1].
    """

    type_id = "DeepFool"

    overshoot: float = 0.02
    candidates: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("overshoot", self.overshoot)
        check_integer("candidates", self.candidates, high=100_000)
        check_number("candidates", self.candidates, low=2)

    def _search(self, evaluator: MarginEvaluator, clean: Tensor) -> tuple[Tensor, Tensor]:
        x, rows = clean.clone(), torch.arange(len(clean), device=clean.device)
        is_adversarial = torch.zeros_like(evaluator.invalid_gradient_mask)
        for step in range(self.steps + 1):
            logits = evaluator.compute_logits(x[rows])
            is_adversarial[rows] = evaluator.compute_margin(logits, rows) < 0
            is_active = ~(is_adversarial | evaluator.invalid_gradient_mask)[rows]
            rows, logits = rows[is_active], logits[is_active]
            if step == self.steps or not len(rows):
                break
            delta = self._compute_boundary_step(evaluator, x[rows], rows, logits)
            x[rows] = (x[rows] + (1 + self.overshoot) * delta).clamp(0, 1)
        return x, is_adversarial

    def _compute_boundary_step(
        self, evaluator: MarginEvaluator, x: Tensor, rows: Tensor, exact_logits: Tensor
    ) -> Tensor:
        labels = evaluator.labels[rows, None]
        gaps = (exact_logits.gather(1, labels) - exact_logits).scatter(1, labels, math.inf)
        candidate_count = min(self.candidates, gaps.shape[1]) - 1
        gaps, candidate_classes = gaps.topk(candidate_count, largest=False)
        min_distance, delta = torch.full_like(gaps[:, 0], math.inf), torch.zeros_like(x)
        for chunk, logits, compute_gradient in evaluator.iter_chunks(x, rows):
            scores = logits.gather(1, candidate_classes[chunk]) - logits.gather(1, labels[chunk])
            can_increase, can_decrease = x[chunk] < 1, x[chunk] > 0
            for gap, score in zip(gaps[chunk].T, scores.T, strict=True):
                w = compute_gradient(score)
                w = w * torch.where(w > 0, can_increase, can_decrease)
                norm = w.flatten(1).norm(dim=1)
                distance = gap / norm
                is_nearer = distance < min_distance[chunk]
                min_distance[chunk] = distance.where(is_nearer, min_distance[chunk])
                step = broadcast_per_image((distance + MIN_STEP) / norm) * w
                delta[chunk] = step.where(broadcast_per_image(is_nearer), delta[chunk])
        evaluator.invalid_gradient_mask[rows] |= min_distance.isinf()
        return delta
