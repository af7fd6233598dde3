"""APGD, FAB-T and Square as attacks of their own."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from attacks.algorithms.bounded.apgd import run_apgd
from attacks.algorithms.bounded.fab import run_fab
from attacks.algorithms.bounded.losses import compute_cross_entropy, compute_dlr_loss, rank_targets
from attacks.algorithms.bounded.rounding import REPAIR_STEPS, round_successes
from attacks.algorithms.bounded.search import Progress, Search
from attacks.algorithms.bounded.square import run_square
from attacks.algorithms.minimum_norm.margin import broadcast_per_image
from attacks.base import AttackBatch, BaseAttack, BatchResult
from attacks.budgets import Budget, BudgetMixin, Linf
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import create_probe_image, get_image_size
from attacks.core.modules import get_device_and_dtype
from attacks.core.probe import probe_model
from attacks.surrogates.surrogate import Surrogate
from bench.common.validation import check_integer, check_seed

MAX_STEPS = 1_000_000


@dataclass
class SearchAttack(BudgetMixin, BaseAttack):
    """A search within `budget` that stops at each image's first misclassification.

    It runs in full precision whatever `precision` is, since its successes are narrow. An image
    that it does not break is returned at the lowest margin found.
    """

    chunks_per_batch = 8  # So that chunks stay full as images finish.
    uses_gradients: ClassVar[bool] = True
    feature_layer: ClassVar[None] = None

    budget: Budget = field(default_factory=Linf)
    steps: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("steps", self.steps, MAX_STEPS)
        check_seed(self.seed)

    @property
    def is_random(self) -> bool:
        return True

    @property
    def gradients(self) -> int:
        """The count for an image that is not broken."""
        return self.steps + 1

    @abstractmethod
    def run_search(self, search: Search, clean_logits: Tensor) -> None:
        """Attack the unbroken images of `search`, whose (N, classes) logits are `clean_logits`."""

    def _attack_batch(self, batch: AttackBatch) -> BatchResult:
        surrogate, clean = batch.surrogates[0], batch.clean
        progress = Progress.create(clean, batch.labels)
        search = Search(
            partial(surrogate, image_size=get_image_size(clean)),
            clean,
            batch.labels,
            self.budget,
            RandomKeys.from_images(clean, self.seed),
            batch.chunk_size,
            progress,
            surrogate.is_randomized,
        )
        rows = search.select_unbroken()
        clean_logits = search.compute_logits(clean, rows)
        search.record(clean, rows, clean_logits)
        self.run_search(search, clean_logits)
        rows = progress.is_broken.nonzero()[:, 0]
        if self.max_gradients is not None and self.uses_gradients:  # A repair must fit too.
            repair_cost = (REPAIR_STEPS + 1) * search.draw_count
            rows = rows[progress.gradient_counts[rows] + repair_cost <= self.max_gradients]
        rounded = round_successes(search, rows, [search.forward] if self.uses_gradients else [])
        # Jobs store 8-bit images, so a success that survives rounding replaces the first one.
        is_8bit = (255 * clean - (255 * clean).round()).abs().flatten(1).amax(1) < 1e-5
        adversarial = torch.where(
            broadcast_per_image(rounded.is_broken & is_8bit), rounded.images, progress.images
        )
        is_dead = progress.has_invalid_gradient & ~progress.is_broken
        return BatchResult(progress.images, progress.gradient_counts, is_dead, adversarial)

    def _build_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        return [Surrogate(model, images, None, "fp32", self.input_size)]


@dataclass
class ApgdCe(SearchAttack):
    """APGD on the cross-entropy."""

    type_id = "ApgdCe"

    def run_search(self, search: Search, clean_logits: Tensor) -> None:
        run_apgd(search, search.select_unbroken(), compute_cross_entropy, self.steps)


@dataclass
class ApgdDlr(SearchAttack):
    """APGD on the difference of logits ratio."""

    type_id = "ApgdDlr"

    def run_search(self, search: Search, clean_logits: Tensor) -> None:
        run_apgd(search, search.select_unbroken(), compute_dlr_loss, self.steps)


@dataclass
class MultiTargetAttack(SearchAttack):
    """Attacks the `target_count` likeliest wrong classes in turn. Any wrong class is a success."""

    target_count: int = 9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("target_count", self.target_count)

    def run_search(self, search: Search, clean_logits: Tensor) -> None:
        ranking = rank_targets(clean_logits, search.labels, self.target_count)
        for rank, targets in enumerate(ranking.T):
            self._attack_targets(search.derive(rank), search.select_unbroken(), targets)

    @abstractmethod
    def _attack_targets(self, search: Search, rows: Tensor, targets: Tensor) -> None:
        """Attack the images at `rows`, each toward its entry of the (N,) `targets`."""


@dataclass
class ApgdTargeted(MultiTargetAttack):
    """APGD on the targeted difference of logits ratio."""

    type_id = "ApgdTargeted"

    @property
    def gradients(self) -> int:
        return self.target_count * (self.steps + 1)

    def _attack_targets(self, search: Search, rows: Tensor, targets: Tensor) -> None:
        run_apgd(search, rows, compute_dlr_loss, self.steps, targets)


@dataclass
class FabTargeted(MultiTargetAttack):
    """The targeted Fast Adaptive Boundary attack."""

    type_id = "FabTargeted"

    @property
    def gradients(self) -> int:
        return self.target_count * self.steps

    def _attack_targets(self, search: Search, rows: Tensor, targets: Tensor) -> None:
        run_fab(search, rows, self.steps, targets)


@dataclass
class Square(SearchAttack):
    """The Square attack. Each of its `steps` is at most one query."""

    type_id = "Square"
    uses_gradients = False

    steps: int = 5000

    @property
    def gradients(self) -> int:
        return 0

    def run_search(self, search: Search, clean_logits: Tensor) -> None:
        run_square(search, search.select_unbroken(), range(self.steps))

    def _build_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        probe = create_probe_image((images.shape[1], *(self.input_size or get_image_size(images))))
        if not probe_model(model, probe.to(*get_device_and_dtype(model, images))).has_gradient:
            model = _ZeroGradientModel(model)
        return super()._build_surrogates(model, images)


class _ZeroGradientModel(nn.Module):
    """Gives `model` the gradient that a `Surrogate` requires, which Square never reads."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.inner = [model]  # Not a submodule, whose lack of a gradient a probe would report.

    def forward(self, pixels: Tensor) -> Tensor:
        return self.inner[0](pixels.detach()) + 0 * pixels[:, 0, 0, :1]
