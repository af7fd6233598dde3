"""The loops, losses and costs of SID, S4ST, BFA and OPS."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import attacks
from attacks.core.counter_rng import RandomKeys
from attacks.rules.base import Step
from tests.helpers import Net, batch, seeded


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("sid", {}, 200),
        ("s4st", {}, 900),
        ("bfa", {}, 70),
        ("ops", {}, 9010),
        ("ops", {"operators": {"neighbours": 20, "copies": 5}}, 1010),
    ],
)
def test_gradient_count_matches_definition(name, settings, expected):
    assert attacks.build(name, **settings).gradients == expected


@pytest.mark.parametrize("steps", [None, 100])
def test_s4st_step_size_is_independent_of_steps(steps):
    assert attacks.build("s4st", steps=steps).step_size == pytest.approx(2 / 255)


def test_calibrated_loss_gradient_matches_closed_form():
    logits = torch.tensor([[9.0, 5, 1], [2, 2, -1]], requires_grad=True)
    scores = attacks.CalibratedTargetedCrossEntropy()(logits, torch.tensor([2, 2]))
    (gradient,) = torch.autograd.grad(scores.sum(), logits)
    expected = (torch.tensor([0, 0, 1]) - torch.tensor([9 / 4, 5 / 4, 1 / 4]).softmax(0)) / 4
    torch.testing.assert_close(gradient[0], expected)
    assert (gradient[1] / gradient[1, 2]).tolist() == [-0.5, -0.5, 1]  # A tie stays finite.


@pytest.mark.parametrize(("side", "length"), [(14, 28 / 16), (230, 28)])
def test_bfa_matches_reference_loop(side, length):
    model, (images, labels) = seeded(Net, 2).double(), batch(2, (side, side))
    point, weights = images, 0
    for _ in range(3):
        point = point.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(point), labels), point)
        point = images + length * F.normalize(gradient.flatten(1)).view_as(images)
        feature = model.block(model.stem(point))
        weights += torch.autograd.grad(model.tail(feature)[[0, 1], labels].sum(), feature)[0]
    x = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(-(weights * model.block(model.stem(x))).sum(), x)
    expected = (images + F.normalize(gradient.flatten(1)).view_as(images)).clamp(0, 1)

    # An L2 step is continuous in the weights.
    attack = attacks.build("bfa", norm="l2", eps=1, steps=1, bfa={"copies": 3, "layer": "block"})
    torch.testing.assert_close(attack(model, images, labels), expected)
    assert not attack.is_random


def test_bfa_on_confident_model_in_fp32_matches_fp64():
    model, (images, _) = seeded(Net), batch(2, dtype=torch.float32)
    model.head.bias.data[0] = 70  # The squares of the loss gradient underflow in fp32.
    attack = attacks.build("bfa", norm="l2", eps=1, steps=1, bfa={"copies": 2, "layer": "block"})
    labels = torch.tensor([0, 0])
    actual = attack(model, images, labels)
    expected = attack(copy.deepcopy(model).double(), images.double(), labels)
    torch.testing.assert_close(actual, expected.float())


def run_operator_sampling(rule, step_index):
    """Return the rule's result and its gradient calls. The gradient at x is x + 1."""
    x, calls = torch.zeros(2, 3, 24, 24, dtype=torch.float64), []
    keys = RandomKeys.from_images(batch(2)[0], 0)

    def compute_gradient(point, step):
        calls.append((point, step))
        return point + 1

    step = Step(False, 0.01, 0.1, x, (), compute_gradient, lambda: keys, (step_index,))
    return rule.update(x, None, step)[0], calls


def test_operator_sampling_weights_every_gradient_equally():
    rule = attacks.OperatorSampling(attacks.Gradient(), neighbours=3, copies=4)
    result, calls = run_operator_sampling(rule, 0)
    points, steps = zip(*calls, strict=True)
    assert [step.views for step in steps] == [(), *3 * [(attacks.Compose(4),)]]
    assert len({step.key for step in steps}) == 4
    assert not points[0].any()
    torch.testing.assert_close(result, 1 + 4 * sum(points[1:]) / 13)


def test_operator_sampling_draws_noise_from_fixed_pool_without_replacement():
    rule = attacks.OperatorSampling(attacks.Gradient(), neighbours=2, copies=1)
    pool = set()
    for index in range(60):
        noises = [point[0] for point, _ in run_operator_sampling(rule, index)[1][1:]]
        assert not torch.equal(*noises)
        pool.update((noise.sum().item(), noise.abs().max().item()) for noise in noises)
    expected = [0.05 * math.ceil(rank / 2) for rank in range(1, 13)]
    assert sorted(radius for _, radius in pool) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "part", "key", "value"),
    [
        ("sid", "blend", "blocks", 0),
        ("sid", "blend", "shrink", 2),
        ("s4st", "augment", "probability", -1),
        ("s4st", "rescale", "rate", 0.5),
        ("bfa", "bfa", "copies", 0),
        ("bfa", "bfa", "length", math.inf),
        ("ops", "operators", "copies", 1001),
    ],
)
def test_build_rejects_invalid_part_setting(name, part, key, value):
    with pytest.raises(ValueError, match=f"{part} {key} must be .*not {value}"):
        attacks.build(name, **{part: {key: value}})
