"""References to the Python objects that a caller passes as models, data or components.

A config holds only plain values, so that it can be validated, hashed and written to run.json. Each
object is replaced by a string such as `python:ResNet`, which resolves for the duration of the call.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bench.common.errors import ConfigError

PREFIX = "python:"
_objects: ContextVar[dict[str, Any]] = ContextVar("objects")


@contextmanager
def object_scope() -> Iterator[dict[str, Any]]:
    """Yield the registered objects by reference. Those added in the block are released on exit."""
    token = _objects.set(objects := dict(_objects.get({})))
    try:
        yield objects
    finally:
        _objects.reset(token)


def register_object(value: Any, name: str | None = None) -> str:
    """Return the reference to `value` in the current `object_scope`."""
    objects = _objects.get()
    base = reference = PREFIX + (name or getattr(value, "__name__", type(value).__name__)).strip(
        "<>"
    )
    number = 1
    while objects.setdefault(reference, value) is not value:
        number += 1
        reference = f"{base}_{number}"
    return reference


def to_plain_value(value: Any) -> Any:
    """Return `value` as nested lists, dicts and scalars, with a reference for each callable."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return register_object(value)
    if isinstance(value, Mapping):
        return {key: to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_plain_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def is_object_reference(text: object) -> bool:
    return isinstance(text, str) and text.startswith(PREFIX)


def resolve_object(reference: str) -> Any:
    """Return the object that `register_object` returned `reference` for."""
    if reference not in _objects.get({}):
        raise ConfigError(f"{reference} was a Python object. Pass that object again from Python.")
    return _objects.get()[reference]
