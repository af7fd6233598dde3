"""The sections, charts and W&B tables of a transfer study."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bench.config.sweeps import format_cell_label, parse_sweep_point, remove_sweep_axes
from bench.reporting.charts import (
    BUDGET_AXES,
    SUCCESS_RATE_LABEL,
    Chart,
    GainChart,
    Series,
)
from bench.reporting.document import Section
from bench.reporting.presenter import StudyPresenter, format_budgets
from bench.reporting.transfer import build_transfer_sections, select_summary_row
from bench.results.studies import TransferStudy
from bench.results.transfer import TransferRow


@dataclass(frozen=True)
class TransferPresenter(StudyPresenter):
    study: TransferStudy

    summary_metrics = ("success_rate", "success_rate_correct", "svd_gain", "ssim", "seconds")

    def build_sections(self) -> list[Section]:
        return build_transfer_sections(self.study)

    def build_charts(self) -> list[Chart]:
        return [
            chart
            for rows in self._group_summary_rows().values()
            for chart in (*_iter_cost_charts(rows), *self._iter_budget_charts(rows))
            if chart.series
        ]

    def format_setup(self) -> str:
        rows = self.study.rows
        counts = {
            "images": [row.images for row in rows],
            "seeds": [row.seeds for row in rows] if any(row.seeds > 1 for row in rows) else [],
            "gradients per image": [row.gradients for row in rows if row.gradients is not None],
        }
        text = ", ".join(
            f"{_format_range(values)} {unit}" for unit, values in counts.items() if values
        )
        return f"{text}. {format_budgets(self.study.budgets.values())}"

    def get_wandb_tables(self) -> dict[str, list[Any]]:
        return {"transfer": self.study.rows}

    def get_summary_rows(self) -> list[TransferRow]:
        return [row for rows in self._group_summary_rows().values() for row in rows]

    def build_gain_charts(self) -> list[GainChart]:
        charts: dict[str, GainChart] = {}
        for row in self.get_summary_rows():
            if row.svd_gain is not None:
                chart = charts.setdefault(row.source, GainChart(row.source, row.victim, {}, {}))
                label = format_cell_label(row.attack, False, row.sweep)
                chart.gains[label] = row.get_estimate("svd_gain")
                chart.attacks[label] = row.attack
        return list(charts.values())

    def _group_summary_rows(self) -> dict[str, list[TransferRow]]:
        """Return a row per cell, by source: its transfer mean, or else its first victim."""
        rows_by_cell, rows_by_source = defaultdict(list), defaultdict(list)
        for row in self.study.rows:
            rows_by_cell[row.cell].append(row)
        for row in map(select_summary_row, rows_by_cell.values()):
            rows_by_source[row.source].append(row)
        return rows_by_source

    def _iter_budget_charts(self, rows: list[TransferRow]) -> Iterator[Chart]:
        budgets = [self.study.budgets[row.cell] for row in rows]
        sweeps = [remove_sweep_axes(row.sweep, "eps") for row in rows]
        for norm, (scale, x_label) in BUDGET_AXES.items():
            eps_values = [scale * budget.eps if budget.norm == norm else None for budget in budgets]
            yield Chart(
                f"success_{norm}/{rows[0].source}",
                _format_chart_title(rows[0], "budget"),
                x_label,
                SUCCESS_RATE_LABEL,
                _build_series(rows, eps_values, sweeps),
            )


def _format_range(values: list[int]) -> str:
    return " to ".join(map(str, sorted({min(values), max(values)})))


def _iter_cost_charts(rows: list[TransferRow]) -> Iterator[Chart]:
    costs: list[tuple[str, str, list[float | None]]] = [
        ("gradients", "gradients per image", [row.gradients or None for row in rows]),
        ("time", "seconds per image", [row.seconds and row.seconds / row.images for row in rows]),
        ("ssim", "SSIM", [row.ssim for row in rows]),
    ]
    # Where merged runs name step_size beside steps, it is usually derived from steps.
    has_step_counts = any("steps" in parse_sweep_point(row.sweep) for row in rows)
    cost_axes = ["max_gradients", "steps", *["step_size"] * has_step_counts]
    for cost_name, x_label, x_values in costs:
        is_curve = cost_name == "gradients"
        sweeps = [remove_sweep_axes(row.sweep, *cost_axes) if is_curve else "" for row in rows]
        yield Chart(
            f"success_{cost_name}/{rows[0].source}",
            _format_chart_title(rows[0], x_label),
            x_label,
            SUCCESS_RATE_LABEL,
            _build_series(rows, x_values, sweeps),
            is_scatter=not is_curve,
            is_log_x=cost_name != "ssim",
        )


def _format_chart_title(row: TransferRow, x_quantity: str) -> str:
    return f"From {row.source}: {row.victim} against {x_quantity}"


def _build_series(
    rows: list[TransferRow], x_values: Sequence[float | None], sweeps: list[str]
) -> list[Series]:
    """Return a series per attack, SVD switch and sweep, without rows whose x value is None."""
    groups = defaultdict(list)
    for row, x, sweep in zip(rows, x_values, sweeps, strict=True):
        if x is not None:
            groups[row.attack, row.svd, sweep].append((x, row.get_estimate("success_rate")))
    return [
        Series(attack, sorted(points), svd, sweep, has_intervals=True)
        for (attack, svd, sweep), points in groups.items()
    ]
