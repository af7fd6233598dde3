"""Intercept self-attention, however a model computes it.

Fused kernels expose no attention weights to a hook. `AttentionMode` works on function calls, so it
needs no module names, modifies no model, and also applies to a model that fx has rewritten.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MULTI_HEAD_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_UNSUPPORTED_MULTI_HEAD_ARGUMENTS = "bias_k", "key_padding_mask", "attn_mask", "q_proj_weight"
_MATMULS = torch.matmul, Tensor.matmul, Tensor.__matmul__
_SOFTMAXES = torch.softmax, Tensor.softmax, F.softmax
_SCALE_EXPONENTS = {torch.mul: 1, Tensor.mul: 1, torch.div: -1, Tensor.div: -1}
# f(product + bias) = product + f(bias), up to a shape that is restored before the softmax.
_BIAS_OPERATIONS = torch.add, Tensor.add, Tensor.view, Tensor.reshape
_CONVERSIONS = Tensor.to, Tensor.float, Tensor.type_as, Tensor.contiguous


class Attention(NamedTuple):
    """softmax(scale * query key^T + bias) value, for tensors (N, heads, tokens, channels)."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None = None  # Broadcasts to the logits.

    def compute_logits(self) -> Tensor:
        """Return the (N, heads, queries, keys) input of the softmax."""
        logits = (self.query * self.scale) @ self.key.mT
        return logits if self.bias is None else logits + self.bias.to(logits.dtype)

    def compute_fused(self) -> Tensor:
        """Return the output, without storing the weights."""
        bias = None if self.bias is None else self.bias.to(self.query.dtype)
        return F.scaled_dot_product_attention(
            self.query, self.key, self.value, bias, scale=self.scale
        )


class _PartialAttention(NamedTuple):
    """An intermediate result of attention that a model spells out."""

    tensor: Tensor
    version: int  # Of `tensor`. An in-place operation increments it.
    attention: Attention  # Its `value` is not known yet.
    is_normalized: bool


class AttentionMode(TorchFunctionMode, ABC):
    """A context in which `compute_attention` computes each self-attention.

    It recognizes `F.scaled_dot_product_attention`, an unmasked `nn.MultiheadAttention`, and a
    softmax between two matrix products of 4-D tensors.
    """

    _partial: _PartialAttention | None = None

    @abstractmethod
    def compute_attention(self, attention: Attention) -> Tensor:
        """Return the output (N, heads, tokens, channels) of `attention`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            if attention := _parse_fused_attention(*args, **kwargs):
                return self.compute_attention(attention)
        elif func is F.multi_head_attention_forward:
            if outputs := self._compute_multi_head(_MULTI_HEAD_SIGNATURE.bind(*args, **kwargs)):
                return outputs
        elif func is torch.einsum and (operands := _parse_einsum(*args)):
            return self._multiply_matrices(*operands)
        elif func in _MATMULS and len(args) == 2 and not kwargs:
            return self._multiply_matrices(*args)
        partial = self._get_partial(args[0]) if args else None
        result = func(*args, **kwargs)
        if partial and (partial := _advance_partial(partial, func, args[1:], kwargs)):
            self._partial = partial._replace(tensor=result, version=result._version)
        return result

    def _get_partial(self, tensor: object) -> _PartialAttention | None:
        partial = self._partial
        if partial and partial.tensor is tensor and partial.tensor._version == partial.version:
            return partial
        return None

    def _multiply_matrices(self, left: Tensor, right: Tensor) -> Tensor:
        if (partial := self._get_partial(left)) and partial.is_normalized and right.ndim == 4:
            self._partial = None
            return self.compute_attention(partial.attention._replace(value=right))
        product = left @ right
        if left.ndim == right.ndim == 4 and left.shape == right.mT.shape:
            attention = Attention(left, right.mT, right, 1.0)
            self._partial = _PartialAttention(product, product._version, attention, False)
        return product

    def _compute_multi_head(
        self, call: inspect.BoundArguments
    ) -> tuple[Tensor, Tensor | None] | None:
        """A mode does not see the calls inside `F.multi_head_attention_forward`."""
        call.apply_defaults()
        arguments = call.arguments
        inputs = [arguments[name] for name in ("query", "key", "value")]  # (tokens, N, channels)
        if (
            any(arguments[name] is not None for name in _UNSUPPORTED_MULTI_HEAD_ARGUMENTS)
            or arguments["add_zero_attn"]
            or inputs[0].ndim != 3
            or inputs[0].shape != inputs[1].shape
        ):
            return None
        bias = arguments["in_proj_bias"]
        biases = [None] * 3 if bias is None else bias.chunk(3)
        query, key, value = (
            projection.unflatten(2, (arguments["num_heads"], -1)).permute(1, 2, 0, 3)
            for projection in map(F.linear, inputs, arguments["in_proj_weight"].chunk(3), biases)
        )
        attention = Attention(query, key, value, query.shape[-1] ** -0.5)
        heads = self.compute_attention(attention).permute(2, 0, 1, 3).flatten(2)
        output = F.linear(heads, arguments["out_proj_weight"], arguments["out_proj_bias"])
        if not arguments["need_weights"]:
            return output, None
        weights = attention.compute_logits().softmax(-1)
        return output, weights.mean(1) if arguments["average_attn_weights"] else weights


def _parse_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention | None:
    """Return the arguments of `F.scaled_dot_product_attention`, if it is self-attention."""
    if query.ndim != 4 or query.shape != key.shape or dropout_p or is_causal:
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return Attention(query, key, value, scale, attn_mask)


def _parse_einsum(equation: object, *operands: Any) -> tuple[Tensor, Tensor] | None:
    """Return the factors, if `equation` is a matrix product of two 4-D tensors."""
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    equation = equation.replace(" ", "")
    letters = "".join(dict.fromkeys(filter(str.isalpha, equation)))
    if len(letters) != 5:
        return None
    left, right = operands
    equation = equation.translate(str.maketrans(letters, "abcde"))
    if equation == "abcd,abed->abce":
        return left, right.mT
    return (left, right) if equation == "abcd,abde->abce" else None


def _advance_partial(
    partial: _PartialAttention, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> _PartialAttention | None:
    """Return the state after `func(partial.tensor, *args, **kwargs)`, or None if that call is no
    step of attention."""
    if func in _CONVERSIONS or (func is F.dropout and not (kwargs["training"] and kwargs["p"])):
        return partial
    if partial.is_normalized:
        return None
    attention, operand = partial.attention, args[0] if args else kwargs.get("dim")
    if func in _SOFTMAXES and operand in (-1, 3):
        is_unchanged = partial.tensor.shape[:-1] == attention.query.shape[:-1]
        return partial._replace(is_normalized=True) if is_unchanged else None
    if func in _SCALE_EXPONENTS and isinstance(operand, int | float) and not kwargs:
        factor = operand ** _SCALE_EXPONENTS[func]
        bias = None if attention.bias is None else attention.bias * factor
        attention = attention._replace(scale=attention.scale * factor, bias=bias)
    elif func in _BIAS_OPERATIONS:
        bias = torch.zeros_like(partial.tensor) if attention.bias is None else attention.bias
        attention = attention._replace(bias=func(bias, *args, **kwargs))
    else:
        return None
    return partial._replace(attention=attention)
