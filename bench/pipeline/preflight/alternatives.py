"""Other label orders and preprocessing under which a model might be more accurate."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bench.common.arrays import Array
from bench.models.classifier import Classifier
from bench.pipeline.inputs import JobInputs
from bench.pipeline.labels import list_sorted_class_names
from bench.pipeline.predict import PredictionCache
from datamodules.class_names import find_class_indices
from defenses.constants import ABSTAIN
from defenses.inputs.hgd import IMAGENET_MEAN, IMAGENET_STD

SIGNIFICANCE_LEVEL = 0.01
NORMALIZATIONS = (  # (mean, std)
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.5,) * 3, (0.5,) * 3),
    ((0,) * 3, (1,) * 3),
)


class AccuracySample(NamedTuple):
    """A model's predictions on the clean images at `indices`."""

    model: Classifier
    indices: Sequence[int]
    labels: Array
    predictions: Array

    @classmethod
    def measure(
        cls,
        model: Classifier,
        inputs: JobInputs,
        prediction_cache: PredictionCache,
        indices: Sequence[int],
    ) -> "AccuracySample":
        """Run `model` on the labeled samples of `inputs` at `indices`."""
        labels = np.array(inputs.get_labels(model))[indices]
        predictions = predict_classes(model, inputs, prediction_cache, indices)
        return cls(model, indices, labels, predictions)

    @property
    def correct(self) -> Array:
        return self.match_labels(self.labels)

    def match_labels(self, labels: Array) -> Array:
        """Return whether each prediction equals its entry of `labels`. Abstentions never do."""
        return (self.predictions == labels) & (self.predictions != ABSTAIN)

    def is_significantly_below(self, other_correct: Array) -> bool:
        """Apply McNemar's exact one-sided test to the correct flags of another configuration."""
        if len(np.unique(self.labels)) == 1:  # A constant prediction would score 100%.
            return False
        regression_count = int((self.correct & ~other_correct).sum())
        discordant_count = int((self.correct != other_correct).sum())
        tail_count = sum(math.comb(discordant_count, k) for k in range(regression_count + 1))
        return tail_count / 2**discordant_count < SIGNIFICANCE_LEVEL


class Alternative(NamedTuple):
    """Another configuration of a model, and the setting that selects it."""

    change: str
    remedy: str
    correct: Array  # Per image of the AccuracySample.


def predict_classes(
    model: Classifier, inputs: JobInputs, prediction_cache: PredictionCache, indices: Sequence[int]
) -> Array:
    """Return the classes that `model` predicts for the samples of `inputs` at `indices`."""
    samples = [inputs.samples[index] for index in indices]
    return np.array(prediction_cache.predict_classes(model, samples, "check"))


def iter_alternatives(
    baseline: AccuracySample, inputs: JobInputs, prediction_cache: PredictionCache, is_failing: bool
) -> Iterator[Alternative]:
    """Yield the alternatives to `baseline`. `is_failing` says that its accuracy is too low."""
    model = baseline.model
    for offset in (-1, 1):
        model_entry = format_model_entry(model, f"label_offset: {model.spec.label_offset + offset}")
        yield Alternative(
            f"a label offset of {offset:+d}",
            f"set label_offset={inputs.label_offset + offset} for all models, "
            f"or {model_entry} for this one",
            baseline.match_labels(baseline.labels + offset),
        )
    if names := list_sorted_class_names(inputs.listing, inputs.class_counts[model]):
        labels = [inputs.listing.items[index].label or 0 for index in baseline.indices]
        directories = inputs.listing.class_directories
        label_names = [directories[label] if directories else str(label) for label in labels]
        yield Alternative(
            f"its classes in ImageFolder's sorted order ({', '.join(names[:4])}, ...)",
            f"set {format_model_entry(model, 'class_order: sorted')}",
            baseline.match_labels(np.array(find_class_indices(label_names, names))),
        )
    # These cost forward passes, so they are skipped if even a perfect score would prove nothing.
    if is_failing or baseline.is_significantly_below(np.ones_like(baseline.correct)):
        yield from _iter_preprocessing_alternatives(baseline, inputs, prediction_cache)


def iter_normalization_variants(model: Classifier) -> Iterator[tuple[str, Classifier]]:
    """Yield the settings as text and a variant of `model`, for each other common normalization."""
    for mean, std in NORMALIZATIONS:
        if (list(mean), list(std)) != (model.facts["mean"], model.facts["std"]):
            yield f"mean: {list(mean)}, std: {list(std)}", model.create_variant(mean=mean, std=std)


def format_model_entry(model: Classifier, settings: str) -> str:
    """Return the config entry of `model` with `settings`, as it is written on the command line."""
    return f"{{model: {model.spec.plain_name}, {settings}}}"


def _iter_preprocessing_alternatives(
    baseline: AccuracySample, inputs: JobInputs, prediction_cache: PredictionCache
) -> Iterator[Alternative]:
    model, (height, width) = baseline.model, inputs.samples[0].size
    variants = list(iter_normalization_variants(model)) if "mean" in model.assumed_settings else []
    # Weights are fine-tuned below their architecture's default size far more often than above it.
    if "input_size" in model.assumed_settings and (height, width) < (model.input_size or ()):
        variant = model.create_variant(input_size=(height, width))
        if variant.accepts_size((height, width)):
            variants.append((f"input_size: [{height}, {width}]", variant))
    for settings, variant in variants:
        predictions = predict_classes(variant, inputs, prediction_cache, baseline.indices)
        remedy = f"set {format_model_entry(model, settings)}"
        yield Alternative(settings, remedy, predictions == baseline.labels)
