"""Read the example images that a run stores with its records, so a report needs no dataset."""

import io
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from bench.common.errors import CorruptRunError
from bench.results.runs import RunRecord
from bench.storage.arrays import read_arrays
from bench.storage.layout import EXAMPLE_VIEWS, MAX_EXAMPLE_COUNT, get_array_path

log = logging.getLogger(__name__)


class Example(NamedTuple):
    caption: str
    pngs: dict[str, bytes]  # By the names in EXAMPLE_VIEWS.
    class_names: dict[str, str]  # The predictions, likewise. Earlier releases stored none.


def read_examples(runs: Sequence[RunRecord]) -> Iterator[Example]:
    """Yield examples of `runs`, each of a different clean image. An unreadable one is skipped
    with a warning."""
    # The runs of a study begin with the same images, so they take turns.
    entries = [
        ((index - run_index) % len(runs) != 0, index, run.directory, entry)
        for run_index, run in enumerate(runs)
        for index, entry in enumerate(run.manifest.get("examples", ()))
        if entry["key"].isalnum()
    ]
    clean_images: set[bytes] = set()
    for *_, directory, entry in sorted(entries, key=lambda item: item[:2]):
        if len(clean_images) == MAX_EXAMPLE_COUNT:
            return
        try:
            arrays = read_arrays(directory / get_array_path("examples", entry["key"]))
        except (CorruptRunError, OSError) as error:
            log.warning("Skipping an example image: %s", error)
            continue
        if arrays["clean"].tobytes() in clean_images:
            continue
        clean_images.add(arrays["clean"].tobytes())
        pngs = {}
        for view in EXAMPLE_VIEWS:
            buffer = io.BytesIO()
            Image.fromarray(arrays[view]).save(buffer, "PNG")
            pngs[view] = buffer.getvalue()
        yield Example(entry["caption"], pngs, entry.get("class_names", {}))
