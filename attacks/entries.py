"""Parse the entries that name an attack: recipes, parts, classes and foreign loops."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from attacks.backward.base import BackwardModifier
from attacks.foreign.libraries import is_library_reference, load_library_class
from attacks.foreign.loops import ForeignLoop, create_loop
from attacks.objectives.logits import Objective
from attacks.registry import (
    ATTACK_NAMES,
    MINIMUM_NORM_CLASSES,
    PART_CLASSES,
    RECIPES,
    SEARCH_CLASSES,
    Recipe,
)
from attacks.rules.base import Rule
from attacks.views.base import View
from bench.common.errors import ConfigError
from bench.common.validation import format_suggestion


def resolve_classes(references: Mapping[str, str]) -> dict[str, Any]:
    return {name: pkgutil.resolve_name(reference) for name, reference in references.items()}


PARTS = resolve_classes(PART_CLASSES)
MINIMAL = resolve_classes(MINIMUM_NORM_CLASSES)
SEARCHES = resolve_classes(SEARCH_CLASSES)
OWN_LOOP_MESSAGE = "has its own loop, so it cannot be combined with other parts."
PART_BASES = View, Objective, Rule, BackwardModifier

Entry = str | type | Callable[..., Any]  # A name, a user's part, or a foreign loop.


def parse_entries(name: Entry | Sequence[Entry]) -> list[Entry]:
    """Return a user's parts as they are, each foreign attack as a `ForeignLoop`, and all other
    entries as lower-case names."""
    entries = name if isinstance(name, Iterable) and not isinstance(name, str) else [name]
    return [_parse_entry(entry) for entry in entries]


def _parse_entry(entry: Entry) -> Entry:
    if isinstance(entry, str) and is_library_reference(entry):
        return create_loop(load_library_class(entry))
    name = get_entry_name(entry)
    if isinstance(entry, PART_BASES):
        raise ConfigError(f"Pass the class {type(entry).__name__} and its settings, not an object.")
    if not callable(entry) or entry is PARTS.get(name):
        return name
    if not isinstance(entry, type) or not issubclass(entry, PART_BASES):
        return entry if isinstance(entry, ForeignLoop) else create_loop(entry)
    if not is_dataclass(entry):
        raise ConfigError(f"{entry.__name__} needs @dataclass(frozen=True).")
    if issubclass(entry, Rule) and [field.name for field in fields(entry)][:1] != ["inner"]:
        raise ConfigError(f"The first field of the rule {entry.__name__} must be `inner: Rule`.")
    return entry


def get_entry_name(entry: Entry) -> str:
    return str(getattr(entry, "__name__", entry)).lower()


def format_entries(entries: Sequence[Entry]) -> str:
    return " + ".join(map(get_entry_name, entries))


def list_part_names(name: str) -> list[str]:
    if name in RECIPES:
        return RECIPES[name].parts.split()
    if name in PARTS:
        return [name]
    if name in SEARCHES:
        raise ConfigError(f"{name} {OWN_LOOP_MESSAGE}")
    if name in MINIMAL:
        raise ConfigError(
            f"{name} has no budget, so it cannot be combined with other parts or run in a transfer "
            "grid. `spillover detect` runs it, and scores it on `victims`."
        )
    raise ConfigError(
        f"Unknown attack {name!r}.{format_suggestion(name, [*ATTACK_NAMES, *PARTS])} "
        f"Attacks: {', '.join(ATTACK_NAMES)}. Parts: {', '.join(PARTS)}."
    )


def find_recipe(entries: Sequence[Entry]) -> Recipe:
    return next((RECIPES[entry] for entry in entries if entry in RECIPES), Recipe(""))
