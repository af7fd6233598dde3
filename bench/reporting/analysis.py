"""The CKA tables."""

from collections import defaultdict

from bench.reporting.document import Section, Table
from bench.reporting.text import format_estimate, format_number
from bench.results.analysis import CellId, CkaRow
from bench.results.intervals import get_estimate


def build_analysis_sections(rows: list[CkaRow]) -> list[Section]:
    """Return a table of `rows` per source and compared model, with a column per layer."""
    comparisons: dict[tuple[str, str], list[CkaRow]] = defaultdict(list)
    for row in rows:
        comparisons[row.source, row.compared_with].append(row)
    return [_build_cka_table(comparison_rows) for comparison_rows in comparisons.values()]


def _build_cka_table(rows: list[CkaRow]) -> Table:
    cells: dict[CellId, list[CkaRow]] = defaultdict(list)
    for row in rows:
        cells[CellId(row.attack, row.svd, row.sweep)].append(row)
    lines = [["images", "metric", *(row.layer for row in next(iter(cells.values())))]]
    for cell, cell_rows in cells.items():
        lines.append([cell.title, "CKA", *(format_number(row.cka, ".4f") for row in cell_rows)])
        lines.append(["", "debiased", *(format_number(row.debiased, ".4f") for row in cell_rows)])
        if any(row.svd_change is not None for row in cell_rows):
            changes = (
                format_estimate(get_estimate(row, "svd_change"), "+.3f") for row in cell_rows
            )
            lines.append(["", "SVD change", *changes])
    title = f"{rows[0].source} compared with {rows[0].compared_with}, {rows[0].images} images"
    return Table(title, lines, key_column_count=2, is_summary=True)
