"""CW and DeepFool, against closed forms and reference libraries."""

import foolbox
import pytest
import torch
import torchattacks
from torch import nn

import attacks
from attacks.core.images import to_uint8
from tests.helpers import Net, batch, seeded

parametrize_attacks = pytest.mark.parametrize("name", attacks.MINIMAL)


def build_linear_model(classes):
    return seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(48, classes))).double()


def build_relu_model(width=8):
    """Return a ReLU network with positive logits, since torchattacks' CW clips them at 0."""
    layers = nn.Conv2d(3, width, 3), nn.ReLU(), nn.Flatten(), nn.Linear(width * 144, 5)
    model = seeded(nn.Sequential, *layers)
    torch.manual_seed(0)
    for layer, scale in ((layers[0], 0.3), (layers[3], (width * 144) ** -0.5 * 5)):
        layer.weight.data.normal_(0, scale)
        layer.bias.data.fill_(50 if layer is layers[3] else 0)
    return model


def create_interior_batch(model, count=6, size=(14, 14), dtype=torch.float64):
    """Return 8-bit images far from 0 and 1, and the predictions of `model` as their labels."""
    images = (to_uint8(batch(count, size)[0]) // 2 + 64).to(dtype) / 255
    return images, model(images).argmax(1)


@pytest.mark.parametrize(("classes", "label"), [(2, 0), (2, 1), (7, 0), (7, 6)])
def test_deepfool_reaches_nearest_boundary_of_linear_model(classes, label):
    model = build_linear_model(classes)
    images, _ = create_interior_batch(model, 1, (4, 4))
    logits = model(images)[0].detach()
    model[1].bias.data[label] += logits.max() - logits[label] + 0.1
    logits, weights = model(images)[0].detach(), model[1].weight.detach()
    distances = ((logits[label] - logits) / (weights - weights[label]).norm(dim=1)).nan_to_num(9)
    result = attacks.build("deepfool").run(model, images, torch.tensor([label]))
    assert (result.unrounded - images).norm() == pytest.approx(1.02 * (distances.min() + 1e-4))
    assert model(result.unrounded).argmax() == distances.argmin()
    assert model(result.adversarial).argmax() != label
    assert (result.adversarial - images).norm() < 1.15 * distances.min()


def test_deepfool_excludes_saturated_pixels():
    model = build_linear_model(2)
    w = (model[1].weight[1] - model[1].weight[0]).detach()
    images = torch.where(w < 0, 0.0, 0.5).double().view(1, 3, 4, 4)
    model[1].bias.data[0] += model(images)[0].diff().item() + 0.1
    unrounded = attacks.DeepFool(steps=1).run(model, images, torch.tensor([0])).unrounded
    assert (unrounded - images).norm() == pytest.approx(1.02 * (0.1 / w.clamp(min=0).norm() + 1e-4))


def test_deepfool_matches_foolbox_and_torchattacks():
    model = build_relu_model().double()
    images, labels = create_interior_batch(model)
    actual = attacks.build("deepfool").run(model, images, labels).unrounded
    wrapped = foolbox.PyTorchModel(model, (0, 1), "cpu")
    expected = foolbox.attacks.L2DeepFoolAttack().run(wrapped, images, labels)
    assert (actual - images).abs().max() > 1e-2
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
    distances = [
        (x - images).flatten(1).norm(dim=1)
        for x in (actual, torchattacks.DeepFool(model)(images, labels))
    ]
    torch.testing.assert_close(*distances, rtol=0.02, atol=1e-3)


def test_cw_matches_torchattacks_per_image():
    model = build_relu_model().double()
    images, labels = create_interior_batch(model)
    actual = attacks.build("cw").run(model, images, labels).unrounded
    reference = torchattacks.CW(model)
    expected = torch.cat([reference(images[[row]], labels[[row]]) for row in range(len(images))])
    assert (model(actual).argmax(1) != labels).all()
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)


def test_cw_preserves_confidence_after_rounding():
    model = build_relu_model().double()
    images, labels = create_interior_batch(model, 24)
    logits = model(attacks.build("cw", kappa=1.0, c=5.0, steps=100)(model, images, labels))
    assert (logits.amax(1) - logits.gather(1, labels[:, None])[:, 0] > 1).all()


@parametrize_attacks
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_search_results_are_8_bit_and_adversarial_in_any_batch(name, precision):
    model = build_relu_model(width=160)  # Large enough to be optimized.
    images, labels = create_interior_batch(model, 16, dtype=torch.float32)
    result = attacks.build(name, precision=precision).run(model, images, labels)
    assert result.precision == precision
    assert torch.equal(result.adversarial, to_uint8(result.adversarial) / 255)
    for size in (1, 5, 16):
        predictions = torch.cat(
            [model(chunk).argmax(1) for chunk in result.adversarial.split(size)]
        )
        assert (predictions != labels).all()
    if name == "deepfool":  # Plain rounding leaves some images correctly classified.
        assert (model(to_uint8(result.unrounded) / 255).argmax(1) == labels).any()


@parametrize_attacks
def test_search_terminates_separately_per_image(name):
    model = build_relu_model().double()
    images, labels = create_interior_batch(model, 7)
    labels[0] = model(images)[0].argmin()
    batched = attacks.build(name, chunk_size=5).run(model, images, labels)
    individual = [attacks.build(name).run(model, images[[row]], labels[[row]]) for row in range(7)]
    assert torch.equal(
        batched.adversarial, torch.cat([result.adversarial for result in individual])
    )
    assert batched.gradients_each.tolist() == [result.gradients for result in individual]
    assert torch.equal(batched.adversarial[0], images[0])
    assert batched.gradients_each[0] <= 1 < batched.gradients_each[1:].min()


@parametrize_attacks
def test_search_reports_invalid_gradient_and_returns_clean_image(name):
    model = nn.Sequential(nn.Hardtanh(2, 3), seeded(Net)).double()
    images, labels = create_interior_batch(model)
    with pytest.warns(attacks.DeadGradientWarning, match="6 of 6"):
        assert torch.equal(attacks.build(name, steps=3)(model, images, labels), images)


def test_cw_returns_clean_image_when_search_fails():
    model = build_relu_model().double()
    images, labels = create_interior_batch(model)
    assert torch.equal(attacks.build("cw", lr=1e-6)(model, images, labels), images)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cw", {"eps": 0.1}, "no setting 'eps'"),
        ("deepfool", {"overshot": 0.1}, "Did you mean overshoot"),
        ("deepfool", {"candidates": 1}, "at least 2"),
        ("cw", {"lr": -1}, "at least 0"),
        (["cw", "momentum"], {}, "no budget"),
    ],
)
def test_build_rejects_invalid_minimum_norm_settings(name, settings, message):
    with pytest.raises(ValueError, match=message):
        attacks.build(name, **settings)
