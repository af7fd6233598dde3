"""The state that searches share: the model, the budget, and each image's best candidate."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.algorithms.bounded.geometry import is_within_budget
from attacks.algorithms.bounded.losses import Loss
from attacks.budgets import Budget
from attacks.core.counter_rng import RandomKeys
from attacks.core.global_rng import seed_global_rngs
from attacks.core.logits import Forward
from attacks.core.padding import forward_padded
from attacks.core.rng import RandomStream
from attacks.objectives.logits import compute_margin

# A search goes on until a margin is this far below 0, relative to the largest logit, so that the
# rounding errors of another batch size do not undo a success.
EXIT_TOLERANCE = 1e-4
VOTE_DRAW_COUNT = 64
# A search submits many candidates, so one of them would win a simple majority by chance.
MAX_DECISIVE_LABEL_SHARE = 0.25


@dataclass(frozen=True)
class Progress:
    """The results so far for N images. Searches update the tensors in place."""

    images: Tensor  # (N, C, H, W): the success, or else the candidate of lowest margin.
    margins: Tensor
    predictions: Tensor  # The label until a success; negative if the victim has abstained.
    is_broken: Tensor
    forward_counts: Tensor
    gradient_counts: Tensor
    has_invalid_gradient: Tensor  # Some gradient was zero or not finite.
    has_rejected_candidate: Tensor  # The victim did not confirm a misclassification.

    @classmethod
    def create(cls, clean: Tensor, labels: Tensor) -> "Progress":
        """Return the state before any search on `clean` (N, C, H, W) with the (N,) `labels`."""
        mask = torch.zeros_like(labels, dtype=torch.bool)
        return cls(
            images=clean.clone(),
            margins=clean.new_full(labels.shape, math.inf),
            predictions=labels.clone(),
            is_broken=mask.clone(),
            forward_counts=torch.zeros_like(labels),
            gradient_counts=torch.zeros_like(labels),
            has_invalid_gradient=mask.clone(),
            has_rejected_candidate=mask,
        )


@dataclass(frozen=True)
class Search:
    """Evaluates candidates for the N `clean` images, counts the passes and records successes.

    In all methods, `x` is (M, C, H, W) and `rows` holds the (M,) distinct indices of its images in
    `clean`. A copy made by `dataclasses.replace` shares `progress`.
    """

    forward: Forward
    clean: Tensor
    labels: Tensor
    budget: Budget
    keys: RandomKeys
    chunk_size: int
    progress: Progress
    is_randomized: bool = False
    draw_count: int = 1  # Of a randomized model; logits and gradients are means over the draws.
    # Maps `x`, `rows` and `is_final` to the victim's predictions. By default it is `predict`.
    verify: Callable[[Tensor, Tensor, bool], Tensor] | None = None

    def select_unbroken(self, rows: Tensor | None = None) -> Tensor:
        """Return those of `rows`, by default all, that have no success yet."""
        is_unbroken = ~self.progress.is_broken
        return is_unbroken.nonzero()[:, 0] if rows is None else rows[is_unbroken[rows]]

    def get_keys(self, rows: Tensor) -> RandomKeys:
        """Return the random keys of `rows`."""
        return self.keys[rows.cpu().numpy()]

    def derive(self, *key: str | int) -> "Search":
        """Return this search with independent random draws under `key`."""
        return replace(self, keys=self.keys.child(*key))

    def replace_model(self, forward: Forward) -> "Search":
        """Return this search on `forward`, whose margins need not be comparable with the model's.

        It keeps its own `images` and `margins`, and shares the rest of `progress`.
        """
        images, margins = self.progress.images, self.progress.margins
        progress = replace(
            self.progress, images=images.clone(), margins=torch.full_like(margins, math.inf)
        )
        return replace(self, forward=forward, progress=progress)

    @torch.no_grad()
    def compute_logits(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return the (M, classes) logits of `x`.

        A randomized model repeats its draws at each call, so that two results are comparable.
        """
        self.progress.forward_counts[rows] += self.draw_count
        if not self.is_randomized:
            return torch.cat([self._run_forward(chunk) for chunk in x.split(self.chunk_size)])
        draws = self._iter_draws(x, rows, self.draw_count, "logits")
        return torch.stack([logits.mean(0) for logits in draws])

    def compute_gradient(
        self, x: Tensor, rows: Tensor, loss: Loss, targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of `x`, their `loss` for `targets`, and its gradient.

        An image's gradient is zero if any value of it is not finite.
        """
        labels, progress = self.labels[rows], self.progress
        results = []
        if self.is_randomized:
            for index, row in enumerate(rows.tolist()):
                copies = rows.new_full((self.draw_count,), index)
                with self._seed_model(row, "gradient", int(progress.gradient_counts[row])):
                    draws = self._differentiate(
                        x[copies],
                        loss,
                        labels[copies],
                        None if targets is None else targets[copies],
                    )
                results.append([values.mean(0, keepdim=True) for values in draws])
            logits, losses, gradient = map(torch.cat, zip(*results, strict=True))
        else:
            logits, losses, gradient = self._differentiate(x, loss, labels, targets)
        progress.forward_counts[rows] += self.draw_count
        progress.gradient_counts[rows] += self.draw_count
        magnitude = gradient.flatten(1).abs().sum(1)
        is_invalid = ~magnitude.isfinite() | (magnitude == 0)
        if is_invalid.any():
            gradient[is_invalid] = 0
            progress.has_invalid_gradient[rows[is_invalid]] = True
        return logits, losses, gradient

    @torch.no_grad()
    def predict(self, x: Tensor, rows: Tensor, is_final: bool = True) -> Tensor:
        """Return the (M,) classes of `x`, by a vote over new draws if the model is randomized.

        Unless `is_final`, a vote that a wrong class wins narrowly counts for the label.
        """
        if not self.is_randomized:
            return self.compute_logits(x, rows).argmax(1)
        self.progress.forward_counts[rows] += VOTE_DRAW_COUNT
        draws = self._iter_draws(x, rows, VOTE_DRAW_COUNT, "vote")
        votes = torch.stack([F.one_hot(z.argmax(1), z.shape[1]).sum(0) for z in draws])
        labels = self.labels[rows]
        label_share = votes.gather(1, labels[:, None])[:, 0] / VOTE_DRAW_COUNT
        return votes.argmax(1).where((label_share <= MAX_DECISIVE_LABEL_SHARE) | is_final, labels)

    def record(self, x: Tensor, rows: Tensor, logits: Tensor) -> Tensor:
        """Keep each candidate of `x` that has its image's lowest margin so far, and verify it if
        its `logits` are wrong. Return the (M,) mask of the images that remain unbroken.

        The candidates must be within the budget.
        """
        progress = self.progress
        margins = compute_margin(logits, self.labels[rows])
        improved = (margins < progress.margins[rows]).nonzero()[:, 0]
        if len(improved):
            progress.margins[rows[improved]] = margins[improved]
            progress.images[rows[improved]] = x[improved]
            tolerance = EXIT_TOLERANCE * logits[improved].nan_to_num(neginf=0).abs().amax(1)
            wrong = improved[margins[improved] < -tolerance]
            if len(wrong):
                self.submit(x[wrong], rows[wrong], is_final=False)
                progress.has_rejected_candidate[rows[wrong]] |= ~progress.is_broken[rows[wrong]]
        return ~progress.is_broken[rows]

    def submit(self, x: Tensor, rows: Tensor, is_final: bool = True) -> None:
        """Record the victim's predictions on `x`. A wrong class breaks the image."""
        if not is_within_budget(self.budget, x, self.clean[rows]).all():
            raise RuntimeError(f"A search produced an image outside the budget {self.budget}.")
        predictions = (self.verify or self.predict)(x, rows, is_final)
        is_broken = (predictions != self.labels[rows]) & (predictions >= 0)
        self.progress.is_broken[rows] = is_broken
        self.progress.predictions[rows] = predictions
        self.progress.images[rows] = x

    def _run_forward(self, x: Tensor) -> Tensor:
        # A copy, since the model may change its input in place.
        return forward_padded(self.forward, x.clone())

    def _differentiate(
        self, x: Tensor, loss: Loss, labels: Tensor, targets: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = []
        for start in range(0, len(x), self.chunk_size):
            chunk = slice(start, start + self.chunk_size)
            inputs = x[chunk].detach().requires_grad_()
            logits = self._run_forward(inputs)
            losses = loss(logits, labels[chunk], None if targets is None else targets[chunk])
            (gradient,) = torch.autograd.grad(losses.sum(), inputs, materialize_grads=True)
            results.append((logits.detach(), losses.detach(), gradient))
        logits, losses, gradient = map(torch.cat, zip(*results, strict=True))
        return logits, losses, gradient.contiguous()

    def _iter_draws(self, x: Tensor, rows: Tensor, count: int, purpose: str) -> Iterator[Tensor]:
        """Yield the (`count`, classes) logits of each image of `x` under a randomized model."""
        for image, row in zip(x, rows.tolist(), strict=True):
            call_index = int(self.progress.forward_counts[row]) if purpose == "vote" else 0
            with self._seed_model(row, purpose, call_index):
                chunks = image.expand(count, -1, -1, -1).split(self.chunk_size)
                logits = torch.cat([self._run_forward(chunk) for chunk in chunks])
            yield logits

    def _seed_model(self, row: int, *key: str | int) -> AbstractContextManager[None]:
        """Key the model's draws by `row`. It draws per batch, so a batch holds one image."""
        stream = RandomStream((int(self.keys.values[row]), *key))
        return seed_global_rngs(stream, self.clean.device)
