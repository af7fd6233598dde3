"""The forms of a model that an evaluation runs."""

from functools import cached_property

import torch
from torch import Tensor, nn

from attacks.acceleration.optimize import OptimizedModel, optimize_model
from attacks.core.calling import adapt_model
from attacks.core.global_rng import seed_global_rngs
from attacks.core.images import Size, create_probe_image, get_image_size, resize
from attacks.core.logits import Forward
from attacks.core.modules import copy_frozen, get_device_and_dtype
from attacks.core.probe import probe_model
from attacks.core.rng import RandomStream
from attacks.evaluation.gradient_repair import build_repairs


class EvaluatedModel:
    """Functions from pixels to the logits of `model`, for batches shaped like `images` (N, C, H,
    W). Each resizes its input to `input_size`, if that is set."""

    def __init__(self, model: nn.Module, images: Tensor, input_size: Size | None) -> None:
        self.device, self.dtype = get_device_and_dtype(model, images)
        self._size = input_size or get_image_size(images)
        self._probe = create_probe_image((images.shape[1], *self._size)).to(self.device, self.dtype)
        self._model = adapt_model(model, self._probe)
        self.properties = probe_model(self._model, self._probe)

    @cached_property
    def original(self) -> Forward:
        """The caller's own module."""
        dtype = next((p.dtype for p in self._model.parameters() if p.is_floating_point()), None)
        return self._add_resize(OptimizedModel(self._model, dtype or self.dtype, self.properties))

    @cached_property
    def optimized(self) -> Forward:
        """A faster copy in full precision."""
        with (
            seed_global_rngs(RandomStream(()), self.device),
            torch.set_grad_enabled(self.properties.has_gradient),
        ):
            return self._add_resize(optimize_model(self._model, self._probe, "fp32"))

    @cached_property
    def repairs(self) -> dict[str, Forward]:
        """Copies with other backward passes, by name. An ordinary model has none."""
        plain = OptimizedModel(copy_frozen(self._model), self.dtype, self.properties)
        repairs = build_repairs(plain, self._probe, self.properties.has_gradient)
        return {name: self._add_resize(repair) for name, repair in repairs.items()}

    def _add_resize(self, forward: Forward) -> Forward:
        return lambda pixels: forward(resize(pixels, self._size))
