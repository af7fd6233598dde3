"""Parse label tables: delimited text with or without a header, and JSON Lines."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.common.errors import DataError
from datamodules.image_files import IMAGE_SUFFIXES

# In order of preference. A table with a standard column of each kind takes precedence.
STANDARD_NAME_COLUMNS = (
    *("imageid", "filename", "file", "imagename", "image", "filepath", "path", "name"),
)
NAME_COLUMNS = (
    *STANDARD_NAME_COLUMNS,
    *("imagepath", "imagefile", "imgpath", "imgname", "imgid", "img", "fname", "filenames"),
    *("filepaths", "id"),
)
STANDARD_LABEL_COLUMNS = ("truelabel", "label")
BOXES_COLUMN = "predictionstring"  # A synset and four coordinates for each bounding box.
LABEL_COLUMNS = (
    *STANDARD_LABEL_COLUMNS,
    *("labels", "labelid", "classid", "classindex", "classidx", "categoryid", "class"),
    *("classname", "labelname", "category", "synset", "wnid", "species", "breed", BOXES_COLUMN),
)
TARGET_COLUMNS = ("targetclass", "targetedlabel", "targetlabel", "target")
ONE_BASED_COLUMNS = ("truelabel", "targetclass")
DELIMITERS = ",;\t|"
MISSING_VALUES = ("", "n/a", "#n/a", "nan", "null")
MAX_TABLE_BYTES = 256 * 2**20
MAX_TITLE_ROWS = 50

_SUFFIX_PATTERN = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
IMAGE_NAME_PATTERN = re.compile(rf".+(?:{_SUFFIX_PATTERN})", re.IGNORECASE)
NAME_END_PATTERN = re.compile(rf"(?:{_SUFFIX_PATTERN})(?=\s)", re.IGNORECASE)
NUMBER_PATTERN = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?")

Record = tuple[int, list[str]]  # A line number, and the cells.


class LabelRow(NamedTuple):
    line: int
    name: str
    label: int  # Zero-based.
    target: int | None = None  # Zero-based. Only targeted attacks require it.


class NoHeaderError(DataError):
    """The file has neither a recognizable header nor rows of an image and its label."""


class LabelTable(NamedTuple):
    """A file whose columns are recognized. Its rows are not validated yet."""

    path: Path
    header: list[str]
    records: list[Record]
    name_column: str
    label_column: str

    @property
    def is_standard(self) -> bool:
        return (
            self.name_column in STANDARD_NAME_COLUMNS
            and self.label_column in STANDARD_LABEL_COLUMNS
            and self.path.suffix.lower() in (".csv", ".tsv", ".txt")
        )


def read_label_table(path: Path) -> LabelTable:
    """Return the label table at `path`, without title rows and empty rows."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise DataError(f"The label table {path} exceeds {MAX_TABLE_BYTES // 2**20} MB.")
    # Other columns, such as authors' names, may be in any encoding.
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if path.suffix.lower() == ".jsonl":
        dialects = [_iter_json_records(text, path)]
    else:
        dialects = [_iter_csv_records(text, delimiter, path) for delimiter in DELIMITERS]
        dialects.append(_iter_spaced_records(text))
    heads = []
    for rest in dialects:
        heads.append(head := list(itertools.islice(rest, MAX_TITLE_ROWS)))
        for index, (_, cells) in enumerate(head):
            header = list(map(normalize_column_name, cells))
            name_column = next((column for column in NAME_COLUMNS if column in header), None)
            label_column = next((column for column in LABEL_COLUMNS if column in header), None)
            if name_column and label_column:
                records = [*head[index + 1 :], *rest]
                return LabelTable(path, header, records, name_column, label_column)
    for head, rest in zip(heads, dialects, strict=True):
        # No other title is skipped: it could be a header such as filename,width.
        head = list(itertools.dropwhile(lambda record: _is_comment(record[1]), head))
        if head and _is_headerless_row(head[0][1]):
            return LabelTable(path, ["first", "second"], [*head, *rest], "first", "second")
    raise NoHeaderError(
        f"{path} has no header with the columns filename and label (from 0), or ImageId and "
        "TrueLabel (from 1), and its first row is not just an image and its label (a.png,7). It "
        "must be saved as CSV in UTF-8."
    )


def parse_label_rows(table: LabelTable) -> tuple[list[LabelRow], list[str]]:
    """Return the rows of `table`, and the sorted class names that they index if it has names."""
    path, header, records, name_column, label_column = table
    for column in (name_column, label_column):
        if header.count(column) > 1:
            raise DataError(f"{path} has more than one column named {column}.")
    if not records:
        raise DataError(f"{path} has no rows below its header.")
    target_column = next((column for column in TARGET_COLUMNS if header.count(column) == 1), "")
    names, labels, targets = (
        [row[header.index(column)] if column in header[: len(row)] else "" for _, row in records]
        for column in (name_column, label_column, target_column or None)
    )
    if label_column == BOXES_COLUMN:
        labels = [label.partition(" ")[0] for label in labels]
    has_names = not any(map(NUMBER_PATTERN.fullmatch, labels))
    class_names = sorted(filter(_is_class_name, {*labels, *targets})) if has_names else []
    indices = {name: index for index, name in enumerate(class_names)}

    def parse_class(text: str, column: str) -> int | None:
        if has_names:
            return indices.get(text)
        number = _parse_integer(text)
        return None if number is None else number - (column in ONE_BASED_COLUMNS)

    rows = []
    for (line, _), name, text, target in zip(records, names, labels, targets, strict=True):
        if (label := parse_class(text, label_column)) is None or not name:
            expected = "class name" if has_names else "class index"
            raise DataError(
                f"{path}, line {line}: expected a file name and a {expected}, got {name!r} and "
                f"{text!r}. Labels must be all integers or all names."
            )
        rows.append(LabelRow(line, name, label, parse_class(target, target_column)))
    return rows, class_names


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case and without separators."""
    return re.sub(r"[\s_-]", "", name).lower()


def _iter_csv_records(text: str, delimiter: str, path: Path) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}.") from error


def _iter_spaced_records(text: str) -> Iterator[Record]:
    """Split lines at whitespace, except inside a leading image name."""
    for line, content in enumerate(map(str.strip, text.split("\n")), 1):
        if match := NAME_END_PATTERN.search(content):
            yield line, [content[: match.end()], *content[match.end() :].split()]
        elif content:
            yield line, content.split()


def _iter_json_records(text: str, path: Path) -> Iterator[Record]:
    """Yield the keys of the first object as a header, and then the values of every object."""
    keys: list[str] = []
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            row = dict(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            raise NoHeaderError(f"{path}, line {line}: expected a JSON object.") from error
        if not keys:
            yield line, (keys := list(map(str, row)))
        values = map(row.get, keys)
        yield line, [str(value) if isinstance(value, str | int | float) else "" for value in values]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("#", "sep=")) and not IMAGE_NAME_PATTERN.fullmatch(cells[0])


def _is_headerless_row(cells: list[str]) -> bool:
    """Return whether `cells` are an image and an index, or an image, a name and coordinates."""
    name, label, *others = *cells, ""
    others = list(filter(None, others))
    if not IMAGE_NAME_PATTERN.fullmatch(name):
        return False
    if _is_class_name(label):
        return all(map(NUMBER_PATTERN.fullmatch, others))
    return not others and _parse_integer(label) is not None


def _is_class_name(text: str) -> bool:
    return text.lower() not in MISSING_VALUES and not NUMBER_PATTERN.fullmatch(text)


def _parse_integer(text: str) -> int | None:
    """Parse 7, 7.0, 7,00 or 7.000e+00. Reject 1.000, which may have a thousands separator."""
    if not re.fullmatch(r"[+-]?\d{1,9}([.,]\d\d?|([.,]\d+)?[eE][+-]?\d\d?)?", text):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() and abs(value) < 10**9 else None
