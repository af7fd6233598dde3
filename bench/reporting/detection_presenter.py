"""The sections, charts and W&B tables of a detection study."""

from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.common.arrays import Array
from bench.reporting.charts import Chart, Point, Series
from bench.reporting.detection import build_detection_sections
from bench.reporting.document import Section
from bench.reporting.presenter import StudyPresenter
from bench.results.detection_records import format_attack_label, group_by_detector_and_attack
from bench.results.intervals import Estimate
from bench.results.paired_protocol import DetectorRow, get_pair_mask
from bench.results.paper_protocol import get_categories_and_ranks, is_verifier
from bench.results.roc import compute_roc_curve
from bench.results.studies import DetectionStudy
from defenses.decisions import count_decisions

MAX_CURVE_POINT_COUNT = 200
ROC_AXIS_LABELS = ("false positive rate, %", "true positive rate, %")


@dataclass(frozen=True)
class DetectionPresenter(StudyPresenter):
    study: DetectionStudy

    summary_metrics = ("auc", "tpr_at_5_fpr", "tpr_at_1_fpr")

    def build_sections(self) -> list[Section]:
        return build_detection_sections(self.study)

    def build_charts(self) -> list[Chart]:
        roc_series: dict[str, list[Series]] = defaultdict(list)
        cost_charts = []
        for frame in group_by_detector_and_attack(self.study.records):
            is_pair = get_pair_mask(frame)
            clean_scores = frame.clean_score[is_pair]
            if is_pair.any() and not np.isnan(clean_scores).any():
                curve = compute_roc_curve(clean_scores, frame.adversarial_score[is_pair])
                attack = format_attack_label(frame.attack[0], frame.source[0])
                roc_series[attack].append(Series(frame.detector[0], _sample_curve(*curve)))
            if is_verifier(frame):
                cost_charts.append(self._build_cost_chart(frame))
        roc_charts = [
            Chart(f"roc/{attack}", f"ROC under {attack}", *ROC_AXIS_LABELS, series)
            for attack, series in roc_series.items()
        ]
        return roc_charts + cost_charts

    def format_setup(self) -> str:
        attacks_by_budget = defaultdict(list)
        for attack, budget in self.study.budgets.items():
            attacks_by_budget[budget.description if budget else "minimum norm"].append(attack)
        budgets = "; ".join(
            f"{budget} ({', '.join(attacks)})" for budget, attacks in attacks_by_budget.items()
        )
        image_count = self.study.runs[0].manifest["data"]["images"]
        return f"{image_count} images. Budget: {budgets}."

    def get_wandb_tables(self) -> dict[str, list[Any]]:
        tables = self.study.tables
        return {"attacks": tables.attacks, "results": tables.results, "decisions": tables.decisions}

    def get_summary_rows(self) -> list[DetectorRow]:
        return self.study.rows

    def _build_cost_chart(self, frame: SimpleNamespace) -> Chart:
        """Return the cost against k of each application, for one verifier under one attack."""
        k_values = np.arange(1, self.study.classes + 1)
        categories, ranks = get_categories_and_ranks(frame, "test")
        rates = count_decisions(categories, ranks, k_values) / len(categories)
        series = [
            Series(application, _sample_curve(k_values, costs.compute_total(rates)))
            for application, costs in self.study.costs.items()
        ]
        detector, attack = frame.detector[0], format_attack_label(frame.attack[0], frame.source[0])
        title = f"{detector} under {attack}: cost against k"
        return Chart(f"cost/{detector}/{attack}", title, "k", "cost per image", series)


def _sample_curve(x_values: Array, y_values: Array) -> list[Point]:
    """Return at most `MAX_CURVE_POINT_COUNT` points, evenly spaced by index."""
    positions = np.linspace(0, len(x_values) - 1, MAX_CURVE_POINT_COUNT)
    indices = np.unique(positions.round().astype(int))
    return [(float(x_values[index]), Estimate(float(y_values[index]))) for index in indices]
