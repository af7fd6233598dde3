"""Run an attack's forward and backward passes under its modifiers."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from attacks.backward.base import (
    BackwardModifier,
    GradientFunction,
    ModifierBatch,
    PassContext,
)
from attacks.core.rows import Rows
from attacks.engine import ChunkFunction, RowFunction, differentiate_score
from attacks.views.base import BatchedView, SlotBatch
from bench.common.type_id import get_type_id


@dataclass(frozen=True)
class Repeat(BatchedView):
    """The identity, which gives each pass of a modifier its own row and key."""

    type_id = "Repeat"

    copies: int

    def transform_chunk(self, images: Tensor, slots: SlotBatch) -> Tensor:
        return images


class ModifierStates:
    """The states of those of `modifiers` that have one, for `batch`."""

    def __init__(self, modifiers: Sequence[BackwardModifier], batch: ModifierBatch) -> None:
        self._states = [
            (get_type_id(modifier), modifier.create_state(batch))
            for modifier in modifiers
            if modifier.has_state
        ]

    def attach(self, rows: Rows) -> ExitStack:
        """Enter the context of every state for `rows`, and return the stack that exits them."""
        with ExitStack() as stack:
            for type_id, state in self._states:
                stack.enter_context(state.attach(rows.with_child_key(type_id)))
            return stack.pop_all()

    def wrap_gradient(self, compute_gradient: GradientFunction) -> GradientFunction:
        """Return `compute_gradient`, called through every state."""
        for _, state in reversed(self._states):
            compute_gradient = partial(state.compute_gradient, inner=compute_gradient)
        return compute_gradient


def attach_modifiers(score: RowFunction, modifiers: Sequence[BackwardModifier]) -> RowFunction:
    """Return `score`, evaluated in the context of each of `modifiers`."""

    def compute_score(views: Tensor, context: Tensor) -> Tensor:
        with ExitStack() as stack:
            for modifier in modifiers:
                stack.enter_context(modifier.attach())
            return score(views, context)

    return compute_score


def differentiate_in_context(score: RowFunction, attach: PassContext) -> ChunkFunction:
    """Return the gradient function of `score`, whose two passes run in `attach(rows)`."""

    def differentiate(views: Tensor, context: Tensor, rows: Rows) -> Tensor:
        with attach(rows):
            return differentiate_score(score, views, context, rows.tracked)

    return differentiate
