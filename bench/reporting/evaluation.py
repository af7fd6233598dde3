"""The sections, chart and W&B table of an evaluation study."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from bench.reporting.charts import BUDGET_AXES, Chart, Point, Series
from bench.reporting.document import Note, Section, Table, drop_empty_sections, mark_best
from bench.reporting.presenter import StudyPresenter, format_budgets
from bench.reporting.text import format_estimate, format_number
from bench.results.caveats import format_caveats
from bench.results.evaluation import EvaluationRow
from bench.results.flags import format_flags
from bench.results.intervals import get_estimate
from bench.results.studies import EvaluationStudy


@dataclass(frozen=True)
class EvaluationPresenter(StudyPresenter):
    study: EvaluationStudy

    summary_metrics = ("clean_accuracy", "robust_accuracy", "robust_accuracy_8bit", "seconds")

    def build_sections(self) -> list[Section]:
        rows = self.study.rows
        first, manifest = rows[0], self.study.runs[0].manifest
        lines = format_flags(flag for row in rows for flag in row.flags.split())
        lines += [
            f"{entry['model']} was also attacked by transfer from {', '.join(entry['sources'])}."
            for entry in manifest["evaluations"]
            if entry["sources"]
        ]
        if first.clean_accuracy is None:
            lines.append("The images are unlabeled: each model's clean prediction is its label.")
        sections: list[Section] = [
            _build_accuracy_table(rows),
            Note(lines + format_caveats([manifest])),
            _build_abstention_table(rows),
            _build_cost_table(rows),
        ]
        return drop_empty_sections(sections)

    def build_charts(self) -> list[Chart]:
        """Return the accuracy curves, if there are several budgets."""
        rows = self.study.rows
        if len({row.eps for row in rows}) == 1:
            return []
        scale, x_label = BUDGET_AXES[rows[0].norm]
        points: dict[str, list[Point]] = defaultdict(list)
        for row in rows:
            points[row.model].append((scale * row.eps, get_estimate(row, "robust_accuracy")))
        series = [Series(model, curve, has_intervals=True) for model, curve in points.items()]
        title = "Robust accuracy against budget"
        return [Chart("robust_accuracy_curve", title, x_label, "robust accuracy, %", series)]

    def format_setup(self) -> str:
        rows = self.study.rows
        budgets = format_budgets(row.budget for row in rows)
        return f"Protocol {rows[0].protocol}, {rows[0].images} images. {budgets}"

    def get_wandb_tables(self) -> dict[str, list[Any]]:
        return {"evaluation": self.study.rows}

    def get_summary_rows(self) -> list[EvaluationRow]:
        return self.study.rows


def _build_accuracy_table(rows: list[EvaluationRow]) -> Table:
    lines = [["model", "eps", "clean", "robust [95% interval]", "robust, 8-bit", "flags"]]
    for row in rows:
        clean, rounded = map(format_number, (row.clean_accuracy, row.robust_accuracy_8bit))
        robust = format_estimate(get_estimate(row, "robust_accuracy"))
        lines.append([row.model, row.budget.text, clean, robust, rounded, row.flags or "-"])
    for index in (3, 4):
        mark_best([line[index] for line in lines[1:]], [row.eps for row in rows])
    return Table("Accuracy, %", lines, is_summary=True, is_heat_map=True)


def _build_abstention_table(rows: list[EvaluationRow]) -> Table:
    lines = [["model", "eps", "clean abstentions", "abstentions", "wrong classes"]]
    for row in rows:
        if row.abstention_rate or row.clean_abstention_rate:
            rates = row.clean_abstention_rate, row.abstention_rate, row.success_rate
            lines.append([row.model, row.budget.text, *map(format_number, rates)])
    return Table("Abstentions, which are neither robust nor wrong, %", lines)


def _build_cost_table(rows: list[EvaluationRow]) -> Table:
    lines = [["model", "eps", "forward", "gradients", "seconds", "images broken, by attack"]]
    for row in rows:
        costs = map(format_number, (row.forward_passes, row.gradients, row.seconds))
        lines.append([row.model, row.budget.text, *costs, row.attacks or "-"])
    return Table("Cost: passes per image, and total time", lines)
