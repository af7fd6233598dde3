"""`spillover list`: the built-in names, and the settings of one of them."""

from dataclasses import fields
from typing import Any

from attacks.foreign.libraries import LIBRARIES, is_library_reference
from attacks.registry import (
    ATTACK_NAMES,
    MINIMUM_NORM_CLASSES,
    PART_CLASSES,
    RECIPES,
    SEARCH_CLASSES,
)
from bench.common.validation import check_name
from bench.config.loader import list_presets
from bench.config.model_presets import load_model_presets
from bench.reporting.text import format_table
from datamodules.registry import BUILT_IN_DATASETS
from defenses.registry import DEFENCE_CLASSES, DETECTOR_CLASSES


def format_listing() -> str:
    """Return a table for each category of built-in name. This does not import torch."""
    attacks = [[name, recipe.parts] for name, recipe in RECIPES.items()]
    attacks += [[name, "none: a search within the budget"] for name in SEARCH_CLASSES]
    attacks += [[name, "none: a minimum-norm search"] for name in MINIMUM_NORM_CLASSES]
    attacks += [[f"{name}:NAME", "none: that package's class, if installed"] for name in LIBRARIES]
    attacks.append(["file.py:function", "none: your own loop"])
    models = [[name, preset["model"]] for name, preset in load_model_presets().items()]
    components = [
        ["part", ", ".join(PART_CLASSES)],
        ["defence", ", ".join([*DEFENCE_CLASSES, "screen+RUN"])],
        ["detector", ", ".join(DETECTOR_CLASSES)],
    ]
    tables = [
        [["attack", "parts"], *attacks],
        [["component", "names"], *components],
        [["model", "id (any timm id works too)"], *models],
        [["data", ""], *map(list, BUILT_IN_DATASETS.items())],
    ]
    for job in ("evaluate", "transfer", "train", "detect"):
        rows = [
            [name, file.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")]
            for name, file in list_presets(job).items()
        ]
        tables.append([[f"{job} preset", ""], *rows])
    hint = "`spillover list NAME` shows the settings of an attack, part, defence or detector."
    return "\n\n".join([*map(format_table, tables), hint])


def format_component(name: str) -> str:
    """Return the default settings of each attack, part, defence or detector called `name`."""
    registries = ATTACK_NAMES, PART_CLASSES, DEFENCE_CLASSES, DETECTOR_CLASSES
    if not is_library_reference(name):
        check_name("component", name, [key for registry in registries for key in registry])
    rows = [
        [category, format_settings(settings)] for category, settings in get_defaults(name).items()
    ]
    return format_table([[name, "settings"], *rows])


def get_defaults(name: str) -> dict[str, dict[str, Any]]:
    """Return the default settings of the components called `name`, by the category of component."""
    from attacks import PARTS, build  # Slow to import.
    from attacks.parts import get_part_defaults
    from defenses.builder import build_defence, build_detector  # Slow to import.

    defaults = {}
    if name in RECIPES:
        attack, recipe = build(name), RECIPES[name]
        defaults["attack"] = {"steps": attack.steps, "gradients_per_image": attack.gradients}
        for part in recipe.parts.split():
            settings = get_part_defaults(PARTS[part]) | dict(recipe.settings.get(part, {}))
            defaults[f"part {part}"] = settings
    elif name in SEARCH_CLASSES:
        attack = build(name)
        settings = {key: getattr(attack, key, None) for key in ("steps", "target_count")}
        defaults["attack"] = {key: value for key, value in settings.items() if value}
        defaults["attack"]["gradients_per_image"] = attack.gradients
    elif is_library_reference(name):
        defaults["attack"] = build(name).loop.defaults
    elif name in PART_CLASSES:
        defaults["part"] = get_part_defaults(PARTS[name])
    for category, registry, build_component in (
        ("attack", MINIMUM_NORM_CLASSES, build),
        ("defence", DEFENCE_CLASSES, build_defence),
        ("detector", DETECTOR_CLASSES, build_detector),
    ):
        if name in registry:
            component = build_component(name)
            defaults[category] = {
                f.name: getattr(component, f.name) for f in fields(component) if f.compare
            }
    return defaults


def format_settings(settings: dict[str, Any]) -> str:
    """Return `settings` as key=value pairs."""
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={str(value).lower()}"
        for key, value in settings.items()
    )
