"""The base class of attacks: input validation, model optimization and batching."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from attacks.core.callables import to_module
from attacks.core.chunks import ChunkSizeLimiter, get_default_chunk_size
from attacks.core.device import PRECISIONS, disable_tf32
from attacks.core.global_rng import seed_global_rngs
from attacks.core.images import Size, check_batch, compute_image_ids, get_image_size
from attacks.core.inputs import convert_batch, convert_classes, explain_channel_mismatch
from attacks.core.modules import eval_mode, get_device_and_dtype
from attacks.core.rng import RandomStream
from attacks.surrogates.cache import SurrogateCache
from attacks.surrogates.surrogate import Surrogate
from attacks.surrogates.svd_fusion import SvdFusion
from attacks.views.partners import Partners
from bench.common.errors import ConfigError, DataError
from bench.common.validation import check_integer

MAX_GRADIENTS = 100_000


class DeadGradientWarning(UserWarning):
    """A gradient was zero or not finite, so a failed attack is no evidence of robustness."""


@dataclass(frozen=True)
class Result:
    """The adversarial images of `BaseAttack.run`, and their metadata."""

    adversarial: Tensor  # (N, C, H, W) in [0, 1]. Only CW and DeepFool round it to 8 bits.
    unrounded: Tensor
    gradients_each: Tensor  # (N,): the number of backward passes through the model.
    dead: Tensor  # (N,): the gradient was zero or not finite at some step.
    precision: str  # The precision that was used, never "auto".
    resized_back: bool  # Enlarged views were downscaled again, for a model of fixed input size.
    forward_passes_each: Tensor | None = None  # (N,), of a foreign loop; with the gradients' own.

    @property
    def gradients(self) -> int:
        """The mean number of gradient evaluations per image."""
        return round(int(self.gradients_each.sum()) / max(len(self.gradients_each), 1))


class AttackBatch(NamedTuple):
    """One batch, on the model's device."""

    surrogates: list[Surrogate]
    clean: Tensor
    labels: Tensor
    objective_labels: Tensor  # The targets of a targeted attack, otherwise the labels.
    partners: Partners | None
    chunk_size: int


class BatchResult(NamedTuple):
    """The result of an attack on one `AttackBatch`."""

    unrounded: Tensor  # (N, C, H, W)
    gradient_counts: Tensor  # (N,)
    invalid_gradient_mask: Tensor  # (N,)
    rounded: Tensor | None = None  # Set by an attack that does its own rounding to 8 bits.
    forward_counts: Tensor | None = None  # (N,)

    def to(self, device: torch.device) -> "BatchResult":
        """Return this result on `device`."""
        return BatchResult(
            self.unrounded.to(device),
            self.gradient_counts.to(device),
            self.invalid_gradient_mask.to(device),
            None if self.rounded is None else self.rounded.to(device),
            None if self.forward_counts is None else self.forward_counts.to(device),
        )


@dataclass(kw_only=True)
class BaseAttack(ABC):
    """An attack on any module that maps [0, 1] pixels to logits. The module is not modified."""

    chunks_per_batch: ClassVar[int]

    input_size: Size | None = None  # Images are resized to this before the forward pass.
    precision: str = "auto"
    chunk_size: int | None = None  # Rows per forward pass, which bounds the memory use.
    # Per image. `run` enforces it, and `attacks.build` fits the other settings to it.
    max_gradients: int | None = field(default=None, compare=False)
    _cache: SurrogateCache = field(
        default_factory=SurrogateCache, init=False, repr=False, compare=False
    )
    _chunk_size_limiter: ChunkSizeLimiter = field(
        default_factory=ChunkSizeLimiter, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            check_integer("chunk_size", self.chunk_size)
        if self.max_gradients is not None:
            check_integer("max_gradients", self.max_gradients, MAX_GRADIENTS)
        if self.precision not in PRECISIONS:
            raise ConfigError(
                f"Invalid precision={self.precision!r}: expected one of {', '.join(PRECISIONS)}."
            )

    def __getstate__(self) -> dict[str, object]:
        """Exclude the optimized model from copies and pickles."""
        return vars(self) | {"_cache": SurrogateCache()}

    def __call__(
        self,
        model: nn.Module,
        images: Any,
        labels: Any,
        partners: Partners | None = None,
        targets: Any = None,
    ) -> Tensor:
        """Return `run(...).adversarial`, and warn if a gradient was zero or not finite."""
        result = self.run(model, images, labels, partners, targets)
        if result.dead.any():
            warnings.warn(
                f"{int(result.dead.sum())} of {len(result.dead)} images had a zero or non-finite "
                "gradient: a failed attack on them is no evidence of robustness.",
                DeadGradientWarning,
                stacklevel=2,
            )
        return result.adversarial

    def run(
        self,
        model: nn.Module,
        images: Any,
        labels: Any,
        partners: Partners | None = None,
        targets: Any = None,
    ) -> Result:
        """Attack `images`, and return the adversarial images with their metadata.

        Args:
            model: A module that maps (N, C, H, W) pixels in [0, 1] to (N, classes) logits.
            images: Clean images: a tensor (N, C, H, W) in [0, 1], or as for `convert_batch`.
            labels: The (N,) true classes.
            partners: The images that Admix mixes in; by default `images`.
            targets: The (N,) target classes, if and only if the attack is targeted.
        """
        model = to_module(model)
        images, labels = convert_batch(images, labels)
        if self.targeted != (targets is not None):
            problem = "is missing" if self.targeted else "was passed to an untargeted attack"
            raise ConfigError(
                f"`targets` {problem}. A targeted objective and `targets` require each other, as "
                'in build(["mi-fgsm", "targeted"])(model, images, labels, targets=...).'
            )
        objective_labels = labels
        if targets is not None:
            objective_labels = convert_classes(targets, "targets")
            check_batch(images, objective_labels)
        if not len(images):
            empty = images.clone()
            return Result(empty, empty, labels.long(), labels.bool(), self.precision, False)
        if partners is None and self.needs_partners:
            partners = Partners.of(images, labels)
        with enable_differentiation(model, images.device):
            with explain_channel_mismatch(images):
                surrogates = self._get_surrogates(model, images)
            surrogate = surrogates[0]
            check_class_range("labels", labels, surrogate.class_count)
            if targets is not None:
                check_class_range("targets", objective_labels, surrogate.class_count)
            device, dtype = surrogate.device, torch.promote_types(images.dtype, torch.float32)
            max_chunk_size = self.get_chunk_size(
                get_image_size(images), device, surrogate.precision == "bf16"
            )
            results, start = [], 0

            def attack_next_batch(chunk_size: int) -> BatchResult:
                # A randomized model draws for a whole batch, so each image is a separate batch.
                image_count = 1 if surrogate.is_randomized else self.get_batch_size(chunk_size)
                rows = slice(start, start + image_count)
                batch = AttackBatch(
                    surrogates,
                    images.detach()[rows].to(device, dtype).clamp(0, 1).contiguous(),
                    labels[rows].to(device, torch.long, copy=True),  # Not inference tensors.
                    objective_labels[rows].to(device, torch.long, copy=True),
                    partners,
                    chunk_size,
                )
                with self._seed_model(batch.clean) if surrogate.is_randomized else nullcontext():
                    return self._attack_batch(batch).to(images.device)

            while start < len(images):
                results.append(self._chunk_size_limiter.run(max_chunk_size, attack_next_batch))
                start += len(results[-1].unrounded)
                self._check_gradient_counts(results[-1].gradient_counts)
        unrounded = torch.cat([result.unrounded for result in results])
        rounded = [result.rounded for result in results if result.rounded is not None]
        forward_counts = [r.forward_counts for r in results if r.forward_counts is not None]
        return Result(
            torch.cat(rounded) if rounded else unrounded,
            unrounded,
            torch.cat([result.gradient_counts for result in results]),
            torch.cat([result.invalid_gradient_mask for result in results]),
            surrogate.precision,
            surrogate.resizes_back,
            torch.cat(forward_counts) if forward_counts else None,
        )

    def prepare(self, model: nn.Module, images: Tensor) -> Surrogate:
        """Return the surrogate of `model` for images shaped like `images` (N, C, H, W).

        It holds an optimized copy, which later calls reuse until the model changes.
        """
        with enable_differentiation(model, images.device):
            return self._get_surrogates(model, images)[0]

    def use_cache(self, cache: SurrogateCache) -> None:
        """Keep the optimized copies in `cache`, which other attacks on the same model share."""
        self._cache = cache

    def _get_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        def build_surrogates() -> list[Surrogate]:
            # Seeded, so that the optimized form of a randomized model is always the same.
            with seed_global_rngs(RandomStream(()), get_device_and_dtype(model, images)[0]):
                return self._build_surrogates(model, images)

        key = repr((type(self), self._surrogate_cache_key))
        return self._cache.get_or_build(model, key, build_surrogates)

    def _check_gradient_counts(self, counts: Tensor) -> None:
        if self.max_gradients is not None and (count := int(counts.max())) > self.max_gradients:
            raise ConfigError(
                f"The attack computed {count} gradients for one image on this model, over "
                f"max_gradients={self.max_gradients}. Lower its steps or sample counts."
            )

    def _seed_model(self, image: Tensor) -> AbstractContextManager[None]:
        """Key the draws of a randomized model by `image`, of shape (1, C, H, W)."""
        stream = RandomStream((getattr(self, "seed", 0), *compute_image_ids(image), "source"))
        return seed_global_rngs(stream, image.device)

    def get_chunk_size(self, image_size: Size, device: torch.device, bf16: bool) -> int:
        """Return `chunk_size` if it is set, or the default for `image_size`, `device` and
        `bf16`."""
        return self.chunk_size or get_default_chunk_size(device, bf16, image_size, self.input_size)

    def get_batch_size(self, chunk_size: int) -> int:
        """Return the number of images that are attacked together at `chunk_size`."""
        return self.chunks_per_batch * chunk_size

    @property
    def fusion(self) -> SvdFusion | None:
        return None

    @property
    def needs_partners(self) -> bool:
        return False

    @property
    def is_random(self) -> bool:
        """Whether a built-in part draws from the counter-based generator."""
        return False

    @property
    def targeted(self) -> bool:
        return False

    @property
    def norm(self) -> str:
        return "linf"

    @property
    def _surrogate_cache_key(self) -> tuple[object, ...]:
        """The settings on which the optimized copy depends."""
        return self.fusion, self.precision, self.input_size

    @property
    @abstractmethod
    def eps(self) -> float:
        """The upper bound on an image's perturbation, in `norm`."""

    @property
    @abstractmethod
    def gradients(self) -> int:
        """The gradient evaluations per image; an estimate if the count depends on the image."""

    @abstractmethod
    def quantise(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Return the uint8 images to store for `adversarial`, this attack's result on `clean`."""

    @abstractmethod
    def _attack_batch(self, batch: AttackBatch) -> BatchResult:
        """Run the attack's loop on `batch`."""

    @abstractmethod
    def _build_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        """Return the surrogates of `model`. The first provides the gradients."""


def check_class_range(name: str, classes: Tensor, class_count: int) -> None:
    """Raise `DataError` unless `classes`, the argument `name`, are indices below `class_count`."""
    low, high = map(int, torch.aminmax(classes))
    if not 0 <= low <= high < class_count:
        raise DataError(
            f"{name} span {low} to {high}, but the model's classes are 0 to {class_count - 1}."
        )


@contextmanager
def enable_differentiation(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Enable gradients, and disable autocast and TF32, whatever the caller has set."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        disable_tf32(),
        eval_mode(model),
    ):
        yield
