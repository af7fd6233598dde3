"""Load the classifier, the test images and the detectors' training images of `detect`."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench.common.errors import ConfigError, DataError
from bench.config.schema import DetectConfig
from bench.jobs.detect.activations import ActivationExtractor, CachedObservation
from bench.jobs.detect.dataset import DetectionDataset
from bench.models.seen_images import SeenImages
from bench.models.spec import parse_model
from bench.pipeline.held_out import collect_seen_fingerprints, select_held_out
from bench.pipeline.inputs import JobInputs, build_job_inputs, load_models
from bench.pipeline.labels import build_label_map, map_labels
from datamodules.datasets import list_splits
from datamodules.discovery import Listing
from datamodules.image_io import compute_image_digest
from datamodules.samples import Sample, load_samples
from datamodules.uniform_size import load_samples_at_uniform_size
from defenses.detectors.base import Training

MAX_TRAINING_BYTES = 8 * 2**30


class TrainingSet(NamedTuple):
    training: Training
    # The training images of the detectors and the classifier, and the fit and calibration splits.
    seen_images: SeenImages
    duplicate_count: int  # Training images that were excluded because they are also test images.


def load_detection_inputs(config: DetectConfig) -> tuple[JobInputs, Listing]:
    """Return the models and test images of `config`, and the listing of its training images.

    The classifier is the first source.
    """
    if config.classifier == DetectConfig.classifier and not Path(config.classifier).exists():
        raise ConfigError(
            f"classifier={config.classifier} does not exist. Set `classifier` to a model, or "
            "create one with `spillover train`."
        )
    splits = list_splits(config.data)
    for spec in map(parse_model, [config.classifier, *config.victims]):
        if not spec.is_plain:
            raise ConfigError(
                f"`detect` takes models without a defence or an ensemble, not {spec.name}. "
                "Use `spillover score` for that model."
            )
    classifier_name = parse_model(config.classifier).name
    if classifier_name in (parse_model(entry).name for entry in config.sources):
        raise ConfigError(
            f"sources has {classifier_name}, which is the classifier. Remove it: the white-box "
            "attacks already run on that model."
        )
    models = load_models([config.classifier, *config.sources], config.victims, config.seed)
    model = models.sources[0]
    listing, caveats = select_held_out(
        splits.test, models.unique, config.data, config.limit, config.include_seen
    )
    size = model.image_size or model.input_size
    items = listing.items[: config.limit]
    samples = load_samples_at_uniform_size(items, config.image_size, size, keep_in_memory=False)
    inputs = build_job_inputs(listing, samples, models, config.label_offset, caveats)
    if model.is_randomized:
        raise ConfigError(
            f"classifier={model.name} is randomized in eval mode, so its noise would count as "
            "attack success and enter the detectors' scores. Disable that noise for `detect`; "
            "`transfer` and `score` accept randomized models."
        )
    return inputs, splits.train


def load_training_set(
    config: DetectConfig,
    listing: Listing,
    inputs: JobInputs,
    dataset: DetectionDataset,
    extractor: ActivationExtractor,
) -> TrainingSet:
    """Load the first `config.train_limit` images of `listing` at the size of those in `dataset`,
    and with the classifier's class indices. Images that are also in `dataset` are excluded."""
    model = inputs.sources[0]
    selected = replace(listing, items=listing.items[: config.train_limit])
    label_map = build_label_map(selected, model, inputs.class_counts, inputs.label_offset)
    labels, class_count = (
        np.array(map_labels(selected, label_map, model)),
        inputs.class_counts[model],
    )
    if labels.min() < 0 or labels.max() >= class_count:
        raise DataError(
            f"{model.name} has classes 0 to {class_count - 1}, "
            f"but the training labels span {labels.min()} to {labels.max()}."
        )
    height, width = extractor.image_size
    shape = len(selected.items), 3, height, width
    if math.prod(shape) > MAX_TRAINING_BYTES:
        raise ConfigError(
            f"{len(selected.items)} training images of {height}x{width} are over the limit of "
            f"{MAX_TRAINING_BYTES // 2**30} GB. Lower train_limit or image_size."
        )
    samples = load_samples(selected.items, extractor.image_size)
    # Detectors take one tensor. A mapped file lets the operating system evict its pages.
    with tempfile.TemporaryFile(dir=extractor.store.output_directory) as file:
        images = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=shape))
    test_digests, indices = set(dataset.digests), list[int]()
    for index, image in enumerate(map(Sample.read, samples)):
        if compute_image_digest(image) not in test_digests:
            images[len(indices)] = image
            indices.append(index)
    if len(indices) < 2:
        raise DataError(
            "Detectors need at least 2 training images that are not also test images, but "
            f"data={config.data} with train_limit={config.train_limit} has {len(indices)}."
        )
    observation = CachedObservation(images[: len(indices)], extractor)
    training = Training(
        observation, labels[indices], class_count, config.seed, extractor.classify_differentiably
    )

    seen, _ = collect_seen_fingerprints([model], listing.items, config.data)
    seen |= {samples[index].fingerprint for index in indices}
    seen |= {
        inputs.samples[index].fingerprint for index in np.flatnonzero(dataset.splits != "test")
    }
    return TrainingSet(training, SeenImages.from_fingerprints(seen), len(samples) - len(indices))
