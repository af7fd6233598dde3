"""List the images and labels of a directory in any supported layout."""

import itertools
import logging
import os
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from bench.common.errors import DataError
from datamodules.image_files import (
    IMAGE_SUFFIXES,
    find_images,
    has_images,
    is_hidden,
    list_subdirectories,
)
from datamodules.image_io import ImageSource
from datamodules.label_files import find_adjacent_table, find_image_directory, find_label_tables
from datamodules.label_table import LabelRow, LabelTable, parse_label_rows, read_label_table
from datamodules.split_directories import (
    HELD_OUT_NAMES,
    TRAINING_NAMES,
    find_split_directories,
    parse_split_name,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    name: str  # A relative POSIX path.
    source: ImageSource
    label: int | None
    target: int | None = None


@dataclass(frozen=True)
class Listing:
    items: list[Item]
    # The class names, also of a table or an archive. If there are any, labels index them.
    class_directories: list[str] = field(default_factory=list)
    side: int | None = None  # The data set's default image size.
    unlisted_count: int = 0  # Images without a row in the label table.
    table_path: Path | None = None

    @property
    def is_labeled(self) -> bool:
        return self.items[0].label is not None


class Splits(NamedTuple):
    train: Listing
    test: Listing


class FileIndex:
    """A case-insensitive index of relative paths, with or without directory and extension."""

    def __init__(self, names: list[str]) -> None:
        # One table per form of a name, from the most to the least specific.
        self._exact: dict[int, dict[str, list[str]]] = defaultdict(dict)
        self._folded: dict[int, dict[str, list[str]]] = defaultdict(dict)
        for name in names:
            path = PurePosixPath(name)
            inner = PurePosixPath(name.removeprefix("images/"))
            forms = [path, inner, inner.with_suffix(""), path.with_suffix(""), path.name, path.stem]
            for rank, form in enumerate(map(str, forms)):
                self._exact[rank].setdefault(form, []).append(name)
                self._folded[rank].setdefault(_fold_case(form), []).append(name)

    def find(self, query: str) -> list[str]:
        """Return the most specific matches of `query`, preferring those in the same case."""
        query = query.replace("\\", "/").removeprefix("./")
        for tables, form in ((self._exact, query), (self._folded, _fold_case(query))):
            for table in tables.values():
                if form in table:
                    return table[form]
        return []

    def find_suffix(self, query: str) -> list[str]:
        """Return the longest name, with or without images/, in which the path `query` ends."""
        parts = PureWindowsPath(query).parts
        suffixes = ["/".join(parts[start:]) for start in range(1, len(parts))]
        tables = self._exact[0], self._exact[1]
        return next((table[form] for table in tables for form in suffixes if form in table), [])


def list_directory(path: Path) -> Listing:
    """List the images of `path`: a directory, or the label table in one."""
    if path.is_file():
        return list_table_images(read_label_table(path))
    if not path.is_dir():
        raise DataError(f"The directory {path} does not exist.")
    tables = find_label_tables(path)
    if len(tables) == 1 and tables[0].is_standard:
        return list_table_images(tables[0])
    train, held_out = find_split_directories(path)
    split = select_held_out_directory(held_out) or train
    if tables and not (has_labels(split) if split else _has_class_directories(path)):
        return list_table_images(_select_table(tables))
    if split:
        log.info("Using the %s split of %s.", split.name.lower(), path)
        return list_directory(split)
    if not _has_class_directories(path) and (table := find_adjacent_table(path)):
        try:
            return list_table_images(table, path)
        except DataError as error:
            if path.resolve().name.lower() in TRAINING_NAMES + HELD_OUT_NAMES:
                raise
            log.warning("%s", error)  # val.txt need not be the table of val_subset/.
    names = find_images(path)
    if not names:
        raise DataError(f"There are no images in {path}. For an archive, set data=FILE.npz.")
    top_level = [name for name in names if "/" not in name]
    if len(top_level) == len(names) or all(name.lower().startswith("images/") for name in names):
        return Listing([Item(name, path / name, None) for name in names])
    if top_level:
        raise DataError(
            f"{path} contains both top-level images ({top_level[0]}) and directories of images. "
            "Move each image to its class directory, or add a labels.csv."
        )
    return _list_class_images(path, names)


def list_table_images(table: LabelTable, root: Path | None = None) -> Listing:
    """List the images of `table`, which are in `root` unless their paths are absolute."""
    rows, class_names = parse_label_rows(table)
    root = root or find_image_directory(table)
    paths = [_find_absolute_image(row.name) for row in rows]
    if not all(path.is_relative_to(root.absolute()) for path in paths if path):
        parents = [path.parent if path else root.absolute() for path in paths]
        root = Path(os.path.commonpath(parents))
    # The common parent of absolute paths may be the root of the file system.
    is_searched = not all(paths) or root.absolute().is_relative_to(table.path.absolute().parent)
    names = find_images(root) if is_searched else []
    index = FileIndex(names)
    rows_by_name: dict[str, LabelRow] = {}
    missing = []
    for row, path in zip(rows, paths, strict=True):
        if path:
            matches = [path.relative_to(root.absolute()).as_posix()]
        else:
            matches = index.find(row.name) or _find_moved_image(index, row.name, root)
        if not matches:
            missing.append(row)
        elif len(matches) > 1:
            candidates = " or ".join(matches[:3])
            raise DataError(f"{table.path}, line {row.line}: {row.name!r} could be {candidates}.")
        elif (first := rows_by_name.setdefault(matches[0], row)).label != row.label:
            raise DataError(
                f"{table.path}: lines {first.line} and {row.line} give {matches[0]} different "
                "labels."
            )
    if missing:
        examples = ", ".join(f"{row.name!r} (line {row.line})" for row in missing[:5])
        raise DataError(f"{table.path} lists {len(missing)} missing image(s): {examples}.")
    if not table.is_standard or root != table.path.parent:
        log.info("Using the labels in %s.", table.path)
    prefix = "images/" if all(name.startswith("images/") for name in rows_by_name) else ""
    items = [
        Item(name.removeprefix(prefix), root / name, row.label, row.target)
        for name, row in rows_by_name.items()
    ]
    unlisted_count = len(set(names) - rows_by_name.keys())
    return Listing(items, class_names, unlisted_count=unlisted_count, table_path=table.path)


def has_labels(directory: Path) -> bool:
    """Return whether the split `directory` has class directories or a label table."""
    return _has_class_directories(directory) or _has_table(directory)


def select_held_out_directory(directories: list[Path]) -> Path | None:
    """Return the first of `directories`, unless it has no labels and another has a label table."""
    if len(directories) > 1 and not has_labels(directories[0]):
        return next(filter(_has_table, directories[1:]), directories[0])
    return next(iter(directories), None)


def select_split_table(tables: list[LabelTable], splits: tuple[str, ...]) -> LabelTable | None:
    """Return the table named after the first of `splits` that has exactly one."""
    groups = ([t for t in tables if parse_split_name(t.path.stem) == split] for split in splits)
    return next((group[0] for group in groups if len(group) == 1), None)


def _select_table(tables: list[LabelTable]) -> LabelTable:
    if len(tables) == 1:
        return tables[0]
    is_split = all(parse_split_name(table.path.stem) for table in tables)
    if is_split and (table := select_split_table(tables, HELD_OUT_NAMES)):
        return table
    first, names = tables[0].path, " and ".join(table.path.name for table in tables)
    raise DataError(f"{first.parent} contains the label tables {names}. Set data={first}")


def _has_table(directory: Path) -> bool:
    return bool(find_label_tables(directory) or find_adjacent_table(directory))


def _has_class_directories(directory: Path) -> bool:
    """Return whether the images of `directory` are all in two or more subdirectories."""
    subdirectories = (directory / name for name in list_subdirectories(directory))
    return len(list(itertools.islice(filter(has_images, subdirectories), 2))) == 2 and not any(
        path.suffix.lower() in IMAGE_SUFFIXES and not is_hidden(path.name)
        for path in directory.iterdir()
    )


def _find_absolute_image(name: str) -> Path | None:
    path = Path(os.path.normpath(name))
    is_image = path.is_absolute() and path.suffix.lower() in IMAGE_SUFFIXES
    return path if is_image and path.is_file() else None


def _find_moved_image(index: FileIndex, name: str, root: Path) -> list[str]:
    """Match a path that includes `root`, or an absolute path on another machine."""
    path = PureWindowsPath(name)
    has_prefix = path.root or root.resolve().name in path.parts[:-1]
    return index.find_suffix(name) if has_prefix else []


def _list_class_images(root: Path, names: list[str]) -> Listing:
    directories = list_subdirectories(root)
    labels = {directory: index for index, directory in enumerate(directories)}
    items_by_class: dict[str, list[Item]] = defaultdict(list)
    for name in names:
        directory = name.partition("/")[0]
        items_by_class[directory].append(Item(name, root / name, labels[directory]))
    # Interleave the classes, so that the first N images are not all of the first class.
    groups = itertools.zip_longest(*items_by_class.values())
    return Listing([item for group in groups for item in group if item], directories)


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
