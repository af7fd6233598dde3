"""The DataModule for training: shuffled by seed and epoch, and sharded across processes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from datamodules.samples import Sample

LabeledBatch = tuple[Tensor, Tensor]  # uint8 (N, 3, H, W), and (N,) classes.


class LabeledImageDataset(Dataset[LabeledBatch]):
    """Samples of equal size. Indexing with a list of indices returns a batch."""

    def __init__(self, samples: Sequence[Sample], labels: Sequence[int]) -> None:
        self.samples = samples
        self.labels = torch.tensor(labels)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, indices: Any) -> LabeledBatch:
        return torch.stack([self.samples[index].read() for index in indices]), self.labels[indices]


class TrainDataModule(LightningDataModule):
    """`batch_size` is global, so the images of a step do not depend on the world size."""

    def __init__(
        self,
        train: LabeledImageDataset,
        test: LabeledImageDataset,
        batch_size: int,
        seed: int,
        worker_count: int,
    ) -> None:
        super().__init__()
        self.train, self.test = train, test
        self._batch_size = batch_size
        self._seed = seed
        self._worker_count = worker_count

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self._batch_size)

    def train_dataloader(self) -> DataLoader[LabeledBatch]:
        assert self.trainer
        generator = np.random.default_rng([self._seed, self.trainer.current_epoch])
        # Near-equal batch sizes: a final batch of one image would break BatchNorm.
        batches = np.array_split(generator.permutation(len(self.train)), self.steps_per_epoch)
        return self._create_loader(self.train, [self._select_shard(batch) for batch in batches])

    def val_dataloader(self) -> DataLoader[LabeledBatch]:
        shard = self._select_shard(np.arange(len(self.test)))
        batch_count = math.ceil(len(shard) / self._batch_size)
        return self._create_loader(self.test, np.array_split(shard, batch_count))

    def _select_shard(self, indices: np.ndarray) -> np.ndarray:
        """Return this rank's `indices`. Lightning's sampler would pad them with duplicates."""
        assert self.trainer
        return indices[self.trainer.global_rank :: self.trainer.world_size]

    def _create_loader(
        self, dataset: LabeledImageDataset, batches: list[np.ndarray]
    ) -> DataLoader[LabeledBatch]:
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=[batch.tolist() for batch in batches],
            num_workers=0 if isinstance(dataset.samples[0].source, Tensor) else self._worker_count,
        )
