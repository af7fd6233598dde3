"""The examples of docs/guides/own-parts.md, run verbatim."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from bench.config.loader import load_config
from bench.config.schema import DetectConfig
from bench.jobs.detect.plan import build_detectors
from datamodules.image_io import read_image
from defenses.registry import DETECTOR_CLASSES
from tests.helpers import read_csv

PAGE = (Path(__file__).parents[3] / "docs/guides/own-parts.md").read_text()
CODE = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
VIEW, OBJECTIVE, DEFENCE, DETECT, SCREEN = (
    shlex.split(line.replace("inc-v4", "nets.py:victim"))[2]
    for line in re.findall(r"^spillover .*", PAGE, re.MULTILINE)
)


@pytest.mark.parametrize(("setting", "gradients"), [(VIEW, "4"), (OBJECTIVE, "2")])
def test_transfer_with_user_view_or_objective(work, setting, gradients):
    Path("mine.py").write_text(CODE)
    for crafted_count in (10, 0):
        (row,) = work.run(setting, "svd=true")
        assert (row["success_rate"], row["gradients"], work.attacked_count) == (
            "60.0",
            gradients,
            crafted_count,
        )
    inverted_code = CODE.replace("return images *", "return -images *").replace(
        "amax(1) - true", "amax(1) + 3 * true"
    )
    Path("mine.py").write_text(inverted_code)
    assert work.run(setting, "svd=true")[0]["success_rate"] == "10.0"


def test_transfer_with_user_defence(work):
    """The victim predicts 1 from gray level 94 at 4 bits, and from 128 at 2 bits."""
    Path("mine.py").write_text(CODE)
    rows = work.run(DEFENCE)
    assert [(row["clean_accuracy"], row["success_rate"]) for row in rows] == [
        ("60.0", "70.0"),
        ("100.0", "10.0"),
    ]
    Path("mine.py").write_text(CODE.replace("round() / top", "round() * 0"))
    assert work.run(DEFENCE)[0]["success_rate"] == "0.0"


def test_detect_and_screen_with_user_detector(command):
    Path("mine.py").write_text(CODE + "\nopen('ran', 'w').close()")
    command("detect", DETECT, "classifier=classifier", "attacks=pgd")
    assert read_csv(Path("runs/detect/results.csv"))[0]["detector"] == "roughness"
    Path("ran").unlink()
    assert "code=FILE.py:Roughness" in command("screen", status=2)
    assert not Path("ran").exists()
    command("screen", SCREEN)
    rows = read_csv(Path("runs/screen/results.csv"))
    roughness = [
        read_image(Path("data/test", row["image"])).double().diff().abs().mean() for row in rows
    ]
    assert np.corrcoef(roughness, [float(row["score"]) for row in rows])[0, 1] == pytest.approx(1)
    Path("mine.py").write_text(CODE.replace("dim=3", "dim=2"))
    assert "not the code" in command("screen", SCREEN, status=2)


@pytest.mark.parametrize("entries", ["[mine.py:Forest,all]", "[all,mine.py:Forest]"])
def test_build_detectors_omits_shadowed_name_from_all(work, entries):
    Path("mine.py").write_text(CODE.replace("Roughness", "Forest"))
    detectors = build_detectors(load_config(DetectConfig, "detect", [f"detectors={entries}"]))
    assert detectors.keys() == DETECTOR_CLASSES.keys()
    assert [name for name in detectors if hasattr(detectors[name], "code_digest")] == ["forest"]


def test_detect_and_screen_with_user_detector_that_shadows_built_in(command):
    Path("mine.py").write_text(CODE.replace("Roughness", "Forest"))
    detectors = "detectors=[mine.py:Forest, {name: built-in, kind: forest}]"
    command("detect", detectors, "classifier=classifier", "attacks=fgsm", "adaptive_limit=0")
    entries = dict(json.loads(Path("runs/detect/detector.json").read_text())["detectors"])
    assert entries["forest"]["code"] and not entries["built-in"]["code"]
    assert entries["forest"]["file"] != entries["built-in"]["file"]
    assert "code=FILE.py:Forest" in command("screen", "use=forest", status=2)
    records = read_csv(Path("runs/detect/records.csv"))
    for name in entries:
        command("screen", f"use={name}", "code=mine.py:Forest")
        rows = read_csv(Path("runs/screen/results.csv"))
        expected = {
            record["image"]: float(record["clean_score"])
            for record in records
            if record["detector"] == name
        }
        scores = {row["image"]: float(row["score"]) for row in rows}
        assert scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("fit", "[]", "must return a dict"),
        ("fit", "{'rows': [[1], [1, 2]]}", "state['rows']"),
        ("fit", "{'name': 'text'}", "has dtype"),
        ("score", "[0.0]", "must have the shape"),
    ],
)
def test_detect_rejects_invalid_return_value_of_user_detector(command, method, value, message):
    Path("mine.py").write_text(f"{CODE}\nRoughness.{method} = lambda *_: {value}")
    assert message in command("detect", DETECT, "classifier=classifier", "attacks=fgsm", status=2)


@pytest.mark.parametrize(
    ("setting", "old", "new", "message"),
    [
        (VIEW, "def draw", "def drew", "lacks the method draw"),
        (VIEW, "@dataclass(frozen=True)", "", "needs @dataclass"),
        (VIEW.replace("copies", "copys"), "", "", "copys"),
        (OBJECTIVE, "(attacks.Objective)", "", "must be a subclass"),
        (OBJECTIVE, "class Margin", "class Other", "Margin"),
    ],
)
def test_transfer_rejects_invalid_user_class(work, setting, old, new, message):
    Path("mine.py").write_text(CODE.replace(old, new))
    assert message in work.run(setting, status=2)
