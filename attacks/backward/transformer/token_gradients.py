"""TGR (Zhang et al. 2023) and ATT (Ming et al. 2024): reduce the variance of a transformer's
gradient, by scaling it in each block and attenuating its extreme tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks.acceleration.optimize import OptimizedModel
from attacks.backward.base import BackwardModifier, GradientFunction, ModifierBatch, ModifierState
from attacks.backward.transformer.attention import Attention
from attacks.backward.transformer.blocks import (
    BLOCK_INPUT,
    MLP_OUTPUT,
    BlockMode,
    check_single_model,
    mark_blocks,
)
from attacks.core.images import Size, get_image_size
from attacks.core.rows import Rows
from attacks.rules.base import Step
from bench.common.validation import check_integer, check_number

LOGITS, QKV = "logits", "qkv"
INITIAL_KEEP_PROBABILITY = 0.99


@dataclass(frozen=True)
class TokenGradientRegularization(BackwardModifier):
    """TGR: in each block, scale the gradient at the attention logits, at the queries, keys and
    values, and at the MLP's output. Then zero its extremes (see `scale_extremes`)."""

    type_id = "TokenGradientRegularization"

    attention: float = 0.25
    qkv: float = 0.75
    mlp: float = 0.5

    def __post_init__(self) -> None:
        for name in ("attention", "qkv", "mlp"):
            check_number(f"regularize {name}", getattr(self, name), high=1)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        mark_blocks(model, probe, "tgr")

    def attach(self) -> BlockMode:
        return _ScalingMode(self.attention, self.qkv, self.mlp)


@dataclass(frozen=True)
class AdaptiveTokenTuning(BackwardModifier):
    """ATT: as TGR, but extremes are multiplied by clip(extreme + adaptation * (1 - sqrt(V / V')),
    0, 1). V is the gradient's variance, and V' that of the result one block later.

    Each gradient also drops random patches of the perturbation. The probability of keeping one
    falls over the steps to keep_offset + keep_scale * its importance in [0, 1].
    """

    type_id = "AdaptiveTokenTuning"
    is_random = True

    attention: float = 0.45
    qkv: float = 0.7
    mlp: float = 0.65
    extreme: float = 0.5
    adaptation: float = 0.01
    truncated_blocks: int = 2  # The last blocks, whose attention logits get no gradient.
    keep_offset: float = 0.4
    keep_scale: float = 0.4

    def __post_init__(self) -> None:
        for name in ("attention", "qkv", "mlp", "extreme", "keep_offset", "keep_scale"):
            check_number(f"adapt {name}", getattr(self, name), high=1)
        check_number("adapt adaptation", self.adaptation)
        if self.truncated_blocks != 0:
            check_integer("adapt truncated_blocks, unless 0,", self.truncated_blocks)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        mark_blocks(model, probe, "att", needs_modules=True)

    def calibrate(self, members: Sequence[tuple[OptimizedModel, Tensor]]) -> BackwardModifier:
        check_single_model("att", len(members))
        return self

    def create_state(self, batch: ModifierBatch) -> ModifierState:
        return _TuningState(self, batch)

    def count_extra_gradients(self, evaluation_count: int) -> int:
        return 1  # For the patches' importance.


def scale_extremes(gradient: Tensor, site: str, factor: Tensor | float) -> Tensor:
    """Multiply the extremes of `gradient` (..., tokens, channels) by `factor` in place.

    At the attention logits they are the row and the column of each head's maximum and minimum, so
    an entry may be multiplied several times. At other sites they are each channel's maximum and
    minimum over the tokens.
    """
    if site == LOGITS:
        token_count, flat, selections = gradient.shape[-1], gradient.flatten(-2), []
        for flat_index in (flat.argmax(-1), flat.argmin(-1)):
            index = flat_index[..., None].expand(gradient.shape[:-1])
            selections.append((-2, (index // token_count).unsqueeze(-2)))
            selections.append((-1, (index % token_count).unsqueeze(-1)))
    else:
        selections = [(-2, gradient.argmax(-2, True)), (-2, gradient.argmin(-2, True))]
    for dim, index in selections:
        gradient.scatter_(dim, index, gradient.gather(dim, index).mul_(factor))
    return gradient


class _ScalingMode(BlockMode):
    def __init__(self, attention: float, qkv: float, mlp: float) -> None:
        super().__init__()
        self._scales = {LOGITS: attention, QKV: qkv, MLP_OUTPUT: mlp}

    def compute_attention(self, attention: Attention) -> Tensor:
        inputs = attention.query, attention.key, attention.value
        qkv = self._hook_gradient(torch.cat(inputs, -1), QKV)
        query, key, value = qkv.split([tensor.shape[-1] for tensor in inputs], -1)
        logits = attention._replace(query=query, key=key).compute_logits()
        return self._hook_gradient(logits, LOGITS).softmax(-1) @ value

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        if site != MLP_OUTPUT:
            return tokens
        # A copy, because a hook on a view is lost if the model modifies the view in place.
        return self._hook_gradient(tokens.flatten(1, -2), site).view_as(tokens).clone()

    def _hook_gradient(self, tensor: Tensor, site: str) -> Tensor:
        if tensor.requires_grad:
            scale = self._scales[site]
            tensor.register_hook(lambda gradient: scale_extremes(gradient * scale, site, 0.0))
        return tensor


class _AdaptiveMode(_ScalingMode):
    def __init__(self, settings: AdaptiveTokenTuning) -> None:
        super().__init__(settings.attention, settings.qkv, settings.mlp)
        self._settings = settings
        self._variances: dict[str, Tensor] = {}  # By site: each row's, in the next block.

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        if site == BLOCK_INPUT and self.block_index == 0:
            self._variances = {}  # SVD fusion runs the blocks twice.
        return super().edit_tokens(tokens, site)

    def _hook_gradient(self, tensor: Tensor, site: str) -> Tensor:
        if tensor.requires_grad and self.block_index is not None:
            is_truncated = self.block_index >= self.block_count - self._settings.truncated_blocks
            scale = 0.0 if site == LOGITS and is_truncated else self._scales[site]
            edit = partial(_edit_adaptively, self._settings, self._variances, site, scale)
            tensor.register_hook(edit)
        return tensor


def _edit_adaptively(
    settings: AdaptiveTokenTuning,
    variances: dict[str, Tensor],
    site: str,
    scale: float,
    gradient: Tensor,
) -> Tensor:
    gradient = gradient * scale
    factor: Tensor | float = settings.extreme
    if (later := variances.get(site)) is not None:
        ratio = (_compute_row_variance(gradient) / later).where(later > 0, 1)
        factor = (settings.extreme + settings.adaptation * (1 - ratio.sqrt())).clamp(0, 1)
    variances[site] = _compute_row_variance(scale_extremes(gradient, site, factor))
    return gradient


def _compute_row_variance(gradient: Tensor) -> Tensor:
    values = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return values.var(list(range(1, gradient.ndim)), keepdim=True)


class _ImportanceMode(_AdaptiveMode):
    """Records each token's sum of feature * gradient, at the input of the last block."""

    def __init__(self, settings: AdaptiveTokenTuning, records: list[Tensor]) -> None:
        super().__init__(settings)
        self._records = records

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        if site != BLOCK_INPUT or self.block_index != self.block_count - 1:
            return super().edit_tokens(tokens, site)
        if tokens.requires_grad:
            feature, records = tokens.detach(), self._records
            tokens.register_hook(lambda gradient: records.append((feature * gradient).sum(-1)))
        return tokens.clone()  # The block may work in place.


class _TuningState(ModifierState):
    def __init__(self, settings: AdaptiveTokenTuning, batch: ModifierBatch) -> None:
        self._settings, self._step_count = settings, batch.step_count
        importance = _compute_patch_importance(settings, batch)
        self._final_probability = settings.keep_offset + settings.keep_scale * importance

    def attach(self, rows: Rows) -> BlockMode:
        return _AdaptiveMode(self._settings)

    def compute_gradient(self, x: Tensor, step: Step, inner: GradientFunction) -> Tensor:
        progress = (int(step.key[0]) + 1) / self._step_count
        probability = progress * self._final_probability + (1 - progress) * INITIAL_KEEP_PROBABILITY
        is_kept = step.keys.child(self._settings.type_id).uniform(probability, 0, 1) <= probability
        mask = F.interpolate(is_kept.to(x.dtype), get_image_size(x), mode="nearest-exact")
        return inner(torch.lerp(step.clean, x, mask), step) * mask


def _compute_patch_importance(settings: AdaptiveTokenTuning, batch: ModifierBatch) -> Tensor:
    """Return the (N, 1, rows, columns) importance of the clean images' patches, in [0, 1]."""
    chunks: list[list[Tensor]] = []  # With SVD fusion, a chunk has a record for each pass.

    def attach(rows: Rows) -> BlockMode:
        chunks.append([])
        return _ImportanceMode(settings, chunks[-1])

    clean = batch.first_step.clean
    batch.compute_plain_gradient(clean, batch.first_step, attach, lambda logits: logits.sum(1))
    tokens = torch.cat([torch.stack(records).sum(0) for records in chunks]).to(clean.dtype)
    grid = infer_patch_grid(tokens.shape[1], get_image_size(clean))
    patches = tokens[:, -math.prod(grid) :].reshape(-1, 1, *grid)
    # Equal to each patch's mean after bilinear upsampling by any even factor.
    patches = F.avg_pool2d(F.interpolate(patches, scale_factor=2, mode="bilinear"), 2)
    patches = patches - patches.amin((2, 3), keepdim=True)
    return (patches / patches.amax((2, 3), keepdim=True)).nan_to_num(0)


def infer_patch_grid(token_count: int, image_size: Size) -> Size:
    """Return the largest grid of at most `token_count` patches that has the aspect ratio of
    `image_size`, or is square. The remaining tokens, such as a class token, come first."""
    height, width = image_size
    grids = [(height // side, width // side) for side in range(1, min(image_size) + 1)]
    grids.append((math.isqrt(token_count),) * 2)
    return max((grid for grid in grids if math.prod(grid) <= token_count), key=math.prod)
