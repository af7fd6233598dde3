"""Read a .npy file that contains a pickled dict of arrays, without executing code.

The pickle builds inert placeholders, never NumPy objects: their __setstate__ trusts its input.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Placeholder:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 writes bytes.
            return lambda text, _: text
        is_numpy = module.partition(".")[0] == "numpy"
        if is_numpy and name in ("_reconstruct", "ndarray", "dtype", "scalar"):
            return _Placeholder
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed.")


def read_npy(path: Path) -> dict[str, Tensor]:
    """Return the float arrays in `path`, {operation: {field: array}}, by "operation/field"."""
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        (operations,) = _RestrictedUnpickler(file, encoding="latin1").load().state[-1]
    tensors = {}
    for operation, arrays in operations.items():
        for field, array in arrays.items():
            if not hasattr(array, "state"):
                continue
            _, shape, dtype, is_fortran, data = array.state
            if dtype.arguments[0] in ("f4", "f8"):
                data = data.encode("latin1") if isinstance(data, str) else data
                values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
                values = values.reshape(shape, order="F" if is_fortran else "C")
                tensors[f"{operation}/{field}"] = torch.from_numpy(values.astype("f4", order="C"))
    return tensors
