"""Traverse the code and values that determine the behavior of a Python object."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from attacks.core.modules import get_plain_attributes

LIBRARY_PACKAGES = {"builtins", "abc", "numpy", "torch", "torchvision", "timm", "lightning"}
LIBRARY_PACKAGES |= {"attacks", "defenses", "pytorch_lightning", "torchmetrics"}


def iter_reachable(value: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield `value` and, depth first, everything that determines its behavior."""
    yield value
    if isinstance(value, Tensor | np.ndarray | bytes | str | int | float | None):
        return
    if id(value) in visited:
        yield list(visited).index(id(value)) if isinstance(value, nn.Module) else None
        return
    visited[id(value)] = value  # Kept alive, so that its id is not reused.
    for child in _list_children(value):
        yield from iter_reachable(child, visited)


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | staticmethod | classmethod):
        return [getattr(value, "fget", None) or getattr(value, "__func__", None)]
    if isinstance(value, type | types.FunctionType):
        if (value.__module__ or "").partition(".")[0] in LIBRARY_PACKAGES:
            return [value.__module__, value.__qualname__]
        if isinstance(value, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if name[0] != "_" or inspect.isfunction(member)
            }
            return [value.__qualname__, value.__bases__, members]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _read_variables(value)]
    if isinstance(value, nn.Module):
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        state = value._parameters, value._buffers, value._modules
        if isinstance(value, fx.GraphModule):  # The repr of its graph is a memory address.
            return [value.code, hooks, *state, _get_tensor_attributes(value)]
        return [type(value), get_plain_attributes(value), hooks, *state]
    if isinstance(value, torch.ScriptObject) and hasattr(value, "unpack"):  # Quantized weights.
        return list(value.unpack())
    is_library = type(value).__module__.partition(".")[0] in {*LIBRARY_PACKAGES, "logging"}
    if hasattr(value, "__dict__") and not is_library:
        return [type(value), vars(value)]
    return [repr(value)]


def _get_tensor_attributes(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}


def _read_variables(function: types.FunctionType) -> dict[str, Any]:
    """Return the closure variables and globals that `function` or a nested function names."""
    codes, names = [function.__code__], set[str]()
    while codes:
        names.update((code := codes.pop()).co_names)
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    used_globals = {
        name: function.__globals__[name] for name in sorted(names & {*function.__globals__})
    }
    return used_globals | dict(inspect.getclosurevars(function).nonlocals)
