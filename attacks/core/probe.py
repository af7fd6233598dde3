"""Measure what attacks and detectors would otherwise assume about a model."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.exported import contains_graph
from attacks.core.global_rng import get_rng_state, seed_global_rngs
from attacks.core.logits import LOGITS, infer_output_kind
from attacks.core.modules import hook_modules, is_quantized
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError

SEED_TRIAL_COUNT = 16  # A model that mirrors its input half of the time passes 3 in 100,000 probes.
REPEAT_TOLERANCE = 1e-4  # Relative to the largest output; covers nondeterministic GPU kernels.


class HookNotCalledError(ConfigError):
    """A forward hook did not run, so the layer's output can be neither read nor replaced."""

    def __init__(self, layer: str | None = None) -> None:
        subject = f"layer {layer!r}" if layer else "any layer of the model"
        super().__init__(
            f"A forward hook on {subject} was not called. SVD fusion, feature attacks and "
            "detectors that read layers need hooks. Pass the plain nn.Module: not an exported, "
            "ONNX or TorchScript model, nor one that calls its layers through a closure or "
            "`layer.forward`. In `transfer`, svd=false needs no hooks."
        )


@dataclass(frozen=True)
class ModelProperties:
    """The result of `probe_model`. The defaults describe a model that has not been probed."""

    class_count: int = 0
    output_kind: str = LOGITS
    is_randomized: bool = False  # The output for one input varies in eval mode.
    is_repeatable: bool = True  # Seeding the global generators fixes the output.
    supports_hooks: bool = True
    has_gradient: bool = True  # Autograd reaches the pixels. The gradient may still be zero.
    no_gradient_cause: str = ""

    def require_gradient(self, name: str = "The model") -> None:
        """Raise `ConfigError` if the model, called `name` in the message, has no gradient."""
        if not self.has_gradient:
            raise ConfigError(
                f"{name} has no gradient with respect to the pixels: {self.no_gradient_cause}. "
                "Use it as a victim, or attack it with queries and transfer by `evaluate`."
            )


@torch.no_grad()
def probe_model(model: nn.Module, image: Tensor) -> ModelProperties:
    """Run `model` on `image` and return its properties. The global generators are restored.

    Args:
        model: A module in eval mode. If its attribute `properties` holds a `ModelProperties`,
            that is returned without a forward pass.
        image: Pixels of shape (1, C, H, W) on the model's device.
    """
    if isinstance(cached := getattr(model, "properties", None), ModelProperties):
        return cached

    def run_with_seed(seed: int) -> Tensor:
        with seed_global_rngs(RandomStream((seed,)), image.device):
            return model(image.clone())

    layers = [name for name, _ in model.named_modules() if name]
    with (
        seed_global_rngs(RandomStream((0,)), image.device),
        count_layer_calls(model, layers) as calls,
    ):
        rng_state = get_rng_state(image.device)
        output, output_kind = infer_output_kind(model, image.clone())
        uses_rng = get_rng_state(image.device) != rng_state
    is_repeatable = _outputs_match(run_with_seed(0), output)
    # Some models draw numbers that they use in training mode only.
    seeds = range(1, SEED_TRIAL_COUNT) if uses_rng else ()
    varies_with_seed = any(not _outputs_match(run_with_seed(seed), output) for seed in seeds)
    with seed_global_rngs(RandomStream((0,)), image.device):
        no_gradient_cause = _diagnose_gradient(model, image)
    return ModelProperties(
        class_count=output.shape[1],
        output_kind=output_kind,
        is_randomized=varies_with_seed or not is_repeatable,
        is_repeatable=is_repeatable,
        supports_hooks=(bool(calls) or not layers) and not contains_graph(model),
        has_gradient=not no_gradient_cause,
        no_gradient_cause=no_gradient_cause,
    )


def _diagnose_gradient(model: nn.Module, image: Tensor) -> str:
    """Return why `model` has no gradient with respect to `image`, or "" if it has one."""
    for module in model.modules():
        # The attribute of an adapter, or of an ensemble's member that has been probed.
        if cause := getattr(getattr(module, "properties", module), "no_gradient_cause", ""):
            return cause
        if getattr(getattr(module, "call_convention", None), "takes_numpy", False):
            return "it computes on NumPy arrays"
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        pixels = image.detach().clone().requires_grad_()
        try:
            output = model(pixels.clone()).sum()
            if output.requires_grad and (
                torch.autograd.grad(output, pixels, allow_unused=True)[0] is not None
            ):
                return ""
            cause = "its forward pass detaches them, converts them to integers or disables autograd"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The user's code may raise any exception.
            cause = f"differentiating it raises {type(error).__name__}: {str(error).rstrip('.')}"
    return "it is quantized" if is_quantized(model) else cause


@contextmanager
def count_layer_calls(model: nn.Module, layers: Iterable[str]) -> Iterator[Counter[str]]:
    """Yield the number of forward hook calls within the context, by name in `layers`."""
    calls = Counter[str]()

    def record_call(name: str, *_: Any) -> None:
        calls[name] += 1

    with hook_modules(((name, model.get_submodule(name)) for name in layers), record_call):
        yield calls


def _outputs_match(first: Tensor, second: Tensor) -> bool:
    scale = float(second.nan_to_num(posinf=0, neginf=0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=REPEAT_TOLERANCE * scale, equal_nan=True)
