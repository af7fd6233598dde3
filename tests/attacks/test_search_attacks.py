"""APGD, FAB-T and Square, against closed forms on linear models."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import attacks
from attacks.algorithms.bounded.apgd import compute_checkpoints
from attacks.algorithms.bounded.fab import project_onto_hyperplane
from attacks.algorithms.bounded.losses import compute_dlr_loss
from attacks.budgets import build_budget
from attacks.registry import SEARCH_CLASSES
from bench.common.errors import ConfigError
from tests.attacks.linear_problem import compute_distance, create_linear_problem
from tests.helpers import Net, batch, seeded

parametrize_norms = pytest.mark.parametrize("norm", ["linf", "l2"])


@parametrize_norms
@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("name", SEARCH_CLASSES)
def test_search_attack_breaks_linear_model_within_budget(name, class_count, norm):
    model, images, labels, distances, eps = create_linear_problem(class_count, norm)
    steps = 200 if name == "square" else 15
    adversarial = attacks.build(name, eps=eps, norm=norm, steps=steps)(model, images, labels)
    is_broken = model(adversarial).argmax(1) != labels
    assert (compute_distance(adversarial, images, norm) <= eps * (1 + 1e-5)).all()
    assert not is_broken[distances > eps].any()
    # An untargeted or random search may miss an image whose boundary is nearly eps away.
    reach = {"apgd-t": 0.9, "fab-t": 0.9, "square": 0.3 if norm == "l2" else 0.5}.get(name, 0.5)
    assert (distances < reach * eps).any()
    assert is_broken[distances < reach * eps].all()


@parametrize_norms
@pytest.mark.parametrize("name", SEARCH_CLASSES)
def test_search_attack_result_is_independent_of_batch(name, norm):
    model, (images, _) = seeded(Net).double(), batch(3, (9, 11))
    labels = model(images).argmax(1)
    attack = attacks.build(name, eps=0.03, norm=norm, steps=5, chunk_size=2)
    together, alone = attack(model, images, labels), attack(model, images[2:], labels[2:])
    torch.testing.assert_close(together[2:], alone)
    assert name == "fab-t" or not torch.equal(alone, images[2:])  # FAB keeps only successes.


def test_apgd_stops_each_image_at_its_first_success():
    model, images, labels, distances, eps = create_linear_problem(2, "linf")
    counts = attacks.build("apgd-ce", eps=eps, steps=20).run(model, images, labels).gradients_each
    assert (counts[distances < 0.8 * eps] <= 3).all()
    assert (counts[distances > eps] == 21).all()


def test_checkpoints_match_published_schedule():
    assert list(compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_dlr_loss_matches_definition():
    logits, labels = torch.tensor([[5.0, 1.0, 3.0, -1.0, 2.0]]), torch.tensor([0])
    assert compute_dlr_loss(logits, labels, None).item() == pytest.approx(-2 / 3)
    assert compute_dlr_loss(logits, labels, torch.tensor([3])).item() == pytest.approx(-6 / 3.5)


@parametrize_norms
def test_hyperplane_projection_matches_root_finder(norm):
    torch.manual_seed(0)
    x, normal = torch.rand(2, 6, 1, 5, 5, dtype=torch.float64)
    normal = (normal - 0.5) * (normal > 0.2)
    values = torch.tensor([0, 0.01, -0.5, 1.2, -1.5, 100], dtype=torch.float64)
    moves = project_onto_hyperplane(build_budget(norm, 0.1), x, normal, values)
    for point, weight, value, move in zip(
        *(t.numpy() for t in (x, normal, values, moves)), strict=True
    ):
        direction = -np.sign(value) * (weight if norm == "l2" else np.sign(weight))

        def compute_residual(level, point=point, weight=weight, value=value, direction=direction):
            return value + (weight * ((point + level * direction).clip(0, 1) - point)).sum()

        level = brentq(compute_residual, 0, 1e6) if value * compute_residual(1e6) < 0 else 1e6
        np.testing.assert_allclose(move, (point + level * direction).clip(0, 1) - point, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("square", {"steps": 0}, "steps must be"),
        ("apgd-ce", {"norm": "l2"}, "needs an eps"),
        ("apgd-t", {"target_cout": 2}, "Did you mean target_count"),
        (["diverse", "apgd-ce"], {}, "cannot be combined"),
    ],
)
def test_build_rejects_invalid_search_settings(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        attacks.build(name, **settings)


def test_apgd_skips_repair_that_exceeds_max_gradients():
    """The boundary is 1.3 levels away, so rounding undoes the success and a repair would start."""

    def classify(images):
        score = 255 * images.mean((1, 2, 3)) - 101.3
        return torch.stack([-score, score], 1)

    images = torch.full((1, 3, 2, 2), 100 / 255)
    unlimited, limited = (
        attacks.build("apgd-ce", eps=1.4 / 255, **settings).run(classify, images, [0])
        for settings in ({"steps": 5}, {"max_gradients": 6})
    )
    assert limited.gradients <= 6 < unlimited.gradients
