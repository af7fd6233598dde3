"""Build detector.json, and store the copy of the classifier that it names."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from attacks.core.images import Size
from bench.common.digests import compute_file_digest
from bench.models.classifier import Classifier, compute_identity
from bench.models.hooks import ActivationHook
from bench.models.saving import can_save, serialize_classifier
from bench.models.seen_images import SeenImages
from bench.storage.detector_file import DETECTOR_FORMAT
from bench.storage.files import compute_content_key, compute_sha256, to_bytes
from bench.storage.history import differs_from_file

FileWriter = Callable[[str, bytes], None]  # Takes a relative path and its content.


@dataclass(frozen=True)
class ScreenContext:
    """What detectors were fitted to, and all entries of a detector.json share."""

    model: Classifier
    class_names: list[str]
    image_size: Size
    hooks: Sequence[ActivationHook]
    seen_images: SeenImages


def encode_detector_file(
    context: ScreenContext, entries: dict[str, Any], directory: Path, write_file: FileWriter
) -> str:
    """Store a copy of the classifier of `context` in `directory` through `write_file`, and return
    the content of detector.json with the detectors' `entries` by name."""
    model = context.model
    files, classifier_directory = [entry["file"] for entry in entries.values()], None
    if can_save(model):
        classifier_directory, classifier_files = _store_classifier(model, directory, write_file)
        files += classifier_files
    content = {
        "format": DETECTOR_FORMAT,
        "classifier": {
            "name": model.name,
            "folder": classifier_directory,
            "identity": compute_identity(model),
            "output": model.facts.get("output"),
            "crop_size": model.crop_size,
        },
        "class_names": context.class_names,
        "seen_images": context.seen_images.encoded,
        "image_size": context.image_size,
        "taps": [asdict(hook) for hook in context.hooks],
        "detectors": list(entries.items()),
        "sha256": {name: compute_file_digest(directory / name) for name in files},
    }
    return json.dumps(content | {"check": compute_content_key(content)})


def _store_classifier(
    model: Classifier, directory: Path, write_file: FileWriter
) -> tuple[str, list[str]]:
    """Write `model` to `directory`, and return the relative paths of its subdirectory and files."""
    subdirectory = f"classifiers/{model.key}"
    files = {name: to_bytes(content) for name, content in serialize_classifier(model).items()}
    # An earlier detector.json still needs its copy, whose class names or metadata may differ.
    if any(
        differs_from_file(directory / subdirectory / name, content)
        for name, content in files.items()
    ):
        subdirectory += f"_{compute_sha256(b''.join(files.values()))[:8]}"
    for name, content in files.items():
        write_file(f"{subdirectory}/{name}", content)
    return subdirectory, [f"{subdirectory}/{name}" for name in files]
