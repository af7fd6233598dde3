"""Plan the grid: one cell per source, attack, SVD setting and sweep point."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import attacks
from attacks.algorithms.bounded.attacks import SearchAttack
from attacks.algorithms.iterative import FEATURE_SVD_MESSAGE
from attacks.builder import BoundedAttack, build_with_budget
from bench.common.errors import ConfigError
from bench.common.validation import validate_unique_names
from bench.config.schema import TransferConfig
from bench.config.sweeps import ATTACK_AXES, SVD_AXES, format_sweep_point
from bench.models.classifier import Classifier
from bench.pipeline.attack_entries import (
    iter_sweep_points,
    parse_attack,
    parse_fraction_values,
    validate_sweep,
)
from bench.pipeline.cells import Cell, plan_cell
from bench.pipeline.inputs import JobInputs
from bench.pipeline.source_layers import (
    LayerResolver,
    adapt_to_source,
    create_layer_resolver,
    get_members,
)

log = logging.getLogger(__name__)


class AttackVariant(NamedTuple):
    """An attack at one point of the sweep, without SVD."""

    name: str
    sweep_point: dict[str, Any]
    attack: BoundedAttack


def build_attacks(config: TransferConfig) -> list[AttackVariant]:
    """Return each attack of `config` at each sweep point. This loads no model, so invalid settings
    are reported immediately."""
    validate_sweep(config, (*ATTACK_AXES, *SVD_AXES), len(config.sources) * len(config.attacks))
    for values, _ in iter_sweep_points(config, SVD_AXES):
        attacks.SvdFusion(*values.values())  # Validates the values.
    entries = [parse_attack(entry) for entry in config.attacks]
    validate_unique_names("attacks", (name for name, _, _ in entries))
    shared = {key: getattr(config, key) for key in ("norm", "precision", "chunk_size", "compile")}
    variants = []
    for name, parts, overrides in entries:
        axes = [axis for axis in ATTACK_AXES if axis not in overrides]
        for values, point in iter_sweep_points(config, axes):
            settings = parse_fraction_values(shared | values | overrides)
            try:
                variants.append(AttackVariant(name, point, build_with_budget(parts, **settings)))
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from error
    feature_attacks = ", ".join(
        dict.fromkeys(variant.name for variant in variants if variant.attack.feature_layer)
    )
    if feature_attacks and False not in config.svd:
        raise ConfigError(
            f"{feature_attacks}: {FEATURE_SVD_MESSAGE} Set svd=[false] or [false,true]."
        )
    if feature_attacks and True in config.svd:
        log.info("Without SVD only: %s. %s", feature_attacks, FEATURE_SVD_MESSAGE)
    searches = [variant.name for variant in variants if isinstance(variant.attack, SearchAttack)]
    if searches and False not in config.svd:
        raise ConfigError(f"{searches[0]} takes no SVD fusion. Set svd=[false] or [false,true].")
    return variants


def plan_cells(
    config: TransferConfig, variants: list[AttackVariant], inputs: JobInputs, device: torch.device
) -> list[Cell]:
    """Return a cell on `device` per source of `inputs`, variant and SVD setting of `config`.
    Raise ConfigError if a source does not support one of `variants`."""
    cells, size = [], inputs.samples[0].size
    resolve_layer = create_layer_resolver(size)
    for source in inputs.sources:
        partners = [[sample.id for sample in inputs.samples], inputs.get_labels(source)]
        for name, point, attack in variants:
            fusions: list[tuple[attacks.SvdFusion | None, dict[str, Any]]] = []
            if False in config.svd:
                fusions.append((None, {}))
            try:
                if isinstance(attack, attacks.Attack):
                    attack = adapt_to_source(attack, source, size, resolve_layer)
                if True in config.svd and not (
                    isinstance(attack, SearchAttack) or attack.feature_layer
                ):
                    fusions += _iter_svd_fusions(config, source, resolve_layer)
            except ConfigError as error:
                raise ConfigError(f"{source.name}: {error}") from error
            for fusion, svd_point in fusions:
                fused = attack if isinstance(attack, SearchAttack) else replace(attack, svd=fusion)
                cell = plan_cell(source, name, fused, size, device, partners)
                cells.append(replace(cell, sweep=format_sweep_point(point | svd_point)))
    return cells


def _iter_svd_fusions(
    config: TransferConfig, source: Classifier, resolve_layer: LayerResolver
) -> Iterator[tuple[attacks.SvdFusion, dict[str, Any]]]:
    """Yield the fusion and the swept values of each point of the SVD sweep."""
    members = get_members(source)
    if all(member.spec.svd_layer for member in members):
        config = replace(config, svd_layer=["auto"])
    for values, point in iter_sweep_points(config, SVD_AXES):
        layer, beta, top_k = values.values()
        layers = [
            resolve_layer(member, "svd", member.spec.svd_layer or layer) for member in members
        ]
        yield attacks.SvdFusion("+".join(layers), beta, top_k), point
