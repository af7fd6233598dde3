"""List the images of Hugging Face Parquet files. An image is read only when it is needed."""

import functools
import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common.errors import DataError
from datamodules.discovery import Item, Listing, Splits
from datamodules.image_files import has_images, list_files, list_subdirectories
from datamodules.image_io import EmbeddedImage
from datamodules.in_memory import MAX_IMAGE_COUNT, select_class_names
from datamodules.label_table import LABEL_COLUMNS, normalize_column_name
from datamodules.split_directories import HELD_OUT_NAMES, TRAINING_NAMES, parse_split_name
from datamodules.splits import remap_labels

log = logging.getLogger(__name__)

MAX_ROW_GROUP_BYTES = 2**31  # A row group is decompressed as a whole.
NO_LABEL = -1  # Hugging Face's label in a test split whose labels are withheld.


@dataclass(frozen=True)
class ParquetImage(EmbeddedImage):
    path: Path
    modification_time: int  # Invalidates the cached row group.
    column: str
    group_index: int
    row_index: int

    def __str__(self) -> str:
        return f"{self.path} (row group {self.group_index}, row {self.row_index})"

    def read_bytes(self) -> bytes:
        images = _read_row_group(self.path, self.modification_time, self.column, self.group_index)
        return images[self.row_index].as_py() or b""


def find_parquet_files(path: Path) -> list[Path]:
    """Return `path` if it is a Parquet file, or the Parquet files in it and in its subdirectories
    if it has no image files."""
    if path.is_file():
        files = [path]
    elif has_images(path):
        return []
    else:
        files = [
            file for name in ("", *list_subdirectories(path)) for file in list_files(path / name)
        ]
    return [file for file in files if file.suffix.lower() == ".parquet"]


def read_parquet(files: list[Path]) -> Listing | Splits:
    """Return the images of `files`, which are shards named after their splits if there are any."""
    shards = defaultdict(list)
    for file in files:
        shards[parse_split_name(file.stem) or parse_split_name(file.parent.name)].append(file)
    if len(shards) == 1:
        return _list_shards(files)
    held_out = {name: _list_shards(shards[name]) for name in HELD_OUT_NAMES if name in shards}
    training = {name: _list_shards(shards[name]) for name in TRAINING_NAMES if name in shards}
    listings = held_out | training
    name = next((name for name in listings if listings[name].is_labeled), next(iter(listings)))
    log.info("Using the %s split of %s.", name, shards[name][0].parent)
    if name not in held_out or not training or not listings[name].is_labeled:
        return listings[name]
    train = next(iter(training.values()))
    return Splits(train, remap_labels(listings[name], train.class_directories, shards[name][0]))


def _list_shards(files: list[Path]) -> Listing:
    if len(directories := sorted({str(file.parent) for file in files})) > 1:
        raise DataError(f"{' and '.join(directories)} hold different data sets. Set data to one.")
    sources, labels, names = list[ParquetImage](), list[Any](), list[str]()
    for file in files:
        with _open_parquet(file) as parquet:
            if len(sources) + parquet.metadata.num_rows > MAX_IMAGE_COUNT:
                raise ValueError(f"the data set has more than {MAX_IMAGE_COUNT:,} rows")
            sources += _list_sources(file, parquet)
            shard_labels, shard_names = _read_labels(file, parquet)
        if labels and shard_names != names:
            raise DataError(f"{file} and {files[0]} have different class names.")
        labels, names = labels + shard_labels, shard_names
    if not sources:
        raise DataError(f"{files[0]} has no rows.")
    if all(label in (None, NO_LABEL) for label in labels):
        log.warning("%s has no labels.", files[0])
        labels, names = [None] * len(labels), []
    elif all(isinstance(label, str) for label in labels):
        names = sorted(set(labels))
        indices = {name: index for index, name in enumerate(names)}
        labels = [indices[label] for label in labels]
    else:
        for source, label in zip(sources, labels, strict=True):
            if not isinstance(label, int) or label < 0 or (names and label >= len(names)):
                raise DataError(f"{source}: expected a class index or name, got {label!r}.")
        names = select_class_names(names)
    rows = enumerate(zip(sources, labels, strict=True))
    return Listing(
        [Item(f"{index:05}.png", source, label) for index, (source, label) in rows], names
    )


def _list_sources(path: Path, parquet: Any) -> list[ParquetImage]:
    metadata = parquet.metadata
    # Hugging Face stores an image as a struct of bytes and path.
    columns = [
        column.path
        for column in parquet.schema
        if (column.physical_type, column.logical_type.type) == ("BYTE_ARRAY", "NONE")
        and not column.max_repetition_level
    ]
    if not columns:
        raise ValueError(f"none of its columns {parquet.schema_arrow.names} holds encoded images")
    if len(columns) > 1:
        log.warning("%s: using the images in %s, not %s.", path, columns[0], ", ".join(columns[1:]))
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if any(group.total_byte_size > MAX_ROW_GROUP_BYTES for group in groups):
        raise ValueError(f"a row group exceeds {MAX_ROW_GROUP_BYTES:,} bytes")
    modification_time = path.stat().st_mtime_ns
    return [
        ParquetImage(path, modification_time, columns[0], group_index, row_index)
        for group_index, group in enumerate(groups)
        for row_index in range(group.num_rows)
    ]


def _read_labels(path: Path, parquet: Any) -> tuple[list[Any], list[str]]:
    """Return the label of each row, and the class names in the metadata."""
    schema = parquet.schema_arrow
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    names = {key: value["names"] for key, value in features.items() if "names" in value}
    by_name = {normalize_column_name(name): name for name in schema.names}
    columns = [by_name[name] for name in LABEL_COLUMNS if name in by_name] + list(names)
    if not columns:
        log.warning("%s: none of the columns %s is named label.", path, ", ".join(schema.names))
        return [None] * parquet.metadata.num_rows, []
    column, *other_columns = dict.fromkeys(columns)
    if other_columns:
        log.warning("%s: using the labels in %s, not %s.", path, column, ", ".join(other_columns))
    return parquet.read([column])[0].to_pylist(), list(map(str, names.get(column, [])))


@functools.lru_cache(maxsize=2)
def _read_row_group(path: Path, modification_time: int, column: str, group_index: int) -> Any:
    # As a dictionary, a value that many rows repeat is stored once.
    with _open_parquet(path, read_dictionary=[column]) as parquet:
        if path.stat().st_mtime_ns != modification_time:
            raise ValueError("it has changed during the run")
        return parquet.read_row_group(group_index, [column]).flatten()[0]


@contextmanager
def _open_parquet(path: Path, **options: Any) -> Iterator[Any]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError as error:
        raise DataError(f"{path} needs pyarrow: pip install 'spillover[parquet]'") from error
    try:
        with pyarrow.parquet.ParquetFile(path, **options) as parquet:
            yield parquet
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {str(error).rstrip('.')}.") from error
