"""`torch.export` programs in a .pt2 file.

`torch.export.load` unpickles weights and example inputs, evaluates shape expressions, compiles
names and guards into Python, and loads native libraries. So this module reads only the graph's JSON
and the raw tensors, and `AtenGraph` interprets them.
"""

import json
import zipfile
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from bench.common.errors import ConfigError, SpilloverError
from bench.models.adapters.aten_graph import AtenGraph, decode_enum
from bench.models.adapters.common import get_model_file
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec
from bench.storage.files import compute_content_key

SCHEMA_MAJOR_VERSION = 8
GRAPH_FILE = "models/model.json"
PAYLOAD_CONFIGS = (
    PurePosixPath("data/weights/model_weights_config.json"),
    PurePosixPath("data/constants/model_constants_config.json"),
)


def accepts_model(model: str) -> bool:
    return model.lower().endswith(".pt2")


def load_model(spec: ModelSpec) -> Classifier:
    """Load the file `spec.model`. It takes [0, 1] pixels, unless `spec` sets `mean` or `std`."""
    path = get_model_file(spec)
    try:
        with zipfile.ZipFile(path) as archive:
            # torch stores its records uncompressed, so this also bounds the memory use.
            if sum(entry.file_size for entry in archive.infolist()) > 2 * path.stat().st_size:
                raise ConfigError("it is compressed, which torch.export.save never does.")
            root = archive.namelist()[0].partition("/")[0]
            network = _read_program(lambda name: archive.read(f"{root}/{name}"))
    except SpilloverError as error:
        raise ConfigError(f"Cannot load {path}: {error}") from error
    except Exception as error:  # The exception type depends on how the file is corrupt.
        raise ConfigError(
            f"{path} is not a file of torch.export.save from PyTorch 2.9 or later, or is truncated "
            f"({type(error).__name__}: {error})."
        ) from error
    model = Classifier(spec, network, {"exported": compute_content_key(network.describe_graph())})
    model.assumed_settings = spec.find_unspecified_settings({"input_size": None})
    return model


def _read_program(read_record: Callable[[object], bytes]) -> AtenGraph:
    program = json.loads(read_record(GRAPH_FILE))
    if (version := program["schema_version"]["major"]) != SCHEMA_MAJOR_VERSION:
        raise ConfigError(f"its schema version is {version}; expected {SCHEMA_MAJOR_VERSION}.")
    tensors, storages = {}, {}
    for config_path in PAYLOAD_CONFIGS:
        for name, payload in json.loads(read_record(config_path))["config"].items():
            if payload["use_pickle"]:
                raise ConfigError(f"{name} is a pickled object, and loading it can run code.")
            if (record := config_path.with_name(payload["path_name"])) not in storages:
                storages[record] = bytearray(read_record(record))
            tensors[name] = _decode_tensor(storages[record], payload["tensor_meta"])
    return AtenGraph(program["graph_module"], tensors)


def _decode_tensor(storage: bytearray, meta: dict[str, Any]) -> Tensor:
    dtype = decode_enum("as_scalar_type", meta["dtype"])
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    values = torch.frombuffer(storage, dtype=dtype) if storage else torch.empty(0, dtype=dtype)
    return values.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
