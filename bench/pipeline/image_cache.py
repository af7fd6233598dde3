"""A cell's adversarial images and their metadata in the run store."""

import io
import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from attacks import Partners
from bench.common.digests import compute_file_digest
from bench.common.errors import CorruptRunError
from bench.models.channels import to_attack_pixels
from bench.pipeline.cells import Cell
from bench.pipeline.distributed import DistributedContext
from bench.results.records import AdversarialImageMetadata
from bench.storage.files import compute_content_key
from bench.storage.layout import sanitize_filename
from bench.storage.store import RunStore
from datamodules.image_io import read_image, to_pil_image
from datamodules.samples import Sample

METADATA_TABLE = "crafted"


class CleanImages(Protocol):
    """The images that a cell attacks."""

    @property
    def samples(self) -> list[Sample]: ...

    @property
    def png_names(self) -> list[str]:
        """The file name of each sample's adversarial image."""


class DirectoryScan(NamedTuple):
    """What one of a cell's image directories holds under the file names of this run."""

    name: str
    metadata: dict[int, AdversarialImageMetadata]  # By sample index.
    has_conflict: bool  # A file is the stored result of another image, label or target.


class CellImageCache:
    """The adversarial images of `cell` in `store`, addressed by index in `inputs.samples`.

    `labels` and `targets` are class indices of the cell's source model.
    """

    def __init__(
        self,
        store: RunStore,
        cell: Cell,
        inputs: CleanImages,
        labels: list[int],
        targets: list[int] | None = None,
    ) -> None:
        self.cell = cell
        self.inputs = inputs
        self.labels = labels
        self.targets = targets if cell.attack.targeted else None
        self._store = store
        self.directory = self._choose_new_directory([])
        self.metadata: list[AdversarialImageMetadata | None] = [None] * len(labels)

    @property
    def missing(self) -> list[int]:
        """The indices of the samples without a stored adversarial image."""
        return [index for index, metadata in enumerate(self.metadata) if metadata is None]

    def find_stored_images(self, distributed: DistributedContext, holds_lock: bool = False) -> None:
        """Choose the image directory, and load the metadata of the valid images in it.

        With `holds_lock`, valid images in the cell's other directories are copied into it.
        """
        if distributed.is_global_zero:
            table = self._store.get_table(METADATA_TABLE, self.cell.key, refresh=True)
            # Matched by key, so that renaming a model or an attack invalidates no image.
            paths = sorted(self._store.output_directory.glob(f"images/*_{self.cell.key}"))
            scans = [self._scan_directory(path, table) for path in paths]
            selected = max(
                (scan for scan in scans if not scan.has_conflict),
                key=lambda scan: len(scan.metadata),
                default=DirectoryScan(self._choose_new_directory(scans), {}, has_conflict=False),
            )
            self.directory = selected.name
            self.metadata = [selected.metadata.get(index) for index in range(len(self.labels))]
            if holds_lock:
                self._copy_missing_images(scans)
        self.directory, self.metadata = distributed.broadcast((self.directory, self.metadata))

    def file(self, index: int) -> str:
        """Return the path of the adversarial image `index`, relative to the run directory."""
        return f"{self.directory}/{self.inputs.png_names[index]}"

    def list_samples(self) -> list[Sample]:
        """Return the stored adversarial images as samples, without the missing ones."""
        return [
            Sample(
                self.file(index),
                self._store.output_directory / self.file(index),
                metadata.sha256,
                clean.size,
                original=clean,
            )
            for index, (metadata, clean) in enumerate(
                zip(self.metadata, self.inputs.samples, strict=True)
            )
            if metadata
        ]

    def create_partners(self) -> Partners | None:
        """Return the clean images as mixing partners, or None if the attack needs none."""
        if not self.cell.attack.needs_partners:
            return None
        samples, channel_count = self.inputs.samples, self.cell.source.channel_count
        return Partners(self.labels, lambda i: to_attack_pixels(samples[i].read(), channel_count))

    def write_image(self, index: int, image: Tensor) -> tuple[str, Tensor]:
        """Call `write_png` for the sample `index`. The file is valid only after `record`."""
        return write_png(self._store, self.file(index), image)

    def record(self, metadata_by_index: dict[int, AdversarialImageMetadata]) -> None:
        """Store the metadata of written images, in one atomic write."""
        entries = {
            self._compute_entry_key(index, metadata.sha256): asdict(metadata)
            for index, metadata in metadata_by_index.items()
        }
        self._store.add(METADATA_TABLE, self.cell.key, entries)
        for index, metadata in metadata_by_index.items():
            self.metadata[index] = metadata

    def _scan_directory(self, directory: Path, table: dict[str, Any]) -> DirectoryScan:
        stored_digests = {entry["sha256"] for entry in table.values()}
        metadata, has_conflict = {}, False
        for index, name in enumerate(self.inputs.png_names):
            if (directory / name).is_file():
                digest = compute_file_digest(directory / name)
                if entry := table.get(self._compute_entry_key(index, digest)):
                    metadata[index] = AdversarialImageMetadata(**entry)
                else:  # A file without any entry is corrupt or incomplete, and is recomputed.
                    has_conflict |= digest in stored_digests
        return DirectoryScan(f"images/{directory.name}", metadata, has_conflict)

    def _choose_new_directory(self, scans: list[DirectoryScan]) -> str:
        title, existing_names = sanitize_filename(self.cell.title), {scan.name for scan in scans}
        names = (
            f"images/{title}{f'-{number}' if number > 1 else ''}_{self.cell.key}"
            for number in itertools.count(len(scans) + 1)
        )
        return next(name for name in names if name not in existing_names)

    def _copy_missing_images(self, scans: list[DirectoryScan]) -> None:
        for scan in scans:
            for index in scan.metadata.keys() & self.missing:
                source = self._store.output_directory / scan.name / self.inputs.png_names[index]
                self._store.write(self.file(index), source.read_bytes())
                self.metadata[index] = scan.metadata[index]

    def _compute_entry_key(self, index: int, stored_sha256: str) -> str:
        # Includes the stored file's digest, so that a modified or corrupt file has no entry.
        name, sample = self.inputs.png_names[index], self.inputs.samples[index]
        target = [self.targets[index]] if self.targets else []
        return compute_content_key([name, sample.id, self.labels[index], stored_sha256, *target])


def write_png(store: RunStore, name: str, image: Tensor) -> tuple[str, Tensor]:
    """Store the uint8 (3, H, W) `image` as `name`. Return the file's digest and decoded pixels."""
    buffer = io.BytesIO()
    # Perturbed images hardly compress, so a higher compress_level only costs time.
    to_pil_image(image).save(buffer, "PNG", compress_level=1)
    store.write(name, buffer.getvalue())
    path = store.output_directory / name
    if not np.array_equal(stored := read_image(path), image):
        raise CorruptRunError(f"{path} does not decode to the pixels that were written to it.")
    return compute_file_digest(path), stored
