"""The branches of `train` that several GPUs take, forced on a CPU."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from timm.layers import BatchNormAct2d
from torch import nn

from bench.jobs.train.fit import fit_model
from bench.jobs.train.module import TrainModule
from bench.models.loading import load_classifier
from bench.models.predictor import MIN_IMAGES_TO_OPTIMIZE
from bench.models.spec import parse_model
from bench.pipeline.distributed import DistributedContext
from tests.helpers import read_csv

# Built of BatchNormAct2d, and large enough for validation to optimize it.
RECIPE = ("model=test_efficientnet", "input_size=16", "epochs=3", "batch_size=30", "lr=0.01")


class LayerSyncStrategy(SingleDeviceStrategy):
    """Converts and reverts layers where DDPStrategy does. Without a process group, SyncBatchNorm
    runs on a CPU and computes what BatchNorm does."""

    _layer_sync = None

    def setup(self, trainer):
        self.model = self._layer_sync.apply(self.model)
        assert any(isinstance(layer, nn.SyncBatchNorm) for layer in self.model.modules())
        self.model._apply(torch.clone)  # Like a move to a GPU, this replaces the buffers.
        super().setup(trainer)

    def teardown(self):
        self.model = self._layer_sync.revert(self.model)
        super().teardown()


def force_two_gpus(monkeypatch, bf16_support=(True, True)):
    """Return a list that receives the precision of each Trainer."""
    precisions = []

    class TwoGpuContext(DistributedContext):
        def all_gather(self, value):
            return list(bf16_support) if isinstance(value, bool) else [value, value]

    def fit_on_two_gpus(module, data, config, distributed, checkpoint):
        fit_model(
            module, data, config, TwoGpuContext(torch.device("cuda", 0), world_size=2), checkpoint
        )

    def build_cpu_trainer(**settings):
        precisions.append(settings["precision"])
        overrides = {"accelerator": "cpu", "devices": 1, "precision": "32-true"}
        return Trainer(**settings | overrides | {"strategy": LayerSyncStrategy()})

    monkeypatch.setattr("bench.jobs.train.job.fit_model", fit_on_two_gpus)
    monkeypatch.setattr("bench.jobs.train.fit.has_bf16", lambda _: bf16_support[0])
    monkeypatch.setattr("bench.pipeline.trainer.Trainer", build_cpu_trainer)
    return precisions


def read_weights(run):
    return Path(run, "model.safetensors").read_bytes()


def test_train_with_sync_batchnorm_saves_model_with_reported_accuracy(command, monkeypatch):
    with monkeypatch.context() as patch:
        force_two_gpus(patch)
        command("train", *RECIPE, "epochs=8", "out=synced")
    network = load_classifier(parse_model("synced"))
    assert any(isinstance(layer, BatchNormAct2d) for layer in network.modules())
    settings = "sources=classifier", "victims=synced", "svd=false", "steps=1"
    command("transfer", *settings, "min_clean_accuracy=0", "out=scored")
    reported = read_csv(Path("synced/results.csv"))[-1]
    assert int(reported["test_images"]) >= MIN_IMAGES_TO_OPTIMIZE
    assert reported["test_accuracy"] == read_csv(Path("scored/results.csv"))[0]["clean_accuracy"]
    assert float(reported["test_accuracy"]) > 50


def test_train_with_sync_batchnorm_resumes_to_single_device_weights(command, monkeypatch):
    recipe = (*RECIPE, "epochs=2", "test_limit=30", "precision=fp32")
    recipe += ("batch_size=60", "adversarial_eps=2/255", "adversarial_steps=1")
    command("train", *recipe, "out=single")
    force_two_gpus(monkeypatch)
    start_epoch = TrainModule.on_train_epoch_start

    def fail_in_second_epoch(module):
        if module.current_epoch == 1:
            raise OSError("interrupted")
        start_epoch(module)

    with monkeypatch.context() as patch:
        patch.setattr(TrainModule, "on_train_epoch_start", fail_in_second_epoch)
        command("train", *recipe, "out=synced", status=2)
    assert "Resuming" in command("train", *recipe, "out=synced")
    assert read_weights("synced") == read_weights("single")


@pytest.mark.parametrize(
    ("bf16_support", "expected"), [((True, True), "bf16-mixed"), ((True, False), "16-mixed")]
)
def test_train_auto_precision_is_supported_by_every_gpu(
    command, monkeypatch, bf16_support, expected
):
    precisions = force_two_gpus(monkeypatch, bf16_support)
    command("train", "model=tiny", "epochs=1", "out=synced")
    assert precisions == [expected]
