"""Private copies of a caller's model, and detection of changes to the original."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attacks.core.exported import restore_mode_methods

_BASE_MODULE_ATTRIBUTES = vars(nn.Module()).keys()
_HOOK_ATTRIBUTES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)


@contextmanager
def hook_modules(
    modules: Iterable[tuple[str, nn.Module]],
    hook: Callable[..., Any],
    pre_hook: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """Register the forward `hook` and `pre_hook` on each named module within the context. Their
    first argument is the name. TorchScript modules accept no hooks, and are skipped."""
    with ExitStack() as handles:
        for name, module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                if pre_hook:
                    handles.enter_context(module.register_forward_pre_hook(partial(pre_hook, name)))
                handles.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


def get_device_and_dtype(model: nn.Module, fallback: Tensor) -> tuple[torch.device, torch.dtype]:
    """Return the device of `model` and the dtype of its copy: float64 if it has that, else fp32.

    `fallback` provides both if the model has no floating-point tensor.
    """
    reference = next(
        (tensor for tensor in iter_tensors(model) if tensor.is_floating_point()), fallback
    )
    return reference.device, torch.promote_types(reference.dtype, torch.float32)


def is_float64(model: nn.Module) -> bool:
    """Return whether the first floating-point tensor of `model` is float64."""
    return get_device_and_dtype(model, torch.empty(0))[1] == torch.float64


def is_quantized(model: nn.Module) -> bool:
    """Return whether `model` has a layer of `torch.ao.nn.quantized`."""
    return any(".quantized." in type(module).__module__ for module in model.modules())


def copy_frozen(model: nn.Module) -> nn.Module:
    """Return a copy of `model` in eval mode, with frozen parameters and without `torch.compile`."""
    shared: dict[int, Any] = {}
    for module in model.modules():
        for value in get_plain_attributes(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # Such as a cached activation.
                shared[id(value)] = value.detach()
            elif not _can_copy(value, model):
                shared[id(value)] = value
    duplicate = remove_compilation(copy.deepcopy(model, shared)).eval()
    for parameter in duplicate.parameters():
        parameter.requires_grad, parameter.grad = False, None
    return duplicate if is_float64(model) else duplicate.float()


def remove_compilation(model: nn.Module) -> nn.Module:
    """Undo `torch.compile` on `model` and its submodules in place, and return the plain module.

    Compiled code ignores hooks that are added later, and submodules that are replaced. An
    exported module stays a graph, but accepts `eval`.
    """
    if "_orig_mod" in model._modules:
        return remove_compilation(model.get_submodule("_orig_mod"))
    restore_mode_methods(model)
    vars(model).pop("_compiled_call_impl", None)  # From `Module.compile`.
    original = getattr(model.forward, "_torchdynamo_orig_callable", None)
    # Either a compiled method or a decorated function; other callables are left to the hook check.
    if isinstance(original, MethodType) or (original and isinstance(model.forward, MethodType)):
        vars(model)["forward"] = MethodType(getattr(original, "__func__", original), model)
    for name, child in list(model.named_children()):
        if (plain := remove_compilation(child)) is not child:
            setattr(model, name, plain)
    return model


def _can_copy(value: object, model: nn.Module) -> bool:
    """Locks, open files and lists of activations cannot be copied."""
    if isinstance(value, int | float | str | Tensor | None):
        return True
    try:
        copy.deepcopy(value, {id(model): model})
    except (TypeError, RuntimeError):
        return False
    return True


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode within this context.

    A closure in a copy still calls the original's layers, which must not update their statistics.
    """
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def get_plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of `module` other than its parameters, buffers and children."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _BASE_MODULE_ATTRIBUTES
        and not name.startswith("_tensor_constant")  # From fx.
    }


def list_hook_ids(module: nn.Module) -> list[int]:
    """Return the ids of the forward and backward hooks on `module`."""
    return [hook_id for attribute in _HOOK_ATTRIBUTES for hook_id in getattr(module, attribute, ())]


def iter_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Iterate over the parameters, buffers and plain tensor attributes of `model`."""
    plain = (value for module in model.modules() for value in get_plain_attributes(module).values())
    return itertools.chain(
        model.parameters(), model.buffers(), (value for value in plain if isinstance(value, Tensor))
    )


def to_byte_array(tensor: Tensor) -> np.ndarray:
    """Return the bytes of the values of `tensor`, in row-major order."""
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    return values.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def describe_structure(model: nn.Module) -> list[object]:
    """Return a comparable description of the modules, hooks and settings of `model`."""
    return [
        (id(module), list_hook_ids(module), _describe_attributes(module))
        for module in model.modules()
    ]


def _describe_attributes(module: nn.Module) -> dict[str, str | None]:
    attributes = get_plain_attributes(module).items()
    return {name: None if isinstance(value, Tensor) else repr(value) for name, value in attributes}


class ModelSnapshot:
    """A model's state. Values are compared, since edits through `.data` leave no other trace."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._structure = describe_structure(model)
        self._tensors = [tensor.detach().clone() for tensor in iter_tensors(model)]

    def differs_from(self, model: nn.Module) -> bool:
        """Return whether `model` is another object, or has changed since the snapshot."""
        if self._model() is not model or self._structure != describe_structure(model):
            return True
        tensors = list(iter_tensors(model))
        return len(tensors) != len(self._tensors) or not all(
            (new.device, new.dtype) == (old.device, old.dtype) and torch.equal(new, old)
            for new, old in zip(tensors, self._tensors, strict=True)
        )
