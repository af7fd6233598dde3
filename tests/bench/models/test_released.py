"""Generated weights, in the layouts of the released files, against torchvision's networks."""

import functools
import os
import re
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from bench.common.errors import ConfigError
from bench.models.checkpoints import WeightsFile
from bench.models.factory import load_model
from bench.models.released.hgd import load_member
from bench.models.released.resnet_v2 import ResNetV2
from bench.models.spec import parse_model
from defenses.builder import build_defence
from tests.helpers import batch, seeded

PIXELS = batch(2, (107, 107), torch.float32)[0]
NORMALIZE = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture
def weights_directory(tmp_path):
    (directory := tmp_path / "cache/weights").mkdir(parents=True)
    with torch.no_grad():
        yield directory


def calibrate_batch_norm(network, inputs):
    """Fit the statistics of `network` to `inputs`, so that its logits depend on every layer."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    network.train()(inputs)
    return network.eval()


@pytest.fixture
def inception(monkeypatch):
    """A TensorFlow-style network, (unit, block, branch, index) for each unit, and its logits."""
    monkeypatch.setattr(F, "avg_pool2d", functools.partial(F.avg_pool2d, count_include_pad=False))
    network = seeded(torchvision.models.Inception3, 1001, False, init_weights=False)
    branches, unit_counts, units = {}, Counter(), []
    for name, unit in network.named_modules():
        if hasattr(unit, "bn"):
            unit.bn.weight.data.fill_(1)
            block, _, inner = name.partition(".")
            branch_indices = branches.setdefault(block, {})
            branch = branch_indices.setdefault(re.sub(r"_\d\w?$", "", inner), len(branch_indices))
            units.append((unit, block, branch if inner else None, unit_counts[block, branch]))
            unit_counts[block, branch] += 1
    expected = calibrate_batch_norm(network, 2 * PIXELS - 1)(2 * PIXELS - 1)[:, 1:].detach()
    monkeypatch.setattr(F, "avg_pool2d", F.avg_pool2d.func)
    return network, units, expected


def test_converted_inception_matches_torchvision(weights_directory, inception):
    (network, units, expected), root = inception, "Ens3AdvInceptionV3"
    head = {"weights": network.fc.weight[..., None, None], "bias": network.fc.bias}
    operations = {f"{root}/Logits/Conv2d_1c_1x1/Conv2D": head}
    for unit, block, branch, index in reversed(units):
        inner = "" if branch is None else f"/Branch_{branch}/Conv2d_0{'abcde'[index]}_1x1"
        norm = {"mean": unit.bn.running_mean, "var": unit.bn.running_var, "bias": unit.bn.bias}
        operations[f"{root}/{root}/{block}{inner}/Conv2D"] = {"weights": unit.conv.weight}
        operations[f"{root}/{root}/{block}{inner}/BatchNorm/FusedBatchNorm"] = norm
    arrays = {
        operation: {name: tensor.numpy() for name, tensor in fields.items()}
        for operation, fields in operations.items()
    }
    np.save(weights_directory / "tf_ens3_adv_inc_v3.npy", arrays)
    model = load_model(parse_model("inc-v3-ens3"))
    torch.testing.assert_close(model(PIXELS), expected, atol=2e-3, rtol=0)
    assert (expected[0] - expected[1]).abs().max() > 0.2
    jpeg = load_model(parse_model("jpeg"))
    assert jpeg.metadata == ("tf_ens3_adv_inc_v3", "jpeg quality=95", "yes")
    arrays.pop(f"{root}/{root}/Mixed_7c/Branch_3/Conv2d_0a_1x1/Conv2D")
    np.save(weights_directory / "tf_ens3_adv_inc_v3.npy", arrays)
    with pytest.raises(ConfigError, match=r"does not match.*missing"):
        load_model(parse_model("inc-v3-ens3"))


def save_hgd(path, classifier, prefix):
    """Save the state dict `classifier` to `path`, with an identity denoiser under `prefix`."""
    denoiser = seeded(build_defence("hgd").build_architecture)
    denoiser.final.weight.zero_()
    state = {f"net.{key}": value for key, value in classifier.items()}
    state |= {prefix + key: value for key, value in denoiser.state_dict().items()}
    torch.save(
        {"state_dict": {key: value for key, value in state.items() if "tracked" not in key}}, path
    )
    return path


def test_hgd_inception_matches_torchvision(weights_directory, inception):
    network, units, expected = inception
    state = network.fc.state_dict(prefix="classif.")
    for unit, block, branch, index in reversed(units):
        name = block[:9].lower() if branch is None else f"{block}.branch{branch}.{index}"
        state |= unit.state_dict(prefix=f"{name}.")
    path = save_hgd(weights_directory / "denoise_incepv3_012.ckpt", state, "net.denoise.")
    torch.testing.assert_close(load_member(path, False)(PIXELS), expected, atol=2e-3, rtol=0)


def test_hgd_resnext_matches_torchvision(weights_directory):
    pixels = PIXELS[..., :40, :40]
    network = calibrate_batch_norm(seeded(torchvision.models.resnext101_64x4d), NORMALIZE(pixels))

    def nest_block(block):
        inner = nn.Sequential(block.conv1, block.bn1, nn.ReLU(), block.conv2, block.bn2)
        branch = nn.Sequential(inner, block.conv3, block.bn3)
        return nn.Sequential(nn.Sequential(branch, block.downsample or nn.Identity()))

    stages = [nn.Sequential(*map(nest_block, stage)) for stage in list(network.children())[4:8]]
    features = nn.Sequential(network.conv1, network.bn1, nn.ReLU(), network.maxpool, *stages)
    state = features.state_dict(prefix="features.") | network.fc.state_dict(prefix="fc.")
    model = load_member(
        save_hgd(weights_directory / "denoise_rex_001.ckpt", state, "net.denoise."), False
    )
    torch.testing.assert_close(model(pixels), network(NORMALIZE(pixels)), atol=2e-3, rtol=0)


def test_smoothed_resnet_loads_checkpoint_for_sigma(weights_directory):
    network, directory = (
        seeded(torchvision.models.resnet50),
        weights_directory / "resnet50/noise_0.50",
    )
    directory.mkdir(parents=True)
    state = network.state_dict(prefix="1.module.")
    torch.save({"arch": "resnet50", "state_dict": state}, directory / "checkpoint.pth.tar")
    model = load_model(parse_model({"defence": {"name": "rs", "sigma": 0.5}}))
    torch.testing.assert_close(model.members[0](PIXELS), network(NORMALIZE(PIXELS)))
    assert (model.name, model.metadata.published) == ("rs(sigma=0.5)", "other settings")
    with pytest.raises(ConfigError, match=r"noise_0\.25"):
        load_model(parse_model("rs"))


def test_released_architectures_have_published_shapes():
    with torch.device("meta"):
        nrp, hgd = (
            build_defence(name).build_architecture().state_dict() for name in ("nrp", "hgd")
        )
        resnet = sum(tensor.numel() for tensor in ResNetV2(50).parameters())
    assert (len(nrp), sum(tensor.numel() for tensor in nrp.values())) == (694, 16_550_275)
    assert nrp["RRDB_trunk.22.RDB3.conv5.weight"].shape == (64, 192, 3, 3)
    assert hgd["fwd.4.2.conv.weight"].shape == (256, 256, 3, 3)
    assert hgd["back.1.0.conv.weight"].shape == (128, 384, 3, 3)
    assert resnet == 25_568_360 + 2049  # Keras's ResNet50V2, and the background class.


class MaliciousPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_weights_file_reads_npy_without_executing_code(tmp_path):
    np.save(file := tmp_path / "net.npy", {"op": {"weights": MaliciousPayload(tmp_path / "ran")}})
    with pytest.raises(ConfigError, match="can run code"):
        WeightsFile(file)
    assert not (tmp_path / "ran").exists()
    array = np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3))
    np.save(file, {"op": {"weights": array}})
    assert WeightsFile(file).tensors["op/weights"].tolist() == array.tolist()
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ConfigError, match="truncated"):
        WeightsFile(file)
