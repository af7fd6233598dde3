"""The DataModule for prediction. All images in a batch have the same size."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from datamodules.samples import Sample

MAX_BATCH_PIXELS = 16_000_000  # Reduces the batch size for large images.
MAX_ACCELERATOR_BATCH_PIXELS = 64_000_000  # 715 images at 299 px.
CODEC_THREAD_COUNT = min(16, os.cpu_count() or 1)  # Pillow's codecs release the GIL.
PIXELS_PER_TASK = 2**18  # With fewer, the threads only contend for the GIL.


class Batch(NamedTuple):
    images: Tensor  # uint8 (N, 3, H, W)
    indices: list[int]  # Indices into the DataModule's samples.


class PredictDataModule(LightningDataModule):
    """Shards whole batches across ranks, so that no batch depends on `world_size`.

    A thread pool decodes the next batch while the current one is in use.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        is_accelerated: bool = False,
    ) -> None:
        super().__init__()
        self.samples = samples
        indices_by_size, batches = defaultdict(list), []
        for index, sample in enumerate(samples):
            indices_by_size[sample.size].append(index)
        max_pixels = MAX_ACCELERATOR_BATCH_PIXELS if is_accelerated else MAX_BATCH_PIXELS
        for size, indices in indices_by_size.items():
            count = max(1, min(batch_size, max_pixels // math.prod(size)))
            batches += [indices[start : start + count] for start in range(0, len(indices), count)]
        self.batches = batches[rank::world_size]
        self._executor = ThreadPoolExecutor(CODEC_THREAD_COUNT)

    def predict_dataloader(self) -> DataLoader[Batch]:
        dataset = _PrefetchingDataset(self.samples, self.batches, self._executor)
        return DataLoader(dataset, batch_size=None, collate_fn=lambda batch: batch)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, _: int) -> Batch:
        return Batch(batch.images.to(device), batch.indices)

    def teardown(self, stage: str) -> None:
        self._executor.shutdown(cancel_futures=True)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("predict")


class _PrefetchingDataset(Dataset[Batch]):
    def __init__(
        self, samples: Sequence[Sample], batches: list[list[int]], executor: ThreadPoolExecutor
    ) -> None:
        self._samples = samples
        self._batches = batches
        self._executor = executor
        self._pending: dict[int, tuple[Batch, list[Future[None]]]] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, batch_index: int) -> Batch:
        for index in range(batch_index, min(batch_index + 2, len(self))):
            if index not in self._pending:
                self._pending[index] = self._start_decoding(self._batches[index])
        batch, tasks = self._pending.pop(batch_index)
        for task in tasks:
            task.result()
        return batch

    def _start_decoding(self, indices: list[int]) -> tuple[Batch, list[Future[None]]]:
        """Return the batch of `indices`, and the tasks that are filling its images."""
        size = self._samples[indices[0]].size
        images = torch.empty(len(indices), 3, *size, dtype=torch.uint8)
        pixels, row_count = images.numpy(), math.ceil(PIXELS_PER_TASK / math.prod(size))

        def decode_rows(start: int) -> None:
            for row, index in enumerate(indices[start : start + row_count], start):
                pixels[row] = self._samples[index].read().numpy()

        starts = range(0, len(indices), row_count)
        return Batch(images, indices), [self._executor.submit(decode_rows, row) for row in starts]
