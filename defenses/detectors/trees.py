"""A random forest stored as plain arrays. scikit-learn grows the trees, except on 8-bit rows.

scikit-learn stores every class's fraction at every node, which is 3.4 GB for CIFAR-100. These
arrays store only the nonzero fractions at the leaves.
"""

import numpy as np
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier

from bench.common.arrays import Array
from defenses.detectors.base import State, Training
from defenses.detectors.uint8_tree import Tree, grow_tree

MAX_TRAVERSALS_PER_CHUNK = 100_000  # Of (image, tree) pairs.


def fit_forest(rows: Array, training: Training, tree_count: int, min_samples_leaf: int) -> State:
    """Fit `tree_count` trees to the (N, features) `rows` and the labels of `training`."""
    if rows.dtype != np.uint8:
        # A split reads one feature of many rows, so column-major order is cache-friendly.
        rows = np.asfortranarray(rows, dtype=np.float32)

    def fit_tree(seed: int) -> State:
        """Flatten each tree immediately, so that few are in memory with dense leaves."""
        if rows.dtype == np.uint8:
            rng = np.random.default_rng(seed)
            bootstrap = np.unique(rng.integers(len(rows), size=len(rows)))
            tree = grow_tree(rows, training.labels, bootstrap, min_samples_leaf, rng)
            return _flatten_tree(tree, np.arange(training.classes))
        forest = RandomForestClassifier(1, min_samples_leaf=min_samples_leaf, random_state=seed)
        return flatten_forest(forest.fit(rows, training.labels), training.classes)

    seeds = np.random.SeedSequence(training.seed % 2**64).generate_state(tree_count).tolist()
    trees = Parallel(n_jobs=-1, require="sharedmem")(map(delayed(fit_tree), seeds))
    return _concatenate_trees(trees, training.classes)


def flatten_forest(forest: RandomForestClassifier, class_count: int) -> State:
    """Return the arrays of a fitted `forest` whose labels are in [0, class_count)."""
    trees = []
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        children = np.stack([tree.children_left, tree.children_right], 1)
        arrays = Tree(children, tree.feature, tree.threshold, tree.value[children[:, 0] < 0, 0])
        trees.append(_flatten_tree(arrays, forest.classes_))
    return _concatenate_trees(trees, class_count)


def predict_forest_probabilities(state: State, rows: Array) -> Array:
    """Return `predict_proba` of the forest `state` for `rows`, with a column for every class."""
    chunk_size = max(1, MAX_TRAVERSALS_PER_CHUNK // len(state["nodes"]))
    chunks = [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]
    return np.concatenate([_average_votes(state, chunk) for chunk in chunks])


def _flatten_tree(tree: Tree, classes: Array) -> State:
    children, fractions = tree.children, tree.leaf_fractions
    is_leaf = children[:, 0] < 0
    child_offsets = np.where(is_leaf[:, None], 0, children - np.arange(len(children))[:, None])
    leaves, columns = fractions.nonzero()
    return {
        "nodes": np.array([len(children)]),
        "jumps": child_offsets.astype("i4"),
        "feature": tree.feature.clip(0).astype("i4"),
        "threshold": tree.threshold.copy(),  # A view would keep the whole tree in memory.
        "votes": np.bincount(is_leaf.nonzero()[0][leaves], minlength=len(is_leaf)).astype("i4"),
        "vote_class": classes[columns].astype("i4"),
        "vote_share": fractions[leaves, columns],
    }


def _concatenate_trees(trees: list[State], class_count: int) -> State:
    names = trees[0].keys() - {"classes", "first_vote"}
    state = {name: np.concatenate([tree[name] for tree in trees]) for name in sorted(names)}
    first_vote = _compute_offsets(state["votes"])
    return state | {"classes": np.array(class_count), "first_vote": first_vote}


def _compute_offsets(counts: Array) -> Array:
    return counts.cumsum() - counts


def _average_votes(state: State, rows: Array) -> Array:
    tree_count, class_count = len(state["nodes"]), int(state["classes"])
    # Ordered by tree, so that consecutive traversals read the same nodes.
    nodes = _compute_offsets(state["nodes"]).repeat(len(rows))
    row_indices, active = np.tile(np.arange(len(rows)), tree_count), np.arange(len(nodes))
    while len(active):
        current = nodes[active]
        values = rows[row_indices[active], state["feature"][current]]
        is_right = values > state["threshold"][current]
        jumps = state["jumps"][current, is_right.view(np.uint8)]
        active, jumps = active[jumps > 0], jumps[jumps > 0]  # Only forward, so the loop ends.
        nodes[active] += jumps
    counts = state["votes"][nodes]
    offsets = state["first_vote"][nodes] - _compute_offsets(counts)
    votes = np.arange(counts.sum()) + offsets.repeat(counts)
    flat_indices = row_indices.repeat(counts) * class_count + state["vote_class"][votes]
    totals = np.bincount(flat_indices, state["vote_share"][votes], len(rows) * class_count)
    return totals.reshape(-1, class_count) / tree_count
