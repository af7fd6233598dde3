"""detector.json, which with the files that it names is all that screening needs. None is code."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

from pydantic import StrictBool, StrictFloat, StrictInt

from bench.common.digests import compute_file_digest
from bench.common.errors import ConfigError, CorruptRunError
from bench.storage.validation import (
    annotate_corruption,
    decode_json_object,
    validate_schema,
    verify_checksum,
)

DETECTOR_FORMAT = 1
DETECTOR_FILENAME = "detector.json"
MAX_FILE_BYTES = 64 * 2**20


class ClassifierEntry(TypedDict):
    name: str
    folder: str | None  # Of its copy. None if the classifier cannot be saved without code.
    identity: str
    output: NotRequired[str | None]
    crop_size: NotRequired[tuple[StrictInt, StrictInt] | None]


class HookEntry(TypedDict):
    layer: str
    reads_input: StrictBool
    channels_last: StrictBool


class DetectorEntry(TypedDict):
    kind: str
    code: str | None  # The digest of a user's detector class.
    settings: dict[str, Any]
    file: str
    weights: list[Any] | None
    calibration: list[StrictFloat]
    applications: dict[str, StrictInt]  # The k of least cost.
    threshold: NotRequired[StrictFloat]  # The default, if `Screen.save` wrote the file.


class DetectorFile(TypedDict):
    format: StrictInt
    classifier: ClassifierEntry
    class_names: list[str]
    seen_images: NotRequired[str]
    image_size: tuple[StrictInt, StrictInt]
    taps: list[HookEntry]
    detectors: list[tuple[str, DetectorEntry]]
    sha256: dict[str, str]  # By relative path.


def read_detector_file(directory: Path) -> dict[str, Any]:
    """Return the verified content of detector.json in `directory`, as a `DetectorFile`."""
    path = directory / DETECTOR_FILENAME
    if not path.is_file():
        raise ConfigError(
            f"{directory} holds no {DETECTOR_FILENAME}. "
            f"`spillover detect out={directory}` or `Screen.save` writes one."
        )
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise CorruptRunError(f"{path} has {size} bytes; the maximum is {MAX_FILE_BYTES}.")
    with annotate_corruption(path, "Run `spillover detect` again to write it."):
        document = decode_json_object(path.read_bytes())
        if document.get("format") in (DETECTOR_FORMAT, None):
            verify_checksum(document)
            validate_schema(document, DetectorFile)
    if document["format"] != DETECTOR_FORMAT:
        raise CorruptRunError(
            f"{path} has format {document['format']!r}, "
            f"but this release reads format {DETECTOR_FORMAT}."
        )
    return document


def verify_detector_asset(directory: Path, detector_file: dict[str, Any], name: str) -> Path:
    """Return the path of the file `name` in `directory`, if `detector_file` has its digest."""
    path = directory / name
    is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
    expected_digest = detector_file["sha256"].get(name)
    if not is_inside or not path.is_file() or compute_file_digest(path) != expected_digest:
        raise CorruptRunError(
            f"{path} is missing, or does not match its digest in {DETECTOR_FILENAME}."
        )
    return path
