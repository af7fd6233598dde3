"""The source model as a foreign loop sees it: with its layers' names, and its passes counted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from attacks.acceleration.optimize import OptimizedModel
from attacks.core.calling import AdaptedModel, adapt_model
from attacks.core.images import Size, create_probe_image, get_image_size, resize
from attacks.core.layers import choose_layer
from attacks.core.modules import ModelSnapshot, copy_frozen, get_device_and_dtype, list_hook_ids
from attacks.core.probe import probe_model
from attacks.surrogates.ensemble import Ensemble
from attacks.surrogates.surrogate import Surrogate
from attacks.surrogates.svd_fusion import FusedNetwork, SvdFusion


@dataclass
class PassCounter:
    """The rows of all forward and backward passes, summed over an ensemble's members."""

    forward_rows: int = 0
    backward_rows: int = 0
    has_invalid_gradient: Tensor | bool = False  # A tensor, so that no pass waits for the device.

    def __deepcopy__(self, memo: dict[int, Any]) -> "PassCounter":
        return self  # The passes of a loop's own copy of the model count too.

    def record_input_gradient(self, gradient: Tensor) -> None:
        magnitude = gradient.detach().abs().sum()
        self.has_invalid_gradient |= ~magnitude.isfinite() | (magnitude == 0)


class CountedModel(nn.Module):
    """Maps [0, 1] pixels to logits by `compute_logits`, which calls `network`.

    It has the submodules and the data attributes of `network`, so that a loop can hook or replace
    a layer under its usual name. The methods of `network` are not exposed, since they would bypass
    the normalization and the counter.
    """

    def __init__(
        self,
        network: nn.Module,
        compute_logits: Callable[[Tensor], Tensor],
        input_size: Size | None,
        counter: PassCounter,
    ) -> None:
        super().__init__()
        self._compute_logits, self._input_size, self._counter = compute_logits, input_size, counter
        self._attention_layers = [m for m in network.modules() if getattr(m, "fused_attn", False)]
        shared = {name: vars(network)[name] for name in ("_modules", "_parameters", "_buffers")}
        vars(self).update(shared, _network=network, training=False)

    def __getattr__(self, name: str) -> Any:
        value = vars(vars(self).get("_network", self)).get(name)
        is_data = value is not None and not callable(value) and not name.startswith("_")
        return value if is_data else super().__getattr__(name)

    def __getitem__(self, index: int) -> nn.Module:
        return self._network[index]

    def forward(self, pixels: Tensor) -> Tensor:
        for layer in self._attention_layers:  # timm's fused kernel would skip these hooks.
            dropout = getattr(layer, "attn_drop", None)
            if isinstance(dropout, nn.Module) and list_hook_ids(dropout):
                vars(layer)["fused_attn"] = False
        counter, row_count = self._counter, len(pixels)
        counter.forward_rows += row_count
        # The weights are frozen, but a loop may need the gradient of a layer on a plain input.
        inputs = pixels.view_as(pixels) if pixels.requires_grad else pixels.clone().requires_grad_()
        logits = self._compute_logits(resize(inputs, self._input_size or get_image_size(inputs)))

        def count_backward_pass(gradient: Any) -> None:
            counter.backward_rows += row_count

        if logits.requires_grad:
            # A loss on a layer does not reach the logits, and a layer's gradient not the input.
            register_multi_grad_hook([logits, inputs], count_backward_pass, mode="any")
            inputs.register_hook(counter.record_input_gradient)
        return logits


class _WorkingCopy:
    """An unoptimized copy of `model`, which is replaced after a loop has changed it."""

    def __init__(
        self, model: nn.Module, images: Tensor, fusion: SvdFusion | None, input_size: Size | None
    ) -> None:
        shape = images.shape[1], *(input_size or get_image_size(images))
        self.probe = create_probe_image(shape).to(*get_device_and_dtype(model, images))
        self._original = adapt_model(model, self.probe)
        self._fusion, self._input_size = fusion, input_size
        self._copy = copy_frozen(self._original)
        self.properties = probe_model(self._copy, self.probe)
        self._dominator = choose_layer(self._copy, self.probe, fusion.layer) if fusion else None
        self._initialize_copy()

    def create_model(self, counter: PassCounter) -> CountedModel:
        if self._snapshot.differs_from(self._copy):
            self._copy = copy_frozen(self._original)
            self._initialize_copy()
        network: Any = self._copy.eval()
        if isinstance(network, AdaptedModel):
            network = network.model
        elif hasattr(network, "call_convention"):  # A job's classifier, which preprocesses.
            network = network.network
        return CountedModel(network, self._compute_logits, self._input_size, counter)

    def _initialize_copy(self) -> None:
        self._compute_logits: Callable[[Tensor], Tensor]
        self._compute_logits = plain = OptimizedModel(self._copy, self.probe.dtype, self.properties)
        if self._fusion and self._dominator:
            layer = self._copy.get_submodule(self._dominator.name)
            self._compute_logits = fused = FusedNetwork(plain, layer, self._dominator, self._fusion)
            fused.select_pass_count(self.probe, plain(self.probe))
        self._snapshot = ModelSnapshot(self._copy)


class ForeignSurrogate(Surrogate):
    """Provides `model` to foreign loops. It is not optimized, which would remove layers."""

    def __init__(
        self, model: nn.Module, images: Tensor, fusion: SvdFusion | None, input_size: Size | None
    ) -> None:
        self._is_ensemble = isinstance(model, Ensemble)
        ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
        self._members = [
            _WorkingCopy(member, images, member_fusion, size or input_size)
            for member, member_fusion, size in zip(
                ensemble.members, ensemble.split_fusion(fusion), ensemble.input_sizes, strict=True
            )
        ]
        first = self._members[0]
        self.member_count = len(self._members)
        self.device, self.class_count = first.probe.device, first.properties.class_count
        self.precision = "fp64" if first.probe.dtype == torch.float64 else "fp32"
        self.is_randomized = any(member.properties.is_randomized for member in self._members)
        self.resizes_back = False
        self.fitted_settings: dict[object, dict[str, Any]] = {}  # By attack.

    def create_model(self, counter: PassCounter) -> nn.Module:
        """Return the model in its original state, with its passes added to `counter`."""
        members = [member.create_model(counter) for member in self._members]
        return Ensemble(members).eval() if self._is_ensemble else members[0]
