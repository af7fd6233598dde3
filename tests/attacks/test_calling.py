"""Attacks on models with unusual inputs and outputs equal those on the plain network."""

import warnings
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchvision.transforms import Normalize

import attacks
from attacks.core.device import disable_tf32
from bench.common.errors import ConfigError
from tests.helpers import Net, batch, seeded

pytestmark = pytest.mark.filterwarnings("error::attacks.DeadGradientWarning")

Output = namedtuple("Output", "features logits")
IMAGES, LABELS = batch(3, dtype=torch.float32)


class Wrapper(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, x):
        return self.call(self.network, x)


def run_attack(model, labels=LABELS, **settings):
    """An L2 attack, whose pixels depend continuously on the gradient."""
    attack = attacks.build("i-fgsm", norm="l2", eps=1, steps=2, precision="fp32", **settings)
    return attack(model, IMAGES, labels)


CALLS = {
    "dict": lambda net, x: {"features": x.flatten(1), "logits": net(x)},
    "tuple": lambda net, x: (net(x), x.flatten(1)),
    "loss first": lambda net, x: (x.mean(), x.mean((1, 2, 3)), net(x)),
    "named tuple": lambda net, x: Output(x.flatten(1), net(x)),
    "object": lambda net, x: SimpleNamespace(loss=None, logits=net(x)),
    "squeezed": lambda net, x: net(x).squeeze(),
    "feature map": lambda net, x: (30 * net(x) / 30)[..., None, None].softmax(1),
    "one image": lambda net, x: net(x.view(1, 3, 14, 14)),
    "several images": lambda net, x: net(x).squeeze().softmax(1),
    "in place": lambda net, x: net(Normalize([0.5] * 3, [0.5] * 3, inplace=True)(x) / 2 + 0.5),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_attack_on_wrapped_network_equals_plain_network(call):
    network = seeded(Net)
    torch.testing.assert_close(run_attack(Wrapper(network, call)), run_attack(network))


def test_svd_fusion_on_dict_output_equals_plain_network():
    network = seeded(Net, 80)  # Large enough to be traced and rewritten.
    actual = run_attack(Wrapper(network, CALLS["dict"]), svd_layer="block")
    torch.testing.assert_close(actual, run_attack(network, svd_layer="block"), atol=1e-4, rtol=0)


def test_svd_fusion_on_fixed_batch_size_names_cause():
    with pytest.raises(ConfigError, match="only one batch size"):
        run_attack(Wrapper(seeded(Net), CALLS["one image"]), svd_layer="block")


@pytest.mark.parametrize(
    "convert",
    [lambda z: z, lambda z: z[:, 0], lambda z: z.sigmoid(), lambda z: z.sigmoid().squeeze()],
)
def test_deepfool_on_one_logit_reaches_closed_form_boundary(convert):
    linear = seeded(nn.Linear, IMAGES[0].numel(), 1)
    linear.weight.data *= 100  # The sigmoid saturates.
    images = IMAGES / 2 + 0.25
    logits = linear(images.flatten(1))[:, 0].detach()
    model = Wrapper(linear, lambda net, x: convert(net(x.flatten(1))))
    result = attacks.build("deepfool", overshoot=0.02).run(model, images, (logits > 0).long())
    distances = (result.unrounded - images).flatten(1).norm(dim=1)
    expected = 1.02 * logits.abs() / linear.weight.detach().norm()
    torch.testing.assert_close(distances, expected, rtol=0.01, atol=1e-3)


def test_attack_on_function_equals_module_and_keeps_its_statistics():
    network = seeded(Net)
    expected, statistics = run_attack(network), network.block.norm.running_mean.clone()
    network.train()
    torch.testing.assert_close(run_attack(lambda x: network(x)), expected)
    assert network.training and torch.equal(network.block.norm.running_mean, statistics)


def test_attack_on_exported_program_equals_module():
    network = seeded(Net)
    program = torch.export.export(nn.Sequential(network, nn.Softmax(1)), (IMAGES[:2],))
    for model in (program, program.module()):
        torch.testing.assert_close(run_attack(model), run_attack(network))
    with pytest.raises(ConfigError, match="not an exported"):
        run_attack(program, svd_layer="auto")
    with pytest.raises(ConfigError, match="exported in training mode"):
        run_attack(torch.export.export(network.train(), (IMAGES,)))


@pytest.mark.parametrize("name", ["mi-fgsm", "admix", "cw", "deepfool", "fia"])
def test_attack_accepts_inference_tensors(name):
    attack = attacks.build(name, steps=1)
    expected = attack(seeded(Net), IMAGES, LABELS)
    with torch.inference_mode():
        assert torch.equal(attack(seeded(Net), IMAGES.clone(), LABELS.clone()), expected)


def quantize(network):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(network, {nn.Linear})


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (quantize, "no gradient.*it is quantized"),
        (lambda net: lambda x: x.astype("f8").mean(axis=(2, 3)), "no gradient.*NumPy arrays"),
        (lambda net: lambda x: net(x.detach()), "no gradient.*detaches"),
        (lambda net: lambda x: net(x).argmax(1), r"floating-point scores.*torch.int64"),
        (lambda net: lambda x: {"a": net(x), "b": net(x)}, r"outputs \['a', 'b'\]"),
        (lambda net: Net, "not the class Net"),
    ],
)
def test_attack_on_unusable_model_names_cause(build_model, message):
    with pytest.raises(ConfigError, match=message):
        run_attack(build_model(seeded(Net)))


def test_disable_tf32_keeps_legacy_flags_readable():
    with disable_tf32():
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32
