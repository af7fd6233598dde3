"""The low-rank approximation against an exact SVD and finite differences."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attacks import low_rank


@pytest.fixture(autouse=True, scope="module", params=["static", "iterated"])
def select_method(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        max_side = {"static": 1000, "iterated": 0}[request.param]
        monkeypatch.setattr("attacks.surrogates.low_rank.MAX_STATIC_SIDE", max_side)
        yield


def build_matrix(values, shape=(9, 7), seed=0):
    generator = torch.Generator().manual_seed(seed)
    u, v = (
        torch.linalg.qr(torch.randn(side, len(values), generator=generator, dtype=torch.float64)).Q
        for side in shape
    )
    return (u * torch.tensor(values, dtype=torch.float64) @ v.T)[None]


def truncate_svd(x, k):
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    return u[..., :k] * s[..., None, :k] @ vh[..., :k, :]


def compute_value_and_gradient(function, x, k=1):
    x = x.clone().requires_grad_()
    weights = torch.arange(x[0].numel()).view_as(x[0]).cos().to(x.dtype)
    value = function(x, k)
    return value.detach(), torch.autograd.grad((value * weights).sum(), x)[0]


@given(
    st.integers(5, 30),
    st.integers(5, 30),
    st.integers(1, 3),
    st.floats(0.05, 0.999),
    st.sampled_from([1e-8, 1.0, 1e8]),
    st.integers(0, 1000),
)
def test_low_rank_matches_exact_svd_in_float64(rows, columns, k, ratio, scale, seed):
    rank = min(rows, columns)
    values = [scale * ratio ** min(i, 3) * (1 - max(i - 3, 0) / rank) for i in range(rank)]
    x = build_matrix(values, (rows, columns), seed)
    (value, gradient), expected = (
        compute_value_and_gradient(low_rank, x, k),
        compute_value_and_gradient(truncate_svd, x, k),
    )
    assert (value - expected[0]).norm() < 1e-9 * expected[0].norm()
    assert (gradient - expected[1]).norm() < 1e-8 * expected[1].norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("ratio", [0.4, 0.63, 0.9, 0.99])
def test_low_rank_matches_exact_svd_in_lower_precision(dtype, tolerance, ratio):
    values = [1, *(ratio * (1 - i / 60) for i in range(47))]
    x = build_matrix(values, (48, 80)).to(dtype)
    for actual, expected in zip(
        compute_value_and_gradient(low_rank, x),
        compute_value_and_gradient(truncate_svd, x.double()),
        strict=True,
    ):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("values", "k"), [([3, 1, 1, 1], 1), ([3, 3, 1, 1], 2), ([2], 1), ([5, 2, 2], 3)]
)
def test_low_rank_gradient_is_exact_for_ties_within_kept_or_dropped_values(values, k):
    x = build_matrix(values).requires_grad_()
    torch.testing.assert_close(low_rank(x, k), truncate_svd(x, k))
    assert torch.autograd.gradcheck(lambda x: low_rank(x, k), x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    ("values", "k"), [([2, 2, 1], 1), ([3, 2, 2, 1], 2), ([1] * 7, 1), ([2], 3)]
)
def test_low_rank_is_optimal_for_tie_between_kept_and_dropped_values(values, k, dtype):
    x = build_matrix(values).to(dtype)
    value, gradient = compute_value_and_gradient(low_rank, x, k)
    min_error = torch.tensor(values[k:], dtype=dtype).norm()  # Eckart and Young.
    torch.testing.assert_close((x - value).norm(), min_error)
    assert torch.linalg.matrix_rank(value, rtol=1e-5) <= k
    assert gradient.abs().max() < 20


def test_low_rank_isolates_zero_tied_and_nan_matrices_in_batch():
    regular, tied = build_matrix([3, 1, 0.5]), build_matrix([2, 2])
    matrices = torch.cat([0 * tied, tied, regular, torch.nan * tied])
    value, gradient = compute_value_and_gradient(low_rank, matrices)
    assert not value[0].any()
    assert gradient[:3].isfinite().all()
    torch.testing.assert_close(
        (value[2:3], gradient[2:3]), compute_value_and_gradient(low_rank, regular)
    )
