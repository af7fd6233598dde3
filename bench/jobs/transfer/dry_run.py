"""Estimate the remaining time of a transfer grid by timing one batch per model."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial

import torch

import attacks
from attacks.core.images import to_float
from attacks.foreign.attack import ForeignAttack
from bench.models.channels import to_attack_pixels
from bench.models.defended_predictor import create_predictor
from bench.pipeline.cells import Cell
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.image_cache import CellImageCache
from bench.pipeline.inputs import JobInputs
from bench.pipeline.predict import PredictionCache
from bench.pipeline.prediction_key import get_prediction_key
from bench.pipeline.timing import measure_seconds
from bench.reporting.document import Note, Section, Table
from bench.results.caveats import format_caveats
from bench.storage.store import RunStore


def estimate_run_time(
    cells: list[Cell],
    inputs: JobInputs,
    store: RunStore,
    prediction_cache: PredictionCache,
    device: torch.device,
) -> list[Section]:
    """Return tables of the images that `store` lacks for `cells`, and of the time that attacking
    and scoring them takes on `device`."""
    batch_size = min(len(inputs.samples), cells[0].chunk_size)
    batch = inputs.samples[0].read().expand(batch_size, -1, -1, -1).to(device)
    caches = [_scan_cell(cell, inputs, store, prediction_cache, device) for cell in cells]
    attack_table, attack_seconds = _estimate_attack_time(caches, batch)
    scoring_table, scoring_seconds = _estimate_scoring_time(caches, inputs, prediction_cache, batch)
    duration = _format_duration(attack_seconds + scoring_seconds)
    lines = [f"Not run: {reason}" for reason in inputs.not_run.values()]
    lines += format_caveats([{"caveats": +Counter(inputs.caveats)}])
    lines.append(f"Estimated time on one device: {duration}. Nothing was written.")
    return [attack_table, scoring_table, Note(lines, wrap=False)]


def _scan_cell(
    cell: Cell,
    inputs: JobInputs,
    store: RunStore,
    prediction_cache: PredictionCache,
    device: torch.device,
) -> CellImageCache:
    predictions = prediction_cache.get_table(cell.source)
    labels = inputs.get_labels(cell.source) or [
        predictions.get(get_prediction_key(cell.source, sample), -1) for sample in inputs.samples
    ]
    targets = inputs.get_targets(cell.source) if cell.attack.targeted else None
    cache = CellImageCache(store, cell, inputs, labels, targets)
    cache.find_stored_images(DistributedContext(device))
    return cache


def _estimate_attack_time(caches: list[CellImageCache], batch: torch.Tensor) -> tuple[Table, float]:
    rows = [["source", "attack", "SVD layer", "gradients per image", "to craft", "time"]]
    seconds_per_gradient: dict[tuple[str, bool], float] = {}
    total_seconds = 0.0
    for cache in caches:
        cell, missing_count = cache.cell, len(cache.missing)
        key = cell.source.name, cell.svd
        gradients: int | str = cell.attack.gradients
        if isinstance(cell.attack, ForeignAttack):
            gradients, image_seconds = (
                _measure_foreign_call(cache, batch.device) if missing_count else ("-", 0)
            )
        else:
            if missing_count and key not in seconds_per_gradient:
                seconds_per_gradient[key] = _measure_gradient_seconds(cell, batch)
            image_seconds = cell.attack.gradients * seconds_per_gradient.get(key, 0)
        seconds = missing_count * image_seconds
        names = [cell.source.name, f"{cell.name} {cell.sweep}".rstrip(), cell.svd_layer or "-"]
        counts = [str(gradients), f"{missing_count} of {len(cache.labels)}"]
        rows.append([*names, *counts, _format_duration(seconds)])
        total_seconds += seconds
    return Table("Crafting", rows), total_seconds


def _estimate_scoring_time(
    caches: list[CellImageCache],
    inputs: JobInputs,
    prediction_cache: PredictionCache,
    batch: torch.Tensor,
) -> tuple[Table, float]:
    missing_count = sum(len(cache.missing) for cache in caches)
    samples = inputs.samples + [sample for cache in caches for sample in cache.list_samples()]
    rows, total_seconds = [["victim", "to score", "time"]], 0.0
    for victim in inputs.victims:
        keys = {get_prediction_key(victim, sample) for sample in samples}
        unscored_count = missing_count + len(keys - prediction_cache.get_table(victim).keys())
        seconds = 0.0
        if unscored_count:
            predict = partial(create_predictor(victim.to(batch.device)).predict_classes, batch)
            seconds = unscored_count * _measure_after_warmup(predict) / len(batch)
            victim.cpu()
        rows.append([victim.name, str(unscored_count), _format_duration(seconds)])
        total_seconds += seconds
    return Table("Scoring", rows), total_seconds


def _measure_gradient_seconds(cell: Cell, batch: torch.Tensor) -> float:
    """Return the seconds per image of one gradient of the source of `cell`."""
    settings = {key: getattr(cell.attack, key) for key in ("input_size", "precision", "chunk_size")}
    rule = attacks.Sign(attacks.Gradient())
    attack = attacks.Attack(rule, steps=1, svd=cell.attack.fusion, **settings)
    source, labels = cell.source.to(batch.device), torch.zeros(len(batch), dtype=torch.long)
    run_attack = partial(attack.run, source.attack_module, to_float(batch), labels)
    seconds = _measure_after_warmup(run_attack)
    source.cpu()
    return seconds / len(batch)


def _measure_foreign_call(cache: CellImageCache, device: torch.device) -> tuple[int, float]:
    """Return the gradients and the seconds per image of one call of the cell's foreign loop."""
    attack, source = replace(cache.cell.attack), cache.cell.source.to(device)
    images = cache.inputs.samples[0].read().expand(attack.images_per_call, -1, -1, -1)
    pixels = to_attack_pixels(images.to(device), source.channel_count)
    labels = [max(cache.labels[0], 0)] * len(images)  # It is -1 before the first prediction.
    targets = cache.targets and cache.targets[:1] * len(images)
    attack.prepare(source.attack_module, pixels)
    run_attack = partial(attack.run, source.attack_module, pixels, labels, targets=targets)
    seconds, result = measure_seconds(run_attack)
    source.cpu()
    return result.gradients, seconds / len(images)


def _measure_after_warmup(function: Callable[[], object]) -> float:
    measure_seconds(function)  # The first call includes the model's optimization.
    return measure_seconds(function)[0]


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
