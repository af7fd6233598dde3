"""What a `torch.export` graph fixes: its input shape and its training mode."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx, nn

from bench.common.errors import ConfigError

StaticShape = tuple[int | None, ...]  # (N, C, H, W), with None for a dynamic axis.


def get_static_input_shape(model: nn.Module) -> StaticShape | None:
    """Return the input shape of an exported module, or the attribute `static_input_shape`."""
    if isinstance(model, fx.GraphModule):
        examples = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
        if examples and isinstance(examples[0], Tensor):
            return tuple(size if isinstance(size, int) else None for size in examples[0].shape)
    return getattr(model, "static_input_shape", None)


def contains_graph(model: nn.Module) -> bool:
    """Return whether `model` or one of its submodules is an exported graph, without layers."""
    return any(map(get_static_input_shape, model.modules()))


def find_static_batch_size(model: nn.Module) -> int | None:
    """Return the batch size for which `model` or one of its submodules was exported, if any."""
    shapes = map(get_static_input_shape, model.modules())
    return next((shape[0] for shape in shapes if shape and shape[0]), None)


def restore_mode_methods(module: nn.Module) -> None:
    """If `module` is exported, undo the overrides with which its `train` and `eval` raise."""
    if isinstance(module, fx.GraphModule):
        for name in ("train", "eval"):
            vars(module).pop(name, None)
        for node in module.graph.nodes:
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                check_eval_mode(node.target, dict(zip(names, node.args, strict=False)))


def check_eval_mode(operator: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if the ATen `operator` with `arguments` is a layer in training mode."""
    updates_statistics = arguments.get("training") and arguments.get("running_mean") is not None
    if updates_statistics:
        raise ConfigError(
            f"The model was exported in training mode, so {operator} would use the statistics of "
            "each batch. Call model.eval() before torch.export.export."
        )
