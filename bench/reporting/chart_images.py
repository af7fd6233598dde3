"""Render charts as images."""

import io
from typing import Any

from bench.reporting.charts import Chart, GainChart
from bench.reporting.plots import Palette, open_figure, wrap_label

MAX_LEGEND_ENTRY_COUNT = 24
MAX_GAIN_COUNT = 120


def render_chart(chart: Chart, file_format: str, palette: Palette | None = None) -> bytes:
    """Return `chart` as `file_format`, with the colors of `palette` or else its own.

    Where it compares them, series without SVD are dashed and have hollow markers.
    """
    palette = palette or Palette(series.name for series in chart.series)
    sweeps = list(dict.fromkeys(series.sweep for series in chart.series))
    compares_svd = {True, False} <= {series.svd for series in chart.series}
    output, handles = io.BytesIO(), {}
    with open_figure(output, 6.4, 3.8, file_format) as figure:
        axes = figure.add_subplot(xlabel=chart.x_label, ylabel=chart.y_label)
        for series in chart.series:
            x_values, estimates = zip(*series.points, strict=True)
            y_values, lows, highs = zip(*estimates, strict=True)
            color, is_hollow = palette.get_color(series.name), compares_svd and not series.svd
            style: dict[str, Any] = {"color": color, "linewidth": 1.3}
            if chart.is_scatter:
                style["linestyle"] = ""
            elif is_hollow:
                style["linestyle"] = "--"
            if series.has_intervals:
                axes.vlines(x_values, lows, highs, color=color, alpha=0.3)
                style["marker"] = palette.get_marker(series.name, sweeps.index(series.sweep))
                style["markerfacecolor"] = "white" if is_hollow else color
            (handles[wrap_label(series.group_label)],) = axes.plot(x_values, y_values, **style)
        _set_axis_limits(axes, chart)
        axes.grid(alpha=0.3)
        figure.legend(
            list(handles.values())[:MAX_LEGEND_ENTRY_COUNT],
            list(handles)[:MAX_LEGEND_ENTRY_COUNT],
            title="filled: with SVD" if compares_svd else None,
            loc="outside right upper",
            frameon=False,
            fontsize=8,
        )
    return output.getvalue()


def render_gain_chart(chart: GainChart, file_format: str, palette: Palette) -> bytes:
    """Return the first `MAX_GAIN_COUNT` gains of `chart` as a forest plot in `file_format`."""
    output, labels = io.BytesIO(), list(chart.gains)[:MAX_GAIN_COUNT]
    gains, lows, highs = zip(*(chart.gains[label] for label in labels), strict=True)
    positions = range(len(labels))
    with open_figure(output, 6.4, 1 + 0.26 * len(labels), file_format) as figure:
        axes = figure.add_subplot(xlabel="SVD gain in success rate, points (95% interval)")
        axes.axvline(0, color="black", linewidth=0.8)
        colors = [palette.get_color(chart.attacks[label]) for label in labels]
        axes.hlines(positions, lows, highs, colors=colors)
        axes.scatter(gains, positions, color=colors)
        axes.set_yticks(positions, [wrap_label(label, 48) for label in labels])
        axes.set_ylim(len(labels) - 0.4, -0.6)
        axes.grid(axis="x", alpha=0.3)
    return output.getvalue()


def _set_axis_limits(axes: Any, chart: Chart) -> None:
    """Pad the limits, because autoscaling would magnify a negligible difference."""
    x_values = [x for series in chart.series for x, _ in series.points]
    if chart.y_label.endswith("%"):
        axes.set_ylim(-2, 102)
    if chart.is_log_x:
        axes.set(xscale="log", xlim=(min(x_values) / 2, max(x_values) * 2))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.xaxis.set_minor_formatter("")
    elif padding := 0.04 * max(map(abs, x_values)):
        axes.set_xlim(min(x_values) - padding, max(x_values) + padding)
        if all(float(x).is_integer() for x in x_values):
            axes.xaxis.get_major_locator().set_params(integer=True)
