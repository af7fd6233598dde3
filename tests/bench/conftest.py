"""A workspace whose results can be derived analytically.

Its images are uniformly gray, and its models predict class 1 above a gray value and 0 below it.
Any attack moves every pixel by the full budget toward the other class.
"""

import shutil

import numpy as np
import pytest

from bench.cli.main import main
from bench.pipeline.attack_module import AttackModule
from bench.pipeline.predict_module import PredictModule
from tests.helpers import read_csv, save_image, save_tinted_dataset, save_tiny_timm_model

MODELS = """
import torch
from torch import nn

class Threshold(nn.Module):
    def __init__(self, level, background=0):
        super().__init__()
        self.level = nn.Parameter(torch.tensor(level / 255))
        self.feature = nn.Identity()
        self.background = background

    def forward(self, x):
        score = self.feature(x).mean((1, 2, 3)) - self.level
        return torch.stack([score * 0 - 9] * self.background + [-score, score], 1)

def source(): return Threshold(120.5)
def victim(): return Threshold(100.5)
def never(): return Threshold(-1.0)
def background(): return Threshold(100.5, background=1)
def dead(): return nn.Sequential(nn.Hardtanh(2, 3), Threshold(100.5))
"""
# All have label 0. The victim misclassifies the last two, and eps=16/255 flips the four before.
GRAY_VALUES = [20, 30, 40, 84, 85, 90, 95, 100, 110, 120]


class Workspace:
    """Runs `transfer` in `directory`, and counts the images that it attacks and classifies."""

    def __init__(self, directory, capsys):
        self.directory, self.capsys = directory, capsys
        self.out = directory / "run"
        self.attacked_count = self.predicted_count = 0
        (directory / "nets.py").write_text(MODELS)
        for gray in GRAY_VALUES:
            save_image(directory / f"data/{gray}.png", np.full((16, 16, 3), gray))
        self.write_labels([0] * len(GRAY_VALUES))

    def write_labels(self, labels):
        rows = [f"{gray}.png,{label}" for gray, label in zip(GRAY_VALUES, labels, strict=True)]
        (self.directory / "data/labels.csv").write_text("\n".join(["filename,label", *rows]))

    def build_arguments(self, *overrides):
        return [
            *["transfer", "data=data", "sources=[nets.py:source]", "victims=[nets.py:victim]"],
            *["svd=[false]", "steps=2", "wandb=disabled", "out=run", *overrides],
        ]

    def run(self, *overrides, status=0):
        """Return the rows of results.csv, or stderr if the expected exit `status` is not 0."""
        self.attacked_count = self.predicted_count = 0
        exit_status = main(self.build_arguments(*overrides))
        self.stdout, stderr = self.capsys.readouterr()
        assert exit_status == status, stderr
        return stderr if status else self.read_table("results")

    def read_table(self, name):
        path = self.out / f"{name}.csv"
        return read_csv(path) if path.exists() else None


@pytest.fixture
def work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    workspace = Workspace(tmp_path, capsys)

    attack_step, predict_step = AttackModule.predict_step, PredictModule.predict_step

    def count_attacked_images(module, batch, batch_idx):
        workspace.attacked_count += len(batch.indices)
        return attack_step(module, batch, batch_idx)

    def count_predicted_images(module, batch, batch_idx):
        workspace.predicted_count += len(batch.indices)
        return predict_step(module, batch, batch_idx)

    monkeypatch.setattr(AttackModule, "predict_step", count_attacked_images)
    monkeypatch.setattr(PredictModule, "predict_step", count_predicted_images)
    return workspace


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A read-only directory with `data`, `tiny`, and the runs `classifier` and `detect`."""
    root = tmp_path_factory.mktemp("trained")
    save_tinted_dataset(root / "data", {"train": 40, "test": 50})
    common_settings = [f"data={root / 'data'}", "wandb=disabled", "precision=fp32"]
    train_settings = [
        f"model={save_tiny_timm_model(root / 'tiny')}",
        "epochs=8",
        "batch_size=30",
        "lr=0.01",
    ]
    assert main(["train", *common_settings, *train_settings, f"out={root / 'classifier'}"]) == 0
    detect_settings = [f"classifier={root / 'classifier'}", "top_k=[1,2]", "costs=[9,0,0,9,0,0]"]
    detect_settings.append("adaptive_steps=25")
    assert main(["detect", *common_settings, *detect_settings, f"out={root / 'detect'}"]) == 0
    return root


@pytest.fixture
def command(trained, tmp_path, monkeypatch, capsys):
    """A function that runs a job in a copy of `trained`, and returns its stdout and stderr."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # So that the output names every stage that had work to do.
    monkeypatch.setattr("bench.pipeline.progress.LOG_INTERVAL_SECONDS", 1e-9)

    def run_job(job, *arguments, status=0):
        wandb_settings = [] if job == "screen" else ["wandb=disabled"]
        exit_status = main([job, "data=data", *wandb_settings, *arguments])
        output = "".join(capsys.readouterr())
        assert exit_status == status, output
        return output

    return run_job
