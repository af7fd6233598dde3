"""Expectations. In the workspace, 6 of 10 attacks succeed: Wilson gives 31.3 to 83.2%."""

import math
from pathlib import Path

import pytest

from bench.cli.main import main
from tests.helpers import read_csv


def format_expect_setting(*entries):
    return f"expect=[{', '.join(f'{{{entry}}}' for entry in entries)}]"


@pytest.mark.parametrize(
    ("bounds", "status", "outcome"),
    [
        (["at_most: 84"], 0, "pass"),
        (["at_most: 83"], 4, "too few samples"),
        (["at_most: 31%"], 3, "fail"),
        (["at_least: 25, victim: transfer mean, svd: false"], 0, "pass"),
        (["at_least: 32"], 4, "too few samples"),
        (["at_least: 32", "at_least: 84", "at_least: 1"], 3, "fail"),
    ],
)
def test_expectation_outcome_depends_on_interval(work, bounds, status, outcome):
    entries = format_expect_setting(*(f"figure: success_rate, {bound}" for bound in bounds))
    work.run(entries, status=status)
    assert f"Outcome: {outcome}." in work.stdout
    assert outcome in [row["verdict"] for row in work.read_table("expectations")]
    assert main(["report", "run", entries]) == status
    work.run()
    assert work.read_table("expectations") is None


def test_expectation_with_dead_gradients_is_inconclusive(work):
    bound = format_expect_setting("figure: success_rate_correct, at_most: 40")
    work.run(bound, "eps=0")
    work.run(bound, "sources=nets.py:dead", "min_clean_accuracy=0", status=4)


def test_expectation_with_reference_run_in_output_directory(work):
    def get_difference(model, margin, status):
        bound = format_expect_setting(f"figure: success_rate, at_most: run, margin: {margin}")
        work.run(f"victims=[{{model: nets.py:{model}, name: mine}}]", bound, status=status)
        (row,) = work.read_table("expectations")
        return [float(row[key]) for key in ("value", "high")]

    work.run("victims=[{model: nets.py:source, name: mine}]")
    # Agresti and Min's interval for paired rates, from the counts of discordant pairs.
    assert get_difference("source", 20, 0) == pytest.approx([0, 19.6], abs=0.01)
    half_width = 19.6 * math.sqrt(4 - 4**2 / 10 + 1)
    assert get_difference("victim", 0, 3) == pytest.approx([40, 40 + half_width], abs=0.01)
    assert get_difference("victim", 0, 3) == pytest.approx([40, 40 + half_width], abs=0.01)
    work.run("victims=[{model: nets.py:victim, name: mine}]")  # Accepts it as the reference.
    assert get_difference("source", 0, 0) == pytest.approx([-40, half_width - 40], abs=0.01)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("figure: auc, at_least: 90", "no auc"),
        ("figure: success_rate, at_most: 90, victim: other", "values of victim: nets.py:victim"),
        ("figure: success_rate, at_most: 90, sweep: 8/255", "no success_rate"),
        ("figure: success_rate, at_most: old", "at this budget"),
    ],
)
def test_expectation_without_matching_metric_is_rejected(work, entry, message):
    work.run("eps=8/255", "out=old")
    assert message in work.run(format_expect_setting(entry), status=2)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("figure: success, at_most: 3", "success_rate"),
        ("figure: auc", "at_most or at_least"),
        ("figure: auc, at_least: 0.9", "Did you mean at_least: 90"),
        ("figure: auc, at_least: 900", "percentage"),
        ("figure: auc, at_least: 90, atack: x", "Did you mean attack"),
        ("figure: auc, at_least: nowhere", "no finished run"),
    ],
)
def test_expectation_with_invalid_entry_is_rejected_before_any_output(work, entry, message):
    assert message in work.run(format_expect_setting(entry), status=2)
    assert not work.out.exists()


def test_expectation_metrics_of_detection_run_match_its_tables(command):
    metrics = "auc", "tpr_at_5_fpr", "false_alarms_at_5", "success_rate_correct", "success_rate"
    bounds = [f"figure: {name}, at_most: 100" for name in metrics]
    assert (
        main(
            [
                "report",
                "detect",
                format_expect_setting(*bounds, "figure: auc, at_least: detect, margin: 50"),
            ]
        )
        == 0
    )
    actual = {
        (row["expectation"], row["where"]): row
        for row in read_csv(Path("detect/report/expectations.csv"))
    }
    for row in read_csv(Path("detect/results.csv")):
        where = f"detector={row['detector']} attack={row['attack']}"
        for name in metrics[:2]:
            assert actual[f"{name} at most 100", where]["low"] == row[f"{name}_low"]
        fpr_row = actual["false_alarms_at_5 at most 100", f"detector={row['detector']}"]
        assert fpr_row["value"] == row["false_alarms_at_5"]
        low = float(actual["auc at least detect -50", where]["low"])
        assert low == pytest.approx(-196 / int(row["pairs"]), abs=0.01)
    for row in read_csv(Path("detect/attacks.csv")):
        for name in metrics[3:]:
            where = f"attack={row['attack']} victim=classifier"
            assert actual[f"{name} at most 100", where]["value"] == row[name]
