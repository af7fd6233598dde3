"""Run the training loop, from a checkpoint if there is one."""

import io
import logging
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from attacks.core.device import has_bf16
from bench.common.errors import CorruptRunError
from bench.config.schema import TrainConfig
from bench.jobs.train.module import TrainModule
from bench.jobs.train.sync_batchnorm import TimmSyncBatchNorm
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.progress import create_progress_bar
from bench.pipeline.trainer import create_trainer
from bench.storage.files import write_atomically
from datamodules.train import TrainDataModule

log = logging.getLogger(__name__)

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def fit_model(
    module: TrainModule,
    data: TrainDataModule,
    config: TrainConfig,
    distributed: DistributedContext,
    checkpoint: Path,
) -> None:
    """Train `module` on `data`. Resume from `checkpoint` if it exists, and write it every epoch."""
    precision = _resolve_precision(config.precision, distributed)
    can_resume = distributed.is_global_zero and _has_checkpoint(checkpoint)
    resume_path = distributed.broadcast(checkpoint if can_resume else None)
    if resume_path:
        log.info("Resuming from %s.", checkpoint)
    checkpoint_callback = ModelCheckpoint(
        checkpoint.parent,
        checkpoint.stem,
        save_on_train_epoch_end=True,
        enable_version_counter=False,
    )
    is_multi_gpu = distributed.device.type == "cuda" and distributed.world_size > 1
    with create_trainer(
        distributed,
        [checkpoint_callback, _ProgressCallback(config.epochs * data.steps_per_epoch)],
        precision=PRECISIONS[precision],
        max_epochs=config.epochs,
        num_sanity_val_steps=0,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        layer_sync=TimmSyncBatchNorm() if is_multi_gpu else None,
    ) as trainer:
        trainer.strategy.checkpoint_io = _AtomicCheckpointIO()
        trainer.fit(module, datamodule=data, ckpt_path=resume_path, weights_only=True)


def _resolve_precision(precision: str, distributed: DistributedContext) -> str:
    if precision != "auto":
        return precision
    # All ranks must agree: fp16 scales its gradients, and DDP averages them before unscaling.
    if all(distributed.all_gather(has_bf16(distributed.device))):
        return "bf16"
    return "fp16" if distributed.device.type == "cuda" else "fp32"


def _has_checkpoint(path: Path) -> bool:
    """Also verify its checksums, which PyTorch writes but does not read."""
    if not path.exists():
        return False
    with suppress(zipfile.BadZipFile, EOFError, ValueError), zipfile.ZipFile(path) as archive:
        if archive.testzip() is None:
            return True
    raise CorruptRunError(f"{path} is damaged. Delete it to train from the start.")


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning copies a checkpoint from the temporary directory, which a kill can truncate."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getvalue())


class _ProgressCallback(Callback):
    def __init__(self, step_count: int) -> None:
        self._step_count = step_count

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        remaining_steps = self._step_count - trainer.global_step
        self._bar = create_progress_bar("train", remaining_steps, unit="step")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._bar.update()

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        epoch, accuracy = trainer.current_epoch + 1, trainer.callback_metrics["test_accuracy"]
        self._bar.set_postfix_str(f"epoch {epoch}: test {accuracy:.1f}%", refresh=False)

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "_bar"):  # Closing it puts the error message on a new line.
            self._bar.close()
