"""File names, and paths relative to a run directory."""

import re
from pathlib import PurePosixPath

MANIFEST_FILENAME = "run.json"
PLOT_PATTERNS = ("sweep-*.png", "sweep-*.pdf", "plot-*.pdf")
STORED_RUNS_DIRECTORY = "store/commands"  # The records and run.json of every finished run.
MAX_EXAMPLE_COUNT = 12
EXAMPLE_VIEWS = ("clean", "adversarial", "perturbation")


def sanitize_filename(title: str) -> str:
    """Return `title` as a portable file name of at most 100 characters."""
    return re.sub(r"[^\w.-]+", "_", title, flags=re.ASCII)[-100:].lstrip("._-")


def assign_png_names(names: list[str]) -> list[str]:
    """Return a PNG name for each of the image `names`, unique even if letter case is ignored.

    a.jpg becomes a.png, or a.jpg.png if a.png is already assigned.
    """
    png_names: dict[str, str] = {}
    assigned: set[str] = set()
    for name in sorted(names, key=lambda name: (not name.endswith(".png"), name)):
        candidate, stem = str(PurePosixPath(name).with_suffix(".png")), name
        while candidate.casefold() in assigned:
            candidate = stem = f"{stem}.png"
        assigned.add(candidate.casefold())
        png_names[name] = candidate
    return [png_names[name] for name in names]


def get_table_directory(table: str, key: str) -> str:
    """Return the directory of the entries `key` of `table`."""
    return f"store/{table}/{key}"


def get_array_path(table: str, key: str) -> str:
    """Return the path of the cached arrays `key` of `table`."""
    return f"store/{table}/{key}.npz"


def get_checkpoint_path(key: str) -> str:
    """Return the path of the training checkpoint `key`."""
    return f"store/checkpoints/{key}.ckpt"


def get_lock_path(name: str) -> str:
    """Return the path of the lock file `name`."""
    return f"store/locks/{name}.lock"
