"""Foreign loops, against the same code called directly."""

import copy
import random
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchattacks
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import attacks
from bench.common.errors import ConfigError
from tests.helpers import Net, batch, seeded

EPS = 8 / 255
IMAGES, LABELS = batch(3)


@pytest.fixture
def model():
    return seeded(Net).double()


def fgsm(model, images, labels, eps):
    loss = F.cross_entropy(model(images.requires_grad_()), labels)
    return (images + eps * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1)


def add_noise(model, images, labels, eps):
    scale = random.random() * np.random.rand()
    return (images + eps * scale * torch.rand_like(images)).clamp(0, 1)


@dataclass(frozen=True)
class SettingsClass:
    share: float = 1.0

    def __call__(self, model, images, labels, eps):
        return fgsm(model, images, labels, eps * self.share)


class ModelClass:
    def __init__(self, model, eps, share=1.0):
        self.run = partial(fgsm, model, eps=eps * share)

    def __call__(self, images, labels):
        return self.run(images, labels)


@pytest.mark.parametrize("cls", [SettingsClass, ModelClass])
def test_attack_class_receives_eps_and_settings(model, cls):
    actual = attacks.build(cls, eps=2 * EPS, share=0.5)(model, IMAGES, LABELS)
    torch.testing.assert_close(actual, torchattacks.FGSM(model, EPS)(IMAGES, LABELS))


@pytest.mark.parametrize("is_targeted", [False, True])
def test_library_attack_matches_direct_call(model, is_targeted):
    reference, targets = torchattacks.MIFGSM(model, EPS, 0.01, 4, 0.5), (LABELS + 1) % 5
    if is_targeted:
        reference.set_mode_targeted_by_label(quiet=True)
    attack = attacks.build(
        "torchattacks:mifgsm", eps=EPS, steps=4, step_size=0.01, decay=0.5, targeted=is_targeted
    )
    actual = attack(model, IMAGES, LABELS, targets=targets if is_targeted else None)
    torch.testing.assert_close(actual, reference(IMAGES, targets if is_targeted else LABELS))


def test_function_that_requires_targets_is_targeted(model):
    attack = attacks.build(lambda m, x, y, eps, targets: fgsm(m, x, targets, -eps), eps=EPS)
    reference, targets = attacks.build(["fgsm", "targeted"], eps=EPS), (LABELS + 1) % 5
    torch.testing.assert_close(
        *(a(model, IMAGES, LABELS, None, targets) for a in (attack, reference))
    )


@pytest.mark.parametrize("svd_layer", [None, "block"])
@pytest.mark.parametrize("member_count", [1, 2])
def test_function_matches_built_in_attack_on_fused_or_ensemble_source(svd_layer, member_count):
    members = [seeded(Net, seed=seed).double() for seed in range(member_count)]
    source = attacks.Ensemble(members, [(10, 10), None]) if members[1:] else members[0]
    actual, expected = (
        attacks.build(name, svd_layer=svd_layer).run(source, IMAGES, LABELS)
        for name in (fgsm, "fgsm")
    )
    torch.testing.assert_close(actual.adversarial, expected.adversarial)
    assert actual.gradients_each.tolist() == [1] * 3


@pytest.mark.parametrize("images_per_call", [1, 2])
def test_passes_are_counted_per_image(model, images_per_call):
    def run_passes(model, images, labels, eps):
        features = []
        model.block.register_forward_hook(lambda _, __, output: features.append(output))
        logits = model(images.repeat(2, 1, 1, 1))
        torch.autograd.grad(logits.sum(), features, retain_graph=True)  # 2, ending at the layer.
        features[0].sum().backward()  # 2, starting there.
        with torch.no_grad():
            model(images)
        return fgsm(copy.deepcopy(model), images, labels, eps)  # 1

    result = attacks.build(run_passes, images_per_call=images_per_call).run(model, IMAGES, LABELS)
    assert result.gradients_each.tolist() == [5] * 3
    assert result.forward_passes_each.tolist() == [4] * 3


def test_draws_depend_on_seed_and_image_only(model):
    def get_state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    state = get_state()
    together = attacks.build(add_noise)(model, IMAGES, LABELS)
    assert get_state() == state
    assert torch.equal(attacks.build(add_noise)(model, IMAGES[2:], LABELS[2:]), together[2:])
    assert not torch.equal(attacks.build(add_noise, seed=1)(model, IMAGES, LABELS), together)


def test_in_place_changes_reach_neither_caller_nor_next_call(model):
    def modify_arguments(model, images, labels, eps):
        adversarial = fgsm(model, images.clone(), labels, eps)
        model.head.weight.data.neg_()
        model.stem.register_forward_hook(lambda *_: 1 / 0)
        model.train(), images.zero_(), labels.zero_()
        return adversarial

    images, labels = IMAGES.clone(), LABELS.clone()
    actual = attacks.build(modify_arguments, eps=EPS)(model, images, labels)
    torch.testing.assert_close(actual, torchattacks.FGSM(model, EPS)(images, labels))
    assert torch.equal(images, IMAGES) and torch.equal(labels, LABELS)


def test_replaced_layer_takes_effect(model):
    def skip_block(model, images, labels, eps):
        model.block = nn.Identity()
        return fgsm(model, images, labels, eps)

    actual = attacks.build(skip_block, eps=EPS)(model, IMAGES, LABELS)
    model.block = nn.Identity()
    torch.testing.assert_close(actual, torchattacks.FGSM(model, EPS)(IMAGES, LABELS))


def test_hook_on_attention_dropout_is_called():
    shapes = []

    def hook_attention(model, images, labels, eps):
        model.blocks[0].attn.attn_drop.register_forward_hook(lambda *a: shapes.append(a[2].shape))
        return fgsm(model, images, labels, eps)

    vit = seeded(VisionTransformer, 14, 7, num_classes=5, embed_dim=8, depth=1, num_heads=2)
    attacks.build(hook_attention)(vit, IMAGES[:1].float(), LABELS[:1])
    assert shapes == [(1, 2, 5, 5)]


def test_zero_gradient_is_reported(model):
    model.head.weight.data.zero_()
    assert attacks.build(fgsm).run(model, IMAGES, LABELS).dead.all()


def test_max_gradients_fits_steps_and_step_size(model):
    """VMI-FGSM computes N + 1 gradients per step. Three of its own steps would end at 6/255."""
    attack = attacks.build("torchattacks:VMIFGSM", eps=16 / 255, N=3, max_gradients=14)
    result = attack.run(model, IMAGES, LABELS)
    assert result.gradients_each.tolist() == [12] * 3
    assert (result.adversarial - IMAGES).abs().max() == pytest.approx(16 / 255)


def test_max_gradients_stops_loop_without_steps(model):
    attack = attacks.build(lambda m, x, y, eps: fgsm(m, fgsm(m, x, y, 0), y, eps), max_gradients=1)
    with pytest.raises(ConfigError, match=r"2 gradients .* max_gradients=1"):
        attack(model, IMAGES, LABELS)


@pytest.mark.parametrize(
    ("transform", "settings", "message"),
    [
        (lambda x: None, {}, "returned NoneType"),
        (lambda x: (255 * x).byte(), {}, "returned torch.uint8"),
        (lambda x: x[0], {}, r"shape \(3, 14, 14\)"),
        (lambda x: x * torch.nan, {"over_budget": "clip"}, "NaN"),
        (lambda x: x + 0.01, {}, r"expected images in \[0, 1\]"),
        (lambda x: x.add_(EPS + 1e-4).clamp_(0, 1), {}, "linf distance 0.0314"),
        (lambda x: (x + 0.01).clamp(0, 1), {"norm": "l2"}, "l2 distance"),
        (lambda x: 1 / 0, {}, "failed: ZeroDivisionError"),
    ],
)
def test_audit_rejects_invalid_output(model, transform, settings, message):
    attack = attacks.build(lambda m, x, y, eps: transform(x), eps=EPS, **settings)
    with pytest.raises(ConfigError, match=message):
        attack(model, IMAGES, LABELS)


def test_over_budget_clip_projects_output(model):
    attack = attacks.build(lambda m, x, y, eps: x.numpy() + 1, eps=EPS, over_budget="clip")
    torch.testing.assert_close(attack(model, IMAGES, LABELS), (IMAGES + EPS).clamp(0, 1))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("torchattacks:VMIFGS", {}, "Did you mean vmifgsm"),
        ("torchattack:MIFGSM", {}, "pip install --no-deps torchattack`"),
        ("torchattacks:PGD", {"alpah": 0.1}, "Did you mean alpha"),
        ([fgsm, "momentum"], {}, "fgsm has its own loop"),
        (lambda model, images, labels: 0, {}, r"must take \(model, images, labels, eps"),
        (lambda model, images, labels, steps=3: 0, {}, "must take"),
        (lambda model, images, labels, eps, rate: 0, {}, "needs the setting 'rate'"),
        (attacks.build("pgd"), {}, "from a name or from parts"),
        (attacks.Diverse(), {}, "Pass the class Diverse"),
        (fgsm, {"over_budget": "keep"}, "expected fail or clip"),
    ],
)
def test_build_rejects_invalid_foreign_attack(monkeypatch, name, settings, message):
    monkeypatch.setitem(sys.modules, "torchattack", None)
    with pytest.raises(ConfigError, match=message):
        attacks.build(name, **settings)


def test_user_step_rule_replaces_sign(model):
    @dataclass(frozen=True)
    class HalfSign(attacks.Sign):
        def update(self, x, state, step):
            return super().update(x, state, step._replace(size=step.size / 2))

    actual = attacks.build([HalfSign, "fgsm"], eps=2 * EPS)(model, IMAGES, LABELS)
    torch.testing.assert_close(actual, torchattacks.FGSM(model, EPS)(IMAGES, LABELS))
