"""Build the attacks and detectors of a config. No model is loaded, so errors appear immediately."""

import copy
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import attacks
from attacks.base import BaseAttack
from bench.common.errors import ConfigError
from bench.common.validation import validate_unique_names
from bench.config.schema import DetectConfig
from bench.config.sweeps import format_sweep_point
from bench.config.values import parse_named_entry
from bench.models.user_code import is_user_code_reference, load_class
from bench.pipeline.attack_entries import (
    iter_sweep_points,
    parse_attack,
    parse_fraction_values,
    validate_sweep,
)
from defenses.builder import build_detector
from defenses.detectors.base import Detector
from defenses.registry import DETECTOR_CLASSES

log = logging.getLogger(__name__)

# From Table 3 of the verifier paper. Its settings for CW and DeepFool are their defaults.
PAPER_EPS = 0.03
PAPER_SETTINGS: dict[str, dict[str, Any]] = {
    "fgsm": {"eps": 0.007},
    "pgd": {"steps": 40, "step_size": 0.004},
}


class DetectorEntry(NamedTuple):
    name: str
    kind: str | type[Detector]  # The entry's `kind`: a built-in name or a user's class.
    settings: dict[str, Any]


def build_attacks(config: DetectConfig) -> dict[str, BaseAttack]:
    """Return each attack of `config` at each sweep point, by a name such as `fgsm eps=2/255`."""
    validate_sweep(config, ("eps", "steps"), len(config.attacks))
    entries = [parse_attack(entry) for entry in config.attacks]
    validate_unique_names("attacks", (name for name, _, _ in entries))
    shared = {key: getattr(config, key) for key in ("seed", "precision", "chunk_size")}
    attacks_by_name = {}
    for name, parts, overrides in entries:
        axes = ["steps"] if _is_minimum_norm(parts) else ["eps", "steps"]
        sweep = copy.copy(config)
        for axis in axes:
            if isinstance(overrides.get(axis), list) and overrides[axis]:
                setattr(sweep, axis, overrides.pop(axis))
        validate_sweep(sweep, axes, len(entries))
        swept_axes = [axis for axis in axes if axis not in overrides]
        for values, point in iter_sweep_points(sweep, swept_axes):
            settings = parse_fraction_values(shared | values | overrides)
            attack = build_with_paper_settings(parts, settings)
            if attack.targeted:
                raise ConfigError(
                    f"The attack {name} is targeted, but `detect` takes only untargeted attacks: "
                    "it counts any wrong class as a success."
                )
            attacks_by_name[f"{name} {format_sweep_point(point)}".rstrip()] = attack
    _validate_sources(config, attacks_by_name)
    return attacks_by_name


def has_budget(attack: BaseAttack) -> bool:
    """Return whether `attack` is bounded by `eps`, unlike a minimum-norm attack."""
    return not isinstance(attack, tuple(attacks.MINIMAL.values()))


def _validate_sources(config: DetectConfig, run_attacks: dict[str, BaseAttack]) -> None:
    if not config.white_box and not config.sources:
        raise ConfigError("white_box=false leaves no attack to run. Set `sources`.")
    names = [name for name, attack in run_attacks.items() if not has_budget(attack)]
    if not config.sources or not names:
        return
    message = (
        f"Not run from sources: {', '.join(names)}. A minimum-norm attack stops at its own "
        "model's decision boundary, so it hardly transfers."
    )
    if len(names) == len(run_attacks) or not config.white_box:
        raise ConfigError(f"{message} Use an attack with an eps, such as mi-fgsm.")
    log.info(message)


def resolve_adaptive_eps(config: DetectConfig, run_attacks: Iterable[BaseAttack]) -> float:
    """Return `adaptive_eps`, by default the largest L-infinity budget among `run_attacks`."""
    if config.adaptive_eps_value is not None:
        return config.adaptive_eps_value
    budgets = [attack.eps for attack in run_attacks if attack.norm == "linf" and attack.eps < 1]
    return max(budgets, default=0) or PAPER_EPS


def build_with_paper_settings(parts: list[Any], settings: dict[str, Any]) -> BaseAttack:
    """Build the attack of `parts` with `settings`, which default to the verifier paper's."""
    defaults = dict(PAPER_SETTINGS.get("+".join(map(str, parts)).lower(), {}))
    if str(settings.get("norm")).lower() == "l2":
        defaults = {}  # The paper's values are L-infinity distances.
    elif not _is_minimum_norm(parts):
        defaults.setdefault("eps", PAPER_EPS)
    if any(key in settings and settings[key] != defaults.get(key) for key in ("eps", "steps")):
        defaults.pop("step_size", None)  # It suits only the paper's eps and steps.
    return attacks.build(parts, **defaults | settings)


def _is_minimum_norm(parts: list[Any]) -> bool:
    return str(parts[0]).lower() in attacks.MINIMAL


def build_detectors(config: DetectConfig) -> dict[str, Detector]:
    """Return the detectors of `config` by name.

    An entry is a name, a user's class, or a mapping of `name`, settings and optionally `kind`.
    `all` adds each built-in detector whose name no earlier entry and no user's class has.
    """
    entries = [_parse_detector_entry(entry) for entry in config.detectors]
    user_names = {entry.name for entry in entries if isinstance(entry.kind, type)}
    detectors: list[tuple[str, Detector]] = []
    for entry in entries:
        if entry == DetectorEntry("all", "all", {}):
            used_names = user_names | {name for name, _ in detectors}
            names = [name for name in DETECTOR_CLASSES if name not in used_names]
            detectors += [(name, build_detector(name)) for name in names]
        else:
            detectors.append((entry.name, build_detector(entry.kind, **entry.settings)))
    validate_unique_names("detectors", (name for name, _ in detectors))
    return dict(detectors)


def _parse_detector_entry(entry: Any) -> DetectorEntry:
    settings = parse_named_entry(entry)
    if "name" not in settings:
        raise ConfigError(f"The detector {entry} needs a `name`.")
    name = str(settings.pop("name"))
    reference = str(settings.pop("kind", name))
    name = (name.rpartition(":")[2] if is_user_code_reference(name) else name).lower()
    if is_user_code_reference(reference):
        # It may shadow a built-in name, since its keys include a digest of its code.
        return DetectorEntry(name, load_class(reference, Detector), settings)
    if name in DETECTOR_CLASSES and name != reference.lower():
        raise ConfigError(
            f"name={name} is a built-in detector other than kind={reference}. Choose another name."
        )
    return DetectorEntry(name, reference.lower(), settings)
