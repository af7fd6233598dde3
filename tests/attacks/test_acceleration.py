"""Model optimization preserves the function, and does not modify the caller's model."""

import copy
import random
import threading

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import attacks
from attacks.acceleration import optimize
from attacks.acceleration.onednn import PackedConv
from attacks.acceleration.tracing import rewrite_module
from attacks.core.images import create_probe_image
from attacks.core.modules import copy_frozen
from tests.helpers import Net, batch, seeded

OPTIMIZED_WIDTH = 96  # Wide enough for Net to be optimized.


def compute_logits_and_gradient(model, images):
    images = images.clone().requires_grad_()
    logits = model(images)
    weights = torch.arange(logits.numel()).sin().view_as(logits)
    return logits.detach(), torch.autograd.grad(logits, images, weights)[0]


def assert_same_function(optimized, model, images, tolerance=2e-2):
    (logits, gradient), expected = (
        compute_logits_and_gradient(optimized, images),
        compute_logits_and_gradient(model, images),
    )
    assert (logits - expected[0]).norm() < 1e-4 * expected[0].norm()
    assert (gradient - expected[1]).norm() < tolerance * expected[1].norm()


class Branches(nn.Module):
    """Every pattern that the rewrites match, and similar ones that they must not change."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 1, 1)
        )
        self.pooled, self.plain, self.shared = (nn.Conv2d(8, 4, 1) for _ in range(3))
        self.unpadded = nn.Sequential(
            nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.Conv2d(8, 4, 1, bias=False)
        )
        self.tall = nn.Conv2d(8, 4, (5, 1), padding=(2, 0))
        self.grouped = nn.Conv2d(8, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect")
        self.norm, self.other_norm = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.head = nn.Linear(28 * 4, 5)

    def forward(self, x):
        x = self.stem(x)
        read_twice = self.tall(x)
        parts = [
            self.norm(self.pooled(F.avg_pool2d(x, 3, 1, 1))),
            self.plain(x),
            self.other_norm(self.shared(x)),
            self.shared(x),
            self.unpadded(x),
            self.norm(read_twice) * read_twice,
            self.grouped(x),
        ]
        return self.head(F.adaptive_max_pool2d(torch.cat(parts, 1), 2).view(x.size(0), -1))


@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.sampled_from([1, 2, 3, (1, 2), (2, 1)]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)) | st.sampled_from([(1, 1), (2, 2)]),
    channels=st.sampled_from([3, 6]),
    padded=st.booleans(),
    relu=st.booleans(),
)
@settings(max_examples=300)
def test_packed_conv_matches_conv2d_for_any_geometry(kernel, stride, size, channels, padded, relu):
    padding = tuple(side // 2 if padded else 0 for side in kernel)
    assume(all(s + 2 * p >= k for s, p, k in zip(size, padding, kernel, strict=True)))
    conv = seeded(nn.Conv2d, channels, 5, kernel, stride, padding).requires_grad_(False)
    x = torch.randn(3, channels, *size, requires_grad=True)
    actual, expected = PackedConv(conv, relu)(x), conv(x).relu() if relu else conv(x)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, output_gradient) for y in (actual, expected))
    )


def test_rewrite_module_preserves_logits_and_gradient():
    model = seeded(Branches)
    optimized = rewrite_module(copy_frozen(model))
    for count, size in [(3, (14, 14)), (1, (21, 17))]:
        assert_same_function(optimized, model, batch(count, size, torch.float32)[0], tolerance=1e-4)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in optimized.modules()) == 1


@pytest.mark.parametrize(
    "factory",
    [
        lambda: timm.create_model("inception_v3"),
        lambda: timm.create_model("resnet18"),
        lambda: timm.create_model(
            "test_vit", img_size=96, dynamic_img_size=True, dynamic_img_pad=True
        ),
        lambda: torchvision.models.mobilenet_v2(),
    ],
)
def test_optimize_model_folds_batch_norm_in_real_architectures(factory, monkeypatch):
    model = seeded(factory)
    optimized = optimize.optimize_model(model, create_probe_image((3, 96, 96)), "fp32")
    assert optimized.channels_last
    images = batch(2, (110, 110), torch.float32)[0]
    assert_same_function(optimized, model, images)
    monkeypatch.setattr(torch, "batch_norm", lambda *_: pytest.fail("a BatchNorm was not folded"))
    optimized(images)


def test_untraced_conv_uses_matrix_product_when_kernel_covers_input(monkeypatch):
    head = seeded(timm.models.vgg.ConvMlp, 3, 8, 7)
    optimized = rewrite_module(copy_frozen(head))
    for size in [(7, 7), (9, 7), (4, 4)]:
        assert_same_function(optimized, head, batch(2, size, torch.float32)[0], tolerance=1e-4)
    monkeypatch.setattr(F, "conv2d", lambda *_: pytest.fail("conv2d was called"))
    optimized(batch(2, (7, 7), torch.float32)[0])


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.mean() > 0.1 else 2 * x)


class NegateGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class CustomBackward(Net):
    def forward(self, x):
        return super().forward(NegateGradient.apply(x))


class Hooked(Net):
    def __init__(self, width):
        super().__init__(width)
        self.block.conv1.register_forward_hook(lambda _, __, output: output.square())


class Uncopyable(Net):
    def __init__(self, width):
        super().__init__(width)
        self.lock = threading.Lock()

    def forward(self, x):
        with self.lock:
            self.cached_feature = self.block(self.stem(x))
        return self.tail(self.cached_feature)


@pytest.mark.parametrize("factory", [Branching, CustomBackward, Hooked, Uncopyable])
def test_optimize_model_preserves_untraceable_models(factory):
    model, images = seeded(factory, OPTIMIZED_WIDTH), batch(dtype=torch.float32)[0]
    model(images)
    optimized = optimize.optimize_model(model, create_probe_image((3, 14, 14)), "fp32")
    for inputs in (images, images / 10):
        assert_same_function(optimized, model, inputs, tolerance=1e-4)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_optimize_model_preserves_randomness(draw):
    class RarelyFlipping(Net):  # The flip is too rare for the comparison on the probe to detect.
        def forward(self, x):
            return super().forward(x.flip(3) if draw() < 0.02 else x)

    for seed in (random.seed, np.random.seed):
        seed(0)
    optimized = optimize.optimize_model(
        seeded(RarelyFlipping, OPTIMIZED_WIDTH), probe := create_probe_image((3, 14, 14)), "fp32"
    )
    assert len({optimized(probe)[0, 0].item() for _ in range(500)}) == 2


def test_optimize_model_rewrites_submodules_of_untraceable_model():
    optimized = optimize.optimize_model(
        seeded(Branching, OPTIMIZED_WIDTH), create_probe_image((3, 14, 14)), "fp32"
    )
    assert any(isinstance(module, PackedConv) for module in optimized.network.modules())


def test_optimize_model_zeroes_subnormal_parameters_in_its_copy():
    model = seeded(Net, OPTIMIZED_WIDTH)
    model.down.weight.data[0], model.block.norm.weight.data[0] = 1e-40, 1e-36
    optimized = optimize.optimize_model(model, create_probe_image((3, 14, 14)), "fp32")
    values = torch.cat([parameter.flatten() for parameter in optimized.network.parameters()])
    assert values[values != 0].abs().min() > 1e-30
    assert model.down.weight.all()
    assert_same_function(optimized, model, batch(dtype=torch.float32)[0], tolerance=1e-4)


def test_optimize_model_discards_incorrect_rewrite(monkeypatch):
    monkeypatch.setattr(
        optimize, "rewrite_module", lambda network, keep: nn.Sequential(nn.Tanh(), network)
    )
    model = seeded(Net, OPTIMIZED_WIDTH)
    optimized = optimize.optimize_model(model, create_probe_image((3, 14, 14)), "fp32")
    assert_same_function(optimized, model, batch(dtype=torch.float32)[0], tolerance=1e-4)


@pytest.mark.parametrize("layer", [None, "stem", "block"])
@pytest.mark.parametrize(("precision", "agreement"), [("fp32", 0.999), ("bf16", 0.95)])
def test_optimized_attack_matches_float64_attack(layer, precision, agreement):
    model, (images, labels) = seeded(Net, OPTIMIZED_WIDTH), batch(dtype=torch.float32)
    result = attacks.build("fgsm", svd_layer=layer, precision=precision).run(model, images, labels)
    expected = attacks.build("fgsm", svd_layer=layer)(model.double(), images.double(), labels)
    assert result.precision == precision
    assert ((result.adversarial - expected).abs() < 1e-6).float().mean() > agreement


class CancellationNet(Net):
    """Its gradient is a small difference of large terms, which bf16 loses."""

    def forward(self, x):
        feature = self.stem(x)
        return self.tail(self.block(feature * 1.0001 - feature + feature.detach()))


@pytest.mark.parametrize(
    ("factory", "width", "hardware", "expected"),
    [
        (Net, OPTIMIZED_WIDTH, True, "bf16"),
        (Net, OPTIMIZED_WIDTH, False, "fp32"),
        (Net, 6, True, "fp32"),
        (CancellationNet, OPTIMIZED_WIDTH, True, "fp32"),
    ],
)
def test_auto_precision_depends_on_model_and_hardware(
    factory, width, hardware, expected, monkeypatch
):
    monkeypatch.setattr(optimize, "has_bf16", lambda device: hardware)
    result = attacks.build("fgsm").run(seeded(factory, width), *batch(dtype=torch.float32))
    assert result.precision == expected


def describe_model(model):
    return (
        [
            (name, module.training, len(module._forward_hooks))
            for name, module in model.named_modules()
        ],
        [(p.dtype, p.requires_grad, p.grad, p.stride()) for p in model.parameters()],
        [sorted(vars(module)) for module in model.modules()],
    )


class Failing(Net):
    def __init__(self, width, failing_call):
        super().__init__(width)
        self.frozen = nn.BatchNorm2d(3).requires_grad_(False)
        self.through_closure = lambda x: self.block(x)
        self.call_count, self.failing_call = 0, failing_call

    def forward(self, x):
        self.call_count += 1
        if self.call_count == self.failing_call:
            raise KeyError("mid-attack")
        return self.tail(self.through_closure(self.stem(self.frozen(x))))


@pytest.mark.parametrize("width", [6, OPTIMIZED_WIDTH])
@pytest.mark.parametrize("failing_call", [None, 9])
def test_attack_does_not_modify_model(width, failing_call):
    model = seeded(Failing, width, failing_call).train()
    model.frozen.eval()
    before, weights = describe_model(model), copy.deepcopy(model.state_dict())
    attack = attacks.build("mi-fgsm", svd_layer="stem")
    if failing_call:
        with pytest.raises(KeyError, match="mid-attack"):
            attack(model, *batch(dtype=torch.float32))
    else:
        attack(model, *batch(dtype=torch.float32))
    assert describe_model(model) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.head.weight.data.neg_(),
        lambda model: setattr(model.block.norm, "eps", 10.0),
        lambda model: setattr(model.block, "drop", nn.ReLU()),
        lambda model: model.stem.register_forward_hook(lambda _, __, output: -output),
    ],
)
def test_prepare_reuses_surrogate_until_model_changes(edit):
    model, (images, labels) = seeded(Net, OPTIMIZED_WIDTH), batch(dtype=torch.float32)
    attack = attacks.build("fgsm")
    assert attack.prepare(model, images) is attack.prepare(model, images)
    before = attack(model, images, labels)
    edit(model)
    after = attack(model, images, labels)
    assert not torch.equal(before, after)
    assert torch.equal(after, attacks.build("fgsm")(model, images, labels))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_attack_ignores_caller_gradient_and_autocast_modes(mode):
    model = seeded(Net, OPTIMIZED_WIDTH)
    expected = attacks.build("s2i-ti-dim", steps=1)(model, *batch(dtype=torch.float32))
    with mode():
        actual = attacks.build("s2i-ti-dim", steps=1)(model, *batch(dtype=torch.float32))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("is_fixed_size", "expected_sides"), [(False, {20, 23}), (True, {20})])
def test_enlarged_views_are_resized_back_only_for_fixed_size_model(is_fixed_size, expected_sides):
    model = seeded(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(1200, 5)) if is_fixed_size else Net()
    )
    input_sides = set()
    model.register_forward_hook(lambda _, inputs, __: input_sides.add(inputs[0].shape[-1]))
    result = attacks.build("di-fgsm", input_size=20).run(model, *batch(size=(40, 40)))
    assert (result.resized_back, input_sides) == (is_fixed_size, expected_sides)
    assert result.adversarial.shape[2:] == (40, 40)


def test_attack_rejects_model_without_gradient():
    model = seeded(Net)
    model.head.register_forward_hook(lambda _, __, logits: logits.detach())
    with pytest.raises(ValueError, match="no gradient"):
        attacks.build("fgsm")(model, *batch())
