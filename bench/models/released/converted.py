"""The TensorFlow classifiers of the SVD paper, from their conversions to .npy."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.models.checkpoints import WeightsFile
from bench.models.classifier import Classifier
from bench.models.released.files import find_released_files
from bench.models.released.inceptions import Inception, exclude_padding
from bench.models.released.resnet_v2 import UNIT_COUNTS_BY_DEPTH, ResNetV2
from bench.models.spec import ModelSpec, get_preset_layers

INCEPTION_ARCHITECTURES = {
    "tf_adv_inception_v3": "inception_v3",
    "tf_ens3_adv_inc_v3": "inception_v3",
    "tf_ens4_adv_inc_v3": "inception_v3",
    "tf_ens_adv_inc_res_v2": "inception_resnet_v2",
}
RESNET_DEPTHS = {f"tf_resnet_v2_{depth}": depth for depth in UNIT_COUNTS_BY_DEPTH}
CONVERTED_MODELS = [*INCEPTION_ARCHITECTURES, *RESNET_DEPTHS]
# TensorFlow's names of tensors and of blocks, where they differ from timm's.
TENSOR_NAMES = {
    "weights": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
SCOPE_NAMES = {"fc": "logits", "classif": "logits", "auxiliary": "auxlogits"}


def load_converted_model(spec: ModelSpec, heads: str = "main") -> Classifier:
    """Load `spec.model`, an entry of `CONVERTED_MODELS`. `heads` is as for `Inception`."""
    path = spec.weights or find_released_files(spec.name, [f"{spec.model}.npy"])[0]
    weights = WeightsFile(Path(path).expanduser())
    network: nn.Module
    if spec.model in RESNET_DEPTHS:
        network, layers = (
            ResNetV2(RESNET_DEPTHS[spec.model]),
            {"svd": "block3", "feature": "block2"},
        )
        names = _map_resnet_operations(weights.tensors)
    else:
        network = Inception(INCEPTION_ARCHITECTURES[spec.model], heads)
        layers = get_preset_layers(INCEPTION_ARCHITECTURES[spec.model])
        names = _map_inception_operations(weights.tensors, network)
    state_dict = _convert_tensors(weights.tensors, names, network)
    weights.with_tensors(state_dict).load_into(network, spec.model)
    exclude_padding(network)
    definition = {"converted": INCEPTION_ARCHITECTURES.get(spec.model, spec.model), "heads": heads}
    return Classifier(spec, network, definition, [0.5] * 3, [0.5] * 3, (299, 299), layers)


def _map_resnet_operations(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Return the module name for each TensorFlow operation in `tensors`."""
    names = {}
    for operation in {key.rpartition("/")[0] for key in tensors}:
        parts = operation.replace("/BatchNorm/", "_BatchNorm/").split("/")[1:-1]
        names[operation] = ".".join(
            ["layers", *(part for part in parts if part != "bottleneck_v2")]
        )
    return names


def _map_inception_operations(tensors: dict[str, Tensor], network: Inception) -> dict[str, str]:
    """Return the name of the module of `network` for each TensorFlow operation in `tensors`.

    Within a block, TensorFlow's names sort in the order in which timm defines its layers.
    """
    operations_by_scope: dict[str, list[str]] = {}
    for key in sorted(
        tensors, key=lambda key: re.sub(r"\d+", lambda match: match[0].zfill(3), key)
    ):
        if key.endswith("/weights"):
            root, *parts = key.split("/")
            scope = _normalize_scope(next(part for part in parts if part != root))
            operations_by_scope.setdefault(scope, []).append(key.removesuffix("/weights"))
    names, operation = {}, ""
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            block = _normalize_scope(
                name.removeprefix("lower.").removeprefix("upper.").partition(".")[0]
            )
            pending_operations = operations_by_scope.get(SCOPE_NAMES.get(block, block))
            operation = pending_operations.pop(0) if pending_operations else ""
            names[operation] = name
        elif isinstance(module, nn.BatchNorm2d):
            names[f"{operation.rpartition('/')[0]}/BatchNorm/FusedBatchNorm"] = name
    return names


def _normalize_scope(block: str) -> str:
    return re.sub(r"_\dx\d$", "", block).lower()


def _convert_tensors(
    tensors: dict[str, Tensor], names: dict[str, str], network: nn.Module
) -> dict[str, Tensor]:
    modules, state_dict = dict(network.named_modules()), dict[str, Tensor]()
    for key, tensor in tensors.items():
        operation, _, field = key.rpartition("/")
        if (name := names.get(operation, "?")) not in modules:
            if field == "weights" and "/AuxLogits/" not in key:
                state_dict[key] = tensor  # `load_into` reports it as unexpected.
            continue
        if field == "weights" and isinstance(modules[name], nn.Linear):  # Or a 1x1 convolution.
            tensor = tensor.flatten(1)
        state_dict[f"{name}.{TENSOR_NAMES.get(field, field)}"] = tensor
        if field == "mean":  # TensorFlow omits a scale of 1 and a shift of 0.
            state_dict.setdefault(f"{name}.weight", torch.ones_like(tensor))
            state_dict.setdefault(f"{name}.bias", torch.zeros_like(tensor))
    return state_dict
