"""The rank-k approximation of `low_rank` in a fixed sequence of matrix products.

Nothing is read back from the device, so the host never waits and the sequence can be compiled.
Squaring X'X s times equals 2^s power iterations. Singular values that this does not separate (those
within about 0.05% in fp32) are treated as tied.
"""

from typing import Any

import torch
from torch import Tensor

SQUARING_COUNT_BY_DTYPE = {torch.float32: 14, torch.float64: 24}
SQUARINGS_PER_NORMALIZATION = 2  # The top eigenvalue stays above columns^-4 in between.


def approximate_by_squaring(x: Tensor, k: int) -> Tensor:
    """Return the rank-`k` approximation of each (rows, columns) matrix of the fp32 or fp64 `x`."""
    if x.shape[1] < x.shape[2]:
        return _SquaringLowRank.apply(x.mT, k).mT
    return _SquaringLowRank.apply(x, k)


def compute_vector_gradient(
    x: Tensor, vectors: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For `vectors` (N, k, columns), return (X V)', (G V)' and the gradient with respect to V'."""
    scores, grad_scores = vectors @ x.mT, vectors @ grad.mT
    return scores, grad_scores, grad_scores @ x + scores @ grad


def compute_input_gradient(
    x: Tensor, vectors: Tensor, scores: Tensor, grad_scores: Tensor, rotations: Tensor
) -> Tensor:
    """Return G V V' + X (W V' + V W'), for W' = `rotations`, as one product."""
    left = torch.cat([grad_scores + rotations @ x.mT, scores], dim=1)
    return left.mT @ torch.cat([vectors, rotations], dim=1)


def _find_top_vector(x: Tensor) -> Tensor:
    """Return a multiple of the top right singular vector of each of `x`, as (N, 1, columns)."""
    power, tiny = x.mT @ x, torch.finfo(x.dtype).tiny
    for _ in range(SQUARING_COUNT_BY_DTYPE[x.dtype] // SQUARINGS_PER_NORMALIZATION):
        power = power / power.diagonal(0, 1, 2).sum(1).clamp_(min=tiny).view(-1, 1, 1)
        for _ in range(SQUARINGS_PER_NORMALIZATION):
            power = power @ power
    # The power is proportional to v v'. Its row with the largest diagonal entry is not zero.
    index = power.diagonal(0, 1, 2).argmax(1).view(-1, 1, 1).expand(-1, 1, x.shape[2])
    return power.gather(1, index)


def _project_out(rows: Tensor, vectors: Tensor) -> Tensor:
    return torch.baddbmm(rows, rows @ vectors.mT, vectors, alpha=-1)


class _SquaringLowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, k: int) -> Tensor:
        vectors = torch.nn.functional.normalize(_find_top_vector(x), dim=2, eps=1e-18)
        for _ in range(k - 1):
            vector = _find_top_vector(_project_out(x, vectors))
            # Beyond the rank of x the residual is rounding error, which is not orthogonal to them.
            vector = _project_out(_project_out(vector, vectors), vectors)
            vector = torch.nn.functional.normalize(vector, dim=2, eps=1e-18)
            vectors = torch.cat([vectors, vector], dim=1)
        ctx.save_for_backward(x, vectors)
        return x @ vectors.mT @ vectors

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, vectors = ctx.saved_tensors
        scores, grad_scores, term = compute_vector_gradient(x, vectors, grad)
        eigenvalues = scores.square().sum(2, keepdim=True)
        is_resolved = eigenvalues > (64 * torch.finfo(x.dtype).eps) ** 2 * eigenvalues[:, :1]
        inverses = eigenvalues.reciprocal().where(is_resolved, 0)
        scale = inverses.amax(1, keepdim=True)
        # With D the Gram matrix of the dropped part, each rotation is term (eigenvalue - D)^-1. The
        # Neumann series of that inverse is the product of I + (D / eigenvalue)^(2^j) over j.
        dropped = _project_out(x, vectors)
        power, ratios = dropped.mT @ dropped * scale, (inverses / scale).nan_to_num(0)
        rotations, is_rank_one = _project_out(term, vectors) * inverses, vectors.shape[1] == 1
        for _ in range(SQUARING_COUNT_BY_DTYPE[x.dtype]):
            weighted = rotations if is_rank_one else rotations * ratios
            rotations, power = torch.baddbmm(rotations, weighted, power), power @ power
            ratios = ratios if is_rank_one else ratios.square()
        for _ in range(3):  # The last power is nearly the projector onto tied directions.
            rotations = torch.baddbmm(rotations, rotations * ratios, power, alpha=-1)
        return compute_input_gradient(x, vectors, scores, grad_scores, rotations), None
