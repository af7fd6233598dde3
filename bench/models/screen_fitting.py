"""Fit and calibrate `combined` for a model and clean images, without a run directory."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attacks.acceleration.optimize import optimize_model
from attacks.core.images import Size, resize
from bench.common.errors import ConfigError, DataError
from bench.common.objects import object_scope, to_plain_value
from bench.common.validation import check_integer, check_number, check_seed
from bench.models.classifier import Classifier
from bench.models.loading import load_classifier
from bench.models.predictor import Predictor
from bench.models.screen import Image, Screen, iter_image_sources
from bench.models.screen_export import ScreenContext
from bench.models.seen_images import SeenImages
from bench.models.spec import parse_model
from datamodules.discovery import Item
from datamodules.image_io import compute_fingerprint, read_image
from datamodules.samples import MAX_IN_MEMORY_BYTES
from datamodules.uniform_size import SIZE_PROBE_COUNT, load_samples_at_uniform_size
from defenses.builder import build_detector
from defenses.calibration import calibrate_threshold
from defenses.detectors.base import Training
from defenses.observation import Activations, Observation

DETECTOR_NAME = "combined"
MIN_FIT_COUNT = 20
CALIBRATION_FRACTION = 1 / 3
MAX_CALIBRATION_COUNT = 2000  # Unless the false positive rate needs more.


@torch.inference_mode(False)
def fit_detector(
    model: Any,
    images: Iterable[Image],
    false_positive_rate: float = 0.05,
    *,
    image_size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Screen:
    """Return a `Screen` of `model` with the detector `combined`. No argument is modified.

    Args:
        model: A module from [0, 1] pixels to logits, or any other model that `detect` takes.
        images: Clean images, as `Screen` takes them, without labels. A random third of them is
            held out of fitting, and calibrates the threshold.
        false_positive_rate: The fraction of new clean images that may be flagged.
        image_size: The side to which images are resized and center-cropped. By default they keep
            their size, unless it varies or exceeds the model's input size.
        seed: Seeds every random draw.
        device: The device of the copy of `model`.
    """
    check_number("false_positive_rate (a fraction)", false_positive_rate, low=1e-6, high=0.5)
    check_seed(seed)
    if image_size is not None:
        check_integer("image_size", image_size)
    with object_scope():
        classifier = load_classifier(parse_model(to_plain_value(model)))
    pixels, fingerprints = _read_images(images, image_size, classifier)
    fit_images, calibration_images = _split_images(pixels, false_positive_rate, seed)
    size = pixels[0].shape[1], pixels[0].shape[2]
    class_count = classifier.to(device).validate({size}).class_count
    if classifier.is_randomized:
        raise ConfigError(
            f"model={classifier.name} is randomized in eval mode, so its noise would enter the "
            "detector's scores. Disable that noise."
        )
    predictor, detector = Predictor(classifier), build_detector(DETECTOR_NAME)
    observation = Observation(fit_images, predictor)
    classify = build_differentiable_classifier(classifier, size)
    state = detector.fit(Training(observation, np.empty(0, int), class_count, seed, classify))
    scores = detector.score(state, Observation(calibration_images, predictor))
    entry = {
        "kind": DETECTOR_NAME,
        "code": None,
        "settings": asdict(detector),
        "weights": None,
        "calibration": sorted(scores.tolist()),
        "applications": {},
        "threshold": calibrate_threshold(scores, 100 * false_positive_rate),
    }
    class_names = classifier.class_names
    if len(class_names) != class_count:
        class_names = list(map(str, range(class_count)))
    fingerprints.update(*(seen.decode_fingerprints() for seen in classifier.seen_images))
    seen_images = SeenImages.from_fingerprints(fingerprints)
    context = ScreenContext(classifier, class_names, size, (), seen_images)
    return Screen.from_fitted(context, DETECTOR_NAME, entry, state)


def build_differentiable_classifier(
    model: Classifier, image_size: Size
) -> Callable[[Tensor], Activations]:
    """Return `Training.classify_differentiably` for `model`, without hidden layers."""
    optimized_model = optimize_model(model, model.create_probe(image_size), "fp32")

    def classify(images: Tensor) -> Activations:
        pixels = resize(images.to(model.mean.device) / 255, model.input_size or image_size)
        return Activations(optimized_model(pixels).cpu(), [])

    return classify


def _read_images(
    images: Iterable[Image], image_size: int | None, model: Classifier
) -> tuple[list[Tensor], set[str]]:
    """Return the distinct `images` as uint8 (3, H, W) of one size, and their fingerprints."""
    decoded = map(read_image, iter_image_sources(images))
    if not (first_images := list(itertools.islice(decoded, SIZE_PROBE_COUNT))):
        return [], set()
    items = [Item("", image, None) for image in first_images]
    input_size = model.image_size or model.input_size
    size = load_samples_at_uniform_size(items, image_size, input_size)[0].size
    max_count, pixels = MAX_IN_MEMORY_BYTES // (3 * math.prod(size)), {}
    for index, image in enumerate(itertools.chain(first_images, decoded)):
        if index == max_count:
            raise DataError(
                f"images has over {max_count:,} images of {size[0]}x{size[1]}, which exceeds "
                f"{MAX_IN_MEMORY_BYTES // 2**30} GB. Pass fewer, or lower image_size."
            )
        pixels[compute_fingerprint(image)] = read_image(image, size)
    # Sorted, so that the detector does not depend on the order of `images`.
    return [pixels[fingerprint] for fingerprint in sorted(pixels)], set(pixels)


def _split_images(
    images: list[Tensor], false_positive_rate: float, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the `images` to fit to, and those to calibrate on."""
    min_calibration_count = math.ceil(round(1 / false_positive_rate, 6)) - 1
    if len(images) < (min_count := min_calibration_count + MIN_FIT_COUNT):
        raise DataError(
            f"false_positive_rate={false_positive_rate} needs at least {min_count:,} distinct "
            f"images, but images has {len(images)}."
        )
    count = min(int(CALIBRATION_FRACTION * len(images)), MAX_CALIBRATION_COUNT)
    count = max(count, min_calibration_count)
    order = np.random.default_rng(seed % 2**64).permutation(len(images))
    shuffled = torch.stack([images[index] for index in order])
    return shuffled[count:], shuffled[:count]
