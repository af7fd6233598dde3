"""The W&B runs of a detection benchmark."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.config.schema import DetectConfig
from bench.models.classifier import Classifier
from bench.reporting.wandb.logger import WandbRun
from bench.results.detection import DetectionTables
from bench.results.detection_records import format_attack_label
from defenses.detectors.base import Detector


def build_wandb_runs(
    config: DetectConfig, model: Classifier, detectors: dict[str, Detector], tables: DetectionTables
) -> list[WandbRun]:
    """Return one run for the attacks on `model` and one per detector, from `tables`."""
    settings = {
        "classifier": Path(model.name).name,
        "classifier_sha256": model.weights_sha256,
        "data": Path(config.data).name,
        "seed": config.seed,
    }
    attack_rows = [row for row in tables.attacks if row.model == model.name]
    return [WandbRun("attacks", model.key, settings, [_collect_metrics(attack_rows)])] + [
        WandbRun(
            name,
            model.key,
            settings | {"detector": name} | asdict(detector),
            [_collect_metrics([row for row in tables.results if row.detector == name])],
        )
        for name, detector in detectors.items()
    ]


def _collect_metrics(rows: list[Any]) -> dict[str, float]:
    return {
        f"{column}/{format_attack_label(row.attack, row.source)}": value
        for row in rows
        for column, value in asdict(row).items()
        if isinstance(value, int | float) and not isinstance(value, bool)
    }
