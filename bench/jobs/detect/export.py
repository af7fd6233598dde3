"""Write detector.json and the classifier's copy."""

import pkgutil
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bench.common.arrays import Array
from bench.models.hooks import ActivationHook
from bench.models.screen_export import ScreenContext, encode_detector_file
from bench.models.seen_images import SeenImages
from bench.pipeline.inputs import JobInputs
from bench.pipeline.labels import build_label_map
from bench.results.detection_records import DetectionRecord, group_by_detector_and_attack
from bench.results.paired_protocol import get_calibration_scores
from bench.results.paper_protocol import get_categories_and_ranks, is_verifier
from bench.storage.store import RunStore
from defenses.decisions import Costs, find_best_k
from defenses.detectors.base import Detector
from defenses.registry import DETECTOR_CLASSES


def build_detector_entry(
    detector: Detector,
    state_file: str,
    weights: Array | None,
    records: list[DetectionRecord],
    class_count: int,
    application_costs: dict[str, Costs],
) -> dict[str, Any] | None:
    """Return the entry of `detector` in detector.json, calibrated on its `records`, or None if
    there was no adversarial image to fit its feature `weights` to."""
    if weights is not None and np.isnan(weights).any():
        return None
    frames = list(group_by_detector_and_attack(records))
    # In deployment the attack is unknown, so k is chosen for all attacks together.
    categories, ranks = np.hstack(
        [get_categories_and_ranks(frame, "calibration") for frame in frames]
    )
    built_in_names = {pkgutil.resolve_name(path): name for name, path in DETECTOR_CLASSES.items()}
    return {
        "kind": built_in_names.get(type(detector), type(detector).__name__),
        "code": getattr(detector, "code_digest", None),
        "settings": asdict(detector),
        "file": state_file,
        "weights": None if weights is None else weights.tolist(),
        "calibration": sorted(get_calibration_scores(frames[0]).tolist()),
        "applications": {
            name: find_best_k(categories, ranks, class_count, costs)
            for name, costs in application_costs.items()
            if is_verifier(frames[0])
        },
    }


def export_detectors(
    store: RunStore,
    entries: dict[str, Any],
    inputs: JobInputs,
    hooks: list[ActivationHook],
    seen_images: SeenImages,
) -> str:
    """Store a copy of the classifier of `inputs`, and return the content of detector.json with
    the detectors' `entries` by name."""
    model, image_size = inputs.sources[0], inputs.samples[0].size
    context = ScreenContext(model, _resolve_class_names(inputs), image_size, hooks, seen_images)
    return encode_detector_file(context, entries, store.output_directory, store.write)


def _resolve_class_names(inputs: JobInputs) -> list[str]:
    model = inputs.sources[0]
    class_count, listing = inputs.class_counts[model], inputs.listing
    if len(model.class_names) == class_count:
        return model.class_names
    labels = range(len(listing.class_directories))
    items = [replace(listing.items[0], label=label) for label in labels]
    listing = replace(listing, items=items)
    label_map = build_label_map(listing, model, inputs.class_counts, inputs.label_offset)
    names = {label_map(label): listing.class_directories[label] for label in labels}
    return [names.get(index, str(index)) for index in range(class_count)]
