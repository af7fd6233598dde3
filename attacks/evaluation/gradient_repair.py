"""Automatic BPDA (Athalye et al. 2018): a model's forward pass with another backward pass."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from attacks.acceleration.optimize import compute_gradient_cosine, compute_logits_and_gradient
from attacks.core.global_rng import seed_global_rngs
from attacks.core.images import get_image_size, resize, straight_through
from attacks.core.logits import Forward
from attacks.core.rng import RandomStream

log = logging.getLogger(__name__)

STEP_FUNCTIONS = {"Round", "Floor", "Ceil", "Trunc", "Sign"}
PERIODIC_FUNCTIONS = {"Sin", "Cos"}
LAYER_FUNCTIONS = {"conv2d", "convolution", "linear"}
MAX_DISTINCT_COSINE = 0.95


def build_repairs(forward: Forward, probe: Tensor, has_gradient: bool) -> dict[str, Forward]:
    """Return, by name, the repairs of `forward` that yield a new gradient on `probe` (1, C, H, W).

    An ordinary model has none.
    """

    def compute_response(candidate: Forward) -> Any:
        with seed_global_rngs(RandomStream(()), probe.device):
            return compute_logits_and_gradient(candidate, probe)

    repairs = {}
    responses = [compute_response(forward)] if has_gradient else []
    for name, build in (("bypass", _Bypass.fit), ("straight-through", _StraightThrough.fit)):
        try:
            with seed_global_rngs(RandomStream(()), probe.device):
                repair = build(forward, probe)
            response = compute_response(repair)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model's code runs here, and may raise anything.
            log.debug("The gradient repair %s does not apply: %s", name, error)
            continue
        if response.gradient is not None and not any(
            compute_gradient_cosine(response, known) > MAX_DISTINCT_COSINE for known in responses
        ):
            repairs[name] = repair
            responses.append(response)
    return repairs


def reverse_gradient(forward: Forward) -> Forward:
    """Return `forward` with the sign of its gradient reversed."""
    return lambda x: forward(straight_through(x, -x))


def smooth_gradient(forward: Forward, amplitude: float, draw_count: int) -> Forward:
    """Return `forward` with its gradient averaged over `draw_count` points: the input, and fixed
    offsets from it of U(-`amplitude`, `amplitude`) per value."""

    def run_smoothed(x: Tensor) -> Tensor:
        offsets = RandomStream(("smooth",)).uniform(
            x[:1].expand(draw_count, -1, -1, -1), -amplitude, amplitude
        )
        offsets[0] = 0
        points = straight_through((x + offsets[:, None]).clamp(0, 1), x)
        logits = forward(points.flatten(0, 1)).unflatten(0, (draw_count, -1))
        return straight_through(logits[0], logits.mean(0))

    return run_smoothed


@dataclass(frozen=True)
class _StraightThrough:
    """Differentiates step functions and custom backward passes as the identity, and periodic terms
    as constants."""

    forward: Forward

    @classmethod
    def fit(cls, forward: Forward, probe: Tensor) -> Forward:
        return cls(forward)

    def __call__(self, x: Tensor) -> Tensor:
        return _patch_graph(self.forward(x))


@dataclass(frozen=True)
class _Bypass:
    """Differentiates the network from its first layer to its last, without the code around it.

    The code before the first layer, which may leave PyTorch, is differentiated as a resize followed
    by `channel_map`, which covers normalization and a change of the channel order.
    """

    forward: Forward
    channel_map: Tensor  # (C, channels of the first layer)
    uses_last_layer: bool

    @classmethod
    @torch.no_grad()
    def fit(cls, forward: Forward, probe: Tensor) -> Forward:
        with _LayerRecorder(lambda inputs: inputs) as recorder:
            logits = forward(probe.clone())
        if recorder.first_input is None or recorder.last_output is None:
            raise ValueError("it calls no convolution or linear layer")
        inputs = _view_as_images(recorder.first_input, probe)
        source, target = (
            (images - images.mean((2, 3), keepdim=True))[0].flatten(1).T.double()
            for images in (resize(probe, get_image_size(inputs)), inputs)
        )
        output = recorder.last_output
        # A saturated output has ties, so its own argmax may be another class.
        uses_last_layer = output.shape == logits.shape and bool(
            logits[0, output.argmax()] == logits.max()
        )
        return cls(forward, (source.pinverse() @ target).to(probe.dtype), uses_last_layer)

    def __call__(self, x: Tensor) -> Tensor:
        def connect(inputs: Tensor) -> Tensor:
            torch.set_grad_enabled(x.requires_grad)  # The model may have entered `no_grad`.
            resized = resize(x, get_image_size(_view_as_images(inputs, x)))
            mapped = torch.einsum("nchw,cd->ndhw", resized, self.channel_map)
            return straight_through(inputs, mapped.reshape(inputs.shape))

        with torch.set_grad_enabled(x.requires_grad), _LayerRecorder(connect) as recorder:
            logits = self.forward(x.detach())
        assert recorder.last_output is not None
        return _patch_graph(recorder.last_output if self.uses_last_layer else logits)


def _view_as_images(inputs: Tensor, pixels: Tensor) -> Tensor:
    """Undo the flattening in the input of a first layer that is linear."""
    return inputs if inputs.ndim == 4 else inputs.reshape(pixels.shape)


class _LayerRecorder(TorchFunctionMode):
    """Passes the first trained layer's input through `transform`, and keeps the last's output."""

    def __init__(self, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._transform = transform
        self.first_input: Tensor | None = None
        self.last_output: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").removesuffix(".default")
        # A fixed filter, such as a blur, has a plain tensor as its weight.
        if name not in LAYER_FUNCTIONS or len(args) < 2 or not isinstance(args[1], nn.Parameter):
            return func(*args, **(kwargs or {}))
        if self.first_input is None:
            self.first_input = args[0]
            args = self._transform(args[0]), *args[1:]
        output = func(*args, **(kwargs or {}))
        self.last_output = output.clone() if output.ndim == 2 else output  # It may change in place.
        return output


def _patch_graph(logits: Tensor) -> Tensor:
    """Hook the nodes of the autograd graph behind `logits` that mask a gradient."""
    stack: list[Any] = [logits.grad_fn]
    visited = set()
    while stack:
        if (node := stack.pop()) is None or node in visited:
            continue
        visited.add(node)
        stack += [parent for parent, _ in node.next_functions]
        name = node.name().partition("Backward")[0]
        if name in STEP_FUNCTIONS or isinstance(node, BackwardCFunction):
            node.register_hook(_pass_gradient)
        elif name in PERIODIC_FUNCTIONS:
            node.register_hook(lambda gradients, _: tuple(map(torch.zeros_like, gradients)))
    return logits


def _pass_gradient(input_gradients: Any, output_gradients: Any) -> Any:
    incoming = output_gradients[0]
    return tuple(
        incoming if gradient is not None and gradient.shape == incoming.shape else gradient
        for gradient in input_gradients
    )
