"""Log runs to Weights & Biases. Nothing is sent over the network unless `wandb=online`."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from bench.config.schema import WandbConfig
from bench.reporting.wandb.redaction import redact_paths
from bench.storage.files import compute_content_key
from bench.storage.store import RunStore

log = logging.getLogger(__name__)

# A sweep agent sets these for its trial. They would merge all cells into one run.
TRIAL_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")
# W&B inspects the machine for each of these that is unset, before it reads init()'s settings.
PRIVACY_VARIABLES = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_HOST": "",
    "WANDB_PROGRAM": "spillover",  # Otherwise the script's absolute path.
    "WANDB_DOCKER": "",  # Otherwise it queries the Kubernetes API for the image, even offline.
    "WANDB_SAGEMAKER_DISABLE": "true",  # Otherwise the host name becomes part of the run id.
}
RUN_SETTINGS = {
    "console": "off",
    "symlink": False,  # The links would point at deleted debug logs.
    "disable_git": True,
    "save_code": False,
    "x_save_requirements": False,
    # Its machine probes query cloud metadata servers, even offline.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
}


class WandbRun(NamedTuple):
    """The content of one W&B run."""

    name: str
    key: str
    config: dict[str, Any]
    steps: list[dict[str, Any]]  # The metrics of each step.
    build_panels: Callable[[Any], dict[str, Any]] | None = None  # Takes the wandb module.


def log_runs(config: WandbConfig, store: RunStore, runs: list[WandbRun]) -> None:
    """Log each of `runs` that `store` does not list as logged with the same metrics.

    Under a sweep agent the last run is the trial, which is always logged. Any failure is only a
    warning, because the results are already stored.
    """
    if config.wandb == "disabled":
        return
    sweep_id = os.environ.get("WANDB_SWEEP_ID")
    try:
        if sweep_id:  # First, since the agent is waiting for it.
            *runs, trial_run = runs
            with _open_wandb(config, store, is_trial=True) as wandb:
                _log_run(wandb, config, store, trial_run, sweep_id)
        with store.acquire_any_lock("wandb"):
            logged_runs = store.get_table("wandb", config.wandb, refresh=True)
            key_prefix = [config.wandb_project, sweep_id] if sweep_id else [config.wandb_project]
            runs_by_key = {
                compute_content_key([*key_prefix, run.key, run.config, *run.steps]): run
                for run in runs
            }
            if new_runs := {key: run for key, run in runs_by_key.items() if key not in logged_runs}:
                with _open_wandb(config, store, is_trial=False) as wandb:
                    for key, run in new_runs.items():
                        run_id = _log_run(wandb, config, store, run, sweep_id)
                        store.add("wandb", config.wandb, {key: run_id})
    except Exception as error:
        log.warning("W&B failed, but the results are stored; run again to log them. %s", error)


def _log_run(
    wandb: Any, config: WandbConfig, store: RunStore, run: WandbRun, sweep_id: str | None
) -> str:
    """Log `run`, and return its W&B id."""
    with wandb.init(
        project=(sweep_id and os.environ.get("WANDB_PROJECT")) or config.wandb_project,
        group=sweep_id or store.output_directory.resolve().name,
        job_type="summary" if run.build_panels else store.job,
        name=redact_paths(run.name),
        config=redact_paths(run.config),
        settings=wandb.Settings(
            mode=config.wandb, silent=config.wandb == "offline", **RUN_SETTINGS
        ),
    ) as active_run:
        for metrics in run.steps:
            active_run.log(redact_paths(metrics))
        if run.build_panels:
            active_run.log(run.build_panels(wandb))
    # The debug logs contain absolute paths. Those of a failed run are kept for diagnosis.
    shutil.rmtree(active_run.settings.log_dir, ignore_errors=True)
    return active_run.id


@contextmanager
def _open_wandb(config: WandbConfig, store: RunStore, is_trial: bool) -> Iterator[Any]:
    """Yield the wandb module with its environment variables set, and restore them on exit."""
    # W&B's service process and its error reporter read the environment, not init()'s arguments.
    original_environment = dict(os.environ)
    service_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # For its log.
    os.environ.update(
        PRIVACY_VARIABLES,
        WANDB_MODE=config.wandb,
        WANDB_DIR=str(store.output_directory.resolve()),
        WANDB_CACHE_DIR=service_directory.name,
        WANDB_DATA_DIR=service_directory.name,
    )
    if not is_trial:
        for name in TRIAL_VARIABLES:
            os.environ.pop(name, None)
    try:
        import wandb  # Only after the variables are set, also on a Python without lazy imports.

        try:
            yield wandb
        finally:
            wandb.teardown()
    finally:
        os.environ.clear()
        os.environ.update(original_environment)
        service_directory.cleanup()
