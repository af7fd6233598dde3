"""Composite models: an ensemble, and classifiers behind an input defence."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from attacks import Ensemble
from attacks.core.images import Size
from attacks.core.modules import iter_tensors
from bench.common.errors import ConfigError
from bench.common.type_id import get_type_id
from bench.models.classifier import Classifier, VictimMetadata, compute_tensor_digest
from bench.models.spec import ModelSpec
from defenses.inputs.base import Defence, NeuralPurifier


class EnsembleClassifier(Classifier):
    """Averages the logits of `members`. The keywords in `definition` enter its key."""

    network: Ensemble

    def __init__(self, spec: ModelSpec, members: Sequence[Classifier], **definition: Any) -> None:
        network = Ensemble(members, [member.input_size for member in members])
        definition["members"] = [member.key for member in members]
        ensemble_spec = replace(
            spec, mean=None, std=None, input_size=None, output=None, output_key=None
        )
        named_members = [member for member in members if member.class_names]
        for member in named_members[1:]:
            if member.class_names != named_members[0].class_names:
                raise ConfigError(
                    f"The ensemble {spec.name} averages logits by class index, but "
                    f"{named_members[0].name} and {member.name} have different class names."
                )
        class_names = (named_members or members)[0].class_names
        super().__init__(ensemble_spec, network, definition, class_names=class_names)
        self.members = list(members)
        self.seen_images = tuple(seen for member in members for seen in member.seen_images)
        self.identities = {identity for member in members for identity in member.identities}
        self.metadata = VictimMetadata("+".join(member.name for member in members))

    @property
    def attack_module(self) -> nn.Module:
        return self.network

    def _configure_preprocessing(self, image_sizes: Collection[Size]) -> None:
        for member in self.members:
            member.validate(image_sizes)
        self.network.input_sizes = [member.input_size for member in self.members]
        self.facts["definition"]["members"] = [member.key for member in self.members]

    def _configure_call(self, image_size: Size) -> None:
        self.channel_count = max(member.channel_count for member in self.members)


class DefendedClassifier(EnsembleClassifier):
    """`members` behind `defence`. Use `DefendedPredictor`: `forward` bypasses the defence."""

    def __init__(
        self, spec: ModelSpec, members: Sequence[Classifier], defence: Defence, seed: int
    ) -> None:
        purifier = defence.network if isinstance(defence, NeuralPurifier) else None
        super().__init__(
            spec,
            members,
            defence=[get_type_id(defence), getattr(defence, "code_digest", ""), defence.settings],
            purifier=purifier and compute_tensor_digest(iter_tensors(purifier)),
            seed=seed if defence.is_random else None,
        )
        self.defence, self.seed = defence, seed
        self.purifier = purifier  # A submodule, so that it moves to the device too.
        self.input_size = self.network_size = members[0].input_size

    @property
    def is_randomized(self) -> bool:
        return self.defence.is_random or super().is_randomized

    def _configure_preprocessing(self, image_sizes: Collection[Size]) -> None:
        super()._configure_preprocessing(image_sizes)
        self.input_size = self.members[0].input_size
