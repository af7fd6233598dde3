"""The tables and notes of a transfer study."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial

from bench.config.sweeps import format_cell_label, parse_sweep_point
from bench.reporting.document import (
    INTERVAL_LABEL,
    Heading,
    Note,
    Section,
    Table,
    drop_empty_sections,
    mark_best,
)
from bench.reporting.text import format_estimate, format_number
from bench.results.caveats import format_caveats
from bench.results.comparisons import iter_paired_comparisons
from bench.results.studies import TransferStudy
from bench.results.transfer import TRANSFER_MEAN, TransferRow

WHITE_BOX_NOTE = "* White-box: the victim has the source's weights. Not in the transfer mean."
MAX_LISTED_CELL_COUNT = 3  # In a warning. The tables mark all of them.

Grid = list[list[TransferRow]]  # The rows of one source, by cell and then by victim.


def build_transfer_sections(study: TransferStudy) -> list[Section]:
    """Return a summary of each source of `study`, the notes, and each source's other tables."""
    sources: dict[str, dict[object, list[TransferRow]]] = defaultdict(dict)
    for row in study.rows:
        sources[row.source].setdefault(row.cell, []).append(row)
    grids = [list(cells.values()) for cells in sources.values()]
    builder = _TableBuilder(study)
    sections: list[Section] = [builder.build_summary_table(grid) for grid in grids]
    sections.append(Note(format_caveats(run.manifest for run in study.runs) + _format_notes(study)))
    for grid in grids:
        sections += [Heading(f"Source: {grid[0][0].source}"), *builder.build_detail_tables(grid)]
    return drop_empty_sections(sections)


def select_summary_row(cell_rows: list[TransferRow]) -> TransferRow:
    """Return the transfer mean among the rows of one cell, or else its first victim."""
    return cell_rows[-1] if cell_rows[-1].victim == TRANSFER_MEAN else cell_rows[0]


class _TableBuilder:
    """Builds the tables of `study`, which have a line per cell."""

    def __init__(self, study: TransferStudy) -> None:
        self._budgets = study.budgets
        self._has_several_budgets = len(set(study.budgets.values())) > 1
        self._has_unequal_seed_counts = len({row.seeds for row in study.rows}) > 1
        self._comparisons = list(iter_paired_comparisons(study))

    def build_summary_table(self, grid: Grid) -> Table:
        rows = list(map(select_summary_row, grid))
        victim = _format_victim_label(rows[0])
        header = ["attack", victim, "SVD gain", "SSIM", "PSNR", "LPIPS", "gradients"]
        body = [
            [
                self._format_label(row),
                format_estimate(row.get_estimate("success_rate")),
                format_estimate(row.get_estimate("svd_gain"), "+.1f"),
                format_number(row.ssim, ".4f"),
                format_number(row.psnr),
                format_number(row.lpips, ".3f"),
                format_number(row.gradients, "d"),
            ]
            for row in rows
        ]
        groups = list(map(self._get_group, rows))
        for index, select in {1: max, 3: max, 4: max, 5: min}.items():
            mark_best([line[index] for line in body], groups, select)
        title = f"Summary from {rows[0].source}, with success over all images in %{INTERVAL_LABEL}"
        return Table(title, [header, *body], 1, _get_footnote(rows), is_summary=True)

    def build_detail_tables(self, grid: Grid) -> list[Table]:
        """Return the tables of one source, the most important first."""
        victim_grid = [rows[:1] if _has_one_victim(rows) else rows for rows in grid]
        if grid[0][0].clean_accuracy is None:
            scopes = {"": "unlabeled images"}
        else:
            scopes = {"": "all images", "_correct": "correctly classified images"}
        rate_table, *other_tables = (
            self._build_rate_table(f"Success rate over {scope}", victim_grid, suffix)
            for suffix, scope in scopes.items()
        )
        other_tables += [
            self._build_victim_table(
                f"SVD gain over {scope}, points{INTERVAL_LABEL}",
                [rows for rows in victim_grid if rows[0].svd_gain is not None],
                partial(_format_metric, f"svd_gain{suffix}", "+.1f"),
            )
            for suffix, scope in scopes.items()
        ]
        return [
            rate_table,
            *self._build_abstention_tables(grid),
            *self._build_comparison_tables(grid[0][0].source),
            self._build_cost_table(grid),
            *other_tables,
            _build_defence_table(grid),
        ]

    def _format_label(self, row: TransferRow) -> str:
        label = format_cell_label(row.attack, row.svd, row.sweep)
        if self._has_several_budgets and "eps" not in parse_sweep_point(row.sweep):
            label += f" eps={self._budgets[row.cell].text}"  # The attack's own setting.
        if self._has_unequal_seed_counts and row.seeds > 1:
            label += f" ({row.seeds} seeds)"
        return f"{label}!" if row.dead_gradients else label

    def _get_group(self, row: TransferRow) -> Hashable:
        """Return the key of the rows that `row` competes with."""
        gradient_limit = parse_sweep_point(row.sweep).get("max_gradients")
        return self._budgets[row.cell], row.targeted, gradient_limit

    def _build_victim_table(
        self, title: str, grid: Grid, format_value: Callable[[TransferRow], str]
    ) -> Table:
        """Return a table with a column per victim, and "n/a" where a cell lacks that column."""
        values = [{_format_victim_label(row): format_value(row) for row in rows} for rows in grid]
        victims = list(dict.fromkeys(victim for cell_values in values for victim in cell_values))
        body = [
            [self._format_label(rows[0]), *(cell_values.get(victim, "n/a") for victim in victims)]
            for rows, cell_values in zip(grid, values, strict=True)
        ]
        footnote = _get_footnote([row for rows in grid for row in rows])
        return Table(title, [["attack", *victims], *body], 1, footnote)

    def _build_rate_table(self, title: str, grid: Grid, field_suffix: str) -> Table:
        table = self._build_victim_table(
            f"{title}, %{INTERVAL_LABEL}",
            grid,
            partial(_format_metric, f"success_rate{field_suffix}", ".1f"),
        )
        for column in zip(*table.rows[1:], strict=True):
            mark_best(column, [self._get_group(rows[0]) for rows in grid])
        if not field_suffix and grid[0][0].clean_accuracy is not None:
            _insert_clean_row(table, "clean accuracy", grid, "clean_accuracy")
        return table._replace(is_heat_map=True)

    def _build_abstention_tables(self, grid: Grid) -> list[Table]:
        grid = [[row for row in rows if row.defence] for rows in grid]
        if not any(r.abstention_rate or r.clean_abstention_rate for rows in grid for r in rows):
            return []
        title = "Abstentions, which are not successes, %"
        table = self._build_victim_table(title, grid, lambda r: format_number(r.abstention_rate))
        _insert_clean_row(table, "none", grid, "clean_abstention_rate")
        return [table]

    def _build_comparison_tables(self, source: str) -> list[Table]:
        """Return a table for each transfer mean of `source` that is compared with baselines."""
        header = ["baseline", "paired difference, points", "failure ratio, % of the baseline's"]
        tables: dict[TransferRow, Table] = {}
        for row, baseline, difference, failure_ratio in self._comparisons:
            if row.source == source:
                title = f"Paired comparison of {self._format_label(row)} in the {TRANSFER_MEAN}"
                table = tables.setdefault(row, Table(title + INTERVAL_LABEL, [header], 1))
                metrics = format_estimate(difference, "+.1f"), format_estimate(failure_ratio, ".0f")
                table.rows.append([self._format_label(baseline), *metrics])
        return list(tables.values())

    def _build_cost_table(self, grid: Grid) -> Table:
        header = ["attack", "layer", "L-inf", "L2", "seconds", "s per image", "precision"]
        body = [
            [
                self._format_label(row),
                row.svd_layer or row.feature_layer or "-",
                f"{row.linf_levels}/255",
                format_number(row.l2, ".3g"),
                format_number(row.seconds),
                format_number(row.seconds and row.seconds / row.images, ".3f"),
                row.precision or "n/a",
            ]
            for row, *_ in grid
        ]
        return Table("Largest perturbation and time", [header, *body], key_column_count=1)


def _has_one_victim(cell_rows: list[TransferRow]) -> bool:
    """Return whether the transfer mean in `cell_rows` would only repeat their one victim."""
    return sum(row.victim != TRANSFER_MEAN for row in cell_rows) == 1


def _format_metric(name: str, format_spec: str, row: TransferRow) -> str:
    return format_estimate(row.get_estimate(name), format_spec)


def _format_victim_label(row: TransferRow) -> str:
    return f"{row.victim}*" if row.white_box else row.victim


def _get_footnote(rows: list[TransferRow]) -> str:
    return WHITE_BOX_NOTE if any(row.white_box for row in rows) else ""


def _insert_clean_row(table: Table, label: str, grid: Grid, field_name: str) -> None:
    """Insert each victim's `field_name`, which no attack changes, as the first line of `table`."""
    values = {_format_victim_label(row): getattr(row, field_name) for rows in grid for row in rows}
    table.rows.insert(1, [label, *(format_number(values[name]) for name in table.rows[0][1:])])


def _build_defence_table(grid: Grid) -> Table:
    header = ["victim", "defence", "backbone", "as published"]
    body = [
        [row.victim, row.defence, row.backbone, row.published] for row in grid[0] if row.defence
    ]
    return Table("Defences", [header, *body], key_column_count=1)


def _format_notes(study: TransferStudy) -> list[str]:
    rows, lines = study.summary.results, []
    if dead_rows := list({row.cell: row for row in rows if row.dead_gradients}.values()):
        lines += [
            f"! {format_cell_label(row.attack, row.svd, row.sweep)} from {row.source}: zero or "
            f"non-finite gradient on {row.dead_gradients} of {row.images} images."
            for row in dead_rows[:MAX_LISTED_CELL_COUNT]
        ]
        if (other_count := len(dead_rows) - MAX_LISTED_CELL_COUNT) > 0:
            lines.append(f"! {other_count} more cell(s) have such images: see dead_gradients.")
        lines.append("Attack failure on those images is not robustness.")
    if rows[0].clean_accuracy is None:
        lines.append("The images are unlabeled: each model's clean prediction is its label.")
    if targeted := ", ".join(dict.fromkeys(row.attack for row in rows if row.targeted)):
        lines.append(f"Targeted, so success is a prediction of the target class: {targeted}.")
    lines += [
        f"{row.victim} resizes the stored images to {row.victim_resize}."
        for row in rows
        if row.victim_resize
    ]
    lines += [
        f"{row.source} has a fixed input size, so inputs that DIM enlarged were resized."
        for row in rows
        if row.resized_back and not row.feature_layer
    ]
    return list(dict.fromkeys(lines))
