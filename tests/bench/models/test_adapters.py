"""Each adapter against its library's own result, and its guards against files that run code."""

import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import attacks
from bench.common.errors import ConfigError
from bench.common.objects import object_scope, to_plain_value
from bench.models.factory import load_model
from bench.models.predictor import Predictor
from bench.models.spec import parse_model
from datamodules.image_io import read_image
from tests.helpers import Net, batch, read_csv, save_image, seeded

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
IMAGES, _ = batch(5, (16, 16), torch.float32)
WEIGHTS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
LINEAR_LOGITS = IMAGES.mean((2, 3)) @ torch.from_numpy(WEIGHTS)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_validated(entry):
    with object_scope():
        model = load_model(parse_model(to_plain_value(entry)))
    model.validate({(16, 16)})
    return model


class CreatesFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def save_onnx(path, shape=("n", 3, 16, 16), weights=WEIGHTS, **save_options):
    """Save softmax(mean over pixels @ weights)."""
    import onnx
    from onnx import helper, numpy_helper

    axes = [2, 3] if shape[1] == 3 else [1, 2]
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=axes, keepdims=0),
        helper.make_node("MatMul", ["mean", "w"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"], axis=1),
    ]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (shape[0], 4))]
    graph = helper.make_graph(nodes, "g", inputs, outputs, [numpy_helper.from_array(weights, "w")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, path, **save_options)
    return path


@pytest.mark.parametrize("shape", [("n", 3, 16, 16), (2, 3, "h", "w"), (1, 16, 16, 3)])
def test_onnx_model_returns_logits_without_graph(shape):
    model = load_validated(save_onnx("a.onnx", shape))
    logits = model(IMAGES.clone().requires_grad_())
    torch.testing.assert_close(logits, LINEAR_LOGITS)
    assert not logits.requires_grad and not model.properties.has_gradient
    assert model.input_size == (None if "h" in shape else (16, 16))


def test_onnx_key_depends_on_content_only():
    options = {"save_as_external_data": True, "location": "b.data", "size_threshold": 0}
    first = load_validated(save_onnx("a.onnx")).key
    assert load_validated(save_onnx("b.onnx", **options)).key == first
    Path("b.data").write_bytes((2 * WEIGHTS).tobytes())
    assert load_validated("b.onnx").key != first
    assert load_validated({"model": "a.onnx", "mean": 0.5}).key != first


@pytest.mark.parametrize("location", ["../outside.data", "link.data"])
def test_onnx_adapter_rejects_external_data_outside_directory(location):
    import onnx

    Path("outside.data").write_bytes(WEIGHTS.tobytes())
    Path("model").mkdir()
    Path("model/link.data").symlink_to("../outside.data")
    proto = onnx.load(save_onnx("model/a.onnx"))
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    Path("model/a.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ConfigError, match="not a file within"):
        load_validated("model/a.onnx")


def test_transfer_accepts_onnx_victim_and_rejects_onnx_source(work):
    weights = np.array([[-1, 1, 0, 0]] * 3, np.float32)
    save_onnx("a.onnx", weights=weights)
    victim = f"{{model: a.onnx, name: onnx, mean: {100.5 / 255}}}"
    work.run(f"victims=[{victim}]")
    onnx_records = [row["adversarial_prediction"] for row in read_csv(work.out / "records.csv")]
    assert onnx_records.count("1") == 6  # As the workspace derives for this threshold.
    assert "ONNX Runtime computes none" in work.run(f"sources=[{victim}]", status=2)


@pytest.mark.parametrize(
    ("entry", "package", "extra"),
    [("a.onnx", "onnxruntime", "onnx"), ("owner/name", "transformers", "huggingface")],
)
def test_missing_extra_names_install_command(monkeypatch, entry, package, extra):
    Path("a.onnx").touch()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=rf"pip install 'spillover\[{extra}\]'"):
        load_validated(entry)


@pytest.mark.parametrize("name", ["a.onnx", "a.pt2"])
def test_invalid_graph_file_is_named(name):
    Path(name).write_text("<html>Not found</html>")
    with pytest.raises(ConfigError, match=f"{name} is not a"):
        load_validated(name)


class DictNet(Net):
    def forward(self, x):
        first, second = x.chunk(2, 3)
        x = torch.cat([first, second.clamp(min=-torch.inf)], 3).reshape(x.shape[0], 3, 16, 16)
        return {"features": x.flatten(1), "logits": super().forward(x) + torch.arange(5)}


@pytest.fixture(scope="module")
def program():
    dynamic_shapes = ({0: torch.export.Dim("n")},)
    return torch.export.export(seeded(DictNet), (IMAGES,), dynamic_shapes=dynamic_shapes)


def test_exported_file_has_logits_and_gradient_of_module(program):
    torch.export.save(program, "a.pt2")
    torch.export.save(program, "b.pt2")
    model, network, labels = load_validated("a.pt2"), seeded(DictNet), torch.arange(5)
    torch.testing.assert_close(model(IMAGES), network(IMAGES)["logits"])
    attack = attacks.build("i-fgsm", norm="l2", eps=1, steps=2)
    torch.testing.assert_close(attack(model, IMAGES, labels), attack(network, IMAGES, labels))
    assert model.input_size == (16, 16) and not model.properties.supports_hooks
    assert load_validated("b.pt2").key == model.key


def test_exported_program_in_memory_has_stable_key(program):
    first, second = load_validated(program), load_validated(program.module())
    torch.testing.assert_close(first(IMAGES), seeded(DictNet)(IMAGES)["logits"])
    assert first.key == second.key and first.input_size == (16, 16)


def save_edited_program(program, edit_record):
    torch.export.save(program, "original.pt2")
    with zipfile.ZipFile("original.pt2") as source, zipfile.ZipFile("a.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, edit_record(name, source.read(name)))
    return "a.pt2"


def test_exported_file_runs_no_embedded_code(program):
    code = "__import__('pathlib').Path('ran').touch()"

    def embed_code(name, content):
        if "sample_inputs" in name:
            return pickle.dumps(CreatesFile())
        if name.endswith("models/model.json"):
            text = json.dumps(json.loads(content) | {"guards_code": [code]})
            return text.replace('"expr_str": "', f'"expr_str": "{code} or ')
        return content

    model = load_validated(save_edited_program(program, embed_code))
    torch.testing.assert_close(model(IMAGES), seeded(DictNet)(IMAGES)["logits"])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "pickled object"),
        (b"torch.ops.aten.tanh.default", b"torch.load", "calls torch.load"),
        (b"aten.tanh.default", b"aten.save.default", "calls torch.ops.aten.save"),
        (b"aten.tanh.default", b"aten.from_file.default", "calls torch.ops.aten.from_file"),
    ],
)
def test_export_adapter_rejects_unsafe_content(program, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load_validated(save_edited_program(program, lambda _, content: content.replace(old, new)))


def test_torchvision_model_matches_its_transforms(monkeypatch):
    weights = torchvision.models.MobileNet_V3_Small_Weights.DEFAULT
    network = seeded(torchvision.models.mobilenet_v3_small)
    nn.init.normal_(network.classifier[3].weight, std=100)
    monkeypatch.setenv("TORCH_HOME", "torch")
    path = Path("torch/hub/checkpoints", Path(weights.url).name)
    path.parent.mkdir(parents=True)
    torch.save(network.state_dict(), path)
    image = batch(1, (224, 224), torch.float32)[0]
    expected = network(weights.transforms(resize_size=224)(image))
    published = load_validated("mobilenet_v3_small")
    local = load_validated(f"torchvision:mobilenet_v3_small@{path}")
    torch.testing.assert_close(published(image), expected)
    assert published.class_names[1].startswith("goldfish") and published.key == local.key
    torch.save(CreatesFile(), path)
    with pytest.raises(ConfigError, match="Cannot load mobilenet_v3_small"):
        load_validated("mobilenet_v3_small")
    assert not Path("ran").exists()


def save_transformers_model(model_class="ViTForImageClassification"):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
        id2label=dict(enumerate(["ant", "bee", "cat"])),
        **sizes,
    )
    network = seeded(getattr(transformers, model_class), config)
    processor = transformers.ViTImageProcessor(
        size={"height": 16, "width": 16}, image_mean=[0.2, 0.4, 0.6], image_std=[0.5, 0.3, 0.1]
    )
    network.save_pretrained("vit")
    processor.save_pretrained("vit")
    return network, processor


def test_transformers_directory_matches_its_processor_and_model():
    network, processor = save_transformers_model()
    path = save_image(Path("a.png"))
    expected = network(**processor(Image.open(path), return_tensors="pt")).logits
    model = load_validated("vit")
    torch.testing.assert_close(
        Predictor(model)(read_image(path)[None]).logits, expected.detach(), atol=1e-4, rtol=0
    )
    assert model.class_names == ["ant", "bee", "cat"] and model.input_size == (16, 16)
    assert model.properties.has_gradient and model.properties.supports_hooks


@pytest.mark.parametrize(
    ("model_class", "settings", "message"),
    [
        ("ViTModel", {}, "not a trained image classifier"),
        ("ViTModel", {"_attn_implementation_internal": "owner/kernel"}, "can load other code"),
        ("ViTModel", {"model_type": "mine", "auto_map": {"AutoConfig": "mine.C"}}, "custom code"),
    ],
)
def test_transformers_adapter_rejects_custom_code_or_missing_head(model_class, settings, message):
    save_transformers_model(model_class)
    config_path = Path("vit/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    Path("vit/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(ConfigError, match=message):
        load_validated("vit")
    assert not Path("ran").exists()


def test_numpy_function_returns_logits_without_graph():
    model = load_validated(lambda x: x.astype(np.float64).mean(axis=(2, 3)) @ WEIGHTS)
    torch.testing.assert_close(model(IMAGES.clone().requires_grad_()), LINEAR_LOGITS)
    assert not model.properties.has_gradient


def test_numpy_probability_needs_output_setting():
    def predict(pixels):
        return pixels.astype(np.float64).mean(axis=(1, 2, 3))

    with pytest.raises(ConfigError, match="output: probabilities"):
        load_validated(predict)
    model = load_validated({"model": predict, "output": "probabilities"})
    torch.testing.assert_close(model(IMAGES).softmax(1)[:, 1], IMAGES.mean((1, 2, 3)))


def test_output_key_selects_output():
    network = seeded(Net)
    model = load_validated({"model": lambda x: (x.flatten(1), network(x)), "output_key": 1})
    torch.testing.assert_close(model(IMAGES), network(IMAGES))


def test_quantized_models_have_keys_of_their_weights():
    Path("nets.py").write_text(
        "import torch\n"
        "def build():\n"
        "    linear = torch.nn.Linear(768, 2)\n"
        "    linear.load_state_dict(torch.load('weights.pt'))\n"
        "    network = torch.nn.Sequential(torch.nn.Flatten(), linear)\n"
        "    return torch.ao.quantization.quantize_dynamic(network)\n"
    )
    keys = []
    for seed in (0, 0, 1):
        torch.save(seeded(nn.Linear, 768, 2, seed=seed).state_dict(), "weights.pt")
        keys.append(load_validated("nets.py:build").key)
    assert keys[0] == keys[1] != keys[2]


def test_one_channel_timm_checkpoint_accepts_gray_rgb():
    network = seeded(timm.create_model, "test_resnet", in_chans=1, num_classes=3)
    torch.save(network.state_dict(), "a.pt")
    model = load_validated({"model": "test_resnet@a.pt", "mean": [0.1], "std": [0.3]})
    gray = IMAGES[:, :1]
    torch.testing.assert_close(model(gray.expand(-1, 3, -1, -1)), network((gray - 0.1) / 0.3))


ONE_CHANNEL_MODEL = """
import torch

class Gray(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.view(-1, 256))

def build(): return Gray(256, 2)
"""


@pytest.mark.parametrize("budget", [{"eps": 0.1}, {"norm": "l2", "eps": 1.0}])
def test_transfer_on_one_channel_model_is_one_channel_attack(work, budget):
    Path("gray.py").write_text(ONE_CHANNEL_MODEL)
    settings = [f"{key}={value}" for key, value in budget.items()]
    models = "sources=[gray.py:build]", "victims=[gray.py:build]"
    work.run(*models, *settings, "attacks=[i-fgsm]", "steps=2", "min_clean_accuracy=0")
    clean = read_image(Path("data/100.png"))[None, :1] / 255
    attack = attacks.build("i-fgsm", steps=2, **budget)
    network = load_validated("gray.py:build").network
    expected = attack.quantise(attack(network, clean, torch.tensor([0])), clean)[0]
    stored = read_image(next(work.out.glob("images/*/100.png")))
    assert torch.equal(stored, expected.expand(3, -1, -1)) and (stored != 100).any()
