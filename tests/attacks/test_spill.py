"""The parts that `spill` adds, against closed forms."""

import math

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import attacks
from attacks.acceleration.onednn import PackedConv
from attacks.acceleration.optimize import optimize_model
from attacks.backward.base import apply_rewrites
from attacks.backward.branches import find_branch_layers
from attacks.core.images import build_affine_grid
from bench.common.errors import ConfigError
from tests.helpers import batch, create_slots, seeded

IDENTITY_SETTINGS = {
    "zoom": 1,
    "degrees": 0,
    "flip": 0,
    "shift": 0,
    "darkest": 1,
    "brightest": 1,
    "rate": 1,
}


def apply_jitter(image, seed=0, **settings):
    view = attacks.Jitter(**IDENTITY_SETTINGS | settings)
    return view.transform_chunk(image[None], create_slots([seed]))[0]


def apply_relu_in_place(x):
    x.relu_()
    return x


def build_conv_net():
    layers = [nn.Conv2d(3, 96, 3), nn.BatchNorm2d(96), nn.ReLU(True), nn.Conv2d(96, 128, 3)]
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    "relu", [nn.ReLU(), nn.ReLU(True), F.relu, torch.relu, torch.Tensor.relu, apply_relu_in_place]
)
def test_soft_relu_keeps_values_and_has_sigmoid_slope_for_every_relu_form(relu):
    rows = [[-1.0, 1.0], [-30.0, 30.0], [0.0, 0.0]]  # The first two differ in scale alone.
    x = torch.tensor(rows, requires_grad=True)
    with attacks.SoftRelu(math.log(3)).attach():
        y = relu(x.clone())
    assert y.tolist() == [[0, 1], [0, 30], [0, 0]]
    expected = torch.tensor([[0.25, 0.75], [0.25, 0.75], [0.5, 0.5]])
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)
    assert torch.autograd.grad(relu(x.clone()).sum(), x)[0][0].tolist() == [0, 1]


def test_soft_relu_applies_to_relu_fused_into_convolution():
    model, x = seeded(build_conv_net), batch(dtype=torch.float32)[0].requires_grad_()
    optimized = optimize_model(model, x.detach()[:1], "fp32")
    assert any(
        module.relu for module in optimized.network.modules() if isinstance(module, PackedConv)
    )
    hard = torch.autograd.grad(model(x).sum(), x)[0]
    with attacks.SoftRelu().attach():
        plain, fused = model(x).sum(), optimized(x).sum()
    plain, fused = (torch.autograd.grad(total, x)[0] for total in (plain, fused))
    assert (fused - plain).norm() < 1e-4 * plain.norm() < 1e-3 * (hard - plain).norm()


def test_soften_part_changes_attack_unless_sharpness_is_high():
    model, (images, labels) = seeded(build_conv_net).double(), batch()
    hard = attacks.build("fgsm")(model, images, labels)
    soft, sharp = (
        attacks.build(["soften", "fgsm"], soften={"sharpness": value})(model, images, labels)
        for value in (1, 1e6)
    )
    assert (sharp == hard).double().mean() > 0.999 > 0.95 > (soft == hard).double().mean()


def test_jitter_applies_each_setting_in_isolation():
    image = batch(size=(10, 20))[0][0]
    torch.testing.assert_close(apply_jitter(image), image)
    torch.testing.assert_close(apply_jitter(image, flip=1), image.flip(2))
    torch.testing.assert_close(apply_jitter(image, darkest=0.5, brightest=0.5), image / 2)
    torch.testing.assert_close(apply_jitter(image, rate=0.5), F.avg_pool2d(image, 2))


@pytest.mark.parametrize("seed", range(4))
def test_jitter_rotation_preserves_circle_in_wide_image(seed):
    rows, columns = torch.meshgrid(torch.arange(41.0) - 20, torch.arange(91.0) - 45, indexing="ij")
    blob = torch.exp(-(rows**2 + columns**2) / 50)[None]
    torch.testing.assert_close(apply_jitter(blob, seed, degrees=180), blob, atol=0.02, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_jitter_reflect_leaves_no_black_border(seed):
    white = torch.ones(3, 12, 16)
    assert apply_jitter(white, seed, degrees=90).min() < 0.9
    torch.testing.assert_close(apply_jitter(white, seed, degrees=90, reflect=True), white)


class QuadraticLoss(nn.Module):
    """The loss of class 0 is highest where every pixel is 0.53."""

    def forward(self, x):
        score = -(x - 0.53).square().flatten(1).sum(1)
        return torch.stack([torch.zeros_like(score), score], 1)


@pytest.mark.parametrize(("share", "expected"), [(1, 0.53), (0.5, 0.56), (0, 0.6)])
def test_partway_converges_when_interpolated_point_reaches_maximum(share, expected):
    attack = attacks.build(["partway", "i-fgsm"], eps=0.1, steps=100, partway={"share": share})
    adversarial = attack(QuadraticLoss(), torch.full((1, 3, 2, 2), 0.5), torch.tensor([0]))
    torch.testing.assert_close(
        adversarial, torch.full_like(adversarial, expected), atol=2e-3, rtol=0
    )


def test_spill_gradient_count_equals_steps():
    assert [attacks.build("spill", steps=steps).gradients for steps in (1, 4, 64)] == [1, 4, 64]


def test_build_affine_grid_matches_pytorch():
    matrix, like = [[0.9, -0.3, 0.1], [0.2, 1.2, -0.4]], torch.zeros((), dtype=torch.float64)
    expected = F.affine_grid(like.new_tensor([matrix]), [1, 1, 5, 8], align_corners=False)[0]
    torch.testing.assert_close(
        build_affine_grid(np.array([matrix]), (5, 8), like)[0].movedim(0, 2), expected
    )


def test_spill_raises_sharpness_when_inactive_units_dominate_gradient():
    model, images = seeded(build_conv_net), batch(dtype=torch.float32)[0]

    def get_sharpness(name):
        return attacks.build(name).prepare(model, images).modifiers[0].sharpness

    assert get_sharpness("spill") == 2.5
    with torch.no_grad():  # Half of the first layer is never active, so this changes no logit.
        model[1].bias[:48] = -3
        model[3].weight[:, :48] *= 1e4
    assert get_sharpness("spill") > get_sharpness("soften") == 2.5


class ResidualPair(nn.Module):
    """z + F(z) in place and with swapped operands, then a sum of two branches without a skip."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.left, self.right = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        z = x.flatten(1)[:, : self.first.in_features]
        z = self.first(z).add_(z)
        z = z + self.second(z)
        return self.left(z) + self.right(z)


def test_branch_decay_matches_closed_form_jacobian():
    model, x = seeded(ResidualPair).double(), torch.rand(1, 1, 2, 2, dtype=torch.float64)
    decayed = apply_rewrites(model, x, [attacks.BranchDecay(0.25)])
    first, second = (torch.eye(4) + 0.25 * layer.weight for layer in (model.first, model.second))
    expected = (model.left.weight + model.right.weight) @ second @ first
    torch.testing.assert_close(torch.autograd.functional.jacobian(decayed, x).view(4, 4), expected)
    torch.testing.assert_close(decayed(x), model(x))


@pytest.mark.parametrize(
    ("create_model", "expected"),
    [
        (
            lambda: timm.create_model("test_vit", img_size=32, depth=2),
            [f"blocks.{block}.norm{index}" for block in (0, 1) for index in (1, 2)],
        ),
        (lambda: timm.create_model("test_resnet"), ["layer1.0.conv1"]),  # Others project the skip.
    ],
)
def test_find_branch_layers_returns_first_layer_of_each_branch(create_model, expected):
    model = create_model().eval()
    layers = find_branch_layers(model, torch.rand(1, 3, 32, 32))
    assert [name for name, layer in model.named_modules() if layer in layers] == expected


def test_branches_without_residual_sum_raises():
    images, labels = batch(dtype=torch.float32)
    with pytest.raises(ConfigError, match=r"z \+ F\(z\)"):
        attacks.build("branches")(seeded(build_conv_net), images, labels)


def test_soft_pool_distributes_gradient_by_softmax():
    z = torch.tensor([[[[1.0, -2.0], [0.5, 3.0]]]], requires_grad=True)
    pooled = apply_rewrites(nn.Sequential(nn.MaxPool2d(2)), z, [attacks.SoftPool(2.0)])(z)
    expected = (2 * z / z.square().mean().sqrt()).flatten().softmax(0)
    assert pooled.item() == 3
    torch.testing.assert_close(torch.autograd.grad(pooled.sum(), z)[0].flatten(), expected)


def test_pool_without_max_pool_layer_raises():
    with pytest.raises(ConfigError, match="MaxPool2d"):
        attacks.build("pool")(seeded(build_conv_net), *batch(dtype=torch.float32))


def test_log_odds_gradient_matches_closed_form():
    logits = torch.tensor([[90.0, 0.0, math.log(3)]], requires_grad=True)
    (gradient,) = torch.autograd.grad(attacks.LogOdds(2)(logits, torch.tensor([0])), logits)
    torch.testing.assert_close(gradient, torch.tensor([[-2, 0.25, 0.75]]))


def test_named_objective_replaces_default_objective_of_spill():
    assert attacks.build("spill").objective == attacks.LogOdds()
    assert attacks.build(["spill", "target-logit"]).objective == attacks.TargetLogit()
    with pytest.raises(ConfigError, match="more than one objective"):
        attacks.build(["odds", "target-logit"])


def test_max_gradients_equals_steps_for_spill():
    fitted, explicit = attacks.build("spill", max_gradients=40), attacks.build("spill", steps=40)
    assert (fitted.steps, fitted.step_size) == (40, explicit.step_size)
    assert fitted.step_size == pytest.approx(8 / 40 * 16 / 255)
