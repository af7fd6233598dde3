"""Predictions of a classifier for uint8 images, in fp32 and independent of the batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from attacks.acceleration.optimize import OptimizedModel, optimize_model
from attacks.core.calling import has_fixed_batch_size
from attacks.core.chunks import ChunkSizeLimiter, get_default_chunk_size
from attacks.core.device import (
    LOGIT_MARGIN_TOLERANCE,
    disable_tf32,
)
from attacks.core.global_rng import seed_global_rngs
from attacks.core.images import Size, compute_image_ids, get_image_size, resize, to_float
from attacks.core.probe import HookNotCalledError, ModelProperties
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError
from bench.models.classifier import Classifier
from bench.models.hooks import ActivationHook
from bench.models.user_code import convert_value_errors
from defenses.observation import Activations

MIN_IMAGES_TO_OPTIMIZE = 128


class Predictor:
    """Runs `model` in chunks that fit in memory, and records the activations of `hooks`."""

    def __init__(self, model: Classifier, hooks: Sequence[ActivationHook] = ()) -> None:
        self.model = model
        self._hooks = hooks
        properties = model.properties or ModelProperties()
        self._optimized_model = OptimizedModel(model, torch.float32, properties)
        self._chunk_size_limiter = ChunkSizeLimiter()

    @torch.no_grad()
    def prepare(self, image_count: int, image_size: Size) -> None:
        """Optimize the model for `image_size`, if `image_count` images amortize the cost."""
        if self.model.is_randomized:  # Its draws would depend on whether it was optimized.
            return
        if image_count >= MIN_IMAGES_TO_OPTIMIZE and self._optimized_model.network is self.model:
            probe, layers = (
                self.model.create_probe(image_size),
                [hook.layer for hook in self._hooks],
            )
            self._optimized_model = optimize_model(self.model, probe, "fp32", layers)

    @torch.no_grad()
    def __call__(self, images: Tensor, originals: Tensor | None = None) -> Activations:
        """Return the activations, on the CPU, for uint8 (N, 3, H, W) `images` on any device.

        A randomized model's draws are keyed by `originals`, by default `images`. An adversarial
        image then gets the noise of its clean image, so noise alone changes no prediction.
        """
        device, size = self.model.mean.device, self.model.input_size or get_image_size(images)

        def preprocess(chunk: Tensor) -> Tensor:
            return resize(to_float(chunk.to(device)), size)

        if not self.model.is_randomized:
            return self._forward_in_chunks(images, size, preprocess)
        outputs = []
        streams = create_streams(self.model, images, originals, "model")
        for image, stream in zip(images.split(1), streams, strict=True):
            with seed_global_rngs(stream, device):
                outputs.append(self._forward_in_chunks(image, size, preprocess))
        return Activations.concatenate(outputs)

    def predict_classes(self, images: Tensor, originals: Tensor | None = None) -> list[int]:
        """Return the class index of each of `images`. The parameters are those of `__call__`."""
        return self(images, originals).logits.argmax(1).tolist()

    @torch.no_grad()
    def compute_logits(self, pixels: Tensor) -> Tensor:
        """Return (N, classes) logits for float `pixels` on the model's device, without resizing."""
        return self._forward_in_chunks(pixels, get_image_size(pixels), lambda chunk: chunk).logits

    def _forward_in_chunks(
        self, images: Tensor, size: Size, preprocess: Callable[[Tensor], Tensor]
    ) -> Activations:
        def forward_all(chunk_size: int) -> list[Activations]:
            return [self._forward_chunk(preprocess(chunk)) for chunk in images.split(chunk_size)]

        with disable_tf32():
            chunk_size = get_default_chunk_size(self.model.mean.device, False, size)
            return Activations.concatenate(self._chunk_size_limiter.run(chunk_size, forward_all))

    def _forward_chunk(self, pixels: Tensor) -> Activations:
        with convert_value_errors(self.model.name):
            logits, layers = forward_with_hooks(self._optimized_model, self._hooks, pixels)
        if not logits.amax(1).isfinite().all():
            raise ConfigError(f"{self.model.name} returns logits that are not finite.")
        if not self.model.is_randomized:  # A second pass would use other draws.
            # Rounding depends on the batch and on optimization, so each image with a small margin
            # is recomputed individually with the original model.
            top_logits, second_logits = logits.topk(2).values.unbind(1)
            tolerance = LOGIT_MARGIN_TOLERANCE * logits.nan_to_num(neginf=0).abs().amax(1)
            for index in (top_logits - second_logits <= tolerance).nonzero()[:, 0].tolist():
                logits[index] = self.model(pixels[index : index + 1].contiguous())[0]
        return Activations(logits.cpu(), [layer.cpu() for layer in layers])


def create_streams(
    model: Classifier, images: Tensor, originals: Tensor | None, purpose: str
) -> list[RandomStream]:
    """Return a random stream for each of the uint8 `images`.

    It is keyed by `model.seed`, the pixels of `originals` (by default `images`) and `purpose`.
    """
    pixels = to_float(images if originals is None else originals)
    return [RandomStream((model.seed, image_id, purpose)) for image_id in compute_image_ids(pixels)]


def forward_with_hooks(
    model: OptimizedModel, hooks: Sequence[ActivationHook], pixels: Tensor
) -> Activations:
    """Return the logits of `model(pixels)`, and the first feature that each of `hooks` records."""
    features_by_hook: list[list[Tensor]] = [[] for _ in hooks]
    with ExitStack() as stack:
        for hook, features in zip(hooks, features_by_hook, strict=True):
            stack.enter_context(hook.attach(model.network, features))
        logits = model(pixels)
    for hook, features in zip(hooks, features_by_hook, strict=True):
        if not features:
            raise HookNotCalledError(hook.layer)
    if hooks and has_fixed_batch_size(model.network):  # Each was called once per padded batch.
        return Activations(logits, [torch.cat(rows)[: len(pixels)] for rows in features_by_hook])
    return Activations(logits, [features[0] for features in features_by_hook])
