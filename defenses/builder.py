"""Build a defence or a detector from its name or class, and its settings."""

from typing import Any

from bench.common.validation import build_named
from defenses.detectors.base import Detector
from defenses.inputs.base import Defence
from defenses.registry import DEFENCE_CLASSES, DETECTOR_CLASSES


def build_defence(name_or_class: str | type[Defence], /, **settings: Any) -> Defence:
    """Instantiate `name_or_class`, a key of `DEFENCE_CLASSES` or a class, with `settings`."""
    return build_named("defence", DEFENCE_CLASSES, name_or_class, settings)


def build_detector(name_or_class: str | type[Detector], /, **settings: Any) -> Detector:
    """Instantiate `name_or_class`, a key of `DETECTOR_CLASSES` or a class, with `settings`."""
    return build_named("detector", DETECTOR_CLASSES, name_or_class, settings)
