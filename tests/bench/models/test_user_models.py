"""Users' checkpoints and photographs, offline and with limited memory."""

import socket
from dataclasses import dataclass
from pathlib import Path

import lightning
import pytest
import timm
import torch
from huggingface_hub import get_session
from omegaconf import OmegaConf
from torch import nn

import attacks
from bench.common.errors import ConfigError
from bench.models.classifier import Classifier
from bench.models.loading import load_classifier
from bench.models.predictor import Predictor
from bench.models.spec import ModelSpec, parse_model
from tests.helpers import Net, batch, read_csv, save_image, seeded


@dataclass
class Options:
    rate: float = 0.1

    def __setstate__(self, state):
        Path("ran").touch()


class UserModule(lightning.LightningModule):
    def __init__(self, data_directory, options):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = seeded(timm.create_model, "test_resnet", num_classes=3)
        self.loss = nn.CrossEntropyLoss(torch.ones(3))


def test_transfer_loads_lightning_checkpoint_for_mixed_image_sizes(work):
    module = UserModule(Path("photos"), Options())
    trainer = lightning.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(module)
    trainer.save_checkpoint("last.ckpt")
    Path("ran").unlink(missing_ok=True)
    names = "ant", "bee", "Cat"
    for index in range(6):
        save_image(
            Path(f"photos/{names[index % 3]}/{index}.JPG"), size=(20 + index, 40), seed=index
        )
    model = "test_resnet@last.ckpt"
    work.run("data=photos", f"sources={model}", f"victims={model}", "min_clean_accuracy=0")
    assert not Path("ran").exists()
    labels = {row["image"][:3]: row["label"] for row in read_csv(work.out / "records.csv")}
    assert labels == {"Cat": "0", "ant": "1", "bee": "2"}
    loaded = load_classifier(parse_model(model)).network
    assert torch.equal(loaded.fc.weight, module.backbone.fc.weight)


def test_load_classifier_ignores_omegaconf_objects_in_checkpoint(tmp_path):
    network = seeded(timm.create_model, "test_resnet")
    settings = OmegaConf.create({"sizes": [1, 2], "optimizer": {"rate": 0.1}})
    torch.save(
        {"state_dict": network.state_dict(), "hyper_parameters": settings}, tmp_path / "a.pt"
    )
    loaded = load_classifier(parse_model(f"test_resnet@{tmp_path}/a.pt")).network
    assert torch.equal(loaded.fc.weight, network.fc.weight)


@pytest.mark.parametrize("model", ["resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_load_classifier_uses_cached_weights_offline(real_data, work, monkeypatch, model):
    online_model, requests = load_classifier(parse_model(model)), []

    def reject_request(*arguments):
        requests.append(arguments)
        raise OSError("offline")

    monkeypatch.setattr(socket, "getaddrinfo", reject_request)
    monkeypatch.setattr(socket.socket, "connect", reject_request)
    monkeypatch.setattr(
        type(get_session()), "send", reject_request
    )  # It may hold an open connection.
    work.run("data=samples", "limit=1", f"sources={model}", f"victims={model}")
    assert not requests and load_classifier(parse_model(model)).key == online_model.key


class MemoryLimitedNet(Net):
    """Runs out of memory, as a GPU would, on more than `max_batch_size` images."""

    max_batch_size = 2

    def tail(self, feature):
        if len(feature) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().tail(feature)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("si-ni-fgsm", {"svd_layer": "block"}), ("fia", {}), ("deepfool", {}), ("cw", {})],
)
def test_attack_result_is_unchanged_by_out_of_memory_retry(name, settings):
    images, labels = batch(7)
    limited, unlimited = (
        attacks.build(name, steps=2, chunk_size=16, **settings).run(
            seeded(cls).double(), images, labels
        )
        for cls in (MemoryLimitedNet, Net)
    )
    torch.testing.assert_close(limited.adversarial, unlimited.adversarial)
    assert torch.equal(limited.gradients_each, unlimited.gradients_each)


def test_predictor_reduces_chunk_size_when_out_of_memory():
    images = (batch(7)[0] * 255).byte()
    limited, unlimited = (
        Classifier(ModelSpec("", ""), seeded(cls), None) for cls in (MemoryLimitedNet, Net)
    )
    torch.testing.assert_close(
        Predictor(limited)(images).logits, Predictor(unlimited)(images).logits
    )
    limited.network.max_batch_size = 0
    with pytest.raises(torch.OutOfMemoryError):
        Predictor(limited)(images)


def test_predictor_converts_value_error_of_model_to_config_error():
    class RejectingNet(nn.Module):
        def forward(self, pixels):
            raise ValueError("unsupported batch")

    model = Classifier(ModelSpec("net.py:build", "my model"), RejectingNet(), None)
    with pytest.raises(ConfigError, match="my model failed: ValueError: unsupported batch"):
        Predictor(model)(torch.zeros(2, 3, 8, 8, dtype=torch.uint8))
