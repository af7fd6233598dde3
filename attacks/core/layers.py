"""Find a network's dominator layers, and choose one for SVD fusion or a feature attack.

A layer is a dominator if every path from the pixels to the logits passes through its output. This
is determined from the autograd graph of one forward pass, so it works for any module.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.calling import adapt_model, has_fixed_batch_size
from attacks.core.exported import contains_graph
from attacks.core.images import Size, get_image_size
from attacks.core.modules import hook_modules
from attacks.core.outputs import extract_scores
from attacks.core.probe import HookNotCalledError, probe_model
from bench.common.errors import ConfigError
from bench.common.validation import format_suggestion

SVD_DEPTH = 0.7  # The SVD paper's ablation favors the end of the penultimate stage.
FEATURE_DEPTH = 0.35  # FIA and NAA favor early layers.


@dataclass(frozen=True)
class DominatorLayer:
    """A layer whose output is on every path from the pixels to the logits."""

    name: str
    depth: float  # The fraction of the convolutions and linear layers that have run up to it.
    position_count: int  # Pixels or tokens.
    channels_last: bool  # Its output is (N, H, W, C), as in Swin.

    @property
    def nesting_level(self) -> int:
        return self.name.count(".")

    def to_channels_first(self, feature: Tensor) -> Tensor:
        """Return this layer's output `feature` as (N, C, H, W), or as (N, C, T) for tokens."""
        return feature.movedim(-1, 1) if self.channels_last or feature.ndim == 3 else feature


def choose_layer(
    model: nn.Module, probe: Tensor, layer: str, depth: float = SVD_DEPTH
) -> DominatorLayer:
    """Return the dominator layer of `model` called `layer`, or for "auto" one near `depth`.

    `probe` is a (1, C, H, W) image. The name may omit the prefixes of wrapper modules.
    """
    dominators = find_dominator_layers(model, probe)
    if not dominators:
        properties = probe_model(adapt_model(model, probe), probe)
        properties.require_gradient()
        if not properties.supports_hooks:
            raise HookNotCalledError
    elif has_fixed_batch_size(model):
        raise ConfigError(
            "The model accepts only one batch size, but SVD fusion and feature attacks need its "
            "layers' output for a batch of any size. In `transfer`, set svd=false."
        )
    if dominators and layer == "auto":
        return _choose_default_layer(dominators, depth)
    return find_named_layer(model, dominators, layer)


def find_named_layer(
    model: nn.Module, dominators: list[DominatorLayer], layer: str
) -> DominatorLayer:
    """Return the entry of `dominators` that `layer` names in `model`, or raise `ConfigError`."""
    if not dominators:
        raise ConfigError(
            "The model has no layer whose output is a feature map or tokens and is on every path "
            "from the pixels to the logits. SVD fusion and feature attacks need one: pass the "
            "nn.Module itself if this is a function, or else set svd=false."
        )
    layer = layer.replace("_orig_mod.", "")  # As a compiled model names it.
    matches = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{layer}")]
    min_nesting = min((name.count(".") for name in matches), default=0)
    matches = [name for name in matches if name.count(".") == min_nesting]
    by_name = {dominator.name: dominator for dominator in dominators}
    if len(matches) == 1 and matches[0] in by_name:
        return by_name[matches[0]]
    if not matches:
        problem = f"The model has no layer {layer!r}.{format_suggestion(layer, by_name)}"
    elif len(matches) > 1:
        problem = f"Layer {layer!r} is ambiguous: it matches {', '.join(matches)}."
    else:
        problem = (
            f"Layer {layer!r} is not a dominator: a skip connection bypasses it, "
            "it does not run exactly once, or its output is not a feature map."
        )
    blocks = [
        dominator.name for dominator in dominators if not _is_last_in_parent(dominator, dominators)
    ]
    raise ConfigError(f"{problem} Layers that work: {', '.join(blocks)}.")


def find_dominator_layers(model: nn.Module, probe: Tensor) -> list[DominatorLayer]:
    """Return the dominator layers of `model` that output a feature map or tokens, in execution
    order.

    `model` is in eval mode, and `probe` is a (1, C, H, W) image.
    """
    if not model._modules or contains_graph(model):
        return []  # A function or an exported graph.
    outputs: dict[str, tuple[Any, torch.Size, int, int]] = {}
    call_counts: Counter[str] = Counter()
    weighted_layer_count = channel_count = 0

    def record_output(name: str, module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        nonlocal weighted_layer_count, channel_count
        call_counts[name] += 1
        if isinstance(module, nn.Conv2d | nn.Linear):
            weighted_layer_count += 1
            channel_count = (
                module.out_channels if isinstance(module, nn.Conv2d) else module.out_features
            )
        if not isinstance(output, Tensor) or output.ndim not in (3, 4) or len(output) != len(probe):
            return None
        # A separate autograd node distinguishes an identity layer from a parallel skip connection.
        cloned = output.clone()
        outputs[name] = cloned.grad_fn, cloned.shape, weighted_layer_count, channel_count
        return cloned

    modules = [(name, module) for name, module in model.named_modules() if name]
    with hook_modules(modules, record_output), torch.enable_grad():
        pixels = probe.clone().requires_grad_().clone()
        input_node = pixels.grad_fn
        scores = extract_scores(model(pixels), pixels)
        dominator_nodes = _find_dominator_nodes(scores.grad_fn, input_node)
    dominators = []
    for name, (node, shape, layer_index, last_channel_count) in outputs.items():
        channels_last = _is_channels_last(shape, get_image_size(probe), last_channel_count)
        position_count = math.prod(shape[1:-1] if channels_last or len(shape) == 3 else shape[2:])
        is_matrix = 1 < position_count < math.prod(shape[1:])
        if node in dominator_nodes and call_counts[name] == 1 and is_matrix:
            dominators.append(
                DominatorLayer(
                    name, layer_index / max(weighted_layer_count, 1), position_count, channels_last
                )
            )
    return dominators


def _find_dominator_nodes(output_node: Any, input_node: Any) -> set[Any]:
    """Return the autograd nodes on every path from `input_node` to `output_node`: those whose
    incoming path count times outgoing path count is the total path count."""
    inputs: dict[Any, list[Any]] = {}
    pending = [output_node] if output_node is not None else []
    while pending:
        if (node := pending.pop()) not in inputs:
            inputs[node] = [source for source, _ in node.next_functions if source is not None]
            pending += inputs[node]
    order = list(TopologicalSorter(inputs).static_order())
    paths_in: Counter[Any] = Counter({input_node: 1})
    paths_out: Counter[Any] = Counter({output_node: 1})
    for node in order:
        paths_in[node] += sum(paths_in[source] for source in inputs[node])
    for node in reversed(order):
        for source in inputs[node]:
            paths_out[source] += paths_out[node]
    return {node for node in order if 0 < paths_in[node] * paths_out[node] == paths_in[output_node]}


def _is_channels_last(shape: torch.Size, image_size: Size, channel_count: int) -> bool:
    """The two spatial axes are the pair whose ratio is nearest to the image's. If both pairs fit,
    the channel axis has the `channel_count` of the last convolution or linear layer."""
    if len(shape) != 4:
        return False
    leading, trailing = (
        abs(math.log(shape[axis] / shape[axis + 1] * image_size[1] / image_size[0]))
        for axis in (1, 2)
    )
    if abs(leading - trailing) < 0.1 and (shape[1] == channel_count) != (shape[3] == channel_count):
        return shape[3] == channel_count
    return leading < trailing


def _choose_default_layer(dominators: list[DominatorLayer], depth: float) -> DominatorLayer:
    """Return the end of a stage near `depth` or, if the resolution is constant, a block."""
    ends = [
        dominator
        for dominator in find_stage_ends(dominators)[:-1]
        if abs(dominator.depth - depth) <= 0.2 + 1e-9
    ]
    return find_nearest_layer(ends or dominators, depth)


def find_stage_ends(dominators: list[DominatorLayer]) -> list[DominatorLayer]:
    """Return the last of the least nested `dominators` at each resolution."""
    stages: dict[int, list[DominatorLayer]] = defaultdict(list)
    for dominator in dominators:
        stages[dominator.position_count].append(dominator)
    return [
        min(reversed(stage), key=lambda dominator: dominator.nesting_level)
        for stage in stages.values()
    ]


def find_nearest_layer(dominators: list[DominatorLayer], depth: float) -> DominatorLayer:
    """Return the entry of `dominators` nearest to `depth`, preferring the least nested."""
    return min(
        reversed(dominators),
        key=lambda dominator: (abs(dominator.depth - depth), dominator.nesting_level),
    )


def _is_last_in_parent(dominator: DominatorLayer, dominators: list[DominatorLayer]) -> bool:
    return any(
        dominator.name.startswith(f"{other.name}.") and dominator.depth == other.depth
        for other in dominators
    )
