"""The CSV format of a run directory. A dataclass is the schema of each file.

The `csv` module splits the rows, because `pandas.read_csv` pads a truncated row without an error.
"""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

from bench.common.errors import CorruptRunError
from bench.storage.files import to_bytes

if TYPE_CHECKING:
    import pandas as pd

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet evaluates such a cell.
# Text such as '=x would lose its apostrophe. No stored image name starts with this escape.
APOSTROPHE_ESCAPE = "./"
APOSTROPHE_PATTERN = re.compile(
    f"({re.escape(APOSTROPHE_ESCAPE)})*'[{re.escape(''.join(FORMULA_PREFIXES))}]"
)
NULL_CELL = "n/a"
STUDY_COLUMN = "study"
DTYPES: dict[Any, str] = {
    str: "string[python]",  # Arrow strings cannot hold a file name that is not UTF-8.
    str | None: "string[python]",
    int: "int64",
    int | None: "Int64",
    float: "float64",
    float | None: "float64",
    bool: "bool",
    bool | None: "boolean",
}


def encode_csv(
    rows: Sequence[Any], row_class: type, exact: bool = False, study: Sequence[int] | None = None
) -> str:
    """Return CSV text with a column for each field of `row_class`.

    Args:
        rows: Instances of the dataclass `row_class`.
        exact: Write floats in full instead of rounding them to 6 decimals.
        study: The study number of each row, written as a last column.
    """
    text = io.StringIO()
    # In the order of the constructor, where the inherited keyword-only fields come last.
    names = [field.name for field in sorted(fields(row_class), key=lambda f: bool(f.kw_only))]
    writer = csv.writer(text)
    writer.writerow(names if study is None else [*names, STUDY_COLUMN])
    for index, row in enumerate(rows):
        cells = [_encode_cell(getattr(row, name), exact) for name in names]
        writer.writerow(cells if study is None else [*cells, study[index]])
    return text.getvalue()


def decode_csv(content: bytes, row_class: type) -> list[Any]:
    """Return the rows of `content` as instances of the dataclass `row_class`.

    A field without a column takes its default. Invalid content raises CorruptRunError.
    """
    rows = _iter_rows(content, _get_column_types(row_class))
    header = next(rows, [])
    try:
        return [row_class(**dict(zip(header, row, strict=True))) for row in rows]
    except TypeError as error:
        raise CorruptRunError(f"The CSV header lacks a required column: {error}.") from error


def read_dataframe(content: bytes, row_class: type) -> "pd.DataFrame":
    """Return `content` with the dtypes of the dataclass `row_class`; no dtype is inferred.

    Empty content gives all columns and no rows. Invalid content raises CorruptRunError.
    """
    import pandas as pd  # Slow to import.

    types = _get_column_types(row_class) | {STUDY_COLUMN: int}
    header, *rows = _iter_rows(content or to_bytes(encode_csv([], row_class)), types)
    frame = pd.DataFrame(rows, columns=header, dtype=object)
    return frame.astype({name: DTYPES[types[name]] for name in header})


def decode_text_cell(text: str) -> str:
    """Return `text` without the prefix that `encode_csv` has added."""
    if match := APOSTROPHE_PATTERN.match(text):
        return text.removeprefix(APOSTROPHE_ESCAPE if match[1] else "'")
    return text


def _get_column_types(row_class: type) -> dict[str, Any]:
    return {field.name: field.type for field in fields(row_class)}


def _iter_rows(content: bytes, types: dict[str, Any]) -> Iterator[list[Any]]:
    """Yield the header of `content`, and then each row with its cells parsed as `types`."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", "surrogateescape", newline="")
    reader = csv.reader(text)
    try:
        header = next(reader, [])
        if unknown := [name for name in header if name not in types]:
            raise ValueError(f"unknown column {unknown[0]!r}")
        yield header
        parsers = [_build_parser(types[name]) for name in header]
        for row in reader:
            if len(row) != len(header):
                raise ValueError(f"expected {len(header)} cells, got {len(row)}")
            yield [parse(cell) for parse, cell in zip(parsers, row, strict=True)]
    except (ValueError, csv.Error) as error:
        raise CorruptRunError(f"Invalid CSV line {reader.line_num}: {error}.") from error


def _build_parser(column_type: Any) -> Callable[[str], Any]:
    value_type, *nullable = get_args(column_type) or [column_type]
    parsers: dict[type, Any] = {bool: _parse_bool, str: decode_text_cell}
    parse = parsers.get(value_type, value_type)
    # Cached, so that records share their repeated values.
    return functools.lru_cache(lambda text: None if nullable and text == NULL_CELL else parse(text))


def _parse_bool(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(f"expected true or false, got {text!r}")
    return text == "true"


def _encode_cell(value: object, exact: bool) -> object:
    if value is None:
        return NULL_CELL
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return value if exact else round(value, 6)
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"
    if isinstance(value, str) and APOSTROPHE_PATTERN.match(value):
        return APOSTROPHE_ESCAPE + value
    return value
