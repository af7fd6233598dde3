"""A saved detector and its classifier, as a victim of the transfer benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError
from bench.common.validation import check_settings
from bench.models.classifier import Classifier, VictimMetadata
from bench.models.composite import DefendedClassifier
from bench.models.screen import Screen
from bench.models.spec import SCREEN_DEFENCE, ModelSpec
from defenses.constants import ABSTAIN
from defenses.inputs.base import Backbone, Defence

SCREEN_SETTINGS = ("use", "false_alarms", "top_k", "application", "classifier", "code")


@dataclass(frozen=True)
class Screening(Defence):
    """Abstains on the images that `screen` flags."""

    type_id = "Screening"
    is_random = False

    key: str
    threshold: float
    screen: Screen = field(compare=False)

    def classify(
        self, pixels: Tensor, streams: Sequence[RandomStream], models: Sequence[Backbone]
    ) -> list[int]:
        return [
            ABSTAIN if verdict.flagged else verdict.prediction for verdict in self.screen(pixels)
        ]


def load_screen_victim(spec: ModelSpec, settings: dict[str, Any]) -> Classifier:
    """Load the `detect` run at `spec.model`. `settings` are keywords of `Screen`."""
    check_settings(SCREEN_DEFENCE, settings, SCREEN_SETTINGS)
    if spec.model == SCREEN_DEFENCE or spec.weights or spec.mean or spec.std or spec.input_size:
        raise ConfigError(
            f"{SCREEN_DEFENCE} requires a run directory of `spillover detect`, as in "
            f"{SCREEN_DEFENCE}+runs/detect, without weights, mean, std or input_size; "
            f"received {spec.name}."
        )
    screen = Screen(spec.model, **settings)
    model = DefendedClassifier(
        spec, [screen.classifier], Screening(screen.key, screen.threshold, screen), 0
    )
    model.seen_images = (screen.seen_images,)
    description = f"{SCREEN_DEFENCE} use={screen.name} threshold={screen.threshold:.4g}"
    model.metadata = VictimMetadata(screen.classifier.name, description, "own method")
    return model
