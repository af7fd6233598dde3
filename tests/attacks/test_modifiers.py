"""The modifier interface, and the invariants of the attacks that rewrite their source."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch import nn

import attacks
from attacks.acceleration.tracing import UntracedModule
from attacks.backward.base import BackwardModifier, ModifierState
from attacks.core.rng import RandomStream
from attacks.engine import GradientEngine
from bench.common.errors import ConfigError
from bench.speed.operators import count_operators
from tests.attacks.test_gpu import SynchronizationCounter
from tests.helpers import Net, batch, seeded

NAMES = ["bpa", "cfm", "ftm", "smer"]
SETTINGS = {
    "cfm": {"mixup": {"probability": 0.5, "pool_size": 3, "copies": 2}},
    "ftm": {"tuning": {"probability": 0.5, "pool_size": 3, "copies": 2}},
    "smer": {"reweight": {"rounds": 2}},
}


def build_network(width=6):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 5)),
    )


def build_ensemble():
    return attacks.Ensemble([seeded(build_network, seed=seed).double() for seed in (0, 1)])


def build_attack(name, **settings):
    """An L2 step is continuous in the gradient, where a sign step would hide small errors."""
    return attacks.build(
        name, norm="l2", eps=1.0, **{"steps": 3} | SETTINGS.get(name, {}) | settings
    )


def run_attack(attack, model, images, labels, partners=None):
    targets = (labels + 1) % 5 if attack.targeted else None
    return attack.run(model, images, labels, partners, targets)


@pytest.mark.parametrize("svd_layer", [None, "3"])
@pytest.mark.parametrize("name", NAMES)
def test_attack_on_ensemble_is_independent_of_batch_and_chunk_size(name, svd_layer):
    model, (images, labels) = build_ensemble(), batch(3, (16, 16))
    batched = run_attack(build_attack(name, svd_layer=svd_layer), model, images, labels).adversarial
    attack = build_attack(name, svd_layer=svd_layer, chunk_size=1)
    partners = attacks.Partners.of(images, labels)
    subset = run_attack(attack, model, images[[2, 0]], labels[[2, 0]], partners).adversarial
    assert (batched - images).flatten(1).norm(dim=1).min() > 0.1
    torch.testing.assert_close(subset, batched[[2, 0]], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_attack_is_unchanged_by_unweighted_svd_fusion_and_by_earlier_calls(name):
    model, data = build_ensemble(), batch(2, (16, 16))
    fused = build_attack(name, svd_layer="3", svd_beta=1)
    run_attack(fused, model, *batch(2, (16, 16), seed=2))
    expected = run_attack(build_attack(name), model, *data).adversarial
    torch.testing.assert_close(run_attack(fused, model, *data).adversarial, expected)


@pytest.mark.parametrize(("name", "expected"), [("bpa", 3), ("ftm", 6), ("smer", 6)])
def test_gradient_count_equals_backward_passes_of_each_member(name, expected):
    model, (images, labels), row_counts = build_ensemble(), batch(2, (16, 16)), []

    def count_rows(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: row_counts.append(len(grad)))

    model.members[1][0].register_forward_hook(count_rows)
    attack = build_attack(name)
    attack.prepare(model, images)
    row_counts.clear()
    assert run_attack(attack, model, images, labels).gradients == attack.gradients == expected
    assert sum(row_counts) == 2 * expected


@pytest.mark.parametrize("name", ["bpa", "ftm"])
def test_optimized_copy_keeps_modified_layers(name):
    model, (images, labels) = seeded(build_network, 112), batch(2, (16, 16))
    attack = build_attack(name, precision="fp32")
    optimized = run_attack(attack, model, images.float(), labels).adversarial
    assert isinstance(
        attack.prepare(model, images).list_models()[0][0].network, torch.fx.GraphModule
    )
    expected = run_attack(attack, model.double(), images, labels).adversarial
    torch.testing.assert_close(optimized.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["bpa", "ftm", "smer"])
def test_step_does_not_synchronize_or_loop_over_rows(name):
    model, synchronization_counts, operator_counts = build_ensemble(), [], []
    for image_count, steps in [(16, 1), (16, 2), (64, 2)]:
        attack, data = build_attack(name, steps=steps, chunk_size=128), batch(image_count, (8, 8))
        partners = attacks.Partners.of(*batch(2, (8, 8)))
        run = partial(run_attack, attack, model, *data, partners)
        run()
        with SynchronizationCounter() as counter:
            operator_counts.append(count_operators(run))
        synchronization_counts.append(counter.count)
    assert synchronization_counts[0] == synchronization_counts[1]
    assert operator_counts[1] == operator_counts[2]


def test_padded_rows_update_no_state(monkeypatch):
    model, data = build_ensemble(), batch(13, (8, 8))
    attack = build_attack("ftm", chunk_size=24)
    expected = run_attack(attack, model, *data).adversarial
    monkeypatch.setattr(
        "attacks.algorithms.iterative.GradientEngine",
        lambda *arguments: GradientEngine(*arguments[:4], pads_chunks=True),
    )
    torch.testing.assert_close(run_attack(attack, model, *data).adversarial, expected)


@pytest.mark.parametrize("parts", [["silu", "fia"], ["tuning", "fda"], ["tuning", "ti-dim"]])
def test_modifier_changes_result_of_feature_objective_and_of_enlarging_view(parts):
    model, data = seeded(build_network).double(), batch(2, (16, 16))
    settings = {"norm": "l2", "eps": 1.0, "steps": 2}
    if parts[1] != "ti-dim":
        settings[parts[1]] = {"layer": "5"}
    expected = attacks.build(parts[1], **settings)(model, *data)
    if parts[0] == "tuning":
        settings["tuning"] = {"probability": 1}
    assert not torch.allclose(attacks.build(parts, **settings)(model, *data), expected)


class Offset(UntracedModule):
    value = 0

    def forward(self, x):
        return x + self.value


@dataclass(frozen=True)
class OffsetRecorder(BackwardModifier):
    """Records the gradient at a zero offset of the input, and takes one extra gradient."""

    copies: int = 1

    def rewrite_model(self, model, probe):
        model.stem = nn.Sequential(Offset(), model.stem)

    def create_state(self, batch):
        batch.compute_plain_gradient(batch.first_step.clean, batch.first_step, nullcontext)
        return OffsetState(*batch.find_layers(Offset))

    def count_extra_gradients(self, evaluation_count):
        return 1


class OffsetState(ModifierState):
    def __init__(self, layer):
        self.layer = layer

    @contextmanager
    def attach(self, rows):
        self.layer.value = leaf = rows.track_gradient(rows.select(torch.zeros_like(self.total)))
        yield
        self.layer.value = 0
        rows.accumulate(self.total, leaf.grad)

    def compute_gradient(self, x, step, inner):
        self.total = torch.zeros_like(x)
        inner(x, step)
        return -self.total


@pytest.mark.parametrize("copies", [1, 3])
def test_state_receives_tracked_gradient_and_counts_its_passes(copies):
    model, (images, labels) = seeded(Net).double(), batch()
    plain = attacks.build("fgsm", chunk_size=2)
    attack = replace(plain, modifiers=(OffsetRecorder(copies),), compile=True)
    result = attack.run(model, images, labels)
    assert result.gradients == attack.gradients == copies + 1
    assert (result.adversarial - images).abs().max() > 0.06
    assert ((result.adversarial - images) * (plain(model, images, labels) - images) <= 0).all()
    assert isinstance(model.stem, nn.Conv2d)


@pytest.mark.parametrize("name", NAMES)
def test_perturb_rejects_attack_that_needs_private_copy(name):
    with pytest.raises(ConfigError, match="perturb does not copy"):
        attacks.build(name).perturb(seeded(Net), *batch(), RandomStream(()))


@pytest.mark.parametrize(("name", "message"), [("bpa", "nn.ReLU layers"), ("ftm", "nn.Linear")])
def test_modifier_rejects_model_without_matching_layer(name, message):
    model = nn.Sequential(nn.Conv2d(3, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    with pytest.raises(ConfigError, match=message):
        run_attack(build_attack(name), model, *batch(dtype=torch.float32))
