"""LL2S (arXiv:2504.10804): average the gradient over random edits of a transformer's blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks.acceleration.optimize import OptimizedModel
from attacks.backward.base import BackwardModifier, GradientFunction, ModifierBatch, ModifierState
from attacks.backward.transformer.attention import Attention
from attacks.backward.transformer.blocks import (
    BLOCK_INPUT,
    BLOCK_OUTPUT,
    MLP_HIDDEN,
    BlockMode,
    check_single_model,
    mark_blocks,
)
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import to_device_tensor
from attacks.core.rows import Rows
from attacks.rules.base import Step
from bench.common.arrays import Array
from bench.common.errors import ConfigError
from bench.common.validation import check_integer, check_number

OPERATIONS = APPEND_CLEAN, SPARSIFY, PERMUTE_HEADS, MIX_EXPERTS = range(4)
PERMUTATION_PROBABILITY = 0.5
MIN_EXPERT_COUNT, MAX_EXPERT_COUNT = 2, 5
ROBUST_TOKEN_STD = 10.0


@dataclass(frozen=True)
class Redundancy(BackwardModifier):
    """In each of `copies` passes, each block draws one of four operations:

    - Append the keys and values of `clean_fraction` of the clean image's tokens.
    - Zero each attention weight with probability `sparsity`.
    - Half of the time, permute the attention maps among `head_fraction` of the heads.
    - Average 2 to 5 copies of the MLP, each with the hidden `dropout`.

    The blocks also process `robust_tokens` extra tokens per image. They start as noise, and take a
    step of `token_step_size` that lowers the objective between any two gradients of the attack.
    """

    type_id = "Redundancy"
    is_random = True

    copies: int = 20
    clean_fraction: float = 0.3
    sparsity: float = 0.4
    head_fraction: float = 0.45
    dropout: float = 0.3
    robust_tokens: int = 400
    token_step_size: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("clean_fraction", "sparsity", "head_fraction", "dropout"):
            check_number(f"redundancy {name}", getattr(self, name), high=1)
        check_number("redundancy token_step_size", self.token_step_size)
        if self.robust_tokens != 0:
            check_integer("redundancy robust_tokens, unless 0,", self.robust_tokens, high=2000)

    @property
    def updates_tokens(self) -> bool:
        return bool(self.robust_tokens and self.token_step_size)

    def rewrite_model(self, model: nn.Module, probe: Tensor) -> None:
        mark_blocks(model, probe, "ll2s", needs_modules=True)
        try:
            with torch.no_grad(), _CleanPassMode(self, RandomKeys(np.zeros(1, np.uint64))) as mode:
                model.eval()(probe.clone())
            mode.collect_tokens()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConfigError(
                "ll2s needs blocks that have equal shapes and accept a sequence with "
                f"robust_tokens={self.robust_tokens} more tokens, but the model raises: {error}"
            ) from error

    def calibrate(self, members: Sequence[tuple[OptimizedModel, Tensor]]) -> BackwardModifier:
        check_single_model("ll2s", len(members))
        return self

    def create_state(self, batch: ModifierBatch) -> ModifierState:
        return _RedundancyState(self, batch)

    def count_extra_gradients(self, evaluation_count: int) -> int:
        return evaluation_count - 1 if self.updates_tokens else 0


class _ExtraTokens(NamedTuple):
    """The tokens that LL2S adds, for N images or rows."""

    robust: Tensor  # (N, tokens, channels)
    clean_keys: Tensor  # (N, heads, tokens, channels), like `clean_values`.
    clean_values: Tensor


class _RobustTokenMode(BlockMode):
    """Appends the robust tokens `initial` to the first block's input. They are removed after each
    block and appended to the next, so that no other layer sees a change of shape."""

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self._initial = initial

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        if site == BLOCK_INPUT:
            if self.block_index == 0:
                self._robust = self._initial
            return torch.cat([tokens, self._robust.to(tokens.dtype)], 1)
        if site == BLOCK_OUTPUT:
            token_count = tokens.shape[1] - self._robust.shape[1]
            self._robust = tokens[:, token_count:]
            return tokens[:, :token_count].clone()  # The next layer may work in place.
        return tokens


class _CleanPassMode(_RobustTokenMode):
    """Draws the robust tokens of the images with `keys`, and samples their clean tokens.

    As in the authors' code, all clean tokens of an image come from one block: the first to draw
    `APPEND_CLEAN`, whose index has a geometric distribution.
    """

    def __init__(self, settings: Redundancy, keys: RandomKeys) -> None:
        super().__init__(torch.empty(0))  # Their width is not known yet.
        self._settings, self._keys = settings, keys
        self._samples: dict[int, tuple[Tensor, Tensor]] = {}  # Keys and values, by block.

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        if site == BLOCK_INPUT and self.block_index == 0:
            shape = len(tokens), self._settings.robust_tokens, tokens.shape[2]
            like = tokens.new_empty(shape, dtype=torch.promote_types(tokens.dtype, torch.float32))
            self._initial = self._keys.child("robust").normal(like, ROBUST_TOKEN_STD)
        return super().edit_tokens(tokens, site)

    def compute_attention(self, attention: Attention) -> Tensor:
        # SVD fusion runs the blocks a second time, on a decomposed feature.
        if self.block_index is not None and self.block_index not in self._samples:
            self._samples[self.block_index] = self._sample_tokens(attention)
        return attention.compute_fused()

    def _sample_tokens(self, attention: Attention) -> tuple[Tensor, Tensor]:
        image_count, head_count, token_count, _ = attention.key.shape
        draws = self._keys.child("tokens").scalars(head_count * (token_count - 1))
        order = 1 + draws.reshape(image_count, head_count, -1).argsort()  # Without a class token.
        order = order[..., : int(self._settings.clean_fraction * token_count), None]
        index = to_device_tensor(order, attention.key.device)
        return attention.key.take_along_dim(index, 2), attention.value.take_along_dim(index, 2)

    def collect_tokens(self) -> _ExtraTokens:
        """Return the result of the forward pass."""
        draws = self._keys.child("block").scalars(1)[:, 0]
        blocks = (np.log1p(-draws) / np.log1p(-1 / len(OPERATIONS))).astype(int) % self.block_count
        index = to_device_tensor(
            blocks * len(blocks) + np.arange(len(blocks)), self._initial.device
        )
        keys, values = (torch.cat(tensors) for tensors in zip(*self._samples.values(), strict=True))
        return _ExtraTokens(
            self._initial, keys.index_select(0, index), values.index_select(0, index)
        )


class _RandomBlockMode(_RobustTokenMode):
    """Applies each row's operations. The rows that drew the same one run together."""

    def __init__(self, settings: Redundancy, keys: RandomKeys, extra: _ExtraTokens) -> None:
        super().__init__(extra.robust)
        self._settings, self._keys, self._extra = settings, keys, extra

    def compute_attention(self, attention: Attention) -> Tensor:
        if self.block_index is None:
            return attention.compute_fused()
        keys, operations = self._draw_operations()
        heads = self._draw_heads(keys, operations, attention.query.shape[1])
        # The other two operations share one fused call.
        groups = np.minimum(operations, PERMUTE_HEADS)
        outputs = []
        for operation in np.unique(groups):
            rows = np.flatnonzero(groups == operation)
            selected = _select_rows(attention, rows, heads[rows])
            if operation == SPARSIFY:
                weights = selected.compute_logits().softmax(-1)
                is_kept = keys[rows].child("mask").uniform(weights, 0, 1) > self._settings.sparsity
                outputs.append((weights * is_kept) @ selected.value)
            elif operation == APPEND_CLEAN:
                outputs.append(self._append_clean_tokens(selected, rows).compute_fused())
            else:
                outputs.append(selected.compute_fused())
        order = to_device_tensor(groups.argsort(kind="stable").argsort(), attention.query.device)
        return torch.cat(outputs).index_select(0, order)

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        if site != MLP_HIDDEN:
            return super().edit_tokens(tokens, site)
        keys, operations = self._draw_operations()
        if not len(rows := np.flatnonzero(operations == MIX_EXPERTS)):
            return tokens
        index = to_device_tensor(rows, tokens.device)
        hidden = tokens.index_select(0, index)
        # The next layer is affine, so the mean of the experts is one pass with their mean mask.
        return tokens.index_copy(0, index, hidden * self._draw_mean_mask(keys[rows], hidden))

    def _draw_operations(self) -> tuple[RandomKeys, Array]:
        """Return each row's key and operation in the running block."""
        assert self.block_index is not None
        keys = self._keys.child(self.block_index)
        return keys, (keys.scalars(1)[:, 0] * len(OPERATIONS)).astype(int)

    def _draw_heads(self, keys: RandomKeys, operations: Array, head_count: int) -> Array:
        """Return, for each row and head, the head whose attention map it uses."""
        draws = keys.child("heads").scalars(head_count + 1)
        chosen = draws[:, 1:].argsort()[:, : int(self._settings.head_fraction * head_count)]
        heads = np.tile(np.arange(head_count), (len(keys), 1))
        is_permuted = (operations == PERMUTE_HEADS) & (draws[:, 0] < PERMUTATION_PROBABILITY)
        np.put_along_axis(heads, chosen, np.where(is_permuted[:, None], np.sort(chosen), chosen), 1)
        return heads

    def _draw_mean_mask(self, keys: RandomKeys, like: Tensor) -> Tensor:
        draws = keys.child("count").scalars(1)
        counts = (MIN_EXPERT_COUNT + draws * (MAX_EXPERT_COUNT - MIN_EXPERT_COUNT + 1)).astype(int)
        shares = (np.arange(MAX_EXPERT_COUNT) < counts) / counts
        mask = torch.zeros_like(like)
        for expert, share in enumerate(to_device_tensor(shares.T, like.device, like.dtype)):
            is_kept = keys.child("expert", expert).uniform(like, 0, 1) > self._settings.dropout
            mask += share.view(-1, 1, 1) * is_kept
        return mask

    def _append_clean_tokens(self, attention: Attention, rows: Array) -> Attention:
        index = to_device_tensor(rows, attention.key.device)
        keys, values = (tensor.index_select(0, index) for tensor in self._extra[1:])
        return attention._replace(
            key=torch.cat([attention.key, keys], 2),
            value=torch.cat([attention.value, values], 2),
            bias=None if attention.bias is None else F.pad(attention.bias, [0, keys.shape[2]]),
        )


def _select_rows(attention: Attention, rows: Array, heads: Array) -> Attention:
    """Return the `rows` of `attention`, with the attention maps of `heads` (rows, heads)."""
    query, key, value, scale, bias = attention
    indices = to_device_tensor((rows[:, None] * heads.shape[1] + heads).ravel(), query.device)

    def select_maps(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, indices).unflatten(0, heads.shape)

    if bias is not None:
        bias = select_maps(bias.expand(*query.shape[:3], key.shape[2]))
    value = value.index_select(0, to_device_tensor(rows, query.device))
    return Attention(select_maps(query), select_maps(key), value, scale, bias)


class _RedundancyState(ModifierState):
    def __init__(self, settings: Redundancy, batch: ModifierBatch) -> None:
        self._settings, self._batch = settings, batch
        clean, keys = batch.first_step.clean, batch.first_step.get_image_keys()
        chunks = []
        for start in range(0, len(clean), batch.chunk_size):
            images = slice(start, start + batch.chunk_size)
            mode = _CleanPassMode(settings, keys[images].child(settings.type_id))
            with torch.no_grad(), mode:
                batch.compute_logits(clean[images])
            chunks.append(mode.collect_tokens())
        self._extra = _ExtraTokens(*map(torch.cat, zip(*chunks, strict=True)))
        self._momentum = torch.zeros_like(self._extra.robust)
        self._is_first_gradient = True

    def attach(self, rows: Rows) -> BlockMode:
        extra = _ExtraTokens(*map(rows.select, self._extra))
        return _RandomBlockMode(self._settings, rows.keys, extra)

    def compute_gradient(self, x: Tensor, step: Step, inner: GradientFunction) -> Tensor:
        if self._settings.updates_tokens and not self._is_first_gradient:
            self._batch.compute_plain_gradient(x, step, self._accumulate_token_gradient)
            self._extra.robust.sub_(self._momentum.sign(), alpha=self._settings.token_step_size)
        self._is_first_gradient = False
        return inner(x, step)

    @contextmanager
    def _accumulate_token_gradient(self, rows: Rows) -> Iterator[None]:
        tokens = rows.track_gradient(rows.select(self._extra.robust))
        with _RobustTokenMode(tokens):
            yield
        if tokens.grad is not None:  # A feature objective may end before the first block.
            rows.accumulate(self._momentum, tokens.grad)
