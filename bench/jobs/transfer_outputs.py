"""Publish the records and tables that `transfer` and `score` share."""

import itertools
from collections.abc import Iterator
from typing import Any

from bench.config.sweeps import format_cell_label
from bench.pipeline.distortion import LpipsMeter, measure_distortions
from bench.pipeline.examples import MAX_EXAMPLES_PER_CELL, get_class_name, store_example
from bench.pipeline.gradient_check import check_gradient
from bench.pipeline.inputs import JobInputs
from bench.pipeline.predict import PredictionCache
from bench.pipeline.transfer_records import (
    AdversarialSet,
    iter_transfer_records,
)
from bench.reporting.plots import render_sweep_files
from bench.results.records import TransferRecord
from bench.results.runs import RunRecord
from bench.results.studies import TransferStudy, build_transfer_study
from bench.results.transfer import TransferRow
from bench.storage.csv_codec import encode_csv
from bench.storage.layout import MAX_EXAMPLE_COUNT
from bench.storage.store import RunStore


def publish_transfer_results(
    adversarial_sets: list[AdversarialSet],
    inputs: JobInputs,
    prediction_cache: PredictionCache,
    store: RunStore,
    manifest: dict[str, Any],
    lpips_meter: LpipsMeter | None,
    extra_files: dict[str, str] | None = None,
) -> TransferStudy:
    """Write the records, tables and plots of `adversarial_sets`, with `extra_files` and
    `manifest`, and return their study. `prediction_cache` must hold all victims' predictions.
    LPIPS is measured if there is an `lpips_meter`."""
    records_by_set = []
    for adversarial_set in adversarial_sets:
        distortions = measure_distortions(adversarial_set, inputs.samples, lpips_meter)
        records_by_set.append(
            [
                record
                for victim in inputs.victims
                for record in iter_transfer_records(
                    adversarial_set, inputs, victim, prediction_cache, distortions
                )
            ]
        )
    records = list(itertools.chain(*records_by_set))
    examples = list(_store_examples(adversarial_sets, records_by_set, inputs, store))
    manifest = manifest | {"examples": examples}
    study = build_transfer_study(
        [RunRecord(store.output_directory, store.job, manifest, records, [])]
    )
    manifest["gradient_flags"] = _check_sources(study, inputs, store, manifest["config"])
    files = {
        "records.csv": encode_csv(records, TransferRecord),
        "results.csv": encode_csv(study.summary.results, TransferRow),
        "means.csv": encode_csv(study.summary.means, TransferRow),
    }
    store.publish(files | (extra_files or {}), manifest, render_sweep_files(study.summary))
    return study


def _store_examples(
    adversarial_sets: list[AdversarialSet],
    records_by_set: list[list[TransferRecord]],
    inputs: JobInputs,
    store: RunStore,
) -> Iterator[dict[str, Any]]:
    """Store the first images as examples, each from the next attack, at its first sweep point."""
    first_sets: dict[object, tuple[AdversarialSet, list[TransferRecord]]] = {}
    for adversarial_set, records in zip(adversarial_sets, records_by_set, strict=True):
        first_sets.setdefault(records[0].cell[:3], (adversarial_set, records))
    count = min(MAX_EXAMPLE_COUNT, MAX_EXAMPLES_PER_CELL * len(first_sets), len(inputs.samples))
    for index, (adversarial_set, records) in zip(
        range(count), itertools.cycle(first_sets.values())
    ):
        image_records = records[index :: len(inputs.samples)]  # One per victim.
        pairs = zip(image_records, inputs.victims, strict=True)
        record, victim = min(pairs, key=lambda pair: pair[0].white_box)
        caption = (
            f"{record.image}, {format_cell_label(*record.cell[1:])} from {record.source}: fools "
            f"{sum(item.is_fooled for item in image_records)} of {len(image_records)} victims. "
            f"Predictions of {victim.name}."
        )
        predictions = record.clean_prediction, record.adversarial_prediction
        names = [get_class_name(inputs, victim, prediction) for prediction in predictions]
        clean, adversarial = inputs.samples[index], adversarial_set.samples[index]
        yield store_example(store, caption, clean, adversarial, names)


def _check_sources(
    study: TransferStudy, inputs: JobInputs, store: RunStore, config: dict[str, Any]
) -> dict[str, list[str]]:
    """Return the flags of each source whose gradient an expectation may rely on: all if `config`
    has expectations, and else those with a white-box attack that failed on some image."""
    failed_sources = {r.source for r in study.records if r.white_box and not r.is_fooled}
    budgets = list(study.budgets.values())
    return {
        source.name: check_gradient(source, inputs.samples, budgets, store, config)
        for source in inputs.sources
        if config["expect"] or source.name in failed_sources
    }
