"""Every job on a simulated MPS device, which raises for a misplaced tensor and for float64."""

import shutil
from pathlib import Path

import pytest

from bench.cli.main import main
from bench.jobs.detect.adaptive import AdaptiveAttackRunner
from defenses.registry import DETECTOR_CLASSES
from tests.helpers import read_csv
from tests.simulated_device import PlacementError, simulate_device

DETECT_SETTINGS = ["classifier=classifier", "limit=60", "train_limit=60"]
DETECT_SETTINGS += ["adaptive_limit=2", "adaptive_steps=1", "adaptive_eps=1/255"]


@pytest.fixture
def run_on_device(command):
    """A function that runs a job, and checks that the device ran its convolutions."""

    def run_job(job, *arguments, **keywords):
        with simulate_device() as device:
            output = command(job, *arguments, "accelerator=mps", **keywords)
        assert device.call_counts["conv2d"]
        return output

    return run_job


def read_columns(path, *columns):
    return [[row[column] for column in columns] for row in read_csv(Path(path))]


def test_transfer_score_and_analyze_on_device_match_cpu(command, run_on_device):
    victims = "victims=[classifier, jpeg+classifier]"
    settings = ["sources=classifier", victims, "limit=6", "steps=1", "batch_size=4"]
    command("transfer", *settings, "out=cpu")
    run_on_device("transfer", *settings, "out=device")
    columns = "victim", "adversarial_prediction", "sha256", "ssim"
    expected = read_columns("cpu/records.csv", *columns)
    assert read_columns("device/records.csv", *columns) == expected

    images_directory = read_csv(Path("device/records.csv"))[0]["images_dir"]
    run_on_device(
        "score", f"adversarial=device/{images_directory}", victims, "limit=6", "out=score"
    )
    assert read_columns("score/records.csv", *columns) == expected[:12]
    with simulate_device() as device:
        assert main(["analyze", "run=device", "pictures=1", "accelerator=mps"]) == 0
    assert device.call_counts["conv2d"]
    assert len(list(Path("device/analysis/eigen-cam").rglob("*.png"))) == 1


def test_transfer_on_device_runs_l2_budget_ensemble_and_defences(run_on_device):
    shutil.copytree("classifier", "copy")
    victims = "victims=[rp+classifier, {model: classifier, defence: {name: rs, copies: 12}}]"
    settings = (
        "sources=[[classifier, copy]]",
        "norm=l2",
        "eps=0.5",
        "steps=1",
        "svd=false",
        "limit=2",
    )
    run_on_device("transfer", *settings, victims, "min_clean_accuracy=0", "out=device")
    assert [0.4 < float(row["l2"]) <= 0.5 for row in read_csv(Path("device/records.csv"))] == [
        True
    ] * 4


def test_dry_run_on_device_estimates_time(run_on_device):
    settings = "sources=classifier", "victims=classifier", "limit=4", "svd=false", "dry_run=true"
    assert "Estimated time" in run_on_device("transfer", *settings)


def test_train_on_device_matches_cpu(command, run_on_device):
    settings = ["model=tiny", "epochs=1", "batch_size=60", "precision=fp32", "noise_sigma=0.01"]
    settings += ["adversarial_eps=1/255", "adversarial_steps=1"]
    command("train", *settings, "out=cpu")
    run_on_device("train", *settings, "out=device")
    (expected,), (actual,) = (read_csv(Path(out, "results.csv")) for out in ("cpu", "device"))
    assert float(actual["train_loss"]) == pytest.approx(float(expected["train_loss"]), rel=1e-5)


def test_detect_on_device_attacks_every_detector(run_on_device):
    attacks = "attacks=[{name: cw, steps: 2}, {name: deepfool, steps: 2}]"
    output = run_on_device("detect", *DETECT_SETTINGS, attacks, "out=detect")
    assert all(f"Attacking the detector {name} on 2" in output for name in DETECTOR_CLASSES)


def test_screen_on_device_matches_cpu(command, run_on_device):
    for name in DETECTOR_CLASSES:
        settings = "detector=detect", f"use={name}", "limit=2"
        command("screen", *settings, "out=cpu")
        run_on_device("screen", *settings, "out=device")
        assert read_csv(Path("device/results.csv")) == read_csv(Path("cpu/results.csv"))


def test_detect_on_device_fails_for_misplaced_activations(run_on_device, monkeypatch):
    compute_activations = AdaptiveAttackRunner._compute_activations

    def leave_logits_on_device(runner, images):
        activations = compute_activations(runner, images)
        return activations._replace(logits=activations.logits.to("mps"))

    monkeypatch.setattr(AdaptiveAttackRunner, "_compute_activations", leave_logits_on_device)
    with pytest.raises(PlacementError, match="mixes mps:0 with a CPU tensor"):
        run_on_device(
            "detect", *DETECT_SETTINGS, "attacks=fgsm", "detectors=max-softmax", "out=detect"
        )


def test_command_rejects_unavailable_or_distributed_mps(command, monkeypatch):
    with simulate_device():
        assert "one process" in command("train", "accelerator=mps", "devices=2", status=2)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    assert "finds no MPS device" in command("train", "accelerator=mps", status=2)
