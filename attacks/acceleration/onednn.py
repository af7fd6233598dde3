"""Convolutions on a CPU with their weights packed once, and the following ReLU fused.

PyTorch repacks a convolution's weights for oneDNN on every call, forward and backward. The
operators used here are those that its compiler emits to avoid that.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from attacks.acceleration.int8_kernel import Int8Kernel, deduplicate_packed_weight, is_int8_faster
from attacks.core.device import has_bf16

MAX_DENSE_POSITION_COUNT = 4
MAX_PHASE_CHANNEL_COUNT = 4
MIN_INT8_MULTIPLICATION_COUNT = 2**24  # Per image. Below it, the cost of each call dominates.
MAX_INT8_SHRINKAGE = 2  # Of a side. The backward pass would multiply mostly padding beyond it.


def can_pack(layer: nn.Conv2d | nn.Linear) -> bool:
    """Return whether the packed oneDNN operators support `layer`."""
    onednn = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled and layer.weight.is_cpu):
        return False
    if isinstance(layer, nn.Linear):
        return torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros") and all(
        isinstance(pad, int) and pad < side
        for pad, side in zip(layer.padding, layer.kernel_size, strict=False)
    )


class PackedConv(nn.Module):
    """A frozen `conv` that satisfies `can_pack`, followed by a ReLU if `relu`."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self.conv = conv
        self.relu = relu
        self.is_strided = conv.stride != (1, 1)
        self._kernel_area = math.prod(conv.kernel_size)
        self._operands_by_input: dict[tuple[object, ...], tuple[Any, ...]] = {}
        self._weights_by_layout: dict[bool, dict[bytes, Tensor]] = defaultdict(dict)
        self._linear_by_size: dict[torch.Size, tuple[PackedLinear, torch.Size]] = {}
        self._int8_kernels: dict[bool, Int8Kernel] = {}  # By `backward`.

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.conv.weight.dtype
        if dtype == torch.bfloat16 and not has_bf16(x.device):
            return self.conv(x).relu_() if self.relu else self.conv(x)  # PyTorch emulates it.
        x = x.to(dtype)
        if x.shape[2:].numel() <= MAX_DENSE_POSITION_COUNT < self._kernel_area:
            return self._convolve_dense(x)
        if self.relu and has_torch_function((x,)):  # Such as SoftRelu, which must see the call.
            return _Convolve.apply(x, self, False).relu_()
        return _Convolve.apply(x, self, self.relu)

    def _convolve_dense(self, x: Tensor) -> Tensor:
        """Use one matrix product on a map of at most 2x2, where the kernel mostly reads padding."""
        if x.shape[2:] not in self._linear_by_size:
            self._linear_by_size[x.shape[2:]] = _convert_to_linear(
                self.conv, x.shape[2:], self.relu
            )
        linear, size = self._linear_by_size[x.shape[2:]]
        rows = linear(x.permute(0, 2, 3, 1).reshape(1, len(x), -1))
        return rows.view(len(x), *size, -1).permute(0, 3, 1, 2)

    def clear_cache(self) -> None:
        """Free the packed weights, as when their precision has changed."""
        self._operands_by_input.clear()
        self._weights_by_layout.clear()
        self._linear_by_size.clear()

    def quantize(self, per_token: bool = False) -> bool:
        """Use int8 in each direction that gains from it, and return whether any does."""
        self.clear_cache()
        conv = self.conv
        out_channels, in_channels, *size = conv.weight.shape
        padding = map(int, conv.padding)
        shrinkage = max(side - 1 - 2 * pad for side, pad in zip(size, padding, strict=True))
        is_selected = {
            False: is_int8_faster(conv.weight.shape, conv.stride),
            True: is_int8_faster((in_channels, out_channels, *size))
            and not self.is_strided
            and shrinkage <= MAX_INT8_SHRINKAGE,
        }
        # A layer that reads pixels stays in fp32, since its input gradient is the attack's result.
        self._int8_kernels = {
            backward: Int8Kernel(*self._build_kernel(backward), per_token)
            for backward in (False, True)
            if is_selected[backward] and in_channels > MAX_PHASE_CHANNEL_COUNT
        }
        return bool(self._int8_kernels)

    def compute_input_gradient(self, grad: Tensor, x: Tensor | None) -> Tensor:
        """Return the input gradient for the output gradient `grad`.

        The input `x` is required at a stride above 1.
        """
        if x is None:
            return self.convolve(grad, backward=True)
        conv = self.conv
        if conv.in_channels <= MAX_PHASE_CHANNEL_COUNT and conv.stride[0] == conv.stride[1]:
            # With three channels, most lanes of oneDNN's own backward kernel would idle.
            padded_gradient = F.pixel_shuffle(self.convolve(grad, backward=True), conv.stride[0])
            top, left = map(int, conv.padding)
            missing = [
                x.shape[2] + top - padded_gradient.shape[2],
                x.shape[3] + left - padded_gradient.shape[3],
            ]
            return F.pad(padded_gradient, [-left, missing[1], -top, missing[0]])
        geometry = conv.stride, conv.padding, conv.dilation, False, [0, 0], conv.groups
        return torch.ops.aten.convolution_backward.default(
            grad, x, conv.weight, None, *geometry, [True, False, False]
        )[0]

    def convolve(self, x: Tensor, backward: bool, relu: bool = False) -> Tensor:
        """Convolve `x` with the kernel or, if `backward`, with the flipped kernel.

        At a stride above 1 the latter gives the padded input's gradient, with one channel per phase
        of the stride.
        """
        if kernel := self._int8_kernels.get(backward):
            # Any axis of a linear layer's input may be the batch, which must not affect the choice.
            count = self.conv.weight.numel() * x.shape[2:].numel() // math.prod(self.conv.stride)
            if kernel.per_token or count >= MIN_INT8_MULTIPLICATION_COUNT:
                return kernel(x, relu)
        key = backward, x.shape, x.dtype
        if key not in self._operands_by_input:
            self._operands_by_input[key] = self._pack_operands(x.shape, backward)
        # Naming the overload avoids overload resolution, which takes longer than a small layer.
        return torch.ops.mkldnn._convolution_pointwise.default(
            x.contiguous(memory_format=torch.channels_last),
            *self._operands_by_input[key],
            "relu" if relu else "none",
            [],
            "",
        )

    def _pack_operands(self, shape: torch.Size, backward: bool) -> tuple[Any, ...]:
        """Return the packed weight, the bias and the geometry for an input of `shape`."""
        weight, bias, padding, stride = self._build_kernel(backward)
        geometry = padding, stride, self.conv.dilation, self.conv.groups
        packed = torch.ops.mkldnn._reorder_convolution_weight(
            weight.contiguous(memory_format=torch.channels_last), *geometry, shape
        )
        return deduplicate_packed_weight(packed, self._weights_by_layout[backward]), bias, *geometry

    def _build_kernel(
        self, backward: bool
    ) -> tuple[Tensor, Tensor | None, Sequence[int], Sequence[int]]:
        """Return the weight, bias, padding and stride of the convolution in `convolve`."""
        conv = self.conv
        padding, stride = [int(pad) for pad in conv.padding], conv.stride[0]
        if not backward:
            return conv.weight, conv.bias, padding, conv.stride
        weight: Tensor = conv.weight
        if stride == 1:
            padding = [side - 1 - pad for side, pad in zip(conv.kernel_size, padding, strict=True)]
        else:
            padding = [(side - 1) // stride for side in conv.kernel_size]
            height, width = (-side % stride for side in conv.kernel_size)
            weight = F.pixel_unshuffle(F.pad(weight, [0, width, 0, height]), stride)
        return weight.flip(2, 3).transpose(0, 1), None, padding, (1, 1)


class PackedLinear(nn.Module):
    """A frozen linear layer as a 1x1 convolution. PyTorch gives fp32 matrix products to MKL, which
    leaves AVX-512 unused on AMD processors. Without AVX-512, MKL is faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None, relu: bool = False) -> None:
        super().__init__()
        conv = nn.Conv2d(weight.shape[1], len(weight), 1, device="meta")
        conv.weight = nn.Parameter(weight[:, :, None, None], requires_grad=False)
        conv.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.packed = PackedConv(conv, relu)

    def quantize(self) -> bool:
        """Use int8 in each direction that gains from it, and return whether any does."""
        return self.packed.quantize(per_token=True)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.reshape(len(x), 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        return self.packed(pixels).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class UntracedConv2d(nn.Conv2d):
    """A convolution that untraced code calls, and whose attributes that code may read.

    If its kernel covers its input, as in VGG's head, it runs as a matrix product, because repacking
    the weights would take far longer.
    """

    def forward(self, x: Tensor) -> Tensor:
        is_plain = (self.padding, self.dilation, self.weight.dtype) == ((0, 0), (1, 1), torch.float)
        if not is_plain or self.groups > 1 or x.shape[1:] != self.weight.shape[1:]:
            return self._convolve(x)
        return self._multiply_rows(flatten_channels_last(x))[:, :, None, None]

    def _convolve(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def _multiply_rows(self, rows: Tensor) -> Tensor:
        return F.linear(rows, flatten_channels_last(self.weight), self.bias)


def flatten_channels_last(x: Tensor) -> Tensor:
    """Return `x` (N, C, H, W) as (N, H * W * C)."""
    return x.permute(0, 2, 3, 1).flatten(1)


def _convert_to_linear(
    conv: nn.Conv2d, size: torch.Size, relu: bool
) -> tuple[PackedLinear, torch.Size]:
    """Return `conv` as a linear layer on flat channels-last maps of `size`, and its output size."""
    kernel_area = conv.weight.shape[2:].numel()
    pixels = torch.eye(size.numel()).view(-1, 1, *size)
    one_hot = torch.eye(kernel_area).view(kernel_area, 1, *conv.kernel_size)
    connections = F.conv2d(pixels, one_hot, None, conv.stride, conv.padding).to(conv.weight.dtype)
    weight = torch.einsum("oit,ptq->qopi", conv.weight.flatten(2), connections.flatten(2))
    output_size = connections.shape[2:]
    bias = None if conv.bias is None else conv.bias.repeat(output_size.numel())
    return PackedLinear(weight.flatten(2).flatten(0, 1), bias, relu), output_size


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedConv, relu: bool) -> Tensor:
        output = layer.convolve(x, backward=False, relu=relu)
        ctx.layer = layer
        ctx.save_for_backward(x if layer.is_strided else None, output if relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, output = ctx.saved_tensors
        if output is not None:
            grad = torch.ops.aten.threshold_backward.default(grad, output, 0)
        return ctx.layer.compute_input_gradient(grad, x), None, None
