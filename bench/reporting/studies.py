"""The presenter of each type of study, and the sections of a study."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.reporting.detection_presenter import DetectionPresenter
from bench.reporting.document import Heading, Note, Section
from bench.reporting.evaluation import EvaluationPresenter
from bench.reporting.presenter import StudyPresenter
from bench.reporting.transfer_presenter import TransferPresenter
from bench.results.flags import format_gradient_warnings
from bench.results.runs import RunRecord
from bench.results.studies import (
    DetectionStudy,
    EvaluationStudy,
    Study,
    TransferStudy,
    format_study_title,
)

PRESENTER_CLASSES: dict[type, Callable[[Any], StudyPresenter]] = {
    TransferStudy: TransferPresenter,
    DetectionStudy: DetectionPresenter,
    EvaluationStudy: EvaluationPresenter,
}


def create_presenter(study: Study) -> StudyPresenter:
    """Return the presenter for the type of `study`."""
    return PRESENTER_CLASSES[type(study)](study)


def build_study_sections(study: Study) -> list[Section]:
    """Return the heading, tables and notes of `study`."""
    presenter = create_presenter(study)
    heading = Heading(format_study_title(study), presenter.format_setup())
    sections = presenter.build_sections()
    if warnings := format_gradient_warnings(study.runs):  # Directly below the first table.
        sections.insert(1, Note(warnings))
    return [heading, *sections]


def build_provenance_note(study: Study) -> Note:
    """Return a note on the data, hardware and versions of `study`."""
    return Note(list(dict.fromkeys(line for run in study.runs for line in _format_provenance(run))))


def _format_provenance(run: RunRecord) -> list[str]:
    manifest = run.manifest
    versions = ", ".join(f"{name} {manifest['versions'][name]}" for name in ("spillover", "torch"))
    data, hardware = Path(manifest["config"]["data"]).name, manifest["hardware"]
    not_run = [f"Not run: {name}." for name in manifest.get("not_run", ())]
    return [*not_run, f"Images: {data}. Run on {hardware}; {versions}."]
