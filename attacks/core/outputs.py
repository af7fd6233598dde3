"""Select the class scores in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.common.errors import ConfigError

OutputKey = str | int  # A name or an index in a model's outputs.
# In order of preference.
SCORE_NAMES = ("logits", "logit", "scores", "probabilities", "probs", "output", "out")


def extract_scores(output: Any, pixels: Tensor, key: OutputKey | None = None) -> Tensor:
    """Return the (N, K) scores in `output`, a model's result for the (N, C, H, W) `pixels`.

    Of several outputs, they are the entry `key`, the entry with a name such as "logits", or the
    first entry of a tuple that has such a shape.
    """
    selected = _select_output(output, pixels, key)
    scores = _to_matrix(selected, pixels)
    if scores is None:
        raise ConfigError(
            f"The model must return floating-point scores of shape ({len(pixels)}, classes) for "
            f"an input of shape {tuple(pixels.shape)}, not {_describe_value(selected)}."
        )
    return scores


def _select_output(output: Any, pixels: Tensor, key: OutputKey | None) -> Any:
    entries = _list_entries(output)
    if key is not None:
        if key not in entries:
            raise ConfigError(f"output_key={key!r} is none of the model's outputs {[*entries]}.")
        return entries[key]
    if name := next((name for name in SCORE_NAMES if entries.get(name) is not None), None):
        return _select_output(entries[name], pixels, None)
    names = [name for name, value in entries.items() if _to_matrix(value, pixels) is not None]
    if len(names) > 1 and not isinstance(output, tuple | list):
        raise ConfigError(
            f"The model's outputs {names} could each be its class scores. Name one of them "
            '"logits", or set output_key in the model entry.'
        )
    # A vector beside a matrix is a loss or a confidence.
    return max((entries[name] for name in names), key=lambda value: value.ndim > 1, default=output)


def _list_entries(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return {} if isinstance(output, Tensor | np.ndarray) else getattr(output, "__dict__", {})


def _to_matrix(value: Any, pixels: Tensor) -> Tensor | None:
    """Return `value` with one row per image, or None if it cannot hold class scores."""
    if isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
        value = torch.from_numpy(np.array(value)).to(pixels)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    if value.ndim < 2 and len(pixels) == 1:  # The batch axis may be squeezed.
        return value.reshape(1, -1)
    # SVD fusion doubles the batch within the model.
    has_batch_axis = value.ndim > 0 and len(value) in (len(pixels), 2 * len(pixels))
    if not has_batch_axis or sum(length > 1 for length in value.shape[1:]) > 1:
        return None
    return value if value.ndim == 2 else value.reshape(len(value), -1)


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a value of type {type(value).__name__}"
