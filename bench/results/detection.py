"""All tables of a detection run, from its records."""

from dataclasses import dataclass, field

from bench.results.attack_metrics import AttackRow, summarize_attack
from bench.results.detection_records import (
    AttackRecord,
    DetectionRecord,
    group_by_attack_and_model,
    group_by_detector_and_attack,
)
from bench.results.paired_protocol import DetectorRow, summarize_detector
from bench.results.paper_protocol import (
    DecisionRow,
    PaperRow,
    TopKRow,
    build_decision_row,
    is_verifier,
    iter_paper_rows,
    iter_top_k_rows,
)
from bench.results.stored_cells import BudgetSpec
from bench.storage.csv_codec import encode_csv
from defenses.decisions import Costs


@dataclass(frozen=True)
class DetectionTables:
    """The rows of each CSV table of a detection run."""

    attacks: list[AttackRow]
    results: list[DetectorRow] = field(default_factory=list)
    paper: list[PaperRow] = field(default_factory=list)
    decisions: list[DecisionRow] = field(default_factory=list)
    top_k: list[TopKRow] = field(default_factory=list)

    def encode_files(
        self, attacks: list[AttackRecord], records: list[DetectionRecord]
    ) -> dict[str, str]:
        """Return the CSV text of the tables and of `attacks` and `records`, by file name."""
        return {
            "images.csv": encode_csv(attacks, AttackRecord),
            "records.csv": encode_csv(records, DetectionRecord, exact=True),
            "attacks.csv": encode_csv(self.attacks, AttackRow),
            "paper.csv": encode_csv(self.paper, PaperRow),
            "decisions.csv": encode_csv(self.decisions, DecisionRow),
            "top_k.csv": encode_csv(self.top_k, TopKRow),
            "results.csv": encode_csv(self.results, DetectorRow),
        }


def build_detection_tables(
    attack_records: list[AttackRecord],
    records: list[DetectionRecord],
    class_count: int,
    top_k: list[int],
    applications: dict[str, Costs],
    adaptive_eps: float | None,
    budgets: dict[str, BudgetSpec | None],
) -> DetectionTables:
    """Return the tables of a detection run.

    Args:
        attack_records: Those of one attack and one model are consecutive.
        records: Those of one detector and one attack are consecutive.
        class_count: The classifier's number of classes.
        top_k: The fixed values of k at which verifiers are evaluated.
        applications: The decision costs, by application name.
        adaptive_eps: The L-infinity budget of the adaptive attack.
        budgets: By attack. None is a minimum-norm attack.
    """
    attack_groups = group_by_attack_and_model(attack_records)
    tables = DetectionTables([summarize_attack(columns) for columns in attack_groups])
    for columns in group_by_detector_and_attack(records):
        budget = budgets[columns.attack[0]]
        tables.results.append(
            summarize_detector(columns, adaptive_eps, budget.eps if budget else None)
        )
        tables.paper.extend(iter_paper_rows(columns, sorted({k for k in top_k if k < class_count})))
        if is_verifier(columns):
            for application, costs in applications.items():
                tables.decisions.append(
                    build_decision_row(columns, class_count, application, costs)
                )
            tables.top_k.extend(iter_top_k_rows(columns, class_count))
    return tables
