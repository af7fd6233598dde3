"""Execute a user's `file.py:name`. No other module executes a user's file."""

import hashlib
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attacks.core.callables import CallableModel, to_module
from attacks.core.modules import is_quantized, remove_compilation
from bench.common.errors import ConfigError, SpilloverError
from bench.common.objects import is_object_reference, resolve_object
from bench.models.in_memory import compute_object_digest, copy_model

STANDARD_LIBRARY_DIRECTORY = sysconfig.get_path("stdlib")
# An editable install keeps these outside site-packages.
FIRST_PARTY_DIRECTORIES = [
    Path(__file__).parents[2] / package
    for package in ("attacks", "bench", "conf", "datamodules", "defenses", "spillover")
]


def is_user_code_reference(text: object) -> bool:
    """Return whether `text` is `file.py:name` or a reference to a caller's Python object."""
    return is_object_reference(text) or str(text).rpartition(":")[0].endswith(".py")


@contextmanager
def convert_value_errors(name: str) -> Iterator[None]:
    """Raise a `ConfigError` for a `ValueError` that the user's model or defence `name` causes."""
    try:
        yield
    except SpilloverError:
        raise
    except ValueError as error:
        raise ConfigError(f"{name} failed: {type(error).__name__}: {error}") from error


def call_factory(reference: str) -> tuple[nn.Module, str]:
    """Return the module that `reference` creates or refers to, and a digest of the user's code."""
    if is_object_reference(reference):
        return copy_model(resolve_object(reference))
    model, code_digest = _execute_file(reference, lambda factory: factory())
    if not callable(model):
        raise ConfigError(
            f"{reference} must return a torch.nn.Module or a callable, not {type(model)}."
        )
    network = remove_compilation(to_module(model))
    # Such weights are neither parameters nor buffers.
    if isinstance(network, CallableModel):
        code_digest += compute_object_digest(model)
    elif is_quantized(network):
        code_digest += compute_object_digest(network)
    return network, code_digest


def load_definition(reference: str) -> tuple[Any, str]:
    """Return the class or function that `reference` names, and a digest of the user's code."""
    if not is_object_reference(reference):
        return _execute_file(reference, lambda attribute: attribute)
    definition = resolve_object(reference)
    return definition, compute_object_digest(definition)


def load_class(reference: str, *bases: type) -> Any:
    """Return `derive_keyed_class` of the class that `reference` names."""
    return derive_keyed_class(reference, *load_definition(reference), bases)


def derive_keyed_class(reference: str, cls: Any, code_digest: str, bases: tuple[type, ...]) -> Any:
    """Return a subclass of `cls`, which must be a dataclass that derives from one of `bases`.

    It has the attribute `code_digest`, so that editing `cls` invalidates its stored results.
    """
    if not isinstance(cls, type) or not issubclass(cls, bases):
        base_names = " or ".join(f"{base.__module__}.{base.__name__}" for base in bases)
        raise ConfigError(f"{reference} must be a subclass of {base_names}.")
    if "__dataclass_fields__" not in vars(cls):
        raise ConfigError(
            f"{reference} needs @dataclass(frozen=True): its fields are its settings."
        )
    if missing_methods := getattr(cls, "__abstractmethods__", None):
        raise ConfigError(f"{reference} lacks the method {' and '.join(sorted(missing_methods))}.")
    # A subclass, so that the caller's class is not modified.
    namespace = {"code_digest": code_digest, "type_id": vars(cls).get("type_id", cls.__name__)}
    return type(cls.__name__, (cls,), namespace)


def _execute_file(reference: str, callback: Callable[[Any], Any]) -> tuple[Any, str]:
    """Return `callback` of the attribute that `reference` names, and a digest of the code."""
    filename, _, attribute_name = reference.rpartition(":")
    path = Path(filename).expanduser()
    if not path.is_file():
        raise ConfigError(f"There is no Python file {path}.")
    directory, source = path.resolve().parent, path.read_bytes()
    module = types.ModuleType("_spillover_user_model")
    module.__file__ = str(directory / path.name)
    # User modules that the caller has already imported would otherwise be missing from the digest.
    preloaded_modules = _pop_packages(
        sys.modules,
        [
            name
            for name, module_path in _find_user_modules(sys.modules).items()
            if module_path.is_relative_to(directory) and name not in ("__main__", "__mp_main__")
        ],
    )
    initial_names = set(sys.modules)
    sys.modules[module.__name__] = module  # Dataclasses look up their module.
    sys.path.insert(0, str(directory))
    try:
        # Seeded, so that a randomly initialized layer is identical in every run.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            exec(compile(source, module.__file__, "exec"), vars(module))
            result = callback(getattr(module, attribute_name))
    except Exception as error:
        raise ConfigError(
            f"{path}:{attribute_name} failed: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path.remove(str(directory))
        imported_names = set(sys.modules) - initial_names
        user_modules = _find_user_modules(imported_names)
        # Otherwise the next model's `import utils` would resolve to this model's module.
        _pop_packages(imported_names, user_modules)
        sys.modules.update(preloaded_modules)
    sources = sorted(module_path.read_bytes() for module_path in user_modules.values())
    return result, hashlib.sha256(b"\0".join([attribute_name.encode(), *sources])).hexdigest()


def _pop_packages(names: Iterable[str], user_names: Iterable[str]) -> dict[str, types.ModuleType]:
    """Unload and return the modules among `names` that share a package with one of `user_names`.

    Matching by top-level package includes namespace packages, which have no source file.
    """
    packages = {name.partition(".")[0] for name in user_names}
    return {
        name: sys.modules.pop(name) for name in list(names) if name.partition(".")[0] in packages
    }


def _find_user_modules(names: Iterable[str]) -> dict[str, Path]:
    """Return the source path of each module in `names` that is neither a library nor Spillover."""
    paths = {}
    for name in list(names):
        filename = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
        if "site-packages" in filename or "dist-packages" in filename:
            continue
        if filename.startswith(STANDARD_LIBRARY_DIRECTORY):
            continue
        path = Path(filename)
        is_first_party = any(map(path.is_relative_to, FIRST_PARTY_DIRECTORIES))
        if path.suffix == ".py" and path.is_absolute() and path.is_file() and not is_first_party:
            paths[name] = path
    return paths
