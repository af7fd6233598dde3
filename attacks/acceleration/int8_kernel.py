"""A convolution of fp32 tensors in int8 arithmetic, through oneDNN.

Activations are quantized on every call, with one range per image or per token, so no image affects
another. Weights are quantized once, with one scale per output channel.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Without VNNI, pairs of products are summed in int16, which 2 * 255 * 63 does not overflow.
MAX_WEIGHT = 63
# The fp32 sum of this and a small number holds that number, rounded, in its low bits.
ROUNDING_OFFSET = 1.5 * 2**23
MIN_SCALE = torch.finfo(torch.float32).tiny


def is_int8_faster(weight_shape: Sequence[int], stride: Sequence[int] = (1, 1)) -> bool:
    """Return whether a kernel of `weight_shape` (out, in, ...) gains from int8 at `stride`.

    No timing is involved, so that runs are reproducible.
    """
    output_count, input_count = weight_shape[0], weight_shape[1] * math.prod(stride)
    # Quantizing an input takes about twice as long as rescaling an output.
    return math.prod(weight_shape) >= _get_conversion_cost() * (2 * input_count + output_count)


def _get_conversion_cost() -> int:
    """Return the number of multiplications whose saving in int8 offsets rescaling one output.

    With AVX-512 but no VNNI, int8 takes three instructions where fp32 takes four, so it saves less.
    """
    is_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 160 if is_avx512 and not torch.cpu._is_vnni_supported() else 56


def deduplicate_packed_weight(packed: Tensor, weights_by_layout: dict[bytes, Tensor]) -> Tensor:
    """Return the entry of `weights_by_layout` for the layout of `packed`, adding it if missing.

    The best layout depends on the input's shape, but a few layouts serve all shapes.
    """
    layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
    return weights_by_layout.setdefault(layout, packed)


class Int8Kernel:
    """The convolution with `weight` (out, in, height, width) and `bias`.

    If `per_token`, it must be pointwise, and each position of the input has its own range.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        padding: Sequence[int],
        stride: Sequence[int],
        per_token: bool,
    ) -> None:
        self._padding, self._stride = tuple(padding), stride
        self.per_token = per_token
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias
        self._scale = (weight.abs().amax((1, 2, 3)) / MAX_WEIGHT).clamp_min(MIN_SCALE)
        rounded = (weight / self._scale.view(-1, 1, 1, 1)).round_()
        self._weight_sum = rounded.sum((1, 2, 3)) * self._scale
        self._weight = rounded.to(torch.int8).contiguous()
        self._zero_point = torch.zeros(len(weight), dtype=torch.long)
        self._packed_by_input: dict[tuple[object, ...], Tensor] = {}
        self._packed_by_layout: dict[bytes, Tensor] = {}

    def __call__(self, x: Tensor, relu: bool) -> Tensor:
        """Return the channels-last convolution of `x` (N, C, H, W), followed by ReLU if `relu`."""
        x = x.permute(0, 2, 3, 1).contiguous()
        dims = (3,) if self.per_token else (1, 2, 3)
        # The range includes 0, and leaves one level unused so that the zero point is an integer.
        low = x.amin(dims, keepdim=True).clamp_max_(0)
        high = x.amax(dims, keepdim=True).clamp_min_(0)
        scale = high.sub_(low).div_(254).clamp_min_(MIN_SCALE)
        zero_point = low.div_(scale).neg_().ceil_()
        # PyTorch vectorizes an operator only if at most one operand is broadcast along channels.
        offset = zero_point + x.new_full(x.shape[3:], ROUNDING_OFFSET)
        levels = torch.addcmul(offset, x, scale.reciprocal()).view(torch.int32)
        # oneDNN takes one zero point per batch, so the padding and the bias apply it instead. Both
        # branches sum the same integers.
        if any(self._padding) and zero_point.any():
            output = self._convolve(_pad_as_uint8(levels, self._padding, zero_point), (0, 0))
        else:
            output = self._convolve(levels.to(torch.uint8), self._padding)
        bias = torch.addcmul(self._bias, zero_point.mul_(scale), self._weight_sum, value=-1)
        rows = output.permute(0, 2, 3, 1)
        torch.addcmul(bias, rows, scale, out=rows)
        return output.relu_() if relu else output

    def _convolve(self, levels: Tensor, padding: tuple[int, ...]) -> Tensor:
        """Return the fp32 (N, C, H, W) convolution of the uint8 `levels` (N, H, W, C)."""
        x, geometry = levels.permute(0, 3, 1, 2), (self._stride, padding, (1, 1), 1)
        if (key := (x.shape, padding)) not in self._packed_by_input:
            packed = torch.ops.onednn.qconv_prepack(
                self._weight, self._scale, 1.0, 0, *geometry, x.shape
            )
            self._packed_by_input[key] = deduplicate_packed_weight(packed, self._packed_by_layout)
        weight = self._packed_by_input[key], self._scale, self._zero_point
        return torch.ops.onednn.qconv_pointwise.default(
            x, 1.0, 0, *weight, None, *geometry, 1.0, 0, torch.float32, "none", [], ""
        )


def _pad_as_uint8(levels: Tensor, padding: Sequence[int], zero_point: Tensor) -> Tensor:
    """Return the low bytes of `levels` (N, H, W, C), padded with `zero_point` (N, 1, 1, 1)."""
    (top, left), (count, height, width, channel_count) = padding, levels.shape
    shape = count, height + 2 * top, width + 2 * left, channel_count
    padded = zero_point.to(torch.uint8).expand(shape).contiguous()
    padded[:, top : top + height, left : left + width] = levels
    return padded
