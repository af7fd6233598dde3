"""Read and verify the manifest and the records of finished runs."""

import gzip
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.errors import ConfigError, CorruptRunError
from bench.results.detection_records import AttackRecord, DetectionRecord
from bench.results.records import EvaluationRecord, TransferRecord
from bench.storage.csv_codec import decode_csv
from bench.storage.files import compute_sha256
from bench.storage.history import list_stored_runs
from bench.storage.layout import MANIFEST_FILENAME
from bench.storage.manifest import (
    BenchmarkManifest,
    DetectManifest,
    EvaluateManifest,
    decode_manifest,
)
from bench.storage.store import FAILED_MARKER, read_job_name
from bench.storage.validation import annotate_corruption

REPORTABLE_JOBS = ("transfer", "score", "detect", "evaluate")
MANIFEST_SCHEMAS = {"detect": DetectManifest, "evaluate": EvaluateManifest}


class RunRecord(NamedTuple):
    """One finished run of one of REPORTABLE_JOBS."""

    directory: Path
    job: str
    manifest: dict[str, Any]  # A BenchmarkManifest.
    records: list[Any]  # DetectionRecords, EvaluationRecords or TransferRecords.
    attack_records: list[AttackRecord]  # From `detect`.


def read_runs(directory: Path, include_earlier: bool = False) -> list[RunRecord]:
    """Return the last run in `directory`, or with `include_earlier` all its runs, oldest first.

    Raises:
        ConfigError: `directory` has no finished run of one of REPORTABLE_JOBS.
        CorruptRunError: A manifest or a record file is missing, damaged or edited.
    """
    job = read_job_name(directory)
    if job and job not in REPORTABLE_JOBS:
        raise ConfigError(
            f"{directory} holds a run of `{job}`, not of {' or '.join(REPORTABLE_JOBS)}."
        )
    if not job or not (directory / MANIFEST_FILENAME).is_file():
        raise ConfigError(f"{directory} holds no finished run.")
    if include_earlier and (stored_runs := list_stored_runs(directory)):
        return [_read_run(directory, job, path) for path in stored_runs]
    return [_read_run(directory, job)]


def read_last_passing_run(directory: Path) -> list[RunRecord]:
    """Return the last run in `directory` that met its expectations, or else its last run."""
    (last_run,) = read_runs(directory)
    stored_runs = list_stored_runs(directory)
    passing_runs = [path for path in stored_runs if not (path / FAILED_MARKER).exists()]
    if not passing_runs or passing_runs[-1] == stored_runs[-1]:
        return [last_run]
    return [_read_run(directory, last_run.job, passing_runs[-1])]


def _read_run(directory: Path, job: str, stored_run: Path | None = None) -> RunRecord:
    """Read the files in `directory`, or the compressed copies in its subdirectory `stored_run`."""
    remedy = f"Delete {stored_run}." if stored_run else "Run its command again to write it."
    manifest_path = (stored_run or directory) / MANIFEST_FILENAME
    with annotate_corruption(manifest_path, remedy):
        schema = MANIFEST_SCHEMAS.get(job, BenchmarkManifest)
        manifest = decode_manifest(manifest_path.read_bytes(), directory, schema)
    group_size = manifest["data"]["images"] * max(1, len(manifest["cells"]))

    def read_rows(name: str, row_class: type, allow_empty: bool = False) -> list[Any]:
        path = stored_run / f"{name}.gz" if stored_run else directory / name
        with annotate_corruption(path, remedy):
            content = _read_content(path)
            digests = manifest["records"]
            if name in digests and digests[name] != compute_sha256(content):
                raise CorruptRunError(f"It does not match its digest in {MANIFEST_FILENAME}.")
            rows = decode_csv(content, row_class)
            if len(rows) % group_size or not (rows or allow_empty):
                raise CorruptRunError(
                    f"It lacks rows: expected a multiple of {group_size}, got {len(rows)}."
                )
        return rows

    if job != "detect":
        row_class = EvaluationRecord if job == "evaluate" else TransferRecord
        return RunRecord(directory, job, manifest, read_rows("records.csv", row_class), [])
    records = read_rows("records.csv", DetectionRecord, allow_empty=True)  # With detectors=[].
    return RunRecord(directory, job, manifest, records, read_rows("images.csv", AttackRecord))


def _read_content(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise CorruptRunError(f"{error}.") from error
