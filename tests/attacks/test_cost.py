"""`max_gradients`, against passes that are counted in the model."""

from dataclasses import dataclass, replace

import pytest
import torch

import attacks
from attacks.rules.base import Rule
from bench.common.errors import ConfigError
from tests.helpers import Net, batch, seeded

EPS = 16 / 255


@dataclass(frozen=True)
class Repeat(Rule):
    """A user's rule whose sample count has another name, and a lower bound."""

    inner: Rule
    repeats: int = 8
    unrelated: int = 7

    def __post_init__(self):
        if self.repeats < 3:
            raise ValueError("repeats must be at least 3")

    def update(self, x, state, step):
        return sum(self.inner.update(x, None, step)[0] for _ in range(self.repeats)), None


@pytest.mark.parametrize("name", attacks.RECIPES)
def test_build_fits_every_recipe_within_one_step(name):
    attack = attacks.build(name, max_gradients=50)
    assert attack.gradients <= 50
    assert name == "fgsm" or replace(attack, steps=attack.steps + 1).gradients > 50


@pytest.mark.parametrize(
    ("name", "settings", "steps", "copies", "step_size"),
    [
        ("mi-fgsm", {"max_gradients": 4}, 4, [], EPS / 4),
        ("di-fgsm", {"max_gradients": 40}, 40, [1], EPS / 10),
        ("pgd", {"max_gradients": 5}, 5, [], EPS / 4),
        ("bsr", {"max_gradients": 25}, 12, [2], EPS / 10),
        ("bsr", {"max_gradients": 400}, 20, [20], EPS / 10),
        ("admix-ti-dim", {"max_gradients": 60}, 10, [2, 3, 1], EPS / 10),
        ("si-ni-fgsm", {"max_gradients": 13}, 6, [2], EPS / 6),
        ("di-fgsm", {"max_gradients": 40, "steps": 8}, 8, [5], EPS / 8),
        ("si-ni-fgsm", {"max_gradients": 100, "steps": 10}, 10, [5], EPS / 10),
        ("bsr", {"max_gradients": 25, "shuffle": {"copies": 5}, "step_size": 0.01}, 5, [5], 0.01),
    ],
)
def test_build_follows_documented_rule(name, settings, steps, copies, step_size):
    attack = attacks.build(name, **settings)
    assert (attack.steps, [view.copies for view in attack.views]) == (steps, copies)
    assert attack.effective_step_size == pytest.approx(step_size)


def test_build_keeps_attack_at_its_default_cost():
    assert attacks.build("vt-ti-dim", max_gradients=190) == attacks.build("vt-ti-dim")


def test_build_finds_sample_count_of_user_rule():
    attack = attacks.build([Repeat], max_gradients=13)
    assert (attack.steps, attack.rule.inner.repeats, attack.rule.inner.unrelated) == (4, 3, 7)


@pytest.mark.parametrize(("name", "expected"), [("vt-mi-fgsm", 13), ("pgn", 12), ("fia", 13)])
def test_fitted_attack_computes_expected_gradient_count(name, expected):
    result = attacks.build(name, max_gradients=13).run(seeded(Net), *batch(2))
    assert result.gradients_each.tolist() == [expected] * 2


@pytest.mark.parametrize("name", ["apgd-ce", "apgd-t", "fab-t"])
def test_fitted_search_uses_limit_on_unbroken_image(name):
    model, (images, _) = seeded(Net), batch(2, dtype=torch.float32)
    attack = attacks.build(name, eps=1e-4, max_gradients=6)
    assert attack.run(model, images, model(images).argmax(1)).gradients_each.tolist() == [6, 6]


def test_run_rejects_more_gradients_than_limit():
    attack = replace(attacks.build("i-fgsm", steps=3), max_gradients=2)
    with pytest.raises(ConfigError, match=r"3 gradients .* max_gradients=2"):
        attack.run(seeded(Net), *batch(1))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("pgn", {"max_gradients": 1}, "max_gradients=1 is below .* 2 gradients"),
        ("mi-fgsm", {"max_gradients": 5, "steps": 10}, "10 gradients per image with steps=10"),
        ("bsr", {"max_gradients": 5, "shuffle": {"copies": 6}}, "6 gradients"),
        ("pgd", {"max_gradients": 0}, "max_gradients must be a whole number"),
        ("cw", {"max_gradients": 5}, "cw has no setting 'max_gradients'"),
    ],
)
def test_build_rejects_unreachable_limit(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        attacks.build(name, **settings)
