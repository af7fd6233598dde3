"""`spillover evaluate`."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.config.schema import EvaluateConfig
from bench.jobs.common import BenchmarkRun
from bench.jobs.evaluate.cache import EvaluationCache
from bench.jobs.evaluate.plan import Evaluation, load_evaluations
from bench.jobs.evaluate.stage import run_evaluation_stage
from bench.pipeline.examples import get_class_name, get_examples_per_cell, store_example
from bench.pipeline.launch import init_distributed
from bench.pipeline.manifest import build_manifest, compute_plan_key
from bench.pipeline.predict import PredictionCache
from bench.pipeline.preflight.checks import run_preflight
from bench.reporting.chart_images import render_chart
from bench.reporting.evaluation import EvaluationPresenter
from bench.reporting.plots import PLOT_FORMATS
from bench.reporting.run_result import EvaluateResult
from bench.reporting.wandb.logger import WandbRun
from bench.results.evaluation import EvaluationRow
from bench.results.records import EvaluationRecord
from bench.results.runs import RunRecord
from bench.results.studies import EvaluationStudy, build_evaluation_study
from bench.storage.csv_codec import encode_csv
from bench.storage.files import compute_content_key
from bench.storage.layout import MAX_EXAMPLE_COUNT
from bench.storage.store import RunStore
from datamodules.samples import Sample

PREDICTION_BATCH_SIZE = 64


def run_evaluate(config: EvaluateConfig) -> EvaluateResult | None:
    """Evaluate the models of `config`. Return the result on rank 0, and None on the other ranks."""
    run = BenchmarkRun(config, config.out, "evaluate")
    store = run.store
    with init_distributed(config) as distributed:
        with distributed.rank_zero_first():
            inputs, evaluations = load_evaluations(config)
        predictions = PredictionCache(
            store, distributed, config.batch_size or PREDICTION_BATCH_SIZE
        )
        if distributed.is_global_zero:
            run_preflight(inputs, predictions.create_local_cache(), config.min_clean_accuracy)
        manifest = build_manifest(config, inputs, [], distributed.device)
        manifest["evaluations"] = [
            {"model": item.model.name, "key": item.key, "sources": [s.name for s in item.sources]}
            for item in evaluations
        ]
        plan_key = [compute_plan_key(manifest), manifest["evaluations"]]
        distributed.validate_rank_consistency(store, plan_key)
        store.add("runs", compute_content_key(manifest), manifest)
        caches = []
        for evaluation in evaluations:
            labels = inputs.get_labels(evaluation.model) or predictions.predict_classes(
                evaluation.model, inputs.samples, "label"
            )
            caches.append(EvaluationCache(store, evaluation, inputs, labels))
        run_evaluation_stage(caches, store, distributed)
    if not distributed.is_global_zero:
        return None
    study = _publish_results(caches, store, manifest)
    files = run.finalize(study, list(_iter_wandb_runs(evaluations, study.rows)))
    return EvaluateResult(store.output_directory, files, [study])


def _publish_results(
    caches: list[EvaluationCache], store: RunStore, manifest: dict[str, Any]
) -> EvaluationStudy:
    records, examples = list[EvaluationRecord](), list[dict[str, Any]]()
    shown_images: set[str] = set()
    for cache in caches:
        model_records = list(cache.iter_records())
        records += model_records
        count = min(get_examples_per_cell(len(caches)), MAX_EXAMPLE_COUNT - len(examples))
        examples += itertools.islice(
            _store_examples(cache, model_records, store, shown_images), count
        )
    manifest = manifest | {"examples": examples}
    study = build_evaluation_study(
        RunRecord(store.output_directory, store.job, manifest, records, [])
    )
    files = {  # Exact, because six decimals do not identify an eps such as 2/255.
        "records.csv": encode_csv(records, EvaluationRecord, exact=True),
        "results.csv": encode_csv(study.rows, EvaluationRow, exact=True),
    }
    charts = EvaluationPresenter(study).build_charts()
    plots = {
        f"sweep-eps.{file_format}": render_chart(chart, file_format)
        for chart in charts
        for file_format in PLOT_FORMATS
    }
    store.publish(files, manifest, plots)
    return study


def _store_examples(
    cache: EvaluationCache, records: list[EvaluationRecord], store: RunStore, shown_images: set[str]
) -> Iterator[dict[str, Any]]:
    """Store the successes among `records` at the largest budget, as they are requested.
    Images in `shown_images` are skipped, and the stored ones are added to it."""
    samples, model = cache.inputs.samples, cache.evaluation.model
    for index, (clean, record) in enumerate(zip(samples, records[-len(samples) :], strict=True)):
        if record.file and record.fooled_8bit and record.image not in shown_images:
            shown_images.add(record.image)
            digest = cache.entries[index]["digests"][record.file]
            image = Sample(record.file, store.output_directory / record.file, digest, clean.size)
            caption = f"{record.image}: {record.attack} fools {record.model}"
            predictions = record.clean_prediction, record.adversarial_prediction
            names = [get_class_name(cache.inputs, model, index) for index in predictions]
            yield store_example(store, caption, clean, image, names)


def _iter_wandb_runs(
    evaluations: list[Evaluation], rows: list[EvaluationRow]
) -> Iterator[WandbRun]:
    """Yield a run per model, with a step for each budget."""
    for evaluation in evaluations:
        config, model = evaluation.config, evaluation.model
        settings = {name: getattr(config, name) for name in ("norm", "protocol", "seed")} | {
            "model": model.name,
            "model_sha256": model.weights_sha256,
            "data": Path(config.data).name,
        }
        steps = [
            {name: value for name, value in asdict(row).items() if name not in settings}
            for row in rows
            if row.model == model.name
        ]
        yield WandbRun(model.name, evaluation.key, settings, steps)
