"""The note that lists the images over the budget."""

from bench.reporting.document import Note
from bench.results.audit import AuditRow, format_distance
from bench.results.stored_cells import BudgetSpec

MAX_LISTED_FILES = 20


def build_audit_note(rows: list[AuditRow], budget: BudgetSpec) -> Note:
    """Return a note that counts the `rows` over `budget`, and lists the first of them."""
    violations = [row for row in rows if row.over_budget]
    lines = [
        f"{len(violations)} of {len(rows)} images are over the budget{':' if violations else '.'}"
    ]
    lines += [
        f"  {row.file!r} is {format_distance(row.linf_levels, row.l2, budget.eps, budget.norm)}."
        for row in violations[:MAX_LISTED_FILES]
    ]
    if len(violations) > MAX_LISTED_FILES:
        lines.append("  audit.csv lists the rest.")
    return Note(lines, wrap=False)
