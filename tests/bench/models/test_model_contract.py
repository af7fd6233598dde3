"""Commands on user-defined models: outputs, randomness, class names and preprocessing."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from bench.cli.main import main
from bench.models.center_crop import resize_center_crop
from bench.models.loading import load_classifier
from bench.models.spec import parse_model
from bench.screen import Screen
from datamodules.image_io import read_image
from tests.helpers import read_csv, save_image, seeded

GRAY_MODELS = """
import numpy as np
import torch
from torch import nn

class GrayLevels(nn.Module):
    '''Predicts the index of the level that is nearest to the mean of the image.'''

    def __init__(self, levels, noise=0.0, rng=None):
        super().__init__()
        self.levels = nn.Parameter(torch.tensor(levels) / 255)
        self.noise, self.rng = noise, rng

    def forward(self, x):
        mean = x.mean((1, 2, 3))[:, None]
        if self.rng:
            mean = mean + self.rng.normal()
        if self.noise:
            mean = mean + self.noise * torch.randn_like(mean)
        return -100 * (mean - self.levels) ** 2

def plain(): return GrayLevels([60, 180])
def noisy(): return GrayLevels([60, 180], noise=0.3)
def unseedable(): return GrayLevels([60, 180], rng=np.random.default_rng())
def three_classes(): return GrayLevels([0, 60, 180])
def constant(): return GrayLevels([0, 1000, 2000, 3000, 4000])
def sorted_order(): return GrayLevels([20 * int(n) + 10 for n in sorted(map(str, range(11)))])
def misses_class_zero(): return GrayLevels([999] + [20 * n + 10 for n in range(1, 10)])
def only_class_zero(): return GrayLevels([10] + [999] * 9)
"""
CLASSIFIER_WRAPPERS = """
import timm, torch, torchvision
from torch import nn

def load(): return timm.create_model("local-dir:classifier", pretrained=True)
def normalize(): return torchvision.transforms.Normalize([0.5] * 3, [0.25] * 3)
def logits(): return nn.Sequential(normalize(), load())
def softmax(): return nn.Sequential(normalize(), load(), nn.Softmax(1))
def compiled(): return torch.compile(logits(), backend="eager")
def unnormalized(): return nn.Sequential(load())

class Dropout(nn.Module):
    def forward(self, x): return nn.functional.dropout(x, 0.1)

def randomized(): return nn.Sequential(Dropout(), logits())
"""


@pytest.fixture
def run_transfer(command):
    """Runs `transfer` with FGSM; returns the rows of results.csv, or the output after an error."""
    Path("gray.py").write_text(GRAY_MODELS)
    Path("wrap.py").write_text(CLASSIFIER_WRAPPERS)

    def run_command(source, victims, *settings, status=0):
        models = f"sources=[{source}]", f"victims=[{victims}]"
        defaults = "attacks=[fgsm]", "svd=[false]", "precision=fp32"
        output = command("transfer", *models, *defaults, *settings, status=status)
        return output if status else read_csv(Path("runs/transfer/results.csv"))

    return run_command


def save_gray_classes(root, levels, count):
    """Write `count` distinct images of about each gray level, in a directory per class name."""
    for name, level in levels.items():
        for index in range(count):
            pixels = np.full((8, 8, 3), level)
            pixels[0, 0, 0] = index
            save_image(Path(root, str(name), f"{index}.png"), pixels)


def get_column(rows, name):
    return [float(row[name]) for row in rows]


def read_stored_digests():
    return [row["sha256"] for row in read_csv(Path("runs/transfer/records.csv"))]


def test_detect_on_softmax_model_equals_detect_on_logits(command):
    Path("wrap.py").write_text(CLASSIFIER_WRAPPERS)
    settings = "attacks=[cw]", "detectors=[max-softmax]", "adaptive_limit=0", "limit=40", "steps=10"
    for name in ("logits", "softmax"):
        command("detect", f"classifier=wrap.py:{name}", *settings, f"out={name}")
    for filename, column in (("attacks", "median_l2"), ("results", "threshold_at_5")):
        expected, actual = (
            read_csv(Path(name, f"{filename}.csv")) for name in ("logits", "softmax")
        )
        assert get_column(actual, column) == pytest.approx(get_column(expected, column))
    screens = [Screen(name, classifier=f"wrap.py:{name}") for name in ("logits", "softmax")]
    expected, actual = (screen("data/test/red/red0.png")[0].score for screen in screens)
    assert actual == pytest.approx(expected)


def test_transfer_with_svd_from_compiled_source_equals_plain_source(run_transfer):
    run_transfer("wrap.py:logits", "classifier", "svd=[true]", "limit=6")
    expected = read_stored_digests()
    run_transfer("wrap.py:compiled", "classifier", "svd=[true]", "limit=6")
    assert read_stored_digests() == expected


@pytest.mark.parametrize("victim", ["gray.py:noisy", "jpeg+gray.py:noisy"])
def test_victim_noise_is_repeatable_and_is_no_attack_success(run_transfer, victim):
    save_gray_classes("grays", {0: 110, 1: 130}, 30)
    settings = "data=grays", "min_clean_accuracy=0", "eps=0"
    rows = run_transfer("gray.py:plain", victim, *settings)
    assert get_column(rows, "clean_accuracy")[0] < 100
    assert get_column(rows, "success_rate_correct") == [0]
    records = Path("runs/transfer/records.csv")
    expected = [row["clean_prediction"] for row in read_csv(records)]
    for extra_setting, is_equal in (("batch_size=7", True), ("seed=1", False)):
        shutil.rmtree("runs/transfer")
        run_transfer("gray.py:plain", victim, *settings, extra_setting)
        assert ([row["clean_prediction"] for row in read_csv(records)] == expected) == is_equal


def test_score_gives_adversarial_image_the_noise_of_its_original(run_transfer, command):
    save_gray_classes("grays", {0: 110, 1: 130}, 30)
    for path in Path("grays").glob("*/*.png"):
        pixels = read_image(path).permute(1, 2, 0).numpy().copy()
        pixels[1, 1, 1] += 1
        save_image(Path("external", path.relative_to("grays")), pixels)
    victims = "victims=[gray.py:noisy, rp+gray.py:noisy]"
    command("score", "data=grays", "adversarial=external", victims, "min_clean_accuracy=0")
    assert get_column(read_csv(Path("runs/score/results.csv")), "success_rate_correct") == [0, 0]


def test_transfer_rejects_victim_with_private_generator(run_transfer):
    assert "global generator" in run_transfer("gray.py:plain", "gray.py:unseedable", status=2)


def test_detect_rejects_randomized_classifier(run_transfer, command):
    assert "is randomized" in command("detect", "classifier=wrap.py:randomized", status=2)


def test_victim_with_extra_class_is_matched_by_class_name(run_transfer, command):
    shutil.copytree("data", "four")
    for split in ("train", "test"):
        for index in range(40):
            save_image(
                Path(f"four/{split}/black/{index}.png"),
                np.full((16, 16, 3), index + 40 * (split == "test")),
            )
    command("train", "data=four", "model=classifier", "epochs=8", "batch_size=30", "lr=0.01")
    source, victim = run_transfer("classifier", "classifier,runs/train", "eps=0")
    assert float(victim["clean_accuracy"]) > 90
    labels = {
        (row["victim"], row["label"])
        for row in read_csv(Path("runs/transfer/records.csv"))
        if "red" in row["image"]
    }
    assert labels == {("classifier", "2"), ("runs/train", "3")}
    assert "'black' is none of" in run_transfer("classifier", "classifier", "data=four", status=2)
    ensemble = "[classifier,runs/train]"
    assert "different class names" in run_transfer(ensemble, "classifier", status=2)
    assert float(source["clean_accuracy"]) > 80


def test_table_labels_and_targets_are_mapped_by_class_name(run_transfer):
    save_gray_classes("grays", {"images": 60}, 5)
    rows = [f"{index}.png,0,1" for index in range(5)]
    Path("grays/labels.csv").write_text("\n".join(["filename,label,target", *rows]))
    source = "{model: gray.py:plain, class_names: [dark, light]}"
    victim = "{model: gray.py:three_classes, class_names: [black, Dark, light]}"
    (row,) = run_transfer(source, victim, "data=grays", "attacks=[fgsm+targeted]", "eps=0.4")
    assert (row["clean_accuracy"], row["success_rate"]) == ("100.0", "100.0")


def test_numbered_directories_in_sorted_order_are_rejected_until_declared(run_transfer):
    save_gray_classes("grays", {number: 20 * number + 10 for number in range(11)}, 2)
    model = "gray.py:sorted_order"
    assert "sorted order (0, 1, 10, 2" in run_transfer(model, model, "data=grays", status=2)
    model = f"{{model: {model}, class_order: sorted}}"
    assert get_column(run_transfer(model, model, "data=grays"), "clean_accuracy") == [100]


def test_preflight_stops_at_chance_accuracy(run_transfer):
    save_gray_classes("grays", {number: 20 * number + 10 for number in range(5)}, 4)
    output = run_transfer("gray.py:constant", "gray.py:constant", "data=grays", status=2)
    assert "chance is 20.0%" in output
    assert "input_size, mean or std" in output


def test_preflight_sample_covers_every_class(run_transfer):
    save_gray_classes("grays", {number: 20 * number + 10 for number in range(10)}, 60)
    settings = "data=grays", "limit=599", "dry_run=true"
    assert "clean accuracy" in run_transfer(*["gray.py:only_class_zero"] * 2, *settings, status=2)
    models = "sources=[gray.py:misses_class_zero]", "victims=[gray.py:misses_class_zero]"
    assert main(["transfer", *models, *settings, "svd=[false]", "out=dry"]) == 0


def test_preflight_names_input_size_that_restores_accuracy(run_transfer):
    network = seeded(timm.create_model, "test_resnet", num_classes=2).train()
    generator = torch.Generator().manual_seed(0)
    fine = torch.rand(24, 3, 32, 32, generator=generator)
    coarse = torch.nn.functional.interpolate(fine[..., :8, :8], 32, mode="bilinear")
    images, labels = torch.cat([coarse, fine]), torch.arange(48) // 24
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(2 * images - 1), labels).backward()
        optimizer.step()
    torch.optim.swa_utils.update_bn([2 * images - 1], network)
    torch.save(network.state_dict(), "small.pt")
    for index in range(0, 48, 3):
        save_image(
            Path(f"texture/{labels[index]}/{index}.png"), 255 * images[index].permute(1, 2, 0)
        )
    output = run_transfer(*["test_resnet@small.pt"] * 2, "data=texture", status=2)
    assert "With input_size: [32, 32] it would score 100.0%" in output


@pytest.fixture
def wide_and_tall_images(command):
    """The class is the color of the central square. The margins have another class's color."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 30), ("test", 10)):
        for channel, name in enumerate(("red", "green", "blue")):
            for index in range(count):
                pixels = generator.normal(100, 10, (24, 72, 3))
                pixels[:, 24:48, channel] += 30
                pixels[:, :22, channel - 1] += 60
                pixels[:, 50:, channel - 1] += 60
                pixels = pixels.transpose(1, 0, 2) if index % 2 else pixels
                save_image(Path(f"photos/{split}/{name}/{index}.png"), pixels.clip(0, 255))


def strip_metadata(path):
    """Rewrite a weights file as release 0.6.0 stored it."""
    safetensors.torch.save_file(safetensors.torch.load(Path(path).read_bytes()), path)


def test_transfer_crops_as_train_did(command, run_transfer, wide_and_tall_images):
    command("train", "data=photos", "model=classifier", "epochs=6", "batch_size=30", "lr=0.01")
    expected = get_column(read_csv(Path("runs/train/results.csv")), "test_accuracy")[-1]
    assert expected > 90
    shutil.copy("runs/train/model.safetensors", "copied.safetensors")
    victims = "runs/train, resnet10t@copied.safetensors, jpeg+runs/train"
    rows = run_transfer("runs/train", victims, "data=photos", "svd=[true]", "eps=0.2")
    assert get_column(rows, "clean_accuracy")[:2] == [expected] * 2
    assert float(rows[2]["clean_accuracy"]) > 90
    assert rows[0]["victim_resize"] == "16x16(center-crop)"
    assert float(rows[0]["success_rate"]) > 50
    assert main(["analyze", "pictures=1", "limit=6"]) == 0
    strip_metadata("runs/train/model.safetensors")
    rows = run_transfer("runs/train", "runs/train", "data=photos")
    assert get_column(rows, "clean_accuracy") == [expected]


def compute_center_crop_errors(size, output_size):
    """Return the differences from Pillow in units of 1/255."""
    image = torch.randint(64, 192, (3, *size), generator=torch.Generator().manual_seed(0)).byte()
    actual = 255 * resize_center_crop(image[None] / 255, output_size)[0]
    return (actual - read_image(image, output_size)).abs().round()


@given(*[st.tuples(st.integers(4, 60), st.integers(4, 60))] * 2)
def test_center_crop_equals_pillow_up_to_rounding(size, output_size):
    assert compute_center_crop_errors(size, output_size).max() <= 2


@pytest.mark.parametrize("size", [(300, 450), (450, 300), (20, 30)])
def test_center_crop_rounds_as_pillow_does_on_photo_shapes(size):
    assert compute_center_crop_errors(size, (64, 64)).mean() < 0.01


def test_bare_timm_model_with_published_weights_gets_their_normalization(run_transfer):
    expected = run_transfer("classifier", "classifier", "limit=30"), read_stored_digests()
    actual = run_transfer("wrap.py:load", "wrap.py:load", "limit=30"), read_stored_digests()
    assert actual[1] == expected[1]
    assert actual[0][0]["clean_accuracy"] == expected[0][0]["clean_accuracy"]


def test_bare_torchvision_model_with_published_weights_gets_their_preprocessing(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    cached = tmp_path / "hub/checkpoints" / Path(weights.url).name
    cached.parent.mkdir(parents=True)
    torch.save(seeded(torchvision.models.squeezenet1_1, seed=1).state_dict(), cached)
    (tmp_path / "net.py").write_text(
        "from torchvision.models import squeezenet1_1\n"
        "def published(): return squeezenet1_1(weights='DEFAULT')\n"
        "def other(): return squeezenet1_1()\n"
    )
    published, other = (
        load_classifier(parse_model(f"{tmp_path}/net.py:{name}")) for name in ("published", "other")
    )
    assert (published.facts["mean"], published.input_size) == ([0.485, 0.456, 0.406], (224, 224))
    assert (other.facts["mean"], other.input_size) == ([0, 0, 0], None)


@pytest.mark.parametrize("data", ["data", "data/test/red"])
def test_wrapped_library_model_without_normalization_is_rejected(run_transfer, data):
    settings = f"data={data}", "min_clean_accuracy=0", "limit=30"
    output = run_transfer("classifier", "wrap.py:unnormalized", *settings, status=2)
    assert "Set the mean and std" in output
    declared = "{model: wrap.py:unnormalized, mean: 0.5, std: 0.25}"
    assert len(run_transfer("classifier", declared, *settings)) == 1


def test_library_model_trained_on_unit_pixels_keeps_working(run_transfer):
    network = seeded(timm.create_model, "resnet10t", num_classes=3, channels=[4] * 4, stem_width=4)
    images = torch.stack([read_image(path) for path in Path("data/train").glob("*/*.png")]) / 255
    for _ in range(40):
        network.train()(images)
    torch.save(network.state_dict(), "unit.pt")
    Path("unit.py").write_text(
        "import timm\n"
        "def net(): return timm.create_model('resnet10t', num_classes=3, channels=[4] * 4, "
        "stem_width=4)\n"
    )
    assert len(run_transfer("classifier", "unit.py:net@unit.pt", "data=data/test/red")) == 1
    manifest = json.loads(Path("runs/transfer/run.json").read_text())
    assert manifest["models"][1]["std"] == [1, 1, 1]


def test_timm_checkpoint_loads_ema_weights_and_preprocessing_of_args(tmp_path):
    plain, ema = (seeded(timm.create_model, "test_resnet", seed=seed) for seed in (0, 1))
    args = argparse.Namespace(model="test_resnet", img_size=48, mean=[0.4], std=[0.1, 0.2, 0.3])
    args.gp = "max"
    checkpoint = {"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}
    torch.save(
        checkpoint | {"arch": "test_resnet", "args": args}, path := tmp_path / "last.pth.tar"
    )
    expected = timm.create_model("test_resnet", checkpoint_path=path, global_pool="max").eval()
    model, pixels = load_classifier(parse_model(str(path))), torch.rand(2, 3, 48, 48)
    assert model.input_size == (48, 48)
    normalize = torchvision.transforms.Normalize([0.4] * 3, args.std)
    torch.testing.assert_close(model(pixels), expected(normalize(pixels)))


def test_normalization_buffers_of_wrapper_checkpoint_are_used(tmp_path):
    state = seeded(timm.create_model, "test_resnet").state_dict(prefix="model.")
    state |= {"normalize.mean": torch.full((3, 1, 1), 0.25), "normalize.std": torch.ones(3) / 8}
    torch.save({"state_dict": state}, path := tmp_path / "last.ckpt")
    facts = load_classifier(parse_model(f"test_resnet@{path}")).facts
    assert (facts["mean"], facts["std"]) == ([0.25] * 3, [0.125] * 3)


def test_user_code_digest_is_independent_of_import_order(tmp_path):
    (tmp_path / "shared_settings.py").write_text("BITS = 4\n")
    (tmp_path / "mine.py").write_text(
        "import dataclasses, shared_settings\n"
        "from defenses.detectors.base import Detector\n"
        "@dataclasses.dataclass\n"
        "class Part: pass\n"
    )
    script = (
        "from bench.models.user_code import load_class\n"
        "def print_digest(): print(load_class('mine.py:Part', object).code_digest)\n"
        "print_digest()\n"
        "import defenses.detectors, shared_settings\n"
        "print_digest()\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    first, second = output.split()
    assert first == second
