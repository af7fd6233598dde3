"""Store thumbnails of a run's first images, so that a report needs no dataset."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from timm.data import ImageNetInfo

from bench.models.classifier import Classifier
from bench.pipeline.inputs import JobInputs
from bench.storage.arrays import Arrays
from bench.storage.files import compute_content_key
from bench.storage.layout import EXAMPLE_VIEWS, MAX_EXAMPLE_COUNT, get_array_path
from bench.storage.store import RunStore
from datamodules.image_io import to_pil_image
from datamodules.samples import Sample
from defenses.constants import ABSTAIN

MAX_EXAMPLES_PER_CELL = 4
MAX_EXAMPLE_SIDE = 224
IMAGENET_CLASS_COUNT = 1000


def get_examples_per_cell(cell_count: int) -> int:
    """Return how many examples to store for each of `cell_count` cells."""
    return max(1, min(MAX_EXAMPLES_PER_CELL, MAX_EXAMPLE_COUNT // cell_count))


def get_class_name(inputs: JobInputs, model: Classifier, index: int) -> str:
    """Return the name of the class `index` of `model`: its own, that of the data's directory, or
    ImageNet's for a model of 1,000 classes and perhaps a leading background class."""
    if index == ABSTAIN:
        return "abstains"
    if index < len(model.class_names):
        return model.class_names[index]
    offset = inputs.class_counts[model] - IMAGENET_CLASS_COUNT
    labels, directories = inputs.get_labels(model) or [], inputs.listing.class_directories
    # With as many directories as classes, WordNet identifiers mark ImageNet.
    has_own_classes = len(directories) >= IMAGENET_CLASS_COUNT and "n01440764" not in directories
    if offset in (0, 1) and not has_own_classes:
        if index < offset:
            return "background"
        return ImageNetInfo("imagenet-1k").index_to_description(index - offset).partition(",")[0]
    if directories and index in labels:
        return directories[inputs.listing.items[labels.index(index)].label or 0]
    return f"class {index}"


def store_example(
    store: RunStore,
    caption: str,
    clean: Sample,
    adversarial: Sample,
    class_names: Sequence[str] = (),
) -> dict[str, Any]:
    """Store thumbnails of both images and their difference, and return the entry for run.json.

    `class_names` are the predictions for `clean` and `adversarial`.
    """
    key = compute_content_key([clean.id, adversarial.id])
    store.get_or_create_arrays(
        get_array_path("examples", key), partial(_render_thumbnails, clean, adversarial)
    )
    names_by_view = dict(zip(EXAMPLE_VIEWS, class_names, strict=False))
    return {"caption": caption, "key": key, "class_names": names_by_view}


def _render_thumbnails(clean: Sample, adversarial: Sample) -> Arrays:
    clean_image, adversarial_image = clean.read(), adversarial.read()
    perturbation = adversarial_image.float() - clean_image
    rescaled = (127.5 + 127.5 * perturbation / perturbation.abs().max().clamp(min=1)).round().byte()
    thumbnails = list(map(to_pil_image, (clean_image, adversarial_image, rescaled)))
    for image in thumbnails:  # Nearest-neighbor resampling: averaging would hide the perturbation.
        image.thumbnail(
            (MAX_EXAMPLE_SIDE, MAX_EXAMPLE_SIDE), Image.Resampling.NEAREST, reducing_gap=None
        )
    return dict(zip(EXAMPLE_VIEWS, map(np.asarray, thumbnails), strict=True))
