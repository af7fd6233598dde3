"""Find the image files in a directory tree."""

import os
from collections.abc import Iterator
from pathlib import Path

# HEIC cannot be decoded. It is listed so that such a file is reported instead of skipped.
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".heic"),
}


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile or macOS archive metadata."""
    return name.startswith(".") or name == "__MACOSX"


def find_images(directory: Path) -> list[str]:
    """Return the sorted paths of the images under `directory`, relative to it."""
    return sorted(path.relative_to(directory).as_posix() for path in _iter_images(directory))


def has_images(directory: Path) -> bool:
    """Return whether there is an image at any depth under `directory`."""
    return any(_iter_images(directory))


def list_subdirectories(directory: Path) -> list[str]:
    """Return the sorted names of the subdirectories of `directory` that are not hidden."""
    paths = directory.iterdir()
    return sorted(path.name for path in paths if path.is_dir() and not is_hidden(path.name))


def list_files(directory: Path) -> list[Path]:
    """Return the sorted files in `directory` that are neither hidden nor images."""
    # Unlike iterdir, glob accepts a directory that may not be listed, such as a shared parent.
    paths = (path for path in directory.glob("*") if path.suffix.lower() not in IMAGE_SUFFIXES)
    return sorted(path for path in paths if not is_hidden(path.name) and path.is_file())


def _iter_images(directory: Path) -> Iterator[Path]:
    visited = set()
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True):
        if (resolved := Path(parent).resolve()) in visited:  # Symbolic links can form a cycle.
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        for name in filenames:
            if not is_hidden(name) and Path(name).suffix.lower() in IMAGE_SUFFIXES:
                yield Path(parent, name)
