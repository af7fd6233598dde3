"""The best rank-k approximation of a matrix, with a gradient that is finite at tied singular
values.

With V the top k eigenvectors of X'X, the approximation is Z = X V V'. Its derivative divides only
by the gaps between a kept and a dropped eigenvalue, whereas the derivative of a full SVD divides by
every gap and is NaN at any tie. If a kept and a dropped eigenvalue are tied, the approximation is
not unique and has no derivative: one best approximation is returned, and the tied pair is treated
as constant.
"""

from typing import Any

import torch
from torch import Tensor

from attacks.surrogates.static_low_rank import (
    approximate_by_squaring,
    compute_input_gradient,
    compute_vector_gradient,
)

MAX_STATIC_SIDE = 48  # Up to this, squaring is also the faster method on a CPU.
MAX_POWER_ITERATIONS = 48  # Beyond this a full eigendecomposition is as cheap.
TOLERANCE_BY_DTYPE = {torch.float64: 1e-12, torch.float32: 1e-5}
HALF_PRECISION_TOLERANCE = 2e-3  # The rounding error of a bf16 feature.


def low_rank(matrices: Tensor, k: int = 1, *, static: bool = False) -> Tensor:
    """Return the sum of the top `k` SVD terms s u v' of each of the uncentered `matrices`.

    The input and the result have the shape (N, rows, columns). On a CPU, large matrices are
    iterated until they converge, unless `static`. Otherwise no operator depends on the values.
    """
    if k >= min(matrices.shape[1:]):
        return matrices
    tolerance = TOLERANCE_BY_DTYPE.get(matrices.dtype, HALF_PRECISION_TOLERANCE)
    with torch.autocast("cpu" if matrices.is_meta else matrices.device.type, enabled=False):
        x = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
        if static or not x.is_cpu or min(x.shape[1:]) <= MAX_STATIC_SIDE:
            return approximate_by_squaring(x, k).to(matrices.dtype)
        return _approximate(x, k, tolerance).to(matrices.dtype)


def _approximate(x: Tensor, k: int, tolerance: float) -> Tensor:
    if k > 1:
        return _approximate_by_eigh(x, k)
    vector, iterations = _run_power_iteration(x.detach(), tolerance)
    converged = iterations > 0
    if converged.all():
        return _PowerIterationLowRank.apply(x, vector, iterations)
    result = torch.empty_like(x)
    result[~converged] = _approximate_by_eigh(x[~converged], k)
    if converged.any():
        result[converged] = _PowerIterationLowRank.apply(
            x[converged], vector[converged], iterations[converged]
        )
    return result


def _run_power_iteration(x: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Return the top right singular vectors (N, 1, columns), and the (N,) iteration counts, which
    are 0 where the iteration did not converge.

    Two start vectors are iterated and must agree. At or near a tie they do not, although each may
    be stationary. Each matrix terminates separately, so that none depends on the rest of the batch.
    """
    # Positive starts lie near the top vector of features that follow a ReLU.
    starts = torch.rand(2, x.shape[2], generator=torch.Generator().manual_seed(0))
    pair = starts.to(x).expand(len(x), -1, -1)
    vector = torch.zeros_like(pair[:, :1])
    iterations = torch.zeros(len(x), dtype=torch.long, device=x.device)
    for iteration in range(1, MAX_POWER_ITERATIONS + 1):
        previous, pair = pair[:, 0], _normalize_rows(_normalize_rows(pair @ x.mT) @ x)
        first, second = pair.unbind(1)
        disagreement = torch.minimum((first - second).norm(dim=1), (first + second).norm(dim=1))
        converged = (disagreement < tolerance) & ((first - previous).norm(dim=1) < 10 * tolerance)
        converged &= iterations == 0
        vector = torch.where(converged.view(-1, 1, 1), pair[:, :1], vector)
        iterations += iteration * converged
        if iterations.all():
            break
    return vector, iterations


def _normalize_rows(rows: Tensor) -> Tensor:
    return rows / rows.norm(dim=-1, keepdim=True)  # NaN for a zero matrix, which never converges.


class _PowerIterationLowRank(torch.autograd.Function):
    """Rank 1 with a large spectral gap: only matrix-vector products, forward and backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, vector: Tensor, iterations: Tensor) -> Tensor:
        ctx.save_for_backward(x, vector, iterations)
        return (vector @ x.mT).mT * vector

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, vector, iterations = ctx.saved_tensors
        scores, grad_scores, term = compute_vector_gradient(x, vector, grad)
        eigenvalue = scores.square().sum(2, keepdim=True)
        # The Neumann series of (eigenvalue - X'X)^-1 orthogonal to the top vector. It converges at
        # the rate of the power iteration; two more terms compensate for the latter's good start.
        rotation = torch.zeros_like(term)
        for iteration in range(int(iterations.max()) + 2):
            term = (term - (term @ vector.mT) * vector) / eigenvalue
            rotation += term * (iteration < iterations + 2).view(-1, 1, 1)
            term = term @ x.mT @ x
        return compute_input_gradient(x, vector, scores, grad_scores, rotation), None, None


def _approximate_by_eigh(x: Tensor, k: int) -> Tensor:
    return _EighLowRank.apply(x, k) if x.shape[1] >= x.shape[2] else _EighLowRank.apply(x.mT, k).mT


class _EighLowRank(torch.autograd.Function):
    """Any k and any gap, from the eigendecomposition of X'X."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, k: int) -> Tensor:
        # Squaring halves the precision, hence float64. A NaN would fail eigh for the whole batch.
        x_float64 = x.double().nan_to_num(0, 0, 0)
        eigenvalues, eigenvectors = torch.linalg.eigh(x_float64.mT @ x_float64)
        kept, dropped = eigenvectors.mT[:, -k:].to(x.dtype), eigenvectors.mT[:, :-k].to(x.dtype)
        gaps = eigenvalues[:, -k:, None] - eigenvalues[:, None, :-k]
        gap_tolerance = 64 * (
            torch.finfo(x.dtype).eps * eigenvalues[:, -k:, None]
            + torch.finfo(torch.float64).eps * eigenvalues[:, -1:, None]
        )
        inverse_gaps = torch.where(gaps > gap_tolerance.abs(), 1 / gaps, 0)
        ctx.save_for_backward(x, kept, dropped, inverse_gaps)
        return x @ kept.mT @ kept

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, kept, dropped, inverse_gaps = ctx.saved_tensors
        scores, grad_scores, vector_gradient = compute_vector_gradient(x, kept, grad)
        rotations = (vector_gradient @ dropped.mT * inverse_gaps).to(x.dtype) @ dropped
        return compute_input_gradient(x, kept, scores, grad_scores, rotations), None
