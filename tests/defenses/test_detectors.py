"""Each detector against an independent computation, and the contract that they share."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from bench.common.errors import ConfigError
from bench.storage.arrays import read_arrays, to_npz
from defenses.builder import build_detector
from defenses.calibration import fit_logistic_regression
from defenses.detectors import nnif
from defenses.detectors.base import Training
from defenses.detectors.lid import estimate_dimensionality
from defenses.detectors.trees import flatten_forest, predict_forest_probabilities
from defenses.detectors.verifier import compute_rank_score, compute_ranks
from defenses.observation import Activations, Observation
from defenses.registry import DETECTOR_CLASSES


def classify(images):
    """The classes are the three channels."""
    rows = images.flatten(1) / 255
    return Activations(20 * images.float().mean((2, 3)) / 255, [rows[:, ::2], rows])


def create_labeled_images(count, seed):
    generator, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = generator.normal(100, 20, (count, 3, 4, 4)) + 12 * np.eye(3)[labels][:, :, None, None]
    return Observation(torch.tensor(pixels.clip(0, 255)).byte(), classify), labels


def observe_features(rows, logits=None):
    logits = torch.zeros(len(rows), 2) if logits is None else logits
    return Observation(torch.empty(0), lambda _: Activations(logits, [torch.tensor(rows).float()]))


def test_registered_detectors_declare_stored_type_ids():
    type_ids = [vars(type(build_detector(name)))["type_id"] for name in DETECTOR_CLASSES]
    assert type_ids == [
        *("Combined", "Forest", "Knn", "FeatureForest", "DeepKnn", "Lid", "Mahalanobis", "Nnif"),
        *("MaxSoftmax", "FeatureSqueezing"),
    ]


@pytest.mark.parametrize("name", DETECTOR_CLASSES)
def test_detector_scores_are_reproducible_and_independent_of_batch(name, tmp_path):
    detector, (observation, _) = build_detector(name), create_labeled_images(9, seed=1)
    state, refitted_state = (
        detector.fit(Training(*create_labeled_images(150, seed=0), 3)) for _ in range(2)
    )
    (tmp_path / "state.npz").write_bytes(to_npz(refitted_state, compress=True))
    scores = detector.score(state, observation)
    assert len(scores) == 9 and np.isfinite(scores).all() and len(np.unique(scores, axis=0)) > 1
    np.testing.assert_array_equal(
        detector.score(read_arrays(tmp_path / "state.npz"), observation), scores
    )
    single_scores = [
        detector.score(state, Observation(image[None], classify)) for image in observation.images
    ]
    tolerance = 0.01 if name == "nnif" else 0
    np.testing.assert_allclose(np.concatenate(single_scores), scores, rtol=1e-4, atol=tolerance)


@pytest.mark.parametrize("leaf", [1, 4])
def test_flattened_forest_matches_scikit_learn(leaf, monkeypatch):
    monkeypatch.setattr("defenses.detectors.trees.MAX_TRAVERSALS_PER_CHUNK", 100)
    generator = np.random.default_rng(0)
    rows = generator.integers(0, 6, (400, 5)).astype(np.float32)  # With conflicting duplicates.
    labels = generator.choice([0, 2, 3, 6], 400)
    forest = RandomForestClassifier(15, min_samples_leaf=leaf, random_state=0).fit(rows, labels)
    queries = generator.integers(0, 12, (90, 5)).astype(np.float32) / 2  # On the thresholds too.
    actual = predict_forest_probabilities(flatten_forest(forest, 8), queries)
    np.testing.assert_array_equal(actual[:, forest.classes_], forest.predict_proba(queries))
    assert not actual[:, [1, 4, 5, 7]].any()


@given(st.lists(st.integers(0, 3), min_size=2, max_size=8).filter(any))
def test_rank_score_averages_ties_and_preserves_top_k(votes):
    classes = np.arange(len(votes))
    probabilities = np.tile(np.array(votes) / sum(votes), (len(votes), 1))
    expected = rankdata(-np.array(votes))
    assert compute_ranks(probabilities, classes).tolist() == expected.tolist()
    for k in classes + 1:
        assert ((compute_rank_score(probabilities, classes) > k) == (expected > k)).all()


def test_knn_matches_scikit_learn():
    (train, labels), (observation, _) = (
        create_labeled_images(150, seed=0),
        create_labeled_images(9, seed=1),
    )
    detector, reference_knn = build_detector("knn", neighbours=7), KNeighborsClassifier(7)
    reference_knn.fit(train.images.flatten(1).double(), labels)
    np.testing.assert_allclose(
        detector.predict_probabilities(detector.fit(Training(train, labels, 3)), observation),
        reference_knn.predict_proba(observation.images.flatten(1).double()),
    )


def test_dknn_scores_fraction_of_disagreeing_neighbors():
    angles = np.radians([0, 10, 20, 30, 180, 190, 200, 210])
    train = observe_features(np.stack([np.cos(angles), np.sin(angles)], 1))
    detector = build_detector("dknn", neighbours=4)
    state = detector.fit(Training(train, np.array([0, 0, 0, 1, 1, 1, 1, 1]), 2))
    assert detector.score(state, observe_features([[9, 1], [-0.1, 0]])).tolist() == [0.25, 0]


@pytest.mark.parametrize("dimensions", [2, 5])
def test_lid_estimates_subspace_dimension(dimensions):
    generator = np.random.default_rng(0)
    basis = np.linalg.qr(generator.normal(size=(30, dimensions)))[0].T
    train = generator.uniform(-1, 1, (9000, dimensions))
    queries = generator.uniform(-0.3, 0.3, (99, dimensions))
    detector = build_detector("lid", neighbours=50, reference=9000)
    state = detector.fit(Training(observe_features(train @ basis), np.zeros(9000, int), 1))
    actual = detector.score(state, observe_features(queries @ basis))
    assert actual.mean() == pytest.approx(dimensions, rel=0.1)


def test_lid_excludes_duplicate_neighbors():
    distances = np.array([[0, 0, 1, np.e], [0, 0, 0, 0], [2, 2, 2, 2], [0, 0, 0, 3]])
    assert estimate_dimensionality(distances, maximum=64).tolist() == pytest.approx([2, 64, 64, 64])


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(("count", "width"), [(200, 8), (12, 100), (2, 8)])
def test_mahalanobis_separates_at_any_scale_with_few_images(scale, count, width):
    generator = np.random.default_rng(0)

    def sample_features(count, center):
        rows = generator.normal(size=(count, width)) + center * (-1) ** np.arange(count)[:, None]
        return observe_features(
            scale * np.hstack([rows, np.ones((count, 1))])
        )  # And a constant feature.

    detector = build_detector("mahalanobis")
    state = detector.fit(Training(sample_features(count, 4), np.arange(count) % 2, 2))
    weights = fit_logistic_regression(
        *(detector.score(state, sample_features(40, center)) for center in (4, 0))
    )
    scores = [
        detector.compute_final_score(state, weights, sample_features(50, center))
        for center in (4, 0)
    ]
    assert roc_auc_score(np.arange(100) >= 50, np.concatenate(scores)) > 0.97


def test_mahalanobis_equals_distance_to_nearest_class_mean():
    generator, labels = np.random.default_rng(0), np.arange(40_000) % 2
    mixing_matrix, means = np.array([[2, 1], [0, 1.0]]), np.array([[0, 0], [9, 3.0]])
    train = observe_features(
        generator.normal(size=(len(labels), 2)) @ mixing_matrix + means[labels]
    )
    queries, detector = np.array([[3, -2], [8, 6.0]]), build_detector("mahalanobis")
    expected = (
        cdist(queries, means, "mahalanobis", VI=np.linalg.inv(mixing_matrix.T @ mixing_matrix)).min(
            1
        )
        ** 2
    )
    actual = detector.score(detector.fit(Training(train, labels, 2)), observe_features(queries))
    np.testing.assert_allclose(actual[:, 0], expected, rtol=0.04)


def test_nnif_matches_exact_hessian(monkeypatch):
    """The Kronecker form is exact where every image has the same softmax."""
    monkeypatch.setattr(nnif, "DAMPING", 1e-9)
    torch.manual_seed(0)
    rows, labels = torch.randn(31, 4).double(), torch.arange(31) % 3
    labels[-1] = 0  # The last is the image under test, with its predicted class.
    weights = torch.zeros(3, 5).double()
    weights[:, -1] = torch.tensor([1.0, 0.3, -0.5])

    def compute_losses(flat_weights):
        logits = torch.nn.functional.pad(rows, (0, 1), value=1) @ flat_weights.view(3, 5).T
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    gradients = torch.func.jacrev(compute_losses)(weights.flatten())
    hessian = torch.autograd.functional.hessian(
        lambda w: compute_losses(w)[:-1].mean(), weights.flatten()
    )
    influence_order = (gradients[-1] @ hessian.pinverse(1e-9) @ gradients[:-1].T).argsort(
        descending=True
    )
    distances = (rows[:-1] - rows[-1]).norm(dim=1)
    expected = []
    for indices in (influence_order[:5], influence_order[-5:]):
        selected_distances = distances[indices].sort().values
        expected += [(distances < selected_distances[:, None]).sum(1) / 30, selected_distances]

    logits, detector = weights[:, -1].expand(31, 3), build_detector("nnif", influential=5)
    train = Training(observe_features(rows[:-1].numpy(), logits[:-1]), labels[:-1].numpy(), 3)
    actual = detector.score(detector.fit(train), observe_features(rows[-1:].numpy(), logits[-1:]))
    np.testing.assert_allclose(actual[0], torch.cat(expected), atol=1e-4)


def test_max_softmax_orders_confidences_that_round_to_one():
    logits = torch.tensor([[0.0, 0], [0, 60], [90, 0]])
    assert build_detector("max-softmax").score(
        {}, observe_features([[0]] * 3, logits)
    ).tolist() == [0, -60, -90]


def test_feature_squeezing_scores_larger_softmax_change():
    def classify_by_maximum(images):
        logit = images.flatten(1).amax(1) / 50
        return Activations(torch.stack([logit, 0 * logit], 1), [])

    images = torch.zeros(2, 3, 5, 5, dtype=torch.uint8)
    # One-bit depth makes the first image black, and the median filter makes the second black.
    images[0], images[1, :, 2, 2] = 100, 255
    scores = build_detector("feature-squeezing", bits=1).score(
        {}, Observation(images, classify_by_maximum)
    )
    np.testing.assert_allclose(scores, 2 * torch.tensor([2, 5.1]).sigmoid() - 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("forrest", {}, "Did you mean forest"),
        ("forest", {"tres": 3}, "Did you mean trees"),
        ("forest", {"trees": 0}, "whole number"),
        ("feature-squeezing", {"bits": 9}, "1 to 8"),
    ],
)
def test_build_detector_rejects_invalid_settings(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        build_detector(name, **settings)
