"""The LightningModule that trains a classifier."""

import time
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import SumMetric

import attacks
from attacks.core.images import get_image_size, resize, to_float
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError
from bench.config.schema import TrainConfig
from bench.jobs.train.augment import shift_and_flip
from bench.jobs.train.unused_weights import zero_unused_gradients
from bench.models.classifier import Classifier
from bench.models.predictor import Predictor
from bench.results.training import EpochRow
from datamodules.train import LabeledBatch, TrainDataModule

WARMUP_FRACTION = 0.1  # Of the steps. The learning rate then decays linearly to 0.
HEAD_LR_MULTIPLIER = 10  # A new head on pretrained layers starts far from its optimum.


class TrainModule(LightningModule):
    """Trains `model` on `data` as `config` specifies, and appends a row to `history` per epoch.
    With `has_new_head`, the classifier head gets a higher learning rate."""

    def __init__(
        self, model: Classifier, config: TrainConfig, data: TrainDataModule, has_new_head: bool
    ) -> None:
        super().__init__()
        zero_unused_gradients(
            model.requires_grad_().eval(), model.create_probe(data.train.samples[0].size)
        )
        self.model = model.train().to(memory_format=torch.channels_last)
        self.history: list[EpochRow] = []
        self._config = config
        self._data = data
        self._has_new_head = has_new_head
        self._noise_sigma = config.noise_sigma_value
        eps, steps = config.adversarial_eps_value, config.adversarial_steps
        self._attack = attacks.build("pgd", eps=eps, steps=steps, input_size=model.input_size)

    def setup(self, stage: str) -> None:
        # Metric states are not buffers, so checkpoints omit them and DDP does not broadcast them.
        # A single process must not synchronize over a process group that its caller initialized.
        is_distributed = self.trainer.world_size > 1
        has_float64 = self.trainer.strategy.root_device.type != "mps"
        dtype = torch.float64 if has_float64 else torch.float32
        self.loss_sum, self.train_correct_count, self.test_correct_count = (
            SumMetric("disable", sync_on_compute=is_distributed).set_dtype(dtype) for _ in range(3)
        )

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self._build_parameter_groups(), fused=True)
        step_count = self._config.epochs * self._data.steps_per_epoch
        warmup_steps = max(1, WARMUP_FRACTION * step_count)

        def compute_lr_factor(step: int) -> float:
            decay = (step_count - step) / (step_count - warmup_steps + 1)
            return min((step + 1) / warmup_steps, decay)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_lr_factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def _build_parameter_groups(self) -> list[dict[str, Any]]:
        network: Any = self.model.network
        heads = network.get_classifier() if self._has_new_head else ()
        heads = heads if isinstance(heads, tuple) else (heads,)
        head_parameters = {parameter for head in heads for parameter in head.parameters()}
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for parameter in network.parameters():
            key = parameter in head_parameters, parameter.ndim > 1
            groups.setdefault(key, []).append(parameter)
        return [
            {
                "params": parameters,
                "lr": self._config.lr * (HEAD_LR_MULTIPLIER if is_head else 1),
                "weight_decay": self._config.weight_decay if is_matrix else 0.0,
            }
            for (is_head, is_matrix), parameters in groups.items()
        ]

    def on_train_epoch_start(self) -> None:
        self._epoch_start_time = time.perf_counter()
        for metric in (self.loss_sum, self.train_correct_count, self.test_correct_count):
            metric.reset()

    def training_step(self, batch: LabeledBatch) -> Tensor:
        images, labels = batch
        # Keyed by the step, so that a resumed run has the draws of an uninterrupted one.
        stream = RandomStream((self._config.seed, self.global_step, self.global_rank))
        seed = stream.scalars().getrandbits(63)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every GPU.
        if self.device.type != "cpu":  # Lightning has made this the current device.
            torch.get_device_module(self.device).manual_seed(seed)
        pixels = shift_and_flip(to_float(images), self._config.shift, self._config.flips)
        if self._attack.budget.eps:
            pixels = self._attack.perturb(self.model, pixels, labels, stream)
        if self._noise_sigma:  # Not clipped, as in randomized smoothing.
            pixels = pixels + self._noise_sigma * torch.randn_like(pixels)
        pixels = resize(pixels, self.model.input_size or get_image_size(pixels))
        logits = self.model(pixels.contiguous(memory_format=torch.channels_last))
        loss = F.cross_entropy(logits, labels, label_smoothing=self._config.label_smoothing)
        self.loss_sum.update(loss.detach() * len(labels))
        self.train_correct_count.update((logits.argmax(1) == labels).sum())
        return loss

    def on_validation_start(self) -> None:
        if not self.loss_sum.compute().isfinite():
            raise ConfigError(f"The loss is not finite with lr={self._config.lr:g}. Lower `lr`.")
        self._train_seconds = time.perf_counter() - self._epoch_start_time
        self._predictor = Predictor(self.model)

    def validation_step(self, batch: LabeledBatch) -> None:
        images, labels = batch
        with torch.autocast(self.device.type, enabled=False):
            # Not in an earlier hook: DDP broadcasts the BatchNorm statistics just before this step.
            self._predictor.prepare(len(self._data.test), get_image_size(images))
            predictions = self._predictor(images).logits.argmax(1)
        self.test_correct_count.update(int((predictions == labels.cpu()).sum()))

    def on_validation_epoch_end(self) -> None:
        del self._predictor
        train_count, test_count = len(self._data.train), len(self._data.test)
        # compute() is a collective operation, so every rank must call it.
        metrics = {
            "train_loss": self.loss_sum.compute().item() / train_count,
            "train_accuracy": 100 * self.train_correct_count.compute().item() / train_count,
            "test_accuracy": 100 * self.test_correct_count.compute().item() / test_count,
        }
        self.log_dict(metrics)
        epoch, seconds = self.current_epoch + 1, self._train_seconds
        self.history.append(EpochRow(epoch, **metrics, test_images=test_count, seconds=seconds))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = [asdict(row) for row in self.history]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = [EpochRow(**row) for row in checkpoint["history"]]
