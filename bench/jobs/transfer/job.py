"""`spillover transfer`."""

from bench.config.schema import TransferConfig
from bench.jobs.common import BenchmarkRun
from bench.jobs.transfer.cells import build_attacks, plan_cells
from bench.jobs.transfer.dry_run import estimate_run_time
from bench.jobs.transfer.wandb_runs import build_wandb_runs
from bench.jobs.transfer_outputs import publish_transfer_results
from bench.pipeline.attack import run_attack_stage
from bench.pipeline.distortion import LpipsMeter
from bench.pipeline.held_out import select_held_out
from bench.pipeline.image_cache import CellImageCache
from bench.pipeline.inputs import JobInputs, build_job_inputs, load_models
from bench.pipeline.launch import init_distributed
from bench.pipeline.manifest import build_manifest, compute_plan_key
from bench.pipeline.predict import PredictionCache
from bench.pipeline.preflight.checks import run_preflight
from bench.pipeline.transfer_records import AdversarialSet, predict_adversarial_sets
from bench.reporting.run_result import DryRunResult, TransferResult
from datamodules.datasets import list_data
from datamodules.samples import load_samples


def run_transfer(config: TransferConfig) -> TransferResult | None:
    """Run the grid of `config`. Return its result on rank 0, and None on the other ranks."""
    variants = build_attacks(config)
    run = BenchmarkRun(config, config.out, "transfer", read_only=config.dry_run)
    store = run.store
    with init_distributed(config, single_process=config.dry_run) as distributed:
        device = distributed.device
        with distributed.rank_zero_first():
            inputs = _load_inputs(config)
            targets = {}
            if any(variant.attack.targeted for variant in variants):
                targets = {model: inputs.get_targets(model) for model in inputs.class_counts}
            cells = plan_cells(config, variants, inputs, device)
            lpips_meter = LpipsMeter(inputs.samples, store, device) if config.lpips else None
        batch_size = config.batch_size or max(cell.batch_size for cell in cells)
        prediction_cache = PredictionCache(store, distributed, batch_size)
        if distributed.is_global_zero:
            run_preflight(inputs, prediction_cache.create_local_cache(), config.min_clean_accuracy)
        if config.dry_run:
            sections = estimate_run_time(cells, inputs, store, prediction_cache, device)
            return DryRunResult(store.output_directory, {}, sections=sections)
        manifest = build_manifest(config, inputs, cells, device)
        distributed.validate_rank_consistency(store, compute_plan_key(manifest))
        labels = {
            model: inputs.get_labels(model)
            or prediction_cache.predict_classes(model, inputs.samples, "label")
            for model in inputs.sources
        }
        caches = [
            CellImageCache(store, cell, inputs, labels[cell.source], targets.get(cell.source))
            for cell in cells
        ]
        run_attack_stage(caches, store, distributed, config.batch_size, manifest)
        adversarial_sets = list(map(_build_adversarial_set, caches))
        predict_adversarial_sets(adversarial_sets, inputs, prediction_cache)
    if not distributed.is_global_zero:
        return None
    study = publish_transfer_results(
        adversarial_sets, inputs, prediction_cache, store, manifest, lpips_meter
    )
    files = run.finalize(study, build_wandb_runs(config, cells, study))
    return TransferResult(store.output_directory, files, [study])


def _load_inputs(config: TransferConfig) -> JobInputs:
    listing = list_data(config.data)
    models = load_models(config.sources, config.victims, config.seed[0], config.skip_missing)
    listing, caveats = select_held_out(
        listing, models.unique, config.data, config.limit, config.include_seen
    )
    samples = load_samples(listing.items[: config.limit], config.image_size or listing.side)
    return build_job_inputs(listing, samples, models, config.label_offset, caveats)


def _build_adversarial_set(cache: CellImageCache) -> AdversarialSet:
    cell = cache.cell
    columns = {name: getattr(cell, name) for name in ("svd", "svd_layer", "feature_layer", "sweep")}
    columns |= {"source": cell.source.name, "attack": cell.name, "images_dir": cache.directory}
    filenames = cache.inputs.png_names
    return AdversarialSet(
        cell.source, cell.attack.targeted, columns, cache.list_samples(), cache.metadata, filenames
    )
