"""Decide the outcome of an expectation for each metric estimate that it selects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bench.common.errors import ConfigError
from bench.common.exit_status import EXPECTATION_STATUSES, FAIL, INCONCLUSIVE, PASS, UNRELIABLE
from bench.common.validation import check_name
from bench.config.expectations import Expectation, parse_expectation
from bench.config.model_presets import resolve_model_alias
from bench.config.sweeps import parse_sweep_point
from bench.config.values import parse_budget
from bench.results.flags import FLAGS, UNCHECKED
from bench.results.intervals import Estimate
from bench.results.metrics import MetricEstimate, estimate_difference, list_metric_estimates
from bench.results.runs import read_last_passing_run, read_runs
from bench.results.studies import Study, TransferStudy, build_transfer_study, group_runs
from bench.results.transfer import TRANSFER_MEAN
from bench.storage.csv_codec import encode_csv
from bench.storage.store import EXPECTATIONS_FILENAME

OUTCOMES = list(EXPECTATION_STATUSES)  # From worst to best.


@dataclass(frozen=True)
class ExpectationRow:
    """The outcome of one expectation for one metric estimate."""

    expectation: str
    where: str
    value: float | None  # If the bound is a reference run, the difference from that run.
    low: float | None
    high: float | None
    verdict: str  # One of OUTCOMES.
    flags: str = ""  # The causes of an unreliable gradient, separated by spaces.


class ExpectationResults(NamedTuple):
    """The outcomes of all expectations of a run."""

    rows: list[ExpectationRow]

    @property
    def overall(self) -> str:
        """The worst outcome, or PASS if there are no rows."""
        return min((row.verdict for row in self.rows), key=OUTCOMES.index, default=PASS)

    @property
    def files(self) -> dict[str, str]:
        """The text of expectations.csv by file name, or {} if there are no rows."""
        return {EXPECTATIONS_FILENAME: encode_csv(self.rows, ExpectationRow)} if self.rows else {}


class ExpectationChecker:
    """Checks studies against `entries`, the value of the setting `expect`.

    Create it before the job computes anything: an invalid entry then fails early, and a reference
    run in `output_directory` is read before the job replaces it.
    """

    def __init__(self, entries: list[Any], output_directory: str | None = None) -> None:
        self._expectations = [parsed for entry in entries for parsed in parse_expectation(entry)]
        for expected in self._expectations:
            for flag in expected.accepted_flags:
                check_name("flag", flag, FLAGS)
        output_path = output_directory and Path(output_directory).expanduser().resolve()
        self._reference_studies = {}
        for path in {expected.stored for expected in self._expectations if expected.stored}:
            # Otherwise a failed run would pass when repeated, by comparison with itself.
            runs = read_last_passing_run(path) if path.resolve() == output_path else read_runs(path)
            self._reference_studies[path] = group_runs(runs)[0]

    def check(self, studies: Sequence[Study]) -> ExpectationResults:
        """Return a row for each expectation and each estimate in `studies` that it selects."""
        rows = []
        for expected in self._expectations:
            references = []
            if expected.stored:
                reference_study = self._reference_studies[expected.stored]
                references = _list_estimates(expected, reference_study)
            for actual in _select_estimates(expected, studies):
                estimate = actual.estimate
                if expected.stored:
                    reference = _find_reference(expected, actual, references)
                    estimate = estimate_difference(actual, reference)
                rows.append(_build_row(expected, actual, estimate))
        return ExpectationResults(rows)


def _build_row(expected: Expectation, actual: MetricEstimate, estimate: Estimate) -> ExpectationRow:
    """Decide `expected` for `estimate`, which is that of `actual` or its difference from a run.

    The interval grows to the value at which every flagged failure of the attack is a success. If
    the gradient is unreliable throughout, only a failed expectation is conclusive.
    """
    value, low, high = estimate
    accepted, flags = set(expected.accepted_flags), set(actual.flags)
    if expected.side == "at_least":  # A lower bound on an attack's success claims no robustness.
        flags.discard(UNCHECKED)
    changes = {
        key: change for key, change in actual.flagged_failures.items() if change and key - accepted
    }
    if low is not None and high is not None:
        change = sum(changes.values())
        low = max(-100 if expected.stored else 0, low + change) if change < 0 else low
        high = min(100, high + change) if change > 0 else high
    outcome = decide_outcome(low, high, expected.side, expected.bound)
    if outcome == INCONCLUSIVE:
        flags = flags.union(*changes)
    if (flags := flags - accepted) and outcome != FAIL:
        outcome = UNRELIABLE
    selectors, causes = _format_selectors(actual), " ".join(sorted(flags))
    return ExpectationRow(expected.text, selectors, value, low, high, outcome, causes)


def decide_outcome(low: float | None, high: float | None, side: str, bound: float) -> str:
    """Return whether the interval [`low`, `high`] is `side` ("at_most" or "at_least") `bound`.

    The outcome is INCONCLUSIVE if the interval is undefined or has values on both sides.
    """
    if low is None or high is None:
        return INCONCLUSIVE
    if side == "at_least":
        low, high, bound = -high, -low, -bound
    if high <= bound:
        return PASS
    return FAIL if low > bound else INCONCLUSIVE


def _find_reference(
    expected: Expectation, actual: MetricEstimate, references: list[MetricEstimate]
) -> MetricEstimate:
    for reference in references:
        if (reference.selectors, reference.budget) == (actual.selectors, actual.budget):
            return reference
    raise ConfigError(
        f"expect: {expected.stored} has no {expected.figure} of {_format_selectors(actual)} "
        "at this budget. To compare two models, give both the same `name`."
    )


def _list_estimates(expected: Expectation, study: Study) -> list[MetricEstimate]:
    """Return the estimates of the metric of `expected`. They are per seed if it selects a seed."""
    selects_seed = "seed" in parse_sweep_point(expected.where.get("sweep", ""))
    if selects_seed and isinstance(study, TransferStudy):
        study = build_transfer_study(study.runs, by_seed=True)
    return list_metric_estimates(study, expected.figure)


def _select_estimates(expected: Expectation, studies: Sequence[Study]) -> list[MetricEstimate]:
    """Return the estimates that `expected` selects. A transfer mean must be selected by name."""
    metric, selectors = expected.figure, expected.where
    estimates = [estimate for study in studies for estimate in _list_estimates(expected, study)]
    selected = [
        estimate
        for estimate in estimates
        if (estimate.selectors.get("victim") != TRANSFER_MEAN or "victim" in selectors)
        and all(_matches(key, selectors[key], estimate.selectors.get(key)) for key in selectors)
    ]
    if not selected:
        message = f"expect: this run has no {metric} that matches."
        for key in selectors:
            values = dict.fromkeys(estimate.selectors.get(key) for estimate in estimates)
            message += f" Valid values of {key}: {', '.join(filter(None, values)) or 'none'}."
        raise ConfigError(message)
    return selected


def _matches(key: str, expected: str, actual: str | None) -> bool:
    if actual is None:
        return False
    if key == "sweep":
        point = parse_sweep_point(expected)
        return bool(point) and point.items() <= parse_sweep_point(actual).items()
    if key == "eps":
        expected_eps = parse_budget("expect: eps", expected, "l2")  # L2 budgets have no maximum.
        return math.isclose(expected_eps, parse_budget("eps", actual, "l2"), rel_tol=1e-4)
    names = [expected]
    if key in ("source", "victim", "model"):
        names.append(resolve_model_alias(expected))
    return actual.lower() in (name.lower() for name in names)


def _format_selectors(estimate: MetricEstimate) -> str:
    return " ".join(
        value if key == "sweep" else f"{key}={value}"
        for key, value in estimate.selectors.items()
        if value
    )
