"""Score a `combined` that release 0.6.0 or earlier stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench.common.arrays import Array
from defenses.detectors.base import State
from defenses.detectors.combined.detector import Combined
from defenses.detectors.combined.reactions import (
    blur_images,
    compute_reaction_features,
    extract_chroma_detail,
    shift_images,
)
from defenses.detectors.combined.support_vectors import compute_svm_score
from defenses.detectors.combined.tiles import compute_tile_statistics, extract_tiles
from defenses.inputs.jpeg import compress_uint8
from defenses.observation import Observation

JPEG_QUALITY = 80
GATE_COUNT = 7  # The leading components measure a tile's energy, and gate all components.


@dataclass(frozen=True)
class LegacyCombined(Combined):
    """The features of those releases. Its SVM is the stored `weights`, and not in its state."""

    def compute_final_score(self, state: State, weights: Array | None, seen: Observation) -> Array:
        assert weights is not None
        return self.score(state | {"svm": weights}, seen)

    def stand_in(self, state: State, weights: Array | None, seen: Observation) -> Tensor:
        images = seen.images.float()
        jpeg = torch.stack([compress_uint8(image, JPEG_QUALITY) for image in seen.images])
        chroma, detail = images - images.mean(1, keepdim=True), extract_chroma_detail(images)
        copies = [
            images.flip(3),
            shift_images(images),
            (images + blur_images(images)) / 2,
            jpeg.float(),
            images - detail,
            images + detail,
            images - chroma + blur_images(chroma),
        ]
        reactions = compute_reaction_features(seen, copies)
        features = torch.cat([reactions, _compute_noise_odds(state, images)], 1)
        return compute_svm_score(state["svm"], features)


def _compute_noise_odds(state: State, images: Tensor) -> Tensor:
    """Return a logistic regression's log odds of colored noise against no noise, white noise and
    either, each as the mean, minimum and maximum over the tiles of `images`."""
    energy, center, whitening, weights, bias = (
        torch.from_numpy(state[key]) for key in ("energy", "centre", "whiten", "weights", "bias")
    )
    rows = (compute_tile_statistics(extract_tiles(images), energy).double() - center) @ whitening
    gated = [rows * rows[:, index, None].tanh() for index in range(GATE_COUNT)]
    benign, colored = (torch.cat([rows, *gated], 1) @ weights.double() + bias).split(2, 1)
    odds = colored - torch.cat([benign, benign.logsumexp(1, keepdim=True)], 1)
    odds = (odds / 2).asinh().view(len(images), -1, 3)
    return torch.cat([odds.mean(1), odds.amin(1), odds.amax(1)], 1)
