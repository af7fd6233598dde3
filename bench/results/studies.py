"""A study: the records of one or more runs that belong in one table, and their metrics."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.config.values import parse_pixel_amount
from bench.results.detection import DetectionTables, build_detection_tables
from bench.results.detection_records import AttackRecord, DetectionRecord
from bench.results.evaluation import EvaluationRow, group_by_model_and_eps, summarize_evaluation
from bench.results.paired_protocol import DetectorRow
from bench.results.records import CellName, EvaluationRecord, TransferRecord
from bench.results.runs import RunRecord
from bench.results.stored_cells import (
    BudgetSpec,
    disambiguate_cells,
    get_budget,
    iter_stored_cells,
    merge_seeds,
)
from bench.results.transfer import TransferRow, TransferSummary, summarize_records
from defenses.decisions import Costs, get_application_costs


@dataclass(frozen=True)
class TransferStudy:
    """Runs of `transfer` or `score` on the same images, labels and victims."""

    runs: list[RunRecord]
    records: list[TransferRecord]  # Cells that differ only in their seed have one `sweep`.
    summary: TransferSummary
    budgets: dict[CellName, BudgetSpec]

    @property
    def rows(self) -> list[TransferRow]:
        """The rows of results.csv, and then those of means.csv."""
        return self.summary.results + self.summary.means


@dataclass(frozen=True)
class DetectionStudy:
    """A single run of `detect`."""

    runs: list[RunRecord]
    records: list[DetectionRecord]
    attack_records: list[AttackRecord]
    tables: DetectionTables
    classes: int
    costs: dict[str, Costs]
    budgets: dict[str, BudgetSpec | None]  # By attack.

    @property
    def rows(self) -> list[DetectorRow]:
        """The rows of results.csv."""
        return self.tables.results


@dataclass(frozen=True)
class EvaluationStudy:
    """A single run of `evaluate`."""

    runs: list[RunRecord]
    records: list[EvaluationRecord]
    rows: list[EvaluationRow]  # Those of results.csv.


Study = TransferStudy | DetectionStudy | EvaluationStudy


def format_study_title(study: Study) -> str:
    """Return the type of `study` and its run directories."""
    directories = ", ".join(dict.fromkeys(str(run.directory) for run in study.runs))
    return f"{type(study).__name__.removesuffix('Study')}: {directories}"


def group_runs(runs: Sequence[RunRecord]) -> list[Study]:
    """Group `runs` into studies. Cells are paired only on the same images, labels and victims."""
    single_run_builders: dict[str, Callable[[RunRecord], Study]] = {
        "detect": build_detection_study,
        "evaluate": build_evaluation_study,
    }
    groups: dict[object, list[RunRecord]] = defaultdict(list)
    for index, run in enumerate(runs):
        groups[index if run.job in single_run_builders else _compute_group_key(run)].append(run)
    return [
        single_run_builders[group[0].job](*group)
        if group[0].job in single_run_builders
        else build_transfer_study(group)
        for group in groups.values()
    ]


def _compute_group_key(run: RunRecord) -> frozenset[tuple[str, str, str, int]]:
    data_key = run.manifest["data"]["key"]
    keys = {model["name"]: model["key"] + data_key for model in run.manifest["models"]}
    return frozenset(
        (record.victim, keys[record.victim], record.image, record.label) for record in run.records
    )


def build_detection_study(run: RunRecord) -> DetectionStudy:
    """Return the study of `run`, a run of `detect`."""
    manifest = run.manifest
    config, class_count = manifest["config"], manifest["models"][0]["classes"]
    costs = get_application_costs(config["costs"])
    adaptive_eps = parse_pixel_amount("adaptive_eps", manifest["adaptive_eps"])
    budgets = {cell["attack"]: get_budget(cell["settings"]) for cell in manifest["cells"]}
    tables = build_detection_tables(
        run.attack_records, run.records, class_count, config["top_k"], costs, adaptive_eps, budgets
    )
    return DetectionStudy(
        [run], run.records, run.attack_records, tables, class_count, costs, budgets
    )


def build_evaluation_study(run: RunRecord) -> EvaluationStudy:
    """Return the study of `run`, a run of `evaluate`."""
    rows = list(map(summarize_evaluation, group_by_model_and_eps(run.records)))
    return EvaluationStudy([run], run.records, rows)


def build_transfer_study(runs: list[RunRecord], by_seed: bool = False) -> TransferStudy:
    """Return the study of `runs`, which have the same images, labels and victims.

    With `by_seed`, each seed has rows of its own.
    """
    cells = [cell for run in runs for cell in iter_stored_cells(run)]
    if len(runs) > 1:
        cells = list(disambiguate_cells(cells))
    if not by_seed:
        cells = list(merge_seeds(cells))
    records = [record for cell in cells for record in cell.records]
    budgets = {cell.records[0].cell: cell.budget for cell in cells}
    return TransferStudy(runs, records, summarize_records(records), budgets)
