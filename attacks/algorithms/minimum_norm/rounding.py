"""Round an adversarial image to 8 bits so that it stays adversarial."""

import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.margin import MarginEvaluator

MAX_REPAIR_ITERATIONS = 30
OVERSHOOT = 1.1


def round_adversarial(
    evaluator: MarginEvaluator, x: Tensor, clean: Tensor, rows: Tensor, confidence: float
) -> Tensor:
    """Return `x` (N, C, H, W) rounded to 8 bits, with the images at `rows` kept adversarial by a
    margin of `confidence`.

    Most values of a minimal perturbation are below 0.5/255, so rounding can undo it. Each repair
    then changes by 1/255 the pixels that lower the margin most per added distance from `clean`, as
    many as the gradient predicts to be necessary.
    """
    pixels_8bit, clean_8bit = (255 * x).round(), 255 * clean
    for iteration in range(MAX_REPAIR_ITERATIONS):
        if not len(rows):
            break
        logits = evaluator.compute_logits(pixels_8bit[rows] / 255)
        margin = evaluator.compute_margin_upper_bound(logits, rows) + confidence
        rows, margin = rows[margin >= 0], margin[margin >= 0]
        if len(rows):
            current = pixels_8bit[rows]
            _, gradient = evaluator.compute_margin_and_gradient(current / 255, rows)
            delta = (current - gradient.sign()).clamp(0, 255) - current
            cost = (2 * delta * (current - clean_8bit[rows]) + 1).clamp(min=1)
            # The overshoot grows, so that an irregular boundary takes few iterations.
            required_gain = margin * OVERSHOOT ** (1 + iteration**2 / 4)
            pixels_8bit[rows] += delta * _select_pixels(
                -delta * gradient / 255, cost, required_gain
            )
    return pixels_8bit / 255


def _select_pixels(gain: Tensor, cost: Tensor, required_gain: Tensor) -> Tensor:
    """Return the mask of the fewest pixels, by `gain` / `cost`, that exceed `required_gain`."""
    order = (gain / cost).flatten(1).argsort(dim=1, descending=True, stable=True)
    gains = gain.flatten(1).gather(1, order)
    is_selected = gains.cumsum(1) - gains <= required_gain[:, None]
    return torch.zeros_like(is_selected).scatter_(1, order, is_selected).view_as(gain)
