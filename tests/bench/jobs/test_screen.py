"""Saved detectors: `spillover screen`, `Screen`, and a detector as a transfer victim."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.functional import pil_to_tensor

from bench.screen import Screen
from defenses.registry import DETECTOR_CLASSES
from tests.helpers import read_csv, save_image

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "compatibility"
USER_MODEL = """
import pathlib, torch
pathlib.Path("ran").touch()

class Means(torch.nn.Module):
    def forward(self, x):
        return 100 * x.mean((2, 3)).flip(1)
"""


def run_screen(command, *arguments):
    command("screen", "detector=detect", *arguments)
    return {row["image"]: row for row in read_csv(Path("runs/screen/results.csv"))}


@pytest.mark.parametrize("use", DETECTOR_CLASSES)
def test_screen_scores_reproduce_detect_metrics(command, use):
    (result,), records = (
        [row for row in read_csv(Path(file)) if (row["detector"], row["attack"]) == (use, "cw")]
        for file in ("detect/results.csv", "detect/records.csv")
    )
    pairs = [record["image"] for record in records if record["noise_score"] != "n/a"]
    shutil.rmtree("classifier")
    clean = run_screen(command, f"use={use}")
    adversarial = run_screen(
        command, f"use={use}", f"data={next(Path('detect/images').glob('*_cw_*'))}"
    )
    scores = [float(rows[name]["score"]) for rows in (clean, adversarial) for name in pairs]
    auc = 100 * roc_auc_score(np.arange(len(scores)) >= len(pairs), scores)
    true_positive_rate = 100 * np.mean([adversarial[name]["flagged"] == "true" for name in pairs])
    assert auc == pytest.approx(float(result["auc"]), abs=0.2)
    assert true_positive_rate == pytest.approx(float(result["tpr_at_5_fpr"]))
    for row in [*clean.values(), *adversarial.values()]:
        flagged = float(row["score"]) > float(row["threshold"])
        assert row["flagged"] == str(flagged).lower()
        assert row["label"] == (
            "forged" if flagged else ["blue", "green", "red"][int(row["prediction"])]
        )


def test_screen_accepts_files_of_any_size_and_name(command):
    names = [f"{index}.jpg" for index in range(9)] + ["=1+1.png"]
    for index, name in enumerate(names):
        save_image(Path("new", name), size=(10 + 3 * index, 20), seed=index)
    rows = run_screen(command, "data=new")
    assert list(rows) == [*names[:9], "'=1+1.png"]
    assert list(rows["0.jpg"])[:5] == ["image", "prediction", "score", "threshold", "flagged"]


def test_screen_forest_keeps_ranks_after_loading(trained):
    records = [row for row in read_csv(trained / "detect/records.csv") if row["attack"] == "cw"]
    records = [record for record in records if record["detector"] == "forest"]
    files = [trained / "data/test" / record["image"] for record in records]
    for k in (1, 2):
        outputs = Screen(trained / "detect", top_k=k)(files)
        assert [output.score for output in outputs] == [
            float(row["clean_score"]) for row in records
        ]
        assert [output.flagged for output in outputs] == [
            float(row["clean_rank"]) > k for row in records
        ]
    assert Screen(trained / "detect", application="Health_Care").threshold in (1, 2, 3)


def test_screen_gives_same_output_for_every_image_type(trained):
    screen, file = Screen(trained / "detect"), trained / "data/test/red/red0.png"
    image = Image.open(file)
    pixels, array = pil_to_tensor(image), np.asarray(image)
    tensors = pixels, pixels[None] / 255, pixels.permute(1, 2, 0)
    for images in ([str(file)], *tensors, image, [image], array, array[None], [array / 255]):
        assert screen(images) == screen(file)
    gray = array[..., 0]
    assert screen(gray) == screen(Image.fromarray(gray)) == screen(np.dstack([gray] * 3))
    assert screen([]) == []
    with pytest.raises(ValueError, match=r"Divide it by .* 255"):
        screen(pixels.float())
    with pytest.raises(ValueError, match=r"\(16, 16, 4\) is ambiguous"):
        screen(torch.zeros(16, 16, 4))


def test_screen_executes_python_file_only_when_passed(command):
    Path("mine.py").write_text(USER_MODEL)
    command("detect", "classifier=mine.py:Means", "detectors=forest", "attacks=pgd", "out=detect")
    Path("ran").unlink()
    assert "unless you name it" in command("screen", "detector=detect", status=2)
    assert not Path("ran").exists()
    assert "differs" in command("screen", "detector=detect", "classifier=classifier", status=2)
    assert run_screen(command, "classifier=mine.py:Means")["red/red0.png"]["label"] == "red"


def test_saved_detectors_contain_only_numeric_arrays(trained):
    files = list(trained.glob("detect/detectors/*"))
    assert len(files) == len(DETECTOR_CLASSES)
    for file in files:
        with zipfile.ZipFile(file) as archive:
            assert not any(b"sklearn" in archive.read(name) for name in archive.namelist())
        assert all(array.dtype.kind in "uif" for array in np.load(file).values())


@pytest.mark.parametrize(
    "pattern", ["detector.json", "detectors/combined_*", "classifiers/*/model.safetensors"]
)
def test_screen_error_names_changed_file(command, pattern):
    file = next(Path("detect").glob(pattern))
    content = bytearray(file.read_bytes())
    content[-30] ^= 1
    file.write_bytes(content)
    assert file.name in command("screen", "detector=detect", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["use=forrest"], "Did you mean forest"),
        (["use=lid", "top_k=1"], "no k"),
        (["top_k=1", "false_alarms=5"], "Give one of"),
        (["false_alarms=0.05"], "is in %"),
        (["application=banking"], "health-care"),
        (["detector=classifier"], "no detector.json"),
        (["out=detect"], "a run of `detect`"),
    ],
)
def test_screen_rejects_invalid_settings(command, arguments, message):
    assert message in command("screen", "detector=detect", *arguments, status=2)


def test_screen_rejects_newer_format(command):
    Path("detect/detector.json").write_text(json.dumps({"format": 2}))
    assert "reads format 1" in command("screen", "detector=detect", status=2)


def test_screen_and_detect_load_format_1_classifier_and_detectors(work):
    """Never edit the fixture files: a release that fails this test needs a migration."""
    shutil.rmtree("data")
    shutil.copytree(FIXTURE_DIRECTORY / "format-1-detection", ".", dirs_exist_ok=True)
    records, results = (read_csv(Path(f"detect/{name}.csv")) for name in ("records", "results"))
    names = {record["detector"] for record in records}
    assert len(names) == 9
    for name in names:
        rows = [record for record in records if record["detector"] == name]
        outputs = Screen("detect", name)([Path("data/test", row["image"]) for row in rows])
        expected = [float(row["clean_score"]) for row in rows]
        assert [output.score for output in outputs] == pytest.approx(expected, rel=1e-2, abs=1e-2)
    stored_files = set(Path("detect").rglob("*.npz"))
    work.out, work.build_arguments = Path("detect"), lambda: ["detect", "detect/config.yaml"]
    new_rows = work.run()
    assert work.attacked_count == 0
    (new_file,) = set(Path("detect").glob("detectors/*")) - stored_files
    assert new_file.name.startswith("combined_")  # Its config asks for all detectors.
    for old_row in results:
        (new_row,) = [row for row in new_rows if row["detector"] == old_row["detector"]]
        assert (new_row["pairs"], new_row["auc"]) == (old_row["pairs"], old_row["auc"])


def test_screen_reproduces_scores_of_format_1_combined_detector():
    """Never edit the fixture files: they pin the definition of the detector's features."""
    directory = FIXTURE_DIRECTORY / "format-1-combined"
    image_directory = FIXTURE_DIRECTORY / "format-1-detection/data/test"
    records = read_csv(directory / "records.csv")
    outputs = Screen(directory)(image_directory / record["image"] for record in records)
    expected = [float(record["clean_score"]) for record in records]
    assert [output.score for output in outputs] == pytest.approx(expected, abs=0.05)
    assert np.ptp(expected) > 1


def test_screen_with_top_k_selects_first_verifier(trained):
    assert [Screen(trained / "detect", top_k=k).name for k in (None, 1)] == ["combined", "forest"]


def test_transfer_accepts_saved_detector_as_victim(command):
    strict_victim = "{model: detect, defence: {name: screen, use: lid, false_alarms: 50}}"
    models = "sources=classifier", f"victims=[screen+detect,{strict_victim}]"
    command("transfer", *models, "svd=false", "eps=8/255", "steps=3")
    results, records = (
        read_csv(Path(f"runs/transfer/{name}.csv")) for name in ("results", "records")
    )
    screens = Screen("detect"), Screen("detect", "lid", false_alarms=50)
    for result, screen in zip(results, screens, strict=True):
        victim_records = [record for record in records if record["victim"] == result["victim"]]
        outputs = screen(
            Path("runs/transfer", record["images_dir"], record["file"]) for record in victim_records
        )
        expected = [-1 if output.flagged else output.prediction for output in outputs]
        assert [int(record["adversarial_prediction"]) for record in victim_records] == expected
        abstention_rate = float(result["abstention_rate"])
        assert 0 < abstention_rate == pytest.approx(100 * np.mean(np.less(expected, 0)))
        assert f"use={screen.name}" in result["defence"] and result["white_box"] == "true"


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        ("screen+classifier", "holds no detector.json"),
        ("{defence: screen}", "screen+runs/detect"),
        ("{model: detect, defence: {name: screen, uses: lid}}", "Did you mean use"),
    ],
)
def test_transfer_rejects_invalid_screen_victim(command, victim, message):
    assert message in command("transfer", "sources=classifier", f"victims=[{victim}]", status=2)
