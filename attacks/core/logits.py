"""Recover the logits of a model whose output is probabilities or log-probabilities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.common.errors import ConfigError

LOGITS, LOG_PROBABILITIES, PROBABILITIES = "logits", "log-probabilities", "probabilities"
OUTPUT_KINDS = (LOGITS, LOG_PROBABILITIES, PROBABILITIES)
NORMALIZATION_TOLERANCE = 1e-4
# By name, which is the same in torch, Tensor, torch.nn.functional and torch.special.
ACTIVATIONS = {"softmax", "log_softmax", "sigmoid", "log_sigmoid"}
CONVERSIONS = {"log", "exp"}  # Between probabilities and log-probabilities.
RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "select", "getitem"}

Forward = Callable[[Tensor], Tensor]


def infer_output_kind(forward: Forward, pixels: Tensor) -> tuple[Tensor, str]:
    """Return the (N, classes) output of `forward(pixels)` and its entry of `OUTPUT_KINDS`."""
    output, activation_input = _run_with_recorder(forward, pixels)
    if output.ndim != 2 or output.shape[1] < 2:
        raise ConfigError(
            "The model must return (N, classes) logits of two or more classes, "
            f"not {tuple(output.shape)}."
        )
    return output, _classify_output(output, activation_input)


def infer_adapted_output_kind(forward: Forward, pixels: Tensor) -> tuple[Tensor, str]:
    """As `infer_output_kind`, for a `forward` that reshapes its scores or returns one per image."""
    output, activation_input = _run_with_recorder(forward, pixels, follows_reshapes=True)
    return output, _classify_output(output, activation_input)


def compute_logits(forward: Forward, pixels: Tensor, output_kind: str) -> Tensor:
    """Return the (N, classes) logits behind `forward(pixels)`, which is of `output_kind`.

    They are the input of the final activation, since its output underflows on a confident model.
    Without such an activation, as in a mean of softmaxes, they are the log-probabilities.
    """
    if output_kind == LOGITS:
        return forward(pixels)
    return _recover_logits(*_run_with_recorder(forward, pixels), output_kind)


def compute_adapted_logits(forward: Forward, pixels: Tensor, output_kind: str) -> Tensor:
    """As `compute_logits`, for a `forward` that reshapes its scores or returns one per image.

    One logit z becomes (-z / 2, z / 2), whose softmax is (1 - sigmoid(z), sigmoid(z)).
    """
    if output_kind == LOGITS:
        logits = forward(pixels)
    else:
        output, activation_input = _run_with_recorder(forward, pixels, follows_reshapes=True)
        logits = _recover_logits(output, activation_input, output_kind)
    return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits


def _classify_output(output: Tensor, activation_input: Tensor | None) -> str:
    values, has_activation = output.double(), activation_input is not None
    if (values >= 0).all() and (has_activation or _sums_to_one(values)):
        return PROBABILITIES
    if (values <= 0).all() and (has_activation or _sums_to_one(values.exp())):
        return LOG_PROBABILITIES
    return LOGITS


def _recover_logits(output: Tensor, activation_input: Tensor | None, output_kind: str) -> Tensor:
    if activation_input is not None:
        return activation_input
    if output.shape[1] == 1:
        probability = output.double() if output_kind == PROBABILITIES else output.double().exp()
        return probability.logit(torch.finfo(torch.float64).eps).to(output.dtype)
    if output_kind == LOG_PROBABILITIES:
        return output
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    return output.clamp(min=torch.finfo(output.dtype).tiny).log()


def _run_with_recorder(
    forward: Forward, pixels: Tensor, follows_reshapes: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the output, and the input of the activation that produced it if there is one."""
    with _ActivationRecorder(follows_reshapes) as recorder:
        output = forward(pixels)
    # This also rejects an fx proxy, so tracing cannot bake in the fallback of `compute_logits`.
    if not isinstance(output, Tensor):
        raise ConfigError(f"The model must return a tensor of logits, not {type(output)}.")
    return output, recorder.find_input(output)


def _sums_to_one(values: Tensor) -> bool:
    errors = (values.sum(1) - 1).abs()
    return values.shape[1] > 1 and bool((errors <= NORMALIZATION_TOLERANCE).all())


class _ActivationRecorder(TorchFunctionMode):
    """Records the input of each activation on a matrix, by the identity of its output."""

    def __init__(self, follows_reshapes: bool) -> None:
        super().__init__()
        self._follows_reshapes = follows_reshapes
        self._calls: list[tuple[Tensor, Tensor]] = []

    def find_input(self, output: Tensor) -> Tensor | None:
        return next((source for result, source in self._calls if result is output), None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # An exported graph calls ATen overloads, such as `_softmax.default`.
        name = getattr(func, "__name__", "").removeprefix("special_").partition(".")[0].strip("_")
        is_tracked = name in ACTIVATIONS | CONVERSIONS or (
            self._follows_reshapes and name in RESHAPES
        )
        if is_tracked and isinstance(result, Tensor) and self._can_hold_scores(result):
            argument = args[0] if args else kwargs.get("input", kwargs.get("self"))
            # Chains such as log(softmax(x)) and softmax(softmax(x)) resolve to x.
            if (source := self.find_input(argument)) is not None:
                if source.numel() == result.numel():
                    self._calls.append((result, source.reshape(result.shape)))
            elif name in ACTIVATIONS and argument is not result:  # In place, the input is lost.
                self._calls.append((result, argument))
        return result

    def _can_hold_scores(self, result: Tensor) -> bool:
        return result.squeeze().ndim <= 2 if self._follows_reshapes else result.ndim == 2
