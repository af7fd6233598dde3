"""Load a run's models, and match them to its images and labels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bench.common.errors import ConfigError, DataError
from bench.common.validation import validate_unique_names
from bench.models.checkpoints import MissingWeightsError
from bench.models.classifier import Classifier
from bench.models.factory import load_model
from bench.models.spec import ModelSpec, parse_model
from bench.pipeline.labels import apply_class_order, build_label_map, map_labels
from bench.storage.layout import assign_png_names
from datamodules.discovery import Listing
from datamodules.samples import Sample


@dataclass(frozen=True)
class JobInputs:
    """A run's samples and models, with the labels in each model's class indices."""

    samples: list[Sample]
    png_names: list[str]  # The file name of each sample's adversarial image.
    listing: Listing  # One item per sample.
    model_labels: dict[Classifier, list[int]]  # Empty for unlabeled data.
    label_offset: int
    sources: list[Classifier]
    victims: list[Classifier]
    class_counts: dict[Classifier, int]  # Of each distinct model.
    not_run: dict[str, str]  # The reason for skipping a model, by name.
    caveats: Mapping[str, int]  # Counts by the keys of `bench.results.caveats.CAVEATS`.

    def get_labels(self, model: Classifier) -> list[int] | None:
        """Return each sample's label as a class index of `model`, or None for unlabeled data."""
        return self.model_labels.get(model)

    def get_targets(self, model: Classifier) -> list[int]:
        """Return each sample's target as a class index of `model`, for a targeted attack."""
        label_map = build_label_map(self.listing, model, self.class_counts, self.label_offset)
        targets, class_count = [], self.class_counts[model]
        for item in self.listing.items:
            if item.target is None:
                raise DataError(
                    f"{item.name} has no target class. A targeted attack needs a label table "
                    "with the column TargetClass (from 1) or target (from 0)."
                )
            target = label_map(item.target)
            if item.target == item.label or target is None or not 0 <= target < class_count:
                raise DataError(
                    f"Invalid target={item.target} for {item.name}: expected one of the "
                    f"{class_count} classes of {model.name} other than label={item.label}."
                )
            targets.append(target)
        return targets

    def get_stratified_indices(self) -> list[int]:
        """Return all sample indices, ordered so that each prefix covers the classes evenly."""
        ranks, counts = {}, Counter[int | None]()
        for index in sorted(range(len(self.samples)), key=lambda index: self.samples[index].id):
            label = self.listing.items[index].label
            ranks[index] = counts[label]
            counts[label] += 1
        return sorted(ranks, key=ranks.__getitem__)


class LoadedModels(NamedTuple):
    """The result of `load_models`."""

    sources: list[Classifier]
    victims: list[Classifier]
    not_run: dict[str, str]  # The reason for skipping a model, by name.

    @property
    def unique(self) -> list[Classifier]:
        return list(dict.fromkeys(self.sources + self.victims))


def load_models(
    source_entries: list[Any], victim_entries: list[Any], seed: int = 0, skip_missing: bool = False
) -> LoadedModels:
    """Load the models of `source_entries` and `victim_entries`, each distinct one only once.

    Args:
        seed: Seeds the draws of randomized models and defences.
        skip_missing: Skip models without weights, unless that leaves no source or no victim.
    """
    sources = [parse_model(entry) for entry in source_entries]
    victims = [parse_model(entry) for entry in victim_entries]
    validate_unique_names("sources", (spec.name for spec in sources))
    validate_unique_names("victims", (spec.name for spec in victims))
    if defended := [spec.name for spec in sources if spec.defence]:
        raise ConfigError(
            f"{defended[0]} in sources can only be a victim: no attack differentiates through "
            "a defence."
        )
    models, not_run = dict[ModelSpec, Classifier](), dict[str, str]()
    for spec in dict.fromkeys(sources + victims):
        try:
            models[spec] = load_model(spec, seed)
        except MissingWeightsError as error:
            not_run[spec.name] = str(error)
    loaded_sources = [models[spec] for spec in sources if spec in models]
    loaded_victims = [models[spec] for spec in victims if spec in models]
    has_empty_role = (sources and not loaded_sources) or (victims and not loaded_victims)
    if not_run and (not skip_missing or has_empty_role):
        raise MissingWeightsError("\n".join(not_run.values()))
    return LoadedModels(loaded_sources, loaded_victims, not_run)


def build_job_inputs(
    listing: Listing,
    samples: list[Sample],
    models: LoadedModels,
    label_offset: int,
    caveats: Mapping[str, int],
) -> JobInputs:
    """Validate each model on `samples`, the first items of `listing`, and map its labels."""
    sizes = {sample.size for sample in samples}
    class_counts = {model: model.validate(sizes).class_count for model in models.unique}
    png_names = assign_png_names([item.name for item in listing.items])[: len(samples)]
    listing = replace(listing, items=listing.items[: len(samples)])
    labels = {}
    if listing.is_labeled:
        for model, class_count in class_counts.items():
            apply_class_order(listing, model, class_count)
        for model in class_counts:
            label_map = build_label_map(listing, model, class_counts, label_offset)
            labels[model] = map_labels(listing, label_map, model)
    return JobInputs(
        samples,
        png_names,
        listing,
        labels,
        label_offset,
        models.sources,
        models.victims,
        class_counts,
        models.not_run,
        caveats,
    )
