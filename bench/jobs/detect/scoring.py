"""Turn a fitted detector's outputs into per-image records."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bench.common.arrays import Array
from bench.jobs.detect.adaptive import AdaptiveAttackRunner
from bench.jobs.detect.dataset import DetectionDataset
from bench.jobs.detect.fitting import FittedDetector
from bench.jobs.detect.outputs import AttackOutputs, ImageSetOutputs
from bench.results.detection_records import DetectionRecord
from defenses.detectors.base import Examples

UNFITTED = np.array([np.nan])  # The weights if there is no adversarial image to fit them to.


class BenchmarkOutputs(NamedTuple):
    """The outputs of all detectors on all images of a run."""

    clean: ImageSetOutputs
    attacks: list[AttackOutputs]
    controls: dict[str, ImageSetOutputs]
    jpeg_examples: ImageSetOutputs


def score_dataset(
    fitted: FittedDetector,
    dataset: DetectionDataset,
    all_outputs: BenchmarkOutputs,
    adaptive_runner: AdaptiveAttackRunner,
) -> tuple[list[DetectionRecord], Array | None]:
    """Return the records of `fitted` on `dataset`, and its feature weights if it has features.

    Weights are fitted on the fit split in three ways: to all attacks, as in deployment (these are
    returned); to each attack, as in the detectors' papers; and to all but one, which is unseen.
    """
    name, attacks, image_count = fitted.name, all_outputs.attacks, len(dataset.labels)
    clean, jpeg = all_outputs.clean.detectors[name], all_outputs.jpeg_examples.detectors[name]
    outputs = [attack.adversarial.detectors[name] for attack in attacks]
    noises = [attack.noise.detectors[name].values for attack in attacks]
    is_fit = dataset.splits == "fit"
    masks = [attack.success_mask & is_fit for attack in attacks]

    @functools.cache
    def fit_weights(*attack_indices: int) -> Array | None:
        if clean.values.ndim == 1:
            return None
        if not any(masks[index].any() for index in attack_indices):
            return UNFITTED
        noise_rows = [noises[index][masks[index]] for index in attack_indices]
        examples = Examples(
            np.vstack([clean.values[masks[index]] for index in attack_indices]),
            np.vstack([outputs[index].values[masks[index]] for index in attack_indices]),
            np.vstack([jpeg.values[is_fit & dataset.correct_mask], *noise_rows]),
        )
        return fitted.detector.fit_weights(examples)

    def compute_scores(values: Array, attack_indices: Iterable[int]) -> Array:
        weights = fit_weights(*attack_indices)
        if weights is None:
            return values
        if weights is UNFITTED:
            return np.full(image_count, np.nan)
        return fitted.detector.combine_features(values, weights)

    def keep_test_split(scores: Array) -> Array:
        return np.where(dataset.splits == "test", scores, np.nan)

    all_attacks, records = range(len(attacks)), list[DetectionRecord]()
    weights = fit_weights(*all_attacks)
    shared_columns = {
        "clean_score": compute_scores(clean.values, all_attacks),
        "clean_rank": clean.prediction_rank,
        "clean_label_rank": clean.label_rank,
    }
    for control, control_outputs in all_outputs.controls.items():
        values = control_outputs.detectors[name].values
        shared_columns[f"{control}_score"] = compute_scores(values, all_attacks)
    if weights is not UNFITTED:
        clean_scores = shared_columns["clean_score"]
        shared_columns |= adaptive_runner.compute_columns(fitted, weights, clean_scores)
    for index, (attack, output) in enumerate(zip(attacks, outputs, strict=True)):
        # An attack is unseen only if its images from every source are excluded.
        other_attacks = [other for other in all_attacks if attacks[other].name != attack.name]
        columns = {
            "adversarial_score": compute_scores(output.values, all_attacks),
            "noise_score": keep_test_split(compute_scores(noises[index], all_attacks)),
            "clean_own_score": compute_scores(clean.values, [index]),
            "adversarial_own_score": compute_scores(output.values, [index]),
            "clean_unseen_score": compute_scores(clean.values, other_attacks),
            "adversarial_unseen_score": compute_scores(output.values, other_attacks),
            "adversarial_rank": output.prediction_rank,
            "adversarial_label_rank": output.label_rank,
        }
        records += _iter_records(name, dataset, attack, shared_columns | columns)
    return records, weights


def _iter_records(
    detector_name: str, dataset: DetectionDataset, attack: AttackOutputs, columns: dict[str, Array]
) -> Iterator[DetectionRecord]:
    splits, labels = dataset.splits.tolist(), dataset.labels.tolist()
    clean_predictions = dataset.predictions.tolist()
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    for index, row in enumerate(rows):
        image_fields = dataset.samples[index].name, splits[index], labels[index]
        prediction = int(attack.adversarial.predictions[index]) if index in attack.samples else None
        scores: dict[str, Any] = {
            column: None if math.isnan(value) else value
            for column, value in zip(columns, row, strict=True)
        }
        yield DetectionRecord(
            *(detector_name, attack.name, *image_fields, clean_predictions[index], prediction),
            source=attack.source,
            **scores,
        )
