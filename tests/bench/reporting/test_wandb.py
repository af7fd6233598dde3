"""W&B runs, read back from their offline files."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from bench.config.loader import load_config
from spillover.jobs import JOBS
from tests.helpers import read_csv

SWEEP_FILES = sorted((Path(__file__).parents[3] / "conf/sweeps").glob("*.yaml"))


def read_wandb_runs(directory, summaries=False):
    runs = []
    for file in directory.glob("wandb/offline-run-*/*.wandb"):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        if (file.parent / "files/media").exists() == summaries:
            run = json.loads(subprocess.check_output([*command, "--summary"], env=environment))
            records = map(
                json.loads, subprocess.check_output(command, env=environment).splitlines()
            )
            start = next(record["run"] for record in records if "run" in record)
            runs.append(run | {"start": start, "files": file.parent / "files"})
    return sorted(runs, key=lambda run: run["config"].get("svd", False))


def read_table(run, key):
    content = json.loads((run["files"] / run["summary"][key]["path"]).read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_transfer_logs_one_offline_run_per_cell_despite_wandb_mode(work, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    build_arguments = work.build_arguments
    work.build_arguments = lambda *overrides: [
        argument for argument in build_arguments(*overrides) if not argument.startswith("wandb=")
    ]
    rows = work.run("svd=[false,true]")
    work.run("svd=[false,true]")
    assert os.environ["WANDB_MODE"] == "online"
    runs = read_wandb_runs(work.out)
    assert [run["config"]["svd"] for run in runs] == [False, True]
    for run, row in zip(runs, rows, strict=True):
        assert (run["config"]["attack"], run["config"]["eps"]) == ("mi-fgsm", 16 / 255)
        assert run["summary"]["success_rate/nets.py:victim"] == 60
        for name in ("ssim", "seconds"):
            assert round(run["summary"][name], 6) == float(row[name])
    (summary,) = read_wandb_runs(work.out, summaries=True)
    assert {run["start"]["run_group"] for run in [*runs, summary]} == {"run"}
    assert [row["success_rate"] for row in read_table(summary, "transfer_table")] == [60] * 4
    assert [row["gain"] for row in read_table(summary, "svd_gains_table")] == [0]
    points = read_table(summary, "success_ssim/nets.py_source_table")
    assert [round(point["SSIM"], 6) for point in points] == [float(row["ssim"]) for row in rows]
    assert len(read_table(summary, "success_time/nets.py_source_table")) == 2
    assert not list(work.out.glob("wandb/**/*.png"))


def test_summary_run_has_examples_with_wandb_images(work):
    work.run("wandb=offline", "wandb_images=true")
    (summary,) = read_wandb_runs(work.out, summaries=True)
    assert summary["summary"]["examples"]["count"] == 12


def find_leaks(output_directory, *secrets):
    """Search names, link targets and contents, including what `wandb sync` does not upload."""
    leaks = []
    for path in (output_directory / "wandb").rglob("*"):
        content = os.fsencode(path.relative_to(output_directory))
        content += os.fsencode(path.readlink()) if path.is_symlink() else b""
        content += path.read_bytes() if path.is_file() else b""
        leaks += [(secret, path.name) for secret in secrets if secret.encode() in content]
    return leaks


def test_run_files_contain_no_host_name(work, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "private-host")
    work.run("wandb=offline")
    assert len(list(work.out.glob("wandb/offline-run-*/*.wandb"))) == 2
    assert find_leaks(work.out, "private-host") == []


def test_run_files_contain_no_absolute_path_and_distinguish_models(work):
    first, second = (work.directory / "private-user" / name / "nets.py" for name in ("a b", "c"))
    for path, threshold in ((first, "100.5"), (second, "95.5")):
        path.parent.mkdir(parents=True)
        path.write_text(Path("nets.py").read_text().replace("100.5", threshold))
    work.run(
        f"sources=['{first}:source','{second}:source']",
        f"victims=['{first}:victim','{second}:victim']",
        *(f"data={work.directory / 'data'}", f"out={work.out}", "svd=[false,true]"),
        *("wandb=offline", "wandb_images=true"),
    )
    assert find_leaks(work.out, "private-user", work.directory.name, sys.prefix) == []
    (summary,) = read_wandb_runs(work.out, summaries=True)
    rates = {row["victim"]: row["success_rate"] for row in read_table(summary, "transfer_table")}
    assert sorted(rate for name, rate in rates.items() if name.endswith(":victim")) == [60, 70]
    assert sum(key.startswith("success_ssim/") for key in summary["summary"]) == 2


def test_detect_run_files_contain_no_absolute_path(command, tmp_path):
    classifier = shutil.move("classifier", tmp_path / "private-user" / "classifier")
    settings = f"classifier={classifier}", "attacks=fgsm", "detectors=max-softmax", "out=again"
    command("detect", *settings, "wandb=offline", "wandb_images=true")
    assert len(list(Path("again").glob("wandb/offline-run-*/*.wandb"))) == 3
    assert find_leaks(Path("again"), "private-user", tmp_path.name) == []


def test_offline_mode_does_not_look_up_the_kubernetes_image(work, monkeypatch):
    lookup = mock.Mock(return_value=None)
    monkeypatch.setattr(wandb.util, "image_id_from_k8s", lookup)
    work.run("wandb=offline")
    assert len(list(work.out.glob("wandb/offline-run-*/*.wandb"))) == 2
    lookup.assert_not_called()


@pytest.mark.parametrize("file", SWEEP_FILES, ids=lambda file: file.stem)
def test_sweep_file_arguments_are_accepted_by_command(file):
    sweep = yaml.safe_load(file.read_text())
    _, job, *fixed_arguments, macro = sweep["command"]
    for name, parameter in sweep["parameters"].items():
        for value in parameter["values"]:
            arguments = create_sweep_command_args({"args": {name: {"value": value}}})[macro[2:-1]]
            actual = getattr(
                load_config(JOBS[job].config_class, job, fixed_arguments + arguments), name
            )
            assert actual in (value, [value])


def test_summary_run_is_trial_under_sweep_agent(work, monkeypatch):
    parameters = {"eps": {"value": "16/255"}, "svd": {"value": False}, "limit": {"value": None}}
    arguments = create_sweep_command_args({"args": parameters})["args"]
    Path("trial.yaml").write_text(yaml.safe_dump(parameters))
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "trial.yaml")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    for trial in ("first", "again"):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        work.run("wandb=offline", *arguments)
    trials, (cell,) = read_wandb_runs(work.out, summaries=True), read_wandb_runs(work.out)
    assert {run["start"]["run_id"] for run in trials} == {"first", "again"}
    assert [(run["summary"]["success_rate"], run["config"]["eps"]) for run in trials] == [
        (60, "16/255")
    ] * 2
    assert cell["start"]["run_group"] == "sweep1" and not cell["start"].get("sweep_id")


def test_online_mode_is_forwarded_and_its_failure_keeps_results(work, monkeypatch):
    modes = []

    def fail_init(settings, **_):
        modes.append((settings.mode, os.environ["WANDB_MODE"]))
        raise wandb.errors.UsageError("no key")

    monkeypatch.setattr(wandb, "init", fail_init)
    for _ in range(2):
        assert work.run("wandb=online")[0]["success_rate"] == "60.0"
    assert modes == [("online", "online")] * 2


def test_train_and_detect_log_their_metrics(command):
    command("train", "model=tiny", "epochs=2", "wandb=offline", "out=again")
    (run,), last_epoch = read_wandb_runs(Path("again")), read_csv(Path("again/results.csv"))[-1]
    assert run["summary"]["test_accuracy"] == pytest.approx(float(last_epoch["test_accuracy"]))
    settings = "classifier=classifier", "attacks=pgd", "detectors=forest", "out=detect"
    command("detect", *settings, "wandb=offline")
    auc_values = [run["summary"].get("auc/pgd") for run in read_wandb_runs(Path("detect"))]
    assert pytest.approx(float(read_csv(Path("detect/results.csv"))[0]["auc"])) in auc_values
    assert len(auc_values) == 2
    (summary,) = read_wandb_runs(Path("detect"), summaries=True)
    curve = read_table(summary, "roc/pgd_table")
    columns = "true positive rate", "false positive rate"
    area = np.trapezoid(*([point[column] for point in curve] for column in columns))
    assert area / 100 == pytest.approx(summary["summary"]["auc"])
    costs = {
        (point["series"], point["k"]): point["cost per image"]
        for point in read_table(summary, "cost/forest_pgd_table")
    }
    for row in read_csv(Path("detect/decisions.csv")):
        assert costs[row["application"], int(row["k"])] == pytest.approx(
            float(row["cost"]), abs=1e-6
        )
