"""Count the operators that an attack dispatches outside the model. Each is a kernel on a GPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class TrivialModel(nn.Module):
    """A classifier of negligible cost, with one logit per channel."""

    def __init__(self) -> None:
        super().__init__()
        self.feature = nn.Identity()  # A layer for SVD fusion and feature attacks.

    def forward(self, pixels: Tensor) -> Tensor:
        return self.feature(pixels).sum(3).sum(2) / pixels.shape[2:].numel()


class _OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def count_operators(function: Callable[[], object]) -> int:
    """Return the number of operators, other than views, that `function` dispatches."""
    with _OperatorCounter() as counter:
        function()
    return counter.count
