"""The attacks against torchattacks, and against reference implementations of their definitions."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchattacks
from scipy import fft, ndimage, stats

import attacks
from attacks.core.counter_rng import RandomKeys
from tests.helpers import Net, batch, create_slots, seeded

EPS, STEPS, SIDE, PADDED_SIDE = 1 / 16, 4, 20, 23  # Powers of two keep PI's sums exact.
ALPHA = EPS / STEPS
COMMON_SETTINGS = {"eps": EPS, "alpha": ALPHA, "steps": STEPS}


def build_ti_fgsm(model):
    attack = torchattacks.TIFGSM(model, **COMMON_SETTINGS, len_kernel=7, nsig=3, diversity_prob=0)
    attack.stacked_kernel = attack.stacked_kernel.double()
    return attack


REFERENCE_ATTACKS = {
    "fgsm": lambda model: torchattacks.FGSM(model, EPS),
    "i-fgsm": lambda model: torchattacks.BIM(model, **COMMON_SETTINGS),
    "mi-fgsm": lambda model: torchattacks.MIFGSM(model, **COMMON_SETTINGS),
    "ni-fgsm": lambda model: torchattacks.NIFGSM(model, **COMMON_SETTINGS),
    "si-ni-fgsm": lambda model: torchattacks.SINIFGSM(model, **COMMON_SETTINGS),
    "ti-fgsm": build_ti_fgsm,
    "pgd": lambda model: torchattacks.PGD(model, EPS, 2.5 * ALPHA, STEPS, random_start=False),
}


@pytest.mark.parametrize("name", REFERENCE_ATTACKS)
def test_attack_matches_torchattacks_in_float64(name):
    model, (images, labels) = seeded(Net).double(), batch(4)
    actual = attacks.build(name, eps=EPS, steps=STEPS, random_start=False)(model, images, labels)
    torch.testing.assert_close(
        actual, REFERENCE_ATTACKS[name](model)(images, labels), rtol=0, atol=1e-12
    )


def compute_draw(clean, partners, key):
    """Return the draw of seed 0 for `clean` under the key (step, view, copy, ..., view, copy)."""
    keys, like = RandomKeys.from_images(clean[None], 0).child(*key), clean[None]
    match key[-2]:
        case "Noise":
            return keys.uniform(like, -1.5 * EPS, 1.5 * EPS)[0]
        case "Admix":
            return partners[0]  # The only image of another class.
        case "Spectrum":
            noise = keys.child("noise").normal(like, 16 / 255)
            return noise[0], keys.child("mask").uniform(like, 0.5, 1.5)[0]
    is_applied, sizes, offsets = attacks.Diverse().draw_placements((SIDE, SIDE), keys)
    return (int(sizes[0, 0]), *offsets[0]) if is_applied[0] else None


def run_reference_attack(model, clean, label, partners, features, svd):
    """Attack one image, one view at a time, with SciPy's transforms and a full SVD."""
    get_draw = partial(compute_draw, clean, partners)

    def compute_logits(x):
        if not svd:
            return model(x)
        feature = model.block(model.stem(x))
        u, s, vh = torch.linalg.svd(feature[0].flatten(1), full_matrices=False)
        top = (s[0] * torch.outer(u[:, 0], vh[0])).view_as(feature)
        return 0.5 * model.tail(feature) + 0.5 * model.tail(top)

    def compute_view_gradient(x, key):
        x = x.clone().requires_grad_()
        inputs = x[None]
        if "di" in features and (placement := get_draw((*key, "Diverse", 0))):
            inputs = torch.zeros(1, 3, PADDED_SIDE, PADDED_SIDE, dtype=x.dtype)
            side, top, left = placement
            inputs[..., top : top + side, left : left + side] = F.interpolate(
                x[None], side, mode="bilinear", align_corners=False
            )
        return torch.autograd.grad(F.cross_entropy(compute_logits(inputs), label[None]), x)[0]

    def compute_mean_gradient(x, key):
        views = [(x, key, 1)]
        if "admix" in features:
            keys = [(*key, "Admix", j) for j in range(3)]
            views = [(x + 0.2 * get_draw(k), k, 1) for k in keys]
        if "si" in features:
            views = [(v / 2**i, (*k, "Scale", i), 2**-i) for v, k, _ in views for i in range(5)]
        if "s2i" in features:
            views = []
            for j in range(20):
                noise, mask = get_draw(k := (*key, "Spectrum", j))
                spectrum = fft.dctn((x + noise).numpy(), axes=(1, 2)) * mask.numpy()
                views.append((torch.tensor(fft.idctn(spectrum, axes=(1, 2))), k, 1))
        return sum(factor * compute_view_gradient(v, k) for v, k, factor in views) / len(views)

    def convolve(x, kernel):
        return torch.tensor(ndimage.convolve(x.numpy(), kernel[None], mode="constant"))

    kernel_1d, ring = stats.norm.pdf(np.arange(-3, 4)), np.ones((7, 7))
    ring[3, 3] = 0
    x, momentum, correction, accumulated = clean, 0, 0, 0
    for step in range(STEPS):
        g = raw = compute_mean_gradient(x + ALPHA * momentum if "ni" in features else x, (step,))
        if "vt" in features:
            g = raw + correction
            keys = [(step, "Noise", j) for j in range(20)]
            correction = sum(compute_mean_gradient(x + get_draw(k), k) for k in keys) / 20 - raw
        if "ti" in features:
            g = convolve(g, np.outer(kernel_1d, kernel_1d) / kernel_1d.sum() ** 2)
        if {"mi", "ni"} & features:
            g = momentum = momentum + g / g.abs().mean()
        delta = ALPHA * g.sign()
        if "pi" in features:
            accumulated = accumulated + 10 * delta
            excess = (accumulated.abs() - EPS).clamp(min=0) * accumulated.sign()
            projection = 10 * ALPHA * convolve(excess, ring).sign()
            accumulated, delta = accumulated + projection, 10 * delta + projection
        x = torch.clamp(x + delta, clean - EPS, clean + EPS).clamp(0, 1)
    return x


BASELINES = {
    "mi-fgsm": "mi",
    "di-fgsm": "di",
    "s2i-fgsm": "s2i",
    "si-ni-fgsm": "si ni",
    "vt-mi-fgsm": "vt mi",
    "ti-dim": "ti di mi",
    "pi-ti-di-fgsm": "pi ti di",
    "si-ni-ti-dim": "si ni ti di",
    "vt-ti-dim": "vt ti di mi",
    "admix-ti-dim": "admix si ti di mi",
    "s2i-ti-dim": "s2i ti di mi",
}


@pytest.mark.parametrize("svd", [False, True])
@pytest.mark.parametrize("name", BASELINES)
def test_attack_matches_definition_under_same_draws(name, svd):
    model, (images, labels) = seeded(Net).double(), batch(2, (SIDE, SIDE))
    attack = attacks.build(name, eps=EPS, steps=STEPS, svd_layer="block" if svd else None)
    expected = run_reference_attack(
        model, images[1], labels[1], images[:1], set(BASELINES[name].split()), svd
    )
    torch.testing.assert_close(attack(model, images, labels)[1], expected, rtol=0, atol=1e-12)


def test_diverse_draws_have_expected_distribution():
    keys = create_slots(range(4000)).keys
    is_applied, sizes, offsets = attacks.Diverse().draw_placements((299, 299), keys)
    assert stats.binomtest(int(is_applied.sum()), 4000).pvalue > 0.001
    assert set(sizes[is_applied, 0]) == set(range(299, 343))
    assert (sizes[:, 0] == sizes[:, 1]).all()
    assert (offsets.min(), (offsets + sizes).max()) == (0, 343)


@pytest.mark.parametrize("size", [(299, 299), (17, 60), (1, 30)])
def test_diverse_matches_interpolation_and_padding(size):
    view, slots = attacks.Diverse(probability=1), create_slots(range(6))
    images = batch(6, size, torch.float32)[0]
    _, sizes, offsets = view.draw_placements(size, slots.keys)
    expected = torch.zeros(6, 3, int(size[0] * 1.15), int(size[1] * 1.15))
    for row, ((height, width), (top, left)) in enumerate(zip(sizes, offsets, strict=True)):
        enlarged = F.interpolate(images[row, None], (int(height), int(width)), mode="bilinear")
        expected[row, :, top : top + height, left : left + width] = enlarged[0]
    torch.testing.assert_close(view.transform_chunk(images, slots), expected, rtol=0, atol=2e-4)


def test_dense_draws_have_expected_distribution():
    gray, slots = torch.full((1, 3, 64, 64), 0.5), create_slots([0], EPS)
    for values, distribution in [
        (attacks.Spectrum(rho=0).transform_chunk(gray, slots), stats.norm(0.5, 16 / 255)),
        (attacks.Noise().transform_chunk(gray, slots), stats.uniform(0.5 - 1.5 * EPS, 3 * EPS)),
        (attacks.Linf(EPS, True).start(gray, slots.keys), stats.uniform(0.5 - EPS, 2 * EPS)),
    ]:
        assert stats.kstest(values.flatten(), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize("max_cache_bytes", [0, 2**31])
def test_admix_samples_exactly_the_images_of_other_classes(max_cache_bytes, monkeypatch):
    monkeypatch.setattr("attacks.views.partners.MAX_CACHE_BYTES", max_cache_bytes)
    labels = torch.tensor([0, 0, 1, 2, 2])
    partners = attacks.Partners.of(torch.arange(5.0).view(5, 1, 1, 1) / 8, labels)
    keys, like = create_slots(range(100)).keys, torch.empty(100, 1, 1, 1)
    for label, expected in enumerate([{2, 3, 4}, {0, 1, 3, 4}, {0, 1, 2}, {0, 1, 2, 3, 4}]):
        drawn = 8 * partners.draw(keys, np.full(100, label), like)
        assert set(drawn.flatten().tolist()) == expected
    with pytest.raises(ValueError, match="one class"):
        attacks.build("admix-ti-dim")(seeded(Net), batch(2)[0], labels[:2])
