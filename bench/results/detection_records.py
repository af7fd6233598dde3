"""The per-image records of `detect`, from which all its metrics are computed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

SPLIT_FRACTIONS = {"fit": 0.2, "calibration": 0.2, "test": 0.6}  # Of the held-out images.
# The benign controls of `defenses.benign`. Each has a column of scores and one of rates.
CONTROL_NAMES = ("white_noise", "jpeg", "webp", "resize", "blur", "sharpen", "camera_noise")


@dataclass(frozen=True, slots=True)
class AttackRecord:
    """One model's predictions on one image under one attack.

    An image that the classifier misclassifies or that is `skipped` is not attacked, and has no
    file.
    """

    attack: str
    model: str
    white_box: bool
    image: str
    label: int
    clean_prediction: int
    adversarial_prediction: int
    file: str | None = None
    l2: float | None = None
    linf_levels: int | None = None
    gradients: int | None = None
    seconds: float | None = None
    dead_gradient: bool | None = None
    source: str = ""  # The model that the attack ran on. Empty if that is the classifier.
    skipped: bool = False  # No detector needs adversarial images of its split.


@dataclass(frozen=True, slots=True)
class DetectionRecord:
    """One detector's scores of one image and of its adversarial version under one attack."""

    detector: str
    attack: str
    image: str
    split: str
    label: int
    clean_prediction: int
    adversarial_prediction: int | None
    clean_score: float | None
    adversarial_score: float | None
    noise_score: float | None
    clean_own_score: float | None  # With the detector's feature weights fitted to this attack.
    adversarial_own_score: float | None
    clean_rank: float | None  # A verifier's rank of the predicted class.
    adversarial_rank: float | None
    clean_label_rank: float | None  # Its rank of the true class.
    adversarial_label_rank: float | None
    jpeg_score: float | None = None  # Of the clean image, saved as JPEG.
    clean_unseen_score: float | None = None  # With weights fitted to all other attacks.
    adversarial_unseen_score: float | None = None
    adaptive_score: float | None = None  # Of the image optimized against this detector.
    adaptive_prediction: int | None = None
    source: str = ""  # As in `AttackRecord`.
    # Of the clean image after each benign control, as `jpeg_score`.
    white_noise_score: float | None = None
    webp_score: float | None = None
    resize_score: float | None = None
    blur_score: float | None = None
    sharpen_score: float | None = None
    camera_noise_score: float | None = None


def format_attack_label(attack: str, source: str) -> str:
    """Return the label of `attack` on `source` in tables, charts and W&B keys."""
    return f"{attack} from {source}" if source else attack


def to_columns(records: Sequence[Any]) -> SimpleNamespace:
    """Return an (N,) array for each field of the N dataclass `records`. A null number is NaN."""
    columns = {}
    for field in fields(records[0]):
        dtype = object if field.type in (str, str | None) else float
        columns[field.name] = np.array([getattr(record, field.name) for record in records], dtype)
    return SimpleNamespace(**columns)


def group_by_attack_and_model(records: Sequence[AttackRecord]) -> Iterator[SimpleNamespace]:
    """Yield the columns of each group of consecutive `records` of one attack, source and model,
    without the skipped ones."""
    for _, group in itertools.groupby(records, attrgetter("attack", "source", "model")):
        yield to_columns([record for record in group if not record.skipped])


def group_by_detector_and_attack(records: Sequence[DetectionRecord]) -> Iterator[SimpleNamespace]:
    """Yield the columns of each group of consecutive `records` of a detector, attack and source."""
    for _, group in itertools.groupby(records, attrgetter("detector", "attack", "source")):
        yield to_columns(list(group))
