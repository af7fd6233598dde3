"""Tests of whether a model's gradient can be trusted."""

from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks.algorithms.bounded.geometry import compute_ascent_direction
from attacks.algorithms.bounded.losses import rank_targets
from attacks.algorithms.bounded.search import Progress, Search
from attacks.base import enable_differentiation
from attacks.budgets import build_budget
from attacks.core.callables import to_module
from attacks.core.chunks import get_default_chunk_size
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, check_batch, get_image_size
from attacks.core.probe import ModelProperties
from attacks.evaluation import flags
from attacks.evaluation.model import EvaluatedModel
from attacks.objectives.logits import compute_margin

MAX_IMAGE_COUNT = 32
MIN_UNRELIABLE_SHARE = 0.25
NOISE_AMPLITUDE = 0.125 / 255
MIN_GRADIENT_COSINE = 0.3
MAX_MARGIN = 87  # exp(-87) is the smallest normal fp32 number.
# Per pixel. The larger ones serve a model that rounds its input and passes the gradient through.
FINITE_DIFFERENCE_STEPS = (0.25 / 255, 1 / 255, 4 / 255)
MIN_DIFFERENCE_RATIO = 0.1


class GradientDiagnosis(NamedTuple):
    """Why a gradient is unreliable."""

    flag: str  # A key of `FLAG_DESCRIPTIONS`.
    message: str  # The cause, and the number of images that show it.


def diagnose_gradient(
    model: nn.Module,
    images: Tensor,
    eps: float,
    norm: str = "linf",
    input_size: Size | None = None,
) -> GradientDiagnosis | None:
    """Return why the gradient of `model` cannot guide an attack of `eps` in `norm`, or None.

    It tests up to 32 evenly spaced `images` (N, C, H, W), with two gradients and two to six more
    forward passes each. The gradient is unreliable if a quarter of them fail.
    """
    model = to_module(model)
    check_batch(images, torch.zeros(images.shape[:1], dtype=torch.long))
    budget = build_budget(norm, eps)
    if not len(images):
        return None
    with enable_differentiation(model, images.device):
        evaluated = EvaluatedModel(model, images, input_size)
        clean = images.detach()[:: -(-len(images) // MAX_IMAGE_COUNT)]
        clean = clean.to(evaluated.device, evaluated.dtype).clamp(0, 1)
        rows = torch.arange(len(clean), device=clean.device)
        search = Search(
            evaluated.original,
            clean,
            torch.zeros_like(rows),
            budget,
            RandomKeys.from_images(clean, 0),
            get_default_chunk_size(clean.device, False, get_image_size(clean), input_size),
            Progress.create(clean, rows),
        )
        causes = Counter(filter(None, diagnose_images(search, rows, evaluated.properties)))
    if causes.total() < MIN_UNRELIABLE_SHARE * len(clean):
        return None
    flag, count = causes.most_common(1)[0]
    return GradientDiagnosis(
        flag, f"{flags.FLAG_DESCRIPTIONS[flag]} (on {count} of {len(clean)} tested images)"
    )


def diagnose_images(search: Search, rows: Tensor, properties: ModelProperties) -> list[str]:
    """Return the flag of the first gradient test that each image at `rows` fails, or ""."""
    if not len(rows) or properties.is_randomized or not properties.has_gradient:
        return [flags.RANDOMIZED if properties.is_randomized else flags.NO_GRADIENT] * len(rows)
    return [flag for chunk in rows.split(search.chunk_size) for flag in _test_chunk(search, chunk)]


def _test_chunk(search: Search, rows: Tensor) -> list[str]:
    """Test the gradient of the margin between each image's two largest logits."""
    clean, keys = search.clean[rows], search.get_keys(rows).child("diagnosis")
    x, neighbor = (
        keys.child(index).uniform(clean, -NOISE_AMPLITUDE, NOISE_AMPLITUDE).add_(clean).clamp_(0, 1)
        for index in range(2)
    )
    inputs = x.clone().requires_grad_()
    logits = search.forward(inputs.clone())
    first = logits.argmax(1)
    second = rank_targets(logits.detach(), first, 1)[:, 0]
    margins = compute_margin(logits, first, second)
    (gradient,) = torch.autograd.grad(margins.sum(), inputs)
    search.progress.forward_counts[rows] += 1
    search.progress.gradient_counts[rows] += 1
    _, _, neighbor_gradient = search.compute_gradient(
        neighbor, rows, lambda z, _, __: compute_margin(z, first, second)
    )
    # In float64, since the squares of a tiny gradient underflow. MPS has no float64.
    left, right = (values.flatten(1).cpu().double() for values in (gradient, neighbor_gradient))
    cosine = F.cosine_similarity(left, right, eps=1e-60).float().to(clean.device)
    failures = {
        flags.NON_FINITE_GRADIENT: ~gradient.flatten(1).isfinite().all(1),
        flags.ZERO_GRADIENT: ~gradient.flatten(1).any(1),
        flags.SATURATED_LOGITS: margins > MAX_MARGIN,
        flags.HIGH_FREQUENCY_GRADIENT: cosine < MIN_GRADIENT_COSINE,
    }
    is_mismatched = ~torch.stack(list(failures.values())).any(0)
    for step in FINITE_DIFFERENCE_STEPS:
        if not len(pending := is_mismatched.nonzero()[:, 0]):
            break
        direction = compute_ascent_direction(search.budget, gradient[pending])
        direction *= step / search.budget.to_pixel_amount(1, clean)
        high, low = ((x[pending] + sign * direction).clamp_(0, 1) for sign in (1, -1))
        high_margin, low_margin = (
            compute_margin(search.compute_logits(z, rows[pending]), first[pending], second[pending])
            for z in (high, low)
        )
        predicted = (gradient[pending] * (high - low)).flatten(1).sum(1)
        is_mismatched[pending] = high_margin - low_margin < MIN_DIFFERENCE_RATIO * predicted
        if step >= search.budget.to_pixel_amount(search.budget.eps, clean):
            break
    failures[flags.GRADIENT_MISMATCH] = is_mismatched
    columns = torch.stack(list(failures.values()), 1).tolist()
    return [
        next((f for f, failed in zip(failures, row, strict=True) if failed), "") for row in columns
    ]
