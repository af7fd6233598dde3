"""Choose the fastest form of a model that still computes the original's function."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attacks.acceleration.int8 import check_int8_support, convert_to_int8
from attacks.acceleration.onednn import PackedConv, UntracedConv2d
from attacks.acceleration.tracing import rewrite_module
from attacks.core.device import disable_tf32, has_bf16
from attacks.core.logits import compute_logits
from attacks.core.modules import copy_frozen, is_float64
from attacks.core.probe import ModelProperties, count_layer_calls, probe_model

log = logging.getLogger(__name__)

MIN_PARAMETERS_TO_OPTIMIZE = 100_000  # Below this, optimization costs more time than it saves.
REWRITE_TOLERANCE = 1e-3  # On logits, relative to their norm.
MIN_REWRITE_COSINE = 0.99  # Cosine of input gradients; rounding flips a few ReLUs.
MIN_BF16_COSINE = 0.5
MIN_PARAMETER_MAGNITUDE = 1e-19  # The product of two larger fp32 numbers is not subnormal.


@dataclass
class OptimizedModel:
    """Maps pixels to logits. Both are of `dtype`, whatever the precision of the layers."""

    network: nn.Module
    dtype: torch.dtype
    properties: ModelProperties  # Of `network`.
    channels_last: bool = False
    bf16: bool = False
    int8: bool = False

    @property
    def precision(self) -> str:
        if self.int8:
            return "int8"
        return "bf16" if self.bf16 else "fp64" if self.dtype == torch.float64 else "fp32"

    def __call__(self, pixels: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # Autocast rather than a cast, so that the model normalizes pixels before they are rounded.
        device_type = pixels.device.type
        context: AbstractContextManager[object] = nullcontext()
        if self.bf16 or torch.is_autocast_enabled(device_type):
            context = torch.autocast(device_type, torch.bfloat16, enabled=self.bf16)
        with context:
            pixels = pixels.to(self.dtype).contiguous(memory_format=layout)
            logits = compute_logits(self.network, pixels, self.properties.output_kind)
        return logits.to(self.dtype)


class ProbeResponse(NamedTuple):
    logits: Tensor
    gradient: Tensor | None


def resolve_bf16(model: nn.Module, precision: str, device: torch.device) -> bool:
    """Return whether the setting `precision` selects bf16 for `model` on `device`."""
    if precision != "auto":
        return precision == "bf16"
    return is_optimizable(model) and has_bf16(device)


def optimize_model(
    model: nn.Module, probe: Tensor, precision: str, keep: Sequence[str] = ()
) -> OptimizedModel:
    """Return a private copy of `model` with folded BatchNorm and channels-last memory.

    Each optimization is dropped if it changes the logits or the input gradient on `probe` (1, C, H,
    W), except that `precision` "bf16" and "int8" are not checked. The layers named in `keep` remain
    hookable.
    """
    if precision == "int8":
        check_int8_support(model, probe.device)
    network = copy_frozen(model)
    optimized = OptimizedModel(network, probe.dtype, probe_model(network, probe))
    if is_optimizable(model):
        with disable_tf32():
            original = compute_logits_and_gradient(optimized, probe)
            optimized = _rewrite_verified(model, optimized, probe, original, keep)
    if precision == "int8":
        # The int8 layers return channels-last memory, which only a verified rewrite accepts.
        if optimized.channels_last:
            optimized.int8 = bool(
                convert_to_int8(optimized.network, optimized.properties.class_count)
            )
        if not optimized.int8:
            log.warning("precision=int8 would speed up no layer of this model; using fp32.")
    elif resolve_bf16(model, precision, probe.device):
        _convert_to_bf16(optimized)
        if precision == "auto" and not _is_bf16_accurate(optimized, probe, original):
            log.info("bf16 changes this model's gradient too much; using fp32.")
            return optimize_model(model, probe, "fp32", keep)
    return optimized


def is_optimizable(model: nn.Module) -> bool:
    """Return whether `model` is large enough to optimize, and is not float64."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return parameter_count >= MIN_PARAMETERS_TO_OPTIMIZE and not is_float64(model)


def _rewrite_verified(
    model: nn.Module,
    plain: OptimizedModel,
    probe: Tensor,
    original: ProbeResponse,
    keep: Sequence[str],
) -> OptimizedModel:
    for use_tracing in (True, False):
        network = plain.network
        try:
            if use_tracing:
                network = rewrite_module(network, [network.get_submodule(name) for name in keep])
            for conv in network.modules():
                if isinstance(conv, nn.Conv2d):
                    conv.to(memory_format=torch.channels_last)
            _flush_tiny_parameters(network)
            candidate = replace(plain, network=network, channels_last=True)
            with count_layer_calls(network, keep) as calls:
                response = compute_logits_and_gradient(candidate, probe)
            error = (response.logits - original.logits).norm() / original.logits.norm()
            is_aligned = compute_gradient_cosine(response, original) >= MIN_REWRITE_COSINE
            # A rewritten layer is bypassed if the model also holds the original in a plain list.
            if error <= REWRITE_TOLERANCE and is_aligned and calls.keys() == set(keep):
                return candidate
        except Exception as exception:  # The model's code runs here, and may raise anything.
            log.info("Discarded a rewrite of the model: %s", exception)
        plain = replace(plain, network=copy_frozen(model))
    return plain


def _flush_tiny_parameters(network: nn.Module) -> None:
    """Zero the parameters that weight decay has left near the subnormal range, in which Intel
    processors multiply many times slower."""
    for parameter in network.parameters():
        if parameter.is_cpu and parameter.is_floating_point():
            torch.hardshrink(parameter, MIN_PARAMETER_MAGNITUDE, out=parameter.data)


def _convert_to_bf16(optimized: OptimizedModel) -> None:
    """Convert the weights to bf16 once, so that autocast does not convert them on every call."""
    optimized.bf16 = True
    for module in optimized.network.modules():
        if type(module) in (nn.Conv2d, UntracedConv2d, nn.Linear):
            module.bfloat16()
        elif isinstance(module, PackedConv):
            module.clear_cache()


def _is_bf16_accurate(optimized: OptimizedModel, probe: Tensor, original: ProbeResponse) -> bool:
    try:
        response = compute_logits_and_gradient(optimized, probe)
        return compute_gradient_cosine(response, original) >= MIN_BF16_COSINE
    except (RuntimeError, TypeError):  # An operation without a bf16 kernel.
        return False


def compute_logits_and_gradient(
    model: OptimizedModel, probe: Tensor, mode: AbstractContextManager[object] | None = None
) -> ProbeResponse:
    """Return the logits of `model` on `probe`, and the input gradient of a weighted sum of them.

    The forward pass runs in the context `mode`. The gradient is None if gradients are disabled.
    """
    pixels = probe.detach().clone().requires_grad_()
    with mode or nullcontext():
        logits = model(pixels)
    if not logits.requires_grad:
        return ProbeResponse(logits, None)
    weights = torch.arange(logits.shape[-1], device=logits.device).cos()
    return ProbeResponse(logits.detach(), torch.autograd.grad((logits * weights).sum(), pixels)[0])


def compute_gradient_cosine(response: ProbeResponse, original: ProbeResponse) -> float:
    """Return the cosine similarity of the gradients of `response` and `original`."""
    if response.gradient is None or original.gradient is None:
        return float(response.gradient is original.gradient)
    gradient, reference = response.gradient.flatten(), original.gradient.flatten()
    return float(gradient @ reference / (gradient.norm() * reference.norm()))
