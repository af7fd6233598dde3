"""Extract the classifier's logits and activations for chunks of images, and cache them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property

import torch
from torch import Tensor

from attacks.acceleration.optimize import OptimizedModel, optimize_model
from attacks.core.images import Size, resize
from bench.models.classifier import Classifier
from bench.models.hooks import choose_activation_hooks
from bench.models.predictor import Predictor, forward_with_hooks
from bench.pipeline.progress import create_progress_bar
from bench.storage.arrays import Arrays
from bench.storage.files import compute_content_key
from bench.storage.layout import get_array_path
from bench.storage.store import RunStore
from datamodules.image_io import compute_image_digest
from defenses.observation import Activations, Observation

# These bound the images and activations in memory.
MAX_CHUNK_PIXELS = 2**22
MAX_CHUNK_SIZE = 4096


class ActivationExtractor:
    """Run `model` on `device`, with hooks on the layers that detectors read.

    `image_count` estimates how many images it will classify, which decides whether optimizing
    the model is worth its cost.
    """

    def __init__(
        self,
        model: Classifier,
        image_size: Size,
        store: RunStore,
        device: torch.device,
        image_count: int = 0,
    ) -> None:
        self.model, self.image_size, self.store, self.device = model, image_size, store, device
        self.hooks = choose_activation_hooks(model, model.create_probe(image_size))
        self.key = compute_content_key([model.key, [asdict(hook) for hook in self.hooks]])
        self._image_count = image_count
        self._differentiable_models: dict[str, OptimizedModel] = {}

    def classify(self, images: Tensor) -> Activations:
        """Return the logits and activations of the uint8 (N, 3, H, W) `images`, on the CPU."""
        self.model.to(self.device)  # Lightning's loops leave it on the CPU.
        return self._predictor(images)

    def classify_differentiably(self, images: Tensor, precision: str = "fp32") -> Activations:
        """As `classify`, for float `images` in [0, 255] and with a gradient."""
        model = self.model.to(self.device)
        if precision not in self._differentiable_models:
            probe, layers = model.create_probe(self.image_size), [hook.layer for hook in self.hooks]
            self._differentiable_models[precision] = optimize_model(model, probe, precision, layers)
        pixels = images.to(self.device) / 255
        pixels = resize(pixels, model.input_size) if model.input_size else pixels
        outputs = forward_with_hooks(self._differentiable_models[precision], self.hooks, pixels)
        return Activations(outputs.logits.cpu(), [layer.float().cpu() for layer in outputs.layers])

    def iter_chunks(
        self, images: Iterable[Tensor], image_count: int, progress_label: str
    ) -> Iterator["CachedObservation"]:
        """Yield the `image_count` uint8 (3, H, W) `images` in chunks of bounded size."""
        chunk_size = min(MAX_CHUNK_SIZE, math.ceil(MAX_CHUNK_PIXELS / math.prod(self.image_size)))
        with create_progress_bar(progress_label, image_count, leave=False) as bar:
            for chunk in itertools.batched(images, chunk_size):
                yield CachedObservation(torch.stack(chunk), self)
                bar.update(len(chunk))

    @cached_property
    def _predictor(self) -> Predictor:
        predictor = Predictor(self.model, self.hooks)
        predictor.prepare(self._image_count, self.image_size)
        return predictor


class CachedObservation(Observation):
    """Images whose activations `extractor` computes only once per run directory."""

    def __init__(self, images: Tensor, extractor: ActivationExtractor) -> None:
        super().__init__(images, extractor.classify)
        self._extractor = extractor

    @cached_property
    def key(self) -> str:
        return compute_content_key([self._extractor.key, compute_image_digest(self.images)])

    @cached_property
    def activations(self) -> Activations:
        def compute_arrays() -> Arrays:
            logits, layers = self.classify(self.images)
            return {f"{index:03}": tensor.numpy() for index, tensor in enumerate([logits, *layers])}

        path = get_array_path("activations", self.key)
        arrays = self._extractor.store.get_or_create_arrays(path, compute_arrays)
        logits, *layers = (torch.from_numpy(arrays[name]) for name in sorted(arrays))
        return Activations(logits, layers)
