"""The W&B run that summarizes a study. A sweep agent reads its metric from this run."""

import io
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from bench.reporting.charts import Chart
from bench.reporting.examples import read_examples
from bench.reporting.studies import create_presenter
from bench.reporting.wandb.logger import WandbRun
from bench.reporting.wandb.redaction import redact_paths
from bench.results.studies import Study
from bench.storage.files import compute_content_key
from bench.storage.layout import sanitize_filename

MAX_TABLE_ROW_COUNT = 10_000  # W&B silently truncates a longer table.
EXCLUDED_COLUMNS = ("images_dir",)  # It contains the source's path, with underscores for slashes.


def build_summary_run(study: Study, include_examples: bool) -> WandbRun:
    """Return the summary run of `study`, with its example images if `include_examples`."""
    presenter, metrics = create_presenter(study), {}
    rows = presenter.get_summary_rows()
    for name in presenter.summary_metrics:
        if values := [getattr(row, name) for row in rows if getattr(row, name) is not None]:
            metrics[name] = fmean(values)
    tables = [list(map(asdict, table)) for table in presenter.get_wandb_tables().values()]
    key = compute_content_key([*tables, include_examples])
    run = study.runs[0]
    config = {"job": run.job, "data": Path(run.manifest["config"]["data"]).name}
    build_panels = partial(_build_panels, study, include_examples)
    return WandbRun("summary", key, config, [metrics], build_panels)


def _build_panels(study: Study, include_examples: bool, wandb: Any) -> dict[str, Any]:
    presenter, panels = create_presenter(study), {}
    for name, rows in presenter.get_wandb_tables().items():
        for page, start in enumerate(range(0, len(rows), MAX_TABLE_ROW_COUNT), 1):
            page_rows = [asdict(row) for row in rows[start : start + MAX_TABLE_ROW_COUNT]]
            columns = [column for column in page_rows[0] if column not in EXCLUDED_COLUMNS]
            values = [[row[column] for column in columns] for row in page_rows]
            key = f"{name}_table_{page}" if page > 1 else f"{name}_table"
            panels[key] = _build_table(wandb, columns, values)
    gains = [
        [f"{chart.source} {label}", *gain]
        for chart in presenter.build_gain_charts()
        for label, gain in chart.gains.items()
    ]
    if gains:
        table = _build_table(wandb, ["cell", "gain", "low", "high"], gains)
        panels["svd_gains"] = wandb.plot.bar(table, "cell", "gain", "SVD gain, points")
    for chart in presenter.build_charts():
        # Keys become file names, and user-supplied names may contain any character.
        key_parts = redact_paths(chart.key).split("/", 1)
        panels["/".join(map(sanitize_filename, key_parts))] = _build_plot(wandb, chart)
    if include_examples:
        panels["examples"] = [
            wandb.Image(Image.open(io.BytesIO(png)), caption=f"{view}: {redact_paths(caption)}")
            for caption, pngs, _ in read_examples(study.runs)
            for view, png in pngs.items()
        ]
    return panels


def _build_plot(wandb: Any, chart: Chart) -> Any:
    points = [[series.label, x, *y] for series in chart.series for x, y in series.points]
    x_column, y_column = (label.partition(",")[0] for label in (chart.x_label, chart.y_label))
    table = _build_table(wandb, ["series", x_column, y_column, "low", "high"], points)
    title = redact_paths(chart.title)
    if chart.is_scatter:
        return wandb.plot.scatter(table, x_column, y_column, title=title)
    return wandb.plot.line(table, x_column, y_column, stroke="series", title=title)


def _build_table(wandb: Any, columns: list[str], rows: list[list[Any]]) -> Any:
    table = wandb.Table(columns, redact_paths(rows))
    # Log it as a run file only. An artifact copy is recorded by its absolute staging path.
    table._log_type = "table-file"
    return table
