"""Wrap a function or an exported program as a module."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.modules import eval_mode
from attacks.core.reachability import iter_reachable
from bench.common.errors import ConfigError


class CallableModel(nn.Module):
    """Wraps `function`, from pixels to scores, and runs the modules that it calls in eval mode."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        modules = [value for value in iter_reachable(function, {}) if isinstance(value, nn.Module)]

        def call_in_eval_mode(pixels: Tensor) -> Tensor:
            with ExitStack() as stack:
                for module in modules:
                    stack.enter_context(eval_mode(module))
                return function(pixels)

        self.list_called_modules = lambda: modules  # Not children, which would be copied.
        self._function = call_in_eval_mode  # A closure, which copies of this module share.

    def forward(self, pixels: Tensor) -> Tensor:
        return self._function(pixels)


def to_module(model: Any) -> nn.Module:
    """Return `model`, a module, a `torch.export.ExportedProgram` or a callable, as a module."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, type):
        raise ConfigError(f"A model must be an instance, not the class {model.__name__}.")
    if not callable(model):
        raise ConfigError(f"A model must be a torch.nn.Module or a callable, not {type(model)}.")
    return CallableModel(model)
