"""Features that measure how the logits change under small input transformations.

A perturbation is optimized for one exact image, so transformations that preserve the class of a
clean image weaken it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.objectives.logits import compute_log_odds_against, select_logits
from defenses.observation import Observation, round_to_8_bits

TRANSFORM_COUNT = 3
CHROMA_DETAIL_RMS = 3  # Of the detail that is subtracted, in units of 1/255.
MAX_LOGIT_GAP = 1e3  # Below the top logit. A masked class has the logit minus infinity.


def apply_transforms(images: Tensor) -> list[Tensor]:
    """Return float `images` shifted by a pixel, without their chroma detail, and mirrored."""
    return [shift_images(images), images - extract_chroma_detail(images), images.flip(3)]


def compute_reaction_features(observation: Observation, copies: list[Tensor]) -> Tensor:
    """Return (N, features) for `observation` and its transformed `copies`, floats in [0, 255]."""
    inputs = round_to_8_bits(torch.cat(copies))
    logits = _clip_and_center(observation.activations.logits)
    outputs = observation.classify(inputs.to(observation.images.dtype))
    transformed = _clip_and_center(outputs.logits).view(len(copies), *logits.shape)
    top_logits, top_classes = logits.topk(min(3, logits.shape[1]))
    top_class, second_class = top_classes[:, 0], top_classes[:, 1]
    margin = top_logits[:, 0] - top_logits[:, 1]
    columns = [
        compute_log_odds_against(logits, top_class),
        margin,
        (margin + 0.01).log(),
        *top_logits.T,
        _compute_rms(logits),
    ]
    for new_logits in (*transformed, transformed.mean(0)):
        runner_up = new_logits.scatter(1, top_class[:, None], -math.inf).argmax(1)
        change_rms = _compute_rms(new_logits - logits)
        change = (new_logits - logits) / change_rms[:, None]
        columns += [
            compute_log_odds_against(new_logits, top_class),
            new_logits.amax(1),
            change_rms.log(),
            change.amax(1),
            *(select_logits(change, classes) for classes in (top_class, second_class, runner_up)),
        ]
    return torch.stack(columns, 1)


def shift_images(images: Tensor) -> Tensor:
    """Move `images` down and right by one pixel."""
    return _pad_images(images)[..., :-2, :-2]


def blur_images(images: Tensor, kernel_size: int = 3) -> Tensor:
    """Average `images` over squares of `kernel_size`."""
    return F.avg_pool2d(_pad_images(images, kernel_size // 2), kernel_size, stride=1)


def extract_chroma_detail(images: Tensor) -> Tensor:
    """Return the highest frequency of the chroma of `images`, at a uniform local energy."""
    chroma = images - images.mean(1, keepdim=True)
    high_pass = _pad_images(chroma).diff(2, dim=2).diff(2, dim=3) / 4
    detail = high_pass / (blur_images(high_pass.square().mean(1, keepdim=True), 5) + 0.05).sqrt()
    rms = (detail.square().mean((1, 2, 3), keepdim=True) + 1e-6).sqrt()
    return CHROMA_DETAIL_RMS * detail / rms


def _clip_and_center(logits: Tensor) -> Tensor:
    """Make `logits` finite and zero-mean: the softmax is invariant to a constant shift."""
    logits = logits.double().maximum(logits.detach().amax(1, keepdim=True) - MAX_LOGIT_GAP)
    return logits - logits.mean(1, keepdim=True)


def _compute_rms(rows: Tensor) -> Tensor:
    return (rows.square().mean(1) + 1e-6).sqrt()


def _pad_images(images: Tensor, padding: int = 1) -> Tensor:
    return F.pad(images, [padding] * 4, mode="replicate")
