"""Attacks on models that are compiled, end in an activation, or are randomized."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attacks
from attacks.core.layers import find_dominator_layers
from tests.helpers import Net, batch, seeded

pytestmark = pytest.mark.filterwarnings("error::attacks.DeadGradientWarning")

OPTIMIZED_WIDTH = 80  # Over 100,000 parameters, so that the model is traced and rewritten.


class Wrapper(nn.Module):
    def __init__(self, network, transform_output=None, transform_input=None):
        super().__init__()
        self.network = network
        self.transform_output = transform_output or nn.Identity()
        self.transform_input = transform_input or nn.Identity()

    def forward(self, x):
        return self.transform_output(self.network(self.transform_input(x)))


def build_confident_network(width=6):
    """Return a network whose top probability rounds to 1 in fp32."""
    network = seeded(Net, width)
    top_two = network(batch(3, dtype=torch.float32)[0]).detach().topk(2).values
    for parameter in network.head.parameters():
        parameter.data *= 25 / top_two.diff().abs().mean()
    return network


def attack_predicted_labels(name, model, reference, **settings):
    images, _ = batch(3, dtype=torch.float32)
    attack = attacks.build(name, precision="fp32", **settings)
    return attack(model, images, reference(images).argmax(1))


def compile_submodule(network):
    network.block = torch.compile(network.block, backend="eager")
    return network


def compile_in_place(network):
    network.compile(backend="eager")
    return network


def compile_forward(network):
    network.forward = torch.compile(network.forward, backend="eager")
    return network


@pytest.mark.parametrize(
    "compile_model",
    [
        lambda network: torch.compile(network, backend="eager"),
        compile_submodule,
        compile_in_place,
        compile_forward,
    ],
)
def test_svd_fusion_on_compiled_model_equals_plain_model(compile_model):
    plain = seeded(Net, OPTIMIZED_WIDTH)
    compiled = compile_model(seeded(Net, OPTIMIZED_WIDTH))
    expected = attack_predicted_labels("mi-fgsm", plain, plain, steps=2, svd_layer="block")
    without_svd = attack_predicted_labels("mi-fgsm", plain, plain, steps=2)
    actual = attack_predicted_labels("mi-fgsm", compiled, plain, steps=2, svd_layer="block")
    assert (expected != without_svd).float().mean() > 0.01
    assert (actual != expected).float().mean() < 0.002


class ListedLayers(Net):
    """Untraceable, and calls its block through a plain list."""

    def __init__(self, width):
        super().__init__(width)
        self.stages = [self.stem, self.block]

    def forward(self, x):
        assert x.shape[1] == 3
        for stage in self.stages:
            x = stage(x)
        return self.tail(x)


def test_svd_fusion_reaches_layer_held_in_plain_list():
    plain, listed = (seeded(cls, OPTIMIZED_WIDTH) for cls in (Net, ListedLayers))
    expected = attack_predicted_labels("mi-fgsm", plain, plain, steps=2, svd_layer="block")
    actual = attack_predicted_labels("mi-fgsm", listed, plain, steps=2, svd_layer="block")
    assert (actual != expected).float().mean() < 0.002


class BypassesHookInBatches(Net):
    def forward(self, x):
        block = self.block if len(x) == 1 else self.block.forward
        return self.tail(block(self.stem(x)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("mi-fgsm", {"svd_layer": "block"}), ("fda", {"fda": {"layer": "block"}})],
)
def test_attack_raises_if_hook_is_not_called(name, settings):
    model = seeded(BypassesHookInBatches)
    with pytest.raises(ValueError, match="hook on layer 'block' was not called"):
        attack_predicted_labels(name, model, model, **settings)


def test_svd_fusion_on_closure_names_hooks_as_cause():
    network = seeded(Net)
    model = nn.Sequential(network)
    model.forward = lambda x: network(x)  # A copy of `model` still calls the original layers.
    with pytest.raises(ValueError, match="hook on any layer"):
        attack_predicted_labels("mi-fgsm", model, network, svd_layer="auto")


@pytest.mark.parametrize(
    "activation",
    [
        nn.Softmax(1),
        nn.LogSoftmax(1),
        nn.Sigmoid(),
        lambda logits: logits.softmax(-1).log(),
        lambda logits: F.log_softmax(logits, 1).exp(),
    ],
)
@pytest.mark.parametrize("name", ["i-fgsm", "deepfool"])
def test_attack_through_final_activation_equals_attack_on_logits(name, activation):
    network = build_confident_network()
    (images, _), attack = batch(3, dtype=torch.float32), attacks.build(name, steps=5)
    labels = network(images).argmax(1)
    expected = attack.run(network, images, labels).unrounded
    actual = attack.run(Wrapper(network, activation), images, labels).unrounded
    assert not torch.equal(expected, images)
    assert torch.equal(actual, expected)


def test_optimized_ensemble_of_softmax_models_averages_logits():
    networks = [build_confident_network(OPTIMIZED_WIDTH), seeded(Net, seed=1)]
    plain = attacks.Ensemble(networks)
    with_softmax = attacks.Ensemble([Wrapper(network, nn.Softmax(1)) for network in networks])
    expected = attack_predicted_labels("fgsm", plain, plain)
    assert (attack_predicted_labels("fgsm", with_softmax, plain) != expected).float().mean() < 0.002


def test_attack_on_explicit_softmax_uses_log_probabilities():
    network, (images, labels) = seeded(Net).double(), batch()
    model = Wrapper(network, lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True))
    attack = attacks.build("i-fgsm", norm="l2", eps=1, steps=2)
    torch.testing.assert_close(attack(model, images, labels), attack(network, images, labels))


@pytest.mark.parametrize(
    "add_noise",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x + torch.from_numpy(np.random.normal(size=x.shape)).to(x),
        lambda x: x.flip(3) if random.random() < 0.5 else x,
    ],
)
def test_attack_on_randomized_model_depends_on_seed_and_image_only(add_noise):
    model, (images, labels) = Wrapper(seeded(Net), transform_input=add_noise), batch()
    rng_state = torch.get_rng_state()
    batched = attacks.build("mi-fgsm")(model, images, labels)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(attacks.build("mi-fgsm")(model, images[1:2], labels[1:2]), batched[1:2])
    assert not torch.equal(attacks.build("mi-fgsm", seed=1)(model, images, labels), batched)


class ChannelsLastNet(nn.Module):
    """On 32x64 images, `mix` gives (N, 4, 8, 16): both pairs of axes have the image's ratio."""

    def __init__(self):
        super().__init__()
        self.patches, self.mix = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 16)

    def forward(self, x):
        return self.mix(self.patches(x).permute(0, 2, 3, 1)).tanh().mean((1, 2))


def test_find_dominator_layers_resolves_ambiguous_channel_axis():
    layers = find_dominator_layers(seeded(ChannelsLastNet), torch.rand(1, 3, 32, 64))
    assert {layer.name: layer.channels_last for layer in layers} == {"patches": False, "mix": True}
