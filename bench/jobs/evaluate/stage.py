"""The attack stage of `evaluate`: compute the results that the store lacks."""

import math
from functools import partial
from typing import TYPE_CHECKING

from attacks.core.chunks import get_max_chunk_size
from bench.jobs.evaluate.cache import EvaluationCache
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.progress import create_progress_bar
from bench.storage.store import RunStore

if TYPE_CHECKING:
    from bench.jobs.evaluate.module import EvaluationOutput
    from datamodules.predict import Batch

CHUNKS_PER_BATCH = 8  # Chunks stay full as images are broken. An interruption loses one batch.


def run_evaluation_stage(
    caches: list[EvaluationCache], store: RunStore, distributed: DistributedContext
) -> None:
    """Attack and store the missing images of each of `caches`. All ranks must call this."""
    for cache in caches:
        cache.load_entries(distributed)
    tasks = [
        (cache.evaluation.key, partial(_evaluate_missing, cache, distributed))
        for cache in caches
        if cache.missing
    ]
    distributed.run_with_locks(store, tasks)


def _evaluate_missing(cache: EvaluationCache, distributed: DistributedContext) -> None:
    # Lightning is slow to import, and a finished run does not need it.
    from bench.jobs.evaluate.module import EvaluationModule
    from bench.pipeline.trainer import run_predict_loop
    from bench.pipeline.writers import BatchWriter

    def store_batch(batch: "Batch", output: "EvaluationOutput") -> None:
        cache.write_batch([missing[index] for index in batch.indices], output)

    cache.load_entries(distributed)  # A concurrent run may have stored some.
    config, model, missing = cache.evaluation.config, cache.evaluation.model, cache.missing
    # Not from free memory: ranks shard whole batches, so all must plan the same ones.
    chunk_size = config.chunk_size or get_max_chunk_size(
        distributed.device, False, cache.inputs.samples[0].size, model.input_size
    )
    images_per_rank = math.ceil(len(missing) / distributed.world_size) or 1
    with create_progress_bar(f"evaluate {model.name}", len(missing)) as bar:
        run_predict_loop(
            EvaluationModule(cache.evaluation, [cache.labels[index] for index in missing]),
            BatchWriter(store_batch),
            [cache.inputs.samples[index] for index in missing],
            config.batch_size or min(CHUNKS_PER_BATCH * chunk_size, images_per_rank),
            distributed,
            bar.update,
        )
    local_entries = {index: cache.entries[index] for index in missing if index in cache.entries}
    cache.entries |= distributed.all_gather_dict(local_entries)
