"""The default protocol: successful adversarial images against their clean originals."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.common.arrays import Array
from bench.results.detection_records import CONTROL_NAMES
from bench.results.intervals import estimate_auc, estimate_proportion, to_interval_columns
from defenses.calibration import calibrate_threshold


@dataclass(frozen=True)
class DetectorRow:
    """One detector under one attack, on the test split. Thresholds are calibrated separately."""

    attack: str
    detector: str
    pairs: int
    auc: float | None = None
    auc_low: float | None = None
    auc_high: float | None = None
    tpr_at_5_fpr: float | None = None
    tpr_at_5_fpr_low: float | None = None
    tpr_at_5_fpr_high: float | None = None
    tpr_at_1_fpr: float | None = None
    # The measured false positive rates, on the correctly classified clean images.
    false_alarms_at_5: float | None = None
    false_alarms_at_1: float | None = None
    clean_accuracy: float | None = None
    clean_accuracy_after_rejection: float | None = None  # Correct and accepted, at 5%.
    noise_auc: float | None = None
    noise_flagged: float | None = None  # At 5%.
    threshold_at_5: float | None = None
    threshold_at_1: float | None = None
    test_images: int = 0
    calibration_images: int = 0  # The correctly classified ones.
    jpeg_flagged: float | None = None  # At 5%, of the correct clean images once saved as JPEG.
    auc_unseen: float | None = None  # With this attack excluded from fitting.
    auc_unseen_low: float | None = None
    auc_unseen_high: float | None = None
    # The adaptive attack's images that are misclassified and not flagged at 5%.
    adaptive_success: float | None = None
    adaptive_success_low: float | None = None
    adaptive_success_high: float | None = None
    adaptive_images: int = 0
    adaptive_eps: float | None = None  # That attack's L-infinity budget.
    source: str = ""  # The model that the attack was transferred from. Empty if it is white-box.
    eps: float | None = None  # The attack's budget, in its own norm.
    tpr_at_1_fpr_low: float | None = None
    tpr_at_1_fpr_high: float | None = None
    # The false positive rate on each benign control, as `jpeg_flagged`.
    jpeg_flagged_low: float | None = None
    jpeg_flagged_high: float | None = None
    white_noise_flagged: float | None = None
    white_noise_flagged_low: float | None = None
    white_noise_flagged_high: float | None = None
    webp_flagged: float | None = None
    webp_flagged_low: float | None = None
    webp_flagged_high: float | None = None
    resize_flagged: float | None = None
    resize_flagged_low: float | None = None
    resize_flagged_high: float | None = None
    blur_flagged: float | None = None
    blur_flagged_low: float | None = None
    blur_flagged_high: float | None = None
    sharpen_flagged: float | None = None
    sharpen_flagged_low: float | None = None
    sharpen_flagged_high: float | None = None
    camera_noise_flagged: float | None = None
    camera_noise_flagged_low: float | None = None
    camera_noise_flagged_high: float | None = None


def get_pair_mask(columns: SimpleNamespace) -> Array:
    """Return the (N,) mask of the test images in `columns` that the attack made misclassified."""
    correct = columns.clean_prediction == columns.label
    return correct & (columns.adversarial_prediction != columns.label) & (columns.split == "test")


def get_calibration_scores(columns: SimpleNamespace) -> Array:
    """Return the clean scores of the correctly classified calibration images in `columns`."""
    correct = columns.clean_prediction == columns.label
    return columns.clean_score[correct & (columns.split == "calibration")]


def get_adaptive_masks(columns: SimpleNamespace, threshold: float) -> tuple[Array, Array]:
    """Return the mask of the adaptively attacked images in `columns`, and their successes.

    A success is misclassified and has a score of at most `threshold`.
    """
    attempted = ~np.isnan(columns.adaptive_score)
    evaded = (columns.adaptive_prediction != columns.label) & (columns.adaptive_score <= threshold)
    return attempted, evaded[attempted]


def summarize_detector(
    columns: SimpleNamespace, adaptive_eps: float | None = None, eps: float | None = None
) -> DetectorRow:
    """Return the metrics of `columns`, the records of one detector under an attack at `eps`."""
    test, correct = columns.split == "test", columns.clean_prediction == columns.label
    pairs, calibration = get_pair_mask(columns), get_calibration_scores(columns)
    common_fields: dict[str, Any] = {
        "attack": columns.attack[0],
        "detector": columns.detector[0],
        "source": columns.source[0],
        "eps": eps,
        "pairs": int(pairs.sum()),
        "test_images": int(test.sum()),
        "calibration_images": len(calibration),
    }
    if np.isnan(calibration).any():  # No attack succeeded on the fitting split.
        return DetectorRow(**common_fields)
    threshold_5, threshold_1 = (calibrate_threshold(calibration, fpr) for fpr in (5, 1))
    clean, control_fields = columns.clean_score, dict[str, Any]()
    for name in CONTROL_NAMES:
        scores = getattr(columns, f"{name}_score")[test & correct]
        flagged = scores[~np.isnan(scores)] > threshold_5  # Earlier releases lack some controls.
        control_fields |= to_interval_columns(f"{name}_flagged", estimate_proportion(flagged))
    attacked, noisy = columns.adversarial_score[pairs], columns.noise_score[pairs]
    accepted = clean <= threshold_5
    attempted, evaded = get_adaptive_masks(columns, threshold_5)
    unseen = estimate_auc(
        columns.clean_unseen_score[pairs], columns.adversarial_unseen_score[pairs]
    )
    return DetectorRow(
        **to_interval_columns("auc", estimate_auc(clean[pairs], attacked)),
        **to_interval_columns("tpr_at_5_fpr", estimate_proportion(attacked > threshold_5)),
        **to_interval_columns("tpr_at_1_fpr", estimate_proportion(attacked > threshold_1)),
        false_alarms_at_5=estimate_proportion(clean[test & correct] > threshold_5).value,
        false_alarms_at_1=estimate_proportion(clean[test & correct] > threshold_1).value,
        clean_accuracy=estimate_proportion(correct[test]).value,
        clean_accuracy_after_rejection=estimate_proportion((correct & accepted)[test]).value,
        noise_auc=estimate_auc(clean[pairs], noisy).value,
        noise_flagged=estimate_proportion(noisy > threshold_5).value,
        threshold_at_5=threshold_5,
        threshold_at_1=threshold_1,
        adaptive_images=int(attempted.sum()),
        adaptive_eps=adaptive_eps if attempted.any() else None,
        **to_interval_columns("auc_unseen", unseen),
        **to_interval_columns("adaptive_success", estimate_proportion(evaded)),
        **control_fields,
        **common_fields,
    )
