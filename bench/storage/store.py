"""The store of a run directory: append-only key-value tables, with one file per addition.

Each file is named by its content, so that a damaged one is detected and its entries are recomputed.
"""

import gzip
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from bench.common.errors import ConfigError, CorruptRunError
from bench.storage.arrays import Arrays, read_arrays, to_npz
from bench.storage.files import compute_content_key, compute_sha256, to_bytes, write_atomically
from bench.storage.history import (
    archive_files,
    archive_outputs,
    choose_plot_name,
    differs_from_file,
    list_generated_plots,
)
from bench.storage.layout import (
    MANIFEST_FILENAME,
    STORED_RUNS_DIRECTORY,
    get_lock_path,
    get_table_directory,
)
from bench.storage.locks import try_acquire_lock
from bench.storage.migrations import migrate_job_name
from bench.storage.validation import decode_json_object

log = logging.getLogger(__name__)

RUN_FORMAT = 1
FORMAT_MARKER, JOB_MARKER = "spillover-format", "spillover-job"
FAILED_MARKER = "expectations-failed"  # In the directory of a stored run.
EXPECTATIONS_FILENAME = "expectations.csv"
RECORD_FILES = ("records.csv", "images.csv")  # With run.json, all that a report needs.
COMMON_OUTPUTS = ("results.csv", "means.csv", "records.csv", "config.yaml", "run.json", "store")
JOB_OUTPUT_FILES = {
    "transfer": (EXPECTATIONS_FILENAME,),
    "evaluate": (EXPECTATIONS_FILENAME,),
    "report": (
        EXPECTATIONS_FILENAME,
        *("report.html", "report.md", "report.tex", "transfer.csv", "detection.csv"),
        "evaluation.csv",
    ),
    "score": (EXPECTATIONS_FILENAME, "audit.csv"),
    "analyze": ("eigen-cam",),
    "train": ("config.json", "model.safetensors"),
    "detect": (
        *("attacks.csv", "images.csv", "paper.csv", "decisions.csv", "top_k.csv", "detector.json"),
        EXPECTATIONS_FILENAME,
    ),
}
LOCK_POLL_INTERVAL_SECONDS = 0.2
LOCK_POLLS_BEFORE_LOGGING = 5


class RunStore:
    """Reads and writes the run directory `output_directory` for `job`.

    With `read_only`, additions are kept in memory and nothing is written.

    Raises:
        ConfigError: The directory belongs to another job, or `job` would overwrite a user's file.
    """

    def __init__(self, output_directory: Path, job: str, read_only: bool = False) -> None:
        self.output_directory = output_directory
        self.job = job
        self.stored_run_directory: str | None = None  # Where `publish` stored the records.
        self.published: dict[str, bytes] = {}  # The files that `publish` wrote, by name.
        self._read_only = read_only
        self._tables: dict[tuple[str, str], dict[str, Any]] = {}
        self._loaded_paths: set[Path] = set()
        _validate_ownership(output_directory, job)

    def get_table(self, table_name: str, key: str, refresh: bool = False) -> dict[str, Any]:
        """Return the entries `key` of `table_name`. `refresh` loads other processes' additions."""
        if refresh or (table_name, key) not in self._tables:
            entries = self._tables.setdefault((table_name, key), {})
            directory = self.output_directory / get_table_directory(table_name, key)
            paths = set(directory.glob("[!.]*.json"))
            for path in sorted(paths - self._loaded_paths):
                entries |= _read_entries(path)
            self._loaded_paths |= paths
        return self._tables[table_name, key]

    def add(self, table_name: str, key: str, entries: dict[str, Any]) -> None:
        """Add the JSON values `entries` to the entries `key` of `table_name`."""
        self.get_table(table_name, key).update(entries)
        name = f"{get_table_directory(table_name, key)}/{compute_content_key(entries)}.json"
        self.write(name, json.dumps(entries))
        self._loaded_paths.add(self.output_directory / name)

    @contextmanager
    def acquire_any_lock(self, *names: str) -> Iterator[int]:
        """Hold the first of the locks `names` that becomes free, and yield its index."""
        if self._read_only:
            yield 0
            return
        self._write_markers()
        for poll_count in itertools.count(1):
            for index, name in enumerate(names):
                if lock := try_acquire_lock(self.output_directory / get_lock_path(name)):
                    try:
                        yield index
                    finally:
                        lock.release()
                    return
            if poll_count == LOCK_POLLS_BEFORE_LOGGING:
                log.info("Waiting for another process that uses %s.", self.output_directory)
            time.sleep(LOCK_POLL_INTERVAL_SECONDS)

    def check_locking(self) -> None:
        """Raise OSError now, before any long computation, if the file system has no locks."""
        with self.acquire_any_lock("outputs"):
            pass

    def get_or_create_arrays(
        self, name: str, compute: Callable[[], Arrays], compress: bool = False
    ) -> Arrays:
        """Return the arrays in the file `name`. If it is missing or damaged, store `compute()`."""
        if (self.output_directory / name).exists():
            try:
                return read_arrays(self.output_directory / name)
            except CorruptRunError as error:
                log.warning("%s It is recomputed.", error)
        arrays = compute()
        self.write(name, to_npz(arrays, compress))
        return arrays

    def publish(
        self,
        files: Mapping[str, bytes | str],
        manifest: dict[str, Any],
        plots: Mapping[str, bytes] | None = None,
    ) -> None:
        """Write a run's `files` and `plots`, and last its `manifest` as run.json.

        The files that these replace go to history/. Records are also kept in store/commands.
        run.json lists the plots, which are renamed if a user's file has the same name.
        """
        directory = self.output_directory
        outputs = {name: to_bytes(content) for name, content in files.items()}
        records = {name: outputs[name] for name in RECORD_FILES if name in outputs}
        digests = {name: compute_sha256(content) for name, content in records.items()}
        with self.acquire_any_lock("outputs"):
            stale_files = list_generated_plots(directory)
            named_plots = {
                choose_plot_name(directory, name, content, stale_files): content
                for name, content in (plots or {}).items()
            }
            if plots is not None or records:
                manifest = manifest | {"plots": list(named_plots)}
            if records:
                manifest = json.loads(json.dumps(manifest)) | {"records": digests}
                manifest["check"] = compute_content_key(manifest)
            outputs |= named_plots
            outputs["config.yaml"] = to_bytes(yaml.safe_dump(manifest["config"], sort_keys=False))
            outputs[MANIFEST_FILENAME] = to_bytes(json.dumps(manifest, indent=2))
            if records:
                self._store_run(compute_content_key(digests), records, outputs[MANIFEST_FILENAME])
            if EXPECTATIONS_FILENAME in JOB_OUTPUT_FILES.get(self.job, ()):
                stale_files.add(EXPECTATIONS_FILENAME)
            if any(differs_from_file(directory / name, outputs[name]) for name in outputs):
                archive_outputs(directory, {*outputs, *stale_files})
            for name in stale_files:
                (directory / name).unlink(missing_ok=True)
            for name, content in outputs.items():
                self.write(name, content)
        self.published = outputs

    def replace_output(self, name: str, content: bytes | str) -> None:
        """Write the output file `name` of an unfinished run, and archive the previous one."""
        if differs_from_file(self.output_directory / name, to_bytes(content)):
            archive_files(self.output_directory, [name])
        self.write(name, content)

    def write(self, name: str, content: bytes | str) -> None:
        """Write `content` atomically to the path `name`, relative to the run directory."""
        if not self._read_only:
            self._write_markers()
            write_atomically(self.output_directory / name, content)

    def _store_run(self, key: str, records: dict[str, bytes], manifest: bytes) -> None:
        self.stored_run_directory = directory = f"{STORED_RUNS_DIRECTORY}/{key}"
        for name, content in records.items():
            self.write(f"{directory}/{name}.gz", gzip.compress(content, 1, mtime=0))
        self.write(f"{directory}/{MANIFEST_FILENAME}", manifest)

    def _write_markers(self) -> None:
        if not (self.output_directory / FORMAT_MARKER).exists():
            write_atomically(self.output_directory / JOB_MARKER, f"{self.job}\n")
            write_atomically(self.output_directory / FORMAT_MARKER, f"{RUN_FORMAT}\n")


def read_job_name(directory: Path) -> str | None:
    """Return the job that owns `directory`, or None if that is not a run directory."""
    format_path, job_path = directory / FORMAT_MARKER, directory / JOB_MARKER
    if not format_path.is_file():
        return None
    version = format_path.read_text(errors="replace").strip()
    if version != str(RUN_FORMAT):
        raise CorruptRunError(
            f"{format_path} contains {version[:20]!r}, but this release reads format {RUN_FORMAT}."
        )
    job = job_path.read_text(errors="replace").strip() if job_path.exists() else ""
    return migrate_job_name(job)


def _validate_ownership(directory: Path, job: str) -> None:
    if directory.exists() and not directory.is_dir():
        raise ConfigError(f"out={directory} is a file, not a directory.")
    # Listed before the marker is read, because another process may be about to write both.
    outputs = (*COMMON_OUTPUTS, *JOB_OUTPUT_FILES.get(job, ()))
    existing = [name for name in outputs if (directory / name).exists()]
    owner = read_job_name(directory)
    if owner and owner != job:
        raise ConfigError(
            f"{directory} holds a run of `{owner}`, not of `{job}`. Choose another `out`."
        )
    if existing and not owner:
        raise ConfigError(
            f"out={directory} is not a run directory, and its {existing[0]} would be overwritten. "
            "Choose another `out`."
        )


def _read_entries(path: Path) -> dict[str, Any]:
    with suppress(CorruptRunError):
        entries = decode_json_object(path.read_bytes())
        if compute_content_key(entries) == path.stem:
            return entries
    log.warning("%s is damaged and is ignored.", path)
    return {}
