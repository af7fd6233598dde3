"""The state of one evaluation at one budget, and the protocols of AutoAttack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from attacks.algorithms.bounded.attacks import (
    ApgdCe,
    ApgdDlr,
    ApgdTargeted,
    FabTargeted,
    SearchAttack,
    Square,
)
from attacks.algorithms.bounded.search import Search
from attacks.core.logits import Forward
from attacks.evaluation.model import EvaluatedModel

EOT_DRAW_COUNT = 20


@dataclass(frozen=True)
class Cascade:
    """What a protocol needs in order to attack the N images of `search`."""

    search: Search
    model: EvaluatedModel
    transfers: dict[str, Forward]  # The victim's logits with a transfer source's gradient.
    clean_logits: Tensor
    gradient_flags: list[str]  # The result of `diagnose_images` for each image.
    stages: list[str]  # The stage that broke each image, or "".

    @contextmanager
    def enter_stage(self, name: str, search: Search | None = None) -> Iterator[Search]:
        """Yield `search` with the draws of the stage `name`, and attribute its successes to it."""
        search = search or self.search
        was_broken = search.progress.is_broken.clone()
        yield search.derive(name)
        progress = search.progress
        if progress is not self.search.progress:  # From `replace_model`.
            self.search.progress.images[progress.is_broken] = progress.images[progress.is_broken]
            if len(rows := search.select_unbroken()):
                images = progress.images[rows]
                self.search.record(images, rows, self.search.compute_logits(images, rows))
        for row in (progress.is_broken & ~was_broken).nonzero()[:, 0].tolist():
            self.stages[row] = name

    def run_attack(self, stage: str, attack: SearchAttack, search: Search) -> None:
        """Run the search of `attack` as `stage`, with the budget and the model of `search`."""
        with self.enter_stage(stage, search) as stage_search:
            attack.run_search(stage_search, self.clean_logits)

    def iter_gradient_searches(self) -> Iterator[tuple[str, Search]]:
        """Yield a stage suffix and a search for the model's gradient, then for each transfer."""
        if self.model.properties.has_gradient:
            yield "", self.search
        for name, forward in self.transfers.items():
            yield f"+{name}", replace(self.search, forward=forward)


def run_standard(cascade: Cascade) -> None:
    """Run APGD-CE, APGD-T, FAB-T and Square, each on the images that are still unbroken."""
    for suffix, search in cascade.iter_gradient_searches():
        cascade.run_attack(f"apgd-ce{suffix}", ApgdCe(), search)
        cascade.run_attack(f"apgd-t{suffix}", ApgdTargeted(), search)
        cascade.run_attack(f"fab-t{suffix}", FabTargeted(), search)
    cascade.run_attack("square", Square(), cascade.search)


def run_rand(cascade: Cascade) -> None:
    """Run APGD-CE and APGD-DLR with gradients that are means over the model's draws."""
    for suffix, search in cascade.iter_gradient_searches():
        if search.is_randomized:  # All draws of another model are equal.
            search = replace(search, draw_count=EOT_DRAW_COUNT)
        cascade.run_attack(f"apgd-ce{suffix}", ApgdCe(), search)
        cascade.run_attack(f"apgd-dlr{suffix}", ApgdDlr(), search)
