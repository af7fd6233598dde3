"""The format-independent sections of a report."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bench.reporting.text import MetricText

EMPTY_CELLS = {"", "-", "n/a"}
INTERVAL_LABEL = " [95% interval]"  # In a title or a header.


class Heading(NamedTuple):
    text: str
    setup: str = ""  # Of the study that this heading starts: its images and its budget.


class Note(NamedTuple):
    lines: list[str]
    wrap: bool = True  # False for lines with paths, which users copy from a terminal.


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # The first is the header.
    key_column_count: int | None = None  # The leading columns that identify a row.
    footnote: str = ""
    is_summary: bool = False  # It opens the HTML page, and has priority in a terminal.
    is_heat_map: bool = False  # Its cells with intervals are percentages, which HTML shades.


Section = Heading | Note | Table


def drop_empty_sections(sections: Iterable[Section]) -> list[Section]:
    """Return `sections` without empty columns, tables without values, and notes without lines."""
    sections = (_drop_empty_columns(s) if isinstance(s, Table) else s for s in sections)
    return [section for section in sections if not _is_empty(section)]


def mark_best(
    cells: Sequence[str], groups: Sequence[Hashable] = (), select: Callable[[Any], float] = max
) -> None:
    """Set `is_best` on the metrics among `cells` that show the value that `select` returns.

    `groups` has a key per cell, and cells compete only within a group. If all cells of a group
    show the same value, none is marked.
    """
    metrics_by_group = defaultdict(list)
    for cell, group in zip(cells, groups or [None] * len(cells), strict=True):
        if isinstance(cell, MetricText):
            metrics_by_group[group].append(cell)
    for metrics in metrics_by_group.values():
        if len(values := {float(metric.number) for metric in metrics}) > 1:
            for metric in metrics:
                metric.is_best = float(metric.number) == select(values)


def split_columns(table: Table, max_column_count: int) -> Iterator[Table]:
    """Yield `table` in parts that have its key columns and at most `max_column_count` others."""
    key_count = table.key_column_count or 1
    column_count = len(table.rows[0]) - key_count
    part_count = max(1, -(-column_count // max_column_count))
    for part in range(part_count):
        start, end = (key_count + column_count * n // part_count for n in (part, part + 1))
        rows = [row[:key_count] + row[start:end] for row in table.rows]
        yield table._replace(rows=rows, title=table.title + (" (continued)" if part else ""))


def _drop_empty_columns(table: Table) -> Table:
    indices = [
        index
        for index, (_, *cells) in enumerate(zip(*table.rows, strict=True))
        if index < (table.key_column_count or 1) or not EMPTY_CELLS.issuperset(cells)
    ]
    return table._replace(rows=[[row[index] for index in indices] for row in table.rows])


def _is_empty(section: Section) -> bool:
    if isinstance(section, Table):
        return len(section.rows[0]) <= (section.key_column_count or 1)
    return isinstance(section, Note) and not section.lines
