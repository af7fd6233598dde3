"""Images that a classifier or detector was fitted on are excluded, and the count is reported."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
from PIL import Image

from bench.cli.main import main
from bench.storage.files import compute_content_key
from datamodules.datasets import list_splits
from tests.helpers import read_csv

FGSM_SETTINGS = "attacks=[fgsm]", "svd=[false]", "min_clean_accuracy=0"


def read_scored_images(directory="runs/transfer"):
    return {row["image"] for row in read_csv(Path(directory, "records.csv"))}


def read_caveats(directory="runs/transfer"):
    return json.loads(Path(directory, "run.json").read_text())["caveats"]


def remove_recorded_training_images(directory):
    path = Path(directory, "model.safetensors")
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path)


@pytest.mark.parametrize("is_release_0_6", [False, True])
def test_transfer_excludes_training_images_of_unsplit_data(command, is_release_0_6):
    shutil.copytree("data/test", "photos")
    command("train", "data=photos", "model=tiny", "epochs=1")
    if is_release_0_6:
        remove_recorded_training_images("runs/train")
    splits, models = list_splits("photos"), ("sources=[runs/train]", "victims=[runs/train]")
    output = command("transfer", "data=photos", *models, *FGSM_SETTINGS)
    assert read_scored_images() == {item.name for item in splits.test.items}
    assert read_caveats() == {"seen_images_excluded": len(splits.train.items)}
    note = f"{len(splits.train.items)} image(s) were excluded"
    assert note in output
    assert main(["report", "runs/transfer"]) == main(["analyze", "pictures=0"]) == 0
    for suffix in ("md", "html", "tex"):
        assert note in Path(f"runs/transfer/report/report.{suffix}").read_text()

    command("transfer", "data=photos", *models, *FGSM_SETTINGS, "limit=7")
    assert read_scored_images() == {item.name for item in splits.test.items[:7]}
    assert "optimistic" in command(
        "transfer", "data=photos", *models, *FGSM_SETTINGS, "include_seen=true"
    )
    assert len(read_scored_images()) == 150


def test_transfer_excludes_renamed_and_converted_training_images(command):
    Path("mixed").mkdir()
    Image.open("data/train/red/red0.png").save("mixed/renamed.bmp")
    models = "sources=[tiny]", "victims=[jpeg+classifier]"
    assert "All 1 images" in command("transfer", "data=mixed", *models, *FGSM_SETTINGS, status=2)
    shutil.copy("data/test/red/red0.png", "mixed/new.png")
    command("transfer", "data=mixed", *models, *FGSM_SETTINGS)
    assert read_scored_images() == {"new.png"}


def test_transfer_reports_release_0_6_model_without_its_data(command):
    remove_recorded_training_images("classifier")
    manifest = json.loads(Path("classifier/run.json").read_text())
    manifest["config"]["data"] = "deleted"
    Path("classifier/run.json").write_text(json.dumps(manifest))
    command("transfer", "sources=[classifier]", "victims=[classifier]", *FGSM_SETTINGS, "limit=3")
    assert read_caveats() == {"unverified_models": 1}


@pytest.mark.parametrize("is_release_0_6", [False, True])
def test_detector_column_excludes_fit_and_calibration_images(command, is_release_0_6):
    if is_release_0_6:
        content = json.loads(Path("detect/detector.json").read_text())
        content = {key: content[key] for key in content if key not in ("check", "seen_images")}
        Path("detect/detector.json").write_text(
            json.dumps(content | {"check": compute_content_key(content)})
        )
    victim = "{model: detect, defence: {name: screen, use: max-softmax}}"
    command(
        "transfer",
        "sources=[tiny]",
        f"victims=[{victim}]",
        *FGSM_SETTINGS[:2],
        "data=data/test/red",
    )
    records = read_csv(Path("detect/records.csv"))
    test_split = {Path(row["image"]).name for row in records if row["split"] == "test"}
    assert read_scored_images() == {name for name in test_split if name.startswith("red")}


def test_train_excludes_duplicates_and_images_of_initial_model_from_test_split(command):
    shutil.copytree("data/test", "second/train")
    shutil.copytree("data/train", "second/test")  # `classifier` was trained on these.
    shutil.copy("second/train/red/red0.png", "second/test/red/duplicate.png")
    settings = "data=second", "model=classifier", "epochs=1"
    assert "also training images" in command("train", *settings, status=2)
    Image.new("RGB", (16, 16), "red").save("second/test/red/new.png")
    assert "121 image(s) were excluded" in command("train", *settings)
    assert read_csv(Path("runs/train/results.csv"))[0]["test_images"] == "1"
    assert read_caveats("runs/train") == {"seen_images_excluded": 121}


def test_train_fails_if_saved_model_does_not_reproduce_its_accuracy(command, monkeypatch):
    save = safetensors.torch.save

    def save_with_negated_head(tensors, *arguments):
        return save(tensors | {"fc.weight": -tensors["fc.weight"]}, *arguments)

    monkeypatch.setattr(safetensors.torch, "save", save_with_negated_head)
    assert "saved model scores" in command("train", "model=classifier", "epochs=1", status=2)
    assert not Path("runs/train/model.safetensors").exists()
