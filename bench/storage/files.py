"""Content keys and atomic writes."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any


def compute_content_key(value: Any) -> str:
    """Return the first 80 bits of the SHA-256 of the JSON `value`, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 of `content`, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def to_bytes(content: bytes | str) -> bytes:
    """Return `content` as UTF-8, restoring the bytes of file names that are not UTF-8."""
    return content.encode(errors="surrogateescape") if isinstance(content, str) else content


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content` to `path`. A reader sees either the old file or the complete new one."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(to_bytes(content))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
