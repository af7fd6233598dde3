"""Fit the weights of a detector's features, and calibrate its threshold."""

import math

import numpy as np

from bench.common.arrays import Array


def fit_logistic_regression(clean: Array, adversarial: Array) -> Array:
    """Return the weights, then the bias, that separate (N, features) `adversarial` from `clean`."""
    from sklearn.linear_model import LogisticRegression  # Slow to import.
    from sklearn.preprocessing import StandardScaler  # Slow to import.

    rows = np.vstack([clean, adversarial]).astype(np.float64)
    scaler = StandardScaler().fit(rows)
    regression = LogisticRegression(class_weight="balanced", max_iter=2000)
    regression.fit(scaler.transform(rows), np.arange(len(rows)) >= len(clean))
    weights = regression.coef_[0] / scaler.scale_
    return np.append(weights, regression.intercept_[0] - weights @ scaler.mean_)


def calibrate_threshold(clean_scores: Array, false_positive_rate: float) -> float:
    """Return the score that at most `false_positive_rate` percent of new clean images exceed.

    This needs 100 / false_positive_rate - 1 `clean_scores`. With fewer, return their maximum.
    """
    count = len(clean_scores)
    rank = math.ceil(round((count + 1) * (1 - false_positive_rate / 100), 9))
    return float(np.sort(clean_scores)[min(max(rank, 1), count) - 1])
