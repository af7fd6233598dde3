"""The Lightning loop that a user would write: fp32, torchvision's transforms, default AdamW."""

import time
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from attacks.core.images import resize, to_float
from bench.config.schema import TrainConfig
from bench.jobs.train.module import WARMUP_FRACTION
from bench.models.classifier import Classifier
from bench.pipeline.devices import choose_device
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.trainer import create_trainer
from bench.speed.timing import predict_classes
from datamodules.train import LabeledImageDataset, TrainDataModule


class _TransformedDataset(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, dataset: LabeledImageDataset, transform: Any) -> None:
        self._dataset, self._transform = dataset, transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._transform(self._dataset.samples[index].read()), self._dataset.labels[index]


class _PlainModule(LightningModule):
    def __init__(self, model: Classifier, config: TrainConfig, step_count: int) -> None:
        super().__init__()
        self.model, self._config, self._step_count = (
            model.requires_grad_().train(),
            config,
            step_count,
        )

    def configure_optimizers(self) -> Any:
        lr, weight_decay = self._config.lr, self._config.weight_decay
        optimizer = torch.optim.AdamW(self.parameters(), lr, weight_decay=weight_decay)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, lr, self._step_count + 1, pct_start=WARMUP_FRACTION, anneal_strategy="linear"
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        self.start_time = time.perf_counter()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        smoothing = self._config.label_smoothing
        return F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=smoothing)


def train_with_plain_loop(
    model: Classifier, data: TrainDataModule, config: TrainConfig
) -> tuple[float, float]:
    """Train `model` on `data`, and return the seconds of training and the test accuracy in %."""
    image_size, input_size = data.train.samples[0].size, model.input_size
    assert input_size
    transform = v2.Compose(
        [
            v2.RandomCrop(image_size, int(config.shift * min(image_size)), padding_mode="reflect"),
            v2.RandomHorizontalFlip(0.5 if config.flips else 0),
            v2.Resize(input_size),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    torch.manual_seed(config.seed)
    device = choose_device(config.accelerator)
    loader = DataLoader(
        _TransformedDataset(data.train, transform),
        min(config.batch_size, len(data.train)),
        shuffle=True,
        drop_last=len(data.train) % config.batch_size == 1,  # One image would break BatchNorm.
        # On a CPU, workers would compete with the model for cores.
        num_workers=0 if device.type == "cpu" else torch.get_num_threads() // 2,
    )
    module = _PlainModule(model, config, config.epochs * len(loader))
    with create_trainer(DistributedContext(device), [], max_epochs=config.epochs) as trainer:
        trainer.fit(module, loader)
    seconds = time.perf_counter() - module.start_time
    images, labels = data.test[list(range(len(data.test)))]
    is_correct = predict_classes(model.eval(), resize(to_float(images), input_size)) == labels
    return seconds, 100 * float(is_correct.float().mean())
