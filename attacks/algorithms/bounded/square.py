"""The Square attack, a random search (Andriushchenko et al. 2020,
https://arxiv.org/abs/1912.00049)."""

import bisect
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from attacks.algorithms.bounded.geometry import compute_norm
from attacks.algorithms.bounded.search import Search
from attacks.budgets import L2, Budget
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import to_device_tensor
from attacks.objectives.logits import compute_margin

INITIAL_AREA_SHARE = 0.8
HALVING_ITERATIONS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
MIN_NORM = 1e-12

# Maps the iteration, and the (M,) rows and margins, to the mask of the images that continue.
ContinuePredicate = Callable[[int, Tensor, Tensor], Tensor | bool]


def run_square(
    search: Search,
    rows: Tensor,
    iterations: range,
    start: Tensor | None = None,
    should_continue: ContinuePredicate | None = None,
) -> None:
    """Lower the margins of the images at `rows`, with at most one query per iteration.

    The entries of `iterations` set the window size, so a range that starts late refines `start`,
    the first iterates of `rows`. By default these are random stripes (L-inf) or tiles (L2).
    """
    if not len(rows):
        return
    budget, clean, keys = search.budget, search.clean[rows], search.get_keys(rows)
    draw_start, propose = (
        (_draw_tiles, _propose_l2) if isinstance(budget, L2) else (_draw_stripes, _propose_linf)
    )
    x = draw_start(budget, clean, keys.child("start")) if start is None else start.clone()
    logits = search.compute_logits(x, rows)
    margins = compute_margin(logits, search.labels[rows]).nan_to_num_(math.inf)
    search.record(x, rows, logits)
    for iteration in iterations:
        is_active = ~search.progress.is_broken[rows]
        if should_continue:
            is_active &= should_continue(iteration, rows, margins)
        if not is_active.all():
            rows, clean, x, margins = (t[is_active] for t in (rows, clean, x, margins))
            keys = search.get_keys(rows)
            if not len(rows):
                return
        area_share = INITIAL_AREA_SHARE / 2 ** bisect.bisect_left(HALVING_ITERATIONS, iteration)
        side = round(math.sqrt(area_share * x.shape[2] * x.shape[3]))
        # Truncated to fp32 for MPS. Rounding could give 1, which is a window outside the image.
        draws = keys.child(iteration).scalars(5 + x.shape[1]) // 2**-24 * 2**-24
        changed, proposals = propose(
            budget, x, clean, side, to_device_tensor(draws, x.device, torch.float32)
        )
        if not len(changed):
            continue
        logits = search.compute_logits(proposals, rows[changed])
        new_margins = compute_margin(logits, search.labels[rows[changed]])
        better = (new_margins < margins[changed]).nonzero()[:, 0]
        if len(better):
            accepted, proposals = changed[better], proposals[better]
            x[accepted], margins[accepted] = proposals, new_margins[better]
            search.record(proposals, rows[accepted], logits[better])


def _draw_signs(keys: RandomKeys, like: Tensor, *shape: int) -> Tensor:
    """Return (N, *`shape`) values of -1 or 1, with the dtype and device of `like`."""
    draws = torch.from_numpy(keys.scalars(math.prod(shape))).view(-1, *shape)
    return _convert_to_signs(draws).to(like)


def _convert_to_signs(draws: Tensor) -> Tensor:
    return (2 * draws).floor_().mul_(2).sub_(1)


def _locate_windows(x: Tensor, side: int, draws: Tensor) -> Tensor:
    """Return the (N, C, `side`^2) indices into `x.flatten(2)` of the windows that the (N, 2)
    uniform `draws` select. Unlike the authors' windows, they reach the last row and column."""
    height, width = x.shape[2:]
    top, left = (
        (draws[:, 0] * (height - side + 1)).long(),
        (draws[:, 1] * (width - side + 1)).long(),
    )
    offsets = torch.arange(side, device=x.device)
    indices = (top * width + left)[:, None, None] + (offsets[:, None] * width + offsets).flatten()
    return indices.expand(-1, x.shape[1], -1)


def _draw_stripes(budget: Budget, clean: Tensor, keys: RandomKeys) -> Tensor:
    signs = _draw_signs(keys, clean, clean.shape[1], 1, clean.shape[3])
    return clean.add(signs, alpha=budget.eps).clamp_(0, 1)


def _propose_linf(
    budget: Budget, x: Tensor, clean: Tensor, side: int, draws: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the indices of the images that their proposal changes, and those proposals."""
    window = _locate_windows(x, min(max(side, 1), *x.shape[2:]), draws)
    signs = _convert_to_signs(draws[:, 5:, None]).to(x.dtype)
    values = clean.flatten(2).gather(2, window).add_(signs, alpha=budget.eps).clamp_(0, 1)
    changed = (values != x.flatten(2).gather(2, window)).flatten(1).any(1).nonzero()[:, 0]
    proposals = x.index_select(0, changed).flatten(2).scatter_(2, window[changed], values[changed])
    return changed, proposals.unflatten(2, x.shape[2:])


@functools.lru_cache(maxsize=32)
def _build_pattern(side: int) -> Tensor:
    """Return a (2, `side`, `side`) pair of opposite bumps of unit norm, and its transpose."""

    def build_bump(height: int) -> Tensor:
        row_distance, column_distance = ((torch.arange(n) - n // 2).abs() for n in (height, side))
        weights = torch.arange(1, side // 2 + 2, dtype=torch.float64) ** -2
        bump = weights.flip(0).cumsum(0).flip(0)[row_distance[:, None].maximum(column_distance)]
        return bump / bump.norm()

    pattern = torch.cat([build_bump(side // 2), -build_bump(side - side // 2)])
    return torch.stack([pattern, pattern.T]) / pattern.norm()


def _scale_to_budget(budget: Budget, delta: Tensor, clean: Tensor) -> Tensor:
    factor = budget.eps / compute_norm(budget, delta).clamp_(min=MIN_NORM)
    return clean.addcmul(delta, factor).clamp_(0, 1)


def _draw_tiles(budget: Budget, clean: Tensor, keys: RandomKeys) -> Tensor:
    channels, height, width = clean.shape[1:]
    side = max(min(height, width) // 5, 1)
    grid = height // side, width // side
    is_transposed = (_draw_signs(keys.child("transpose"), clean, 1, *grid) > 0).long()
    tiles = _build_pattern(side).to(clean)[is_transposed]
    tiles = tiles * _draw_signs(keys, clean, channels, *grid, 1, 1)
    tiled = tiles.transpose(3, 4).flatten(4).flatten(2, 3)
    top, left = height % side // 2, width % side // 2
    delta = torch.zeros_like(clean)
    delta[:, :, top : top + tiled.shape[2], left : left + tiled.shape[3]] = tiled
    return _scale_to_budget(budget, delta, clean)


def _propose_l2(
    budget: Budget, x: Tensor, clean: Tensor, side: int, draws: Tensor
) -> tuple[Tensor, Tensor]:
    """Move the perturbation's mass from one window to another. The result is `_propose_linf`'s."""
    side = min(max(side, 3) | 1, *x.shape[2:])
    receiver, donor = _locate_windows(x, side, draws), _locate_windows(x, side, draws[:, 2:])
    delta = (x - clean).flatten(2)
    unused_mass = (budget.eps**2 - delta.square().sum((1, 2), keepdim=True)).clamp_(min=0)
    previous = delta.gather(2, receiver)
    previous_mass = previous.square().sum(2, keepdim=True)
    # With the receiver cleared, an overlap of the windows counts once.
    donor_mass = delta.scatter_(2, receiver, 0).gather(2, donor).square().sum(2, keepdim=True)
    pattern = _build_pattern(side).to(x).flatten(1)[(draws[:, 4:5] < 0.5).long()]
    values = pattern * _convert_to_signs(draws[:, 5:, None]).to(x.dtype)
    values += previous / previous_mass.sqrt().clamp_(min=MIN_NORM)
    mass = unused_mass / x.shape[1] + previous_mass + donor_mass
    values *= mass.sqrt() / values.norm(dim=2, keepdim=True).clamp_(min=MIN_NORM)
    delta.scatter_(2, donor, 0).scatter_(2, receiver, values)
    return torch.arange(len(x), device=x.device), _scale_to_budget(budget, delta.view_as(x), clean)
