"""Orthogonal PGD and the choice between results, on a linear classifier and a linear detector."""

from dataclasses import dataclass, replace

import pytest
import torch

from defenses.adaptive import AdaptiveAttack, CalibratedDetector, remove_projection
from defenses.detectors.base import Detector
from defenses.observation import Activations, Observation

LABELS = torch.zeros(1, dtype=torch.long)


def create_image(*color):
    return torch.tensor(color).byte().view(1, 3, 1, 1).repeat(1, 1, 2, 2)


def classify_by_channel(images):
    logits = images.float().mean((2, 3)) / 4
    return Activations(logits, [logits])


@dataclass(frozen=True)
class BlueDetector(Detector):
    def fit(self, training):
        return {}

    def score(self, state, seen):
        return self.stand_in(state, None, seen).numpy()

    def stand_in(self, state, weights, seen):
        return seen.images[:, 2].float().mean((1, 2))


def build_attack(threshold, classify=classify_by_channel):
    """Return an attack whose only guide is blue, so that joint PGD targets that class."""
    calibrated = CalibratedDetector(BlueDetector(), {}, None, threshold)
    guides = classify(create_image(0, 0, 99))
    return AdaptiveAttack(calibrated, classify, classify, guides, 8 / 255, 40, 2)


def test_remove_projection_returns_orthogonal_component():
    gradient, other = torch.tensor([[3.0, 1, 0], [1e-30, 0, 0]]).view(2, 1, 3, 1, 1)
    assert remove_projection(gradient, other).sign().flatten().tolist() == [0, 1, 0]
    for parallel in (-7 * gradient, 0 * gradient):
        assert remove_projection(gradient, parallel).sign().equal(gradient.sign())


def test_orthogonal_pgd_succeeds_where_joint_pgd_fails(monkeypatch):
    # Blue is out of reach. Green leads, and the detector accepts, within the budget.
    observation = Observation(create_image(110, 100, 55), classify_by_channel)

    def is_successful():
        red, green, blue = build_attack(50)(observation, LABELS).float().mean((0, 2, 3))
        return green > red and blue <= 50

    assert is_successful()
    monkeypatch.setattr(AdaptiveAttack, "_run_orthogonal_pgd", lambda *arguments: None)
    assert not is_successful()


def test_adaptive_attack_without_success_keeps_lowest_misclassified_score():
    observation = Observation(create_image(110, 100, 55), classify_by_channel)
    colors = (103, 107, 55), (103, 107, 50), (103, 107, 52), (110, 100, 47)
    candidates = [create_image(*color) for color in colors]
    attack = replace(build_attack(0), steps=1)
    assert attack(observation, LABELS, candidates).equal(candidates[1])


@pytest.mark.parametrize("channel_count", [1, 3])
def test_adaptive_attack_perturbs_only_channels_of_classifier(channel_count):
    def classify_by_luma(images):
        luma = images.float().mean((2, 3)) @ torch.tensor([0.299, 0.587, 0.114])
        logits = torch.stack([luma - 96, 96 - luma], 1)
        return Activations(logits, [logits])

    attack = replace(build_attack(255, classify_by_luma), channel_count=channel_count)
    observation = Observation(create_image(100, 100, 100), classify_by_luma)
    adversarial = attack(observation, LABELS, [create_image(92, 92, 100)])
    assert classify_by_luma(adversarial).logits.argmax() == 1
    assert (adversarial == adversarial[:, :1]).all() == (channel_count == 1)
