"""int8 crafting approximates fp32, keeps images independent, and is refused where it cannot run."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attacks
from attacks.acceleration import int8_kernel, onednn
from attacks.acceleration.int8 import check_int8_support, convert_to_int8, has_int8
from attacks.acceleration.int8_kernel import MAX_WEIGHT, Int8Kernel
from attacks.acceleration.optimize import optimize_model
from attacks.backward.relu import SoftRelu
from attacks.core.images import create_probe_image
from bench.common.errors import ConfigError
from tests.helpers import BasicBlock, Net, batch, seeded

pytestmark = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs an x86 CPU")

WIDTH = 160  # Wide enough for a linear layer to run in int8.
SIZE = 6, 6


@pytest.fixture(autouse=True)
def select_int8_for_small_inputs(monkeypatch):
    monkeypatch.setattr(onednn, "MIN_INT8_MULTIPLICATION_COUNT", 0)
    monkeypatch.setattr(int8_kernel, "_get_conversion_cost", lambda: 48)


@pytest.fixture
def called_kernels(monkeypatch):
    kernels, call_kernel = set(), Int8Kernel.__call__
    monkeypatch.setattr(
        Int8Kernel, "__call__", lambda self, *args: kernels.add(self) or call_kernel(self, *args)
    )
    return kernels


class MixedNet(nn.Module):
    """Convolutions with fused ReLUs, a residual block, and a linear layer on tokens."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU())
        self.block = BasicBlock(32)
        self.expand = nn.Sequential(nn.Conv2d(32, WIDTH, 3, padding=1), nn.ReLU())
        self.cover = nn.Conv2d(WIDTH, 128, SIZE)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(128, 5)

    def forward(self, x):
        feature = self.expand(self.block(self.stem(x - 0.5)))
        feature = self.mix(feature.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(self.cover(feature).mean((2, 3)))


class UntraceableNet(MixedNet):
    def forward(self, x):
        return super().forward(x if x.shape[1] == self.stem[0].in_channels else -x)


def optimize_in_int8(model):
    optimized = optimize_model(model, create_probe_image((3, *SIZE)), "int8")
    assert optimized.precision == "int8"
    return optimized


def compute_logits_and_gradient(model, images):
    images = images.clone().requires_grad_()
    logits = model(images)
    return logits.detach(), torch.autograd.grad(logits[:, 0].sum(), images)[0]


def compute_min_cosine(actual, expected):
    return F.cosine_similarity(actual.flatten(1), expected.flatten(1)).min()


@pytest.mark.parametrize("low", [0, -100, -254])
@pytest.mark.parametrize(
    ("size", "padding", "stride"),
    [((3, 3), (1, 1), (1, 1)), ((1, 5), (0, 2), (1, 1)), ((3, 3), (1, 0), (2, 2))],
)
def test_int8_kernel_is_exact_on_representable_values(low, size, padding, stride):
    torch.manual_seed(0)
    # Values at the ends of both ranges would saturate an int16 sum with 8-bit weights.
    weight = (torch.randint(2, (24, 20, *size)) * 2.0 - 1) * MAX_WEIGHT
    bias = torch.randn(24)
    x = torch.randint(255, (3, 20, 7, 9)).float()
    x[:, :, 0], x[:, :, 1] = 0, 254
    x = (x + low) * torch.tensor([1, 2**-20, 2**9]).view(3, 1, 1, 1)
    actual = Int8Kernel(weight, bias, padding, stride, per_token=False)(x, relu=False)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), stride, padding)
    assert ((actual - expected).abs().amax((1, 2, 3)) < 1e-6 * expected.amax((1, 2, 3))).all()


def test_int8_kernel_per_token_preserves_tokens_of_any_magnitude():
    torch.manual_seed(0)
    weight = torch.randn(16, 32, 1, 1)
    x = torch.randn(2, 32, 1, 7) * torch.logspace(-33, 9, 7)
    actual = Int8Kernel(weight, None, (0, 0), (1, 1), per_token=True)(x, relu=False)
    expected = F.conv2d(x.double(), weight.double())
    assert ((actual - expected).norm(dim=1) < 0.03 * expected.norm(dim=1)).all()


def test_int8_kernel_result_ignores_other_images():
    torch.manual_seed(0)
    kernel = Int8Kernel(torch.randn(16, 16, 3, 3), None, (1, 1), (1, 1), per_token=False)
    image = torch.rand(1, 16, 5, 5)
    others = [-1e9 * image, 0 * image, image * torch.nan, image * torch.inf]
    output = kernel(torch.cat([image, *others]), relu=False)
    assert torch.equal(output[:1], kernel(image, relu=False))
    assert not output[2].any()
    assert not output[3:].isfinite().any()


@pytest.mark.parametrize("size", [SIZE, (7, 9)])
@pytest.mark.parametrize("factory", [MixedNet, UntraceableNet])
def test_int8_model_approximates_fp32(factory, size, called_kernels):
    model, images = seeded(factory), batch(3, size, torch.float32)[0]
    logits, gradient = compute_logits_and_gradient(optimize_in_int8(model), images)
    expected_logits, expected_gradient = compute_logits_and_gradient(model, images)
    assert len(called_kernels) >= 7  # Two for each of three layers, and one or two for `cover`.
    assert (logits - expected_logits).norm() < 0.03 * expected_logits.norm()
    assert compute_min_cosine(gradient, expected_gradient) > 0.97


@pytest.mark.parametrize("factory", [MixedNet, UntraceableNet])
def test_int8_model_result_ignores_other_images(factory):
    optimized, images = optimize_in_int8(seeded(factory)), batch(3, SIZE, torch.float32)[0]
    changed = images * torch.tensor([1, 1000, torch.nan]).view(3, 1, 1, 1)
    responses = (compute_logits_and_gradient(optimized, x) for x in (images, changed))
    for expected, actual in zip(*responses, strict=True):
        assert torch.equal(actual[0], expected[0])


def test_int8_model_exposes_relus_to_soft_relu():
    model, images = seeded(MixedNet), batch(3, SIZE, torch.float32)[0]
    optimized = optimize_in_int8(model)
    with SoftRelu(sharpness=0).attach():
        actual, expected = (compute_logits_and_gradient(m, images)[1] for m in (optimized, model))
    assert compute_min_cosine(actual, expected) > 0.99
    assert compute_min_cosine(actual, compute_logits_and_gradient(model, images)[1]) < 0.8


@pytest.mark.parametrize(
    ("name", "settings", "member_count"),
    [
        ("mi-fgsm", {"svd_layer": "expand"}, 1),
        ("mi-fgsm", {"svd_layer": "mix"}, 1),
        ("mi-fgsm", {}, 2),
        ("spill", {}, 1),
        ("sgm", {}, 1),
        ("fia", {"fia": {"layer": "expand", "copies": 2}}, 1),
    ],
)
def test_int8_attack_approximates_fp32_attack(name, settings, member_count, called_kernels):
    members = [seeded(MixedNet, seed=seed) for seed in range(member_count)]
    model = attacks.Ensemble(members) if member_count > 1 else members[0]
    images, labels = batch(3, SIZE, torch.float32)
    actual, expected = (
        attacks.build(name, steps=1, precision=precision, **settings).run(model, images, labels)
        for precision in ("int8", "fp32")
    )
    assert actual.precision == "int8"
    assert called_kernels
    assert (actual.adversarial == expected.adversarial).float().mean() > 0.9


@pytest.mark.parametrize("name", ["cw", "deepfool"])
def test_int8_minimum_norm_attack_is_adversarial_in_fp32(name):
    model, images = seeded(MixedNet), batch(6, SIZE, torch.float32)[0]
    model.head.weight.data *= 1000
    model.head.bias.data -= model(images).detach().mean(0)  # Moves the boundaries near the images.
    labels = model(images).argmax(1)
    result = attacks.build(name, steps=20, precision="int8").run(model, images, labels)
    assert result.precision == "int8"
    assert (model(result.adversarial).argmax(1) != labels).all()


def test_int8_linear_layer_accepts_vector():
    linear, vector = seeded(nn.Linear, WIDTH, WIDTH).requires_grad_(False), torch.randn(WIDTH)
    expected = linear(vector)
    assert convert_to_int8(linear, class_count=5) == 1
    assert 0 < (linear(vector) - expected).norm() < 0.03 * expected.norm()


def test_int8_attack_reports_fp32_if_no_layer_is_converted(caplog):
    result = attacks.build("fgsm", precision="int8").run(seeded(Net), *batch(dtype=torch.float32))
    assert result.precision == "fp32"
    assert "precision=int8" in caplog.text


def test_check_int8_support_names_the_cause(monkeypatch):
    with pytest.raises(ConfigError, match=r"precision=int8 needs a CPU.*cuda"):
        check_int8_support(Net(), torch.device("cuda"))
    with pytest.raises(ConfigError, match="float64"):
        attacks.build("fgsm", precision="int8")(Net().double(), *batch())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with pytest.raises(ConfigError, match="oneDNN"):
        attacks.build("fgsm", precision="int8")(Net(), *batch(dtype=torch.float32))
