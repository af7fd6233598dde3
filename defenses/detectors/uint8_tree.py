"""Grow a random forest's tree on 8-bit features, with all the nodes of a level at once.

The rule is scikit-learn's: the split of least Gini impurity among sqrt(features) random features,
at the midpoint of two values. scikit-learn sums over all classes at every threshold. Here that sum
is updated by one term per row, so the cost does not depend on the class count.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bench.common.arrays import Array

VALUES_PER_BLOCK = 2**15  # So that the temporary arrays stay in the cache.
VALUE_BITS, INDEX_BITS = 8, 27  # The low fields of the sort keys.


class Tree(NamedTuple):
    """The arrays of a tree. A child's index is greater than its parent's."""

    children: Array  # (nodes, 2), negative for a leaf.
    feature: Array
    threshold: Array  # A row whose value is greater goes to the second child.
    leaf_fractions: Array  # (leaves, classes), in the order of the nodes.


def grow_tree(
    rows: Array, labels: Array, indices: Array, min_samples_leaf: int, rng: np.random.Generator
) -> Tree:
    """Return a tree of the uint8 (N, features) `rows` at `indices`. `labels` are class indices."""
    # The candidates of a node are a random window of the shuffled columns: one read for each row.
    window_size = math.isqrt(rows.shape[1])
    columns = np.resize(rng.permutation(rows.shape[1]), rows.shape[1] + window_size - 1)
    rows, labels = rows[indices].take(columns, 1), labels[indices]
    nodes, active = np.zeros(len(rows), int), np.arange(len(rows))
    capacity, node_count, class_count = 2 * len(rows), 1, labels.max() + 1
    children, features = np.full((capacity, 2), -1), np.zeros(capacity, int)
    thresholds = np.zeros(capacity)
    while True:
        active = active[np.argsort(nodes[active] * class_count + labels[active])]
        starts, sizes = _find_runs(nodes[active])
        is_impure = labels[active[starts]] != labels[active[starts + sizes - 1]]
        if not len(active := active[is_impure.repeat(sizes)]):
            break
        level = _Level(nodes[active], labels[active], min_samples_leaf)
        feature, threshold = level.find_splits(rows, active, window_size, rng)
        has_split = ~np.isnan(threshold)
        parents = nodes[active[level.starts[has_split]]]
        children[parents] = node_count + np.arange(2 * len(parents)).reshape(-1, 2)
        features[parents], thresholds[parents] = feature[has_split], threshold[has_split]
        node_count += 2 * len(parents)
        active = active[has_split.repeat(level.sizes)]
        is_right = rows[active, features[nodes[active]]] > thresholds[nodes[active]]
        nodes[active] = children[nodes[active], is_right.astype(int)]
    _, leaves, leaf_sizes = np.unique(nodes, return_inverse=True, return_counts=True)
    counts = np.bincount(leaves * class_count + labels, minlength=len(leaf_sizes) * class_count)
    fractions = counts.reshape(-1, class_count) / leaf_sizes[:, None]
    used = slice(node_count)
    return Tree(children[used], columns[features[used]], thresholds[used], fractions)


class _Level:
    """The rows of a level, sorted by node and class. A group is the rows of a class in a node.

    Once each group is sorted by a feature, a row's index gives its rank in its class, and so the
    change in the squared class counts when it crosses the threshold. That holds for any feature.
    """

    def __init__(self, nodes: Array, labels: Array, min_samples_leaf: int) -> None:
        self.starts, self.sizes = _find_runs(nodes)
        group_starts, group_sizes = _find_runs(nodes * (labels.max() + 1) + labels)
        index, first_index = np.arange(len(nodes)), self.starts.repeat(self.sizes)
        group_index, class_sizes = group_starts.repeat(group_sizes), group_sizes.repeat(group_sizes)
        key_type = np.result_type(np.uint32, np.min_scalar_type(len(nodes) << VALUE_BITS))
        self._group_keys = (group_index << VALUE_BITS).astype(key_type)
        # Replaces the group in a key by the node, and appends the index.
        self._key_offsets = ((first_index - group_index) << VALUE_BITS + INDEX_BITS) + index
        # The left side is the real part, and the right the imaginary: one pass sums both.
        left_changes = 2 * (index - group_index) + 1
        self._changes = left_changes + 1j * (left_changes - 2 * class_sizes)
        left_sizes = index - first_index + 1
        right_sizes = self.sizes.repeat(self.sizes) - left_sizes
        is_valid = np.minimum(left_sizes, right_sizes) >= min_samples_leaf
        left_scales, right_scales = is_valid / left_sizes, is_valid / right_sizes.clip(1)
        self._scales = left_scales - 1j * right_scales
        # The sums run over all nodes. These restart the left at 0, and the right at its total.
        squares = np.add.reduceat(class_sizes, self.starts)
        after = squares.cumsum().repeat(self.sizes)
        before = after - squares.repeat(self.sizes)
        self._score_offsets = after * right_scales - before * left_scales

    def find_splits(
        self, rows: Array, row_indices: Array, window_size: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return each node's column and threshold, which is NaN if the node has no valid split."""
        windows = sliding_window_view(rows, window_size, 1)
        first_columns = rng.integers(windows.shape[1], size=len(self.starts))
        values = np.ascontiguousarray(windows[row_indices, first_columns.repeat(self.sizes)].T)
        block_size = math.ceil(VALUES_PER_BLOCK / len(row_indices))
        blocks = np.split(values, range(block_size, window_size, block_size))
        best_scores = np.vstack(
            [np.maximum.reduceat(self._score_splits(block)[0], self.starts, 1) for block in blocks]
        )
        columns = first_columns + best_scores.argmax(0)
        for node in np.flatnonzero(best_scores.max(0) == 0):  # Draw again, among those that vary.
            node_rows = rows[row_indices[self.starts[node] :][: self.sizes[node]]]
            if len(varying := np.flatnonzero(np.ptp(node_rows, 0))):
                columns[node] = rng.choice(varying)
        (scores,), (keys,) = self._score_splits(rows[row_indices, columns.repeat(self.sizes)][None])
        is_best = scores == np.maximum.reduceat(scores, self.starts).repeat(self.sizes)
        best = np.flatnonzero(is_best)[(is_best.cumsum() - is_best)[self.starts]]
        midpoints = (keys[best] % 2**VALUE_BITS + keys[best + 1] % 2**VALUE_BITS) / 2
        return columns, np.where(scores[best] > 0, midpoints, np.nan)

    def _score_splits(self, values: Array) -> tuple[Array, Array]:
        """Sort the (features, rows) `values` in each node, and score a split after each of them.

        The score is the sum, over both sides, of squared class counts / size. It grows as the Gini
        impurity falls, and is 0 for an invalid split. Also return the sorted (node, value) keys.
        """
        keys = self._group_keys + values
        keys.sort()
        keys = np.left_shift(keys, INDEX_BITS, dtype=np.int64)
        keys += self._key_offsets
        keys.sort()
        squares = self._changes.take(keys & 2**INDEX_BITS - 1)
        np.cumsum(squares, 1, out=squares)
        squares *= self._scales
        scores = squares.real + self._score_offsets
        keys >>= INDEX_BITS
        scores[:, :-1] *= keys[:, :-1] != keys[:, 1:]
        return scores, keys


def _find_runs(values: Array) -> tuple[Array, Array]:
    """Return the start and the length of each run of equal, non-negative `values`."""
    starts = np.flatnonzero(np.diff(values, prepend=-1))
    return starts, np.diff(starts, append=len(values))
