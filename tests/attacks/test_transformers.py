"""TGR, ATT and LL2S, against plain loops on a timm ViT, and on other implementations."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import attacks
from attacks.acceleration.optimize import optimize_model
from attacks.backward.transformer import redundancy
from attacks.backward.transformer.attention import Attention
from attacks.backward.transformer.blocks import MLP_HIDDEN, BlockMode, find_blocks, mark_blocks
from attacks.backward.transformer.token_gradients import infer_patch_grid
from attacks.compilation import trace_gradient
from attacks.core.counter_rng import RandomKeys
from attacks.core.modules import copy_frozen
from bench.common.errors import ConfigError
from tests.attacks import small_transformers
from tests.attacks.small_transformers import (
    BUILDERS,
    DEPTH,
    SIDE,
    TRANSFORMER_RECIPES,
    WIDTH,
    build_timm,
)
from tests.attacks.test_gpu import SynchronizationCounter, needs_cuda
from tests.helpers import Net, batch, seeded

EPS = 16 / 255


def build_attack(name, steps=2, **settings):
    if name == "ll2s":
        settings["redundancy"] = {"copies": 3, "robust_tokens": 4} | settings.get("redundancy", {})
    return attacks.build(name, steps=steps, **settings)


def build_problem(builder=build_timm, image_count=3):
    return seeded(builder).double().eval(), *batch(image_count, (SIDE, SIDE))


def build_swin():
    return timm.models.SwinTransformer(
        SIDE, 2, num_classes=5, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4
    )


def compute_gradient(model, images, labels):
    images = images.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(images), labels), images)[0]


class ExplicitMode(BlockMode):
    attention_count = 0

    def compute_attention(self, attention):
        self.attention_count += 1
        return attention.compute_logits().softmax(-1) @ attention.value


@pytest.mark.parametrize(
    ("builder", "block_count"), [*((item, DEPTH) for item in BUILDERS.values()), (build_swin, 4)]
)
def test_explicit_attention_preserves_gradient(builder, block_count):
    model, images, labels = build_problem(builder)
    marked = copy_frozen(model)
    mark_blocks(marked, images[:1], "test")
    with ExplicitMode() as mode:
        gradient = compute_gradient(marked, images, labels)
    assert mode.attention_count == mode.block_count == block_count
    torch.testing.assert_close(gradient, compute_gradient(model, images, labels))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torchvision", ("encoder.layers.encoder_layer_1.mlp.3", True)),
        ("sequence_first", ("encoder.layers.1.linear2", False)),
        ("matmul", ("encoder.1.d", True)),
    ],
)
def test_find_blocks_names_mlp_and_batch_axis(name, expected):
    model, images, _ = build_problem(BUILDERS[name])
    assert find_blocks(model, images[:1])[1][:2] == expected


def test_attention_modified_in_place_is_not_intercepted():
    query = torch.randn(1, 2, 3, 4, generator=torch.Generator().manual_seed(0))
    with ExplicitMode() as mode:
        logits = query @ query.mT
        logits[..., 0] = -torch.inf
        output = logits.softmax(-1) @ query
    assert mode.attention_count == 0
    assert torch.equal(output, logits.softmax(-1) @ query)


def test_optimized_model_keeps_modified_gradient():
    model, images, labels = build_problem(partial(build_timm, width=80), 1)
    model, images, modifier = (
        copy_frozen(model.float()),
        images.float(),
        attacks.TokenGradientRegularization(),
    )
    modifier.rewrite_model(model, images)
    optimized = optimize_model(model, images, "fp32")
    assert isinstance(optimized.network.blocks, torch.fx.GraphModule)
    with modifier.attach():
        gradients = [compute_gradient(item, images, labels) for item in (model, optimized)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


class ReferenceHooks:
    """Edits the gradients of an unfused timm ViT on one image, entry by entry."""

    def __init__(self, model, scales, extreme=0.0, adaptation=0.0, truncated_count=0):
        self.extreme, self.adaptation, self.variances = extreme, adaptation, {}
        for index, block in enumerate(model.blocks):
            is_truncated = index >= DEPTH - truncated_count
            layers = block.attn.attn_drop, block.attn.qkv, block.mlp
            for site, (layer, scale) in enumerate(zip(layers, scales, strict=True)):
                scale = 0 if is_truncated and site == 0 else scale
                layer.register_forward_hook(partial(self.register_edit, index, site, scale))

    def register_edit(self, index, site, scale, layer, inputs, output):
        edit = partial(self.edit_gradient, index, site, scale)
        if site == 0:  # The gradient that leaves the softmax.
            output.grad_fn.register_hook(lambda gradients, _: (edit(gradients[0]),))
        else:
            output.register_hook(edit)

    def edit_gradient(self, index, site, scale, gradient):
        gradient, factor = gradient * scale, self.extreme
        if later := self.variances.get((index + 1, site)):
            factor += self.adaptation * (1 - (gradient.var() / later).sqrt())
            factor = factor.clamp(0, 1)
        for values in gradient[0] if site == 0 else gradient[0].T:
            for flat_index in (int(values.argmax()), int(values.argmin())):
                if site == 0:
                    values[flat_index // len(values)] *= factor
                    values[:, flat_index % len(values)] *= factor
                else:
                    values[flat_index] *= factor
        self.variances[index, site] = gradient.var()
        return gradient


def run_momentum_loop(compute_step_gradient, clean, steps):
    x, momentum = clean, 0
    for index in range(steps):
        gradient = compute_step_gradient(x, index)
        momentum = momentum + gradient / gradient.abs().mean()
        x = (x + EPS / steps * momentum.sign()).clamp(0, 1)
    return x


@pytest.mark.parametrize("is_fused", [True, False])
def test_tgr_matches_reference_loop(is_fused):
    model, image, label = build_problem(partial(build_timm, is_fused), 1)
    reference = build_problem(partial(build_timm, False))[0]
    ReferenceHooks(reference, (0.25, 0.75, 0.5))
    expected = run_momentum_loop(lambda x, _: compute_gradient(reference, x, label), image, 3)
    torch.testing.assert_close(build_attack("tgr", 3)(model, image, label), expected)


def test_tgr_gradient_can_be_traced():
    model, images, labels = build_problem()
    model, modifier = copy_frozen(model), attacks.TokenGradientRegularization()
    modifier.rewrite_model(model, images[:1])

    def compute_score(x, y):
        with modifier.attach():
            return F.cross_entropy(model(x), y)

    graph = trace_gradient(compute_score, images.flip(0), labels)
    with modifier.attach():
        expected = compute_gradient(model, images, labels)
    torch.testing.assert_close(graph(images, labels), expected)


def test_att_matches_reference_loop():
    model, image, label = build_problem(image_count=1)
    reference, features = build_problem(partial(build_timm, False))[0], []
    ReferenceHooks(reference, (0.45, 0.7, 0.65), 0.5, 0.3, truncated_count=1)
    reference.blocks[-2].register_forward_hook(lambda _, __, output: features.append(output))
    (gradient,) = torch.autograd.grad(reference(image).sum(), features)
    importance = (features[0] * gradient)[0, 1:].sum(1).view(1, 1, 4, 4).detach()
    importance = F.avg_pool2d(F.interpolate(importance, (SIDE, SIDE), mode="bilinear"), 4)
    final = 0.4 + 0.4 * (importance - importance.min()) / (importance.max() - importance.min())

    def compute_step_gradient(x, index):
        draws = RandomKeys.from_images(image, 0).child(index, "AdaptiveTokenTuning")
        is_kept = draws.uniform(final, 0, 1) <= 0.99 - (0.99 - final) * (index + 1) / 6
        mask = is_kept.repeat_interleave(4, 2).repeat_interleave(4, 3)
        return compute_gradient(reference, image + (x - image) * mask, label) * mask

    attack = build_attack("att", 6, adapt={"adaptation": 0.3, "truncated_blocks": 1})
    expected = run_momentum_loop(compute_step_gradient, image, 6)
    torch.testing.assert_close(attack(model, image, label), expected)


@pytest.mark.parametrize(
    ("token_count", "image_size", "expected"),
    [(197, (224, 224), (14, 14)), (198, (200, 300), (14, 14)), (33, (64, 128), (4, 8))],
)
def test_infer_patch_grid_excludes_prefix_tokens(token_count, image_size, expected):
    assert infer_patch_grid(token_count, image_size) == expected


def test_ll2s_without_random_edits_matches_robust_token_loop():
    model, image, label = build_problem(image_count=1)
    keys = RandomKeys.from_images(image, 0).child("Redundancy", "robust")
    tokens, momentum = keys.normal(image.new_empty(1, 4, WIDTH), 10), image.new_zeros(1, 4, WIDTH)
    reference = copy.deepcopy(model)
    reference.blocks.register_forward_pre_hook(lambda _, inputs: torch.cat([*inputs, tokens], 1))

    def compute_step_gradient(x, index):
        if index:
            loss = F.cross_entropy(reference(x), label)
            momentum.add_(torch.autograd.grad(loss, tokens)[0])
            tokens.data -= 2 * momentum.sign()
        return compute_gradient(reference, x, label)

    tokens.requires_grad_()
    settings = dict.fromkeys(["clean_fraction", "sparsity", "head_fraction", "dropout"], 0)
    attack = build_attack("ll2s", 3, redundancy=settings | {"token_step_size": 2})
    expected = run_momentum_loop(compute_step_gradient, image, 3)
    torch.testing.assert_close(attack(model, image, label), expected)


def test_ll2s_operations_have_expected_distribution():
    """One-hot values make the output equal to the attention weights."""
    row_count, head_count, token_count = 2000, 8, 6
    query = torch.randn(1, head_count, token_count, 2, generator=torch.Generator().manual_seed(0))
    query = query.expand(row_count, -1, -1, -1)
    values = torch.eye(token_count).expand(row_count, head_count, -1, -1)
    extra = redundancy._ExtraTokens(None, query[:, :, :1], torch.zeros_like(values[:, :, :1]))
    keys = RandomKeys(np.arange(row_count, dtype=np.uint64))
    mode = redundancy._RandomBlockMode(attacks.Redundancy(), keys, extra)
    mode.block_index = 0
    weights = mode.compute_attention(Attention(query, query, values, 1.0))
    masks = mode.edit_tokens(torch.ones(row_count, 10, 10), MLP_HIDDEN)

    logits = query[0] @ query[0].mT
    plain, appended = logits.softmax(-1), torch.cat([logits, logits[..., :1]], -1).softmax(-1)
    is_appended = weights.isclose(appended[..., :-1]).flatten(1).all(1)
    is_sparse, is_mixed = (weights == 0).flatten(1).any(1), (masks != 1).flatten(1).any(1)
    # By row, head and original head.
    is_same_map = weights[:, :, None].isclose(plain).flatten(3).all(3)
    moved_counts = (~is_same_map.diagonal(dim1=1, dim2=2)).sum(1)
    is_permuted = is_same_map.any(1).all(1) & (moved_counts > 0)
    outcomes = torch.stack([is_appended, is_sparse, is_mixed, is_permuted]).double()
    assert outcomes.sum(0).max() == 1
    # One of the 6 permutations of 3 heads is the identity.
    assert outcomes.mean(1).tolist() == pytest.approx([0.25, 0.25, 0.25, 5 / 48], abs=0.03)
    assert moved_counts[is_permuted].max() == 3
    assert (weights[is_sparse] / plain).mean() == pytest.approx(0.6, abs=0.01)
    assert masks[is_mixed].mean() == pytest.approx(0.7, abs=0.01)
    variance = np.mean([0.7 * 0.3 / count for count in (2, 3, 4, 5)])
    assert masks[is_mixed].var() == pytest.approx(variance, rel=0.06)


def test_ll2s_clean_tokens_come_from_one_block():
    model, images, _ = build_problem(image_count=12)
    model, projections = copy_frozen(model), []
    for block in model.blocks:
        block.attn.qkv.register_forward_hook(lambda _, __, output: projections.append(output))
    mark_blocks(model, images[:1], "test")
    projections.clear()
    keys = RandomKeys.from_images(images, 0)
    with redundancy._CleanPassMode(attacks.Redundancy(robust_tokens=3), keys) as mode:
        model(images)
    sampled = torch.cat(mode.collect_tokens()[1:], -1)
    assert sampled.shape[2] == 6  # 30% of 20.
    qkv = torch.stack(projections).unflatten(3, (3, sampled.shape[1], -1))
    candidates = torch.cat([qkv[:, :, 1:, 1], qkv[:, :, 1:, 2]], -1).transpose(2, 3)
    is_equal = (candidates[..., None, :] == sampled[:, :, None]).all(-1)
    is_source = is_equal.any(3).flatten(2).all(2)  # By block and image.
    assert is_source.sum(0).eq(1).all()
    assert is_source.any(1).all()


@pytest.mark.parametrize("name", TRANSFORMER_RECIPES)
@pytest.mark.parametrize("model_name", ["torchvision", "sequence_first", "matmul"])
def test_attack_increases_loss_on_other_transformers(name, model_name):
    model, images, labels = build_problem(BUILDERS[model_name])
    adversarial = build_attack(name)(model, images, labels)
    assert (adversarial - images).abs().max() == pytest.approx(EPS)
    assert F.cross_entropy(model(adversarial), labels) > F.cross_entropy(model(images), labels)


@pytest.mark.parametrize("name", TRANSFORMER_RECIPES)
@pytest.mark.parametrize("layer", [None, "blocks.1"])
def test_attack_is_independent_of_batch(name, layer):
    model, images, labels = build_problem()
    batched = build_attack(name, svd_layer=layer)(model, images.flip(0), labels.flip(0))
    attack = build_attack(name, svd_layer=layer, chunk_size=2)
    parts = [attack(model, images[rows], labels[rows]) for rows in (slice(1), slice(1, None))]
    assert torch.equal(batched.flip(0), torch.cat(parts))


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("tgr", {}, 2),
        ("att", {"chunk_size": 2}, 3),
        ("ll2s", {"chunk_size": 2}, 7),
        ("ll2s", {"redundancy": {"robust_tokens": 0}}, 6),
    ],
)
def test_gradient_count_equals_backward_rows(name, settings, expected):
    model, images, labels = build_problem()
    row_counts = []
    model.head.register_full_backward_pre_hook(lambda _, grads: row_counts.append(len(grads[0])))
    attack = build_attack(name, **settings)
    attack.prepare(model, images)
    row_counts.clear()
    attack(model, images, labels)
    assert sum(row_counts) / len(images) == attack.gradients == expected


@pytest.mark.parametrize("name", TRANSFORMER_RECIPES)
def test_attack_step_does_not_synchronize_device(name):
    (model, images, labels), counts = build_problem(), []
    for steps in (2, 3):
        attack = build_attack(name, steps)
        attack.prepare(model, images)
        with SynchronizationCounter() as counter:
            attack(model, images, labels)
        counts.append(counter.count)
    assert counts[0] == counts[1]


@needs_cuda
@pytest.mark.parametrize("name", TRANSFORMER_RECIPES)
def test_attack_in_float64_on_cuda_matches_cpu(name):
    (model, images, labels), attack = build_problem(), build_attack(name)
    on_cpu, on_cuda = attack(model, images, labels), attack(model.cuda(), images, labels)
    assert ((on_cpu - on_cuda).abs() < 1e-9).double().mean() > 0.99


def build_fixed_length_transformer():
    model = small_transformers.build_manual(uses_einsum=False)
    model.encoder[0].bias = nn.Parameter(torch.zeros(16, 16))
    return model


@pytest.mark.parametrize(
    ("names", "builder", "message"),
    [
        *(
            (name, Net, f"{name} needs a transformer.*self-attention")
            for name in TRANSFORMER_RECIPES
        ),
        ("att", build_swin, "attention over the whole sequence"),
        ("ll2s", build_fixed_length_transformer, "robust_tokens=400"),
        (["adapt", "tgr"], build_timm, "cannot be combined"),
        ("att", lambda: attacks.Ensemble([build_timm()] * 2), "not an ensemble of 2"),
    ],
)
def test_attack_rejects_unsupported_model(names, builder, message):
    with pytest.raises(ConfigError, match=message):
        attacks.build(names)(*build_problem(builder))


@pytest.mark.parametrize(
    ("part", "setting", "value"),
    [("regularize", "mlp", 2), ("adapt", "truncated_blocks", -1), ("redundancy", "copies", 0)],
)
def test_part_rejects_invalid_setting(part, setting, value):
    with pytest.raises(ConfigError, match=f"{part} {setting}"):
        attacks.build(part, **{part: {setting: value}})
