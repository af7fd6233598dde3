"""Convert the convolutions and linear layers of an optimized model to int8."""

from functools import cached_property

import torch
from torch import Tensor, nn

from attacks.acceleration.int8_kernel import is_int8_faster
from attacks.acceleration.onednn import (
    PackedConv,
    PackedLinear,
    UntracedConv2d,
    can_pack,
    flatten_channels_last,
)
from attacks.core.modules import is_float64
from bench.common.errors import ConfigError


def check_int8_support(model: nn.Module, device: torch.device) -> None:
    """Raise a `ConfigError` unless `model` can run in int8 on `device`."""
    if device.type != "cpu":
        problem = f"a CPU, but the model is on {device}"
    elif not has_int8(device):
        problem = "an x86 CPU with AVX2, and oneDNN (torch.backends.mkldnn) enabled"
    elif is_float64(model):
        problem = "an fp32 model, but the model is float64"
    else:
        return
    raise ConfigError(f"precision=int8 needs {problem}. Set precision=auto.")


def has_int8(device: torch.device) -> bool:
    """Return whether oneDNN's int8 convolutions are available on `device`."""
    onednn = torch.backends.mkldnn
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_x86 and onednn.is_available() and bool(onednn.enabled)


def convert_to_int8(module: nn.Module, class_count: int) -> int:
    """Convert in place the layers of `module` that gain from int8, and return their number.

    A linear layer with `class_count` outputs stays in fp32: most of a softmax's gradient would
    round to zero.
    """
    if isinstance(module, PackedLinear):
        return module.packed.conv.out_channels != class_count and module.quantize()
    if isinstance(module, PackedConv):
        return module.quantize()
    if type(module) is nn.Linear:
        if module.out_features == class_count or not is_int8_faster(module.weight.shape):
            return 0
        module.__class__ = _Int8Linear
        return 1
    if type(module) is nn.Conv2d or type(module) is UntracedConv2d:
        if not can_pack(module) or not is_int8_faster(module.weight.shape, module.stride):
            return 0
        module.__class__ = _Int8Conv2d
        return 1
    return sum(convert_to_int8(child, class_count) for child in module.children())


class _Int8Linear(nn.Linear):
    """A layer that untraced code calls, and whose attributes that code may read."""

    def forward(self, x: Tensor) -> Tensor:
        return self._packed(x.unsqueeze(0)).squeeze(0)  # `x` may have a single axis.

    @cached_property
    def _packed(self) -> PackedLinear:
        return _quantize_linear(self.weight, self.bias)


class _Int8Conv2d(UntracedConv2d):
    """Quantized on first use, since the input's shape decides which form is needed."""

    def _multiply_rows(self, rows: Tensor) -> Tensor:
        return self._packed_linear(rows)

    def _convolve(self, x: Tensor) -> Tensor:
        return self._packed_conv(x)

    @cached_property
    def _packed_linear(self) -> PackedLinear:
        return _quantize_linear(flatten_channels_last(self.weight), self.bias)

    @cached_property
    def _packed_conv(self) -> PackedConv:
        packed = PackedConv(self, relu=False)
        packed.quantize()
        return packed


def _quantize_linear(weight: Tensor, bias: Tensor | None) -> PackedLinear:
    packed = PackedLinear(weight, bias)
    packed.quantize()
    return packed
