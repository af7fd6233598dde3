import io
import os

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from attacks.core.layers import find_dominator_layers
from bench.common.errors import ConfigError
from bench.config.model_presets import load_model_presets
from bench.models.loading import load_classifier
from bench.models.spec import parse_model
from tests.helpers import batch, seeded


def load_entry(entry):
    return load_classifier(parse_model(entry))


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return seeded(timm.create_model, "test_resnet", num_classes=7)


def assert_same_logits(classifier, network, mean=0.5, std=0.5):
    images = batch(size=(32, 32), dtype=torch.float32)[0]
    torch.testing.assert_close(classifier(images), network((images - mean) / std))


@pytest.mark.parametrize(
    "wrap_state_dict",
    [
        lambda state: state,
        lambda state: {"model": {f"module.{key}": value for key, value in state.items()}},
        lambda state: {
            "epoch": 3,
            "state_dict": {f"net.{key}": value for key, value in state.items()},
        },
    ],
)
def test_load_classifier_reads_timm_id_with_weights_file(network, wrap_state_dict):
    torch.save(wrap_state_dict(network.state_dict()), "mine.ckpt")
    classifier = load_entry("test_resnet@mine.ckpt")
    assert_same_logits(classifier, network)
    assert (classifier.input_size, classifier.count_classes((8, 8))) == ((160, 160), 7)


def test_load_classifier_prefers_explicit_preprocessing(network):
    safetensors.torch.save_file(network.state_dict(), "mine.safetensors")
    entry = {"model": "test_resnet", "weights": "mine.safetensors"}
    classifier = load_entry(entry | {"mean": 0, "std": 0.25, "input_size": [32, 48]})
    assert_same_logits(classifier, network, mean=0, std=0.25)
    assert classifier.input_size == (32, 48)
    assert classifier.key != load_entry(entry).key
    assert classifier.shares_weights(load_entry(entry))


def test_load_classifier_reads_architecture_from_directory_or_checkpoint(network):
    timm.models._hub.save_for_hf(network, "saved", safe_serialization=True)
    torch.save({"arch": "test_resnet", "state_dict": network.state_dict()}, "last.pth.tar")
    for entry in ("saved", "saved/model.safetensors", "last.pth.tar"):
        assert_same_logits(load_entry(entry), network)


def test_load_classifier_ignores_auxiliary_head_of_torchvision_inception(network):
    reference = seeded(torchvision.models.inception_v3, init_weights=False)
    torch.save(reference.state_dict(), "inception.pth")
    classifier = load_entry("inc-v3@inception.pth")
    assert torch.equal(classifier.network.fc.weight, reference.fc.weight)
    assert classifier.layers["svd"] == "Mixed_6e"


class MaliciousPayload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def serialize_checkpoint(value, is_legacy=False):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=not is_legacy)
    return file.getvalue()


@pytest.mark.parametrize(
    ("create_content", "message"),
    [
        (lambda state: b"<!DOCTYPE html><html>Quota exceeded</html>", "not a weights file"),
        (lambda state: b"", "not a weights file"),
        (lambda state: serialize_checkpoint(state)[:100_000], "truncated"),
        (lambda state: serialize_checkpoint(dict(list(state.items())[:20])), "missing"),
        (
            lambda state: serialize_checkpoint(state | {"layer9.weight": torch.ones(1)}),
            "unexpected",
        ),
        (
            lambda state: serialize_checkpoint(timm.create_model("test_vit").state_dict()),
            "does not match",
        ),
        (
            lambda state: serialize_checkpoint({"state_dict": state, "extra": MaliciousPayload()}),
            "can run code",
        ),
        (lambda state: serialize_checkpoint([1, 2]), "no state dict"),
    ],
)
@pytest.mark.parametrize("model", ["test_resnet", "inc-v3"])
def test_load_classifier_rejects_invalid_weights_file_with_short_error(
    network, tmp_path, model, create_content, message
):
    (tmp_path / "bad.pth").write_bytes(create_content(network.state_dict()))
    with pytest.raises(ConfigError, match=rf"bad\.pth.*{message}") as error:
        load_entry(f"{model}@bad.pth")
    assert len(str(error.value)) < 300
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(torch.__version__ < "2.16", reason="Earlier releases load this format")
def test_load_classifier_names_legacy_format_as_cause(network, tmp_path):
    (tmp_path / "old.pth").write_bytes(serialize_checkpoint(network.state_dict(), is_legacy=True))
    with pytest.raises(ConfigError, match=r"old\.pth has the format of PyTorch before 1\.6"):
        load_entry("test_resnet@old.pth")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("resnet18.a1_inlk", r"Did you mean resnet18\.a1_in1k"),
        ("mine.pth", r"TIMM_ID@mine\.pth"),
        ("nets.py", "Name the function"),
        ("nets.py:absent", "absent"),
        ("nets.py:number", "must return a torch.nn.Module"),
        ("nets.py:broken", r"nets\.py:broken failed: ZeroDivisionError"),
        ("nets.py:lazy", r"nets\.py:lazy failed: ValueError"),
        ("empty", "one weights file"),
        ({"model": "resnet18", "wieghts": "mine.pth"}, "Did you mean weights"),
        ({"model": "resnet18", "mean": [123, 116, 103]}, r"\[0, 1\]"),
    ],
)
def test_load_classifier_rejects_invalid_entry(network, tmp_path, entry, message):
    torch.save(network.state_dict(), "mine.pth")
    (tmp_path / "nets.py").write_text(
        "import torch\n"
        "def number(): return 3\n"
        "def broken(): return 1 / 0\n"
        "def lazy(): return torch.nn.LazyLinear(2)\n"
    )
    (tmp_path / "empty").mkdir()
    with pytest.raises(ConfigError, match=message):
        load_entry(entry)


@pytest.mark.parametrize("name", ["inc-v3", "inc-v4", "incres-v2", "res-50"])
def test_preset_layers_are_dominator_layers(name):
    preset = load_model_presets()[name]
    network = timm.create_model(preset["model"]).eval()
    layers = find_dominator_layers(network, torch.rand(1, 3, 139, 139))
    assert {preset["svd"], preset["feature"]} <= {layer.name for layer in layers}
