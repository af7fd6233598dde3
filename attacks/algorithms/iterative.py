"""The loop of all attacks that have a budget."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor, nn

from attacks.algorithms.gradients import (
    GradientSettings,
    build_ensemble_access,
    build_gradient_function,
)
from attacks.backward.base import (
    BackwardModifier,
    describe_modifiers,
)
from attacks.backward.passes import (
    Repeat,
    attach_modifiers,
    differentiate_in_context,
)
from attacks.backward.relu import SoftRelu
from attacks.backward.residual import SkipGradient
from attacks.base import AttackBatch, BaseAttack, BatchResult
from attacks.budgets import L2, Budget, BudgetMixin, Linf
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, compute_image_ids, get_image_size, resize
from attacks.core.modules import eval_mode
from attacks.core.rng import RandomStream
from attacks.engine import GradientEngine
from attacks.objectives.features import FeatureDisruption, FeatureObjective
from attacks.objectives.logits import (
    CrossEntropy,
    Objective,
    sum_objective,
)
from attacks.rules.base import Rule, Step
from attacks.rules.reweighting import MemberReweighting
from attacks.rules.steps import PatchWise, Sign, Unit
from attacks.surrogates.ensemble import Ensemble, EnsembleSurrogate
from attacks.surrogates.surrogate import FeatureSurrogate, Surrogate
from attacks.surrogates.svd_fusion import SvdFusion
from attacks.views.base import BatchedView, View
from attacks.views.geometric import NearestDiverse
from attacks.views.mixing import Admix
from bench.common.errors import ConfigError
from bench.common.validation import check_bool, check_integer, check_seed

MAX_VIEW_COUNT = 10_000
FEATURE_SVD_MESSAGE = "A feature attack's loss reads no logits, so SVD fusion does not apply."
FEATURE_ENSEMBLE_MESSAGE = "A feature attack reads one network's layer, so it accepts no ensemble."


@dataclass
class Attack(BudgetMixin, BaseAttack):
    """x <- project(x + rule(gradient of the objective, averaged over the views)), `steps` times.

    An image's result depends on the seed and on that image, not on the other images or their order
    (except that Admix and FTM sample from them unless `partners` is passed).
    """

    type_id = "Attack"
    chunks_per_batch = 2  # DI splits a batch into two sizes; this keeps both chunks about full.

    rule: Rule
    views: Sequence[View] = ()
    budget: Budget = field(default_factory=Linf)
    steps: int = 10
    step_size: float | None = None  # By default eps / steps.
    objective: Objective = field(default_factory=CrossEntropy)
    svd: SvdFusion | None = None
    seed: int = 0
    skip: SkipGradient | None = None
    soft_relu: SoftRelu | None = None
    modifiers: Sequence[BackwardModifier] = field(default=(), kw_only=True)
    compile: bool = field(default=False, kw_only=True)  # On CUDA, also use CUDA graphs.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("steps", self.steps)
        check_bool("compile", self.compile)
        if self.compile and self.precision == "int8":
            raise ConfigError("compile=true cannot be combined with precision=int8.")
        view_count = math.prod(view.copies for view in self._all_views)
        check_integer("The number of views", view_count, MAX_VIEW_COUNT)
        if self.step_size is not None:
            self.budget.check_amount("step_size", self.step_size)
        check_seed(self.seed)
        if not isinstance(self.rule, Unit if isinstance(self.budget, L2) else Sign | PatchWise):
            raise ConfigError(
                f"Invalid outermost rule {type(self.rule).__name__} for norm={self.norm}: it "
                "scales the step, so it must be Sign or PatchWise for linf, and Unit for l2."
            )
        if self.svd and self.feature_layer:
            raise ConfigError(FEATURE_SVD_MESSAGE)
        if self._visits_members and self.feature_layer:
            raise ConfigError(
                "A feature attack's loss reads no logits, so reweight does not apply."
            )

    def perturb(
        self, model: nn.Module, images: Tensor, labels: Tensor, stream: RandomStream
    ) -> Tensor:
        """Return adversarial versions of the (N, C, H, W) `images` with the (N,) `labels`.

        The loop runs on `model` itself, without a copy, optimization or validation. This suits a
        model that changes between calls, as in adversarial training. `stream` keys the draws.
        """
        if self._visits_members or any(m.rewrites_model or m.has_state for m in self.modifiers):
            raise ConfigError(
                "perturb does not copy the model, so it supports neither reweight nor a modifier "
                "that rewrites the model or has a state. Call the attack instead."
            )
        streams = [stream.child(row) for row in range(len(images))]

        def compute_score(views: Tensor, labels: Tensor) -> Tensor:
            logits = model(resize(views, self.input_size or get_image_size(images)))
            return sum_objective(self.objective, logits.float(), labels)

        keys = RandomKeys.from_streams(streams)
        engine = GradientEngine(labels, lambda: streams, None, len(images))
        score = attach_modifiers(compute_score, self.all_modifiers)
        differentiate = differentiate_in_context(score, nullcontext)
        compute_gradient = partial(engine.compute_gradient, differentiate, labels)
        with eval_mode(model):
            return self._run_loop(self._build_step(images, lambda: keys, compute_gradient))

    @property
    def fusion(self) -> SvdFusion | None:
        return self.svd

    @property
    def feature_layer(self) -> str | None:
        return self.objective.layer if isinstance(self.objective, FeatureObjective) else None

    @property
    def effective_step_size(self) -> float:
        """`step_size`, or its default."""
        return self.budget.eps / self.steps if self.step_size is None else self.step_size

    @property
    def all_modifiers(self) -> list[BackwardModifier]:
        """`skip` and `soft_relu`, which have their own fields in stored keys, then `modifiers`."""
        return [modifier for modifier in (self.skip, self.soft_relu, *self.modifiers) if modifier]

    @property
    def needs_partners(self) -> bool:
        is_admix = any(isinstance(view, Admix) for view in self.views)
        return is_admix or any(modifier.needs_partners for modifier in self.modifiers)

    @property
    def is_random(self) -> bool:
        return (
            self.budget.random_start
            or any(rule.is_random for rule in self._list_rules())
            or any(modifier.is_random for modifier in self.modifiers)
            or any(isinstance(view, BatchedView) and view.is_random for view in self.views)
            or (isinstance(self.objective, FeatureObjective) and self.objective.is_random)
        )

    @property
    def targeted(self) -> bool:
        return self.objective.targeted

    @property
    def gradients(self) -> int:
        """The gradient evaluations per image, counted by running the loop without a model."""
        counts = [self.objective.gradients if isinstance(self.objective, FeatureObjective) else 0]

        def count_gradients(x: Tensor, step: Step) -> Tensor:
            counts.append(math.prod(view.copies for view in step.views))
            return x

        keys = RandomKeys.from_streams([RandomStream(())])
        image = torch.zeros(1, 3, 32, 32)  # Large enough for a user's rule that pools or filters.
        self._run_loop(self._build_step(image, lambda: keys, count_gradients))
        extra_counts = (item.count_extra_gradients(len(counts) - 1) for item in self.modifiers)
        return sum(counts) + sum(extra_counts)

    @property
    def _surrogate_cache_key(self) -> tuple[object, ...]:
        modifiers = [item for item in self.all_modifiers if item.rewrites_model or item.has_state]
        settings = describe_modifiers(modifiers), self.feature_layer, self._is_compiled
        return *super()._surrogate_cache_key, *settings

    @property
    def _all_views(self) -> tuple[View, ...]:
        """`views`, after one copy for each pass of the modifiers."""
        repeats = (Repeat(modifier.copies) for modifier in self.modifiers if modifier.copies != 1)
        return *repeats, *self.views

    @property
    def _visits_members(self) -> bool:
        return any(isinstance(rule, MemberReweighting) for rule in self._list_rules())

    @property
    def _is_compiled(self) -> bool:
        """A graph would turn the per-image values of a modifier or of SMER into constants."""
        has_state = self._visits_members or any(item.has_state for item in self.modifiers)
        return self.compile and not has_state

    @property
    def _needs_clean_views(self) -> bool:
        """NAA's release computes FDA's mask from the clean image under each step's DI."""
        is_diverse = any(isinstance(view, NearestDiverse) for view in self.views)
        return is_diverse and isinstance(self.objective, FeatureDisruption)

    def _list_rules(self) -> list[Rule]:
        rules = [self.rule]
        while isinstance(inner := getattr(rules[-1], "inner", None), Rule):
            rules.append(inner)
        return rules

    def _get_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        (surrogate,) = surrogates = super()._get_surrogates(model, images)
        if self._is_compiled and surrogate.is_randomized:
            raise ConfigError(
                "compile=true would fix the random draws of this randomized model. "
                "Set compile=false."
            )
        surrogate.configure(self.all_modifiers)
        return surrogates

    def _build_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        def build_surrogate(
            network: nn.Module, fusion: SvdFusion | None, input_size: Size | None
        ) -> Surrogate:
            size = input_size or self.input_size
            settings = self.precision, size, self._is_compiled, self.all_modifiers
            if self.feature_layer:
                return FeatureSurrogate(network, images, self.feature_layer, *settings)
            return Surrogate(network, images, fusion, *settings)

        if not isinstance(model, Ensemble):
            return [build_surrogate(model, self.svd, None)]
        if self.feature_layer:
            raise ConfigError(FEATURE_ENSEMBLE_MESSAGE)
        fusions = model.split_fusion(self.svd)
        members = map(build_surrogate, model.members, fusions, model.input_sizes)
        return [EnsembleSurrogate(list(members))]

    def _attack_batch(self, batch: AttackBatch) -> BatchResult:
        clean = batch.clean
        get_keys = cache(partial(RandomKeys.from_images, clean, self.seed))
        get_streams = cache(
            lambda: [RandomStream((self.seed, image_id)) for image_id in compute_image_ids(clean)]
        )
        pads_chunks = self._is_compiled or not clean.is_cpu
        engine = GradientEngine(
            batch.labels, get_streams, batch.partners, batch.chunk_size, pads_chunks
        )
        step = self._build_step(clean, get_keys, lambda x, _: x)
        step = step._replace(ensemble=build_ensemble_access(batch, self.targeted))
        settings = GradientSettings(
            self.objective,
            self.all_modifiers,
            self.steps,
            self._is_compiled,
            self._needs_clean_views,
        )
        compute_gradient = build_gradient_function(settings, batch, engine, step)
        adversarial = self._run_loop(step._replace(compute_gradient=compute_gradient))
        gradient_counts = torch.full_like(batch.labels, engine.row_count // len(clean))
        return BatchResult(adversarial, gradient_counts, engine.compute_invalid_gradient_mask())

    def _run_loop(self, first_step: Step) -> Tensor:
        x = clean = first_step.clean
        if self.budget.random_start:
            x = self.budget.start(clean, first_step.get_image_keys())
        state = None
        for index in range(self.steps):
            step = first_step._replace(is_last=index == self.steps - 1, key=(index,))
            delta, state = self.rule.update(x, state, step)
            x = self.budget.project(x + delta, clean)
        return x

    def _build_step(
        self,
        clean: Tensor,
        get_image_keys: Callable[[], RandomKeys],
        compute_gradient: Callable[[Tensor, Step], Tensor],
    ) -> Step:
        """Return the first step of an attack on `clean`."""
        size, eps = (
            self.budget.to_pixel_amount(amount, clean)
            for amount in (self.effective_step_size, self.eps)
        )
        views, is_last = self._all_views, self.steps == 1
        step = Step(is_last, size, eps, clean, views, compute_gradient, get_image_keys, (0,))
        return step._replace(budget=self.budget, seed=self.seed)
