"""The interface between a type of study and the output formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from bench.reporting.charts import Chart, GainChart
from bench.reporting.document import Section
from bench.results.stored_cells import BudgetSpec


class StudyPresenter(ABC):
    """Provides the content that the terminal, the report files and W&B show for one study."""

    summary_metrics: ClassVar[tuple[str, ...]]  # The fields of `get_summary_rows` to average.

    @abstractmethod
    def build_sections(self) -> list[Section]:
        """Return the tables and notes."""

    @abstractmethod
    def build_charts(self) -> list[Chart]:
        """Return the charts of the HTML page and of W&B. Each has at least one series."""

    @abstractmethod
    def format_setup(self) -> str:
        """Return the number of images and the budget, for headings and captions."""

    @abstractmethod
    def get_wandb_tables(self) -> dict[str, list[Any]]:
        """Return the rows of each W&B table as dataclass instances, by table name."""

    @abstractmethod
    def get_summary_rows(self) -> list[Any]:
        """Return the rows over which the W&B summary run averages `summary_metrics`."""

    def build_gain_charts(self) -> list[GainChart]:
        """Return a chart per source that has cells both with and without SVD."""
        return []


def format_budgets(budgets: Iterable[BudgetSpec]) -> str:
    """Return a sentence that lists the distinct `budgets`, each with its norm."""
    descriptions = [budget.description for budget in sorted(set(budgets))]
    return f"Budget: {', '.join(descriptions)}."
