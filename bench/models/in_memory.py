"""Copy and identify a model or component that the caller passed as a Python object."""

import hashlib
from typing import Any

import numpy as np
from torch import Tensor, nn

from attacks.core.callables import CallableModel, to_module
from attacks.core.modules import copy_frozen, to_byte_array
from attacks.core.reachability import iter_reachable


def copy_model(model: Any) -> tuple[nn.Module, str]:
    """Return a private module for the caller's `model`, and a digest of its code and state."""
    network = to_module(model)
    if isinstance(network, CallableModel):
        return network, compute_object_digest(model)
    network = copy_frozen(network)
    return network, compute_object_digest(network)


def compute_object_digest(root: Any) -> str:
    """Return a SHA-256 of the bytecode and the values that are reachable from `root`.

    It changes when a notebook cell redefines a class or a global that its `forward` reads, so that
    no stale result is reused.
    """
    digest = hashlib.sha256()
    for value in iter_reachable(root, {}):
        if isinstance(value, Tensor):
            digest.update(str(value.shape).encode() + to_byte_array(value).tobytes())
        elif isinstance(value, np.ndarray):
            digest.update(str(value.shape).encode() + value.tobytes())
        elif isinstance(value, bytes | str | int | float | None):
            digest.update(repr(value).encode())
        else:
            digest.update(type(value).__qualname__.encode())
    return digest.hexdigest()
