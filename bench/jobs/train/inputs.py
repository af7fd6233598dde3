"""Load the images and the initial model of `train`."""

import logging
from collections import Counter
from typing import Any, NamedTuple

from bench.common.errors import ConfigError, DataError
from bench.config.schema import TrainConfig
from bench.jobs.train.network import InitialModel, build_initial_model
from bench.models.seen_images import SeenImages
from bench.pipeline.held_out import collect_seen_fingerprints
from bench.storage.files import compute_content_key
from datamodules.datasets import list_splits
from datamodules.discovery import Splits
from datamodules.train import LabeledImageDataset, TrainDataModule
from datamodules.uniform_size import load_samples_at_uniform_size, sample_image_sizes

log = logging.getLogger(__name__)

MAX_CLASS_COUNT = 100_000


class TrainingInputs(NamedTuple):
    initial_model: InitialModel
    data: TrainDataModule
    data_key: str  # Of the class names and all listed images, including excluded test images.
    caveats: dict[str, int]


def load_training_inputs(config: TrainConfig, world_size: int) -> TrainingInputs:
    """Return the model and images of `config`, validated for training on `world_size` ranks."""
    splits = list_splits(config.data)
    class_names, train_items = _resolve_class_names(splits), splits.train.items[: config.limit]
    image_side = config.image_size or max(map(max, sample_image_sizes(train_items)))
    initial_model = build_initial_model(config, class_names, image_side)
    model, items = initial_model.model, train_items + splits.test.items[: config.test_limit]
    samples = load_samples_at_uniform_size(items, config.image_size, model.input_size)
    model.count_classes(samples[0].size)
    labels, train_count = [item.label or 0 for item in items], len(train_items)
    train = LabeledImageDataset(samples[:train_count], labels[:train_count])
    test = LabeledImageDataset(samples[train_count:], labels[train_count:])
    data_key = compute_content_key([model.class_names, _list_content(train), _list_content(test)])

    caveats = Counter(unlisted_images=max(listing.unlisted_count for listing in splits))
    seen, caveats["unverified_models"] = collect_seen_fingerprints([model], items, config.data)
    seen |= {sample.fingerprint for sample in train.samples}
    model.seen_images, model.image_size = (SeenImages.from_fingerprints(seen),), samples[0].size
    unseen = [index for index, sample in enumerate(test.samples) if sample.fingerprint not in seen]
    if config.include_seen:
        caveats["seen_images_included"] = len(test) - len(unseen)
    elif unseen:
        caveats["seen_images_excluded"] = len(test) - len(unseen)
        unseen_samples = [test.samples[index] for index in unseen]
        test = LabeledImageDataset(unseen_samples, test.labels[unseen].tolist())
    else:
        raise DataError(
            f"All {len(test)} test images of data={config.data} are also training images. Use "
            "other test images, or set include_seen=true for an optimistic accuracy."
        )
    data = TrainDataModule(train, test, config.batch_size, config.seed, config.workers)
    _validate_images_per_rank(config, data, world_size)
    log.info(
        "%d training and %d test images of %dx%d; the network's input size is %dx%d.",
        *(len(train), len(test), *samples[0].size, *(model.input_size or ())),
    )
    return TrainingInputs(initial_model, data, data_key, dict(+caveats))


def _resolve_class_names(splits: Splits) -> list[str]:
    names = splits.train.class_directories
    if not names:
        labels = [item.label or 0 for listing in splits for item in listing.items]
        if min(labels) < 0 or max(labels) >= MAX_CLASS_COUNT:
            raise DataError(
                f"Labels must be from 0 to {MAX_CLASS_COUNT - 1}, "
                f"but those of `data` span {min(labels)} to {max(labels)}."
            )
        names = [str(label) for label in range(max(labels) + 1)]
    if len(names) < 2:
        raise DataError(f"Training needs at least 2 classes, but `data` has only {names[0]!r}.")
    return names


def _list_content(dataset: LabeledImageDataset) -> list[Any]:
    return [[sample.id for sample in dataset.samples], dataset.labels.tolist()]


def _validate_images_per_rank(config: TrainConfig, data: TrainDataModule, world_size: int) -> None:
    images_per_rank = len(data.train) // data.steps_per_epoch // world_size
    if images_per_rank < 2:
        raise ConfigError(
            f"batch_size={config.batch_size} with {len(data.train)} training images gives "
            f"{images_per_rank} image(s) per step on each of {world_size} device(s); at least 2 "
            "are required. Raise batch_size or limit, or lower devices."
        )
    if len(data.test) < world_size:
        raise ConfigError(
            f"{len(data.test)} test image(s) are too few for {world_size} devices; at least 1 per "
            "device is required. Raise test_limit, or lower devices."
        )
