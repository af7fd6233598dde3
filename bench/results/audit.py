"""The rows of audit.csv."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AuditRow:
    """An external adversarial image, before any clipping."""

    image: str
    file: str
    linf_levels: int
    l2: float
    over_budget: bool


def format_distance(linf_levels: int, l2: float, eps: float, norm: str) -> str:
    """Describe an image's distance from its original in `norm`, and the budget `eps`."""
    if norm == "l2":
        return f"{l2:g} in L2 from its original; the budget is {eps:g}"
    return f"{linf_levels}/255 in L-infinity from its original; the budget is {eps * 255:g}/255"
