"""Resolve the entries of an attack to part classes, and instantiate them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from attacks.budgets import L2, Budget
from attacks.entries import (
    OWN_LOOP_MESSAGE,
    PARTS,
    Entry,
    format_entries,
    get_entry_name,
    list_part_names,
    resolve_classes,
)
from attacks.foreign.loops import PART_HINT, ForeignLoop
from attacks.objectives.diverse_importance import DiverseImportance
from attacks.objectives.features import FeatureImportance, NeuronAttribution
from attacks.objectives.logits import CrossEntropy, LogOdds, Objective
from attacks.registry import (
    Recipe,
)
from attacks.rules.base import Gradient, Rule
from attacks.rules.steps import PatchWise, Sign, Unit
from attacks.views.geometric import NearestDiverse
from bench.common.errors import ConfigError
from bench.common.validation import format_suggestion

STEP_RULES = Sign, PatchWise, Unit


class Part(NamedTuple):
    name: str  # The keyword of its settings.
    cls: type
    is_built_in: bool


def get_part_defaults(cls: type) -> dict[str, Any]:
    """Return the default of each setting of the part class `cls`."""
    return {field.name: field.default for field in fields(cls) if field.name != "inner"}


def select_configurable(parts: Sequence[Part]) -> list[Part]:
    """Return `parts` without the built-in ones whose name a user's class has."""
    user_names = {part.name for part in parts if not part.is_built_in}
    return [part for part in parts if not part.is_built_in or part.name not in user_names]


def resolve_parts(entries: Sequence[Entry], recipe: Recipe, budget: Budget) -> list[Part]:
    """Return the parts of `entries` in order, with the outermost rule moved to the end."""
    classes = PARTS | resolve_classes(recipe.part_classes)
    if isinstance(budget, L2):
        classes["sign"] = Unit
    parts = []
    for entry in entries:
        if isinstance(entry, ForeignLoop):
            raise ConfigError(f"{entry.name} {OWN_LOOP_MESSAGE} {PART_HINT}")
        if isinstance(entry, type):
            parts.append(Part(get_entry_name(entry), entry, is_built_in=False))
        else:
            parts += [Part(name, classes[name], True) for name in list_part_names(str(entry))]
    if "odds" not in entries and sum(issubclass(part.cls, Objective) for part in parts) > 1:
        parts = [part for part in parts if part.cls is not LogOdds]  # It is a recipe's default.
    outermost = [part for part in parts if issubclass(part.cls, STEP_RULES)]
    parts = [part for part in parts if part not in outermost]
    # A user's step rule replaces that of a recipe.
    outermost = [part for part in outermost if not part.is_built_in] or outermost
    if len(outermost) > 1:
        raise ConfigError(f"{format_entries(entries)} has more than one of sign and patchwise.")
    last = outermost[0] if outermost else Part("sign", classes["sign"], is_built_in=True)
    if isinstance(budget, L2) and issubclass(last.cls, PatchWise):
        raise ConfigError("patchwise requires norm=linf: it needs a per-pixel bound; L2 has none.")
    return [*parts, last]


def build_parts(
    parts: Sequence[Part], recipe: Recipe, settings: Mapping[str, Any], keywords: Iterable[str]
) -> tuple[Rule, list[object]]:
    """Return the nested rules of `parts`, and an instance of each other part. `keywords`, the
    settings of the attack itself, are suggested for a misspelled key of `settings`."""
    configurable = select_configurable(parts)
    _check_part_settings(configurable, settings, keywords)
    rule: Rule = Gradient()
    components = []
    for part in parts:
        values = dict(recipe.settings.get(part.name, {})) if part.is_built_in else {}
        if part in configurable:
            values |= settings.get(part.name, {})
        try:
            if issubclass(part.cls, Rule):
                rule = part.cls(rule, **values)  # type: ignore[call-arg]
            else:
                components.append(part.cls(**values))
        except (TypeError, ValueError) as error:
            if part.is_built_in:
                raise
            # A user's class may have required settings, or validate them with plain exceptions.
            raise ConfigError(f"Invalid settings {part.name}={values}: {error}") from error
    return rule, components


def _check_part_settings(
    parts: Sequence[Part], settings: Mapping[str, Any], keywords: Iterable[str]
) -> None:
    defaults = {part.name: get_part_defaults(part.cls) for part in parts}
    for name, values in settings.items():
        if name not in defaults:
            hint = format_suggestion(name, [*defaults, *keywords])
            if owner := next((part for part in defaults if name in defaults[part]), None):
                hint = f" Did you mean {owner}={{{name!r}: {values!r}}}?"
            raise ConfigError(
                f"{name!r} is no setting of this attack, whose parts are {', '.join(defaults)}."
                f"{hint}"
            )
        if not isinstance(values, Mapping) or not values.keys() <= defaults[name].keys():
            raise ConfigError(
                f"{name} takes a mapping of settings, {defaults[name]}, not {values!r}."
            )


def select_objective(entries: Sequence[Entry], components: Sequence[object]) -> Objective:
    objectives = [component for component in components if isinstance(component, Objective)]
    if len(objectives) > 1:
        raise ConfigError(
            f"{format_entries(entries)} has more than one objective. Each replaces the "
            "cross-entropy; for example, a feature attack cannot be targeted."
        )
    objective = objectives[0] if objectives else CrossEntropy()
    diversity = find_instance(components, NearestDiverse)
    if diversity and isinstance(objective, FeatureImportance | NeuronAttribution):
        return DiverseImportance(objective.layer, objective=objective, diversity=diversity)
    return objective


def find_instance[T](components: Sequence[object], cls: type[T]) -> T | None:
    return next((component for component in components if isinstance(component, cls)), None)
