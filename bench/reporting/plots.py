"""Matplotlib figures, their colors, and the plots of sweeps."""

import io
import itertools
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

from bench.config.sweeps import SVD_AXES, format_cell_label, parse_sweep_point, remove_sweep_axes
from bench.reporting.charts import SUCCESS_RATE_LABEL
from bench.reporting.text import replace_unprintable
from bench.results.records import CellName
from bench.results.transfer import TRANSFER_MEAN, TransferRow, TransferSummary

PLOT_FORMATS = ("png", "pdf")  # Of the plots in a run directory.
MAX_PANELS_PER_FILE = 24
MARKERS = "osD^vPX"  # Coprime with the 20 colors, so a color and marker repeat after 140 names.
RC_PARAMS: Any = {
    "text.parse_math": False,  # A user-supplied name may contain $.
    "text.usetex": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "spillover",  # By default the identifiers are random.
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
}
# Without a date, equal figures are equal files, which add nothing to history/.
METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class Palette:
    """Assigns a color and a marker to each distinct one of `names`, by order of occurrence."""

    def __init__(self, names: Iterable[str]) -> None:
        self._indices = {name: index for index, name in enumerate(dict.fromkeys(names))}

    def get_color(self, name: str) -> Any:
        from matplotlib import color_sequences  # Slow to import.

        colors = color_sequences["tab20"]  # Dark and light shades alternate.
        return (colors[::2] + colors[1::2])[self._indices[name] % len(colors)]

    def get_marker(self, name: str, variant_index: int = 0) -> str:
        return MARKERS[(self._indices[name] + variant_index) % len(MARKERS)]


class SweepPlot(NamedTuple):
    """Success against the setting `axis`, with a panel per combination of other settings."""

    axis: str
    panels: dict[str, list[TransferRow]]  # By title.
    means: dict[CellName, TransferRow]  # Of all cells, for the baselines without SVD.


@contextmanager
def open_figure(
    output: io.BytesIO, width: float, height: float, file_format: str = "png"
) -> Iterator[Any]:
    """Yield a figure of `width` by `height` inches, then save it to `output` as `file_format`."""
    from matplotlib import rc_context  # Slow to import.
    from matplotlib.figure import Figure  # Slow to import.

    with rc_context(RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        figure.savefig(output, format=file_format, metadata=METADATA.get(file_format))


def wrap_label(label: str, width: int = 30) -> str:
    """Return `label` on at most two lines of `width` characters."""
    return textwrap.fill(replace_unprintable(label), width, max_lines=2, placeholder="...")


def render_sweep_files(summary: TransferSummary) -> dict[str, bytes]:
    """Return the plots of each swept setting of `summary` in PLOT_FORMATS, by file name."""
    palette = Palette(row.attack for row in summary.results)
    return {
        f"sweep-{name}.{file_format}": render_sweep_plot(plot, file_format, palette)
        for name, plot in list_sweep_plots(summary).items()
        for file_format in PLOT_FORMATS
    }


def list_sweep_plots(summary: TransferSummary) -> dict[str, SweepPlot]:
    """Return the plots of `summary`, by swept setting and, from the second on, page number."""
    rows, plots = summary.results + summary.means, {}
    means = {row.cell: row for row in summary.means}
    for axis in dict.fromkeys(axis for row in rows for axis in parse_sweep_point(row.sweep)):
        pages = itertools.batched(_group_by_panel(rows, axis).items(), MAX_PANELS_PER_FILE)
        for page, panels in enumerate(pages, 1):
            plots[f"{axis}-{page}" if page > 1 else axis] = SweepPlot(axis, dict(panels), means)
    return plots


def render_sweep_plot(plot: SweepPlot, file_format: str, palette: Palette) -> bytes:
    """Return `plot` as `file_format`. The transfer mean has the color of its attack."""
    output = io.BytesIO()
    column_count, row_count = min(len(plot.panels), 2), math.ceil(len(plot.panels) / 2)
    with open_figure(output, 6.4 * column_count, 3.4 * row_count, file_format) as figure:
        for number, (title, rows) in enumerate(plot.panels.items(), 1):
            axes = figure.add_subplot(row_count, column_count, number, title=title)
            _draw_panel(axes, plot, rows, palette.get_color(rows[0].attack))
    return output.getvalue()


def _group_by_panel(rows: list[TransferRow], axis: str) -> dict[str, list[TransferRow]]:
    """Group the rows of two or more cells that differ only in the setting `axis`, by title."""
    panels = defaultdict(list)
    for row in rows:
        if axis in parse_sweep_point(row.sweep):
            label = format_cell_label(row.attack, row.svd, remove_sweep_axes(row.sweep, axis))
            title_lines = f"{row.source}, {row.images} images", label
            panels["\n".join(map(replace_unprintable, title_lines))].append(row)
    return {title: rows for title, rows in panels.items() if len({row.cell for row in rows}) > 1}


def _get_positions(axis: str, texts: list[str]) -> tuple[dict[str, Any], str]:
    """Return the x coordinate of each of `texts`, the values of `axis`, and the axis label.

    Names, such as those of layers, are evenly spaced categories.
    """
    try:
        numbers = {
            text: Fraction(numerator) / Fraction(denominator or 1)
            for text in texts
            for numerator, _, denominator in [text.removesuffix(" (L2)").partition("/")]
        }
    except (ValueError, ZeroDivisionError):
        numbers = {}
    if not numbers or axis in ("svd_layer", "run"):
        return {text: replace_unprintable(text) for text in texts}, axis
    if any(text.endswith("/255") for text in texts):
        return {text: float(255 * x) for text, x in numbers.items()}, f"{axis}, in units of 1/255"
    return {text: float(number) for text, number in numbers.items()}, axis


def _draw_panel(axes: Any, plot: SweepPlot, rows: list[TransferRow], color: Any) -> None:
    """Draw a gray line per victim, and the transfer mean or else the victims in `color`."""
    texts = {row.cell: parse_sweep_point(row.sweep)[plot.axis] for row in rows}
    positions, x_label = _get_positions(plot.axis, list(texts.values()))
    is_numeric = all(isinstance(position, float) for position in positions.values())
    rows_by_victim: dict[str, list[TransferRow]] = defaultdict(list)
    for row in [row for row in rows if not row.white_box] or rows:
        rows_by_victim[row.victim].append(row)
    victim_color = "0.55" if TRANSFER_MEAN in rows_by_victim else color
    handles, labels = [], []
    for marker, (victim, victim_rows) in zip(
        itertools.cycle("sD^vPX*<>ph"), rows_by_victim.items()
    ):
        points = [(positions[texts[r.cell]], *r.get_estimate("success_rate")) for r in victim_rows]
        x_values, rates, lows, highs = zip(*sorted(points) if is_numeric else points, strict=True)
        if victim != TRANSFER_MEAN:
            handles += axes.plot(x_values, rates, marker=marker, ms=4, lw=0.7, color=victim_color)
            labels.append(wrap_label(victim))
            continue
        handles += axes.plot(x_values, rates, marker="o", ms=4, lw=2, color=color)
        labels.append(f"{TRANSFER_MEAN} (95% interval)")
        axes.fill_between(x_values, lows, highs, color=color, alpha=0.15, linewidth=0)
        source, attack, _, sweep = victim_rows[0].cell
        baseline = plot.means.get((source, attack, False, remove_sweep_axes(sweep, *SVD_AXES)))
        if plot.axis in SVD_AXES and baseline:
            handles.append(axes.axhline(baseline.success_rate, color=color, linestyle="--"))
            labels.append(f"{TRANSFER_MEAN} without SVD")
    if not is_numeric:
        axes.tick_params("x", labelrotation=30, labelrotation_mode="xtick")
    elif all(position.is_integer() for position in positions.values()):
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel=x_label, ylabel=SUCCESS_RATE_LABEL, ylim=(-2, 102))
    axes.grid(alpha=0.3)
    axes.legend(
        handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8
    )
