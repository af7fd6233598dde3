"""The recommended detector: an SVM on texture and logit reaction features."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bench.common.arrays import Array
from defenses.detectors.base import Detector, State, Training
from defenses.detectors.combined.generation import (
    PROCESSING_SEQUENCE,
    Rng,
    add_random_perturbation,
    apply_processing,
    generate_attacks,
    run_cw,
)
from defenses.detectors.combined.reactions import (
    TRANSFORM_COUNT,
    apply_transforms,
    compute_reaction_features,
)
from defenses.detectors.combined.support_vectors import compute_svm_score, fit_svm
from defenses.detectors.combined.texture import (
    CLASS_NAMES,
    ODDS_COUNT,
    compute_texture_features,
    fit_texture_model,
)
from defenses.observation import Activations, Observation

MAX_PIXELS_PER_CHUNK = 2**19
MAX_GRADIENT_CHUNK_SIZE = 16
MIN_ATTACKED_COUNT, MAX_ATTACKED_COUNT = 64, 600  # Of the images that fitting attacks.
TARGET_ATTACKED_PIXELS, MAX_ATTACKED_PIXELS = 2**21, 2**25
ODDS_WEIGHT, PROBABILITY_WEIGHT = 2, 0.5  # In the kernel, where a reaction feature has 1.
MIN_TRANSFER_EPS = 3
# Texture alone decides once its log odds exceed this quantile of the negatives by this margin.
DECISIVE_QUANTILE, DECISIVE_MARGIN = 0.995, 0.5


@dataclass(frozen=True)
class Combined(Detector):
    """An SVM on an image's texture, and on how the logits change under small transformations. It
    is fitted to attacks that it generates, against clean and benignly processed images."""

    type_id = "Combined"
    forward_pass_count = 1 + TRANSFORM_COUNT
    fit_version = 2

    def fit(self, training: Training) -> State:
        rng, seen = np.random.default_rng(training.seed % 2**64), training.seen
        count = _get_attacked_count(seen.images)
        images = seen.images[rng.permutation(len(seen.images))[:count].tolist()]
        chunks = images.split(min(MAX_GRADIENT_CHUNK_SIZE, _get_chunk_size(images)))

        def classify_without_gradient(pixels: Tensor) -> Activations:
            return seen.classify(pixels.detach().byte())

        classify = training.classify_differentiably or classify_without_gradient
        classes = torch.from_numpy(Observation(images, seen.classify).predictions)
        cw_chunks = run_cw(classify, images, classes).split(len(chunks[0]))
        gradient_chunks, attacks = [], []
        for chunk, cw_chunk in zip(chunks, cw_chunks, strict=True):
            gradient, adversarial = generate_attacks(classify, chunk.float(), rng)
            gradient_chunks.append(gradient.half())
            attacks.append([attack.byte() for attack in (*adversarial, cw_chunk)])
        gradients = torch.cat(gradient_chunks)
        state = fit_texture_model(seen.images, gradients, rng)
        kinds, examples = itertools.cycle(PROCESSING_SEQUENCE), list[tuple[Tensor, Tensor]]()
        for chunk, attacked_chunks in zip(chunks, attacks, strict=True):
            clean = Observation(chunk, seen.classify)
            examples.append(_build_examples(state, clean, attacked_chunks, gradients, kinds, rng))
        negative, positive = (torch.cat(rows).numpy() for rows in zip(*examples, strict=True))
        rows, feature_weights = np.vstack([positive, negative]), np.ones(positive.shape[1])
        feature_weights[ODDS_COUNT : len(CLASS_NAMES)] = PROBABILITY_WEIGHT
        feature_weights[:ODDS_COUNT] = ODDS_WEIGHT
        svm = fit_svm(rows, np.arange(len(rows)) < len(positive), feature_weights)
        decisive_odds = np.quantile(negative[:, 0], DECISIVE_QUANTILE) + DECISIVE_MARGIN
        return state | {"svm": svm, "decisive_odds": np.array(decisive_odds)}

    def score(self, state: State, seen: Observation) -> Array:
        chunks = seen.split(_get_chunk_size(seen.images))
        return torch.cat([self.stand_in(state, None, chunk) for chunk in chunks]).numpy()

    def stand_in(self, state: State, weights: Array | None, seen: Observation) -> Tensor:
        features = _compute_features(state, seen)
        # Strong noise lowers the classifier's margin as an attack does, so it is discounted.
        noise_probability = features[:, CLASS_NAMES.index("strong_noise")]
        score = compute_svm_score(state["svm"], features) - noise_probability
        # Far from its examples the SVM returns its bias, however evident the perturbation is.
        return score.maximum(features[:, 0] - float(state["decisive_odds"]))


def _compute_features(state: State, observation: Observation) -> Tensor:
    images = observation.images.float()
    reactions = compute_reaction_features(observation, apply_transforms(images))
    return torch.cat([compute_texture_features(state, images), reactions], 1)


def _build_examples(
    state: State,
    clean: Observation,
    attacked_chunks: list[Tensor],
    gradients: Tensor,
    kinds: Iterator[str],
    rng: Rng,
) -> tuple[Tensor, Tensor]:
    """Return the features of the negative and of the positive examples made from `clean`."""
    singles, clean_rows = clean.images.float().split(1), _compute_features(state, clean)
    benign = [apply_processing(next(kinds), image, rng) for image in 2 * singles]
    benign_rows = _compute_features(state, Observation(torch.cat(benign).byte(), clean.classify))
    # A transferred image can be as stable as a clean one, so only its texture may differ.
    strong = [add_random_perturbation(x, gradients, MIN_TRANSFER_EPS, rng) for x in singles]
    texture = compute_texture_features(state, torch.cat(strong))
    is_detectable = texture[:, 0] >= texture[:, 0].quantile(0.25)
    positive = [torch.cat([texture, clean_rows[:, texture.shape[1] :]], 1)[is_detectable]]
    for images in attacked_chunks:
        attacked = Observation(images, clean.classify)
        is_successful = torch.from_numpy(attacked.predictions != clean.predictions)
        positive.append(_compute_features(state, attacked)[is_successful])
    return torch.cat([clean_rows, benign_rows]), torch.cat(positive)


def _get_attacked_count(images: Tensor) -> int:
    pixel_count = math.prod(images.shape[2:])
    count = max(MIN_ATTACKED_COUNT, TARGET_ATTACKED_PIXELS // pixel_count)
    return min(count, MAX_ATTACKED_COUNT, math.ceil(MAX_ATTACKED_PIXELS / pixel_count))


def _get_chunk_size(images: Tensor) -> int:
    return max(1, MAX_PIXELS_PER_CHUNK // math.prod(images.shape[2:]))
