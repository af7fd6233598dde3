"""The schema and the readers of run.json. The schema lists the keys that readers rely on."""

from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, StrictFloat, StrictInt

from bench.common.errors import CorruptRunError, SpilloverError
from bench.storage.layout import MANIFEST_FILENAME
from bench.storage.migrations import migrate_manifest
from bench.storage.validation import decode_json_object, validate_schema, verify_checksum


class DataEntry(TypedDict):
    images: Annotated[StrictInt, Field(gt=0)]
    key: str


class ModelEntry(TypedDict):
    name: str
    key: str


class CellEntry(TypedDict):
    source: str
    attack: str
    sweep: str
    settings: dict[str, Any]


class ExampleEntry(TypedDict):
    caption: str
    key: str
    class_names: NotRequired[dict[str, str]]  # The predictions, by view.


class EvaluationEntry(TypedDict):
    model: str
    key: str
    sources: list[str]


class Manifest(TypedDict):
    """The run.json of any job."""

    config: dict[str, Any]
    records: dict[str, str]  # The SHA-256 of each record file.
    plots: list[str]
    caveats: dict[str, StrictInt]
    not_run: dict[str, str]  # The reason, by model name.


class BenchmarkManifest(Manifest):
    """The run.json of `transfer` or `score`."""

    versions: dict[str, str]
    hardware: str
    data: DataEntry
    models: list[ModelEntry]
    cells: list[CellEntry]
    examples: list[ExampleEntry]
    gradient_flags: NotRequired[dict[str, list[str]]]  # By source. Release 0.6.0 lacks it.


class DetectManifest(BenchmarkManifest):
    """The run.json of `detect`."""

    adaptive_eps: StrictFloat | str


class EvaluateManifest(BenchmarkManifest):
    """The run.json of `evaluate`."""

    evaluations: list[EvaluationEntry]


def decode_manifest(content: bytes, directory: Path, schema: type = Manifest) -> dict[str, Any]:
    """Return the run.json `content` of the run directory `directory`, in the current format.

    Raises:
        CorruptRunError: It does not match its checksum, if it has one, or the TypedDict `schema`.
    """
    manifest = decode_json_object(content)
    if "check" in manifest:
        verify_checksum(manifest)
    return _migrate_and_validate(manifest, directory, schema)


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the run.json in `directory` as a `Manifest`, or {} if it is missing or invalid.

    The checksum is ignored, so that an edited file still identifies the outputs of its run.
    """
    try:
        manifest = decode_json_object((directory / MANIFEST_FILENAME).read_bytes())
        return _migrate_and_validate(manifest, directory, Manifest)
    except (OSError, SpilloverError):
        return {}


def _migrate_and_validate(
    manifest: dict[str, Any], directory: Path, schema: type
) -> dict[str, Any]:
    try:
        manifest = migrate_manifest(manifest, directory)
    except SpilloverError:  # About detector.json, which a migration reads.
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise CorruptRunError(f"It has no known format: {error!r}.") from error
    validate_schema(manifest, schema)
    return manifest
