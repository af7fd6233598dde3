"""Caveats that affect a metric appear in the terminal, run.json, reports and W&B."""

import json
from pathlib import Path

import numpy as np
import pytest

import bench.jobs.common
from bench.cli.main import main
from tests.bench.conftest import GRAY_VALUES
from tests.helpers import read_csv, save_image


@pytest.fixture
def logged_metrics(monkeypatch):
    """The last step of each run that is passed to W&B."""
    steps = []
    monkeypatch.setattr(
        bench.jobs.common,
        "log_runs",
        lambda _, __, runs: steps.extend(run.steps[-1] for run in runs),
    )
    return steps


def run_score(work, *settings, shift=16):
    """Score a tool that saved only its successes: those on the gray levels 85 to 100."""
    work.write_labels([0] * 8 + [1] * 2)
    for level in GRAY_VALUES[4:8]:
        save_image(Path(f"adversarial/{level}.png"), np.full((16, 16, 3), level + shift))
    arguments = "data=data", "adversarial=adversarial", "victims=[nets.py:victim]"
    assert main(["score", *arguments, *settings]) == 0
    output = " ".join(work.capsys.readouterr().out.split())
    assert main(["report", "runs/score"]) == 0
    (row,) = read_csv(Path("runs/score/results.csv"))
    return row, [output, Path("runs/score/report/report.md").read_text()]


@pytest.mark.parametrize(("limit", "rate", "missing"), [("null", 40, 6), (5, 20, 4)])
def test_score_counts_missing_file_as_failed_attack(work, logged_metrics, limit, rate, missing):
    row, texts = run_score(work, f"limit={limit}")
    assert (float(row["success_rate"]), int(row["missing_files"])) == (rate, missing)
    assert all(f"{missing} clean image(s) have no adversarial file" in text for text in texts)
    assert json.loads(Path("runs/score/run.json").read_text())["caveats"] == {
        "missing_files": missing
    }
    assert [metrics["missing_files"] for metrics in logged_metrics] == [missing] * 2


@pytest.mark.parametrize(("limit", "skipped"), [("null", 6), (2, 4)])
def test_score_reports_skipped_files(work, logged_metrics, limit, skipped):
    row, texts = run_score(work, "missing=skip", f"limit={limit}")
    assert row["success_rate"] == "100.0"
    assert all(f"{skipped} clean image(s) have no adversarial file" in text for text in texts)
    assert logged_metrics[-1]["missing_files_skipped"] == skipped


def test_score_reports_images_kept_over_budget(work, logged_metrics):
    _, texts = run_score(work, "over_budget=keep", shift=20)
    assert all("rates do not hold for this budget" in text for text in texts)
    assert logged_metrics[-1]["over_budget_kept"] == 4


def test_transfer_reports_images_without_label_row(work, logged_metrics):
    save_image(Path("data/unlisted.png"))
    work.run()
    assert "1 image(s) were excluded because the label table" in work.stdout
    assert logged_metrics[-1]["unlisted_images"] == 1


def test_detect_adaptive_eps_defaults_to_largest_budget(command, logged_metrics):
    settings = "attacks=[fgsm,deepfool]", "detectors=[max-softmax]", "limit=40", "adaptive_limit=8"
    expect = "expect=[{figure: adaptive_success, at_least: 0}]"
    output = command("detect", "classifier=classifier", "eps=[1/255,26/255]", *settings, expect)
    rows = read_csv(Path("runs/detect/results.csv"))
    assert {row["adaptive_success"] for row in rows} == {"100.0"}
    assert {row["adaptive_eps"] for row in rows} == {"0.101961"}
    assert json.loads(Path("runs/detect/run.json").read_text())["adaptive_eps"] == 26 / 255
    assert logged_metrics[1]["adaptive_eps/deepfool"] == 26 / 255
    assert "adaptive_eps=26/255" in output
    assert main(["report", "runs/detect"]) == 0
    assert "| 8 | 26/255 |" in Path("runs/detect/report/report.md").read_text()
