"""The figures of a report, in which an attack, model or detector has one color throughout."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bench.reporting.chart_images import render_chart, render_gain_chart
from bench.reporting.charts import Chart
from bench.reporting.plots import Palette, list_sweep_plots, render_sweep_plot
from bench.reporting.studies import create_presenter
from bench.reporting.text import to_slug
from bench.results.studies import Study, TransferStudy


class Figure(NamedTuple):
    caption: str
    render: Callable[[str], bytes]  # From a file format, such as "pdf".
    is_wide: bool = False


def list_figures(studies: list[Study]) -> list[list[Figure]]:
    """Return the figures of each of `studies`, without those that would show no variation in x."""
    charts = [create_presenter(study).build_charts() for study in studies]
    names: dict[type, list[str]] = defaultdict(list)  # Each type of study has its own palette.
    for study, study_charts in zip(studies, charts, strict=True):
        if isinstance(study, TransferStudy):
            names[type(study)] += [row.attack for row in study.rows]
        names[type(study)] += [series.name for chart in study_charts for series in chart.series]
    return [
        _list_study_figures(study, study_charts, Palette(names[type(study)]))
        for study, study_charts in zip(studies, charts, strict=True)
    ]


def render_pdf_files(figures_by_study: list[list[Figure]]) -> dict[str, bytes]:
    """Return each figure as a PDF file, named by its study's number, its own, and its caption."""
    return {
        f"plot-{study_number}-{number}-{to_slug(figure.caption)}.pdf": figure.render("pdf")
        for study_number, figures in enumerate(figures_by_study, 1)
        for number, figure in enumerate(figures, 1)
    }


def _list_study_figures(study: Study, charts: list[Chart], palette: Palette) -> list[Figure]:
    figures = [
        Figure(chart.title, partial(render_chart, chart, palette=palette))
        for chart in charts
        if len({x for series in chart.series for x, _ in series.points}) > 1
    ]
    figures += [
        Figure(chart.title, partial(render_gain_chart, chart, palette=palette))
        for chart in create_presenter(study).build_gain_charts()
        if len(chart.gains) > 1
    ]
    if isinstance(study, TransferStudy):
        figures += [
            Figure(
                f"Sweep of {name}",
                partial(render_sweep_plot, plot, palette=palette),
                is_wide=len(plot.panels) > 1,
            )
            for name, plot in list_sweep_plots(study.summary).items()
        ]
    return figures
