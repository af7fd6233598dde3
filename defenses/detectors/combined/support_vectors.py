"""A scikit-learn support vector machine (SVM) stored as one array, with a differentiable score.

Row 0 holds the feature means and the bias, row 1 the standard deviations and row 2 the feature
weights. Each other row is a support vector and its dual coefficient.
"""

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor

from bench.common.arrays import Array

SVM_C = 15
SVM_GAMMA = 0.2  # Of the Gaussian kernel, on rows whose variances sum to 1.
SOFT_CLIP_STD = 5  # Without clipping, an outlier would have a kernel of 0 with every example.


def fit_svm(rows: Array, is_positive: Array, feature_weights: Array) -> Array:
    """Return the SVM array for (N, F) `rows`, (N,) `is_positive` and (F,) `feature_weights`."""
    scaler = StandardScaler().fit(rows)
    unit_weights = feature_weights / np.linalg.norm(feature_weights)
    scaling = np.stack([scaler.mean_, scaler.scale_, unit_weights])
    scaled = _scale_features(torch.from_numpy(rows), torch.from_numpy(scaling))
    svm = SVC(C=SVM_C, gamma=SVM_GAMMA).fit(scaled.numpy(), is_positive)
    coefficients = np.concatenate([svm.intercept_, [0, 0], svm.dual_coef_[0]])
    return np.column_stack([np.vstack([scaling, svm.support_vectors_]), coefficients])


def compute_svm_score(svm: Array, rows: Tensor) -> Tensor:
    """Return the (N,) `decision_function` of the array `svm` for float64 (N, F) `rows`."""
    parameters = torch.from_numpy(svm)
    scaled, vectors = _scale_features(rows, parameters[:3, :-1]), parameters[3:, :-1]
    row_terms = scaled.square().sum(1, keepdim=True) - 2 * scaled @ vectors.T
    kernel = (-SVM_GAMMA * (row_terms + vectors.square().sum(1))).exp()
    return kernel @ parameters[3:, -1] + parameters[0, -1]


def _scale_features(rows: Tensor, scaling: Tensor) -> Tensor:
    mean, std, weights = scaling
    return weights * SOFT_CLIP_STD * ((rows - mean) / std / SOFT_CLIP_STD).tanh()
