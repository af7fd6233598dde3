"""Logits, margins and gradients for the images of a batch that are still being searched."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from attacks.base import AttackBatch
from attacks.core.device import LOGIT_MARGIN_TOLERANCE, disable_tf32
from attacks.core.images import get_image_size
from attacks.core.padding import forward_padded
from attacks.objectives.logits import compute_margin
from attacks.surrogates.surrogate import Surrogate


class MarginEvaluator:
    """Evaluates the model for a minimum-norm attack, and counts each image's gradients.

    Gradients may be computed in bf16. Only the full-precision model decides whether an image is
    adversarial, since the bf16 error exceeds the margin by which these attacks cross the boundary.

    In all methods, `x` is (N, C, H, W) and `rows` holds the (N,) indices of its images in the
    batch.
    """

    def __init__(self, batch: AttackBatch) -> None:
        self._gradient_model = batch.surrogates[0]
        self._full_precision_model = batch.surrogates[-1]
        self._chunk_size = batch.chunk_size
        self.labels = batch.labels
        self.gradient_counts = torch.zeros_like(batch.labels)
        self.invalid_gradient_mask = torch.zeros_like(batch.labels, dtype=torch.bool)

    @property
    def is_full_precision(self) -> bool:
        """Whether `iter_chunks` also uses the full-precision model."""
        return self._gradient_model is self._full_precision_model

    @torch.no_grad()
    def compute_logits(self, x: Tensor) -> Tensor:
        """Return the (N, classes) full-precision logits of `x`."""
        with disable_tf32():
            return torch.cat(
                [
                    _forward_padded(self._full_precision_model, chunk)
                    for chunk in x.split(self._chunk_size)
                ]
            )

    def compute_margin(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Return the true logit minus the largest other of `logits`; negative if adversarial."""
        return compute_margin(logits, self.labels[rows])

    def compute_margin_upper_bound(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Return the margin of `logits` plus a rounding tolerance. If it is negative, the image
        is adversarial in any batch and on any device."""
        max_magnitude = logits.nan_to_num(neginf=0).abs().amax(1)
        return self.compute_margin(logits, rows) + LOGIT_MARGIN_TOLERANCE * max_magnitude

    def compute_margin_and_gradient(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N,) margins of `x` under the gradient model, and their gradients."""
        margins, gradients = [], []
        for chunk, logits, compute_gradient in self.iter_chunks(x, rows):
            margin = self.compute_margin(logits, rows[chunk])
            margins.append(margin.detach())
            gradients.append(compute_gradient(margin))
        gradient = torch.cat(gradients)
        self.invalid_gradient_mask[rows] |= ~gradient.flatten(1).any(1)
        return torch.cat(margins), gradient

    def iter_chunks(
        self, x: Tensor, rows: Tensor
    ) -> Iterator[tuple[slice, Tensor, Callable[[Tensor], Tensor]]]:
        """Yield each chunk's slice of `x`, its logits, and a function from one score per image
        to its gradient (zero where that is not finite). One forward pass serves any number of
        calls."""
        for start in range(0, len(x), self._chunk_size):
            chunk = slice(start, start + self._chunk_size)
            inputs = x[chunk].detach().requires_grad_()

            def compute_gradient(
                scores: Tensor, inputs: Tensor = inputs, chunk: slice = chunk
            ) -> Tensor:
                (gradient,) = torch.autograd.grad(scores.sum(), inputs, retain_graph=True)
                self.gradient_counts[rows[chunk]] += 1
                return gradient.where(broadcast_per_image(gradient.flatten(1).sum(1).isfinite()), 0)

            yield chunk, _forward_padded(self._gradient_model, inputs), compute_gradient


def broadcast_per_image(values: Tensor) -> Tensor:
    """Reshape the (N,) `values` to (N, 1, 1, 1)."""
    return values.view(-1, 1, 1, 1)


def _forward_padded(surrogate: Surrogate, x: Tensor) -> Tensor:
    return forward_padded(lambda padded: surrogate(padded, get_image_size(x)), x)
