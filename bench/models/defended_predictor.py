"""Predictions of a defended model for uint8 images."""

from contextlib import nullcontext

import torch
from torch import Tensor

from attacks.core.device import disable_tf32
from attacks.core.global_rng import seed_global_rngs
from attacks.core.images import Size, get_image_size, resize, to_float
from attacks.core.rng import RandomStream
from bench.models.classifier import Classifier
from bench.models.composite import DefendedClassifier
from bench.models.predictor import Predictor, create_streams
from bench.models.user_code import convert_value_errors


class DefendedPredictor:
    """Applies the defence of `model` to its members. The methods are those of `Predictor`."""

    def __init__(self, model: DefendedClassifier) -> None:
        self._model = model
        self._backbones = [_Backbone(member) for member in model.members]

    def prepare(self, image_count: int, image_size: Size) -> None:
        copy_count = getattr(self._model.defence, "copies", 1)
        for backbone in self._backbones:
            backbone.predictor.prepare(image_count * copy_count, image_size)

    @torch.no_grad()
    def predict_classes(self, images: Tensor, originals: Tensor | None = None) -> list[int]:
        pixels = to_float(images.to(self._model.mean.device))
        streams = create_streams(self._model, images, originals, "defence")
        if not any(member.is_randomized for member in self._model.members):
            return self._classify(pixels, streams)
        predictions = []
        for image, stream in zip(pixels.split(1), streams, strict=True):
            with seed_global_rngs(stream.child("model"), pixels.device):
                predictions += self._classify(image, [stream])
        return predictions

    def _classify(self, pixels: Tensor, streams: list[RandomStream]) -> list[int]:
        defence = self._model.defence
        is_user_code = hasattr(defence, "code_digest")
        errors = convert_value_errors(self._model.name) if is_user_code else nullcontext()
        with disable_tf32(), errors:
            return defence.classify(pixels, streams, self._backbones)


class _Backbone:
    """Maps pixels to logits, and resizes them only if `model` does not accept their size."""

    def __init__(self, model: Classifier) -> None:
        self.predictor = Predictor(model)
        self.input_size = model.input_size
        self._is_size_accepted: dict[Size, bool] = {}

    def __call__(self, pixels: Tensor) -> Tensor:
        size = get_image_size(pixels)
        if self.input_size and size != self.input_size:
            if size not in self._is_size_accepted:
                self._is_size_accepted[size] = self.predictor.model.accepts_size(size)
            if not self._is_size_accepted[size]:
                pixels = resize(pixels, self.input_size)
        return self.predictor.compute_logits(pixels)


def create_predictor(model: Classifier) -> Predictor | DefendedPredictor:
    """Return a predictor for `model` that applies its defence, if it has one."""
    return DefendedPredictor(model) if isinstance(model, DefendedClassifier) else Predictor(model)
