"""Build an attack from the names of recipes and parts, and from a user's classes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from attacks.algorithms.bounded.attacks import MultiTargetAttack, SearchAttack
from attacks.algorithms.iterative import Attack
from attacks.backward.base import BackwardModifier
from attacks.backward.relu import SoftRelu
from attacks.backward.residual import SkipGradient
from attacks.base import MAX_GRADIENTS
from attacks.budgets import build_budget
from attacks.core.images import Size
from attacks.cost import SampleCount, fit_settings, fit_step_size
from attacks.entries import (
    MINIMAL,
    SEARCHES,
    Entry,
    find_recipe,
    get_entry_name,
    parse_entries,
)
from attacks.foreign.attack import ForeignAttack
from attacks.foreign.loops import ForeignLoop
from attacks.parts import (
    Part,
    build_parts,
    find_instance,
    get_part_defaults,
    resolve_parts,
    select_configurable,
    select_objective,
)
from attacks.registry import (
    Recipe,
)
from attacks.surrogates.svd_fusion import SvdFusion
from attacks.views.base import View
from bench.common.errors import ConfigError
from bench.common.validation import check_integer, check_settings

BoundedAttack = Attack | SearchAttack | ForeignAttack


def build(name: Entry | Sequence[Entry], **settings: Any) -> Any:
    """Return the attack called `name`, or one composed of a list of parts and named attacks.

    The `settings` of `cw` and `deepfool` are their classes' fields. Those of APGD, FAB-T and
    Square are the keywords of `build_search`, and those of all others are `build_bounded`'s.
    A function, an attack class or "torchattacks:NAME" takes those of `build_foreign`.
    `max_gradients` fits an attack with a budget to that many gradients per image.
    """
    entries = parse_entries(name)
    if len(entries) != 1 or entries[0] not in MINIMAL:
        return build_with_budget(name, **settings)
    attack_name = get_entry_name(entries[0])
    cls = MINIMAL[attack_name]
    settings.pop("seed", None)  # These attacks are deterministic.
    check_settings(attack_name, settings, [field.name for field in fields(cls) if field.compare])
    return cls(**settings | {"input_size": _parse_size(settings.get("input_size"))})


def build_with_budget(
    name: Entry | Sequence[Entry], *, max_gradients: int | None = None, **settings: Any
) -> BoundedAttack:
    """As `build`, but reject the minimum-norm attacks."""
    entries = parse_entries(name)
    if max_gradients is not None:
        check_integer("max_gradients", max_gradients, MAX_GRADIENTS)
    if len(entries) == 1 and isinstance(entries[0], ForeignLoop):
        return build_foreign(entries[0], max_gradients=max_gradients, **settings)
    if len(entries) == 1 and entries[0] in SEARCHES:
        search = build_search(get_entry_name(entries[0]), **settings)
        return search if max_gradients is None else _fit_search(search, max_gradients, settings)
    attack = build_bounded(name, **settings)
    if max_gradients is None:
        return attack
    return _fit_bounded(attack, entries, max_gradients, settings)


def build_search(
    name: str, *, eps: float | None = None, norm: str = "linf", **settings: Any
) -> SearchAttack:
    """Return the attack `name` of `SEARCHES`. The `settings` are the fields of its class."""
    cls = SEARCHES[name]
    for key in ("step_size", "compile"):  # A grid passes these to all of its attacks.
        settings.pop(key, None)
    names = [field.name for field in fields(cls) if field.init and field.name != "budget"]
    check_settings(name, settings, ["eps", "norm", *names])
    settings["input_size"] = _parse_size(settings.get("input_size"))
    return cls(build_budget(norm, eps), **settings)


def build_foreign(
    loop: ForeignLoop,
    *,
    eps: float | None = None,
    norm: str = "linf",
    steps: int | None = None,
    step_size: float | None = None,
    targeted: bool | None = None,
    svd_layer: str | None = None,
    svd_beta: float = 0.5,
    svd_top_k: int = 1,
    input_size: int | Size | None = None,
    **settings: Any,
) -> ForeignAttack:
    """Return the attack that runs `loop`, which receives each of `settings` that is not a field
    of `ForeignAttack`. `steps` and `step_size` are ignored if it has no such parameter."""
    for key in ("precision", "compile"):  # A grid passes these to all of its attacks.
        settings.pop(key, None)
    names = "seed", "max_gradients", "chunk_size", "images_per_call", "over_budget"
    field_values = {key: settings.pop(key) for key in names if key in settings}
    for key, value in (("steps", steps), (loop.step_size_name, step_size)):
        if value is not None and loop.accepts_setting(key):
            settings.setdefault(key, value)
    return ForeignAttack(
        loop,
        settings,
        build_budget(norm, eps),
        _build_fusion(svd_layer, svd_beta, svd_top_k),
        is_targeted=loop.requires_targets if targeted is None else targeted,
        input_size=_parse_size(input_size),
        precision="fp32",
        **field_values,
    )


def build_bounded(
    name: Entry | Sequence[Entry],
    *,
    eps: float | None = None,
    norm: str = "linf",
    steps: int | None = None,
    step_size: float | None = None,
    random_start: bool | None = None,
    svd_layer: str | None = None,
    svd_beta: float = 0.5,
    svd_top_k: int = 1,
    seed: int = 0,
    input_size: int | Size | None = None,
    precision: str = "auto",
    chunk_size: int | None = None,
    compile: bool = False,
    **settings: Mapping[str, Any],
) -> Attack:
    """Return an attack with a budget. Keywords not listed here are fields of `Attack` or `Budget`.

    Args:
        name: A recipe or a part, or a list of these and of a user's classes. The first recipe
            provides the defaults. A user's class may have a built-in name: it then receives the
            settings under that name, and recipes keep their built-in part.
        norm: "linf" or "l2".
        svd_layer: A layer's name or "auto" enables SVD fusion, with `svd_beta` and `svd_top_k`.
        settings: Each part's settings, under its name in lower case, as in
            `build(["spectrum", "ti-dim"], spectrum={"copies": 2})`.
    """
    entries = parse_entries(name)
    recipe = find_recipe(entries)
    budget = build_budget(norm, eps, recipe.random_start if random_start is None else random_start)
    parts = resolve_parts(entries, recipe, budget)
    rule, components = build_parts(parts, recipe, settings, build_bounded.__kwdefaults__ or {})
    objective = select_objective(entries, components)

    steps = recipe.steps if steps is None else steps
    check_integer("steps", steps)
    if recipe.steps == 1:
        steps, step_size = 1, None
    if step_size is None and recipe.step_size_share:
        step_size = recipe.step_size_share * budget.eps
    if step_size is None and recipe.step_size_factor != 1:
        step_size = min(recipe.step_size_factor / steps, 2) * budget.eps
    return Attack(
        rule,
        tuple(component for component in components if isinstance(component, View)),
        budget,
        steps,
        step_size,
        objective,
        skip=find_instance(components, SkipGradient),
        soft_relu=find_instance(components, SoftRelu),
        modifiers=tuple(
            component
            for component in components
            if isinstance(component, BackwardModifier)
            and not isinstance(component, SkipGradient | SoftRelu)
        ),
        svd=_build_fusion(svd_layer, svd_beta, svd_top_k),
        seed=seed,
        input_size=_parse_size(input_size),
        precision=precision,
        chunk_size=chunk_size,
        compile=compile,
    )


def _build_fusion(layer: str | None, beta: float, top_k: int) -> SvdFusion | None:
    if layer is None and (beta, top_k) != (SvdFusion.beta, SvdFusion.top_k):
        raise ConfigError(
            f'svd_beta={beta} and svd_top_k={top_k} need svd_layer: a layer\'s name, or "auto".'
        )
    return None if layer is None else SvdFusion(layer, beta, top_k)


def _fit_search(attack: SearchAttack, max_gradients: int, explicit: Mapping[str, Any]) -> Any:
    def count_gradients(steps: int, counts: Mapping[str, Any]) -> int:
        return replace(attack, steps=steps, **counts).gradients

    candidates = {}
    if isinstance(attack, MultiTargetAttack) and "target_count" not in explicit:
        candidates["target_count"] = SampleCount(attack.target_count, maximum=attack.target_count)
    steps, counts = fit_settings(
        count_gradients, max_gradients, attack.steps, "steps" in explicit, candidates
    )
    changes: dict[str, Any] = counts | {"steps": steps, "max_gradients": max_gradients}
    return replace(attack, **changes)


def _fit_bounded(
    attack: Attack, entries: Sequence[Entry], max_gradients: int, explicit: Mapping[str, Any]
) -> Attack:
    """Rebuild `attack`, the result of `entries` and the `explicit` settings, at `max_gradients`."""
    recipe = find_recipe(entries)

    def rebuild(steps: int, counts: Mapping[tuple[str, str], int]) -> Attack:
        settings = {**explicit, "steps": steps}
        for (part_name, key), count in counts.items():
            settings[part_name] = {**settings.get(part_name, {}), key: count}
        return build_bounded(entries, **settings)

    parts = resolve_parts(entries, recipe, attack.budget)
    candidates = {
        (part.name, key): count
        for part in select_configurable(parts)
        for key, count in _list_integer_settings(part, recipe).items()
        if key not in explicit.get(part.name, {})
    }
    steps, counts = fit_settings(
        lambda steps, counts: rebuild(steps, counts).gradients,
        max_gradients,
        attack.steps,
        recipe.steps == 1 or explicit.get("steps") is not None,
        candidates,
    )
    fitted = replace(rebuild(steps, counts), max_gradients=max_gradients)
    if steps == attack.steps or not recipe.keeps_step_size or explicit.get("step_size") is not None:
        return fitted
    step_size = fit_step_size(attack.effective_step_size, attack.steps, steps, attack.eps)
    # The default is kept where it is equal, so that the key is that of the same explicit settings.
    is_default = math.isclose(step_size, fitted.effective_step_size)
    return fitted if is_default else replace(fitted, step_size=step_size)


def _list_integer_settings(part: Part, recipe: Recipe) -> dict[str, SampleCount]:
    defaults = get_part_defaults(part.cls)
    if part.is_built_in:
        defaults |= recipe.settings.get(part.name, {})
    # Such as SI: one copy is the identity, and further ones are nearly black.
    is_fixed_series = issubclass(part.cls, View) and not getattr(part.cls, "is_random", True)
    return {
        key: SampleCount(value, min(value, 2), value) if is_fixed_series else SampleCount(value)
        for key, value in defaults.items()
        if type(value) is int and value > 0
    }


def _parse_size(size: int | Size | None) -> Size | None:
    return (size, size) if isinstance(size, int) else size
