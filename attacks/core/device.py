"""The numeric precision of a device."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

PRECISIONS = ("auto", "fp32", "bf16", "int8")
# A bound on the fp32 rounding error of a logit difference, relative to the largest magnitude.
LOGIT_MARGIN_TOLERANCE = 2e-3


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bf16 in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE fp32 in this context. By default cuDNN convolves in TF32, with a 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn
    backends = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # A model may read the older flags, which raises if they contradict `fp32_precision`.
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
