"""Load the inputs of `evaluate`, and plan one evaluation per model."""

import logging
from dataclasses import dataclass, replace

from bench.common.errors import ConfigError
from bench.common.validation import validate_unique_names
from bench.config.schema import EvaluateConfig
from bench.models.classifier import Classifier
from bench.models.spec import parse_model
from bench.pipeline.held_out import select_held_out
from bench.pipeline.inputs import JobInputs, build_job_inputs, load_models
from bench.storage.files import compute_content_key
from datamodules.datasets import list_data
from datamodules.samples import load_samples

log = logging.getLogger(__name__)

CACHE_VERSION = 2  # Increment when unchanged settings give other results, as with a new protocol.
IMAGENET_CLASS_COUNT = 1000
IMAGENET_SOURCES = ["resnet18.a1_in1k", "resnet50.a1_in1k"]


@dataclass(frozen=True)
class Evaluation:
    """The attacks of `config` on `model`, at all of its budgets."""

    config: EvaluateConfig
    model: Classifier
    sources: list[Classifier]  # The models that attacks are transferred from.

    @property
    def key(self) -> str:
        """Identifies the results in the store. A budget's results depend on the smaller ones."""
        config = self.config
        models = [model.key for model in (self.model, *self.sources)]
        return compute_content_key(
            [CACHE_VERSION, models, config.protocol, config.norm, config.eps_values, config.seed]
        )


def load_evaluations(config: EvaluateConfig) -> tuple[JobInputs, list[Evaluation]]:
    """Return the inputs of `config`, and an evaluation for each of its models."""
    validate_unique_names("model", (parse_model(entry).name for entry in config.model))
    listing = list_data(config.data)
    models = load_models(config.sources, config.model, config.seed)
    # The evaluated models come first, since the first model's classes define a table's labels.
    ordered_models = models._replace(sources=models.victims + models.sources)
    listing, caveats = select_held_out(
        listing, models.victims, config.data, config.limit, config.include_seen
    )
    samples = load_samples(listing.items[: config.limit], config.image_size or listing.side)
    inputs = build_job_inputs(listing, samples, ordered_models, config.label_offset, caveats)
    inputs = replace(inputs, sources=models.sources)
    for source in inputs.sources:
        _validate_source(source, inputs)
    receivers = [model for model in inputs.victims if _needs_default_sources(model, inputs)]
    defaults = _load_default_sources(inputs) if receivers else []
    return inputs, [
        Evaluation(config, model, defaults if model in receivers else inputs.sources)
        for model in inputs.victims
    ]


def _validate_source(source: Classifier, inputs: JobInputs) -> None:
    assert source.properties
    source.properties.require_gradient(f"{source.name} in sources")
    for model in inputs.victims:
        class_count, expected_count = inputs.class_counts[source], inputs.class_counts[model]
        if class_count != expected_count or inputs.get_labels(source) != inputs.get_labels(model):
            raise ConfigError(
                f"{source.name} in sources must have the {expected_count} classes of {model.name} "
                f"in the same order, but has {class_count} other ones."
            )


def _needs_default_sources(model: Classifier, inputs: JobInputs) -> bool:
    assert model.properties
    is_imagenet = inputs.class_counts[model] == IMAGENET_CLASS_COUNT
    return is_imagenet and not inputs.sources and not model.properties.has_gradient


def _load_default_sources(inputs: JobInputs) -> list[Classifier]:
    log.info("Without a gradient, attacks are transferred from %s.", ", ".join(IMAGENET_SOURCES))
    sources = load_models(IMAGENET_SOURCES, []).sources
    for source in sources:
        source.validate({sample.size for sample in inputs.samples})
    return sources
