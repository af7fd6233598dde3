"""The ROC curve of a detector."""

import numpy as np

from bench.common.arrays import Array


def compute_roc_curve(clean: Array, attacked: Array) -> tuple[Array, Array]:
    """Return the false and the true positive rates, in %, for the scores `clean` and `attacked`."""
    from sklearn.metrics import roc_curve  # Slow to import.

    is_attacked = np.arange(len(clean) + len(attacked)) >= len(clean)
    fpr, tpr, _ = roc_curve(is_attacked, np.concatenate([clean, attacked]))
    return 100 * fpr, 100 * tpr
