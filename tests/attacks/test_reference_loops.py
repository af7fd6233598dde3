"""Feature attacks, PGN, MEF, BSR, SIA, SGM, targets, ensembles and L2, against reference loops."""

import itertools
from collections import Counter

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchattacks
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate as torchvision_rotate

import attacks
from attacks.core.counter_rng import RandomKeys
from attacks.views.blocks import Operation
from tests.helpers import Net, batch, create_slots, record_results, seeded

EPS = 16 / 255


def normalize_l1(gradient):
    return gradient / gradient.abs().mean((1, 2, 3), keepdim=True)


def compute_gradient(compute_score, inputs):
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(compute_score(inputs).sum(), inputs)[0]


def run_mi_fgsm(images, gradient, steps=3, size=EPS / 3, decay=1):
    x, momentum = images, 0
    for _ in range(steps):
        momentum = decay * momentum + normalize_l1(gradient(x))
        x = (images + (x + size * momentum.sign() - images).clamp(-EPS, EPS)).clamp(0, 1)
    return x


@pytest.mark.parametrize(
    ("name", "view", "head"),
    [("fia", attacks.Drop, lambda z: z), ("naa", attacks.Fade, lambda z: z.softmax(1))],
)
def test_fia_and_naa_match_reference_loop(name, view, head, monkeypatch):
    model, (images, labels) = seeded(Net).double(), batch(1)
    outputs = record_results(monkeypatch, view, "transform_chunk")
    actual = attacks.build(name, steps=3, **{name: {"layer": "block"}})(model, images, labels)
    copies, feature = torch.cat(outputs), nn.Sequential(model.stem, model.block)
    weights = compute_gradient(lambda a: head(model.tail(a))[:, labels[0]], feature(copies)).sum(0)
    expected = run_mi_fgsm(images, lambda x: compute_gradient(lambda z: -weights * feature(z), x))
    torch.testing.assert_close(actual, expected)
    if name == "fia":
        assert (copies[images.expand_as(copies) > 0] == 0).double().mean() == pytest.approx(
            0.3, abs=0.02
        )
        assert ((copies == 0) | (copies == images)).all()
    else:
        noise = copies / (1 - torch.arange(30) / 30).view(-1, 1, 1, 1) - images
        assert (noise.mean(), noise.std()) == pytest.approx((0, 0.1), abs=0.003)


def test_fda_matches_reference_loop():
    model, (images, labels) = seeded(Net).double(), batch()
    feature = nn.Sequential(model.stem, model.block)
    high = feature(images) >= feature(images).mean(1, keepdim=True)

    def compute_score(x):
        low_norm, high_norm = ((feature(x) * mask).flatten(1).norm(dim=1) for mask in (~high, high))
        return (low_norm / high_norm).log()

    actual = attacks.build("fda", steps=3, fda={"layer": "block"})(model, images, labels)
    torch.testing.assert_close(
        actual, run_mi_fgsm(images, lambda x: compute_gradient(compute_score, x))
    )


@pytest.mark.parametrize("name", ["pgn", "mef"])
def test_pgn_and_mef_match_reference_loop(name, monkeypatch):
    model, (images, labels) = seeded(Net).double(), batch(1)
    noises, momenta = record_results(monkeypatch, RandomKeys, "uniform"), [0] * 20
    actual = attacks.build(name, steps=3)(model, images, labels)
    assert torch.stack(noises).abs().max() == pytest.approx({"pgn": 3, "mef": 2}[name] * EPS, 1e-3)

    def compute_loss_gradient(z):
        return compute_gradient(lambda z: F.cross_entropy(model(z), labels), z)

    def compute_pgn_gradient(x):
        points = [x + noises.pop(0) for _ in range(20)]
        return sum(
            compute_loss_gradient(z)
            + compute_loss_gradient(z - EPS / 3 * normalize_l1(compute_loss_gradient(z)))
            for z in points
        )

    def compute_mef_gradient(x):
        gradients = [
            compute_loss_gradient(x + noises.pop(0) + 0.15 * EPS * momentum) for momentum in momenta
        ]
        momenta[:] = [
            normalize_l1(g) - 0.9 * momentum for g, momentum in zip(gradients, momenta, strict=True)
        ]
        return sum(gradients)

    expected = (
        run_mi_fgsm(images, compute_pgn_gradient)
        if name == "pgn"
        else run_mi_fgsm(images, compute_mef_gradient, 3, 2 * EPS / 3, 0.5)
    )
    torch.testing.assert_close(actual, expected)
    assert attacks.build(name).effective_step_size == pytest.approx(1.6 / 255)


def permute_pieces(starts, lengths):
    return [slice(int(a), int(a + b)) for a, b in zip(starts, lengths, strict=True) if b]


def run_reference_bsr(image, parameters, row):
    is_vertical, strips, radians, segments = parameters
    image, results = image.mT if is_vertical[row] else image, []
    for index in np.flatnonzero(strips.lengths[row, 0]):
        start, length = (int(values[row, 0, index]) for values in strips)
        degrees = np.degrees(radians[row, 0, index])
        strip = torchvision_rotate(
            image[:, start : start + length], degrees, InterpolationMode.BILINEAR
        )
        pieces = permute_pieces(*(values[row, index] for values in segments))
        results.append(torch.cat([strip[..., piece] for piece in pieces], 2))
    return torch.cat(results, 1).mT if is_vertical[row] else torch.cat(results, 1)


def run_reference_sia(image, parameters, row, noise):
    row_ends, column_ends, operations, amounts = (values[row] for values in parameters)
    result = torch.full_like(image, torch.nan)
    rows, columns = (
        permute_pieces([0, *ends[:-1]], np.diff(ends, prepend=0))
        for ends in (row_ends, column_ends)
    )
    for (i, y), (j, x) in itertools.product(enumerate(rows), enumerate(columns)):
        block, amount = image[:, y, x], amounts[i, j]
        result[:, y, x] = {
            Operation.ROLL_ROWS: block.roll(int(amount * block.shape[1]), 1),
            Operation.ROLL_COLUMNS: block.roll(int(amount * block.shape[2]), 2),
            Operation.FLIP_ROWS: block.flip(1),
            Operation.FLIP_COLUMNS: block.flip(2),
            Operation.FLIP_BOTH: block.rot90(2, (1, 2)),
            Operation.SCALE: block * amount,
            Operation.ADD_NOISE: (block + noise[:, y, x]).clamp(0, 1),
        }[operations[i, j]]
    return result


def assert_same_value_and_gradient(actual, expected, images):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    weights = torch.arange(actual.numel()).view(actual.shape).cos().to(actual)
    gradients = (torch.autograd.grad(y, images, weights)[0] for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


SIZES_AND_BLOCK_COUNTS = [((20, 47), 3), ((31, 9), 6), ((2, 3), 3), ((1, 12), 2), ((8, 8), 1)]


@pytest.mark.parametrize(("size", "blocks"), SIZES_AND_BLOCK_COUNTS)
def test_bsr_matches_per_strip_rotation_of_torchvision(size, blocks):
    view, slots = attacks.Shuffle(blocks=blocks, degrees=60), create_slots(range(8))
    images, parameters = batch(8, size)[0].requires_grad_(), view.draw_parameters(size, slots.keys)
    expected = [run_reference_bsr(image, parameters, row) for row, image in enumerate(images)]
    actual = view.transform_chunk(images, slots)
    assert_same_value_and_gradient(actual, torch.stack(expected), images)


@pytest.mark.parametrize(("size", "blocks"), SIZES_AND_BLOCK_COUNTS)
def test_sia_matches_per_block_operations(size, blocks):
    view, slots = attacks.Blocks(blocks=blocks), create_slots(range(8))
    images, parameters = batch(8, size)[0].requires_grad_(), view.draw_parameters(size, slots.keys)
    noise = slots.keys.child("noise").uniform(images, -EPS, EPS)
    expected = [run_reference_sia(images[row], parameters, row, noise[row]) for row in range(8)]
    actual = view.transform_chunk(images, slots)
    assert_same_value_and_gradient(actual, torch.stack(expected), images)


def test_sia_cuts_are_uniform_over_distinct_pairs():
    ends = attacks.Blocks().draw_parameters((6, 6), create_slots(range(3000)).keys).row_ends
    counts = Counter(map(tuple, ends.tolist()))
    assert counts.keys() == {(*pair, 6) for pair in itertools.combinations(range(1, 6), 2)}
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_bsr_draws_have_expected_distribution():
    keys = create_slots(range(3000)).keys
    is_vertical, strips, radians, _ = attacks.Shuffle().draw_parameters((300, 300), keys)
    assert stats.binomtest(int(is_vertical.sum()), 3000).pvalue > 0.001
    assert stats.kstest(np.degrees(radians).ravel(), stats.uniform(-24, 48).cdf).pvalue > 0.001
    assert 60 <= strips.lengths.min() < 66 < 140 < strips.lengths.max() <= 150
    orders = Counter(map(tuple, strips.source_starts[:, 0].argsort().tolist()))
    assert len(orders) == 6
    assert stats.chisquare(list(orders.values())).pvalue > 0.001


def apply_view(view, image, seed):
    return view.transform_chunk(image[None], create_slots([seed]))[0]


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_bsr_without_rotation_permutes_pixels(height, width, seed):
    image = torch.arange(height * width).double().view(1, height, width)
    shuffled = apply_view(attacks.Shuffle(degrees=0), image, seed)
    assert shuffled.shape == image.shape
    torch.testing.assert_close(shuffled.flatten().sort().values, image.flatten())


def test_sia_samples_seven_operations_uniformly():
    image, counts = batch(1, (9, 9))[0][0], [0] * 7
    for seed in range(700):
        output = apply_view(attacks.Blocks(blocks=1), image, seed)
        matches = [
            *(any(output.equal(image.roll(shift, axis)) for shift in range(9)) for axis in (1, 2)),
            *(output.equal(image.flip(axes)) for axes in ([1], [2], [1, 2])),
            torch.allclose(output * image.sum(), image * output.sum()),
            (output - image).abs().max() <= EPS,
        ]
        counts[matches.index(True)] += 1
    assert all(70 < count < 140 for count in counts)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: torchvision.models.resnet18(num_classes=5),
        lambda: timm.create_model("resnet26", num_classes=5, zero_init_last=False),
        lambda: torchvision.models.DenseNet(4, (2, 2), 8, num_classes=5),
    ],
)
def test_sgm_decays_only_residual_branches(factory):
    model, (images, labels) = seeded(factory).double(), batch(1, (32, 32))
    plain = attacks.build("mi-fgsm", steps=3)(model, images, labels)
    assert attacks.build("sgm", steps=3, skip={"gamma": 1})(model, images, labels).equal(plain)
    actual = attacks.build("sgm", steps=3)(model, images, labels)
    for name, block in model.named_modules():  # Decay at the opposite end of each branch.
        branch_layer = getattr(block, "bn3", None) or getattr(block, "bn2", None)
        if branch_layer := getattr(block, "norm1", None) or (
            not name.endswith(".0") and branch_layer
        ):
            branch_layer.register_forward_hook(
                lambda _, __, output: 0.2 * output + 0.8 * output.detach()
            )
    expected = run_mi_fgsm(
        images, lambda x: compute_gradient(lambda z: F.cross_entropy(model(z), labels), x)
    )
    torch.testing.assert_close(actual, expected)
    assert not actual.equal(plain)


def test_sgm_on_optimized_model_matches_float64():
    model, (images, labels) = seeded(torchvision.models.resnet18), batch(2, (32, 32))
    attack = attacks.build("sgm", steps=1, precision="fp32")
    single, double = attack(model, images.float(), labels), attack(model.double(), images, labels)
    assert ((single - double).abs() < 1e-6).double().mean() > 0.99


def test_ensemble_attack_uses_mean_logits():
    members, (images, labels) = [seeded(Net, seed=seed).double() for seed in (0, 1)], batch()

    def compute_loss(x):
        return F.cross_entropy((members[0](x) + members[1](x)) / 2, labels)

    actual = attacks.build("mi-fgsm", steps=3)(attacks.Ensemble(members), images, labels)
    torch.testing.assert_close(
        actual, run_mi_fgsm(images, lambda x: compute_gradient(compute_loss, x))
    )


def test_targeted_mi_fgsm_matches_torchattacks():
    model, (images, labels) = seeded(Net).double(), batch()
    reference, targets = torchattacks.MIFGSM(model, EPS, EPS / 10, 10), (labels + 2) % 5
    reference.set_mode_targeted_by_label(quiet=True)
    actual = attacks.build(["mi-fgsm", "targeted"])(model, images, labels, targets=targets)
    torch.testing.assert_close(actual, reference(images, targets))


def test_target_logit_under_l2_reaches_linear_optimum():
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 14 * 14, 5))).double()
    images, labels = batch()
    images, targets = images / 2 + 0.25, labels + 1
    attack = attacks.build(["mi-fgsm", "target-logit"], norm="l2", eps=1.5)
    optimum = 1.5 * F.normalize(model[1].weight[targets]).view_as(images)
    torch.testing.assert_close(attack(model, images, labels, targets=targets), images + optimum)


def test_l2_steps_match_torchattacks():
    model, (images, labels) = seeded(Net).double(), batch()
    reference = torchattacks.PGDL2(model, 1.0, 0.4, 5, random_start=False, eps_for_division=0)
    actual = attacks.build("i-fgsm", norm="l2", eps=1.0, step_size=0.4, steps=5)
    torch.testing.assert_close(actual(model, images, labels), reference(images, labels))


@given(st.floats(0, 8), st.integers(0, 1000))
def test_l2_quantise_stays_within_budget(eps, seed):
    clean, other = (batch(dtype=torch.float32, seed=s)[0] for s in (seed, seed + 1))
    budget = attacks.L2(eps)
    projected = budget.project(other, clean)
    stored = budget.quantise(projected, clean).double()
    assert (stored - (clean * 255).round()).flatten(1).norm(dim=1).max() <= eps * 255 + 1e-6
    assert (stored - projected * 255).abs().max() < 1.001


@pytest.mark.parametrize(
    ("name", "model", "targets", "message"),
    [
        ("sgm", nn.Sequential(nn.Flatten(), nn.Linear(588, 5)), None, "ResNet or DenseNet"),
        ("fia", attacks.Ensemble([Net(), Net()]), None, "no ensemble"),
        ("pgd", attacks.Ensemble([Net(), Net(classes=6)]), None, "share their classes"),
        ("pgd", Net(), [1, 2, 3], "require each other"),
        ("targeted", Net(), None, "require each other"),
        ("targeted", Net(), [1, 2, 5], "targets span"),
    ],
)
def test_attack_rejects_incompatible_model_or_targets(name, model, targets, message):
    with pytest.raises(ValueError, match=message):
        attacks.build(name)(model, *batch(dtype=torch.float32), targets=targets)
