"""The counter-based generator, against the distributions and a published test vector."""

import numpy as np
import pytest
import torch
from scipy import stats

from attacks.core.counter_rng import RandomKeys
from tests.helpers import batch


def create_keys(count):
    """Consecutive keys, the hardest case for a hash."""
    return RandomKeys(np.arange(count, dtype=np.uint64))


def test_scalars_equal_splitmix64_sequence():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # Seed 1234567.
    actual = RandomKeys(np.array([1234567], np.uint64)).scalars(3)[0]
    assert actual.tolist() == [(value >> 11) / 2**53 for value in expected]


@pytest.mark.parametrize("shape", [(1, 200_000), (200_000, 1), (400, 500)])
def test_dense_draws_follow_distribution_along_rows_and_columns(shape):
    keys, like = create_keys(shape[0]), torch.empty(shape)
    assert stats.kstest(keys.uniform(like, -1, 3).flatten(), stats.uniform(-1, 4).cdf).pvalue > 1e-3
    assert stats.kstest(keys.normal(like, 2).flatten(), stats.norm(0, 2).cdf).pvalue > 1e-3


def test_dense_draws_are_independent_between_rows_and_neighboring_values():
    values = create_keys(200).uniform(torch.empty(200, 20_000), 0, 1).double().numpy()
    correlations = np.corrcoef(values)[np.triu_indices(200, 1)] * np.sqrt(20_000)
    assert stats.kstest(correlations, "norm").pvalue > 1e-3
    assert np.abs(correlations).max() < 5.5
    for first, second in [(values[::2], values[1::2]), (values[:, ::2], values[:, 1::2])]:
        counts = np.histogram2d(first.ravel(), second.ravel(), 64, [[0, 1]] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_draws_of_row_do_not_depend_on_other_rows_or_memory_layout():
    keys, like = create_keys(5), torch.empty(5, 3, 4, 6)
    other_layout = like[3:].double().contiguous(memory_format=torch.channels_last)
    assert keys.normal(like, 1)[3:].double().equal(keys[3:].normal(other_layout, 1))


def test_child_keys_are_distinct_and_accept_one_index_per_row():
    keys = create_keys(100)
    children = [keys.child(step, name, copy) for step in (0, 1) for name in "ab" for copy in (0, 1)]
    assert len(np.unique([child.values for child in children])) == 800
    assert keys.child(np.arange(100)).values[7] == keys.child(7).values[7]


def test_image_keys_depend_on_seed_and_every_pixel_only():
    image = batch(1, (4, 4))[0] / 2
    variants = image + torch.eye(48).view(48, 3, 4, 4) / 255
    keys = [RandomKeys.from_images(variants, seed).values for seed in (0, 1, -1)]
    assert len(np.unique(keys)) == 3 * 48
    assert RandomKeys.from_images(variants[5:6], 0).values == keys[0][5]
