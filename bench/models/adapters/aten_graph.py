"""An interpreter for the JSON graph of a .pt2 file. It calls only tensor and integer operators."""

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.exported import StaticShape, check_eval_mode
from bench.common.errors import ConfigError

ATEN_PREFIX = "torch.ops.aten."
SIZE_OPERATOR_NAMES = "add sub mul truediv floordiv mod neg eq ne lt le gt ge and_ or_"
SIZE_OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in SIZE_OPERATOR_NAMES.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "not")},
    **{"torch.sym_max": max, "torch.sym_min": min, "math.trunc": math.trunc},
}
# These access files, the terminal or memory outside a tensor.
UNSAFE_OPERATOR_NAMES = ("from_file", "_print", "_reshape_alias", "set_", "set", "_unsafe_index")
LITERAL_KINDS = {"as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings"}
Values = dict[str, Any]  # By name in the graph.


class AtenGraph(nn.Module):
    """Runs `graph_module`, a `GraphModule` of torch's export schema, with `tensors` by name."""

    def __init__(self, graph_module: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        graph, signature = graph_module["graph"], graph_module["signature"]
        self._state_names: dict[str, str] = {}  # The attribute for each name in the graph.
        self._input_name = self._register_inputs(signature["input_specs"], tensors)
        sizes = graph["tensor_values"][self._input_name]["sizes"]
        self.static_input_shape: StaticShape = tuple(size.get("as_int") for size in sizes)
        nodes = [
            {key: node[key] for key in ("target", "inputs", "outputs")} for node in graph["nodes"]
        ]
        outputs = [spec.get("user_output") for spec in signature["output_specs"]]
        self._outputs = [output["arg"] for output in outputs if output]
        self._output_keys = _read_output_keys(graph_module, len(self._outputs))
        functions = list(map(_resolve_operator, nodes))
        last_uses = {name: index for index, node in enumerate(nodes) for name in _iter_names(node)}
        last_uses |= dict.fromkeys(_iter_names(self._outputs), -1)
        released_names: list[list[str]] = [[] for _ in range(len(nodes) + 1)]
        for name, index in last_uses.items():
            released_names[index].append(name)
        steps = list(zip(functions, nodes, released_names, strict=False))
        self._list_steps = lambda: steps  # A closure, which copies of this module share.

    def describe_graph(self) -> list[Any]:
        """Return JSON data that identifies the function of this module, apart from its tensors."""
        nodes = [node for _, node, _ in self._list_steps()]
        integer_tensors = [buffer.tolist() for buffer in self.buffers() if _is_integer(buffer)]
        return [nodes, self._state_names, self._outputs, self._output_keys, integer_tensors]

    def forward(self, pixels: Tensor) -> Any:
        sizes = zip(self.static_input_shape, pixels.shape, strict=True)
        if any(expected not in (None, actual) for expected, actual in sizes):
            raise ValueError(
                f"The model was exported for the shape {self.static_input_shape}, "
                f"not {tuple(pixels.shape)}."
            )
        values = {name: getattr(self, attribute) for name, attribute in self._state_names.items()}
        values[self._input_name] = pixels.contiguous()
        for function, node, released_names in self._list_steps():
            _run_node(function, node, values, pixels.device)
            for name in released_names:
                values.pop(name, None)
        outputs = [_decode_argument(output, values, pixels.device) for output in self._outputs]
        if self._output_keys:
            return dict(zip(self._output_keys, outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else outputs

    def _register_inputs(self, specs: list[Any], tensors: Mapping[str, Tensor]) -> str:
        """Register the parameters and buffers of `specs`, and return the name of the pixels."""
        input_names = []
        for index, ((kind, spec),) in enumerate(map(dict.items, specs)):
            if kind == "user_input":
                input_names.append(spec["arg"].get("as_tensor", {}).get("name"))
            elif kind in ("parameter", "buffer", "tensor_constant"):
                tensor, attribute = tensors[spec[f"{kind}_name"]], f"{kind}_{index}"
                self._state_names[spec["arg"]["name"]] = attribute
                if kind == "parameter":
                    self.register_parameter(attribute, nn.Parameter(tensor, requires_grad=False))
                else:
                    self.register_buffer(attribute, tensor)
            elif kind != "constant_input":  # The graph holds its value.
                raise ConfigError(f"it has an input of the unsupported kind {kind}.")
        if len(input_names) != 1 or not input_names[0]:
            raise ConfigError(f"it must take one tensor, not the inputs {input_names}.")
        return input_names[0]


def decode_enum(kind: str, code: int) -> Any:
    """Return the dtype, layout or memory format that the schema's `kind` numbers as `code`."""
    from torch._export.serde import serialize  # Slow to import.

    tables: dict[str, Any] = {
        "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
        "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
        "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    }
    if kind not in tables:
        raise ConfigError(f"The graph has an argument of the unsupported kind {kind}.")
    return tables[kind][code]


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _read_output_keys(graph_module: dict[str, Any], output_count: int) -> list[str]:
    """Return the keys of the outputs if the model returns a flat dict or a `ModelOutput`."""
    tree = json.loads(graph_module["module_call_graph"][0]["signature"]["out_spec"])[1]
    keys = json.loads(tree["context"]) if str(tree["context"]).startswith("[") else []
    has_keys = len(keys) == output_count and all(isinstance(key, str) for key in keys)
    return keys if has_keys else []


def _resolve_operator(node: dict[str, Any]) -> Callable[..., Any]:
    target = node["target"]
    if target in SIZE_OPERATORS:
        return SIZE_OPERATORS[target]
    name, _, overload = target.removeprefix(ATEN_PREFIX).partition(".")
    # TorchScript's builtins, such as `save`, share the namespace but have no dispatcher kernel.
    qualified_name = f"aten::{name}.{overload}".removesuffix(".default")
    is_safe = target.startswith(ATEN_PREFIX) and name not in UNSAFE_OPERATOR_NAMES
    if not (is_safe and torch._C._dispatch_has_kernel(qualified_name)):
        raise ConfigError(
            f"it calls {target}, which is not a tensor operator of ATen. Try saving "
            "program.run_decompositions(), or load a file that you trust in FILE.py:FUNCTION."
        )
    function = getattr(getattr(torch.ops.aten, name), overload)
    flags = {
        argument["name"]: argument["arg"].get("as_bool", argument["arg"].get("as_tensor"))
        for argument in node["inputs"]
    }
    check_eval_mode(function, flags)
    return function


def _iter_names(value: Any) -> Iterator[str]:
    """Yield every string in the JSON `value` that may name a value of the graph."""
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_names(child)
    elif isinstance(value, str):
        yield value


def _run_node(
    function: Callable[..., Any], node: dict[str, Any], values: Values, device: torch.device
) -> None:
    arguments = {
        argument["name"]: _decode_argument(argument["arg"], values, device)
        for argument in node["inputs"]
    }
    if node["target"] in SIZE_OPERATORS:
        result = function(*arguments.values())
    elif node["target"].startswith(f"{ATEN_PREFIX}_assert_tensor_metadata"):
        return  # It would reject autocast.
    else:
        result = function(**arguments)
    results = [result] if len(node["outputs"]) == 1 else result or ()
    for output, value in zip(node["outputs"], results, strict=False):
        names = list(_iter_names(output))
        values.update(zip(names, value if "as_tensors" in output else [value], strict=False))


def _decode_argument(argument: dict[str, Any], values: Values, device: torch.device) -> Any:
    """Return the value of `argument`, an `Argument` of the schema: a dict with one kind as key."""
    ((kind, content),) = argument.items()
    match kind:
        case "as_none":
            return None
        case "as_name":
            return values[content]
        case "as_tensor":
            return values[content["name"]]
        case "as_tensors":
            return [values[tensor["name"]] for tensor in content]
        case "as_float":
            return float(content)  # Infinity is a string.
        case "as_floats":
            return list(map(float, content))
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return _decode_argument(content, values, device)
        case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
            return [_decode_argument(item, values, device) for item in content]
        case "as_device":
            return device  # Not the device of the export.
    return content if kind in LITERAL_KINDS else decode_enum(kind, content)
