"""The interface of modifiers: changes to the source model's forward or backward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from attacks.acceleration.optimize import OptimizedModel
from attacks.core.modules import copy_frozen, hook_modules
from attacks.core.rows import Rows
from attacks.rules.base import Step
from attacks.views.partners import Partners
from bench.common.type_id import get_type_id
from bench.common.validation import MAX_SAMPLE_COUNT, check_integer

GradientFunction = Callable[[Tensor, Step], Tensor]
PassContext = Callable[[Rows], AbstractContextManager[object]]


class PlainGradientFunction(Protocol):
    def __call__(
        self,
        x: Tensor,
        step: Step,
        attach: PassContext,
        score: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the gradient at `x` (N, C, H, W) without views or any `ModifierState`. Each pass
        runs in `attach(rows)`. `score` maps logits to (N,) values, and replaces the objective."""


class ModifierBatch(NamedTuple):
    """The batch of images for which a modifier creates its state."""

    networks: list[nn.Module]  # The rewritten and optimized copy of each member of the source.
    first_step: Step  # It has the clean images and their keys.
    step_count: int
    partners: Partners | None
    chunk_size: int  # The maximum number of rows per forward pass.
    compute_logits: Callable[[Tensor], Tensor]  # One forward pass of every member.
    compute_plain_gradient: PlainGradientFunction  # Counts as one gradient per image.

    def find_layers[T](self, cls: type[T]) -> list[T]:
        """Return the modules of type `cls` in all `networks`. Optimization may reorder them."""
        modules = (module for network in self.networks for module in network.modules())
        return [module for module in modules if isinstance(module, cls)]


class ModifierState:
    """A modifier's per-image values and random draws, for one attack on one batch."""

    def attach(self, rows: Rows) -> AbstractContextManager[object]:
        """Return the context of the forward and the backward pass of `rows`.

        The model's input has exactly these rows, at the size of the clean images. A layer may run
        twice (SVD fusion) or not at all (a feature objective, or one member of an ensemble).
        """
        return nullcontext()

    def compute_gradient(self, x: Tensor, step: Step, inner: GradientFunction) -> Tensor:
        """Return the gradient at `x` (N, C, H, W). `inner` runs the passes and averages them.

        Update per-image values here, not in `attach`, so that the chunk size changes no result.
        """
        return inner(x, step)


class BackwardModifier:
    """A change to the source model. A subclass is a frozen dataclass whose fields are its
    settings, and overrides any of the methods."""

    copies: int = 1  # The number of passes that each gradient averages, per copy of the views.
    is_random = False

    def __post_init__(self) -> None:
        check_integer(f"{get_type_id(self).lower()} copies", self.copies, MAX_SAMPLE_COUNT)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        """Replace or hook layers of `model` in place, or raise `ConfigError` if none matches.

        `model` is a private copy of one member of the source, and `probe` is a (1, C, H, W) input.
        It is then copied and traced, so a new layer with a custom backward pass or with Python
        state must be an `UntracedModule`.
        """

    def calibrate(self, members: Sequence[tuple[OptimizedModel, Tensor]]) -> "BackwardModifier":
        """Return the modifier to use on `members`: each optimized copy, with its probe."""
        return self

    def attach(self) -> AbstractContextManager[object]:
        """Return a context for each forward pass. It must not depend on the rows or the step."""
        return nullcontext()

    def create_state(self, batch: ModifierBatch) -> ModifierState:
        """Return the state of one attack on `batch`."""
        return ModifierState()

    def count_extra_gradients(self, evaluation_count: int) -> int:
        """Return the state's number of `compute_plain_gradient` calls, in an attack that calls
        its `compute_gradient` `evaluation_count` times."""
        return 0

    @property
    def needs_partners(self) -> bool:
        return False

    @property
    def rewrites_model(self) -> bool:
        return type(self).rewrite_model is not BackwardModifier.rewrite_model

    @property
    def has_state(self) -> bool:
        return type(self).create_state is not BackwardModifier.create_state


def apply_rewrites(
    model: nn.Module, probe: Tensor, modifiers: Sequence[BackwardModifier]
) -> nn.Module:
    """Return a copy of `model` that `modifiers` have rewritten, or `model` if none rewrites."""
    if any(modifier.rewrites_model for modifier in modifiers):
        model = copy_frozen(model)
        for modifier in modifiers:
            modifier.rewrite_model(model, probe)
            model.eval()  # New layers start in training mode.
    return model


@torch.no_grad()
def record_layer_outputs(model: nn.Module, probe: Tensor) -> list[tuple[nn.Module, torch.Size]]:
    """Return the module and the output shape of each call that returns a tensor, in the order in
    which the calls end when `model` runs on `probe`."""
    outputs = []

    def record_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if name and isinstance(output, Tensor):
            outputs.append((module, output.shape))

    with hook_modules(model.named_modules(), record_output):
        model(probe.clone())
    return outputs


def replace_modules(model: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    """Replace each key of `replacements` by its value, under every name that it has in `model`."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])


def describe_modifiers(modifiers: Sequence[BackwardModifier]) -> str:
    """Return a cache key for `modifiers`. Two users' classes may have one name."""
    return repr([(id(type(modifier)), modifier) for modifier in modifiers])
