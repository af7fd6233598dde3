"""The `fast` protocol, which spends passes on the images that they can break.

Two measures steer it, both per image: how far the attacks so far have lowered the margin, and by
how much repeated runs disagree. Where the gradient is sound, runs agree, and a remaining margin is
final. Where they disagree, longer runs and random search can still gain.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.algorithms.bounded.apgd import run_apgd
from attacks.algorithms.bounded.losses import compute_margin_loss, rank_targets
from attacks.algorithms.bounded.search import Search
from attacks.algorithms.bounded.square import run_square
from attacks.evaluation import flags
from attacks.evaluation.cascade import Cascade
from attacks.evaluation.gradient_repair import reverse_gradient, smooth_gradient
from attacks.objectives.logits import compute_margin

TARGET_COUNT = 9
SCREENING_STEPS = 10
# A target is screened if its clean margin is within this multiple of the largest decrease so far.
MAX_SCREENING_RATIO = 4
# These are always screened: a loss can be flat toward the likeliest class, and steep toward others.
MIN_TARGET_COUNT = 3
EOT_DRAW_COUNT = 8
SMOOTHING_DRAW_COUNT = 8
MIN_MARGIN = 1e-12


class Round(NamedTuple):
    """APGD toward each of an image's `target_count` nearest targets whose remaining margin is below
    `decrease_weight` * (its decrease so far) + `spread_weight` * (the disagreement of runs)."""

    steps: int
    target_count: int
    decrease_weight: float
    spread_weight: float


ROUNDS = (
    Round(30, 3, 1, 2),
    Round(100, 2, 0.1, 4),
    *[Round(30, 2, 0.02, 1.5)] * 4,
)
SEARCH_SPREAD_WEIGHT = 7  # Square runs long on an image whose margin is within this many spreads.
QUERY_COUNT = 5000
REFINEMENT_ITERATIONS = range(500, 1100)


class SquareCheckpoint(NamedTuple):
    """The conditions for Square to go on. Its gain is the share of the clean margin removed."""

    min_gain: float
    min_relative_gain_if_near: float  # Relative to the gain of the gradient attacks.
    min_relative_gain: float


SQUARE_CHECKPOINTS = {
    50: SquareCheckpoint(0, 0, 0.6),
    200: SquareCheckpoint(0, 0.15, 0.8),
    1000: SquareCheckpoint(0.3, 0.65, 1),
    2500: SquareCheckpoint(0.6, 0.8, 1),
}


def run_fast(cascade: Cascade) -> None:
    """Run rounds of APGD with each available gradient, then Square where it keeps up with them."""
    search = cascade.search
    gains = torch.zeros_like(search.progress.margins)
    is_near = torch.zeros_like(search.progress.is_broken)
    has_gradient = False
    for suffix, source, rows in _iter_gradient_sources(cascade):
        has_gradient = True
        if source.is_randomized:
            source = replace(source, draw_count=EOT_DRAW_COUNT)
        if len(rows):
            with cascade.enter_stage(f"apgd{suffix}", source) as stage:
                gain, spread = _run_gradient_rounds(stage, rows)
            gains = gains.fmax(gain)
            is_near |= 1 - gain < SEARCH_SPREAD_WEIGHT * spread
    if search.is_randomized:
        if has_gradient:  # Random search gains too little per query to overcome the noise.
            return
        search = replace(search, draw_count=EOT_DRAW_COUNT)
    clean_margins = compute_margin(cascade.clean_logits, search.labels).clamp(min=MIN_MARGIN)
    should_continue = partial(_should_continue_square, clean_margins, gains, is_near)
    with cascade.enter_stage("square", search) as stage:
        rows = stage.select_unbroken(is_near.nonzero()[:, 0])
        run_square(stage.derive("refine"), rows, REFINEMENT_ITERATIONS, stage.progress.images[rows])
        run_square(stage, stage.select_unbroken(), range(QUERY_COUNT), None, should_continue)


def _iter_gradient_sources(cascade: Cascade) -> Iterator[tuple[str, Search, Tensor]]:
    """Yield a stage suffix, a search and its unbroken rows for each gradient worth trying."""
    search = cascade.search

    def select_flagged(*causes: str) -> Tensor:
        rows = [row for row, flag in enumerate(cascade.gradient_flags) if flag in causes]
        return search.select_unbroken(search.labels.new_tensor(rows))

    for suffix, source in cascade.iter_gradient_searches():
        yield suffix, source, search.select_unbroken()
    if not len(search.select_unbroken()):
        return
    for name, forward in cascade.model.repairs.items():
        yield f"+{name}", search.replace_model(forward), search.select_unbroken()
    if len(rows := select_flagged(flags.GRADIENT_MISMATCH)):
        yield "+reversed", replace(search, forward=reverse_gradient(search.forward)), rows
    causes = flags.ZERO_GRADIENT, flags.HIGH_FREQUENCY_GRADIENT, flags.GRADIENT_MISMATCH
    if len(rows := select_flagged(*causes, flags.NON_FINITE_GRADIENT)):
        amplitude = search.budget.to_pixel_amount(search.budget.eps, search.clean) / 2
        smoothed = replace(
            search,
            forward=smooth_gradient(search.forward, amplitude, SMOOTHING_DRAW_COUNT),
            chunk_size=max(search.chunk_size // SMOOTHING_DRAW_COUNT, 1),
            draw_count=SMOOTHING_DRAW_COUNT,
        )
        yield "+smoothed", smoothed, rows


def _run_gradient_rounds(search: Search, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Attack the images at `rows`. Return the (N,) decrease of each image's margin and the
    disagreement of its runs, as shares of its clean margin. Both are NaN for other images."""
    labels = search.labels
    run = partial(run_apgd, loss=compute_margin_loss)
    untargeted = -run(search, rows, steps=SCREENING_STEPS, start=search.clean[rows])
    if not len(rows := search.select_unbroken(rows)):
        return (torch.full_like(untargeted, math.nan),) * 2
    row_logits = search.compute_logits(search.clean[rows], rows)
    logits = row_logits.new_full((len(labels), row_logits.shape[1]), math.nan)
    logits[rows] = row_logits
    targets = rank_targets(logits, labels, TARGET_COUNT)
    clean_margins = logits.gather(1, labels[:, None]) - logits.gather(1, targets)

    margins = torch.full_like(clean_margins, math.inf)  # The lowest so far, for each target.
    decrease = clean_margins[:, 0] - untargeted
    for rank in range(targets.shape[1]):
        is_screened = clean_margins[rows, rank] < MAX_SCREENING_RATIO * decrease[rows]
        is_screened |= rank < MIN_TARGET_COUNT
        screened, distant = (search.select_unbroken(rows[m]) for m in (is_screened, ~is_screened))
        run_toward_target = partial(run, search.derive(rank), targets=targets[:, rank])
        margins[:, rank] = -torch.maximum(
            run_toward_target(screened, steps=SCREENING_STEPS),
            # One step from the clean image is optimal on a linear model.
            run_toward_target(distant, steps=1, start=search.clean[distant]),
        )
        decrease = decrease.fmax(clean_margins[:, rank] - margins[:, rank])
    # A better result toward a target other than the first is a gain, not a disagreement.
    spread = (margins.amin(1) - untargeted).clamp(min=0)
    spread = spread.fmax((margins[:, 0] - untargeted).abs().where(margins.argmin(1) == 0, 0))

    for index, (steps, target_count, decrease_weight, spread_weight) in enumerate(ROUNDS):
        for position, ranks in enumerate(margins.argsort(dim=1, stable=True).T[:target_count]):
            previous, clean_margin, round_targets = (
                table.gather(1, ranks[:, None])[:, 0] for table in (margins, clean_margins, targets)
            )
            reach = decrease_weight * (clean_margin - previous) + spread_weight * spread
            selected = search.select_unbroken(rows[(previous < reach)[rows]])
            current = -run(
                search.derive(index, position), selected, steps=steps, targets=round_targets
            )
            spread = spread.fmax((current - previous).abs().where(current.isfinite(), 0))
            margins.scatter_(1, ranks[:, None], previous.minimum(current)[:, None])
    scale = clean_margins[:, 0].clamp(min=MIN_MARGIN)
    return 1 - margins.amin(1).minimum(untargeted) / scale, spread / scale


def _should_continue_square(
    clean_margins: Tensor,
    gradient_gains: Tensor,
    is_near: Tensor,
    iteration: int,
    rows: Tensor,
    margins: Tensor,
) -> Tensor | bool:
    if not (checkpoint := SQUARE_CHECKPOINTS.get(iteration)):
        return True
    gains = 1 - margins / clean_margins[rows]
    ratio = torch.where(
        is_near[rows], checkpoint.min_relative_gain_if_near, checkpoint.min_relative_gain
    )
    return gains >= (ratio * gradient_gains[rows].clamp(max=1)).clamp(min=checkpoint.min_gain)
