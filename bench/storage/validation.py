"""Checks of stored files. Each failure is a CorruptRunError."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bench.common.errors import CorruptRunError
from bench.storage.files import compute_content_key


@contextmanager
def annotate_corruption(path: Path, remedy: str) -> Iterator[None]:
    """Add `path` and the sentence `remedy` to a CorruptRunError that the block raises."""
    try:
        yield
    except CorruptRunError as error:
        raise CorruptRunError(f"{path} is damaged or edited. {error} {remedy}") from error


def decode_json_object(content: bytes) -> dict[str, Any]:
    """Return the JSON object in `content`."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CorruptRunError(f"Invalid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise CorruptRunError(f"Expected a JSON object, got {type(document).__name__}.")
    return document


def verify_checksum(document: dict[str, Any]) -> None:
    """Remove the key `check` from `document`, and compare it with the key of the remainder."""
    if document.pop("check", None) != compute_content_key(document):
        raise CorruptRunError("Its content does not match the checksum in `check`.")


def validate_schema(document: dict[str, Any], schema: type) -> None:
    """Check `document` against the TypedDict `schema`, which need not list all of its keys.

    Pydantic's converted copy is discarded, because content keys depend on the exact values.
    """
    try:
        TypeAdapter(schema).validate_python(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise CorruptRunError(f"Invalid `{location}`: {first_error['msg']}.") from error
