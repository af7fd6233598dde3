"""Texture features: small networks' odds that a tile has an attack, and not benign processing.

An attack raises the energy in the frequencies and colors where photographs have least. So does
noise, but a gradient is correlated across neighboring pixels and channels in another way.
"""

import itertools

import torch
from torch import Tensor

from defenses.detectors.base import State
from defenses.detectors.combined.generation import (
    PROCESSING_KINDS,
    PROCESSING_SEQUENCE,
    Rng,
    add_random_perturbation,
    apply_processing,
    sample_crops,
)
from defenses.detectors.combined.network import compute_network_logits, fit_network
from defenses.detectors.combined.tiles import (
    TILE_SIZE,
    compute_median_energy,
    compute_tile_statistics,
    extract_tiles,
)

CLASS_NAMES = ("attack", "clean", *PROCESSING_KINDS)
ODDS_COUNT = 2  # The leading features. The probabilities follow, each at its class's index.
MAX_TILE_COUNT = 12_000
TILES_PER_DRAW = 16  # These share a kind of processing, and of perturbation.
MIN_EPS = 0.35  # Below 1, so that rounding leaves a sparse perturbation.


def fit_texture_model(images: Tensor, gradients: Tensor, rng: Rng) -> State:
    """Fit the networks to crops of the clean uint8 `images`: unchanged, after benign processing,
    and with perturbations made from `gradients`."""
    tile_size = TILE_SIZE, TILE_SIZE
    tile_count = min(MAX_TILE_COUNT, 2 * len(images) * len(extract_tiles(images[:1])))
    energy = compute_median_energy(sample_crops(images, tile_size, 256, rng))
    rows, labels, kinds = [], [], itertools.cycle(PROCESSING_SEQUENCE)
    for _ in range(0, tile_count, TILES_PER_DRAW):
        clean = sample_crops(images, tile_size, TILES_PER_DRAW, rng)
        examples = [("clean", clean)]
        for kind in itertools.islice(kinds, 2):
            examples.append((kind, apply_processing(kind, clean, rng)))
            examples.append(("attack", add_random_perturbation(clean, gradients, MIN_EPS, rng)))
        for name, tiles in examples:
            rows.append(compute_tile_statistics(tiles, energy))
            labels += [CLASS_NAMES.index(name)] * len(tiles)
    seed = int(rng.integers(2**31))
    network = fit_network(torch.cat(rows), torch.tensor(labels), len(CLASS_NAMES), seed)
    return network | {"energy": energy.numpy()}


def compute_texture_features(state: State, images: Tensor) -> Tensor:
    """Return (N, features) for float `images` in [0, 255], as means over their tiles: the log odds
    of an attack against all other classes and against clean, and the other probabilities."""
    statistics = compute_tile_statistics(extract_tiles(images), torch.from_numpy(state["energy"]))
    logits = compute_network_logits(state, statistics.double())
    odds = [logits[:, :1] - logits[:, 1:].logsumexp(1, True), logits[:, :1] - logits[:, 1:2]]
    features = torch.cat([*odds, logits.softmax(1)[:, 2:]], 1)
    return features.unflatten(0, (len(images), -1)).mean(1)
