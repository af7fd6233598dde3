"""`spillover report`."""

import logging
from dataclasses import asdict
from pathlib import Path

from bench.config.schema import ReportConfig
from bench.jobs.common import attach_caveats
from bench.reporting.expectations import build_expectation_sections
from bench.reporting.figures import list_figures, render_pdf_files
from bench.reporting.html import render_html
from bench.reporting.latex import render_latex
from bench.reporting.markdown import render_markdown
from bench.reporting.run_result import ReportResult
from bench.reporting.studies import build_provenance_note, build_study_sections
from bench.reporting.wandb.logger import log_runs
from bench.reporting.wandb.summary import build_summary_run
from bench.results.evaluation import EvaluationRow
from bench.results.expectations import ExpectationChecker
from bench.results.paired_protocol import DetectorRow
from bench.results.runs import REPORTABLE_JOBS, read_runs
from bench.results.studies import Study, format_study_title, group_runs
from bench.results.transfer import TransferRow
from bench.storage.csv_codec import encode_csv
from bench.storage.history import list_stored_runs
from bench.storage.store import RUN_FORMAT, RunStore, read_job_name

log = logging.getLogger(__name__)


def run_report(config: ReportConfig) -> ReportResult:
    """Write the HTML, Markdown, LaTeX, PDF and CSV files of `config.runs` from their records."""
    expectation_checker = ExpectationChecker(config.expect)
    directories = _select_run_directories(config.runs)
    default_directory = directories[0] / "report" if len(directories) == 1 else "runs/report"
    studies = group_runs([run for path in directories for run in read_runs(path, config.all)])
    store = RunStore(Path(config.out or default_directory).expanduser(), "report")
    expectation_results = expectation_checker.check(studies)
    expectation_sections = build_expectation_sections(expectation_results)
    sections, figures = list(expectation_sections), list_figures(studies)
    for study in studies:
        sections += [*build_study_sections(study), build_provenance_note(study)]
    files = {
        "report.html": render_html(studies, figures, expectation_sections, config.pictures),
        "report.md": render_markdown(sections),
        "report.tex": render_latex(sections),
        "transfer.csv": _encode_study_rows(studies, TransferRow),
        "detection.csv": _encode_study_rows(studies, DetectorRow),
        "evaluation.csv": _encode_study_rows(studies, EvaluationRow, exact=True),
    }
    titles = {number: format_study_title(study) for number, study in enumerate(studies, 1)}
    manifest = {"format": RUN_FORMAT, "config": asdict(config), "studies": titles}
    store.publish(files | expectation_results.files, manifest, render_pdf_files(figures))
    if not config.all and any(len(list_stored_runs(path)) > 1 for path in directories):
        log.info("Reporting the last run of each directory. Set all=true to add the earlier ones.")
    summary_runs = [
        attach_caveats(build_summary_run(study, config.wandb_images), study) for study in studies
    ]
    log_runs(config, store, summary_runs)
    return ReportResult(store.output_directory, store.published, studies)


def _select_run_directories(names: list[str]) -> list[Path]:
    """Return each directory once, without runs of unreportable jobs, so that `runs/*` works."""
    paths = [Path(name).expanduser() for name in names]
    directories = list({path.resolve(): path for path in paths}.values())
    skipped = [path for path in directories if read_job_name(path) not in (None, *REPORTABLE_JOBS)]
    if len(skipped) == len(directories):
        return directories  # `read_runs` raises the error that names the job.
    for path in skipped:
        log.info("Skipping %s, which is a run of `%s`.", path, read_job_name(path))
    return [path for path in directories if path not in skipped]


def _encode_study_rows(studies: list[Study], row_class: type, exact: bool = False) -> str:
    """Return the rows of `studies` that are of `row_class` as CSV, with their study's number."""
    rows, study_numbers = [], []
    for number, study in enumerate(studies, 1):
        for row in study.rows:
            if isinstance(row, row_class):
                rows.append(row)
                study_numbers.append(number)
    return encode_csv(rows, row_class, exact, study=study_numbers)
