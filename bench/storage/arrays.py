"""Named arrays as .npz files, which contain no code and have their own checksums."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from bench.common.arrays import Array
from bench.common.errors import CorruptRunError

Arrays = dict[str, Array]

MAX_UNCOMPRESSED_BYTES = 32 * 2**30


def to_npz(arrays: Arrays, compress: bool) -> bytes:
    """Return `arrays` as the content of an .npz file, deflated if `compress` is true."""
    file = io.BytesIO()
    save: Any = np.savez_compressed if compress else np.savez
    save(file, **arrays)
    return file.getvalue()


def read_arrays(path: Path) -> Arrays:
    """Return the arrays of the .npz file `path`, or raise CorruptRunError if it is invalid."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_UNCOMPRESSED_BYTES:
            raise CorruptRunError(
                f"it has {size} uncompressed bytes; the maximum is {MAX_UNCOMPRESSED_BYTES}"
            )
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise CorruptRunError(f"{path} is damaged: {error}.") from error
