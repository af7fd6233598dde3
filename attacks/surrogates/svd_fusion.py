"""SVD logit fusion (arXiv:2305.01361), for any network and any dominator layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.layers import DominatorLayer
from attacks.core.probe import HookNotCalledError
from attacks.surrogates.low_rank import low_rank
from bench.common.validation import check_integer, check_number


@dataclass(frozen=True)
class SvdFusion:
    """beta * logits + (1 - beta) * the logits of the layer's top-k SVD feature."""

    type_id = "SvdFusion"

    layer: str = "auto"
    beta: float = 0.5
    top_k: int = 1

    def __post_init__(self) -> None:
        check_number("svd_beta", self.beta, high=1)
        check_integer("svd_top_k", self.top_k)


class FusedNetwork:
    """Appends the decomposed feature along the batch axis, so that the later layers run once.

    It hooks `layer` permanently, so that must belong to a private copy of the model. `static`
    is passed to `low_rank`.
    """

    def __init__(
        self,
        network: Callable[[Tensor], Tensor],
        layer: nn.Module,
        dominator: DominatorLayer,
        fusion: SvdFusion,
        static: bool = False,
    ) -> None:
        self._static = static
        self._network = network
        self._dominator = dominator
        self._fusion = fusion
        self._transforms: list[Callable[[Tensor], Tensor]] = []
        self._uses_one_pass = True
        # A hook that referenced self would keep the network alive in a cycle.
        transforms = self._transforms

        def apply_transform(module: nn.Module, inputs: Any, feature: Tensor) -> Tensor:
            return transforms.pop()(feature) if transforms else feature

        layer.register_forward_hook(apply_transform)

    def select_pass_count(self, probe: Tensor, logits: Tensor, keeps_rows: bool = False) -> None:
        """Use two passes if `keeps_rows`, or if forward() fixes the batch size early, as in
        x.view(n, -1).

        `logits` is the network's output for the (1, C, H, W) `probe`.
        """
        if keeps_rows:
            self._uses_one_pass = False
            return
        try:
            doubled = self._run_with_transform(probe, lambda feature: torch.cat([feature, feature]))
            self._uses_one_pass = doubled.shape == (2 * len(logits), *logits.shape[1:])
        except (RuntimeError, AssertionError):
            self._uses_one_pass = False

    def __call__(self, pixels: Tensor) -> Tensor:
        run = self._run_one_pass if self._uses_one_pass else self._run_two_passes
        plain, decomposed = run(pixels)
        return torch.lerp(decomposed, plain, self._fusion.beta)

    def _run_one_pass(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self._run_with_transform(
            pixels, lambda x: torch.cat([x, self._decompose_feature(x)])
        ).chunk(2)

    def _run_two_passes(self, pixels: Tensor) -> tuple[Tensor, ...]:
        decomposed = []

        def record_decomposition(feature: Tensor) -> Tensor:
            decomposed.append(self._decompose_feature(feature))
            return feature.clone()  # The next layer may work in place.

        return self._run_with_transform(pixels, record_decomposition), self._run_with_transform(
            pixels.detach(), lambda _: decomposed[0].clone()
        )

    def _run_with_transform(self, pixels: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        self._transforms.append(transform)
        try:
            logits = self._network(pixels)
            if self._transforms:
                raise HookNotCalledError(self._dominator.name)
            return logits
        finally:
            self._transforms.clear()

    def _decompose_feature(self, feature: Tensor) -> Tensor:
        return decompose(feature, self._dominator, self._fusion.top_k, self._static)


def decompose(feature: Tensor, dominator: DominatorLayer, k: int, static: bool = False) -> Tensor:
    """Return the rank-`k` approximation of each image's `feature`, the output of `dominator`."""
    matrices = feature.flatten(1, -2) if dominator.channels_last else feature.flatten(2)
    # The approximation commutes with transposing, so follow the memory layout to avoid a copy.
    if matrices.mT.is_contiguous():
        return low_rank(matrices.mT, k, static=static).mT.reshape(feature.shape)
    return low_rank(matrices, k, static=static).reshape(feature.shape)
