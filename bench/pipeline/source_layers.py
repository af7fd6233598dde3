"""Resolve the layers of a source model that an attack reads or modifies."""

import functools
from collections.abc import Callable
from dataclasses import replace

import attacks
from attacks.algorithms.iterative import FEATURE_ENSEMBLE_MESSAGE
from attacks.backward.base import apply_rewrites
from attacks.core.images import Size
from attacks.core.layers import FEATURE_DEPTH, SVD_DEPTH, choose_layer
from attacks.objectives.features import FeatureObjective
from bench.common.errors import ConfigError
from bench.models.classifier import Classifier
from bench.models.composite import EnsembleClassifier

# From a model, a purpose ("svd" or "feature") and a requested layer to the layer's full name.
type LayerResolver = Callable[[Classifier, str, str], str]


def create_layer_resolver(size: Size) -> LayerResolver:
    """Return a caching resolver for images of `size`."""
    return functools.cache(functools.partial(_resolve_layer, size))


def get_members(source: Classifier) -> list[Classifier]:
    """Return the members of the ensemble `source`, or else `source` alone."""
    return source.members if isinstance(source, EnsembleClassifier) else [source]


def adapt_to_source(
    attack: attacks.Attack, source: Classifier, size: Size, resolve_layer: LayerResolver
) -> attacks.Attack:
    """Return `attack` with its feature layer resolved for `source`."""
    if source.properties:
        source.properties.require_gradient()
    for member in get_members(source):  # A modifier raises if it matches no layer.
        apply_rewrites(member, member.create_probe(size), attack.all_modifiers)
    if not isinstance(attack.objective, FeatureObjective):
        return attack
    if isinstance(source, EnsembleClassifier):
        raise ConfigError(FEATURE_ENSEMBLE_MESSAGE)
    layer = resolve_layer(source, "feature", source.spec.feature_layer or attack.objective.layer)
    return replace(attack, objective=replace(attack.objective, layer=layer))


def _resolve_layer(size: Size, model: Classifier, purpose: str, layer: str) -> str:
    if layer == "auto":
        layer = model.layers.get(purpose, layer)
    depth = SVD_DEPTH if purpose == "svd" else FEATURE_DEPTH
    if model.call_convention:  # Its network cannot be called directly.
        return choose_layer(model, model.create_probe(size), layer, depth).name
    return f"network.{choose_layer(model.network, model.create_probe(size), layer, depth).name}"
