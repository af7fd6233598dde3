"""The table of a screening run."""

from bench.reporting.document import Note, Section, Table
from bench.reporting.text import format_estimate
from bench.results.intervals import compute_wilson_interval
from bench.results.screening import ScreenRow

MAX_ROW_COUNT = 20


def build_screening_sections(rows: list[ScreenRow], detector: str) -> list[Section]:
    """Return a table of the first `rows`, and the proportion that `detector` flags."""
    lines = [[row.image, row.label, f"{row.score:.4g}"] for row in rows[:MAX_ROW_COUNT]]
    if len(rows) > MAX_ROW_COUNT:
        lines.append(["...", "", ""])
    flagged_count = sum(row.flagged for row in rows)
    rate = format_estimate(compute_wilson_interval(flagged_count, len(rows)))
    summary = (
        f"{detector} flags {flagged_count} of {len(rows)} images, with scores above "
        f"{rows[0].threshold:.4g}: {rate}%."
    )
    return [Table("Screened images", [["image", "label", "score"], *lines]), Note([summary])]
