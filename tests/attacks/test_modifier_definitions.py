"""BPA, CFM, FTM, RDI and SMER against direct implementations of their definitions."""

import copy
from dataclasses import dataclass, replace

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import attacks
from attacks.backward.base import apply_rewrites
from attacks.backward.silu import SiluGradient
from attacks.core.rng import RandomStream
from attacks.views.resized_diverse import ResizedDiverse
from bench.common.errors import ConfigError
from tests.helpers import Net, batch, create_slots, seeded

EPS = 16 / 255


def compute_gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def take_sign_step(x, direction, clean, size):
    return (x + size * direction.sign()).clamp(clean - EPS, clean + EPS).clamp(0, 1)


def replace_gradient(value, differentiable):
    return value.detach() + (differentiable - differentiable.detach())


def compute_soft_maximum(z, pool):
    """The gradient of logsumexp is the softmax."""
    windows = F.unfold(
        z.flatten(0, 1)[:, None], pool.kernel_size, pool.dilation, pool.padding, pool.stride
    )
    return replace_gradient(pool(z), ((10 * windows).logsumexp(1) / 10).view_as(pool(z)))


@pytest.mark.parametrize(
    ("layer", "first_block", "scale"), [("auto", 5, 1), ("layer2", 4, 1), ("auto", 5, 1000)]
)
def test_silu_gradient_matches_definition_on_resnet(layer, first_block, scale):
    settings = {"num_classes": 5, "channels": [4, 4, 4, 4], "zero_init_last": False}
    model = seeded(timm.create_model, "resnet18", **settings).double()
    images = batch(1, (64, 64))[0] * scale  # At 1000, exp(10 z) overflows.
    reference, pool = copy.deepcopy(model), model.maxpool
    reference.maxpool.forward = lambda z: compute_soft_maximum(z, pool)
    blocks = [*reference.layer1, *reference.layer2, *reference.layer3, *reference.layer4]
    for block in blocks[first_block:]:
        block.act1.forward = block.act2.forward = lambda z: replace_gradient(z.relu(), F.silu(z))
    rewritten = apply_rewrites(model, images, [SiluGradient(layer)])
    assert rewritten(images).equal(model(images))
    actual, expected = (compute_gradient(network, images) for network in (rewritten, reference))
    assert (actual - expected).norm() < 1e-9 * expected.norm()


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d((3, 2), (1, 2), (1, 0), 2)])
def test_soft_pool_gradient_matches_softmax_for_any_geometry(pool):
    images = batch(1, (11, 14))[0]
    model = nn.Sequential(nn.Identity(), pool, nn.ReLU(), nn.Flatten())
    rewritten = apply_rewrites(model, images, [SiluGradient()])
    expected = compute_gradient(lambda z: F.silu(compute_soft_maximum(z, pool)), images)
    torch.testing.assert_close(compute_gradient(rewritten, images), expected)


def test_feature_tuning_matches_definition():
    model, (images, labels) = seeded(Net).double(), batch(2)
    tuning = {"probability": 1, "max_ratio": 0, "strength": 0.5}
    attack = attacks.build(["tuning", "targeted"], steps=4, tuning=tuning)
    x, shift = images, torch.zeros(2, 5, dtype=torch.float64)
    for _ in range(4):
        x, shift = x.detach().requires_grad_(), shift.detach().requires_grad_()
        logits = model(x)  # Only the head is mixed: no convolution reduces the width by 4.
        scale = 0.5 * logits.norm(dim=1, keepdim=True) / (shift.norm(dim=1, keepdim=True) + 1e-7)
        score = -F.cross_entropy(logits + shift * scale.detach(), labels, reduction="sum")
        gradient, shift_gradient = torch.autograd.grad(score, [x, shift])
        x, shift = take_sign_step(x, gradient, images, EPS / 4), shift - shift_gradient
    torch.testing.assert_close(attack(model, images, labels, targets=labels), x)
    assert not attacks.build("targeted", steps=4)(model, images, labels, targets=labels).allclose(x)


def test_feature_mixup_draws_layers_partners_and_ratios_at_their_rates():
    recorded = []

    @dataclass(frozen=True)
    class LogitRecorder(attacks.Objective):
        def __call__(self, logits, labels):
            recorded.append(logits.detach())
            return logits.sum(1)

    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 2, bias=False))
    nn.init.constant_(model[1].weight, 1 / 3)  # The logits are 0 for the image, 1 for a partner.
    partners = attacks.Partners([0, 1], lambda _: torch.ones(3, 1, 1))
    mixup = {"copies": 1000, "probability": 0.4, "pool_size": 4}
    attack = attacks.build(["mixup", LogitRecorder], steps=2, step_size=1e-9, mixup=mixup)
    attack(model, torch.zeros(1, 3, 1, 1), torch.tensor([0]), partners)
    logits = torch.cat(recorded)
    ratios = logits[logits[:, 0] > 1e-6]
    assert len(ratios) / 2000 == pytest.approx(0.4 * 3 / 4, abs=0.03)
    quantiles = ratios.quantile(torch.tensor([0, 0.5, 1]))
    assert quantiles.tolist() == pytest.approx([0, 0.375, 0.75], abs=0.03)
    assert torch.corrcoef(ratios.T)[0, 1].abs() < 0.15


def test_resized_diverse_matches_interpolation_and_zero_padding():
    images, slots, view = batch(8, (70, 70))[0], create_slots(range(8)), ResizedDiverse()
    _, sizes, offsets = view.draw_placements((70, 70), slots.keys)
    outputs = view.transform_chunk(images, slots)
    for image, output, (side, _), (top, left) in zip(images, outputs, sizes, offsets, strict=True):
        enlarged = F.interpolate(image[None], int(side))
        padded = F.pad(enlarged, (left, 79 - side - left, top, 79 - side - top))
        assert output.equal(F.interpolate(padded, 70)[0])


def run_smer(members, clean, label, sign):
    """Attack one image. `sign` is -1 if `label` is a target."""
    weights = torch.ones(len(members), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.5, weight_decay=0.002)
    x, momentum = clean, 0
    for step in range(2):
        generator, z, inner_momentum = RandomStream((0, step, "reweight")).scalars(), x, 0
        for k in [k for _ in range(4) for k in generator.sample(range(3), 3)]:
            z = z.detach().requires_grad_()
            score = sign * F.cross_entropy(weights[k] * members[k](z), label)
            (gradient,) = torch.autograd.grad(score, z)
            logits = sum(w * member(z) for w, member in zip(weights, members, strict=True)) / 3
            optimizer.zero_grad()
            (-sign * F.cross_entropy(logits, label).log()).backward()
            optimizer.step()
            inner_momentum = inner_momentum + gradient / gradient.abs().mean()
            z = take_sign_step(z, inner_momentum, clean, EPS / 2)
        momentum = momentum + inner_momentum / inner_momentum.abs().mean()
        x = take_sign_step(x, momentum, clean, EPS / 2)
    return x


@pytest.mark.parametrize("is_targeted", [False, True])
def test_smer_matches_definition_for_each_image(is_targeted):
    members, (images, labels) = [seeded(Net, seed=seed).double() for seed in range(3)], batch(2)
    for member in members:
        member.head.weight.data *= 10  # So that the weights change the gradient's direction.
    parts = ["smer", "targeted"] if is_targeted else ["smer"]
    attack = attacks.build(parts, steps=2, random_start=False, reweight={"learning_rate": 0.5})
    actual = attack(
        attacks.Ensemble(members), images, labels, targets=labels if is_targeted else None
    )
    for i in range(2):
        expected = run_smer(members, images[[i]], labels[[i]], -1 if is_targeted else 1)
        torch.testing.assert_close(actual[[i]], expected)


def test_smer_stays_finite_when_cross_entropy_rounds_to_zero():
    model, (images, labels) = seeded(Net), batch(1, dtype=torch.float32)
    model.head.bias.data[0] = 30
    assert F.cross_entropy(model(images), labels) == 0
    assert not attacks.build("smer", steps=2).run(model, images, labels).dead.any()


def test_smer_rejects_feature_objective():
    with pytest.raises(ConfigError, match="reweight does not apply"):
        replace(attacks.build("smer"), objective=attacks.FeatureImportance())
