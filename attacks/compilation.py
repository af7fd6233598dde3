"""Compile the gradient of a chunk: the forward pass, the objective and the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attacks.core.rows import Rows
from attacks.engine import RowFunction, differentiate_score
from bench.common.errors import ConfigError


class CompiledGradient:
    """`differentiate_score` for `score`, as one graph per shape.

    Args:
        graphs: The compiled functions. They outlive the batch, and attacks may share them.
        key: Identifies `score` in `graphs`.
    """

    def __init__(self, score: RowFunction, graphs: dict[Any, RowFunction], key: object) -> None:
        self._score = score
        self._graphs = graphs
        self._key = key
        self._seen_shapes: set[torch.Size] = set()

    def __call__(self, rows: Tensor, context: Tensor, _: Rows) -> Tensor:
        rows, context = rows.detach().contiguous(), context.contiguous()
        if rows.shape[1:] not in self._seen_shapes:
            self._seen_shapes.add(rows.shape[1:])
            # The surrogate tests and records a new size in Python, which a graph does not repeat.
            self._score(rows[:1], context[:1])
        key = self._key, rows.shape, rows.dtype
        if key not in self._graphs:
            graph = trace_gradient(self._score, rows, context)
            mode = "reduce-overhead" if rows.is_cuda else None  # With CUDA graphs.
            self._graphs[key] = torch.compile(graph, fullgraph=True, dynamic=False, mode=mode)
        with torch.no_grad():
            return self._graphs[key](rows, context).clone()  # A CUDA graph reuses its output.


def trace_gradient(score: RowFunction, rows: Tensor, context: Tensor) -> Callable[..., Tensor]:
    """Return the operators of `differentiate_score` as a graph, for inputs of these shapes.

    Tracing at the dispatcher includes hooks, function modes and the backward pass, at each of
    which `torch.compile` alone would break the graph.
    """
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

    try:
        return make_fx(lambda x, y: differentiate_score(score, x, y))(rows, context)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ConfigError(
            "compile=true needs a model and an objective that do not branch on the values of a "
            f"tensor. Set compile=false. Tracing failed with: {str(error).splitlines()[0]}"
        ) from error
