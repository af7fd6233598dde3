"""Pretrained models on real photographs. Skipped unless SPILLOVER_DATA is set."""

import numpy as np
import timm
import torch
from PIL import Image

from bench.cli.main import main
from tests.helpers import read_csv


def test_transfer_between_pretrained_models(real_data, tmp_path):
    source, victim = "resnet18.a1_in1k", "resnet50.a1_in1k"
    arguments = [f"data={real_data / 'nips2017'}", "limit=24", "wandb=disabled", f"out={tmp_path}"]
    assert main(["transfer", *arguments, f"sources={source}", f"victims={source},{victim}"]) == 0
    for row in read_csv(tmp_path / "results.csv"):
        assert float(row["clean_accuracy"]) > 70
        assert float(row["success_rate_correct"]) > (90 if row["victim"] == source else 15)
        assert 0.55 < float(row["ssim"]) < 0.8

    # The predictions are those of a plain fp32 loop over the stored files.
    model = timm.create_model(victim, pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    for record in read_csv(tmp_path / "records.csv"):
        if record["victim"] == victim:
            stored = np.array(Image.open(tmp_path / record["images_dir"] / record["file"]))
            pixels = torch.tensor(stored).permute(2, 0, 1)[None] / 255
            pixels = torch.nn.functional.interpolate(pixels, 224, mode="bilinear", antialias=True)
            assert model((pixels - mean) / std).argmax() == int(record["adversarial_prediction"])


def test_training_and_detection_on_cifar100(real_data, tmp_path):
    shared = [f"data={real_data / 'cifar100-sample'}", "wandb=disabled"]
    model, out = tmp_path / "model", tmp_path / "detect"
    recipe = ["model=resnet18.a1_in1k", "epochs=1", "batch_size=32", "input_size=64"]
    recipe += ["limit=2000", "test_limit=300"]
    assert main(["train", *shared, *recipe, f"out={model}"]) == 0
    assert float(read_csv(model / "results.csv")[-1]["test_accuracy"]) > 20
    settings = ["attacks=[deepfool]", "detectors=[max-softmax]", "limit=200", "train_limit=100"]
    settings.append("adaptive_limit=0")  # No assertion reads the adaptive attack.
    assert main(["detect", *shared, *settings, f"classifier={model}", f"out={out}"]) == 0
    assert float(read_csv(out / "attacks.csv")[0]["success_rate_correct"]) > 95
    # DeepFool stops at the boundary, where no class is confident.
    assert float(read_csv(out / "results.csv")[0]["auc"]) > 65
