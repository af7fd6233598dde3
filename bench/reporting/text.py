"""Format numbers, estimates and aligned tables as plain text."""

import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from bench.results.intervals import Estimate

TERMINAL_WIDTH = 100
COLUMN_SEPARATOR = "  "
MAX_SLUG_LENGTH = 80


class MetricText(str):
    """The text "number [low, high]", with the parts that HTML and LaTeX style separately."""

    number: str
    bounds: tuple[str, ...]  # Empty without an interval.
    is_best: bool = False

    def __new__(cls, number: str, *bounds: str) -> Self:
        text = super().__new__(cls, f"{number} [{', '.join(bounds)}]" if bounds else number)
        text.number, text.bounds = number, bounds
        return text


def replace_unprintable(text: str) -> str:
    """Return `text` with "?" for each unprintable character."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def split_words(text: str) -> list[str]:
    """Split `text`, such as a model's name, after each separator at which a line may break."""
    return re.split(r"(?<=[ ._:/@+])(?=[^\W\d])", text)


def to_slug(text: str) -> str:
    """Return the ASCII letters and digits of `text` in lower case, with hyphens between words."""
    return "-".join(re.findall("[a-z0-9]+", text.lower()))[:MAX_SLUG_LENGTH]


def format_table(rows: Sequence[Sequence[str]], key_column_count: int | None = None) -> str:
    """Return `rows`, of which the first is the header, aligned within `TERMINAL_WIDTH` columns.

    With `key_column_count`, columns that do not fit continue in another block, which repeats that
    many leading columns. Cells that are still too wide are wrapped.
    """
    rows = [list(map(replace_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    key_columns = list(range(key_column_count or len(widths)))
    blocks = [list(key_columns)]
    for column in range(len(key_columns), len(widths)):
        block_widths = [widths[index] for index in [*blocks[-1], column]]
        if blocks[-1] != key_columns and _exceeds_terminal(block_widths):
            blocks.append(list(key_columns))
        blocks[-1].append(column)
    return "\n\n".join(_format_block(rows, widths, columns) for columns in blocks)


def _exceeds_terminal(widths: list[int]) -> bool:
    return sum(widths) + len(COLUMN_SEPARATOR) * (len(widths) - 1) > TERMINAL_WIDTH


def _format_block(rows: Sequence[Sequence[str]], widths: list[int], columns: list[int]) -> str:
    header, *body = ([row[column] for column in columns] for row in rows)
    widths = [widths[column] for column in columns]
    while _exceeds_terminal(widths) and max(widths) > 1:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row in [header, ["-" * width for width in widths], *body]:
        cells = [
            textwrap.wrap(cell, width, break_on_hyphens=False) if len(cell) > width else [cell]
            for cell, width in zip(row, widths, strict=True)
        ]
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            lines.append(COLUMN_SEPARATOR.join(map(str.ljust, parts, widths)).rstrip())
    return "\n".join(lines)


def format_number(value: float | None, format_spec: str = ".1f") -> str:
    """Return `value` formatted by `format_spec`, or "n/a" for None."""
    return "n/a" if value is None else MetricText(format(value, format_spec))


def format_estimate(estimate: "Estimate", format_spec: str = ".1f") -> str:
    """Return `estimate` as "value [low, high]", or "n/a" if it has no value."""
    if estimate.value is None:
        return "n/a"
    return MetricText(*(format(number, format_spec) for number in estimate if number is not None))
