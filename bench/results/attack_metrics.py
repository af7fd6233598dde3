"""The verifier paper's Tables 1 and 3: the effect of an attack on a model."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from bench.results.intervals import estimate_proportion


@dataclass(frozen=True)
class AttackRow:
    """One attack against one model. Rates are in %."""

    attack: str
    model: str
    white_box: bool
    images: int
    attacked: int
    clean_accuracy: float | None
    accuracy: float | None
    success_rate: float | None  # Of all images, as in the paper's FGSM result: 100 - accuracy.
    success_rate_correct: float | None  # Of the attacked images that were classified correctly.
    success_rate_correct_low: float | None
    success_rate_correct_high: float | None
    median_l2: float | None  # Of those successes, as stored.
    linf_levels: int
    gradients: float  # Per attacked image.
    seconds: float
    dead_gradients: int
    source: str = ""  # The model that the attack ran on. Empty if that is the classifier.


def summarize_attack(columns: SimpleNamespace) -> AttackRow:
    """Return the metrics of `columns`, the records of one attack and one model."""
    attacked, correct = ~np.isnan(columns.l2), columns.clean_prediction == columns.label
    fooled = columns.adversarial_prediction != columns.label
    success_distances = columns.l2[attacked & correct & fooled]
    success, low, high = estimate_proportion(fooled[attacked & correct])
    return AttackRow(
        attack=columns.attack[0],
        model=columns.model[0],
        white_box=bool(columns.white_box[0]),
        images=len(columns.image),
        attacked=int(attacked.sum()),
        clean_accuracy=estimate_proportion(correct).value,
        accuracy=estimate_proportion(~fooled).value,
        success_rate=estimate_proportion(fooled).value,
        success_rate_correct=success,
        success_rate_correct_low=low,
        success_rate_correct_high=high,
        median_l2=float(np.median(success_distances)) if len(success_distances) else None,
        linf_levels=int(np.nanmax(columns.linf_levels)),
        gradients=float(np.nanmean(columns.gradients)),
        seconds=float(np.nansum(columns.seconds)),
        dead_gradients=int(np.nansum(columns.dead_gradient)),
        source=columns.source[0],
    )
