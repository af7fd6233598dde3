"""The parts of `combined`, and the adaptive attack, against reference results."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn

from defenses.adaptive import AdaptiveAttack, CalibratedDetector
from defenses.builder import build_detector
from defenses.detectors.base import Detector, Training
from defenses.detectors.combined import support_vectors
from defenses.detectors.combined.generation import add_random_perturbation, generate_attacks, run_cw
from defenses.detectors.verifier import Verifier
from defenses.observation import Activations, Observation
from tests.helpers import seeded


def create_smooth_images(count, seed, size=(16, 16)):
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return (60 + 130 * F.interpolate(coarse, size, mode="bicubic")).round().byte()


def classify_by_channel(images):
    """The class is the brightest channel."""
    means = images.float().mean((2, 3))
    return Activations(means, [means])


def test_svm_score_matches_scikit_learn():
    generator = np.random.default_rng(0)
    rows, queries = generator.normal(5, 3, (2, 200, 4))
    is_positive, feature_weights = rows[:, 0] * rows[:, 1] > 25, np.array([1, 1, 1, 3]) / 12**0.5
    scaler = StandardScaler().fit(rows)
    scaled, scaled_queries = (
        feature_weights * 5 * np.tanh(scaler.transform(x) / 5) for x in (rows, queries)
    )
    expected = SVC(C=15, gamma=0.2).fit(scaled, is_positive).decision_function(scaled_queries)
    svm = support_vectors.fit_svm(rows, is_positive, np.array([1, 1, 1, 3]))
    actual = support_vectors.compute_svm_score(svm, torch.from_numpy(queries))
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def fit_combined(images, classify, is_differentiable=True):
    detector, observation = build_detector("combined"), Observation(images, classify)
    training = Training(observation, np.empty(0), 3, 0, classify if is_differentiable else None)
    return detector, detector.fit(training)


@pytest.fixture(scope="module")
def fitted():
    """`combined`, fitted for a linear classifier whose weights are correlated like a gradient."""
    weights = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    weights = (weights + weights.mean(1, keepdim=True) + 0.3 * weights.roll(1, 3)).flatten(1) / 500

    def classify(images):
        return Activations((images.float() - 128).flatten(1) @ weights.T, [])

    return *fit_combined(create_smooth_images(200, 0), classify), classify


def compute_auc(negative, positive):
    return roc_auc_score(np.arange(2 * len(negative)) >= len(negative), np.r_[negative, positive])


@pytest.mark.parametrize("eps", [2, 8, 16])
def test_combined_separates_other_model_gradient_from_clean_and_white_noise(fitted, eps):
    (detector, state, classify), clean = fitted, create_smooth_images(40, 1).float()
    source = seeded(nn.Conv2d, 1, 8, 3)  # It reads the luma, and shares nothing with `classify`.
    x = clean.clone().requires_grad_()
    (gradient,) = torch.autograd.grad((100 * source(x.mean(1, True))).sin().sum(), x)
    white = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    attack_scores, *benign_scores = (
        detector.score(state, Observation((clean + eps * noise.sign()).byte(), classify))
        for noise in (gradient, white, 0 * white)
    )
    assert all(compute_auc(scores, attack_scores) > 0.95 for scores in benign_scores)


def test_combined_score_classifies_four_copies_of_each_image(fitted):
    (detector, state, classify), counts = fitted, []

    def count_images(images):
        counts.append(len(images))
        return classify(images)

    detector.score(state, Observation(create_smooth_images(5, 1), count_images))
    assert sum(counts) == 5 * 4 == 5 * detector.forward_pass_count


def test_combined_stand_in_equals_score_and_its_gradient_lowers_score(fitted):
    (detector, state, classify), clean = fitted, create_smooth_images(20, 1)
    images = clean + torch.randint(3, (20, 1, 16, 16), generator=torch.Generator().manual_seed(0))
    x = images.float().requires_grad_()
    actual = detector.stand_in(state, None, Observation(x, classify))
    scores = detector.score(state, Observation(images.byte(), classify))
    np.testing.assert_allclose(actual.detach(), scores, atol=1e-5)
    stepped = x - 0.01 * torch.autograd.grad(actual.sum(), x)[0].sign()
    assert detector.stand_in(state, None, Observation(stepped, classify)).mean() < actual.mean()


def test_boundary_attack_ends_just_across_linear_boundary(fitted):
    classify, images = fitted[2], create_smooth_images(16, 1).float()
    _, (signed, boundary, *_) = generate_attacks(classify, images, np.random.default_rng(0))
    before, after = (classify(x).logits.topk(2) for x in (images, boundary))
    assert (before.indices[:, 0] != after.indices[:, 0]).float().mean() > 0.7
    assert (-after.values.diff()).median() < 0.2 * (-before.values.diff()).median()
    assert set((signed - images).abs().unique().tolist()) <= {1, 2, 3}


def test_run_cw_crosses_boundary_only_if_classifier_has_gradient(fitted):
    classify, images = fitted[2], create_smooth_images(16, 1)
    classes = classify(images).logits.argmax(1)
    attacked = run_cw(classify, images, classes)
    assert (classify(attacked).logits.argmax(1) != classes).float().mean() > 0.7
    assert run_cw(lambda x: classify(x.detach()), images, classes).equal(images)


def test_random_perturbations_span_budgets_from_1_to_16():
    rng, images = np.random.default_rng(0), torch.full((8, 3, 8, 8), 128.0)
    gradients = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    perturbed = torch.cat([add_random_perturbation(images, gradients, 1, rng) for _ in range(50)])
    assert set((perturbed - 128).abs().amax((1, 2, 3)).tolist()) == set(range(1, 17))


@pytest.mark.parametrize("size", [(1, 1), (3, 40), (33, 70)])
def test_combined_score_is_finite_for_any_size_and_solid_images(size):
    images = create_smooth_images(2, 0, size)
    images[0] = 255
    detector, state = fit_combined(images, classify_by_channel)
    scores = detector.score(state, Observation(images, classify_by_channel))
    assert scores.shape == (2,) and np.isfinite(scores).all()


@pytest.mark.parametrize(
    ("transform_logits", "is_differentiable"),
    [
        (lambda logits: logits + torch.tensor([0, 0, -torch.inf]), True),
        (lambda logits: logits[:, :2], False),
        (lambda logits: logits.round(), True),  # A zero gradient.
    ],
)
def test_combined_score_is_finite_for_degenerate_classifier(transform_logits, is_differentiable):
    def classify(images):
        return Activations(transform_logits(classify_by_channel(images).logits), [])

    images = create_smooth_images(8, 0)
    detector, state = fit_combined(images, classify, is_differentiable)
    assert np.isfinite(detector.score(state, Observation(images, classify))).all()


@dataclass(frozen=True)
class BlueChannelDetector(Detector):
    """Scores the blue channel, which the classifier's loss alone would not decrease."""

    def fit(self, training):
        return {}

    def score(self, state, seen):
        return seen.images[:, 2].float().mean((1, 2)).numpy()


class DifferentiableBlueChannelDetector(BlueChannelDetector):
    def stand_in(self, state, weights, seen):
        return seen.images[:, 2].mean((1, 2))


@dataclass(frozen=True)
class ConstantVerifier(Verifier):
    """Ranks red first, blue second and green third."""

    depends_on_model = False

    def fit(self, training):
        return {}

    def predict_probabilities(self, state, seen):
        return np.tile([0.6, 0.1, 0.3], (len(seen.images), 1))


def create_solid_images(*colors):
    return torch.tensor(colors).byte()[:, :, None, None].repeat(1, 1, 4, 4)


def run_adaptive_attack(detector, threshold, images, steps=60, candidates=()):
    """Attack `images` of the class red at eps=8/255."""
    calibrated = CalibratedDetector(detector, {}, None, threshold)
    guides = classify_by_channel(create_solid_images((99, 120, 0), (120, 99, 9)))
    attack = AdaptiveAttack(
        calibrated, classify_by_channel, classify_by_channel, guides, 8 / 255, steps, 2
    )
    adversarial = attack(
        Observation(images, classify_by_channel), torch.zeros(len(images), dtype=int), candidates
    )
    assert (adversarial.int() - images).abs().max() <= 8
    observation = Observation(adversarial, classify_by_channel)
    return (
        observation.predictions.tolist(),
        (attack.calibrated.compute_scores(observation) <= threshold).tolist(),
        adversarial,
    )


@pytest.mark.parametrize("detector", [BlueChannelDetector(), DifferentiableBlueChannelDetector()])
def test_adaptive_attack_succeeds_only_where_budget_allows(detector):
    images = create_solid_images((110, 100, 56), (110, 100, 59), (117, 100, 50))
    predictions, is_accepted, _ = run_adaptive_attack(detector, 50, images)
    is_successful = (np.array(predictions) != 0) & is_accepted
    assert is_successful.tolist() == [True, False, False]


def test_adaptive_attack_targets_verifier_top_k_over_nearest_class():
    assert run_adaptive_attack(ConstantVerifier(), 2, create_solid_images((110, 108, 100)))[:2] == (
        [2],
        [True],
    )


def test_adaptive_attack_keeps_successful_candidate_only_within_budget():
    images, candidate = (
        create_solid_images((110, 100, 0), (130, 100, 0)),
        create_solid_images((103, 107, 3), (103, 107, 3)),
    )
    predictions, _, adversarial = run_adaptive_attack(
        BlueChannelDetector(), 50, images, steps=1, candidates=[candidate]
    )
    assert torch.equal(adversarial[0], candidate[0]) and predictions == [1, 0]
