"""Render sections as plain text, in full or shortened to one screen."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from bench.reporting.document import INTERVAL_LABEL, Heading, Note, Section, Table
from bench.reporting.text import TERMINAL_WIDTH, MetricText, format_table, replace_unprintable

TERMINAL_HEIGHT = 40
RESERVED_ROW_COUNT = 6  # Of the first summary table, however long the notes are.


def render_terminal(sections: Iterable[Section]) -> str:
    """Return `sections` as plain text, wrapped at `TERMINAL_WIDTH` columns."""
    return "\n\n".join(map(_render_section, sections))


def render_screen(sections: Sequence[Section], footer: Sequence[Section], hint: str) -> str:
    """Return as much of `sections` as fits in `TERMINAL_HEIGHT` lines together with `footer`.

    Notes have priority, because they hold the warnings. Summary tables follow, and then the other
    tables in their order. If anything is omitted, the sentence `hint` says where to find it.
    """
    hint_note, selected = Note([hint]), dict[int, Section]()

    def select_first_fitting(index: int, candidates: Iterable[Section]) -> None:
        for candidate in candidates:
            trial = _insert_headings(sections, selected | {index: candidate})
            if render_terminal([*trial, hint_note, *footer]).count("\n") < TERMINAL_HEIGHT:
                selected[index] = candidate
                return

    tables = {index: item for index, item in enumerate(sections) if isinstance(item, Table)}
    summaries = {index: table for index, table in tables.items() if table.is_summary}
    for index, table in list(summaries.items())[:1]:
        select_first_fitting(index, iter_truncated_tables(table, RESERVED_ROW_COUNT))
    for index, section in enumerate(sections):
        if isinstance(section, Note):
            select_first_fitting(index, _iter_truncated_notes(section))
    for index, table in summaries.items():
        select_first_fitting(index, iter_truncated_tables(table, TERMINAL_HEIGHT))
    for index, table in tables.items():
        if not table.is_summary and len(table.rows) < TERMINAL_HEIGHT:
            select_first_fitting(index, [_narrow_table(table)])
    shown = _insert_headings(sections, selected)
    return render_terminal([*shown, *([] if shown == list(sections) else [hint_note]), *footer])


def iter_truncated_tables(table: Table, max_row_count: int) -> Iterator[Table]:
    """Yield `table` with at most `max_row_count` rows, and then with ever fewer."""
    header, *rows = table.rows
    for count in range(min(len(rows), max_row_count), 0, -1):
        omission = f"... and {len(rows) - count} more row(s)." if count < len(rows) else ""
        footnote = f"{omission} {table.footnote}".strip()
        yield table._replace(rows=[header, *rows[:count]], footnote=footnote)


def _iter_truncated_notes(note: Note) -> Iterator[Note]:
    yield note
    for count in range(min(len(note.lines) - 1, TERMINAL_HEIGHT), 0, -1):
        omission = f"... and {len(note.lines) - count} more line(s)."
        yield note._replace(lines=[*note.lines[:count], omission])


def _narrow_table(table: Table) -> Table:
    """Return `table`, without its intervals if they would split it into several blocks."""
    if "\n\n" not in format_table(table.rows, table.key_column_count):
        return table
    rows = [
        [c.number if isinstance(c, MetricText) else c.removesuffix(INTERVAL_LABEL) for c in row]
        for row in table.rows
    ]
    return table._replace(title=table.title.removesuffix(INTERVAL_LABEL), rows=rows)


def _insert_headings(sections: Sequence[Section], selected: dict[int, Section]) -> list[Section]:
    """Return `selected`, keyed by index in `sections`, with the headings that apply to them."""
    result, pending = list[Section](), list[Heading]()
    for index, section in enumerate(sections):
        if isinstance(section, Heading):
            pending = [*(item for item in pending if item.setup and not section.setup), section]
        elif index in selected:
            result += [*pending, selected[index]]
            pending = []
    return result


def _render_section(section: Section) -> str:
    if isinstance(section, Note):
        return "\n".join(map(_wrap_line if section.wrap else replace_unprintable, section.lines))
    if isinstance(section, Heading):
        blocks = list(map(_wrap_line, section))
    else:
        body = format_table(section.rows, section.key_column_count)
        blocks = [_wrap_line(section.title), body, _wrap_line(section.footnote)]
    return "\n".join(filter(None, blocks))


def _wrap_line(line: str) -> str:
    return textwrap.fill(
        replace_unprintable(line), TERMINAL_WIDTH, subsequent_indent="  ", break_on_hyphens=False
    )
