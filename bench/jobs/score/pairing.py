"""Pair adversarial image files with clean images by name."""

from pathlib import Path, PurePosixPath

from bench.common.errors import DataError
from datamodules.discovery import FileIndex
from datamodules.image_files import find_images


def pair_files(clean_names: list[str], directory: Path) -> dict[str, str]:
    """Map each of `clean_names` that has an image in `directory` to that image's relative path.
    The extension and the letter case may differ."""
    if not directory.is_dir():
        raise DataError(f"adversarial={directory} is not a directory.")
    index, is_flat = FileIndex(clean_names), not any("/" in name for name in clean_names)
    files, unmatched = dict[str, str](), []
    for name in find_images(directory):
        # With class directories, cat/1.png must not pair with dog/1.png.
        path = PurePosixPath(PurePosixPath(name).name if is_flat else name.removeprefix("images/"))
        matches = index.find(str(path)) or index.find(str(path.with_suffix("")))
        if not matches:
            unmatched.append(name)
        elif len(matches) > 1:
            raise DataError(
                f"{directory / name} matches several clean images: {', '.join(matches[:3])}. "
                "Give it the full filename of one."
            )
        elif (first := files.setdefault(matches[0], name)) != name:
            raise DataError(
                f"adversarial={directory} has two images for {matches[0]}: {first} and {name}."
            )
    if unmatched:
        raise DataError(
            f"{len(unmatched)} image(s) in adversarial={directory} match no filename in `data`: "
            f"{', '.join(unmatched[:5])}."
        )
    if not files:
        raise DataError(f"adversarial={directory} contains no images.")
    return files
