"""PSNR against scikit-image, and LPIPS against its definition."""

import shutil
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from skimage.metrics import peak_signal_noise_ratio
from torch import nn
from torchvision.models import vgg

from bench.cli.main import main
from datamodules.image_io import read_image
from tests.helpers import read_csv, seeded

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "compatibility/format-1"


def read_pair(data, record):
    """Return the clean and the adversarial uint8 image of a row of run/records.csv."""
    paths = Path(data, record["image"]), Path("run", record["images_dir"], record["file"])
    return list(map(read_image, paths))


def compute_lpips(features, clean, adversarial):
    """Equation 1 of Zhang et al. (2018), on the last ReLU of each block of VGG-16."""
    path = resources.files("torchmetrics") / "functional/image/lpips_models/vgg.pth"
    weights = torch.load(path, map_location="cpu", weights_only=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images, distance = (torch.stack([clean, adversarial]) / 255 - mean) / std, 0
    for index, end in enumerate((4, 9, 16, 23, 30)):
        first, second = nn.functional.normalize(features[:end](images), dim=1)
        distance += (weights[f"lin{index}.model.1.weight"] * (first - second) ** 2).sum(1).mean()
    return distance.item()


def test_psnr_of_format_1_run_is_absent_until_rerun_and_then_matches_scikit_image(
    work, monkeypatch
):
    monkeypatch.setattr("attacks.Attack.is_random", False)  # The key without DRAW_VERSION.
    shutil.copytree(FIXTURE_DIRECTORY, work.directory, dirs_exist_ok=True)
    assert main(["report", "run"]) == 0
    assert "PSNR" not in work.capsys.readouterr().out
    assert {row["psnr"] for row in read_csv(Path("run/report/transfer.csv"))} == {"n/a"}
    work.build_arguments = lambda: ["transfer", "run/config.yaml", "wandb=disabled"]
    work.run()
    assert work.attacked_count == 0
    for record in work.read_table("records"):
        expected = peak_signal_noise_ratio(*map(np.asarray, read_pair("stored", record)))
        assert float(record["psnr"]) == pytest.approx(expected, abs=1e-5)


def test_psnr_of_uniform_perturbation_matches_closed_form(work):
    unchanged, changed = work.run("eps=[0,16/255]", "limit=2")
    assert unchanged["psnr"] == unchanged["lpips"] == "n/a"
    assert float(changed["psnr"]) == pytest.approx(20 * np.log10(255 / 16), abs=1e-5)


def test_lpips_matches_definition_and_is_cached(work, monkeypatch):
    features = seeded(vgg.make_layers, vgg.cfgs["D"]).requires_grad_(False)
    for parameter in features.parameters():
        if parameter.ndim == 4:
            nn.init.kaiming_normal_(parameter)
    save_file(features.state_dict(prefix="features."), "vgg.safetensors")
    monkeypatch.setattr("bench.pipeline.distortion.hf_hub_download", lambda *_: "vgg.safetensors")
    monkeypatch.setattr(  # Skips the initialization of the unused classifier.
        "torchmetrics.functional.image.lpips._get_tv_model_features",
        lambda *_: vgg.make_layers(vgg.cfgs["D"]),
    )
    (row,) = work.run("lpips=true", "limit=2")
    records = work.read_table("records")
    expected = [compute_lpips(features, *read_pair("data", record)) for record in records]
    assert min(expected) > 1e-4
    assert [float(record["lpips"]) for record in records] == pytest.approx(expected, abs=2e-6)
    assert float(row["lpips"]) == pytest.approx(np.mean(expected), abs=2e-6)
    Path("vgg.safetensors").unlink()
    assert work.run("lpips=true", "limit=2") == [row]


def test_lpips_with_small_images_or_no_weights_is_rejected_before_attacking(work, monkeypatch):
    def raise_offline(*_):
        raise OSError("no connection")

    monkeypatch.setattr("bench.pipeline.distortion.hf_hub_download", raise_offline)
    assert "is 15x15" in work.run("lpips=true", "image_size=15", status=2)
    assert "vgg16.tv_in1k: no connection" in work.run("lpips=true", status=2)
    assert not (work.out / "images").exists()
