"""Create and run Lightning's Trainer, with its console output suppressed."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, Checkpoint
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy

from bench.common.errors import ConfigError
from bench.pipeline.cluster import suppress_lightning_output
from bench.pipeline.distributed import DistributedContext
from datamodules.predict import Batch, PredictDataModule
from datamodules.samples import Sample


def run_predict_loop(
    module: LightningModule,
    writer: BasePredictionWriter,
    samples: Sequence[Sample],
    batch_size: int,
    distributed: DistributedContext,
    on_progress: Callable[[int], object],
) -> None:
    """Run `module` on this rank's batches of `samples`, and pass each output to `writer`.

    `on_progress` receives the number of newly finished images on all ranks, estimated on the
    assumption that they run at the same speed.
    """
    datamodule = PredictDataModule(
        samples,
        batch_size,
        distributed.rank,
        distributed.world_size,
        distributed.device.type != "cpu",
    )
    if not datamodule.batches:
        return
    # A single-device Trainer per rank: Lightning's distributed predict loop fails on a rank
    # without images, and broadcasts the weights on every call.
    single_process = DistributedContext(distributed.device)
    progress = _ProgressCallback(on_progress, len(samples), distributed.world_size)
    # Mixed precision would autocast the whole step; an attack autocasts only the model.
    with create_trainer(single_process, [writer, progress], precision="32-true") as trainer:
        trainer.predict(module, datamodule=datamodule, return_predictions=False)


@contextmanager
def create_trainer(
    distributed: DistributedContext,
    callbacks: list[Callback],
    layer_sync: LayerSync | None = None,
    **settings: Any,
) -> Iterator[Trainer]:
    """Yield a Trainer for the ranks of `distributed`, and restore the signal handlers on exit.

    `settings` are further Trainer arguments. An out-of-memory error becomes a ConfigError.
    """
    handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)}
    device, world_size = distributed.device, distributed.world_size
    # Lightning indexes this list by local rank, and reads no other rank's entry.
    local_devices = [device] * (world_size // distributed.node_count)
    plugins: list[Any] = [distributed.environment or LightningEnvironment()]
    if layer_sync:
        plugins.append(layer_sync)
    with suppress_lightning_output():
        try:
            yield Trainer(
                accelerator=device.type,
                devices=[device.index or 0] if device.type == "cuda" else 1,
                num_nodes=distributed.node_count,
                strategy=DDPStrategy(parallel_devices=local_devices) if world_size > 1 else "auto",
                plugins=plugins,
                # Under SLURM, Lightning would load any hpc_ckpt_*.ckpt in the working directory.
                default_root_dir=os.devnull,
                inference_mode=False,
                logger=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                callbacks=[_SigtermCallback(), *callbacks],
                enable_checkpointing=any(isinstance(item, Checkpoint) for item in callbacks),
                **settings,
            )
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"Device {device} is out of memory. Lower batch_size or image_size."
            ) from error
        finally:
            for signum, handler in handlers.items():
                _set_signal_handler(signum, handler)


class _SigtermCallback(Callback):
    """Exit with status 143 on SIGTERM. Lightning's predict loop ignores the signal, and its fit
    loop exits with status 0."""

    def on_predict_start(self, trainer: Trainer, *_: Any) -> None:
        _set_signal_handler(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
        if trainer.received_sigterm:
            sys.exit(128 + signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_predict_start(trainer)


class _ProgressCallback(Callback):
    def __init__(
        self, on_progress: Callable[[int], object], image_count: int, world_size: int
    ) -> None:
        self._on_progress = on_progress
        self._remaining_count = image_count
        self._world_size = world_size

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        finished_count = min(self._remaining_count, len(batch.indices) * self._world_size)
        self._remaining_count -= finished_count
        self._on_progress(finished_count)

    def on_predict_end(self, *_: Any) -> None:
        self._on_progress(self._remaining_count)


def _set_signal_handler(signum: int, handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signum, handler)
