"""The attack libraries whose classes can be named as `package:Class`. This imports no torch."""

import importlib
from importlib.metadata import version

from bench.common.errors import ConfigError
from bench.common.validation import format_suggestion

LIBRARIES = ("torchattacks", "torchattack")


def is_library_reference(text: object) -> bool:
    """Return whether `text` is such as "torchattacks:VMIFGSM"."""
    return isinstance(text, str) and text.lower().startswith(tuple(f"{p}:" for p in LIBRARIES))


def load_library_class(reference: str) -> type:
    """Return the attack class that `reference` names, in any letter case."""
    package_name, _, name = reference.lower().partition(":")
    try:
        package = importlib.import_module(package_name)
        base = importlib.import_module(f"{package_name}.attack").Attack
    except ImportError as error:
        raise ConfigError(
            f"{reference} needs the package {package_name}, which failed to import: {error}. "
            f"Run `pip install --no-deps {package_name}`."
        ) from error
    classes = {
        key.lower(): value
        for key, value in vars(package).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    if name not in classes:
        raise ConfigError(
            f"Unknown attack {reference!r}.{format_suggestion(name, classes)} {package_name} has "
            f"{', '.join(sorted(cls.__name__ for cls in classes.values()))}."
        )
    return classes[name]


def find_library(cls: type) -> str | None:
    """Return the entry of `LIBRARIES` that defines `cls` or one of its bases."""
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return next((name for name in LIBRARIES if name in packages), None)


def describe_library(package_name: str) -> str:
    """Return the name and the installed version, for a stored key."""
    return f"{package_name} {version(package_name)}"
