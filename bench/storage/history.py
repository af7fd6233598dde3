"""Keep a run's output files when a later run in the same directory replaces them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from bench.storage.files import compute_sha256, write_atomically
from bench.storage.layout import MANIFEST_FILENAME, PLOT_PATTERNS, STORED_RUNS_DIRECTORY
from bench.storage.manifest import read_manifest

HISTORY_DIRECTORY = "history"


def list_stored_runs(directory: Path) -> list[Path]:
    """Return the subdirectory of each run that finished in `directory`, oldest first."""
    paths = directory.glob(f"{STORED_RUNS_DIRECTORY}/*/{MANIFEST_FILENAME}")
    return [path.parent for path in sorted(paths, key=lambda path: path.stat().st_mtime)]


def archive_files(directory: Path, names: Iterable[str]) -> None:
    """Copy the files `names` to a subdirectory of history/ named after the current run.json."""
    manifest_path, label = directory / MANIFEST_FILENAME, "unfinished"
    if manifest_path.is_file():
        end_time = datetime.fromtimestamp(manifest_path.stat().st_mtime, UTC)
        label = f"{end_time:%Y%m%dT%H%M%SZ}_{compute_sha256(manifest_path.read_bytes())[:8]}"
    for name in names:
        content = (directory / name).read_bytes()
        target = directory / HISTORY_DIRECTORY / label / name
        if differs_from_file(target, content):  # As after an interrupted run.
            target = target.with_stem(f"{target.stem}_{compute_sha256(content)[:8]}")
        write_atomically(target, content)


def archive_outputs(directory: Path, names: set[str]) -> None:
    """Archive those of the files `names` that exist and have no copy among the stored runs."""
    names = {name for name in names if (directory / name).is_file()}
    if manifest := read_manifest(directory):
        names -= {
            name
            for name, digest in manifest["records"].items()
            if name in names and compute_sha256((directory / name).read_bytes()) == digest
        }
    archive_files(directory, names)


def differs_from_file(path: Path, content: bytes) -> bool:
    """Return whether `path` exists and contains something other than `content`."""
    return path.is_file() and path.read_bytes() != content


def list_generated_plots(directory: Path) -> set[str]:
    """Return the plots that the last run in `directory` wrote. Any other is the user's."""
    plots = manifest["plots"] if (manifest := read_manifest(directory)) else []
    names = {path.name for pattern in PLOT_PATTERNS for path in directory.glob(pattern)}
    return names.intersection(plots)


def choose_plot_name(directory: Path, name: str, content: bytes, generated_plots: set[str]) -> str:
    """Return `name` for the plot `content`, with a suffix if a user's file has that name."""
    while name not in generated_plots and differs_from_file(directory / name, content):
        name = f"{Path(name).stem}.spillover{Path(name).suffix}"
    return name
