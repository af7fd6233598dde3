"""The table of checked expectations."""

from bench.common.exit_status import UNRELIABLE
from bench.reporting.document import Note, Section, Table, drop_empty_sections
from bench.reporting.text import format_estimate
from bench.results.expectations import OUTCOMES, ExpectationResults
from bench.results.flags import format_flags
from bench.results.intervals import Estimate

UNRELIABLE_REMEDY = (
    "With these flags a failed attack does not show robustness. `evaluate` adapts its attacks to "
    "them. To rely on a flagged result, add `accept: [FLAG, ...]` to the expectation."
)


def build_expectation_sections(results: ExpectationResults) -> list[Section]:
    """Return a table of `results`, the worst first, and their outcome. Without any it is empty."""
    if not results.rows:
        return []
    lines = [["expectation", "applies to", "measured [95% interval]", "outcome"]]
    for row in sorted(results.rows, key=lambda row: OUTCOMES.index(row.verdict)):
        estimate = format_estimate(Estimate(row.value, row.low, row.high))
        lines.append([row.expectation, row.where, estimate, row.verdict])
    notes = format_flags(flag for row in results.rows for flag in row.flags.split())
    if any(row.verdict == UNRELIABLE for row in results.rows):
        notes.append(UNRELIABLE_REMEDY)
    outcome = Note([*notes, f"Outcome: {results.overall}."])
    return drop_empty_sections([Table("Expectations", lines), outcome])
