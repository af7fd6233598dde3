"""The attack stage: compute the adversarial images that the store lacks for a grid of cells."""

import math
from contextlib import closing
from functools import partial
from typing import Any

import torch
from attacks.surrogates.cache import SurrogateCache

from bench.models.classifier import Classifier
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.image_cache import CellImageCache
from bench.pipeline.progress import create_progress_bar
from bench.storage.files import compute_content_key
from bench.storage.store import RunStore


class SourceLoader:
    """Keeps one source at a time on `device`, with the optimized copies that its cells share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._source: Classifier | None = None
        self._surrogate_cache = SurrogateCache()

    def load_source(self, source: Classifier) -> SurrogateCache:
        """Move `source` to the device in place of the previous one, and return its cache."""
        if source is not self._source:
            self.close()
            self._source = source.to(self._device)
        return self._surrogate_cache

    def close(self) -> None:
        """Move the current source to the CPU, and free its optimized copies."""
        if self._source is not None:
            self._source.cpu()
        self._source, self._surrogate_cache = None, SurrogateCache()


def run_attack_stage(
    caches: list[CellImageCache],
    store: RunStore,
    distributed: DistributedContext,
    batch_size: int | None,
    manifest: dict[str, Any],
) -> None:
    """Attack and store the missing images of each of `caches`. All ranks must call this.

    Args:
        batch_size: Images per batch, or None for each cell's default.
        manifest: The content of run.json. Each new image's metadata refers to it by key.
    """
    run_key = compute_content_key(manifest)
    store.add("runs", run_key, manifest)
    for cache in caches:
        cache.create_partners()  # Admix without partners must fail now, not hours into the grid.
        cache.find_stored_images(distributed)

    def attack_cell(cell_number: int, cache: CellImageCache) -> None:
        # Lightning is slow to import, and a finished run does not need it.
        from bench.pipeline.attack_module import AttackModule
        from bench.pipeline.trainer import run_predict_loop
        from bench.pipeline.writers import AdversarialImageWriter

        def advance_progress(image_count: int) -> None:
            bar.update(cell.attack.gradients * image_count)

        cell, planned_count = cache.cell, len(cache.missing)
        bar.set_description(f"craft {cell_number}/{len(caches)} {cell.title}", refresh=False)
        cache.find_stored_images(distributed, holds_lock=True)
        missing = cache.missing
        advance_progress(planned_count - len(missing))  # A concurrent run has stored these.
        samples = [cache.inputs.samples[index] for index in missing]
        images_per_rank = math.ceil(len(samples) / distributed.world_size) or 1
        run_predict_loop(
            AttackModule(cache, missing, loader.load_source(cell.source)),
            AdversarialImageWriter(cache, run_key),
            samples,
            batch_size or min(cell.batch_size, images_per_rank),
            distributed,
            advance_progress,
        )
        local_metadata = {
            index: cache.metadata[index] for index in missing if cache.metadata[index]
        }
        for index, metadata in distributed.all_gather_dict(local_metadata).items():
            cache.metadata[index] = metadata

    tasks = [
        (cache.cell.key, partial(attack_cell, cell_number, cache))
        for cell_number, cache in enumerate(caches, 1)
        if cache.missing
    ]
    # The bar counts gradients, so that its remaining time is that of the whole grid.
    gradient_count = sum(len(cache.missing) * cache.cell.attack.gradients for cache in caches)
    with (
        closing(SourceLoader(distributed.device)) as loader,
        create_progress_bar("craft", gradient_count, unit="grad") as bar,
    ):
        distributed.run_with_locks(store, tasks)
