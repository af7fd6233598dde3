"""HGD as published: four classifiers, each behind a separate denoiser."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
from torch import Tensor, nn

from bench.models.checkpoints import WeightsFile
from bench.models.classifier import Classifier
from bench.models.released import inceptions
from bench.models.released.files import find_released_files
from bench.models.spec import ModelSpec
from defenses.inputs.hgd import IMAGENET_MEAN, IMAGENET_STD, SIZE, UNet

RESNEXT_LAYERS = {
    "0.0.0.0": "conv1",
    "0.0.0.1": "bn1",
    "0.0.0.3": "conv2",
    "0.0.0.4": "bn2",
    "0.0.1": "conv3",
    "0.0.2": "bn3",
    "0.1.0": "downsample.0",
    "0.1.1": "downsample.1",
}


class Member(NamedTuple):
    architecture: str
    rename_keys: Callable[[list[str], list[str]], list[str]]  # Takes the file's keys and timm's.


def _keep_keys(keys: list[str], _: list[str]) -> list[str]:
    return keys


def _rename_resnext_keys(keys: list[str], _: list[str]) -> list[str]:
    def rename_block(match: re.Match[str]) -> str:
        return f"layer{int(match[1]) - 3}.{match[2]}.{RESNEXT_LAYERS.get(match[3], match[3])}"

    keys = [
        re.sub(r"^features\.([4-7])\.(\d+)\.([\d.]+)(?=\.[a-z])", rename_block, key) for key in keys
    ]
    return [key.replace("features.0.", "conv1.").replace("features.1.", "bn1.") for key in keys]


def _rename_inception_keys(keys: list[str], timm_keys: list[str]) -> list[str]:
    """The file's units sort in the order in which timm defines them."""

    def list_units(names: list[str]) -> list[str]:
        return [key.removesuffix("conv.weight") for key in names if key.endswith(".conv.weight")]

    sorted_units = sorted(list_units(keys), key=str.lower)
    timm_unit_names = dict(zip(sorted_units, list_units(timm_keys), strict=False))
    pattern = re.compile(r".*\.(?=(conv|bn)\.\w+$)")
    return [
        pattern.sub(lambda match: timm_unit_names.get(match[0], match[0]), key).replace(
            "classif.", "fc."
        )
        for key in keys
    ]


MEMBERS = {
    "denoise_res_015.ckpt": Member("resnet152", _keep_keys),
    "denoise_inres_014.ckpt": Member("inception_resnet_v2", _keep_keys),
    "denoise_incepv3_012.ckpt": Member("inception_v3", _rename_inception_keys),
    "denoise_rex_001.ckpt": Member("resnext101_64x4d", _rename_resnext_keys),
}


def load_members(model_name: str, align_corners: bool) -> list[Classifier]:
    """Load the four members. `model_name` is for errors; `align_corners` is as for `UNet`."""
    return [
        load_member(path, align_corners) for path in find_released_files(model_name, list(MEMBERS))
    ]


def load_member(path: Path, align_corners: bool) -> Classifier:
    """Load the denoiser and classifier at `path`, whose filename is a key of `MEMBERS`."""
    architecture, rename_keys = MEMBERS[path.name]
    is_tensorflow = architecture in inceptions.AUXILIARY_INPUTS
    weights, denoiser = WeightsFile(path), UNet(align_corners)
    weights.load_into(denoiser, "HGD's denoiser")
    create_network = inceptions.create_inception if is_tensorflow else timm.create_model
    network = create_network(architecture)
    network_tensors = {
        key.removeprefix("net."): tensor
        for key, tensor in weights.tensors.items()
        if not key.startswith("net.denoise.")
    }
    keys = rename_keys(list(network_tensors), list(network.state_dict()))
    state_dict = dict(zip(keys, network_tensors.values(), strict=True))
    weights.with_tensors(state_dict).load_into(network, architecture)
    inceptions.exclude_padding(network)
    mean, std = ([0.5] * 3, [0.5] * 3) if is_tensorflow else (IMAGENET_MEAN, IMAGENET_STD)
    definition = {"hgd": architecture, "align_corners": align_corners}
    spec = ModelSpec(path.name, path.stem)
    return Classifier(spec, _DenoisedNetwork(denoiser, network), definition, mean, std, SIZE)


class _DenoisedNetwork(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[:, -1000:]  # Drops the background class, if there is one.
