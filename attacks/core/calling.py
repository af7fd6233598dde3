"""Call a model that does not simply map any batch of tensors to a matrix of scores."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attacks.core.callables import CallableModel
from attacks.core.exported import find_static_batch_size
from attacks.core.global_rng import seed_global_rngs
from attacks.core.logits import LOGITS, compute_adapted_logits, infer_adapted_output_kind
from attacks.core.modules import copy_frozen
from attacks.core.outputs import OutputKey, extract_scores
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError

Model = Callable[[Any], Any]


@dataclass(frozen=True)
class CallConvention:
    """How to obtain logits from a model."""

    batch_size: int | None = None  # The only one that the model accepts.
    takes_numpy: bool = False
    output_key: OutputKey | None = None
    output_kind: str = LOGITS

    def compute_logits(self, model: Model, pixels: Tensor) -> Tensor:
        """Return the (N, classes) logits of `model` for the (N, C, H, W) `pixels`."""
        forward, count = partial(self.compute_scores, model), len(pixels)
        if not self.batch_size:
            return compute_adapted_logits(forward, pixels, self.output_kind)
        padding = pixels[:1].detach().expand(-count % self.batch_size, -1, -1, -1)
        batches = torch.cat([pixels, padding]).split(self.batch_size)
        logits = [compute_adapted_logits(forward, batch, self.output_kind) for batch in batches]
        return torch.cat(logits)[:count]

    def compute_scores(self, model: Model, pixels: Tensor) -> Tensor:
        """Return the (N, K) scores of one call of `model`, which may modify its input in place."""
        copy = pixels.clone(memory_format=torch.contiguous_format)
        output = model(copy.numpy(force=True) if self.takes_numpy else copy)
        return extract_scores(output, pixels, self.output_key)


class AdaptedModel(nn.Module):
    """Maps pixels to the logits of `model`, which is called by `call_convention`."""

    def __init__(self, model: nn.Module, call_convention: CallConvention) -> None:
        super().__init__()
        self.model, self.call_convention = model, call_convention

    def forward(self, pixels: Tensor) -> Tensor:
        return self.call_convention.compute_logits(self.model, pixels)


def adapt_model(model: nn.Module, image: Tensor) -> nn.Module:
    """Return `model`, or an `AdaptedModel` if it needs one for the (1, C, H, W) `image`."""
    if hasattr(model, "call_convention"):  # It adapts its own network.
        return model
    convention = infer_call_convention(copy_frozen(model), image)
    return AdaptedModel(model, convention) if convention else model


def has_fixed_batch_size(model: nn.Module) -> bool:
    """Return whether a forward pass of `model` calls its network once per fixed-size batch."""
    conventions = (getattr(module, "call_convention", None) for module in model.modules())
    return any(convention and convention.batch_size for convention in conventions)


@torch.no_grad()
def infer_call_convention(
    model: nn.Module,
    image: Tensor,
    output_kind: str | None = None,
    output_key: OutputKey | None = None,
) -> CallConvention | None:
    """Return the first convention under which `model` runs, or None if it needs none.

    Args:
        model: A module in eval mode.
        image: An input of shape (1, C, H, W) on the model's device.
        output_kind: Overrides the inferred kind.
        output_key: Selects one of several outputs.
    """
    static_size = find_static_batch_size(model)
    errors: dict[bool, Exception] = {}
    for takes_numpy in (False, True) if isinstance(model, CallableModel) else (False,):
        # `view(1, -1)` requires one image, and `squeeze()` may require more than one.
        for batch_size in (static_size,) if static_size else (None, 1, 2):
            convention = CallConvention(batch_size, takes_numpy, output_key)
            try:
                with seed_global_rngs(RandomStream((0,)), image.device):
                    return _test_convention(convention, model, image, output_kind)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The user's code may raise any exception.
                errors.setdefault(takes_numpy, error)
    # A ConfigError is about the output, so the call itself succeeded.
    if output_error := next((e for e in errors.values() if isinstance(e, ConfigError)), None):
        raise output_error
    if len({str(error) for error in errors.values()}) > 1:
        raise ConfigError(
            f"On a tensor, the function raises {errors[False]!r}. "
            f"On a NumPy array, it raises {errors[True]!r}."
        ) from errors[False]
    raise errors[False]


def _test_convention(
    convention: CallConvention, model: nn.Module, image: Tensor, output_kind: str | None
) -> CallConvention | None:
    """Return `convention` with its output kind, or None if a direct call is equivalent."""
    calls: list[tuple[Any, Any]] = []

    def record_call(pixels: Any) -> Any:
        calls.append((pixels, model(pixels)))
        return calls[-1][1]

    is_direct = convention == CallConvention()
    for count in (convention.batch_size,) if convention.batch_size else (1, 2):
        pixels = image.expand(count, -1, -1, -1)
        forward = partial(convention.compute_scores, record_call)
        scores, inferred_kind = infer_adapted_output_kind(forward, pixels)
        if len(scores) != count:
            raise ConfigError(f"The model returns {len(scores)} rows for a batch of {count}.")
        argument, output = calls[-1]
        is_direct = is_direct and output is scores and torch.equal(argument, pixels)
    if isinstance(output, np.ndarray) and not convention.takes_numpy:
        with suppress(Exception):  # NumPy converts a tensor itself only on the CPU.
            numpy_convention = replace(convention, takes_numpy=True)
            return _test_convention(numpy_convention, model, image, output_kind)
    is_binary = scores.shape[1] == 1
    # A final sigmoid in NumPy cannot be observed.
    if is_binary and isinstance(output, np.ndarray) and not output_kind and 0 <= scores[0] <= 1:
        raise ConfigError(
            "The model returns one score in [0, 1] per image, which could be a logit or a "
            "probability. Set output: logits or output: probabilities in the model entry."
        )
    if is_direct and not is_binary:
        return None
    return replace(convention, output_kind=output_kind or inferred_kind)
