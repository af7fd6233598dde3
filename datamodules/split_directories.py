"""Recognize the training and held-out subdirectories of a data set."""

import re
from pathlib import Path

from bench.common.errors import DataError
from datamodules.image_files import has_images, list_subdirectories

TRAINING_NAMES = ("train", "training")
# In order of preference.
HELD_OUT_NAMES = ("test", "testing", "val", "validation", "valid", "eval", "holdout", "dev")
SPLIT_PATTERN = re.compile(
    rf"(.*[^a-z])?({'|'.join(TRAINING_NAMES + HELD_OUT_NAMES)})((?:set|data|[^a-z]).*)?"
)
KAGGLE_IMAGENET_DIRECTORY = Path("ILSVRC/Data/CLS-LOC")


def parse_split_name(name: str) -> str | None:
    """Return the split in a `name` such as LOC_val_solution or trainLabels, or None."""
    match = SPLIT_PATTERN.fullmatch(name.lower().replace("label", "_"))
    return match[2] if match else None


def get_split_root(path: Path) -> Path:
    """Return the directory that would hold the splits of the data set `path`."""
    return root if (root := path / KAGGLE_IMAGENET_DIRECTORY).is_dir() else path


def find_split_directories(path: Path) -> tuple[Path | None, list[Path]]:
    """Return the training subdirectory of `path`, and the held-out ones in order of preference.

    A class may be named `train`, `valid` or `test_tube` too. So a name counts as a split only
    next to its counterpart, as in `seg_train` and `seg_test`, or if only splits contain images.
    """
    path = get_split_root(path)
    names = list_subdirectories(path) if path.is_dir() else []
    groups: dict[tuple[str, str], dict[str, Path]] = {}  # By the text around the split's name.
    for name in names:
        if (match := SPLIT_PATTERN.fullmatch(name.lower())) and has_images(path / name):
            groups.setdefault((match[1] or "", match[3] or ""), {})[match[2]] = path / name
    pairs = [
        (
            next(iter(_select_directories(group, TRAINING_NAMES)), None),
            _select_directories(group, HELD_OUT_NAMES),
        )
        for _, group in sorted(groups.items())
    ]
    if complete_pairs := [pair for pair in pairs if all(pair)]:
        return complete_pairs[0]
    if not (exact_matches := groups.get(("", ""))):
        return None, []
    train, held_out = pairs[0]
    split = train or held_out[0]
    siblings = [path / name for name in names if path / name not in exact_matches.values()]
    has_classes = len(list_subdirectories(split)) > 1
    if sibling := next(filter(has_images, siblings), None):
        if has_classes:
            raise DataError(
                f"{split} looks like a split, but {sibling} contains images too. Set data={split}, "
                "or add a labels.csv if both are classes."
            )
        return None, []
    # Empty directories next to a flat `train` are absent classes, unless it has a label table.
    is_split = not siblings or has_classes or any(split.glob("*.[ct]sv"))
    return (train, held_out) if is_split else (None, [])


def _select_directories(group: dict[str, Path], names: tuple[str, ...]) -> list[Path]:
    return [group[name] for name in names if name in group]
