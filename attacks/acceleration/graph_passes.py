"""Graph rewrites that preserve the function and speed up the forward and backward passes."""

import copy
import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from attacks.acceleration.onednn import PackedConv, PackedLinear, can_pack
from attacks.core.modules import list_hook_ids

_POOL_DEFAULTS = {
    "kernel_size": None,
    "stride": None,
    "padding": 0,
    "ceil_mode": False,
    "count_include_pad": True,
    "divisor_override": None,
}


def rewrite_graph(root: fx.GraphModule, keep: Collection[nn.Module]) -> None:
    """Apply all `REWRITES` to `root` in place, leaving the modules in `keep` unchanged."""
    graph = _GraphEditor(root, keep)
    for rewrite in REWRITES:
        for node in root.graph.nodes:
            rewrite(graph, node)
    root.delete_all_unused_submodules()
    root.recompile()


class _GraphEditor:
    """The lookups and edits that the rewrites share."""

    def __init__(self, root: fx.GraphModule, keep: Collection[nn.Module]) -> None:
        self.root = root
        self._keep = keep
        self._added_count = 0

    def get_module(self, node: Any, cls: type) -> Any:
        """Return the module that `node` calls, if its type is exactly `cls` and it may change."""
        if not isinstance(node, fx.Node) or node.op != "call_module":
            return None
        module = self.root.get_submodule(str(node.target))
        is_mutable = module not in self._keep and not list_hook_ids(module)
        return module if type(module) is cls and is_mutable else None

    def get_arguments(self, node: fx.Node, *names: str) -> dict[str, Any]:
        """Return the arguments of `node` after the first, by `names`, with attributes resolved."""
        arguments = dict(zip(names, node.args[1:], strict=False)) | dict(node.kwargs)
        return {
            name: operator.attrgetter(str(value.target))(self.root)
            if isinstance(value, fx.Node) and value.op == "get_attr"
            else value
            for name, value in arguments.items()
        }

    def get_average_pool_settings(self, node: fx.Node) -> dict[str, Any] | None:
        """Return the settings of `node` if it is an average pool, as a module or a function."""
        if module := self.get_module(node, nn.AvgPool2d):
            return {name: getattr(module, name) for name in _POOL_DEFAULTS}
        if node.target is F.avg_pool2d:
            return _POOL_DEFAULTS | self.get_arguments(node, *_POOL_DEFAULTS)
        return None

    def add_module(self, module: nn.Module) -> str:
        """Add `module` and return its name, which is new since a replaced module may be shared."""
        self._added_count += 1
        name = f"rewritten_{self._added_count}"
        self.root.add_module(name, module)
        return name

    def erase_node(self, node: fx.Node) -> None:
        """Erase `node`, and the attribute reads and comparisons that only it used."""
        inputs = node.all_input_nodes
        self.root.graph.erase_node(node)
        for source in inputs:
            is_pure = source.op == "get_attr" or source.target in (getattr, operator.eq)
            if is_pure and not source.users:
                self.erase_node(source)


def _drop_rank_check(graph: _GraphEditor, node: fx.Node) -> None:
    """timm's norm layers assert x.ndim == 4, which would count as a second user of x."""
    if node.target is torch._assert and isinstance(condition := node.args[0], fx.Node):
        attribute_read = condition.args[0] if condition.target is operator.eq else None
        if isinstance(attribute_read, fx.Node) and attribute_read.args[1:] == ("ndim",):
            graph.erase_node(node)
    elif node.target is getattr and not node.users:  # Read for the assertion's message.
        graph.erase_node(node)


def _replace_view_with_reshape(graph: _GraphEditor, node: fx.Node) -> None:
    """x.view(n, -1) fails on channels-last memory."""
    if node.op == "call_method" and node.target == "view":
        node.target = "reshape"


def _fold_batch_norm(graph: _GraphEditor, node: fx.Node) -> None:
    """In eval mode BatchNorm is a scale and a shift, which fold into the preceding convolution."""
    names = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
    if module := graph.get_module(node, nn.BatchNorm2d):
        norm = {name: getattr(module, name) for name in names}
    elif node.target is F.batch_norm:
        norm = {"eps": 1e-5} | graph.get_arguments(node, *names)
    else:
        return
    source = node.args[0]
    conv = graph.get_module(source, nn.Conv2d)
    is_constant = not any(isinstance(value, fx.Node) for value in norm.values())
    if not conv or not is_constant or norm["running_mean"] is None or norm.get("training"):
        return
    assert isinstance(source, fx.Node)
    if len(source.users) > 1:
        return
    statistics: list[Any] = [norm.get(name) for name in (*names[:2], "eps", "weight", "bias")]
    weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    source.target = graph.add_module(_copy_with_weights(conv, weight, bias))
    node.replace_all_uses_with(source)
    graph.erase_node(node)


def _move_pool_after_convolution(graph: _GraphEditor, node: fx.Node) -> None:
    """Average pooling commutes with a 1x1 convolution, after which there are fewer channels."""
    conv = graph.get_module(node, nn.Conv2d)
    if not conv or not _is_pointwise(conv) or conv.out_channels >= conv.in_channels:
        return
    pool = node.args[0]
    assert isinstance(pool, fx.Node)
    settings = graph.get_average_pool_settings(pool)
    if not settings or settings["stride"] not in (1, (1, 1)) or len(pool.users) > 1:
        return
    unbiased = _copy_with_weights(conv, conv.weight, None)
    with graph.root.graph.inserting_before(pool):
        pool.update_arg(0, graph.root.graph.call_module(graph.add_module(unbiased), pool.args[:1]))
    # The bias is added after the pool, whose zero padding would attenuate it at the border.
    node.target = graph.add_module(nn.Identity() if conv.bias is None else _Bias(conv.bias))


def _replace_pool_with_box_filter(graph: _GraphEditor, node: fx.Node) -> None:
    """A centered box filter is self-adjoint, and its forward kernel is four times faster."""
    pool = graph.get_average_pool_settings(node)
    if not pool or not isinstance(size := pool["kernel_size"], int) or size % 2 == 0:
        return
    if pool == _POOL_DEFAULTS | {"kernel_size": size, "stride": 1, "padding": size // 2}:
        node.op, node.target = "call_function", _apply_box_filter
        node.args, node.kwargs = (node.all_input_nodes[0], size), {}


def _apply_box_filter(x: Tensor, size: int) -> Tensor:
    return _BoxFilter.apply(x, size)


class _BoxFilter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int) -> Tensor:
        ctx.size = size
        return F.avg_pool2d(x, size, stride=1, padding=size // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _apply_box_filter(grad, ctx.size), None


def _drop_identity(graph: _GraphEditor, node: fx.Node) -> None:
    if graph.get_module(node, nn.Identity):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def _move_relu_after_max_pool(graph: _GraphEditor, node: fx.Node) -> None:
    """The two commute, and the pool leaves a quarter of the values."""
    if not graph.get_module(node, nn.MaxPool2d):
        return
    relu = node.all_input_nodes[0]
    if not graph.get_module(relu, nn.ReLU) or len(relu.users) > 1:
        return
    if len(relu.all_input_nodes[0].users) == 1:  # Another user may rely on an in-place ReLU.
        node.target, relu.target = relu.target, node.target


def _merge_pointwise_siblings(graph: _GraphEditor, node: fx.Node) -> None:
    """1x1 convolutions of one input run as one, which also sums their gradients at no cost."""
    convs = {
        user: conv
        for user in sorted(node.users)
        if (conv := graph.get_module(user, nn.Conv2d)) and _is_pointwise(conv)
    }
    if len(convs) < 2:
        return
    weights = [conv.weight for conv in convs.values()]
    biases = [
        conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias
        for conv in convs.values()
    ]
    first = next(iter(convs))
    merged = _copy_with_weights(convs[first], torch.cat(weights), torch.cat(biases))
    nodes = graph.root.graph
    with nodes.inserting_before(first):
        output = nodes.call_module(graph.add_module(merged), (node,))
        parts = nodes.call_function(_split_channels, (output, [len(weight) for weight in weights]))
        for index, user in enumerate(convs):
            user.replace_all_uses_with(nodes.call_function(operator.getitem, (parts, index)))
    for user in convs:
        graph.erase_node(user)


def _split_channels(x: Tensor, sizes: list[int]) -> list[Tensor]:
    return [part.clone(memory_format=torch.channels_last) for part in x.split(sizes, dim=1)]


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def _copy_with_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> nn.Conv2d:
    conv_copy = copy.copy(conv)
    conv_copy._parameters = {
        "weight": nn.Parameter(weight, requires_grad=False),
        "bias": None if bias is None else nn.Parameter(bias, requires_grad=False),
    }
    conv_copy.out_channels = len(weight)
    return conv_copy


def _pack_convolution(graph: _GraphEditor, node: fx.Node) -> None:
    conv = graph.get_module(node, nn.Conv2d)
    if not conv or not can_pack(conv):
        return
    users = list(node.users)
    relu = len(users) == 1 and bool(graph.get_module(users[0], nn.ReLU))
    node.target = graph.add_module(PackedConv(conv, relu))
    if relu:
        users[0].replace_all_uses_with(node)
        graph.erase_node(users[0])


def _pack_linear(graph: _GraphEditor, node: fx.Node) -> None:
    if (linear := graph.get_module(node, nn.Linear)) and can_pack(linear):
        node.target = graph.add_module(PackedLinear(linear.weight, linear.bias))


REWRITES = [
    _drop_rank_check,
    _drop_identity,
    _replace_view_with_reshape,
    _fold_batch_norm,
    _move_pool_after_convolution,
    _replace_pool_with_box_filter,
    _move_relu_after_max_pool,
    _merge_pointwise_siblings,
    _pack_convolution,
    _pack_linear,
]


class _Bias(nn.Module):
    bias: Tensor

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("bias", bias.detach().view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x.add_(self.bias.to(x.dtype))
