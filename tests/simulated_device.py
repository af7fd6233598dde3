"""An accelerator simulated on the CPU, to test device placement without a GPU.

Within `simulate_device()`, a tensor on `DEVICE` holds CPU memory in a marked storage, so results
are real. Views, parameters and `.data` share the storage, and therefore the device. Each torch call
from Python is checked; the inside of an operator and of a backward pass is not.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from lightning.fabric.accelerators import MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps", 0)
CPU = torch.device("cpu")

CROSS_DEVICE_FUNCTIONS = {
    *("copy_", "expand_as", "view_as", "reshape_as", "is_set_to", "new_tensor"),
    *("__set__", "_has_compatible_shallow_copy_type", "grad", "backward"),
}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# The host waits for the device in each of these.
SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "masked_select", "unique", "bincount"),
}


class PlacementError(BaseException):
    """A real device would have raised here. Not an `Exception`, so that no fallback hides it."""


class _Generator(torch.Generator):
    """A CPU generator that records the device that it was created for."""

    def __new__(cls, device=CPU):
        generator = super().__new__(cls, CPU)
        generator.is_simulated = torch.device(device).type == DEVICE.type
        return generator


def is_on_device(tensor):
    """Return whether `tensor` is on the simulated device."""
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_simulated")


class SimulatedDevice(TorchFunctionMode):
    """The counters are by function name, and only of calls with a tensor on the device."""

    def __init__(self, supports_float64):
        super().__init__()
        self.supports_float64 = supports_float64
        self.call_counts = Counter()
        self.synchronization_counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if not all(issubclass(type_, Tensor) for type_ in types):  # Such as an fx proxy.
            return function(*args, **kwargs)
        if name == "__get__":
            return self._get_attribute(function, args[0])
        if name in ("to", "cpu", "type_as"):
            return self._move_tensor(name, *args, **kwargs)
        inputs = _list_tensors((args, kwargs))
        uses_device = any(map(is_on_device, inputs))
        if uses_device:
            self.call_counts[name] += 1
            _check_placement(name, args, inputs)
            if name in SYNCHRONIZING_FUNCTIONS or _has_mask_index(name, args):
                self.synchronization_counts[name] += 1
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "grad":  # A gradient is on the device of its input.
            gradients = function(*args, **kwargs)
            for gradient, tensor in zip(gradients, _list_tensors(args[1]), strict=True):
                if gradient is not None and is_on_device(tensor):
                    self._mark_storage(gradient, name)
            return gradients
        is_output_on_device = uses_device
        if name in CROSS_DEVICE_FUNCTIONS:
            is_output_on_device = is_on_device(args[0]) if isinstance(args[0], Tensor) else False
        if kwargs.get("device") is not None and name != "_make_subclass":
            device_type = torch.device(kwargs["device"]).type
            is_output_on_device = device_type == DEVICE.type
            kwargs["device"] = CPU if is_output_on_device else kwargs["device"]
            if name in ("as_tensor", "asarray") and is_output_on_device != uses_device:
                return self._copy_tensor(function(*args, **kwargs), is_output_on_device, name)
        generator = kwargs.get("generator")
        if generator and getattr(generator, "is_simulated", False) != is_output_on_device:
            raise PlacementError(f"{name} draws with the generator of another device.")
        result = function(*args, **kwargs)
        if is_output_on_device:
            host_storages = {id(t.untyped_storage()) for t in inputs if not is_on_device(t)}
            for tensor in _list_tensors(result):
                if id(tensor.untyped_storage()) not in host_storages:
                    self._mark_storage(tensor, name)
        return result

    def _get_attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if not is_on_device(tensor):
            return value
        if isinstance(value, Tensor):  # Such as `grad`.
            self._mark_storage(value, name)
        return {"device": DEVICE, "is_cpu": False, "is_mps": True}.get(name, value)

    def _move_tensor(self, name, tensor, /, *args, **kwargs):
        was_on_device, copy = is_on_device(tensor), kwargs.pop("copy", False)
        if args and isinstance(args[0], Tensor):
            args = DEVICE if is_on_device(args[0]) else CPU, args[0].dtype, *args[1:]
        args = (CPU,) if name == "cpu" else args
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        to_device = device.type == DEVICE.type if device else was_on_device
        if was_on_device and not to_device and not non_blocking:
            self.synchronization_counts["cpu"] += 1
        result = tensor.to(
            CPU if to_device else device or tensor.device,
            dtype or tensor.dtype,
            copy=copy or to_device != was_on_device,
            memory_format=memory_format or torch.preserve_format,
        )
        if to_device:
            self._mark_storage(result, name)
        return result

    def _copy_tensor(self, tensor, to_device, function_name):
        duplicate = tensor.clone()
        if to_device:
            self._mark_storage(duplicate, function_name)
        return duplicate

    def _mark_storage(self, tensor, function_name):
        if tensor.dtype == torch.float64 and not self.supports_float64:
            raise PlacementError(f"{function_name} creates a float64 tensor on {DEVICE}.")
        tensor.untyped_storage().is_simulated = True


@contextmanager
def simulate_device(supports_float64=False):
    """Make `DEVICE` and `accelerator=mps` available, and yield the `SimulatedDevice`.

    Mixed devices and `.numpy()` raise `PlacementError`, as they fail with CUDA. So does float64, as
    with MPS, unless `supports_float64`. Threads started within the context are checked too.
    """
    mode, run_thread = SimulatedDevice(supports_float64), threading.Thread.run

    def run_thread_in_mode(thread):
        with mode:
            run_thread(thread)

    replacements = [
        (threading.Thread, "run", run_thread_in_mode),
        (torch, "Generator", _Generator),
        (torch.backends.mps, "is_available", lambda: True),
        (MPSAccelerator, "is_available", staticmethod(lambda: True)),
        # The simulated device draws from the CPU's generator.
        (torch.mps, "manual_seed", torch.default_generator.manual_seed),
        (torch.mps, "get_rng_state", lambda device=None: torch.get_rng_state()),
        (torch.mps, "set_rng_state", lambda state, device=None: torch.set_rng_state(state)),
        (torch.mps, "synchronize", lambda: None),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield stack.enter_context(mode)


def _list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _has_mask_index(name, args):
    return name == "__getitem__" and any(
        index.dtype == torch.bool and is_on_device(index) for index in _list_tensors(args[1])
    )


def _check_placement(name, args, inputs):
    """Raise PlacementError for an invalid call of `name`, one of whose `inputs` is on `DEVICE`."""
    if name in ("numpy", "__array__"):
        raise PlacementError(f"{name} converts a tensor on {DEVICE}. Call cpu() first.")
    if name in CROSS_DEVICE_FUNCTIONS:
        return
    if name in INDEXING_FUNCTIONS:  # Indices may be on the CPU, and slice assignment is a copy.
        indices = [index for index in _list_tensors(args[1]) if index.ndim]
        if not is_on_device(args[0]) and any(map(is_on_device, indices)):
            raise PlacementError(f"{name} indexes a CPU tensor with indices on {DEVICE}.")
        inputs = [args[0], *_list_tensors(args[2:])] if indices else []
        if not any(map(is_on_device, inputs)):
            return
    is_in_place = name.endswith("_") and not name.endswith("__")
    # A CPU scalar is a valid operand, unless it is the destination or is concatenated.
    for index, tensor in enumerate(inputs):
        accepts_scalar = name not in ("stack", "equal") and not (is_in_place and index == 0)
        if not is_on_device(tensor) and (tensor.ndim or not accepts_scalar):
            raise PlacementError(
                f"{name} mixes {DEVICE} with a CPU tensor of shape {tuple(tensor.shape)}."
            )
