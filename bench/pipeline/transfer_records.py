"""Build per-image records from stored adversarial images, for `transfer` and `score`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from bench.models.classifier import Classifier
from bench.models.composite import DefendedClassifier
from bench.pipeline.inputs import JobInputs
from bench.pipeline.predict import PredictionCache
from bench.results.records import AdversarialImageMetadata, TransferRecord
from datamodules.samples import Sample


class AdversarialSet(NamedTuple):
    """One adversarial image for each of the run's images."""

    source: Classifier | None
    targeted: bool
    columns: dict[str, Any]  # The fields that all of its records share.
    samples: Sequence[Sample]
    metadata: Sequence[AdversarialImageMetadata | None]
    files: Sequence[str]  # Within `images_dir`. Empty where `score` found no file.


class Distortion(NamedTuple):
    """The metrics of an adversarial image that its stored metadata lacks."""

    psnr: float | None
    lpips: float | None


def predict_adversarial_sets(
    adversarial_sets: list[AdversarialSet], inputs: JobInputs, prediction_cache: PredictionCache
) -> None:
    """Cache each victim's predictions for the clean `inputs` and for all `adversarial_sets`."""
    samples = [sample for adversarial_set in adversarial_sets for sample in adversarial_set.samples]
    prediction_cache.compute_missing(inputs.victims, inputs.samples + samples)


def _format_resize(victim: Classifier, image_size: tuple[int, int]) -> str:
    model = victim.members[0] if isinstance(victim, DefendedClassifier) else victim
    if model.crop_size and model.crop_size != image_size:
        return "{}x{}(center-crop)".format(*model.crop_size)
    size = model.network_size
    return "{}x{}".format(*size) if size and size != image_size else ""


def iter_transfer_records(
    adversarial_set: AdversarialSet,
    inputs: JobInputs,
    victim: Classifier,
    prediction_cache: PredictionCache,
    distortions: Sequence[Distortion],
) -> Iterator[TransferRecord]:
    """Yield a record per image of `adversarial_set`, from the cached predictions of `victim` and
    the images' `distortions`."""
    labels = inputs.get_labels(victim)
    clean_predictions = prediction_cache.get_predictions(victim, inputs.samples)
    adversarial_predictions = prediction_cache.get_predictions(victim, adversarial_set.samples)
    targets = inputs.get_targets(victim) if adversarial_set.targeted else None
    source, pairs = (
        adversarial_set.source,
        zip(inputs.samples, adversarial_set.metadata, strict=True),
    )
    for index, (sample, metadata) in enumerate(pairs):
        assert metadata
        yield TransferRecord(
            victim=victim.name,
            image=sample.name,
            label=labels[index] if labels else clean_predictions[index],
            target=targets[index] if targets else None,
            clean_prediction=clean_predictions[index],
            adversarial_prediction=adversarial_predictions[index],
            labelled=labels is not None,
            white_box=bool(source and victim.shares_weights(source)),
            victim_resize=_format_resize(victim, sample.size),
            file=adversarial_set.files[index],
            **distortions[index]._asdict(),
            **adversarial_set.columns | victim.metadata._asdict() | asdict(metadata),
        )
