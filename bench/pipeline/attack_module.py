"""The LightningModule that attacks a cell's images."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from attacks.surrogates.cache import SurrogateCache
from bench.models.channels import restore_channels, to_attack_pixels
from bench.pipeline.audit import compute_ssim
from bench.pipeline.image_cache import CellImageCache
from datamodules.predict import Batch


class AttackOutput(NamedTuple):
    """The result of attacking a batch of N images."""

    indices: list[int]  # In the samples of the cell's cache.
    images: Tensor  # uint8 (N, 3, H, W), on the CPU.
    ssims: Sequence[float | None]
    gradient_counts: list[int]
    has_dead_gradient: list[bool]
    seconds_per_image: float
    precision: str
    resized_back: bool
    forward_counts: list[int] | None = None  # Of a foreign loop.


class AttackModule(LightningModule):
    """Run the attack of `cache.cell`. `indices` maps the DataModule's samples to the cache's.

    The caller moves the source to the device. As a submodule, it would be moved for every cell.
    """

    def __init__(
        self, cache: CellImageCache, indices: Sequence[int], surrogate_cache: SurrogateCache
    ) -> None:
        super().__init__()
        self._attack = replace(cache.cell.attack)
        self._attack.use_cache(surrogate_cache)
        self._cache = cache
        self._indices = indices
        self._partners = cache.create_partners()

    def predict_step(self, batch: Batch, batch_idx: int) -> AttackOutput:
        """Attack `batch` and quantize the adversarial images to 8 bits."""
        cache, attack, model = self._cache, self._attack, self._cache.cell.source.attack_module
        indices = [self._indices[index] for index in batch.indices]
        labels = torch.tensor([cache.labels[index] for index in indices])
        targets = torch.tensor([cache.targets[i] for i in indices]) if cache.targets else None
        pixels = to_attack_pixels(batch.images, cache.cell.source.channel_count)
        if batch_idx == 0:  # Model optimization is excluded from the attack's time.
            attack.prepare(model, pixels)
        start_time = time.perf_counter()
        result = attack.run(model, pixels, labels, self._partners, targets)
        images = restore_channels(attack.quantise(result.adversarial, pixels), batch.images)
        host_images = images.cpu()  # Waits for the device, so it precedes the clock.
        seconds = time.perf_counter() - start_time
        forward_counts = result.forward_passes_each
        return AttackOutput(
            indices=indices,
            images=host_images,
            ssims=compute_ssim(images, batch.images),
            gradient_counts=result.gradients_each.tolist(),
            has_dead_gradient=result.dead.tolist(),
            seconds_per_image=seconds / len(indices),
            precision=result.precision,
            resized_back=result.resized_back,
            forward_counts=None if forward_counts is None else forward_counts.tolist(),
        )

    def on_predict_end(self) -> None:
        del self._attack  # Lightning keeps this module alive, which would retain the cache.
