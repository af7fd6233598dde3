"""CFM (Byun et al. 2023) and FTM (Liang et al. 2025): mix clean features into the forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attacks.acceleration.tracing import UntracedModule
from attacks.backward.base import (
    BackwardModifier,
    GradientFunction,
    ModifierBatch,
    ModifierState,
    record_layer_outputs,
    replace_modules,
)
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import to_device_tensor
from attacks.core.rows import Rows
from attacks.rules.base import Step
from bench.common.arrays import Array
from bench.common.errors import ConfigError
from bench.common.validation import MAX_SAMPLE_COUNT, check_integer, check_number

MIN_DOWNSAMPLING = 4  # A convolution is mixed if its output is this many times narrower.
NORM_EPSILON = 1e-7  # The release's. It sets the size of a shift's first update.
NO_LABEL = np.iinfo(np.int64).min


@dataclass(frozen=True)
class FeatureMixup(BackwardModifier):
    """CFM: with `probability`, a layer's output h becomes (1 - a) h + a c, where a ~ U(0,
    `max_ratio`) per channel. c is the layer's clean output for one of `pool_size` images: the image
    itself, and partners that depend on the seed and not on the batch."""

    type_id = "FeatureMixup"
    is_random = True

    copies: int = 1
    probability: float = 0.1
    max_ratio: float = 0.75
    pool_size: int = 20

    def __post_init__(self) -> None:
        check_integer("mixup copies", self.copies, MAX_SAMPLE_COUNT)
        check_number("mixup probability", self.probability, high=1)
        check_number("mixup max_ratio", self.max_ratio, high=1)
        check_integer("mixup pool_size", self.pool_size, MAX_SAMPLE_COUNT)

    @property
    def needs_partners(self) -> bool:
        return self.pool_size > 1

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        outputs = record_layer_outputs(model, probe)
        call_counts = Counter(module for module, _ in outputs)
        max_width = probe.shape[-1] // MIN_DOWNSAMPLING
        layers = [
            module
            for module, shape in outputs
            if isinstance(module, nn.Linear | nn.Conv2d)
            and (isinstance(module, nn.Linear) or shape[-1] <= max_width)
            and call_counts[module] == 1
            and len(shape) > 1
            and shape[0] == len(probe)  # Not so for attention windows.
        ]
        if not layers:
            raise ConfigError(
                "cfm and ftm need an nn.Linear, or an nn.Conv2d whose output is at most "
                f"{max_width} px wide, that runs once per pass, but the model has none."
            )
        points = map(_MixingPoint, range(len(layers)))
        replace_modules(model, {layer: nn.Sequential(layer, next(points)) for layer in layers})

    def create_state(self, batch: ModifierBatch) -> ModifierState:
        return _MixupState(self, batch)


@dataclass(frozen=True)
class FeatureTuning(FeatureMixup):
    """FTM: CFM, where h is first shifted by `strength` * |h| along a tensor D per image and layer.
    Each pass that mixes the layer subtracts the objective's gradient with respect to D from D."""

    type_id = "FeatureTuning"

    strength: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("tuning strength", self.strength)

    def create_state(self, batch: ModifierBatch) -> ModifierState:
        return _MixupState(self, batch, self.strength)


class _MixingPoint(UntracedModule):
    """The identity, to be hooked. Optimization may reorder modules, so `index` keys the draws."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        return x


class _MixupState(ModifierState):
    def __init__(self, settings: FeatureMixup, batch: ModifierBatch, strength: float = 0) -> None:
        self._settings, self._strength = settings, strength
        self._partner_count = settings.pool_size - 1
        self._points: list[_MixingPoint] = []
        for network in batch.networks:
            points = (module for module in network.modules() if isinstance(module, _MixingPoint))
            self._points += sorted(points, key=lambda point: point.index)
        self._features = self._record_features(batch)  # The partners', then the images'.
        dtype = batch.first_step.clean.dtype
        self._shifts = [
            torch.zeros_like(features[self._partner_count :], dtype=dtype)
            for features in (self._features if strength else ())
        ]
        self._shift_norms = [_compute_norms(shift) for shift in self._shifts]
        # The index of a layer, the images that mixed it, and the leaf that receives dD.
        self._updates: list[tuple[int, Tensor, Tensor]] = []

    def attach(self, rows: Rows) -> AbstractContextManager[None]:
        keys = rows.keys
        draws = keys.scalars(2 * len(self._points)).reshape(len(keys), -1, 2)
        return self._hook_points(partial(self._modify_output, rows, keys, draws))

    def compute_gradient(self, x: Tensor, step: Step, inner: GradientFunction) -> Tensor:
        gradient = inner(x, step)
        for index, images, leaf in self._updates:
            if leaf.grad is not None:
                self._shifts[index].index_add_(0, images, leaf.grad, alpha=-1)
        for index in {index for index, *_ in self._updates}:
            self._shift_norms[index] = _compute_norms(self._shifts[index])
        self._updates.clear()
        return gradient

    @torch.no_grad()
    def _record_features(self, batch: ModifierBatch) -> list[Tensor]:
        images, count = batch.first_step.clean, self._partner_count
        if count:
            assert batch.partners is not None
            stream = batch.first_step.shared_stream
            keys = RandomKeys.from_streams(stream.child("mixup", index) for index in range(count))
            images = torch.cat(
                [batch.partners.draw(keys, np.full(count, NO_LABEL), images), images]
            )
        chunks: list[dict[int, Tensor]] = []

        def record_output(index: int, output: Tensor) -> None:
            # SVD fusion repeats the pass with a decomposed feature.
            chunks[-1].setdefault(index, output.clone())

        with self._hook_points(record_output):
            for chunk in images.split(batch.chunk_size):
                chunks.append({})
                batch.compute_logits(chunk)
        indices = range(len(self._points))
        return [torch.cat([chunk.pop(index) for chunk in chunks]) for index in indices]

    @contextmanager
    def _hook_points(self, hook: Callable[[int, Tensor], Tensor | None]) -> Iterator[None]:
        def call_hook(index: int, module: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
            return hook(index, output)

        with ExitStack() as hooks:
            for index, point in enumerate(self._points):
                hooks.enter_context(point.register_forward_hook(partial(call_hook, index)))
            yield

    def _modify_output(
        self, rows: Rows, keys: RandomKeys, draws: Array, index: int, output: Tensor
    ) -> Tensor:
        """Return the `output` of layer `index`, shifted, and mixed in the rows that drew it."""
        settings, dtype = self._settings, output.dtype
        if self._strength:
            shift_norms = rows.select(self._shift_norms[index])
            scale = self._strength * _compute_norms(output) / (shift_norms + NORM_EPSILON)
            output = torch.addcmul(output, rows.select(self._shifts[index]), scale)
        drawn = np.flatnonzero(draws[: rows.row_count, index, 0] < settings.probability)
        if not len(drawn):
            return output.to(dtype)
        images = rows.image_indices[drawn]
        choices = (draws[drawn, index, 1] * settings.pool_size).astype(int)
        sources = np.where(choices < self._partner_count, choices, choices + images)
        table = to_device_tensor(np.stack([drawn, images, sources]), output.device)
        row_indices, image_indices, source_indices = table
        ones = output.new_ones(*output.shape[:2], *[1] * (output.ndim - 2))
        ratios = keys[drawn].child(index).uniform(ones[: len(drawn)], 0, settings.max_ratio)
        addend = self._features[index].index_select(0, source_indices) * ratios
        if self._strength:
            leaf = rows.track_gradient(torch.zeros_like(addend))
            self._updates.append((index, image_indices, leaf))
            addend = addend.addcmul(leaf, (1 - ratios) * scale.index_select(0, row_indices))
        # Unlike selecting rows of `output`, this keeps its gradient in channels-last memory.
        mixed = output * ones.index_copy_(0, row_indices, 1 - ratios)
        return mixed.index_add_(0, row_indices, addend).to(dtype)


def _compute_norms(rows: Tensor) -> Tensor:
    """Return the detached L2 norm of each of the (N, ...) `rows`, with the same number of axes."""
    dtype, axes = torch.promote_types(rows.dtype, torch.float32), list(range(1, rows.ndim))
    return torch.linalg.vector_norm(rows.detach(), dim=axes, keepdim=True, dtype=dtype)
