"""The `-pd` attacks against an independent implementation of NAA's TensorFlow 1 release."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attacks
from attacks.views.geometric import Placements
from tests.helpers import Net, batch, create_slots, record_results, seeded

EPS = 16 / 255
SIDE, CANVAS_SIDE = 40, 44


def resize_nearest(images, side):
    """tf.image.resize_nearest_neighbor with align_corners=False, whose scale is a float32."""
    input_side = images.shape[-1]
    scale = np.float32(input_side) / np.float32(side)
    indices = np.floor(np.arange(side, dtype=np.float32) * scale).astype(int)
    indices = np.minimum(indices, input_side - 1)
    return images[..., indices, :][..., indices]


def apply_input_diversity(images, placement, canvas_side=CANVAS_SIDE):
    """On pixels in [-1, 1] and padded with 0, as in the release."""
    if placement is None:
        return images
    side, _, top, left = placement
    canvas = images.new_zeros(*images.shape[:2], canvas_side, canvas_side)
    canvas[..., top : top + side, left : left + side] = resize_nearest(2 * images - 1, side)
    return (resize_nearest(canvas, images.shape[-1]) + 1) / 2


def compute_gradient(function, inputs):
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(function(inputs).sum(), inputs)[0]


def run_release_loop(clean, compute_loss, placements):
    """`compute_loss` takes the adversarial and the clean image, after the same transformation."""
    adversarial, momentum, amplification = clean, 0, 0
    amplified_step = 2.5 * 1.6  # In units of 1/255, in which all sums are exact.
    kernel = torch.ones(3, 1, 3, 3, dtype=clean.dtype) / 8
    kernel[..., 1, 1] = 0
    assert len(placements) == 10
    for placement in placements:
        gradient = compute_gradient(
            lambda x, placement=placement: compute_loss(
                apply_input_diversity(x, placement), apply_input_diversity(clean, placement)
            ),
            adversarial,
        )
        momentum = momentum + gradient / gradient.abs().mean()
        amplification = amplification + amplified_step * momentum.sign()
        excess = (amplification.abs() - 16).clamp(min=0) * amplification.sign()
        projection = 0.5 * amplified_step * F.conv2d(excess, kernel, padding=1, groups=3).sign()
        amplification = amplification + projection
        adversarial = adversarial + (amplified_step * momentum.sign() + projection) / 255
        adversarial = adversarial.clamp(clean - EPS, clean + EPS)
    return adversarial.clamp(0, 1)


def list_placements(batches):
    """Return (height, width, top, left), or None, for each row of the `Placements` `batches`."""
    return [
        (*map(int, size), *map(int, offset)) if is_applied else None
        for placements in batches
        for is_applied, size, offset in zip(*placements, strict=True)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_diverse_matches_tensorflow_at_every_size(dtype, monkeypatch):
    (view,) = attacks.build("mi-pd").views
    generator = torch.Generator().manual_seed(0)
    image, weights = torch.rand(2, 1, 1, 299, 299, generator=generator, dtype=dtype)
    for side in range(299, 331):
        placement = side, side, (330 - side) // 3, 330 - side
        fixed = Placements(np.array([True]), np.array([placement[:2]]), np.array([placement[2:]]))
        monkeypatch.setattr(attacks.Diverse, "draw_placements", lambda *_, fixed=fixed: fixed)
        inputs = image.clone().requires_grad_()
        outputs = (
            view.transform_chunk(inputs, create_slots([0])),
            apply_input_diversity(inputs, placement, 331),
        )
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in outputs))


def test_nearest_diverse_draws_match_release_probability_and_bounds():
    (view,) = attacks.build("mi-pd").views
    draws = list_placements([view.draw_placements((299, 299), create_slots(range(2000)).keys)])
    placements = [draw for draw in draws if draw]
    assert len(placements) / len(draws) == pytest.approx(0.7, abs=0.03)
    assert {placement[0] for placement in placements} == set(range(299, 331))
    assert max(max(top, left) + side for side, _, top, left in placements) == 330


def test_mi_pd_matches_the_release(monkeypatch):
    model, (images, labels) = seeded(Net).double(), batch(1, (SIDE, SIDE))
    draws = record_results(monkeypatch, attacks.Diverse, "draw_placements")
    actual = attacks.build("mi-pd")(model, images, labels)
    placements = list_placements(draws)
    expected = run_release_loop(images, lambda x, _: F.cross_entropy(model(x), labels), placements)
    torch.testing.assert_close(actual, expected)


def test_fda_pd_computes_its_mask_from_the_transformed_clean_image(monkeypatch):
    model, (images, labels) = seeded(Net).double(), batch(1, (SIDE, SIDE))
    draws = record_results(monkeypatch, attacks.Diverse, "draw_placements")
    actual = attacks.build("fda-pd", fda={"layer": "block"})(model, images, labels)
    placements = list_placements(draws)
    encoder = nn.Sequential(model.stem, model.block)

    def compute_loss(adversarial, clean):
        is_high = encoder(clean) >= encoder(clean).mean(1, keepdim=True)
        feature = encoder(adversarial)
        return (feature[~is_high].norm() / feature[is_high].norm()).log()

    assert placements[::2] == placements[1::2]
    torch.testing.assert_close(actual, run_release_loop(images, compute_loss, placements[::2]))


@pytest.mark.parametrize(
    ("name", "view_class", "head"),
    [("fia", attacks.Drop, nn.Identity()), ("naa", attacks.Fade, nn.Softmax(1))],
)
def test_importance_weights_are_averaged_over_transformed_copies(
    name, view_class, head, monkeypatch
):
    model, (images, labels) = seeded(Net).double(), batch(1, (SIDE, SIDE))
    draws = record_results(monkeypatch, attacks.Diverse, "draw_placements")
    copies = record_results(monkeypatch, view_class, "transform_chunk")
    attack = attacks.build(f"{name}-pd", **{name: {"layer": "block", "copies": 6}})
    actual = attack(model, images, labels)
    placements = list_placements(draws)
    assert len(placements) == attack.gradients == 6 + 10
    assert len(set(placements[:6])) > 2
    encoder = nn.Sequential(model.stem, model.block)
    inputs = torch.cat(list(map(apply_input_diversity, torch.cat(copies).split(1), placements)))
    weights = compute_gradient(lambda a: head(model.tail(a))[:, labels[0]], encoder(inputs)).sum(0)
    expected = run_release_loop(images, lambda x, _: -weights * encoder(x), placements[6:])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("size", [(20, 33), (5, 30)])
def test_nearest_diverse_applies_settings_and_preserves_size(size):
    (view,) = attacks.build("naa-pd", diverse={"probability": 1, "rate": 1.15}).views
    images = torch.ones(20, 3, *size)
    slots = create_slots(range(20))
    transformed = view.transform_chunk(images, slots)
    assert view.draw_placements(size, slots.keys).is_applied.all()
    assert transformed.shape == images.shape
    assert transformed.unique().tolist() == [0.5, 1]
