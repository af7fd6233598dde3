"""`spillover train`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import spillover
from bench.jobs.train.augment import shift_and_flip
from bench.jobs.train.module import TrainModule
from bench.models.classifier import Classifier
from bench.models.loading import load_classifier
from bench.models.spec import parse_model
from tests.helpers import read_csv, save_image

SHORT_RECIPE = ("model=tiny", "epochs=3", "batch_size=30", "lr=0.01", "precision=fp32")


def load_test_images():
    images, labels = zip(*ImageFolder("data/test", to_tensor), strict=True)
    return torch.stack(images), torch.tensor(labels)


def read_reported_accuracy(run):
    return float(read_csv(Path(run, "results.csv"))[-1]["test_accuracy"])


def measure_accuracy(run):
    """Compute the test accuracy in % with only timm and torchvision."""
    model, (images, labels) = (
        timm.create_model(f"local-dir:{run}", pretrained=True),
        load_test_images(),
    )
    return 100 * (model.eval()((images - 0.5) / 0.25).argmax(1) == labels).double().mean().item()


def test_train_reports_accuracy_of_saved_model(command):
    assert read_reported_accuracy("classifier") == pytest.approx(measure_accuracy("classifier"))
    assert read_reported_accuracy("classifier") > 80
    assert load_classifier(parse_model("classifier")).class_names == ["blue", "green", "red"]


def test_train_resumes_to_same_weights_after_interruption(command, monkeypatch):
    recipe = (*SHORT_RECIPE, "noise_sigma=0.02", "adversarial_eps=1/255", "adversarial_steps=1")
    command("train", *recipe, "out=uninterrupted")
    step, steps = TrainModule.training_step, []

    def interrupt_once(self, batch):
        steps.append(self.global_step)
        if len(steps) == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, batch)

    monkeypatch.setattr(TrainModule, "training_step", interrupt_once)
    with pytest.raises(SystemExit) as interruption:
        command("train", *recipe, "out=resumed")
    assert interruption.value.code == 143 and not Path("resumed/model.safetensors").exists()
    assert "Resuming" in command("train", *recipe, "out=resumed")
    command("train", *recipe, "out=resumed")
    assert steps == [*range(7), *range(4, 12)]
    assert (
        len({Path(run, "model.safetensors").read_bytes() for run in ("uninterrupted", "resumed")})
        == 1
    )
    assert len(read_csv(Path("resumed/results.csv"))) == 3


def test_train_checkpoint_omits_metric_states(command, monkeypatch):
    """Release 0.6.0 stored none, and Lightning requires the same keys when it resumes."""
    state_keys = []
    monkeypatch.setattr(
        TrainModule,
        "on_save_checkpoint",
        lambda _, checkpoint: state_keys.extend(checkpoint["state_dict"]),
    )
    command("train", *SHORT_RECIPE, "epochs=1")
    assert {key.partition(".")[0] for key in state_keys} == {"model"}


def test_train_logs_mean_of_step_losses_per_epoch(command, monkeypatch):
    step, losses, logged_metrics = TrainModule.training_step, [], []

    def record_loss(self, batch):
        losses.append(step(self, batch))
        return losses[-1]

    def record_metrics(self):
        logged_metrics.append(dict(self.trainer.callback_metrics))

    monkeypatch.setattr(TrainModule, "training_step", record_loss)
    monkeypatch.setattr(TrainModule, "on_train_epoch_end", record_metrics)
    command("train", *SHORT_RECIPE)
    rows = read_csv(Path("runs/train/results.csv"))
    expected_losses = torch.stack(losses).view(3, 4).mean(1).tolist()
    assert [float(row["train_loss"]) for row in rows] == pytest.approx(expected_losses, abs=1e-5)
    for row, metrics in zip(rows, logged_metrics, strict=True):
        for name in ("train_loss", "train_accuracy", "test_accuracy"):
            assert metrics[name].item() == pytest.approx(float(row[name]), abs=1e-4)


def test_train_restores_global_rng_state(command):
    settings = {"data": "data", "model": "tiny", "epochs": 1, "batch_size": 30, "wandb": "disabled"}
    state = torch.get_rng_state()
    spillover.run_train(**settings, precision="fp32")
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(spillover.ConfigError, match="not finite"):
        spillover.run_train(**settings, precision="fp32", lr=1e30, out="diverged")
    assert torch.equal(torch.get_rng_state(), state)


def test_train_never_overwrites_classifier(command):
    before = Path("classifier/model.safetensors").read_bytes()
    assert "different epochs" in command("train", *SHORT_RECIPE, "out=classifier", status=2)
    assert "a run of `train`" in command("detect", "out=classifier", status=2)
    assert "would be overwritten" in command("train", *SHORT_RECIPE, "out=tiny", status=2)
    assert Path("classifier/model.safetensors").read_bytes() == before


def test_train_rejects_damaged_weights(command):
    recipe = (*SHORT_RECIPE, "epochs=8", "out=classifier")
    assert "Test accuracy" in command("train", *recipe)
    content = bytearray(Path("classifier/model.safetensors").read_bytes())
    content[-1] ^= 1
    Path("classifier/model.safetensors").write_bytes(content)
    assert "damaged or edited" in command("train", *recipe, status=2)


def test_train_keeps_head_of_classifier_with_same_classes(command):
    command("train", "model=classifier", "epochs=1", "lr=0", "precision=fp32", "out=continued")
    first, second = (load_classifier(parse_model(run)) for run in ("classifier", "continued"))
    assert first.shares_weights(second)


def test_train_counts_each_image_once_with_two_processes(command):
    save_image(Path("data/test/red/odd.png"))
    Path("attacks.py").write_text("raise SystemExit('the wrong attacks.py')")
    arguments = [
        "train",
        "data=data",
        *SHORT_RECIPE,
        "epochs=8",
        "devices=2",
        "wandb=off",
        "out=two",
    ]
    subprocess.run([sys.executable, "-m", "bench", *arguments], check=True, timeout=300)
    assert read_reported_accuracy("two") == pytest.approx(measure_accuracy("two"))
    assert read_reported_accuracy("two") > 50


def test_train_applies_adversarial_and_noise_augmentation(command, monkeypatch):
    forward, training_inputs = Classifier.forward, []

    def record_input(self, pixels):
        if self.training:
            training_inputs.append(pixels.detach())
        return forward(self, pixels)

    monkeypatch.setattr(Classifier, "forward", record_input)
    recipe = (*SHORT_RECIPE, "model=classifier", "epochs=1", "batch_size=120")
    for run, option in enumerate(("seed=0", "adversarial_eps=8/255", "noise_sigma=0.3")):
        command("train", *recipe, option, f"out={run}")
    clean, adversarial, noisy = training_inputs  # The attack's passes run in eval mode.
    model = load_classifier(parse_model("classifier"))
    assert (adversarial - clean).abs().max() == pytest.approx(8 / 255, abs=1e-6)
    assert (model(adversarial).argmax(1) != model(clean).argmax(1)).float().mean() > 0.6
    assert (noisy - clean).std() == pytest.approx(0.3, rel=0.02)


def test_train_vit_from_scratch_in_bf16_on_mixed_image_sizes(command):
    for index in range(20):
        save_image(Path(f"photos/{index % 2}/{index}.jpg"), size=(20 + index, 30), seed=index)
    command("train", "data=photos", "model=test_vit", "input_size=32", "epochs=1", "precision=bf16")
    assert load_classifier(parse_model("runs/train")).count_classes((20, 30)) == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model=resnet10tt", "Did you mean"),
        ("model=nets.py:build", "timm id or a classifier's directory"),
        ("pretrained=false", "needs a timm id"),
        ("lr=1e30", "not finite"),
        ("devices=16", "two images per step"),
        ("adversarial_eps=8", "did you mean 8/255"),
        ("out=data/run", "inside the data directory"),
    ],
)
def test_train_rejects_invalid_settings(command, argument, message):
    assert message in command("train", *SHORT_RECIPE, argument, status=2)


def test_train_rejects_step_with_single_image(command):
    output = command("train", *SHORT_RECIPE, "limit=3", "batch_size=2", status=2)
    assert "gives 1 image(s) per step" in output


def test_train_masks_gradient_of_weights_that_overlap_only_padding(command, monkeypatch):
    forward = torch.nn.Conv2d._conv_forward

    def forward_with_uninitialized_gradient(self, x, weight, bias):
        if self.training and x.shape[2:] == (1, 1) and self.stride == (2, 2):
            weight = weight.clone()
            weight.register_hook(lambda grad: grad.index_fill(3, torch.tensor(0), torch.nan))
            affected_layers.add(self)
        return forward(self, x, weight, bias)

    affected_layers = set()
    monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", forward_with_uninitialized_gradient)
    command("train", "model=tiny", "epochs=2", "weight_decay=0", "precision=bf16", "out=masked")
    before, after = (
        load_classifier(parse_model(run)).network.layer4[0].conv1 for run in ("tiny", "masked")
    )
    assert affected_layers
    assert (before.weight != after.weight).any((0, 1)).nonzero().tolist() == [[1, 1]]


def test_shift_and_flip_transforms_each_image_independently():
    torch.manual_seed(0)
    pixels = torch.zeros(300, 3, 8, 12)
    pixels[:, :, 3, 3] = 1
    for flip, columns in ((False, (2, 3, 4)), (True, (2, 3, 4, 7, 8, 9))):
        coordinates = shift_and_flip(pixels, 1 / 8, flip)[:, 0].nonzero()[:, 1:].tolist()
        assert set(map(tuple, coordinates)) == {(y, x) for y in (2, 3, 4) for x in columns}
