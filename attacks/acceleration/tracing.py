"""Trace as much of a model as fx can, and rewrite each traced piece."""

import inspect
from collections.abc import Collection

import torch
from torch import fx, nn

from attacks.acceleration.graph_passes import rewrite_graph
from attacks.acceleration.onednn import UntracedConv2d
from attacks.core.global_rng import get_rng_state
from attacks.core.modules import describe_structure, list_hook_ids


class UntracedModule(nn.Module):
    """A module whose `forward` stays Python code in the optimized copy. Tracing would drop a custom
    backward pass, and turn attributes into constants."""


class _Tracer(fx.Tracer):
    def __init__(self, keep: Collection[nn.Module]) -> None:
        super().__init__()
        self._keep = keep

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return (
            module in self._keep
            or isinstance(module, UntracedModule)
            or bool(list_hook_ids(module))
            or super().is_leaf_module(module, name)
        )


def rewrite_module(module: nn.Module, keep: Collection[nn.Module] = ()) -> nn.Module:
    """Return a rewritten equivalent of `module`, which must not be used afterwards.

    The modules in `keep` remain under their names, so that they can be hooked.
    """
    if type(module) is nn.Conv2d and module.weight.is_cpu:
        module.__class__ = UntracedConv2d
    if not any(
        isinstance(submodule, nn.Conv2d | nn.Linear) for submodule in list(module.modules())[1:]
    ):
        return module
    graph = None if isinstance(module, UntracedModule) else _trace_module(module, keep)
    if graph is None:
        for name, child in list(module.named_children()):
            setattr(module, name, rewrite_module(child, keep))
        return module
    for name, submodule in list(graph.named_modules()):
        if submodule in keep:
            graph.set_submodule(name, rewrite_module(submodule, keep))
    rewrite_graph(graph, keep)
    # fx prints its generated code at any error, even one that the caller expects and handles.
    type(graph).__call__ = nn.Module.__call__  # type: ignore[method-assign]
    return graph


def _trace_module(module: nn.Module, keep: Collection[nn.Module]) -> fx.GraphModule | None:
    if list_hook_ids(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    initial_state = _capture_state(module)
    try:
        graph = _Tracer(keep).trace(module)
    except Exception:  # Control flow on a tensor can surface as any exception.
        return None
    # Tracing would turn the state or random draws of a forward() into constants.
    return fx.GraphModule(module, graph).eval() if _capture_state(module) == initial_state else None


def _capture_state(module: nn.Module) -> tuple[object, ...]:
    return describe_structure(module), get_rng_state(torch.device("cpu"))
