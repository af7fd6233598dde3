"""Stream clean, adversarial and control images through the classifier and all detectors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bench.common.arrays import Array
from bench.common.errors import ConfigError
from bench.jobs.detect.activations import ActivationExtractor, CachedObservation
from bench.jobs.detect.dataset import (
    DetectionDataset,
    compress_at_random_quality,
    permute_perturbation,
)
from bench.jobs.detect.fitting import FittedDetector
from bench.pipeline.image_cache import CellImageCache
from bench.results.detection_records import CONTROL_NAMES, format_attack_label
from datamodules.samples import Sample
from defenses.benign import apply_control
from defenses.detectors.verifier import Verifier, compute_rank_score, compute_ranks


class DetectorOutput(NamedTuple):
    values: Array  # Scores (N,) or features (N, features).
    prediction_rank: Array  # A verifier's rank of the classifier's prediction.
    label_rank: Array  # A verifier's rank of the true class.


class ImageSetOutputs(NamedTuple):
    """Each array has a row per clean image, which is NaN if no image was derived from it."""

    predictions: Array
    detectors: dict[str, DetectorOutput]


class AttackOutputs(NamedTuple):
    source: str  # Empty for a white-box attack.
    cache: CellImageCache
    samples: dict[int, Sample]  # The adversarial images, by the index of their clean image.
    success_mask: Array  # One flag per clean image.
    adversarial: ImageSetOutputs
    noise: ImageSetOutputs  # For the successful attacks in the fit and test splits.

    @property
    def name(self) -> str:
        return self.cache.cell.name


class OutputCollector:
    """Runs `detectors` on the images of `dataset` and on images derived from them with `seed`.

    Each chunk is read once for all detectors, and only their outputs are kept.
    """

    def __init__(
        self,
        dataset: DetectionDataset,
        detectors: list[FittedDetector],
        extractor: ActivationExtractor,
        seed: int,
    ) -> None:
        self.dataset, self.detectors = dataset, detectors
        self._extractor, self._seed = extractor, seed
        indices = np.arange(len(dataset.samples) if detectors else 0)
        self.clean = self._collect("clean", indices, dataset.iter_images(indices))

    @property
    def needs_attack_examples(self) -> bool:
        """Whether a detector returns features, whose weights are fitted on the fit split."""
        return any(output.values.ndim > 1 for output in self.clean.detectors.values())

    def collect_attack(self, source: str, cache: CellImageCache, indices: Array) -> AttackOutputs:
        """Return the outputs for the images in `cache`, which were made on `source` from the clean
        images at `indices`, and for their noise controls."""
        dataset, label = self.dataset, format_attack_label(cache.cell.name, source)
        samples = dict(zip(indices.tolist(), cache.list_samples(), strict=True))
        adversarial = self._collect(label, indices, map(Sample.read, samples.values()))
        success_mask = ~np.isnan(adversarial.predictions)
        success_mask &= adversarial.predictions != dataset.labels
        has_control = success_mask & (dataset.splits != "calibration") & bool(self.detectors)
        indices, channel_count = np.flatnonzero(has_control), cache.cell.source.channel_count
        noisy_images = (
            permute_perturbation(clean, samples[index].read(), self._seed, channel_count)
            for index, clean in zip(indices, dataset.iter_images(indices), strict=True)
        )
        noise = self._collect(f"noise of {label}", indices, noisy_images)
        return AttackOutputs(source, cache, samples, success_mask, adversarial, noise)

    def collect_controls(self) -> dict[str, ImageSetOutputs]:
        """Return the outputs of each benign control on the correctly classified test images."""
        indices, outputs = self.dataset.find_correct(["test"]), {}
        for name in CONTROL_NAMES:
            images = (apply_control(name, x, self._seed) for x in self.dataset.iter_images(indices))
            outputs[name] = self._collect(name, indices, images)
        return outputs

    def collect_jpeg_examples(self) -> ImageSetOutputs:
        """Return the outputs for the fit split as JPEG, if any feature weights are fitted."""
        indices = self.dataset.find_correct(["fit"] if self.needs_attack_examples else [])
        images = self.dataset.iter_images(indices)
        compressed = (compress_at_random_quality(image, self._seed) for image in images)
        return self._collect("jpeg", indices, compressed)

    def _collect(self, label: str, indices: Array, images: Iterable[Tensor]) -> ImageSetOutputs:
        """Return the outputs for `images`, which are derived from the clean ones at `indices`."""
        image_count, start = len(self.dataset.labels), 0
        predictions, outputs = np.full(image_count, np.nan), dict[str, DetectorOutput]()

        def allocate_output(*feature_shape: int) -> DetectorOutput:
            shapes = (image_count, *feature_shape), image_count, image_count
            return DetectorOutput(*(np.full(shape, np.nan) for shape in shapes))

        for chunk in self._extractor.iter_chunks(images, len(indices), f"score {label}"):
            rows = indices[start : start + len(chunk.images)]
            start += len(rows)
            predictions[rows] = chunk.predictions
            for fitted in self.detectors:
                output = _compute_output(fitted, chunk, self.dataset.labels[rows])
                if fitted.name not in outputs:
                    outputs[fitted.name] = allocate_output(*output.values.shape[1:])
                for destination, values in zip(outputs[fitted.name], output, strict=True):
                    destination[rows] = values
        if self.detectors and not outputs:
            for name, output in self.clean.detectors.items():
                outputs[name] = allocate_output(*output.values.shape[1:])
        return ImageSetOutputs(predictions, outputs)


def _compute_output(
    fitted: FittedDetector, observation: CachedObservation, labels: Array
) -> DetectorOutput:
    values = fitted.compute_output(observation)
    if not np.isfinite(values).all():
        raise ConfigError(f"The detector {fitted.name} returns scores that are not finite.")
    if not isinstance(fitted.detector, Verifier):
        return DetectorOutput(values, *np.full((2, len(values)), np.nan))
    return DetectorOutput(
        compute_rank_score(values, observation.predictions),
        compute_ranks(values, observation.predictions),
        compute_ranks(values, labels),
    )
