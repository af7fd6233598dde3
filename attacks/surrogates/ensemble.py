"""Ensembles of source models."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from attacks.core.callables import to_module
from attacks.core.images import Size, get_image_size, resize
from attacks.core.outputs import extract_scores
from attacks.surrogates.surrogate import Surrogate
from attacks.surrogates.svd_fusion import SvdFusion
from bench.common.errors import ConfigError


class Ensemble(nn.Module):
    """The mean of the logits of `members` (Dong et al. 2018), each at its entry of `input_sizes`.

    An attack optimizes each member separately, and decomposes a layer in each: `svd_layer` is one
    name for all members, or their names joined by +.
    """

    def __init__(
        self, members: Sequence[nn.Module], input_sizes: Sequence[Size | None] | None = None
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(map(to_module, members))
        self.input_sizes = list(input_sizes or [None] * len(members))
        if not members or len(self.input_sizes) != len(members):
            raise ConfigError(
                "An ensemble needs at least one member and one input size per member, not "
                f"{len(members)} members and {len(self.input_sizes)} input_sizes."
            )

    def forward(self, pixels: Tensor) -> Tensor:
        members_and_sizes = zip(self.members, self.input_sizes, strict=True)
        return _average_logits(
            [
                extract_scores(member(resize(pixels, size or get_image_size(pixels))), pixels)
                for member, size in members_and_sizes
            ]
        )

    def split_fusion(self, fusion: SvdFusion | None) -> list[SvdFusion | None]:
        """Return one copy of `fusion` per member, with that member's layer."""
        if fusion is None:
            return [None] * len(self.members)
        layers = fusion.layer.split("+")
        if len(layers) not in (1, len(self.members)):
            raise ConfigError(
                f"svd_layer={fusion.layer!r} names {len(layers)} layers for {len(self.members)} "
                "models: expected one layer, or one per model."
            )
        if len(layers) == 1:
            return [fusion for _ in self.members]
        return [replace(fusion, layer=layer) for layer in layers]


class EnsembleSurrogate(Surrogate):
    """The mean of the logits of the surrogates `members`."""

    def __init__(self, members: list[Surrogate]) -> None:
        _check_class_counts({member.class_count for member in members})
        self._members = members
        self.device, self.class_count = members[0].device, members[0].class_count
        self.precision = " ".join(sorted({member.precision for member in members}))
        self.resizes_back = False
        self.is_randomized = any(member.is_randomized for member in members)
        self.compiled_graphs, self._calibrated = {}, {}

    @property
    def members(self) -> Sequence[Surrogate]:
        return self._members

    def __call__(self, views: Tensor, image_size: Size) -> Tensor:
        indices = range(len(self._members))
        return _average_logits([self.compute_member_logits(i, views, image_size) for i in indices])


def _average_logits(logits: list[Tensor]) -> Tensor:
    _check_class_counts({member_logits.shape[-1] for member_logits in logits})
    return torch.stack(logits).mean(0)


def _check_class_counts(class_counts: set[int]) -> None:
    if len(class_counts) > 1:
        raise ConfigError(
            "An ensemble's models must share their classes, but their class counts are "
            f"{sorted(class_counts)}."
        )
