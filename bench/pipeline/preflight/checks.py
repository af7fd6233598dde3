"""Reject models with wrong labels or preprocessing before any attack runs."""

from collections.abc import Iterator, Sequence

import numpy as np

from bench.common.errors import ConfigError
from bench.models.classifier import Classifier
from bench.pipeline.inputs import JobInputs
from bench.pipeline.predict import PredictionCache
from bench.pipeline.preflight.alternatives import AccuracySample, Alternative, iter_alternatives
from bench.pipeline.preflight.normalization import diagnose_normalization
from bench.results.intervals import estimate_proportion
from defenses.constants import ABSTAIN

INITIAL_SAMPLE_COUNT = 64
MIN_ACCURACY_SAMPLE_COUNT = 5  # A good model can be wrong on all of fewer images.
CHANCE_MARGIN = 10  # In % of the distance from chance accuracy to 100%.
LIKELY_CAUSES = (
    "Likely causes: an input_size, mean or std other than in training; labels in another order "
    "(class_names, class_order, label_offset); another output (output, output_key); "
    "or the wrong weights. "
    "(min_clean_accuracy=0 accepts any accuracy.)"
)


def run_preflight(
    inputs: JobInputs, prediction_cache: PredictionCache, min_accuracy: float
) -> None:
    """Raise ConfigError if the labels or preprocessing of a model of `inputs` are evidently wrong.

    `min_accuracy` is the required clean accuracy in %. 0 disables the accuracy checks.
    """
    messages = [
        _diagnose_labels(model, inputs, prediction_cache, min_accuracy)
        or diagnose_normalization(model, inputs, prediction_cache)
        for model in inputs.class_counts
    ]
    if any(messages):
        raise ConfigError("\n".join(["Stopped before attacking.", *filter(None, messages)]))


def _diagnose_labels(
    model: Classifier, inputs: JobInputs, prediction_cache: PredictionCache, min_accuracy: float
) -> str | None:
    labels, class_count = inputs.get_labels(model), inputs.class_counts[model]
    if labels is None:
        return None
    for indices in _iter_growing_samples(inputs.get_stratified_indices()):
        baseline = AccuracySample.measure(model, inputs, prediction_cache, indices)
        chance = _estimate_chance_accuracy(baseline, class_count)
        ceiling = 100 * float((baseline.predictions != ABSTAIN).mean())
        near_chance = chance + min(min_accuracy, CHANCE_MARGIN) / 100 * (ceiling - chance)
        accuracy, low, high = (bound or 0 for bound in estimate_proportion(baseline.correct))
        # On very few images, an accuracy near chance is compatible with a useful model too.
        is_conclusive = high < (chance + 100) / 2
        threshold = max(min_accuracy, near_chance) if min_accuracy else 0
        if not low < threshold <= high:
            break

    message = f"{model.name} has a clean accuracy of {accuracy:.1f}% on {len(indices)} images"
    if is_out_of_range := min(labels) < 0 or max(labels) >= class_count:
        message = (
            f"{model.name} has classes 0 to {class_count - 1}, "
            f"but the labels span {min(labels)} to {max(labels)}"
        )
    elif not min_accuracy:
        return None
    is_failing = is_out_of_range or accuracy < (threshold if is_conclusive else min_accuracy)
    if best := _find_best_alternative(baseline, inputs, prediction_cache, is_failing):
        best_accuracy = best.correct.mean()
        return f"{message}. With {best.change} it would score {best_accuracy:.1%}: {best.remedy}."
    if is_out_of_range:
        return f"{message}. {LIKELY_CAUSES}"
    if is_failing and len(indices) >= MIN_ACCURACY_SAMPLE_COUNT:
        return f"{message}; chance is {chance:.1f}%. {LIKELY_CAUSES}"
    return None


def _iter_growing_samples(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    count = INITIAL_SAMPLE_COUNT
    while count < len(indices):
        yield indices[:count]
        count *= 4
    yield indices


def _estimate_chance_accuracy(baseline: AccuracySample, class_count: int) -> float:
    """Return the accuracy in % of the same predictions if they were unrelated to the images."""
    present_classes = np.unique(baseline.labels)
    # With one class, chance is indistinguishable from a bias for or against it.
    if len(present_classes) == 1:
        return 0
    answer_rate = float((baseline.predictions != ABSTAIN).mean())
    in_range_rate = float(np.isin(baseline.predictions, present_classes).mean())
    return 100 * max(answer_rate / class_count, in_range_rate / len(present_classes))


def _find_best_alternative(
    baseline: AccuracySample, inputs: JobInputs, prediction_cache: PredictionCache, is_failing: bool
) -> Alternative | None:
    """For a model that fails anyway, a majority of correct predictions is sufficient evidence."""
    candidates = [
        alternative
        for alternative in iter_alternatives(baseline, inputs, prediction_cache, is_failing)
        if baseline.is_significantly_below(alternative.correct)
        or (is_failing and alternative.correct.mean() > max(0.5, baseline.correct.mean()))
    ]
    return max(candidates, key=lambda alternative: alternative.correct.sum(), default=None)
