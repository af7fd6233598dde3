"""Round successes to 8 bits, and repair those that rounding undoes."""

from dataclasses import replace

from torch import Tensor

from attacks.algorithms.bounded.apgd import run_apgd
from attacks.algorithms.bounded.losses import Loss, compute_margin_loss
from attacks.algorithms.bounded.search import Progress, Search
from attacks.algorithms.bounded.square import run_square
from attacks.core.images import to_uint8

REPAIR_STEPS = 20
REPAIR_ITERATIONS = range(200, 700)


def round_successes(search: Search, rows: Tensor, has_gradient: bool) -> Progress:
    """Return the state of a search on 8-bit images, which starts from the successes at `rows`.

    Its images are multiples of 1/255 at `rows`. Its passes are counted in `search.progress`.
    """
    progress = replace(
        Progress.create(search.clean, search.labels),
        forward_counts=search.progress.forward_counts,
        gradient_counts=search.progress.gradient_counts,
    )
    if not len(rows):
        return progress
    clean = to_uint8(search.clean).to(search.clean.dtype) / 255
    rounded = _RoundedSearch(
        **vars(replace(search.derive("8-bit"), clean=clean, progress=progress))
    )
    rounded.submit(search.progress.images[rows], rows)
    rows = rounded.select_unbroken(rows)
    if len(rows) and search.budget.eps * 255 > 1 - 1e-6:  # A smaller budget admits no change.
        start = search.budget.project(search.progress.images[rows], clean[rows])
        if has_gradient:
            run_apgd(rounded, rows, compute_margin_loss, REPAIR_STEPS, start=start)
        else:
            run_square(rounded, rows, REPAIR_ITERATIONS, start)
        rows = rounded.select_unbroken(rows)
        progress.images[rows] = rounded.round(progress.images[rows], rows)
    return progress


class _RoundedSearch(Search):
    """Evaluates each candidate after rounding it."""

    def round(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.budget.quantise(x, self.clean[rows]).to(x.dtype) / 255

    def compute_logits(self, x: Tensor, rows: Tensor) -> Tensor:
        return super().compute_logits(self.round(x, rows), rows)

    def compute_gradient(
        self, x: Tensor, rows: Tensor, loss: Loss, targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return super().compute_gradient(self.round(x, rows), rows, loss, targets)

    def submit(self, x: Tensor, rows: Tensor, is_final: bool = True) -> None:
        super().submit(self.round(x, rows), rows, is_final)
