"""The clean images of the detection benchmark, their splits, and the controls made from them."""

import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attacks.core.images import to_uint8
from attacks.core.rng import RandomStream
from bench.common.arrays import Array
from bench.common.errors import DataError
from bench.jobs.detect.activations import ActivationExtractor
from bench.models.channels import restore_channels, to_attack_pixels
from bench.results.detection_records import SPLIT_FRACTIONS
from datamodules.image_io import compute_image_digest
from datamodules.samples import Sample
from defenses.inputs.jpeg import compress_uint8

FIT_JPEG_QUALITY_RANGE = (50, 100)


@dataclass(frozen=True)
class DetectionDataset:
    """Each field has one entry per clean image. The pixels are read on demand."""

    samples: list[Sample]
    digests: list[str]  # Of the pixels.
    labels: Array
    predictions: Array
    splits: Array

    @property
    def correct_mask(self) -> Array:
        """Whether each clean image is classified correctly. Only those images are attacked, as in
        Algorithm 1 of the verifier paper."""
        return self.predictions == self.labels

    def find_correct(self, splits: Collection[str]) -> Array:
        """Return the indices of the correctly classified images in `splits`."""
        return np.flatnonzero(self.correct_mask & np.isin(self.splits, list(splits)))

    def iter_images(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """Yield the uint8 (3, H, W) images at `indices`."""
        return (self.samples[index].read() for index in indices)


def build_clean_dataset(
    samples: list[Sample],
    labels: list[int],
    extractor: ActivationExtractor,
    seed: int,
    needs_all_splits: bool,
) -> DetectionDataset:
    """Classify `samples`, and split them by `seed`. With `needs_all_splits`, every split must have
    a correctly classified image."""
    digests, predictions, splits = list[str](), list[int](), list[str]()
    for chunk in extractor.iter_chunks(map(Sample.read, samples), len(samples), "classify"):
        digests += map(compute_image_digest, chunk.images)
        predictions += chunk.predictions.tolist()
        splits += assign_splits(chunk.images, seed).tolist()
    dataset = DetectionDataset(samples, digests, *map(np.array, (labels, predictions, splits)))
    correct_splits = dataset.splits[dataset.correct_mask].tolist()
    empty_splits = [split for split in SPLIT_FRACTIONS if split not in correct_splits]
    if not correct_splits or (empty_splits and needs_all_splits):
        raise DataError(
            f"{len(correct_splits)} of {len(labels)} test images are classified correctly, and "
            f"none of them is in the {empty_splits[0]} split. Use more images."
        )
    return dataset


def stack_images(samples: Iterable[Sample]) -> Tensor:
    """Read `samples`, which have one size, into a uint8 tensor (N, 3, H, W)."""
    return torch.stack([sample.read() for sample in samples])


def assign_splits(images: Tensor, seed: int) -> Array:
    """Return the split name of each of the uint8 `images` (N, 3, H, W). It depends only on `seed`
    and the pixels, not on the name, order or limit. Derived images inherit it."""
    names, weights = list(SPLIT_FRACTIONS), list(SPLIT_FRACTIONS.values())
    return np.array(
        [_create_rng(image, seed, "split").choices(names, weights)[0] for image in images]
    )


def compress_at_random_quality(image: Tensor, seed: int) -> Tensor:
    """Return the uint8 (3, H, W) `image` as JPEG, at a quality that `seed` and its pixels key."""
    return compress_uint8(image, _create_rng(image, seed, "jpeg").randint(*FIT_JPEG_QUALITY_RANGE))


def permute_perturbation(
    clean: Tensor, adversarial: Tensor, seed: int, channel_count: int = 3
) -> Tensor:
    """Return `clean` plus the perturbation of `adversarial`, randomly permuted and with random
    signs. All three are uint8 (3, H, W). An element that would leave [0, 255] takes the opposite
    sign, which preserves the perturbation's norm. `channel_count` is the attacked model's."""
    generator = np.random.default_rng(_create_rng(clean, seed, "noise").getrandbits(63))
    pixels, attacked = (
        to_uint8(to_attack_pixels(image, channel_count)).numpy().astype(np.int16)
        for image in (clean, adversarial)
    )
    noise = generator.permutation((attacked - pixels).ravel()).reshape(pixels.shape)
    noise *= generator.choice(np.array([-1, 1], np.int16), pixels.shape)
    noise[(pixels + noise < 0) | (pixels + noise > 255)] *= -1
    return restore_channels(torch.from_numpy((pixels + noise).clip(0, 255).astype(np.uint8)), clean)


def _create_rng(image: Tensor, seed: int, purpose: str) -> random.Random:
    return RandomStream((seed, compute_image_digest(image), purpose)).scalars()
