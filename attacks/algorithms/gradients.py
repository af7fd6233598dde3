"""Build the function that gives an iterative attack its gradients on one batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attacks.backward.base import (
    BackwardModifier,
    GradientFunction,
    ModifierBatch,
    PassContext,
    describe_modifiers,
)
from attacks.backward.passes import (
    ModifierStates,
    attach_modifiers,
    differentiate_in_context,
)
from attacks.base import AttackBatch
from attacks.compilation import CompiledGradient
from attacks.core.images import get_image_size
from attacks.core.rows import Rows
from attacks.engine import ChunkFunction, GradientEngine, RowFunction
from attacks.objectives.features import CleanFeatureProvider, FeatureObjective
from attacks.objectives.logits import (
    CrossEntropy,
    Objective,
    sum_objective,
)
from attacks.rules.base import EnsembleAccess, Step, WeightedMember
from attacks.surrogates.surrogate import FeatureSurrogate
from attacks.views.base import View


class GradientSettings(NamedTuple):
    """The settings of an `Attack` on which its gradient function depends."""

    objective: Objective
    modifiers: Sequence[BackwardModifier]
    step_count: int
    is_compiled: bool
    needs_clean_views: bool


def build_gradient_function(
    settings: GradientSettings, batch: AttackBatch, engine: GradientEngine, first_step: Step
) -> GradientFunction:
    """Return the gradient of the objective for `batch`, under its surrogate's modifiers."""
    (surrogate,), size = batch.surrogates, get_image_size(batch.clean)
    objective_score, context = _build_score_function(settings, batch, engine, first_step)

    def compute_plain_gradient(
        x: Tensor,
        step: Step,
        attach: PassContext,
        score: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        plain = (lambda z, _: score(surrogate(z, size)).sum()) if score else objective_score
        measure = differentiate_in_context(attach_modifiers(plain, surrogate.modifiers), attach)
        return engine.compute_mean(measure, context, x, step._replace(views=(), member=None))

    modifier_batch = ModifierBatch(
        [model.network for model, _ in surrogate.list_models()],
        first_step,
        settings.step_count,
        batch.partners,
        batch.chunk_size,
        lambda images: surrogate(images, size),
        compute_plain_gradient,
    )
    states = ModifierStates(surrogate.modifiers, modifier_batch)
    score = attach_modifiers(objective_score, surrogate.modifiers)
    differentiate: ChunkFunction = differentiate_in_context(score, states.attach)
    if settings.is_compiled:
        modifiers = describe_modifiers(settings.modifiers)
        key = type(settings.objective), repr(settings.objective), modifiers, batch.clean.shape[1:]
        graphs = surrogate.compiled_graphs
        differentiate = CompiledGradient(score, graphs, (*key, settings.needs_clean_views))

    def differentiate_member(
        member: WeightedMember, views: Tensor, labels: Tensor, rows: Rows
    ) -> Tensor:
        def score_member(views: Tensor, labels: Tensor) -> Tensor:
            logits = surrogate.compute_member_logits(member.member_index, views, size)
            weighted = logits * rows.select(member.weights)[:, None]
            return sum_objective(settings.objective, weighted, labels)

        score = attach_modifiers(score_member, surrogate.modifiers)
        return differentiate_in_context(score, states.attach)(views, labels, rows)

    def compute_gradient(x: Tensor, step: Step) -> Tensor:
        function = partial(differentiate_member, step.member) if step.member else differentiate
        return engine.compute_gradient(function, context, x, step, settings.needs_clean_views)

    return states.wrap_gradient(compute_gradient)


def _build_score_function(
    settings: GradientSettings, batch: AttackBatch, engine: GradientEngine, first_step: Step
) -> tuple[RowFunction, Tensor]:
    """Return the objective as a function of rows and their context, and the images' context."""
    (surrogate,) = batch.surrogates
    objective, size = settings.objective, get_image_size(batch.clean)
    if not isinstance(objective, FeatureObjective):
        labels = batch.objective_labels
        return lambda x, y: sum_objective(objective, surrogate(x, size), y), labels
    assert isinstance(surrogate, FeatureSurrogate)
    compute_feature = partial(surrogate.compute_feature, image_size=size)

    def compute_importance(
        view: View | None, score: RowFunction, x: Tensor = batch.clean
    ) -> Tensor:
        def compute_row_importance(views: Tensor, labels: Tensor, _: Rows) -> Tensor:
            return surrogate.compute_importance(views, size, lambda z: score(z, labels))

        step = first_step.with_child_key("prepare")._replace(views=(view,) if view else ())
        return engine.compute_mean(compute_row_importance, batch.labels, x, step)

    def compute_loss_gradient(x: Tensor) -> Tensor:
        measure = differentiate_in_context(
            lambda rows, y: sum_objective(CrossEntropy(), surrogate(rows, size), y), nullcontext
        )
        return engine.compute_mean(measure, batch.labels, x, first_step._replace(views=()))

    def prepare_objective(clean: Tensor) -> Tensor:
        def compute_clean_feature() -> Tensor:
            return torch.cat([compute_feature(x) for x in clean.split(batch.chunk_size)])

        provider = CleanFeatureProvider(
            compute_clean_feature,
            compute_importance,
            clean,
            lambda x, score: compute_importance(None, score, x),
            compute_loss_gradient,
        )
        return objective.prepare(provider)

    def score_feature(views: Tensor, prepared: Tensor) -> Tensor:
        return objective(compute_feature(views), prepared).sum()

    if settings.needs_clean_views:
        return lambda views, clean: score_feature(views, prepare_objective(clean)), batch.clean
    return score_feature, prepare_objective(batch.clean)


def build_ensemble_access(batch: AttackBatch, is_targeted: bool) -> EnsembleAccess:
    """Return the logits of each member of the source, for rules that weight them."""
    members, size = batch.surrogates[0].members, get_image_size(batch.clean)

    @torch.no_grad()
    def compute_logits(images: Tensor) -> Tensor:
        chunks = images.split(batch.chunk_size)
        return torch.stack([torch.cat([member(x, size) for x in chunks]) for member in members])

    return EnsembleAccess(len(members), compute_logits, batch.objective_labels, is_targeted)
