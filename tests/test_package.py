"""The project as a whole: its wheel."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.helpers import read_csv

ROOT = Path(__file__).parent.parent
OURS = {"attacks", "bench", "conf", "datamodules", "defenses", "spillover"}


def test_the_wheel_runs_a_preset_beside_the_users_own_attacks_file(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert {path.name for path in (tmp_path / "site").iterdir() if "-" not in path.name} == OURS
    (tmp_path / "attacks.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(64, 3))"
    )
    models = "sources=[attacks.py:net]", "victims=[attacks.py:net]"
    subprocess.run(
        [sys.executable, "-m", "bench", "transfer", "demo", *models, "image_size=32", "wandb=off"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        check=True,
    )
    rows = read_csv(tmp_path / "runs/demo/results.csv")
    assert [row["attack"] for row in rows] == ["mi-fgsm", "mi-fgsm", "ti-dim", "ti-dim"]
