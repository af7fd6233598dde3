"""The forest's own tree against scikit-learn's."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from defenses.detectors.base import Training
from defenses.detectors.trees import fit_forest, predict_forest_probabilities
from defenses.detectors.uint8_tree import grow_tree


def compute_split_impurity(labels, is_right):
    sides = labels[is_right], labels[~is_right]
    return sum(len(side) * (1 - np.square(np.bincount(side) / len(side)).sum()) for side in sides)


@pytest.mark.parametrize("min_samples_leaf", [1, 4])
def test_grow_tree_splits_each_node_at_least_impurity(min_samples_leaf, monkeypatch):
    monkeypatch.setattr("math.isqrt", lambda count: count)  # Every feature is a candidate.
    monkeypatch.setattr("defenses.detectors.uint8_tree.VALUES_PER_BLOCK", 200)
    rng = np.random.default_rng(0)
    rows, labels = 51 * rng.integers(6, size=(160, 3), dtype=np.uint8), rng.integers(7, size=160)
    tree = grow_tree(rows, labels, np.arange(0, 160, 2), min_samples_leaf, rng)
    indices_by_node, leaf_fractions = {0: np.arange(0, 160, 2)}, []
    for node, (left, right) in enumerate(tree.children):
        indices = indices_by_node[node]
        stump = DecisionTreeClassifier(max_depth=1, min_samples_leaf=min_samples_leaf)
        stump.fit(rows[indices], labels[indices])
        assert (left >= 0) == (stump.get_depth() == 1)
        if left < 0:
            leaf_fractions.append(np.bincount(labels[indices], minlength=7) / len(indices))
            continue
        values = rows[indices, tree.feature[node]].astype(int)
        is_right = values > tree.threshold[node]
        assert tree.threshold[node] == (values[~is_right].max() + values[is_right].min()) / 2
        expected = compute_split_impurity(labels[indices], stump.apply(rows[indices]) == 2)
        assert compute_split_impurity(labels[indices], is_right) == pytest.approx(expected)
        indices_by_node |= {left: indices[~is_right], right: indices[is_right]}
    np.testing.assert_array_equal(tree.leaf_fractions, leaf_fractions)


def test_grow_tree_finds_only_varying_feature():
    rows, labels = np.zeros((8, 400), np.uint8), np.arange(8)
    rows[:, 123] = labels
    tree = grow_tree(rows, labels, np.arange(8), 1, np.random.default_rng(0))
    assert tree.feature[tree.children[:, 0] >= 0].tolist() == [123] * 7


def test_fit_forest_on_uint8_rows_has_accuracy_of_scikit_learn():
    rows, labels = load_digits(return_X_y=True)
    train, test = rows[::2].astype(np.uint8), rows[1::2]
    state = fit_forest(train, Training(None, labels[::2], 10), 40, 1)
    accuracy = np.mean(predict_forest_probabilities(state, test).argmax(1) == labels[1::2])
    peer = RandomForestClassifier(40, random_state=0).fit(train, labels[::2])
    assert accuracy == pytest.approx(peer.score(test, labels[1::2]), abs=0.015)
