"""Load the models and images of a finished transfer run, and verify them against its records."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.errors import ConfigError, CorruptRunError, DataError
from bench.common.objects import is_object_reference
from bench.config.schema import AnalyzeConfig
from bench.models.classifier import Classifier
from bench.models.spec import parse_model
from bench.models.user_code import is_user_code_reference
from bench.pipeline.inputs import JobInputs, LoadedModels, build_job_inputs, load_models
from bench.pipeline.manifest import compute_data_key
from bench.results.analysis import CellId
from bench.results.records import TransferRecord
from bench.results.runs import RunRecord, read_runs
from bench.storage.files import compute_content_key
from bench.storage.store import read_job_name
from datamodules.datasets import list_data
from datamodules.discovery import Item
from datamodules.samples import Sample, load_samples

log = logging.getLogger(__name__)


class TransferRun(NamedTuple):
    clean_samples: list[Sample]
    png_names: list[str]
    cells_by_source: dict[Classifier, dict[CellId, list[Sample]]]
    victims: list[Classifier]


def load_transfer_run(config: AnalyzeConfig) -> TransferRun:
    """Return the models of `config.run`, and its first `config.limit` images in every cell."""
    run = _read_transfer_run(Path(config.run).expanduser())
    models = _load_run_models(config, run)
    inputs = _load_run_inputs(config, run, models)
    clean_samples = inputs.samples[: config.limit]
    cells_by_source = {
        source: {
            cell: _load_adversarial_samples(run.directory, records, clean_samples)
            for cell, records in _group_source_records(run, source).items()
        }
        for source in models.sources
    }
    return TransferRun(clean_samples, inputs.png_names, cells_by_source, models.victims)


def _read_transfer_run(directory: Path) -> RunRecord:
    job = read_job_name(directory)
    if not job or not (directory / "run.json").is_file():
        raise ConfigError(f"run={directory} holds no finished run of `spillover transfer`.")
    if job != "transfer":
        raise ConfigError(f"run={directory} holds a run of `{job}`; expected one of `transfer`.")
    return read_runs(directory)[0]


def _load_run_models(config: AnalyzeConfig, run: RunRecord) -> LoadedModels:
    sources = config.sources or _select_loadable_models(run, "sources")
    if not sources:
        raise ConfigError(
            f"run={run.directory} has no source that can be loaded from its records. Pass one of "
            "its sources, other than an ensemble, as sources=[...]."
        )
    models = load_models(sources, config.victims or _select_loadable_models(run, "victims"))
    for model in models.sources + models.victims:
        if not model.spec.is_plain:
            raise ConfigError(
                f"{model.name} is a defence or an ensemble; `analyze` needs single, undefended "
                "models in sources and victims."
            )
    return models


def _select_loadable_models(run: RunRecord, setting: str) -> list[Any]:
    """Return the plain models in the `setting` of `run`, except for Python files and objects.

    A run directory alone must never cause a file to be executed, and it does not store objects.
    """
    loaded_names = {model["name"] for model in run.manifest["models"]}
    entries = []
    for entry in run.manifest["config"][setting]:
        spec = parse_model(entry)
        if spec.name not in loaded_names or not spec.is_plain:
            continue
        if is_user_code_reference(spec.model):
            origin = "object" if is_object_reference(spec.model) else "file"
            log.warning("Skipping %s, a Python %s. Pass it in %s.", spec.name, origin, setting)
        else:
            entries.append(entry)
    return entries


def _load_run_inputs(config: AnalyzeConfig, run: RunRecord, models: LoadedModels) -> JobInputs:
    settings = run.manifest["config"]
    if not config.data and is_object_reference(settings["data"]):
        raise ConfigError(
            f"The data of run={run.directory} was a Python object. Pass it again from Python, as "
            "in run_analyze(run=..., data=(images, labels))."
        )
    data = config.data or settings["data"]
    listing = list_data(data)
    # By name, because the run may have excluded images that its victims were fitted on.
    image_names = {record.image for record in run.records}
    listing = replace(listing, items=[item for item in listing.items if item.name in image_names])
    if samples := load_samples(listing.items, settings["image_size"] or listing.side):
        inputs = build_job_inputs(listing, samples, models, settings["label_offset"], {})
        if compute_data_key(inputs) == run.manifest["data"]["key"]:
            return inputs
    raise DataError(f"data={data} no longer holds the images and labels of run={run.directory}.")


def _group_source_records(
    run: RunRecord, source: Classifier
) -> dict[CellId, dict[str, TransferRecord]]:
    """Return the records of the run's source that has the key of `source`, by cell and image."""
    # Release 0.6.0 stored the second key.
    source_keys = source.key, compute_content_key(source.loaded_facts)
    stored_keys = {model["name"]: model["key"] for model in run.manifest["models"]}
    names = dict.fromkeys(record.source for record in run.records)
    source_name = next((name for name in names if stored_keys.get(name) in source_keys), None)
    if source_name is None:
        raise ConfigError(f"{source.name} differs from the run's sources: {', '.join(names)}.")
    cells: dict[CellId, dict[str, TransferRecord]] = defaultdict(dict)
    for record in run.records:
        if record.source == source_name:
            cells[CellId(record.attack, record.svd, record.sweep)][record.image] = record
    return cells


def _load_adversarial_samples(
    directory: Path, records: dict[str, TransferRecord], clean_samples: list[Sample]
) -> list[Sample]:
    """Return the stored adversarial image of each of `clean_samples`, verified by its digest."""
    remedy = "Run `spillover transfer` again."
    items = []
    for sample in clean_samples:
        if sample.name not in records:
            raise CorruptRunError(f"run={directory} has no record of {sample.name}. {remedy}")
        path = f"{records[sample.name].images_dir}/{records[sample.name].file}"
        items.append(Item(path, directory / path, None))
    samples = load_samples(items)
    for sample, clean_sample in zip(samples, clean_samples, strict=True):
        if sample.id != records[clean_sample.name].sha256:
            raise CorruptRunError(f"{sample.source} has changed since it was recorded. {remedy}")
    return samples
