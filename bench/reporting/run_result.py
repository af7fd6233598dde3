"""What a job returns, and what `load_run` reads back from a run directory."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from bench.common.errors import ConfigError
from bench.reporting.analysis import build_analysis_sections
from bench.reporting.audit import build_audit_note
from bench.reporting.document import Note, Section, Table, drop_empty_sections
from bench.reporting.expectations import build_expectation_sections
from bench.reporting.html import render_notebook_html
from bench.reporting.screening import build_screening_sections
from bench.reporting.studies import build_study_sections
from bench.reporting.terminal import iter_truncated_tables, render_screen, render_terminal
from bench.reporting.training import build_training_sections
from bench.results.analysis import CkaRow
from bench.results.attack_metrics import AttackRow
from bench.results.audit import AuditRow
from bench.results.detection_records import AttackRecord, DetectionRecord
from bench.results.evaluation import EvaluationRow
from bench.results.expectations import ExpectationResults, ExpectationRow
from bench.results.paired_protocol import DetectorRow
from bench.results.paper_protocol import DecisionRow, PaperRow, TopKRow
from bench.results.records import EvaluationRecord, TransferRecord
from bench.results.runs import REPORTABLE_JOBS, read_runs
from bench.results.screening import ScreenRow
from bench.results.studies import Study, TransferStudy, group_runs
from bench.results.training import EpochRow
from bench.results.transfer import TransferRow
from bench.storage.csv_codec import decode_csv, read_dataframe
from bench.storage.manifest import decode_manifest
from bench.storage.store import EXPECTATIONS_FILENAME, read_job_name

if TYPE_CHECKING:  # pandas is imported on the first access to a table, which no command makes.
    from pandas import DataFrame

MAX_EXPECTATION_ROW_COUNT = 8  # In a terminal.


def _declare_table(filename: str, row_class: type) -> "cached_property[DataFrame]":
    return cached_property(lambda result: result.read_table(filename, row_class))


@dataclass(repr=False)
class RunResult:
    """The outputs of one finished job. Printing it gives the command's summary.

    Attributes:
        directory: The run directory.
        files: The content of run.json and of each CSV file, as this job wrote them.
        studies: The records of a `transfer`, `score`, `detect`, `evaluate` or `report` job.
    """

    main_output: ClassVar[str] = "results.csv"

    directory: Path
    files: Mapping[str, bytes]
    studies: list[Study] = field(default_factory=list)

    expectations = _declare_table(EXPECTATIONS_FILENAME, ExpectationRow)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The content of run.json."""
        return (
            decode_manifest(self.files["run.json"], self.directory)
            if "run.json" in self.files
            else {}
        )

    @property
    def outcome(self) -> str:
        """The worst outcome of the expectations, a key of `EXPECTATION_STATUSES`."""
        return self._expectation_results.overall

    def read_table(self, filename: str, row_class: type) -> "DataFrame":
        """Return the CSV file `filename`, with the column types of the dataclass `row_class`."""
        return read_dataframe(self.files.get(filename, b""), row_class)

    def build_sections(self) -> list[Section]:
        """Return the job's tables and notes."""
        return [section for study in self.studies for section in build_study_sections(study)]

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        footer = [
            next(iter_truncated_tables(section, MAX_EXPECTATION_ROW_COUNT))
            if isinstance(section, Table)
            else section
            for section in self._build_footer()
        ]
        return render_screen(self.build_sections(), footer, self._format_hint())

    def _repr_html_(self) -> str:
        return render_notebook_html([*self.build_sections(), *self._build_footer()], self.studies)

    def _format_hint(self) -> str:
        """Return the sentence that says where to find what does not fit a terminal."""
        if self.studies and self.main_output == "results.csv":
            return "This is a summary. `spillover report` writes all tables."
        return f"This is a summary. {self.main_output} has the rest."

    def _build_footer(self) -> list[Section]:
        lines = [f"Not run: {reason}" for reason in self.manifest.get("not_run", {}).values()]
        plots = self.manifest.get("plots", ())
        lines += [f"Plot: {self.directory / name}" for name in plots if name.endswith(".png")]
        lines.append(f"Results: {self.directory / self.main_output}")
        return [Note(lines, wrap=False), *build_expectation_sections(self._expectation_results)]

    @property
    def _expectation_results(self) -> ExpectationResults:
        return ExpectationResults(self._decode_rows(EXPECTATIONS_FILENAME, ExpectationRow))

    def _decode_rows(self, filename: str, row_class: type) -> list[Any]:
        return decode_csv(self.files.get(filename, b""), row_class)


class TransferResult(RunResult):
    """`results` and `means` have a row per cell and victim, `records` a row per image."""

    results = _declare_table("results.csv", TransferRow)
    means = _declare_table("means.csv", TransferRow)
    records = _declare_table("records.csv", TransferRecord)


@dataclass(repr=False)
class DryRunResult(TransferResult):
    """The grid and its estimated time. Its tables are empty."""

    sections: list[Section] = field(default_factory=list)

    def __repr__(self) -> str:
        return render_terminal(self.sections)  # In full: no file holds the rest.

    def _repr_html_(self) -> str:
        return render_notebook_html(self.sections, [])


class ScoreResult(TransferResult):
    """As `TransferResult`, with each image's distance from its original in `audit`."""

    audit = _declare_table("audit.csv", AuditRow)

    def build_sections(self) -> list[Section]:
        rows, (study,) = self._decode_rows("audit.csv", AuditRow), self.studies
        assert isinstance(study, TransferStudy)
        (budget,) = filter(None, study.budgets.values())
        return [*super().build_sections(), build_audit_note(rows, budget)]


class DetectResult(RunResult):
    """Each table is the CSV file of its name."""

    results = _declare_table("results.csv", DetectorRow)
    records = _declare_table("records.csv", DetectionRecord)
    attacks = _declare_table("attacks.csv", AttackRow)
    images = _declare_table("images.csv", AttackRecord)
    paper = _declare_table("paper.csv", PaperRow)
    decisions = _declare_table("decisions.csv", DecisionRow)
    top_k = _declare_table("top_k.csv", TopKRow)


class EvaluateResult(RunResult):
    """`results` has a row per model and budget, `records` a row per image of each."""

    results = _declare_table("results.csv", EvaluationRow)
    records = _declare_table("records.csv", EvaluationRecord)


class TrainResult(RunResult):
    """`results` has a row per epoch. `directory` is a model for the other jobs."""

    results = _declare_table("results.csv", EpochRow)

    def build_sections(self) -> list[Section]:
        return build_training_sections(
            self._decode_rows("results.csv", EpochRow), self.manifest, self.directory
        )


class AnalyzeResult(RunResult):
    """`results` has a row per cell, compared model and layer."""

    results = _declare_table("results.csv", CkaRow)

    def build_sections(self) -> list[Section]:
        return drop_empty_sections(
            build_analysis_sections(self._decode_rows("results.csv", CkaRow))
        )


class ScreenResult(RunResult):
    """`results` has a row per image."""

    results = _declare_table("results.csv", ScreenRow)

    def build_sections(self) -> list[Section]:
        rows = self._decode_rows("results.csv", ScreenRow)
        return build_screening_sections(rows, self.manifest["detector"])


class ReportResult(RunResult):
    """Each table holds the rows of every study of its type, numbered in the column `study`."""

    main_output = "report.html"

    transfer = _declare_table("transfer.csv", TransferRow)
    detection = _declare_table("detection.csv", DetectorRow)
    evaluation = _declare_table("evaluation.csv", EvaluationRow)

    def build_sections(self) -> list[Section]:
        runs = [run for study in self.studies for run in study.runs]
        names = dict.fromkeys(name for run in runs for name in run.manifest["not_run"])
        notes = [Note([f"Not run: {', '.join(names)}."])] if names else []
        return [*notes, *super().build_sections()]


RESULT_CLASSES: dict[str, type[RunResult]] = {
    "transfer": TransferResult,
    "score": ScoreResult,
    "detect": DetectResult,
    "evaluate": EvaluateResult,
    "train": TrainResult,
    "analyze": AnalyzeResult,
    "screen": ScreenResult,
    "report": ReportResult,
}


def load_run(directory: str | os.PathLike[str]) -> RunResult:
    """Return the result of the last job that finished in `directory`. Needs no model or data."""
    directory = Path(directory).expanduser()
    job = read_job_name(directory)
    if job not in RESULT_CLASSES or not (directory / "run.json").is_file():
        raise ConfigError(f"{directory} holds no finished run.")
    studies = group_runs(read_runs(directory)) if job in REPORTABLE_JOBS else []
    paths = [directory / "run.json", *directory.glob("*.csv")]
    return RESULT_CLASSES[job](directory, {path.name: path.read_bytes() for path in paths}, studies)
