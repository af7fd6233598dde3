"""Find a transformer's blocks by their structure, and mark their tensors for a `BlockMode`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from attacks.backward.transformer.attention import Attention, AttentionMode
from attacks.core.modules import hook_modules
from bench.common.errors import ConfigError

BLOCK_INPUT, BLOCK_OUTPUT = "block_input", "block_output"
MLP_HIDDEN, MLP_OUTPUT = "mlp_hidden", "mlp_output"


class Block(NamedTuple):
    """Self-attention and the MLP after it."""

    mlp_output_layer: str  # The name of the MLP's last linear layer.
    is_batch_first: bool
    # The name of the module that maps a token sequence through just this block, with attention
    # over the whole sequence. None if there is no such module.
    module: str | None


@dataclass(eq=False)
class _Call:
    """One call of a module on the probe."""

    name: str
    module: nn.Module
    input_shape: torch.Size | None
    output_shape: torch.Size | None = None
    attention_count: int = 0


class _Recorder(AttentionMode):
    """Records each attention, and the linear layers that run before the next one."""

    def __init__(self) -> None:
        super().__init__()
        self.call_counts: Counter[str] = Counter()
        # Each query's shape and call stack, and the call stacks of those linear layers.
        self.segments: list[tuple[torch.Size, list[_Call], list[list[_Call]]]] = []
        self._stack: list[_Call] = []

    def compute_attention(self, attention: Attention) -> Tensor:
        self.segments.append((attention.query.shape, self._stack.copy(), []))
        for call in self._stack:
            call.attention_count += 1
        return attention.compute_fused()

    def push_call(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.call_counts[name] += 1
        self._stack.append(_Call(name, module, _get_shape(inputs[0]) if inputs else None))
        if self.segments and isinstance(module, nn.Linear) and inputs:
            self.segments[-1][2].append(self._stack.copy())

    def pop_call(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self._stack.pop().output_shape = _get_shape(output)


def find_blocks(model: nn.Module, probe: Tensor) -> list[Block]:
    """Return the blocks that `model`, in eval mode, runs on the (1, C, H, W) `probe`, in order.

    A block is self-attention that `AttentionMode` recognizes, then an `nn.Linear` that widens the
    tokens and one that narrows them again.
    """
    recorder = _Recorder()
    hooks = hook_modules(model.named_modules(), recorder.pop_call, recorder.push_call)
    with hooks, torch.no_grad(), recorder:
        model(probe.clone())
    blocks = []
    for query_shape, attention_stack, linear_stacks in recorder.segments:
        if not (stack := _find_mlp_output_stack(linear_stacks)):
            continue
        layer = stack[-1]
        assert layer.output_shape
        if recorder.call_counts[layer.name] > 1 or 1 not in layer.output_shape[:2]:
            continue  # Blocks share the layer, or no axis is the batch.
        owner = next(call for call in reversed(stack) if call in attention_stack)
        is_separate = (
            owner.attention_count == 1
            and owner.input_shape == owner.output_shape == layer.output_shape
            and sorted(layer.output_shape[:-1]) == [query_shape[0], query_shape[2]]
        )
        is_batch_first = layer.output_shape[0] == 1
        blocks.append(Block(layer.name, is_batch_first, owner.name if is_separate else None))
    return blocks


def _find_mlp_output_stack(linear_stacks: list[list[_Call]]) -> list[_Call] | None:
    """Return the stack of the first linear layer that narrows what an earlier one has widened."""
    shapes: list[tuple[int, int]] = []
    for stack in linear_stacks:
        width, hidden_width = stack[-1].module.get_parameter("weight").shape
        # A gated MLP may widen to twice the hidden width.
        if any(columns == width < hidden_width <= rows for rows, columns in shapes):
            return stack if len(stack[-1].output_shape or ()) > 2 else None
        shapes.append((width, hidden_width))
    return None


def _get_shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def mark_blocks(
    model: nn.Module, probe: Tensor, part_name: str, needs_modules: bool = False
) -> None:
    """Rewrite `model` in place, so that it passes its blocks' tensors to an active `BlockMode`.

    Args:
        probe: An input of shape (1, C, H, W).
        part_name: The subject of the `ConfigError` that is raised if `model` has no block.
        needs_modules: Whether to require the `module` of each block.
    """
    if any(isinstance(module, _MarkedModule) for module in model.modules()):
        raise ConfigError(
            f"{part_name} cannot be combined with another part that modifies transformer blocks."
        )
    if not (blocks := find_blocks(model, probe)):
        raise ConfigError(
            f"{part_name} needs a transformer, but the model has no block of self-attention "
            "(F.scaled_dot_product_attention, an unmasked nn.MultiheadAttention, or a softmax "
            "between two matrix products of 4-D tensors) followed by an MLP (an nn.Linear that "
            "widens the tokens and one that narrows them, each called once)."
        )
    for index, block in enumerate(blocks):
        if needs_modules and not block.module:
            raise ConfigError(
                f"{part_name} needs each block to be a separate module that maps a token sequence "
                "to one of the same shape, with attention over the whole sequence. The block of "
                f"{block.mlp_output_layer!r} is not."
            )
        for name, sites in (
            (block.mlp_output_layer, (MLP_HIDDEN, MLP_OUTPUT)),
            (block.module, (BLOCK_INPUT, BLOCK_OUTPUT)),
        ):
            if name:
                module = model.get_submodule(name)
                marked = _MarkedModule(module, sites, index, len(blocks), block.is_batch_first)
                model.set_submodule(name, marked)


def check_single_model(part_name: str, member_count: int) -> None:
    """Require a source of one model, for a part whose state has the shape of its tokens."""
    if member_count > 1:
        raise ConfigError(f"{part_name} needs one transformer, not an ensemble of {member_count}.")


class _MarkedModule(nn.Module):
    """Marks the input and output of `module`. A hook would prevent fx from rewriting it."""

    def __init__(
        self,
        module: nn.Module,
        sites: tuple[str, str],
        index: int,
        block_count: int,
        is_batch_first: bool,
    ) -> None:
        super().__init__()
        self.marked = module
        self._sites, self._position = sites, (index, block_count)
        self._is_batch_first = is_batch_first

    def __getattr__(self, name: str) -> Any:
        """A parent may read the attributes of `module`, as `nn.TransformerEncoder` does."""
        module = vars(self).get("_modules", {}).get("marked")
        if module is None or name.startswith("_"):
            raise AttributeError(name)
        return module if name == "marked" else getattr(module, name)

    def forward(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = self.marked(self._mark(tokens, self._sites[0]), *args, **kwargs)
        return self._mark(output, self._sites[1])

    def _mark(self, tokens: Tensor, site: str) -> Tensor:
        if self._is_batch_first:
            return mark_tokens(tokens, site, *self._position)
        return mark_tokens(tokens.transpose(0, 1), site, *self._position).transpose(0, 1)


def mark_tokens(tokens: Tensor, site: str, index: int, block_count: int) -> Tensor:
    """Return `tokens`, in a call that a `BlockMode` intercepts and that fx keeps in its graph."""
    if not has_torch_function((tokens,)):
        return tokens
    result: Tensor = handle_torch_function(mark_tokens, (tokens,), tokens, site, index, block_count)
    return result


class BlockMode(AttentionMode):
    """A context that can replace the tensors of a model after `mark_blocks`."""

    # Of the running block. The index is None outside a block's module.
    block_index: int | None = None
    block_count = 0

    def compute_attention(self, attention: Attention) -> Tensor:
        return attention.compute_fused()

    def edit_tokens(self, tokens: Tensor, site: str) -> Tensor:
        """Return the replacement of the (N, ..., channels) `tokens` at `site`."""
        return tokens

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not mark_tokens:
            return super().__torch_function__(func, types, args, kwargs)
        tokens, site, index, self.block_count = args
        if site == BLOCK_INPUT:
            self.block_index = index
        tokens = self.edit_tokens(tokens, site)
        if site == BLOCK_OUTPUT:
            self.block_index = None
        return tokens
