"""`spillover score`."""

import os
from pathlib import Path
from typing import Any, NoReturn

from attacks.budgets import Budget, build_budget
from bench.common.errors import DataError
from bench.common.objects import is_object_reference
from bench.config.schema import ScoreConfig
from bench.jobs.common import BenchmarkRun, validate_output_directory
from bench.jobs.score.audit import AuditedImage, audit_images, clip_to_budget, describe_missing_file
from bench.jobs.score.inputs import load_score_inputs
from bench.jobs.transfer_outputs import publish_transfer_results
from bench.pipeline.devices import choose_device
from bench.pipeline.distortion import LpipsMeter
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.inputs import JobInputs
from bench.pipeline.manifest import build_manifest
from bench.pipeline.predict import PredictionCache
from bench.pipeline.preflight.checks import run_preflight
from bench.pipeline.progress import create_progress_bar
from bench.pipeline.transfer_records import AdversarialSet, predict_adversarial_sets
from bench.reporting.audit import build_audit_note
from bench.reporting.run_result import ScoreResult
from bench.reporting.wandb.logger import WandbRun
from bench.reporting.wandb.metrics import get_cell_metrics
from bench.results.audit import AuditRow
from bench.results.stored_cells import BudgetSpec
from bench.storage.csv_codec import encode_csv
from bench.storage.files import compute_content_key
from bench.storage.store import RunStore
from datamodules.samples import Sample

CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 32, 256


def run_score(config: ScoreConfig) -> ScoreResult:
    """Audit the images `config.adversarial`, score them on the victims, and return the result."""
    run = BenchmarkRun(config, config.out, "score")
    store, device = run.store, choose_device(config.accelerator)
    budget = build_budget(config.norm, config.eps_value)
    directory = Path(config.adversarial).expanduser().resolve()
    validate_output_directory(config.out, str(directory))
    inputs, adversarial_samples = load_score_inputs(config)
    lpips_meter = LpipsMeter(inputs.samples, store, device) if config.lpips else None
    manifest = build_manifest(config, inputs, [], device)
    run_key = compute_content_key(manifest)
    audit_rows, images = audit_images(inputs.samples, adversarial_samples, budget, run_key, device)
    store.add("runs", run_key, manifest)

    key = _compute_images_key(inputs, adversarial_samples, budget)
    images_dir = _get_images_dir(config.adversarial, store)
    if over_budget_count := sum(row.over_budget for row in audit_rows):
        if config.over_budget == "fail":
            _raise_over_budget(audit_rows, budget, store)
        caveat = "over_budget_kept"
        if config.over_budget == "clip":
            caveat, images_dir = "over_budget_clipped", f"images/clipped_{key}"
            images = _clip_images(inputs, images, budget, store, images_dir)
        manifest = manifest | {"caveats": manifest["caveats"] | {caveat: over_budget_count}}

    default_batch_size = CPU_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_BATCH_SIZE
    batch_size = config.batch_size or default_batch_size
    prediction_cache = PredictionCache(store, DistributedContext(device), batch_size)
    run_preflight(inputs, prediction_cache, config.min_clean_accuracy)
    names = {
        "source": inputs.sources[0].name if inputs.sources else "unknown",
        "attack": config.attack or directory.name,
    }
    columns = names | {"svd": False, "svd_layer": "", "images_dir": images_dir}
    adversarial_sets = [_build_adversarial_set(inputs, images, config.targeted, columns, run_key)]
    predict_adversarial_sets(adversarial_sets, inputs, prediction_cache)
    audit_file = {"audit.csv": encode_csv(audit_rows, AuditRow)}
    study = publish_transfer_results(
        adversarial_sets, inputs, prediction_cache, store, manifest, lpips_meter, audit_file
    )
    settings = names | {"data": Path(config.data).name, "norm": budget.norm, "eps": budget.eps}
    wandb_run = WandbRun(names["attack"], key, settings, [get_cell_metrics(study.rows)])
    return ScoreResult(store.output_directory, run.finalize(study, [wandb_run]), [study])


def _compute_images_key(
    inputs: JobInputs, adversarial_samples: dict[int, Sample], budget: Budget
) -> str:
    clean_ids = [inputs.samples[index].id for index in adversarial_samples]
    adversarial_ids = [sample.id for sample in adversarial_samples.values()]
    return compute_content_key([clean_ids + adversarial_ids, budget.norm, budget.eps])


def _get_images_dir(adversarial: str, store: RunStore) -> str:
    if is_object_reference(adversarial):
        return adversarial
    return os.path.relpath(Path(adversarial).expanduser(), store.output_directory)


def _raise_over_budget(audit_rows: list[AuditRow], budget: Budget, store: RunStore) -> NoReturn:
    """Write audit.csv, and raise a DataError that names the images over `budget`."""
    store.replace_output("audit.csv", encode_csv(audit_rows, AuditRow))
    note = build_audit_note(audit_rows, BudgetSpec(budget.norm, budget.eps))
    raise DataError("\n".join(note.lines))


def _clip_images(
    inputs: JobInputs,
    images: dict[int, AuditedImage],
    budget: Budget,
    store: RunStore,
    directory: str,
) -> dict[int, AuditedImage]:
    clipped = {}
    with create_progress_bar("clip", len(images)) as bar:
        for index, image in images.items():
            clipped[index] = clip_to_budget(
                inputs.samples[index], image, budget, store, directory, inputs.png_names[index]
            )
            bar.update()
    return clipped


def _build_adversarial_set(
    inputs: JobInputs,
    images: dict[int, AuditedImage],
    is_targeted: bool,
    columns: dict[str, Any],
    run_key: str,
) -> AdversarialSet:
    """Return one image per clean sample. A sample that `images` lacks is a failed attack."""
    all_images = [
        images.get(index) or describe_missing_file(clean, run_key)
        for index, clean in enumerate(inputs.samples)
    ]
    source = next(iter(inputs.sources), None)
    samples, metadata, filenames = zip(*all_images, strict=True)
    return AdversarialSet(source, is_targeted, columns, samples, metadata, filenames)
