"""Generate the examples that `combined` is fitted to. Images are floats in [0, 255]."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attacks.algorithms.minimum_norm.cw import CarliniWagner
from attacks.core.callables import CallableModel
from attacks.core.images import Size, get_image_size, resize, to_uint8
from attacks.objectives.logits import compute_log_odds_against, select_logits
from attacks.rules.smoothing import convolve_channels
from bench.common.errors import ConfigError
from defenses.benign import apply_control
from defenses.observation import Activations, round_to_8_bits

Classify = Callable[[Tensor], Activations]
Rng = np.random.Generator

MAX_EPS = 16
ATTACK_STEP_COUNT = 4
PGD_STEP_SIZE = 0.4  # A fraction of eps.
BOUNDARY_MARGIN, BOUNDARY_OVERSHOOT = 0.03, 1.1
# A benign control, and the range of its strength.
PROCESSING_KINDS = {
    "strong_noise": ("white_noise", 2.5, 16),
    "weak_noise": ("white_noise", 0.5, 2.5),
    "camera_noise": ("camera_noise", 1, 12),
    "jpeg": ("jpeg", 40, 100),
    "webp": ("webp", 40, 100),
    "resize": ("resize", 0.4, 1.5),
    "blur": ("blur", 0.3, 2),
    "sharpen": ("sharpen", 0.3, 2.5),
}
# Those that add high frequencies are the nearest to an attack, so they need more examples.
PROCESSING_SEQUENCE = (*PROCESSING_KINDS, *["strong_noise", "sharpen"] * 2, "camera_noise")


def apply_processing(kind: str, images: Tensor, rng: Rng) -> Tensor:
    """Return `images` after the benign processing `kind`, each at a random strength."""
    name, low, high = PROCESSING_KINDS[kind]
    strengths = _sample_log_uniform(low, high, len(images), rng)
    pairs, seed = zip(images.byte(), strengths, strict=True), int(rng.integers(2**31))
    return torch.stack(
        [apply_control(name, image, seed, strength.item()) for image, strength in pairs]
    ).float()


def sample_crops(images: Tensor, max_size: Size, count: int, rng: Rng) -> Tensor:
    """Return `count` random crops of `images`, of at most `max_size`, as floats."""
    height, width = map(min, max_size, get_image_size(images))
    windows = images.unfold(2, height, 1).unfold(3, width, 1).movedim(1, 3)
    indices = torch.from_numpy(rng.integers(windows.shape[:3], size=(count, 3)))
    return windows[indices.unbind(1)].float()


def generate_attacks(classify: Classify, images: Tensor, rng: Rng) -> tuple[Tensor, list[Tensor]]:
    """Return the loss gradient at `images`, and four attacks on the predictions of `classify`: one
    signed step, one that ends at the decision boundary, that one amplified, and a short PGD."""
    count = len(images)
    classes, margin, gradient = _compute_gradient(classify, images, None, rng)
    dither = _sample_uniform_noise(images, rng) / 4  # So that rounding keeps a small perturbation.
    signed = _sample_log_uniform(0.7, 3, count, rng).round() * gradient.sign()

    exponent = _sample_log_uniform(0.4, 1, count, rng)  # From nearly signed to the least L2 norm.
    boundary, slope = torch.zeros_like(images), gradient
    for step in range(ATTACK_STEP_COUNT):
        if step:
            x = images + boundary + dither
            _, margin, slope = _compute_gradient(classify, x, classes, rng, of_margin=True)
        direction = slope.sign() * slope.abs() ** exponent
        distance = (BOUNDARY_MARGIN - margin) / (slope * direction).sum((1, 2, 3))
        boundary = boundary + BOUNDARY_OVERSHOOT * distance.view(-1, 1, 1, 1) * direction
        boundary = boundary.nan_to_num(0).clamp(-MAX_EPS, MAX_EPS)
    amplified = (_sample_log_uniform(1.2, 3, count, rng) * boundary).clamp(-MAX_EPS, MAX_EPS)

    eps = _sample_log_uniform(2, MAX_EPS, count, rng).round()
    iterative, slope = eps * _sample_uniform_noise(images, rng), gradient
    for step in range(ATTACK_STEP_COUNT):
        if step:
            *_, slope = _compute_gradient(classify, images + iterative, classes, rng)
        iterative = (iterative + PGD_STEP_SIZE * eps * slope.sign()).clamp(-eps, eps)

    changes = signed, boundary, amplified, iterative
    return _normalize_rms(gradient), [round_to_8_bits(images + x + dither) for x in changes]


def run_cw(classify: Classify, images: Tensor, classes: Tensor) -> Tensor:
    """Return CW's uint8 images against the `classes` of uint8 `images`, or `images` if `classify`
    has no gradient. Unlike `generate_attacks`, it can end far past the boundary at a low norm."""
    model = CallableModel(lambda pixels: classify(255 * pixels).logits)
    try:
        result = CarliniWagner(precision="fp32").run(model, images / 255, classes)
    except ConfigError:
        return images
    return to_uint8(result.adversarial)


def add_random_perturbation(images: Tensor, gradients: Tensor, min_eps: float, rng: Rng) -> Tensor:
    """Return `images` with perturbations that imitate an attack from an unknown model.

    They are made from `gradients`, which are of other images, so they cost no pass of a model.
    """
    count, step_count = len(images), int(rng.choice([1, 1, 3, 5]))
    fields = _sample_gradient_fields(gradients, get_image_size(images), step_count * count, rng)
    if is_smooth := rng.random() < 0.4:
        fields = _blur_fields(fields, _sample_log_uniform(0.5, 3, 1, rng).item())
    fields = _normalize_rms(fields).view(step_count, *images.shape)
    if is_smooth or step_count > 1:  # These need a larger budget to have any effect.
        min_eps = max(min_eps, 3)
    eps = _sample_log_uniform(max(min_eps, 0.7), MAX_EPS, count, rng).round()
    if step_count > 1:
        delta = _accumulate_signed_steps(fields, rng)
    elif rng.random() < 0.5:
        delta = fields[0].sign()
    else:
        delta = fields[0].sign() * fields[0].abs() ** rng.uniform(0.4, 1)
        eps = _sample_log_uniform(min_eps, 2 * min_eps + 2, count, rng)
    return round_to_8_bits(images + (eps * delta).clamp(-MAX_EPS, MAX_EPS))


@torch.enable_grad()
def _compute_gradient(
    classify: Classify, images: Tensor, classes: Tensor | None, rng: Rng, of_margin: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `classes`, by default the predictions; the highest other logit's margin over them;
    and the gradient of that or of the log odds against them. Noise replaces a missing gradient."""
    x = round_to_8_bits(images).detach().requires_grad_()
    logits = classify(x).logits
    classes = logits.argmax(1) if classes is None else classes
    other_logits = logits.scatter(1, classes[:, None], -math.inf)
    margin = other_logits.amax(1) - select_logits(logits, classes)
    loss = margin if of_margin else compute_log_odds_against(logits, classes)
    gradient = torch.zeros_like(x)
    if loss.requires_grad:
        gradient = torch.autograd.grad(loss.sum(), x)[0].nan_to_num(0, 0, 0)
    if (is_zero := ~gradient.flatten(1).any(1)).any():
        gradient[is_zero] = _sample_correlated_noise(get_image_size(x), int(is_zero.sum()), rng)
    # An attack on a one-channel model leaves a grayscale image grayscale.
    if bool((x == x[:, :1]).all()) and rng.random() < 0.5:
        gradient = gradient.mean(1, keepdim=True).expand_as(x)
    return classes, margin.detach(), gradient


def _sample_gradient_fields(gradients: Tensor, size: Size, count: int, rng: Rng) -> Tensor:
    """Vary the scale and the color of `gradients`, since another model's differ in both."""
    if rng.random() < 0.15:
        return _sample_correlated_noise(size, count, rng)
    scale = 1 if rng.random() < 0.6 else 2 ** rng.uniform(-1, 0.7)
    crop_size = math.ceil(scale * size[0]), math.ceil(scale * size[1])
    fields = resize(sample_crops(gradients, crop_size, count, rng), size)
    luma_gain = rng.uniform(-0.3, 1.5) if rng.random() < 0.3 else 0
    return fields + luma_gain * fields.mean(1, keepdim=True)


def _sample_correlated_noise(size: Size, count: int, rng: Rng) -> Tensor:
    """Like a gradient, and unlike sensor noise, it is correlated between adjacent channels."""
    noise = torch.from_numpy(rng.standard_normal((count, 3, *size), np.float32))
    near = rng.uniform(0.2, 0.6)
    far = near * rng.uniform(-0.5, 1)
    mixing = noise.new_tensor([[1, near, far], [near, 1, near], [far, near, 1]])
    return _blur_fields(torch.einsum("ij,njhw->nihw", mixing, noise), rng.uniform(0.35, 0.6))


def _accumulate_signed_steps(fields: Tensor, rng: Rng) -> Tensor:
    """Run an iterative attack of budget 1 whose gradient at each step is the next of `fields`."""
    delta, momentum = torch.zeros(2, *fields.shape[1:])
    if rng.random() < 0.3:
        delta = _sample_uniform_noise(delta, rng)
    step_size, decay = rng.uniform(1.5, 4) / len(fields), rng.random()
    for field in fields:
        momentum = decay * momentum + field
        delta = (delta + step_size * momentum.sign()).clamp(-1, 1)
    return delta


def _blur_fields(fields: Tensor, sigma: float) -> Tensor:
    kernel = torch.signal.windows.gaussian(2 * math.ceil(2 * sigma) + 1, std=sigma)
    return convolve_channels(fields.contiguous(), kernel.outer(kernel))


def _normalize_rms(fields: Tensor) -> Tensor:
    return fields / (fields.square().mean((1, 2, 3), keepdim=True) + 1e-30).sqrt()


def _sample_uniform_noise(like: Tensor, rng: Rng) -> Tensor:
    return torch.from_numpy(rng.uniform(-1, 1, like.shape)).float()


def _sample_log_uniform(low: float, high: float, count: int, rng: Rng) -> Tensor:
    return torch.from_numpy(low * (high / low) ** rng.random((count, 1, 1, 1))).float()
