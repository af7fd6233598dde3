"""Decay the gradient of residual branches, which are found in the autograd graph."""

import graphlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from attacks.backward.base import BackwardModifier, replace_modules
from attacks.backward.residual import DecayedLayer
from attacks.core.modules import hook_modules
from bench.common.errors import ConfigError
from bench.common.validation import check_bool, check_number


@dataclass(frozen=True)
class BranchDecay(BackwardModifier):
    """For each sum z + F(z), the backward pass is I + gamma dF/dz. This generalizes SGM to any
    network, including a transformer's attention and MLP."""

    type_id = "BranchDecay"

    gamma: float = 0.75
    required: bool = True  # Whether a model without such a sum is an error.

    def __post_init__(self) -> None:
        check_number("branches gamma", self.gamma, high=1)
        check_bool("branches required", self.required)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        layers = find_branch_layers(model, probe)
        if self.required and not layers:
            raise ConfigError(
                "branches with required=true needs a sum z + F(z) in which F starts with a module, "
                "but the model has none."
            )
        replace_modules(model, {layer: DecayedLayer(layer, self.gamma) for layer in layers})


def find_branch_layers(model: nn.Module, probe: Tensor) -> list[nn.Module]:
    """Return the first layer of F for each sum z + F(z) that `model` computes on `probe`.

    A layer that runs more than once is left out, since its other calls may be outside a branch.
    """
    input_nodes: dict[nn.Module, Node | None] = {}
    output_nodes: dict[nn.Module, Node | None] = {}
    call_counts: Counter[nn.Module] = Counter()

    def record_input(name: str, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        call_counts[layer] += 1
        input_nodes[layer] = getattr(inputs[0], "grad_fn", None) if inputs else None

    def record_output(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        output_nodes[layer] = getattr(output, "grad_fn", None)

    leaf_layers = [
        (name, layer) for name, layer in model.named_modules() if name and not any(layer.children())
    ]
    with hook_modules(leaf_layers, record_output, record_input), torch.enable_grad():
        root = getattr(model(probe.detach().requires_grad_().clone()), "grad_fn", None)

    operands = _list_operands(root)
    # For each node, a bit mask of itself and of the nodes that it depends on.
    bits = {node: 1 << index for index, node in enumerate(operands)}
    dependencies, branches = bits.copy(), dict.fromkeys(operands, 0)
    for node in graphlib.TopologicalSorter(operands).static_order():
        for operand in operands[node]:
            dependencies[node] |= dependencies[operand]
        if node.name() == "AddBackward0" and len(operands[node]) == 2:
            for skip, branch in (operands[node], operands[node][::-1]):
                branches[skip] |= dependencies[branch] & ~dependencies[skip]
    return [
        layer
        for layer, node in output_nodes.items()
        if call_counts[layer] == 1
        and (source := input_nodes[layer]) is not None
        and node is not None
        and branches.get(source, 0) & bits.get(node, 0)
    ]


def _list_operands(root: Node | None) -> dict[Node, list[Node]]:
    """Return the inputs of each node of the autograd graph that ends at `root`."""
    operands: dict[Node, list[Node]] = {}
    pending = [root] if root else []
    while pending:
        if (node := pending.pop()) not in operands:
            operands[node] = [operand for operand, _ in node.next_functions if operand]
            pending += operands[node]
    return operands
