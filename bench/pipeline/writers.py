"""Callbacks that store the output of each `predict_step` as soon as its batch ends."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from bench.pipeline.attack_module import AttackOutput
from bench.pipeline.audit import check_budget
from bench.pipeline.image_cache import CellImageCache
from bench.results.records import AdversarialImageMetadata
from datamodules.predict import CODEC_THREAD_COUNT, Batch


class BatchWriter[Output](BasePredictionWriter):
    """Call `write_batch(batch, output)` with the output of each step."""

    def __init__(self, write_batch: Callable[[Batch, Output], object]) -> None:
        super().__init__(write_interval="batch")
        self._write_batch = write_batch

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Output,
        batch_indices: Sequence[int] | None,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        self._write_batch(batch, prediction)


class AdversarialImageWriter(BasePredictionWriter):
    """Write each adversarial image to `cache` as a PNG file, read it back, audit and record it.

    A thread pool stores each batch. On a GPU it does so while the next batch is attacked, so an
    interruption loses at most two batches there, and one on a CPU. `run_key` identifies the run's
    manifest in each image's metadata.
    """

    def __init__(self, cache: CellImageCache, run_key: str) -> None:
        super().__init__(write_interval="batch")
        self._cache = cache
        self._run_key = run_key
        self._executor = ThreadPoolExecutor(CODEC_THREAD_COUNT)
        self._pending: dict[int, Future[AdversarialImageMetadata]] = {}

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: AttackOutput,
        batch_indices: Sequence[int] | None,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        self._record_pending()  # The previous batch.
        self._pending = {
            prediction.indices[row]: self._executor.submit(
                self._store_image, prediction, row, clean
            )
            for row, clean in enumerate(batch.images.cpu())
        }
        if not is_accelerator(pl_module.device):
            self._record_pending()

    def on_predict_end(self, *_: Any) -> None:
        self._record_pending()
        self._executor.shutdown()

    def on_exception(self, *_: Any) -> None:
        # No thread may write to the cell's directory after its lock is released.
        self._executor.shutdown(cancel_futures=True)

    def _store_image(
        self, output: AttackOutput, row: int, clean: Tensor
    ) -> AdversarialImageMetadata:
        index, attack = output.indices[row], self._cache.cell.attack
        sha256, stored = self._cache.write_image(index, output.images[row])
        channels = slice(self._cache.cell.source.channel_count)  # The budget is on these.
        name = self._cache.file(index)
        distance = check_budget(name, stored[channels], clean[channels], attack.eps, attack.norm)
        return AdversarialImageMetadata(
            sha256=sha256,
            linf_levels=distance.linf_levels,
            l2=distance.l2,
            ssim=output.ssims[row],
            run=self._run_key,
            precision=output.precision,
            resized_back=output.resized_back,
            seconds=output.seconds_per_image,
            gradients=output.gradient_counts[row],
            forward_passes=output.forward_counts[row] if output.forward_counts else None,
            dead_gradient=output.has_dead_gradient[row],
        )

    def _record_pending(self) -> None:
        pending, self._pending = self._pending, {}
        if pending:
            self._cache.record({index: future.result() for index, future in pending.items()})


def is_accelerator(device: torch.device) -> bool:
    """Return whether computing on `device` leaves the CPU cores free."""
    return device.type != "cpu"
