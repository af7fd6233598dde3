"""Run the adaptive attack against a detector on a subset of the test split, with caching."""

import logging
import math
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from attacks.core.chunks import get_default_chunk_size
from attacks.core.device import disable_tf32
from bench.common.arrays import Array
from bench.config.schema import DetectConfig
from bench.jobs.detect.activations import ActivationExtractor
from bench.jobs.detect.dataset import DetectionDataset, stack_images
from bench.jobs.detect.fitting import FittedDetector
from bench.jobs.detect.outputs import AttackOutputs
from bench.pipeline.audit import check_budget
from bench.pipeline.image_cache import write_png
from bench.storage.arrays import Arrays
from bench.storage.files import compute_content_key
from bench.storage.layout import get_array_path, sanitize_filename
from defenses.adaptive import AdaptiveAttack, CalibratedDetector
from defenses.calibration import calibrate_threshold
from defenses.observation import Activations, Observation

log = logging.getLogger(__name__)

CACHE_VERSION = 2  # Increment it when the same settings give different images.
MAX_BATCH_PIXELS = 2**20
MAX_GUIDE_CANDIDATE_COUNT = 4096
FALSE_POSITIVE_PERCENT = 5  # At the threshold that the attack must evade.


class AdaptiveAttackRunner:
    """Attacks up to `config.adaptive_limit` test images of `dataset` within the L-infinity budget
    `eps`, and stores them under their `png_names`. The images of `attacks` are tried first."""

    def __init__(
        self,
        config: DetectConfig,
        extractor: ActivationExtractor,
        dataset: DetectionDataset,
        attacks: list[AttackOutputs],
        png_names: list[str],
        eps: float,
    ) -> None:
        self._config, self._extractor, self._dataset = config, extractor, dataset
        self._attacks, self._png_names, self._eps = attacks, png_names, eps
        self._indices = self._select_images(["test"], config.adaptive_limit)
        self._guide_indices = np.sort(
            self._select_images(["fit", "calibration"], MAX_GUIDE_CANDIDATE_COUNT)
        )

    def compute_columns(
        self, fitted: FittedDetector, weights: Array | None, clean_scores: Array
    ) -> dict[str, Array]:
        """Attack the detector `fitted` with its feature `weights`, and return the records'
        adaptive columns. These and `clean_scores` have one entry per clean image."""
        if not len(self._indices):
            return {}
        dataset = self._dataset
        calibration_scores = clean_scores[dataset.correct_mask & (dataset.splits == "calibration")]
        threshold = calibrate_threshold(calibration_scores, FALSE_POSITIVE_PERCENT)
        attack = self._build_attack(fitted, weights, threshold, clean_scores)
        key = compute_content_key(
            [
                *(CACHE_VERSION, fitted.key, self._extractor.key, dataset.digests),
                *(dataset.labels.tolist(), threshold, self._eps, attack.steps),
                *(self._config.precision, weights is None or weights.tolist()),
                [[other.samples[index].id for index in self._indices] for other in self._attacks],
            ]
        )
        directory = f"images/adaptive_{sanitize_filename(fitted.name)}_{key}"
        scores = np.full(len(clean_scores), np.nan)
        predictions = np.full(len(clean_scores), np.nan, dtype=object)
        batch_size = max(1, MAX_BATCH_PIXELS // math.prod(self._extractor.image_size))
        for indices in np.split(self._indices, range(batch_size, len(self._indices), batch_size)):
            path = get_array_path("adaptive", compute_content_key([key, indices.tolist()]))
            arrays = self._extractor.store.get_or_create_arrays(
                path, partial(self._attack_batch, fitted.name, attack, indices, directory)
            )
            scores[indices], predictions[indices] = arrays["scores"], arrays["predictions"].tolist()
        return {"adaptive_score": scores, "adaptive_prediction": predictions}

    def _select_images(self, splits: list[str], limit: int) -> Array:
        """Return the indices of up to `limit` correctly classified images of `splits`."""
        # Ordered by digest, since the first images of a directory may all have one class.
        indices = sorted(self._dataset.find_correct(splits), key=self._dataset.digests.__getitem__)
        return np.array(indices[:limit], dtype=int)

    @cached_property
    def _guide_activations(self) -> Activations:
        images, count = self._dataset.iter_images(self._guide_indices), len(self._guide_indices)
        chunks = self._extractor.iter_chunks(images, count, "classify guides")
        return Activations.concatenate([chunk.activations for chunk in chunks])

    def _build_attack(
        self, fitted: FittedDetector, weights: Array | None, threshold: float, clean_scores: Array
    ) -> AdaptiveAttack:
        config, extractor, scores = self._config, self._extractor, clean_scores[self._guide_indices]
        # Guides with the lowest scores leave the attack the widest margin below the threshold.
        is_guide = scores <= np.median(scores[scores <= threshold])
        sizes = extractor.image_size, extractor.model.input_size
        return AdaptiveAttack(
            CalibratedDetector(fitted.detector, fitted.state, weights, threshold),
            extractor.classify,
            self._compute_activations,
            self._guide_activations.select(is_guide),
            self._eps,
            config.adaptive_steps,
            config.chunk_size or get_default_chunk_size(extractor.device, False, *sizes),
            extractor.model.channel_count,
        )

    def _attack_batch(
        self, detector_name: str, attack: AdaptiveAttack, indices: Array, directory: str
    ) -> Arrays:
        """Return the scores and predictions of the images as read back from their files."""
        log.info("Attacking the detector %s on %d images.", detector_name, len(indices))
        dataset, classify = self._dataset, self._extractor.classify
        clean = Observation(stack_images(dataset.samples[index] for index in indices), classify)
        non_adaptive_images = (
            stack_images(other.samples[index] for index in indices) for other in self._attacks
        )
        with disable_tf32():
            images = attack(clean, torch.from_numpy(dataset.labels[indices]), non_adaptive_images)
        stored_images = []
        for index, image, clean_image in zip(indices, images, clean.images, strict=True):
            name = f"{directory}/{self._png_names[index]}"
            _, stored_image = write_png(self._extractor.store, name, image)
            check_budget(name, stored_image, clean_image, self._eps, "linf")
            stored_images.append(stored_image)
        observation = Observation(torch.stack(stored_images), classify)
        return {
            "scores": attack.calibrated.compute_scores(observation),
            "predictions": observation.predictions,
        }

    def _compute_activations(self, images: Tensor) -> Activations:
        return self._extractor.classify_differentiably(images, self._config.precision)
