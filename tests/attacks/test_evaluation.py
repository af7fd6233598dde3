"""The evaluator and the gradient diagnosis, against the closed form on linear models."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import attacks
from attacks.evaluation import cascade, fast
from bench.common.errors import ConfigError, DataError
from tests.attacks.linear_problem import compute_distance, create_linear_problem
from tests.helpers import Net, batch, seeded


class Wrapper(nn.Module):
    def __init__(self, model, before=torch.clone, after=torch.clone):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


class NumpyModel(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()

    def forward(self, x):
        return torch.from_numpy(x.flatten(1).numpy() @ self.weight.T + self.bias)


class ReversedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def compress_jpeg(x):
    decoded = []
    for image in (x.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy():
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "JPEG", quality=100, subsampling=0)
        decoded.append(np.asarray(Image.open(buffer)))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2) / 255


MASKS = {
    "rounding": ({"before": lambda x: (255 * x).round() / 255}, "zero-gradient"),
    "jpeg": ({"before": compress_jpeg}, "no-gradient"),
    "sine": ({"before": lambda x: x + 1e-3 * torch.sin(1e5 * x)}, "high-frequency-gradient"),
    "scaled": ({"after": lambda z: 1000 * z}, "saturated-logits"),
    "softmax": ({"after": lambda z: (1000 * z).softmax(1)}, "saturated-logits"),
    "one-hot": ({"after": lambda z: (z == z.amax(1, keepdim=True)).float()}, "no-gradient"),
    "reversed": ({"before": ReversedBackward.apply}, "gradient-mismatch"),
    "nan": ({"before": lambda x: x + (x - x).sqrt()}, "non-finite-gradient"),
    "noise": ({"before": lambda x: x + 0.01 * torch.randn_like(x)}, "randomized"),
}


@pytest.fixture(autouse=True)
def _shorten_protocols(monkeypatch):
    """A linear model needs few steps."""
    monkeypatch.setattr(fast, "QUERY_COUNT", 400)
    monkeypatch.setattr(fast, "REFINEMENT_ITERATIONS", range(20))
    monkeypatch.setattr(fast, "ROUNDS", [entry._replace(steps=8) for entry in fast.ROUNDS[:3]])
    for name in ("ApgdCe", "ApgdDlr", "ApgdTargeted", "FabTargeted", "Square"):
        monkeypatch.setattr(cascade, name, lambda name=name: getattr(attacks, name)(steps=10))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("class_count", [2, 3, 10])
@pytest.mark.parametrize("protocol", ["fast", "standard"])
def test_evaluator_matches_closed_form(protocol, class_count, norm):
    model, images, labels, distances, eps = create_linear_problem(class_count, norm)
    (result,) = attacks.Evaluator(protocol, norm).run(model, images, labels, [eps])
    assert torch.equal(result.is_broken, distances < eps)
    assert torch.equal(model(result.adversarial).argmax(1), result.predictions)
    assert torch.equal(result.adversarial[~result.is_broken], images[~result.is_broken])
    rounded = result.adversarial_8bit / 255
    assert torch.equal(model(rounded).argmax(1) != labels, result.is_broken_8bit)
    assert result.is_broken_8bit[distances < 0.7 * eps].all()
    for adversarial in (result.adversarial, rounded):
        assert (compute_distance(adversarial, images, norm) <= eps * (1 + 1e-5)).all()
    assert set(result.flags) == {()}


@pytest.mark.parametrize("steep_class", [2, 9])
def test_fast_breaks_image_toward_unlikely_class_with_steep_logit(steep_class):
    """Only `steep_class` can reach the label's logit: it gains 1.05 times its margin."""
    eps, images, layer = 0.01, torch.full((1, 3, 8, 8), 0.5), nn.Linear(192, 10)
    signs = torch.randn(10, 192, generator=torch.Generator().manual_seed(0)).sign()
    margins, gains = torch.arange(10.0), torch.full((10,), 0.01)
    gains[0], gains[steep_class] = 0, 1.05 * margins[steep_class]
    layer.weight.data = signs * gains[:, None] / (192 * eps)
    layer.bias.data = -margins - layer.weight.data.sum(1) / 2
    model = nn.Sequential(nn.Flatten(), layer)
    (result,) = attacks.Evaluator("fast").run(model, images, torch.tensor([0]), [eps])
    assert result.predictions.tolist() == [steep_class]


@pytest.mark.parametrize("name", MASKS)
def test_evaluator_defeats_and_names_masking(name):
    model, images, labels, distances, eps = create_linear_problem(4, "linf", 12, (3, 8, 8))
    settings, flag = MASKS[name]
    masked = Wrapper(model, **settings)
    (result,) = attacks.Evaluator().run(masked, images, labels, [eps])
    is_clear = (distances - eps).abs() > 0.75 / 255  # A wrapper moves the boundary a little.
    assert torch.equal(result.is_broken[is_clear], (distances < eps)[is_clear])
    assert 0 < result.is_broken[is_clear].sum() < is_clear.sum()
    assert any(flag in image_flags for image_flags in result.flags)
    assert attacks.diagnose_gradient(masked, images, eps).flag == flag


def test_diagnose_gradient_accepts_ordinary_network():
    assert attacks.diagnose_gradient(seeded(Net), batch(8, dtype=torch.float32)[0], 8 / 255) is None


@pytest.mark.parametrize("protocol", ["fast", "rand"])
def test_evaluator_does_not_count_lucky_draws(protocol):
    model, images, labels, _, _ = create_linear_problem(2, "linf", 6)

    def swap_randomly(logits):
        return logits.where(torch.rand(len(logits), 1) > 0.2, logits.flip(1))

    randomized = Wrapper(model, after=swap_randomly)
    (result,) = attacks.Evaluator(protocol).run(randomized, images, labels, [1e-5])
    assert not result.is_broken.any()


@pytest.mark.parametrize("has_source", [False, True])
def test_evaluator_attacks_model_without_gradient(has_source):
    model, images, labels, distances, eps = create_linear_problem(2, "linf", 12, (1, 4, 4))
    evaluator = attacks.Evaluator(transfer_sources=[model] * has_source)
    (result,) = evaluator.run(NumpyModel(model[1]), images, labels, [eps])
    assert torch.equal(result.is_broken, distances < eps)
    assert set(result.stages) == {"", "apgd+transfer-0" if has_source else "square"}
    assert all("no-gradient" in image_flags for image_flags in result.flags)


def test_square_attacks_model_without_gradient():
    model, images, labels, distances, eps = create_linear_problem(2, "linf", 12, (1, 4, 4))
    adversarial = attacks.build("square", eps=eps, steps=600)(NumpyModel(model[1]), images, labels)
    assert torch.equal(model(adversarial).argmax(1) != labels, distances < eps)


def test_evaluator_reuses_successes_at_larger_budgets():
    model, images, labels, distances, eps = create_linear_problem(3, "linf")
    labels[0] = (labels[0] + 1) % 3
    large, zero, small = attacks.Evaluator().run(model, images, labels, [2 * eps, 0, eps])
    assert zero.stages == ["clean"] + [""] * (len(images) - 1)
    assert torch.equal(large.is_broken[1:], distances[1:] < 2 * eps)
    assert torch.equal(large.adversarial[small.is_broken], small.adversarial[small.is_broken])
    assert not large.forward_passes[small.is_broken_8bit].any()


def test_evaluator_lets_verify_decide_and_keeps_abstentions_apart():
    model, images, labels, distances, eps = create_linear_problem(2, "linf", 12)

    def abstain_on_odd_images(pixels, indices):
        predictions = model(pixels).argmax(1)
        return predictions.masked_fill((predictions != labels[indices]) & (indices % 2 == 1), -1)

    (result,) = attacks.Evaluator().run(model, images, labels, [eps], abstain_on_odd_images)
    is_odd = torch.arange(12) % 2 == 1
    assert torch.equal(result.is_broken, (distances < eps) & ~is_odd)
    assert torch.equal(result.predictions < 0, (distances < eps) & is_odd)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_evaluator_result_is_independent_of_batch(noise):
    model, images, labels, _, eps = create_linear_problem(3, "l2", 6)
    model, images = (
        Wrapper(model, lambda x: x + noise * torch.randn_like(x)).double(),
        images.double(),
    )
    (together,) = attacks.Evaluator(norm="l2").run(model, images, labels, [eps])
    (split,) = attacks.Evaluator(norm="l2").run(
        model, images[2:].flip(0), labels[2:].flip(0), [eps]
    )
    torch.testing.assert_close(together.adversarial[2:], split.adversarial.flip(0))
    assert torch.equal(together.gradients[2:], split.gradients.flip(0))


def test_evaluator_counts_every_forward_pass():
    model, images, labels, _, eps = create_linear_problem(3, "linf", 6)
    row_counts, evaluator = [], attacks.Evaluator(chunk_size=4)
    counted = Wrapper(model, after=lambda logits: row_counts.append(len(logits)) or logits)
    evaluator.run(counted, images, labels, [eps])  # This call also probes the model.
    row_counts.clear()
    (result,) = evaluator.run(counted, images, labels, [eps])
    assert result.forward_passes.sum() == sum(row_counts)


def test_evaluator_rejects_invalid_input():
    model, images, labels, _, eps = create_linear_problem(3, "linf")
    with pytest.raises(ConfigError, match="Did you mean standard"):
        attacks.Evaluator("standart")
    with pytest.raises(ConfigError, match="did you mean 8/255"):
        attacks.Evaluator().run(model, images, labels, [8])
    with pytest.raises(DataError, match="classes are 0 to 2"):
        attacks.Evaluator().run(model, images, labels + 1, [eps])
    with pytest.raises(ConfigError, match="Use protocol=fast"):
        attacks.Evaluator("rand").run(NumpyModel(model[1]), images, labels, [eps])
    with pytest.raises(ConfigError, match="has 2 classes, but the model has 3"):
        source = create_linear_problem(2, "linf")[0]
        attacks.Evaluator(transfer_sources=[source]).run(model, images, labels, [eps])
