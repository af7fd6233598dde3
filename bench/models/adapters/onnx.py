"""ONNX classifiers, run on the CPU by ONNX Runtime. They have neither gradients nor hooks."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.exported import StaticShape
from attacks.core.images import to_uint8
from bench.common.errors import ConfigError, SpilloverError
from bench.models.adapters.common import get_model_file, import_extra
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec

MAX_MODEL_BYTES = 2**31 - 1  # Protocol Buffers' limit.
INPUT_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
FINAL_ACTIVATIONS = {"Softmax", "LogSoftmax", "Sigmoid"}
COMPILED_OPERATORS = {"EPContext", "Snpe"}  # They hold or name native code.


class OnnxNetwork(nn.Module):
    """Maps (N, C, H, W) pixels to the output of `session`, or to its outputs by name."""

    no_gradient_cause = "ONNX Runtime computes none"

    def __init__(self, session: Any, path: Path) -> None:
        super().__init__()
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_DTYPES:
            found = ", ".join(f"{node.name}: {node.type} {node.shape}" for node in inputs)
            raise ConfigError(f"{path} must take one 4-D float or uint8 batch, not {found}.")
        shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        is_channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        axes = (0, 3, 1, 2) if is_channels_last else (0, 1, 2, 3)
        self.static_input_shape: StaticShape = tuple(shape[axis] for axis in axes)
        self.dtype, self._is_channels_last = INPUT_DTYPES[inputs[0].type], is_channels_last
        self._input_name = inputs[0].name
        self._output_names = [node.name for node in session.get_outputs() if "(float" in node.type]
        self._run = lambda names, feed: session.run(names, feed)  # Copies share this closure.

    def forward(self, pixels: Tensor) -> Tensor | dict[str, Tensor]:
        batch = to_uint8(pixels) if self.dtype == torch.uint8 else pixels.to(self.dtype)
        batch = batch.movedim(1, 3) if self._is_channels_last else batch
        feed = {self._input_name: batch.contiguous().numpy(force=True)}
        try:
            arrays = self._run(self._output_names, feed)
        except Exception as error:  # ONNX Runtime's error types have no other common base.
            raise ValueError(str(error)) from error
        outputs = [torch.from_numpy(array).to(pixels) for array in arrays]
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(self._output_names, outputs, strict=True))


def accepts_model(model: str) -> bool:
    return model.lower().endswith(".onnx")


def load_model(spec: ModelSpec) -> Classifier:
    """Load the file `spec.model`. It takes [0, 1] pixels, unless `spec` sets `mean` or `std`."""
    path = get_model_file(spec)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library is initialized.
    onnx, runtime = (import_extra(name, "onnx", spec) for name in ("onnx", "onnxruntime"))
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        proto = _read_proto(onnx, path)
        if not spec.output:
            _remove_final_activations(proto.graph)
        content = proto.SerializeToString()
        # From bytes and without a registered library, so that the runtime opens no other file.
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except SpilloverError:
        raise
    except Exception as error:  # Protocol Buffers, ONNX and its runtime raise different types.
        raise ConfigError(f"{path} is not a valid ONNX model, or is truncated: {error}") from error
    network = OnnxNetwork(session, path)
    if network.dtype == torch.uint8 and (spec.mean or spec.std):
        raise ConfigError(f"{path} takes uint8 pixels; remove mean and std.")
    model = Classifier(spec, network, {"onnx": hashlib.sha256(content).hexdigest()})
    if network.dtype != torch.uint8:
        model.assumed_settings = spec.find_unspecified_settings({"input_size": None})
    return model


def _read_proto(onnx: Any, path: Path) -> Any:
    """Return the model at `path`, with its external data loaded into it."""
    _check_size(path, byte_count := path.stat().st_size)
    proto = onnx.load_model_from_string(path.read_bytes())
    directory = path.parent.resolve()
    for message in _iter_messages(proto):
        if isinstance(message, onnx.NodeProto) and message.op_type in COMPILED_OPERATORS:
            raise ConfigError(f"{path} has the operator {message.op_type}, which runs native code.")
        if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
            info = onnx.external_data_helper.ExternalDataInfo(message)
            data_path = (directory / info.location).resolve()
            if not (data_path.is_relative_to(directory) and data_path.is_file()):
                raise ConfigError(
                    f"{path} has external data {info.location!r}, which is not a file within "
                    f"{directory}."
                )
            _check_size(path, byte_count := byte_count + (info.length or data_path.stat().st_size))
            onnx.external_data_helper.load_external_data_for_tensor(message, str(directory))
            message.ClearField("data_location")
            del message.external_data[:]
    return proto


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise ConfigError(f"{path} with its external data exceeds the limit of 2 GiB.")


def _iter_messages(message: Any) -> Iterator[Any]:
    """Yield `message` and every nested one, including those of subgraphs and sparse tensors."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            is_repeated = not hasattr(value, "DESCRIPTOR")
            for child in value if is_repeated else [value] * message.HasField(field.name):
                yield from _iter_messages(child)


def _remove_final_activations(graph: Any) -> None:
    """Make `graph` output logits, since the probabilities of a confident model underflow."""
    outputs = {output.name for output in graph.output}
    outputs -= {name for node in graph.node for name in node.input}
    for node in graph.node:
        if node.op_type in FINAL_ACTIVATIONS and outputs.issuperset(node.output):
            node.op_type = "Identity"
            del node.attribute[:]
