"""Fit a detector to the training images, and cache its state and outputs in the store."""

import logging
import re
from dataclasses import asdict
from functools import partial

import numpy as np

from bench.common.arrays import Array
from bench.common.errors import ConfigError
from bench.common.type_id import get_type_id
from bench.jobs.detect.activations import ActivationExtractor, CachedObservation
from bench.pipeline.timing import measure_seconds
from bench.storage.arrays import Arrays
from bench.storage.files import compute_content_key
from bench.storage.layout import get_array_path
from datamodules.image_io import compute_image_digest
from defenses.detectors.base import Detector, Training
from defenses.detectors.verifier import Verifier

log = logging.getLogger(__name__)

CACHE_VERSION = 1  # Increment it when the same settings give a different state or output.


class FittedDetector:
    """`detector`, fitted to `training` unless the store of `extractor` holds its state."""

    def __init__(
        self, name: str, detector: Detector, training: Training, extractor: ActivationExtractor
    ) -> None:
        self.name, self.detector = name, detector
        self._store = extractor.store
        self.key = compute_content_key(
            [
                CACHE_VERSION,
                get_type_id(detector),
                asdict(detector),
                detector.depends_on_model and extractor.key,
                compute_image_digest(training.seen.images),
                training.labels.tolist(),
                training.classes,
                training.seed,
                *([detector.code_digest] if hasattr(detector, "code_digest") else []),
                *([detector.fit_version] if detector.fit_version else []),
            ]
        )
        prefix = re.sub(r"(?<!^)(?=[A-Z])", "-", get_type_id(detector)).lower()
        self.file = f"detectors/{prefix}_{self.key}.npz"
        self.state = self._store.get_or_create_arrays(
            self.file, partial(self._fit_state, training), compress=True
        )

    def _fit_state(self, training: Training) -> Arrays:
        log.info("Fitting %s to %d images.", self.name, len(training.labels))
        seconds, state = measure_seconds(partial(self.detector.fit, training))
        if not isinstance(state, dict):
            raise ConfigError(
                f"fit() of the detector {self.name} must return a dict of numeric arrays, "
                f"not {type(state).__name__}."
            )
        log.info("Fitted %s in %.1f s.", self.name, seconds)
        return {key: self._to_array(value, f"state[{key!r}]") for key, value in state.items()}

    def compute_output(self, observation: CachedObservation) -> Array:
        """Return a verifier's class probabilities (N, classes) for `observation`, or another
        detector's scores (N,) or features (N, features)."""
        path = get_array_path("outputs", compute_content_key([self.key, observation.key]))
        arrays = self._store.get_or_create_arrays(path, partial(self._run_detector, observation))
        return arrays["output"]

    def _run_detector(self, observation: CachedObservation) -> Arrays:
        detector, image_count = self.detector, len(observation.images)
        compute = (
            detector.predict_probabilities if isinstance(detector, Verifier) else detector.score
        )
        output = self._to_array(compute(self.state, observation), "The output")
        if output.ndim not in (1, 2) or len(output) != image_count:
            raise ConfigError(
                f"The output of the detector {self.name} must have the shape ({image_count},) or "
                f"({image_count}, features), not {output.shape}."
            )
        return {"output": output}

    def _to_array(self, value: object, description: str) -> Array:
        message = f"{description} of the detector {self.name} must be a numeric array"
        try:
            array = np.asarray(value)
        except ValueError as error:  # A ragged sequence.
            raise ConfigError(f"{message}: {error}") from error
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"{message}, but has dtype {array.dtype}.")
        return array
