"""Build the manifest (run.json): a run's settings, images, models and cells."""

from typing import Any

import torch

from bench.config.schema import ScoringConfig
from bench.pipeline.cells import Cell, serialize_component
from bench.pipeline.inputs import JobInputs
from bench.pipeline.provenance import describe_environment
from bench.storage.files import compute_content_key


def build_manifest(
    config: ScoringConfig, inputs: JobInputs, cells: list[Cell], device: torch.device
) -> dict[str, Any]:
    """Return the content of run.json for `cells` run on `inputs` and `device`."""
    return describe_environment(config, device) | {
        "data": {"images": len(inputs.samples), "key": compute_data_key(inputs)},
        "models": [
            {"name": model.name, "key": model.key, "classes": class_count, **model.facts}
            for model, class_count in inputs.class_counts.items()
        ],
        "not_run": inputs.not_run,
        "caveats": {name: count for name, count in inputs.caveats.items() if count},
        "cells": [
            {
                "source": cell.source.name,
                "attack": cell.name,
                "sweep": cell.sweep,
                "key": cell.key,
                "settings": serialize_component(cell.attack),
            }
            for cell in cells
        ],
    }


def compute_plan_key(manifest: dict[str, Any]) -> str:
    """Return a key of the data, models, cells and batch size in `manifest`, to compare ranks."""
    keys = [entry["key"] for entry in (manifest["data"], *manifest["models"], *manifest["cells"])]
    return compute_content_key([keys, manifest["config"]["batch_size"]])


def compute_data_key(inputs: JobInputs) -> str:
    """Return a key of the images and labels of `inputs`, independent of label offsets."""
    model = next(iter(inputs.class_counts))
    labels, offset = inputs.get_labels(model), inputs.label_offset + model.spec.label_offset
    base_labels = labels and [label - offset for label in labels]
    return compute_content_key([[sample.id for sample in inputs.samples], base_labels])
