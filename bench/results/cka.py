"""Linear centered kernel alignment, from Gram matrices (Kornblith et al. 2019)."""

import math
from typing import NamedTuple

import numpy as np

from bench.common.arrays import Array
from bench.results.intervals import Estimate, Z


class CkaValues(NamedTuple):
    """The biased and the debiased estimate of CKA."""

    plain: float  # The SVD paper's. With few images and many features it tends to 1.
    debiased: Array  # (N + 1,): of all images, and then with each image left out.


def compute_cka(first: Array, second: Array) -> CkaValues:
    """Return the CKA of `first` and `second`, the (N, N) Gram matrices of the same images.

    It is NaN if either matrix is of a constant feature.
    """
    first, second = _center_gram(first), _center_gram(second)
    with np.errstate(all="ignore"):
        biased = np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second))
        np.fill_diagonal(first, 0)
        np.fill_diagonal(second, 0)
        debiased = _compute_hsic(first, second) / np.sqrt(
            _compute_hsic(first, first) * _compute_hsic(second, second)
        )
    return CkaValues(float(biased), debiased)


def estimate_jackknife_interval(values: Array) -> Estimate:
    """Return a 95% interval for `values`: a `CkaValues.debiased`, or the difference of two."""
    if not np.isfinite(values).all():
        return Estimate()
    value, half_width = float(values[0]), Z * math.sqrt((len(values) - 2) * values[1:].var())
    return Estimate(value, value - half_width, value + half_width)


def _center_gram(gram: Array) -> Array:
    means = gram.mean(0, dtype=np.float64)
    return gram - means - means[:, None] + means.mean()


def _compute_hsic(k: Array, m: Array) -> Array:
    """Return Song et al.'s unbiased estimate, up to a constant factor, for zero diagonals."""
    k_sums, m_sums, products = k.sum(1), m.sum(1), np.einsum("ij,ij->i", k, m)

    def leave_one_out(total: float, contributions: Array) -> Array:
        return total - np.append(0, contributions)

    n = leave_one_out(len(k), np.ones(len(k)))
    trace = leave_one_out(products.sum(), 2 * products)
    totals = leave_one_out(k_sums.sum(), 2 * k_sums) * leave_one_out(m_sums.sum(), 2 * m_sums)
    cross = leave_one_out(k_sums @ m_sums, k_sums * m_sums + k @ m_sums + m @ k_sums - products)
    return trace + totals / ((n - 1) * (n - 2)) - 2 * cross / (n - 2)
