"""A network with its preprocessing, identified by a content hash."""

import copy
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attacks.core.calling import CallConvention, infer_call_convention
from attacks.core.exported import StaticShape, get_static_input_shape
from attacks.core.images import Size, create_probe_image, resize
from attacks.core.logits import LOGITS, compute_logits, infer_output_kind
from attacks.core.modules import iter_tensors, to_byte_array
from attacks.core.probe import ModelProperties, probe_model
from attacks.surrogates.surrogate import accepts_size
from bench.common.errors import ConfigError
from bench.models.center_crop import resize_center_crop
from bench.models.channels import convert_channels
from bench.models.seen_images import SeenImages
from bench.models.spec import ModelSpec
from bench.storage.files import compute_content_key

# Entries of `facts` that `validate` adds. Plain models have none, and so keep their stored keys.
VALIDATION_FACTS = ("output", "output_key", "randomized", "crop_size")
SIZE_ERROR_TYPES = RuntimeError, AssertionError, ValueError  # What a wrong input size may raise.


class VictimMetadata(NamedTuple):
    """The columns that describe a victim in result tables."""

    backbone: str
    defence: str = ""  # With its settings.
    published: str = ""  # "yes", or how it differs from the published defence.


class Classifier(nn.Module):
    """Maps (N, 3, H, W) pixels in [0, 1] to logits. Callers resize to `input_size`, if it is set.

    Every adapter returns one. After `validate`, its capabilities are `properties` (classes,
    gradient, hooks), `input_size`, `channel_count` and `class_names`, and `key` is final.

    Args:
        spec: Its `mean`, `std`, `input_size` and `class_names` override these parameters.
        network: Maps normalized pixels to class scores. It is frozen in place.
        definition: JSON data that identifies the function of `network`, apart from its tensors.
        layers: The layer names that "auto" selects, under the keys `svd` and `feature`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        spec: ModelSpec,
        network: nn.Module,
        definition: Any,
        mean: Sequence[float] = (0, 0, 0),
        std: Sequence[float] = (1, 1, 1),
        input_size: Size | None = None,
        layers: Mapping[str, str] | None = None,
        class_names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.spec = spec
        self.network = network.cpu().float().requires_grad_(False)
        _, channel_count, height, width = _get_input_shape(spec, network)
        static_size = (height, width) if height and width else None
        self.input_size = self.network_size = spec.input_size or static_size or input_size
        # Of `network`. If it is 1, `forward` takes one channel, or RGB that it converts to luma.
        self.channel_count = channel_count or 3
        self.call_convention: CallConvention | None = None  # Of `network`, if it needs one.
        self.image_size: Size | None = None  # Its training images were cropped to this.
        self.seen_images: tuple[SeenImages, ...] = ()
        self.assumed_settings: set[str] = set()  # Preprocessing that no file or setting confirms.
        self.properties: ModelProperties | None = None  # Of `forward`, once validated.
        self.seed = 0  # Keys the draws of a randomized network or defence.
        self._output_kind = LOGITS  # Of `network`.
        self.layers = dict(layers or {})
        self.metadata = VictimMetadata(spec.plain_name)
        self.class_names = list(spec.class_names or class_names)
        mean, std = list(map(float, spec.mean or mean)), list(map(float, spec.std or std))
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.eval()
        # Only parameters, so that identical weights count as white-box under any wrapper or name.
        parameters = list(network.parameters())
        self.weights_sha256 = compute_tensor_digest(parameters or iter_tensors(network))
        buffers = list(iter_tensors(network))[len(parameters) :]
        self.facts: dict[str, Any] = {
            "definition": definition,
            "weights_sha256": self.weights_sha256,
            "buffers_sha256": compute_tensor_digest(
                tensor for tensor in buffers if tensor.is_floating_point()
            ),
            "mean": mean,
            "std": std,
            "input_size": self.input_size,
        }
        self.identities = {self.weights_sha256 if parameters else self.key}

    @property
    def key(self) -> str:
        """The content hash of `facts`, under which this model's results are stored."""
        return compute_content_key(self.facts)

    @property
    def loaded_facts(self) -> dict[str, Any]:
        """`facts` as they were before `validate`."""
        return {name: value for name, value in self.facts.items() if name not in VALIDATION_FACTS}

    @property
    def crop_size(self) -> Size | None:
        """The size to which `forward` resizes and center-crops, if it does."""
        return self.facts.get("crop_size")

    @property
    def is_randomized(self) -> bool:
        return bool(self.properties and self.properties.is_randomized)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def attack_module(self) -> nn.Module:
        """The module to pass to an attack."""
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        if self.properties and not self.properties.has_gradient:
            with torch.no_grad():
                return self._compute_logits(pixels.detach())
        return self._compute_logits(pixels)

    def _compute_logits(self, pixels: Tensor) -> Tensor:
        if self.call_convention:
            return self.call_convention.compute_logits(self.network, self._preprocess(pixels))
        return compute_logits(self.network, self._preprocess(pixels), self._output_kind)

    def _preprocess(self, pixels: Tensor) -> Tensor:
        if self.crop_size and self.network_size:
            pixels = resize(resize_center_crop(pixels, self.crop_size), self.network_size)
        if self.channel_count == 1:  # timm averages the statistics of RGB in the same way.
            return (convert_channels(pixels, 1) - self.mean.mean()) / self.std.mean()
        return (pixels - self.mean) / self.std

    def validate(self, image_sizes: Collection[Size]) -> ModelProperties:
        """Configure the model for images of `image_sizes`, and probe it on the first call.

        Afterwards `forward` returns logits and preprocesses images as training did.
        """
        if self.properties:
            return self.properties
        self._configure_preprocessing(image_sizes)
        self._configure_call(min(image_sizes))
        with self._report_failure(min(image_sizes)) as image:
            properties = probe_model(self, image)
        if not properties.is_repeatable:
            raise ConfigError(
                f"{self.name} returns different outputs for one image even after the global "
                "generators are seeded, so its noise would count as attack success. Draw from "
                "the global generator of torch, numpy.random or random, and keep no state."
            )
        if not self.input_size and len(set(image_sizes)) > 1:  # No image is resized.
            self.count_classes(max(image_sizes))
        if self.spec.class_names and len(self.class_names) != properties.class_count:
            raise ConfigError(
                f"class_names has {len(self.class_names)} entries, but {self.name} has "
                f"{properties.class_count} classes."
            )
        inferred_kind = (self.call_convention or properties).output_kind
        self._output_kind = self.spec.output or inferred_kind
        if self.spec.output_key is not None:
            self.facts["output_key"] = self.spec.output_key
        if self._output_kind != LOGITS:
            self.facts["output"] = self._output_kind
        if properties.is_randomized:
            self.facts["randomized"] = True
        self.properties = replace(properties, output_kind=LOGITS)
        return self.properties

    def _configure_preprocessing(self, image_sizes: Collection[Size]) -> None:
        sizes, network_size = set(image_sizes), self.network_size
        lacks_metadata = any(seen.run_directory for seen in self.seen_images)
        if not self.image_size and lacks_metadata and network_size:
            # The rule by which `train` read such images; see `read_at_one_size`.
            is_cropped = len(sizes) > 1 or max(max(sizes)) > max(network_size)
            self.image_size = network_size if is_cropped else None
        if self.image_size and sizes != {self.image_size}:
            self.facts["crop_size"] = self.image_size
            self.input_size = None  # `forward` needs the aspect ratio of the stored image.

    def _configure_call(self, image_size: Size) -> None:
        """Find the `channel_count` and `call_convention` with which `network` runs."""
        is_stated = _get_input_shape(self.spec, self.network)[1] is not None
        errors = []
        for channel_count in (self.channel_count,) if is_stated else (3, 1):
            self.channel_count = channel_count
            try:
                with self._report_failure(image_size) as image:
                    self.call_convention = infer_call_convention(
                        self.network,
                        self._preprocess(image),
                        self.spec.output,
                        self.spec.output_key,
                    )
                return
            except ConfigError as error:
                errors.append(error)
        # A one-channel convolution's error on RGB would conceal the cause.
        raise errors[-1 if "to have 1 channels" in str(errors[0]) else 0]

    def create_variant(self, **preprocessing: Any) -> "Classifier":
        """Return a copy that shares `network`, with the `mean`, `std` or `input_size` passed."""
        variant = copy.copy(self)
        variant.facts, variant._buffers = self.facts | preprocessing, dict(self._buffers)
        for name, value in preprocessing.items():
            if name == "input_size":
                variant.input_size = variant.network_size = value
            else:
                setattr(variant, name, self.mean.new_tensor(value).view(-1, 1, 1))
        return variant

    def accepts_size(self, size: Size) -> bool:
        """Return whether the model runs on images of `size` without resizing."""
        return accepts_size(self, self.create_probe(size), size, self.count_classes(size))

    def shares_weights(self, other: "Classifier") -> bool:
        """Return whether `other` is white-box to this model: some member has equal parameters."""
        return bool(self.identities & other.identities)

    def create_probe(self, image_size: Size) -> Tensor:
        """Return a deterministic input batch at `network_size`, or else at `image_size`."""
        shape = self.channel_count, *(self.network_size or image_size)
        return create_probe_image(shape).to(self.mean.device)

    def count_classes(self, image_size: Size) -> int:
        """Return the number of logits, from a forward pass on an image of `image_size`."""
        with self._report_failure(image_size) as image, torch.no_grad():
            return infer_output_kind(self, image)[0].shape[1]

    @contextmanager
    def _report_failure(self, image_size: Size) -> Iterator[Tensor]:
        """Yield a probe image, and name the model and the size in any error of the block."""
        probe = self.create_probe(image_size)
        try:
            yield probe
        except Exception as error:  # The user's code may raise any exception.
            _, channel_count, height, width = probe.shape
            kind = "RGB" if channel_count == 3 else "one-channel"
            cause = (
                f"{error}" if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
            )
            if isinstance(error, SIZE_ERROR_TYPES) and not isinstance(error, ConfigError):
                cause += f" (To resize its input, use {{model: {self.spec.model}, input_size: N}}.)"
            raise ConfigError(
                f"{self.name} fails on {kind} images of {height}x{width}: {cause}"
            ) from error


def _get_input_shape(spec: ModelSpec, network: nn.Module) -> StaticShape:
    """Return the axes of its input that `network` states, or raise if `spec` cannot match them."""
    shape = get_static_input_shape(network) or (None,) * 4
    if len(shape) != 4 or shape[1] not in (1, 3, None):
        raise ConfigError(f"{spec.name} takes inputs of shape {shape}; expected (N, 1 or 3, H, W).")
    if spec.input_size and all(shape[2:]) and spec.input_size != shape[2:]:
        raise ConfigError(
            f"{spec.name} was exported for images of {shape[2]}x{shape[3]}; remove "
            f"input_size={list(spec.input_size)}."
        )
    return shape


def compute_tensor_digest(tensors: Iterable[Tensor]) -> str:
    """Return the SHA-256 of the shapes and bytes of `tensors`."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(to_byte_array(tensor).data)
    return digest.hexdigest()


def compute_identity(model: Classifier) -> str:
    """Return a hash of the tensors and preprocessing of `model`, independent of its source code."""
    return compute_content_key(model.loaded_facts | {"definition": None})
