"""The surrogate: a differentiable function from views of any size to the source model's logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from attacks.acceleration.optimize import OptimizedModel, optimize_model
from attacks.backward.base import BackwardModifier, apply_rewrites, describe_modifiers
from attacks.core.calling import adapt_model, has_fixed_batch_size
from attacks.core.images import Size, create_probe_image, get_image_size, resize
from attacks.core.layers import FEATURE_DEPTH, DominatorLayer, choose_layer
from attacks.core.modules import copy_frozen, get_device_and_dtype
from attacks.core.probe import HookNotCalledError, count_layer_calls
from attacks.surrogates.svd_fusion import FusedNetwork, SvdFusion
from bench.common.errors import ConfigError


class Surrogate:
    """An optimized private copy of `model`, with `modifiers` and an optional SVD `fusion`.

    The (N, C, H, W) `images` provide the input shape, unless `input_size` is set. If `traceable`,
    the copy uses only operators that can be compiled.
    """

    modifiers: Sequence[BackwardModifier] = ()  # Calibrated. The caller attaches them.

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        fusion: SvdFusion | None,
        precision: str,
        input_size: Size | None,
        traceable: bool = False,
        modifiers: Sequence[BackwardModifier] = (),
    ) -> None:
        self.compiled_graphs: dict[Any, Any] = {}
        self._calibrated: dict[str, list[BackwardModifier]] = {}
        self.device, dtype = get_device_and_dtype(model, images)
        self._input_size = input_size
        probe_shape = images.shape[1], *(input_size or get_image_size(images))
        probe = self._probe = create_probe_image(probe_shape).to(self.device, dtype)
        model = apply_rewrites(adapt_model(model, probe), probe, modifiers)
        # A modifier's state has the row count and the layer shapes of the clean images.
        self._keeps_shapes = any(modifier.has_state for modifier in modifiers)
        if self._keeps_shapes and has_fixed_batch_size(model):
            raise ConfigError(
                "The model accepts only one batch size, but a modifier with per-image state needs "
                "its layers' output for a batch of any size."
            )
        dominator = self._dominator = self._choose_layer(model, probe, fusion)
        keep = [dominator.name] if dominator else []
        with _disable_weight_packing() if traceable else nullcontext():
            self._model = optimize_model(model, probe, precision, keep=keep)
        self.class_count = self._model.properties.class_count
        self.is_randomized = self._model.properties.is_randomized
        self._forward: Callable[[Tensor], Tensor] = self._model
        self._accepted_sizes = {get_image_size(probe): True}
        self.precision = self._model.precision
        self.resizes_back = False
        self._model.properties.require_gradient()
        logits = self._model(probe.requires_grad_())
        if fusion and dominator:
            layer = self._model.network.get_submodule(dominator.name)
            self._forward = fused = FusedNetwork(self._model, layer, dominator, fusion, traceable)
            fused.select_pass_count(probe, logits, self._keeps_shapes)

    def __call__(self, views: Tensor, image_size: Size) -> Tensor:
        """Return the (N, classes) logits of the (N, C, H, W) `views` of images of `image_size`.

        An enlarged view stays enlarged in proportion, unless the model accepts only one size.
        """
        base_size = self._input_size or image_size
        height, width = (
            round(side * base_side / image_side)
            for side, base_side, image_side in zip(
                get_image_size(views), base_size, image_size, strict=True
            )
        )
        if (height, width) != base_size and not self._accepts_size(views, (height, width)):
            self.resizes_back = True
            height, width = base_size
        return self._forward(resize(views, (height, width)))

    @property
    def members(self) -> Sequence["Surrogate"]:
        return [self]

    def compute_member_logits(self, index: int, views: Tensor, image_size: Size) -> Tensor:
        """As a call of this surrogate, for the member at `index` alone."""
        logits = self.members[index](views, image_size)
        self.resizes_back |= self.members[index].resizes_back
        return logits

    def list_models(self) -> list[tuple[OptimizedModel, Tensor]]:
        """Return the optimized copy of each member, with its (1, C, H, W) probe."""
        return [(member._model, member._probe) for member in self.members]

    def configure(self, modifiers: Sequence[BackwardModifier]) -> None:
        """Reset the state that belongs to one attack, and calibrate its `modifiers`."""
        if (key := describe_modifiers(modifiers)) not in self._calibrated:
            self._calibrated[key] = [item.calibrate(self.list_models()) for item in modifiers]
        self.modifiers = self._calibrated[key]
        for surrogate in (self, *self.members):
            surrogate.resizes_back = False

    def _choose_layer(
        self, model: nn.Module, probe: Tensor, fusion: SvdFusion | None
    ) -> DominatorLayer | None:
        return choose_layer(copy_frozen(model), probe, fusion.layer) if fusion else None

    def _accepts_size(self, like: Tensor, size: Size) -> bool:
        if self._keeps_shapes:
            return False
        if size not in self._accepted_sizes:
            self._accepted_sizes[size] = accepts_size(self._model, like, size, self.class_count)
        return self._accepted_sizes[size]


class FeatureSurrogate(Surrogate):
    """A surrogate that exposes the output of `layer`, with the channels on axis 1.

    Enlarged views are resized back, so that the output has the same shape as on the clean image.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        layer: str,
        precision: str,
        input_size: Size | None,
        traceable: bool = False,
        modifiers: Sequence[BackwardModifier] = (),
    ) -> None:
        self._layer_name = layer
        super().__init__(model, images, None, precision, input_size, traceable, modifiers)

    def compute_feature(self, views: Tensor, image_size: Size) -> Tensor:
        """Return the layer's output for `views` of images of `image_size`. No later layer runs."""
        features = []

        def stop_forward(module: nn.Module, inputs: Any, feature: Tensor) -> None:
            features.append(feature)
            raise _StopForward

        with suppress(_StopForward):
            self._forward_with_hook(views, image_size, stop_forward)
        return self._convert_feature(features.pop())

    def compute_importance(
        self, views: Tensor, image_size: Size, score: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return d score(logits) / d feature for `views` of images of `image_size`.

        The backward pass ends at the layer.
        """
        features = []

        def detach_feature(module: nn.Module, inputs: Any, feature: Tensor) -> Tensor:
            features.append(feature.detach().requires_grad_())
            return features[0].clone()  # The next layer may work in place.

        scores = score(self._forward_with_hook(views, image_size, detach_feature))
        return self._convert_feature(torch.autograd.grad(scores.sum(), features)[0])

    def _choose_layer(
        self, model: nn.Module, probe: Tensor, fusion: SvdFusion | None
    ) -> DominatorLayer:
        return choose_layer(copy_frozen(model), probe, self._layer_name, FEATURE_DEPTH)

    def _forward_with_hook(
        self, views: Tensor, image_size: Size, hook: Callable[..., Any]
    ) -> Tensor:
        assert self._dominator
        self.resizes_back |= get_image_size(views) != image_size
        network, name = self._model.network, self._dominator.name
        with (
            count_layer_calls(network, [name]) as calls,
            network.get_submodule(name).register_forward_hook(hook),
        ):
            logits = self._model(resize(views, self._input_size or image_size))
        if not calls:
            raise HookNotCalledError(name)
        return logits

    def _convert_feature(self, feature: Tensor) -> Tensor:
        assert self._dominator
        return self._dominator.to_channels_first(feature).to(self._model.dtype)


class _StopForward(Exception):
    """Ends a forward pass at the hooked layer."""


@contextmanager
def _disable_weight_packing() -> Iterator[None]:
    """Packed weights are opaque to the compiler."""
    onednn: Any = torch.backends.mkldnn
    was_enabled, onednn.enabled = onednn.enabled, False
    try:
        yield
    finally:
        onednn.enabled = was_enabled


def accepts_size(
    network: Callable[[Tensor], Tensor], like: Tensor, size: Size, class_count: int
) -> bool:
    """Return whether `network` outputs `class_count` logits for an image of `size`, with the
    channel count, dtype and device of `like` (N, C, H, W)."""
    try:
        return network(like.new_zeros(1, like.shape[1], *size)).shape == (1, class_count)
    except (RuntimeError, AssertionError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return False
