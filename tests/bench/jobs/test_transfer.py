"""The transfer job, through the command."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import attacks
from attacks.core.images import to_float
from bench.models import predictor
from bench.storage.layout import assign_png_names
from datamodules.image_io import read_image
from tests.helpers import Net, save_image, seeded


def get_floats(row, *names):
    return [float(row[name]) for name in names]


def test_transfer_reports_success_rates_and_clean_accuracy(work):
    (row,) = work.run()
    assert get_floats(row, "clean_accuracy", "success_rate", "success_rate_correct") == [80, 60, 50]
    assert get_floats(row, "images", "gradients", "linf_levels") == [10, 2, 16]
    assert float(row["seconds"]) > 0
    for text in (
        "over all images",
        "60.0 [31.3, 83.2]",
        "over correctly classified images",
        "50.0 [21.5, 78.5]",
        "80.0",
    ):
        assert text in work.stdout


def test_transfer_omits_conditional_rate_without_correct_images(work):
    (row,) = work.run("victims=[nets.py:never]", "min_clean_accuracy=0", "svd=true")
    assert (row["success_rate"], row["success_rate_correct"]) == ("100.0", "n/a")


def test_transfer_marks_white_box_cells_by_weights_and_excludes_them_from_mean(work):
    rows = work.run("victims=[{model: 'nets.py:source', name: renamed}, nets.py:victim]")
    assert [(row["white_box"], row["success_rate"]) for row in rows] == [
        ("true", "20.0"),
        ("false", "60.0"),
    ]
    assert [row["success_rate"] for row in work.read_table("means")] == ["60.0"]
    assert "renamed*" in work.stdout


def test_transfer_uses_clean_predictions_for_unlabeled_images(work):
    (work.directory / "data/labels.csv").unlink()
    (row,) = work.run()
    assert (row["labels"], row["clean_accuracy"], row["success_rate"]) == (
        "clean prediction",
        "n/a",
        "40.0",
    )
    assert "unlabeled" in work.stdout


def test_transfer_reads_class_directories_named_by_index(work):
    for level, directory in ((95, "0"), (20, "0"), (110, "1")):
        save_image(work.directory / f"sorted/{directory}/{level}.png", np.full((16, 16, 3), level))
    (row,) = work.run("data=sorted")
    assert get_floats(row, "clean_accuracy", "success_rate") == pytest.approx([100, 200 / 3])
    assert (work.out / row["images_dir"] / "1/110.png").is_file()


@pytest.fixture
def photo_settings(work):
    """Settings for noise images with unusual names and mixed sizes, and a convolutional model."""
    for index, name in enumerate(["a.jpg", "a.png", "=1+1.png"]):
        save_image(work.directory / "photos" / name, size=(16, 20 if index else 24), seed=index)
    (work.directory / "cnn.py").write_text(
        "from tests.helpers import Net, seeded\ndef net(): return seeded(Net)"
    )
    return "data=photos", "sources=[cnn.py:net]", "victims=[cnn.py:net]"


def test_transfer_stores_and_scores_output_of_python_attack(work, photo_settings):
    work.run(
        *photo_settings, "attacks=[ti-dim]", "svd=[true]", "svd_layer=block", "eps=0.03", "seed=5"
    )
    records, model = work.read_table("records"), seeded(Net)
    assert [record["file"] for record in records] == ["'=1+1.png", "a.jpg.png", "a.png"]
    attack = attacks.build("ti-dim", eps=0.03, steps=2, svd_layer="block", seed=5)
    for record in records:
        path = work.out / record["images_dir"] / record["file"].lstrip("'")
        stored = read_image(path)[None]
        clean = to_float(read_image(work.directory / "photos" / record["image"].lstrip("'")))[None]
        adversarial = attack(model, clean, model(clean).argmax(1))
        assert torch.equal(stored, attack.budget.quantise(adversarial, clean))
        assert int(record["adversarial_prediction"]) == model(to_float(stored)).argmax()
        assert record["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert record["linf_levels"] == "7"


def test_assign_png_names_avoids_collisions():
    names = ["a.jpg", "a.png", "A.PNG", "a.jpg.png", "b.jpg", "x/a.jpg"]
    stored = assign_png_names(names)
    assert len({name.lower() for name in stored}) == len(names)
    assert [stored[1], *stored[3:]] == ["a.png", "a.jpg.png", "b.png", "x/a.png"]


def test_transfer_combines_parts_from_config_file(work, photo_settings):
    (work.directory / "mine.yaml").write_text(
        "attacks:\n"
        "  - name: mine\n"
        "    parts: [spectrum, scale, diverse, smooth, momentum]\n"
        "    spectrum: {copies: 2, sigma: 8/255}\n"
        "    scale: {copies: 3}\n"
        "  - scale+fgsm\n"
    )
    arguments = work.build_arguments
    work.build_arguments = lambda *overrides: ["transfer", "mine.yaml", *arguments(*overrides)[1:]]
    rows = work.run(*photo_settings)
    assert [(row["attack"], row["gradients"]) for row in rows] == [
        ("mine", "12"),
        ("scale+fgsm", "5"),
    ]


def test_transfer_with_resized_victim_and_last_batch_of_one(work):
    (row,) = work.run("victims=[{model: 'nets.py:victim', input_size: 21}]", "batch_size=3")
    assert (row["victim_resize"], row["success_rate"], row["images"]) == ("21x21", "60.0", "10")
    assert "resizes the stored images to 21x21" in work.stdout
    stored = np.array(Image.open(work.out / row["images_dir"] / "120.png"))
    assert np.array_equal(stored, np.full((16, 16, 3), 136))


def test_transfer_reports_dead_gradients(work):
    (row,) = work.run("sources=[nets.py:dead]", "min_clean_accuracy=0")
    assert row["dead_gradients"] == "10"
    assert "not robustness" in work.stdout


def test_transfer_audits_budget_independently_of_attack(work, monkeypatch):
    quantise = attacks.Linf.quantise
    monkeypatch.setattr(attacks.Linf, "quantise", lambda *arguments: quantise(*arguments) + 1)
    assert "17/255" in work.run(status=2)
    assert work.read_table("results") is None


def test_predictor_uses_original_model_below_margin_tolerance(work, monkeypatch):
    # The optimized model's error is below the margin tolerance, but changes the prediction.
    (work.directory / "tie.py").write_text(
        "import torch\n"
        "class Tie(torch.nn.Module):\n"
        "    def forward(self, x): return x.new_tensor([5.0, 4.999]).repeat(len(x), 1)\n"
    )
    monkeypatch.setattr(predictor, "MIN_IMAGES_TO_OPTIMIZE", 1)
    monkeypatch.setattr(predictor, "optimize_model", lambda model, *_: lambda x: model(x).flip(1))
    (row,) = work.run("victims=[tie.py:Tie]", "min_clean_accuracy=0")
    assert get_floats(row, "clean_accuracy", "success_rate") == [100, 0]


def test_transfer_suggests_label_offset_for_shifted_labels(work):
    work.write_labels([1] * 8 + [2] * 2)
    assert "label_offset=-1" in work.run(status=2)
    assert work.attacked_count == 0
    assert work.run("label_offset=-1")[0]["clean_accuracy"] == "100.0"


def test_transfer_suggests_label_offset_for_background_class(work):
    errors = work.run("victims=[nets.py:background]", status=2)
    assert "accuracy of 0.0%" in errors
    assert "{model: nets.py:background, label_offset: 1}" in errors
    assert work.attacked_count == 0
    (row,) = work.run("victims=[{model: nets.py:background, label_offset: 1}]")
    assert get_floats(row, "clean_accuracy", "success_rate") == [80, 60]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["victims=[nets.py:victim,gone.pth]"], "no weights file gone.pth"),
        (["victims=[nets.py:victim,nets.py:victim]"], "twice"),
        (["svd=[false,true]", "svd_layer=featrue"], "Layers that work: feature"),
        (["attacks=[mi-fgsm,admix-ti-dim]"], "one class"),
        (["attacks=[mi-fgsm,nonesuch]"], "Unknown attack"),
        (["attacks=[{name: pgd, parts: [momentum]}]"], "another name"),
        (["out=data/run"], "inside the data directory"),
        (["data=nowhere"], "neither a directory"),
    ],
)
def test_transfer_rejects_invalid_settings_before_attacking(work, overrides, message):
    assert message in work.run(*overrides, status=2)
    assert work.attacked_count == 0


def test_transfer_rejects_truncated_image_before_attacking(work):
    file = save_image(work.directory / "data/120.png")
    file.write_bytes(file.read_bytes()[:300])
    assert "120.png" in work.run(status=2)
    assert work.attacked_count == work.predicted_count == 0


def test_dry_run_counts_missing_images_and_writes_nothing(work):
    work.run("attacks=[si-ni-fgsm]", "svd=[false,true]", "dry_run=true")
    assert not work.out.exists()
    assert work.stdout.count("10 of 10") == 2
    assert "Estimated time" in work.stdout
    work.run("limit=4")
    before = sorted(work.out.rglob("*"))
    work.run("--dry-run")
    assert "6 of 10" in work.stdout
    assert sorted(work.out.rglob("*")) == before


def test_transfer_records_config_versions_and_hashes(work):
    first = work.run("eps=8/255")
    run = json.loads((work.out / "run.json").read_text())
    level = np.float32(120.5 / 255).tobytes()
    assert run["models"][0]["weights_sha256"] == hashlib.sha256(b"()" + level).hexdigest()
    assert run["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert run["cells"][0]["settings"]["budget"]["eps"] == 8 / 255
    shutil.copy(work.out / "config.yaml", "repeat.yaml")
    work.build_arguments = lambda: ["transfer", "repeat.yaml"]
    assert work.run() == first
