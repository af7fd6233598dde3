"""`spillover train`."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.common.digests import compute_file_digest
from bench.common.errors import ConfigError, CorruptRunError
from bench.config.schema import TrainConfig
from bench.jobs.common import validate_output_directory
from bench.jobs.train.fit import fit_model
from bench.jobs.train.inputs import TrainingInputs, load_training_inputs
from bench.jobs.train.module import TrainModule
from bench.jobs.train.verify import verify_saved_accuracy
from bench.models.saving import serialize_classifier
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.launch import init_distributed
from bench.pipeline.provenance import describe_environment
from bench.reporting.run_result import TrainResult
from bench.reporting.wandb.logger import WandbRun, log_runs
from bench.results.training import EpochRow
from bench.storage.csv_codec import encode_csv
from bench.storage.files import compute_content_key, to_bytes
from bench.storage.layout import get_checkpoint_path
from bench.storage.manifest import read_manifest
from bench.storage.store import RunStore

WEIGHTS_FILENAME = "model.safetensors"
# These settings, the initial model and the images make up the key of a training run.
RECIPE_SETTINGS = (
    *("epochs", "batch_size", "lr", "weight_decay", "label_smoothing", "shift", "flip"),
    *("adversarial_eps", "adversarial_steps", "noise_sigma", "seed"),
)


def run_train(config: TrainConfig) -> TrainResult | None:
    """Train the classifier of `config`, unless `config.out` already holds it. Return the result
    on rank 0, and None on the other ranks. The global torch RNG state is restored afterwards."""
    store = RunStore(Path(config.out).expanduser(), "train")
    validate_output_directory(config.out, config.data)
    with init_distributed(config) as distributed:
        device = distributed.device
        accelerators = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(accelerators, device_type=device.type):
            with distributed.rank_zero_first():
                inputs = load_training_inputs(config, distributed.world_size)
            recipe = _build_recipe(config, inputs)
            manifest = describe_environment(config, device)
            manifest |= {"recipe": recipe, "caveats": inputs.caveats}
            distributed.validate_rank_consistency(store, recipe)
            train = partial(_train_and_publish, config, inputs, manifest, store, distributed)
            distributed.run_with_locks(store, [("job", train)])
    return _report_result(config, manifest, store) if distributed.is_global_zero else None


def _build_recipe(config: TrainConfig, inputs: TrainingInputs) -> dict[str, Any]:
    recipe = {name: getattr(config, name) for name in RECIPE_SETTINGS} | {
        "model": inputs.initial_model.origin,
        "input_size": list(inputs.initial_model.model.input_size or ()),
        "data": inputs.data_key,
    }
    if config.include_seen and inputs.caveats.get("seen_images_included"):
        recipe["include_seen"] = True
    return recipe


def _train_and_publish(
    config: TrainConfig,
    inputs: TrainingInputs,
    manifest: dict[str, Any],
    store: RunStore,
    distributed: DistributedContext,
) -> None:
    recipe = manifest["recipe"]
    if distributed.broadcast(distributed.is_global_zero and _is_trained(store, recipe)):
        return
    key = compute_content_key(recipe)
    store.add("runs", key, manifest)
    checkpoint = store.output_directory / get_checkpoint_path(key)
    model, _, has_new_head = inputs.initial_model
    module = TrainModule(model, config, inputs.data, has_new_head)
    fit_model(module, inputs.data, config, distributed, checkpoint)
    if not distributed.is_global_zero:
        return
    files, accuracy = serialize_classifier(module.model), module.history[-1].test_accuracy
    verify_saved_accuracy(files, inputs.data.test, accuracy, distributed.device, checkpoint.parent)
    store.publish(files | {"results.csv": encode_csv(module.history, EpochRow)}, manifest)
    entry = {
        "recipe": recipe,
        "history": [asdict(row) for row in module.history],
        "caveats": inputs.caveats,
        "sha256": compute_file_digest(store.output_directory / WEIGHTS_FILENAME),
    }
    store.add("trained", "all", {key: entry})
    checkpoint.unlink(missing_ok=True)


def _is_trained(store: RunStore, recipe: dict[str, Any]) -> bool:
    """Return whether `store` holds the weights of `recipe`. Raise an error if it holds others,
    which must never be overwritten."""
    directory = store.output_directory
    entries = store.get_table("trained", "all", refresh=True)
    entry = entries.get(compute_content_key(recipe))
    if entries and not entry:
        stored = next(iter(entries.values()))["recipe"]
        changed = [name for name in recipe | stored if stored.get(name) != recipe.get(name)]
        raise ConfigError(
            f"out={directory} holds a classifier trained with different {', '.join(changed)}. "
            f"Choose another `out`; model={directory} continues from its weights."
        )
    weights = directory / WEIGHTS_FILENAME
    if not entry or not weights.exists():
        return False
    if "sha256" in entry and entry["sha256"] != compute_file_digest(weights):
        raise CorruptRunError(f"{weights} is damaged or edited. Delete it to train again.")
    return True


def _report_result(config: TrainConfig, manifest: dict[str, Any], store: RunStore) -> TrainResult:
    """Log the history to W&B and return it. It is read from `store`, because repeating a finished
    run publishes nothing."""
    recipe, model_name = manifest["recipe"], Path(config.model).name
    key = compute_content_key(recipe)
    entry = store.get_table("trained", "all")[key]
    steps = [row | entry.get("caveats", {}) for row in entry["history"]]
    settings = recipe | {"model": model_name, "data": Path(config.data).name}
    log_runs(config, store, [WandbRun(model_name, key, settings, steps)])
    results = encode_csv([EpochRow(**row) for row in entry["history"]], EpochRow)
    manifest = read_manifest(store.output_directory) or manifest
    files = {"results.csv": to_bytes(results), "run.json": to_bytes(json.dumps(manifest))}
    return TrainResult(store.output_directory, files)
