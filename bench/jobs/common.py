"""The steps with which a benchmark job starts and ends."""

from pathlib import Path

from bench.common.errors import ConfigError
from bench.common.exit_status import PASS
from bench.common.objects import is_object_reference
from bench.config.schema import ScoringConfig
from bench.reporting.wandb.logger import WandbRun, log_runs
from bench.reporting.wandb.summary import build_summary_run
from bench.results.caveats import get_caveat_metrics
from bench.results.expectations import ExpectationChecker
from bench.results.studies import Study
from bench.storage.files import to_bytes
from bench.storage.store import FAILED_MARKER, RunStore
from datamodules.registry import BUILT_IN_DATASETS, EMBEDDED_IMAGE_SUFFIXES


class BenchmarkRun:
    """The store and the expectations of one run of `job`. Construction validates `out`
    and `config.expect`, so it precedes any long computation."""

    def __init__(self, config: ScoringConfig, out: str, job: str, read_only: bool = False) -> None:
        self._config = config
        self._expectation_checker = ExpectationChecker(config.expect, out)
        self.store = RunStore(Path(out).expanduser(), job, read_only)
        validate_output_directory(out, config.data)

    def finalize(self, study: Study, wandb_runs: list[WandbRun]) -> dict[str, bytes]:
        """Log `wandb_runs` and a summary, and check the expectations on the published `study`.
        Return the content of all published files by name."""
        store = self.store
        wandb_runs = [*wandb_runs, build_summary_run(study, self._config.wandb_images)]
        log_runs(self._config, store, [attach_caveats(run, study) for run in wandb_runs])
        outcomes = self._expectation_checker.check([study])
        for name, text in outcomes.files.items():
            store.write(name, text)
            store.published[name] = to_bytes(text)
        marker = f"{store.stored_run_directory}/{FAILED_MARKER}"
        if outcomes.overall == PASS:
            (store.output_directory / marker).unlink(missing_ok=True)
        else:
            store.write(marker, "")
        return store.published


def attach_caveats(wandb_run: WandbRun, study: Study) -> WandbRun:
    """Return `wandb_run` with the counts that qualify the metrics of `study` in each step."""
    metrics = get_caveat_metrics(run.manifest for run in study.runs)
    return wandb_run._replace(steps=[step | metrics for step in wandb_run.steps])


def validate_output_directory(out: str, data: str) -> None:
    """Raise ConfigError if `out` is inside the directory that the images `data` are read from."""
    if data in BUILT_IN_DATASETS or is_object_reference(data):
        return
    path = Path(data).expanduser().resolve()
    is_label_table = path.is_file() and path.suffix.lower() not in EMBEDDED_IMAGE_SUFFIXES
    directory = path.parent if is_label_table else path
    if Path(out).expanduser().resolve().is_relative_to(directory):
        raise ConfigError(
            f"out={out} is inside the data directory {directory}, so the next run would read its "
            "files as data. Set `out` to a path outside it."
        )
