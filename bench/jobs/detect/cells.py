"""Plan the white-box and the transferred cells of `detect`, and the images that they attack."""

from typing import Any, NamedTuple

import torch

from attacks import Attack, Partners
from attacks.base import BaseAttack
from bench.common.arrays import Array
from bench.common.errors import ConfigError
from bench.jobs.detect.plan import has_budget
from bench.pipeline.cells import Cell, plan_cell
from bench.pipeline.image_cache import CellImageCache
from bench.pipeline.inputs import JobInputs
from bench.pipeline.source_layers import adapt_to_source, create_layer_resolver
from bench.storage.store import RunStore
from datamodules.samples import Sample


class ImageSubset(NamedTuple):
    samples: list[Sample]
    png_names: list[str]


class SubsetImageCache(CellImageCache):
    """The adversarial images of `cell` for the images of `inputs` at `indices`.

    Mixing partners are all images of `inputs`, so that no result depends on `indices`.
    """

    def __init__(self, store: RunStore, cell: Cell[Any], inputs: JobInputs, indices: Array) -> None:
        labels = inputs.get_labels(cell.source) or []
        subset = ImageSubset(
            [inputs.samples[index] for index in indices],
            [inputs.png_names[index] for index in indices],
        )
        super().__init__(store, cell, subset, [labels[index] for index in indices])
        self._complete_cache = CellImageCache(store, cell, inputs, labels)

    def create_partners(self) -> Partners | None:
        return self._complete_cache.create_partners()


def plan_cells(
    attacks: dict[str, BaseAttack], inputs: JobInputs, white_box: bool, device: torch.device
) -> list[Cell[Any]]:
    """Return a cell on `device` for each of `attacks` on the classifier, if `white_box` is true,
    and for each one with a budget on each other source of `inputs`."""
    classifier, size, cells = inputs.sources[0], inputs.samples[0].size, []
    resolve_layer = create_layer_resolver(size)
    for source in inputs.sources[0 if white_box else 1 :]:
        partners = [[sample.id for sample in inputs.samples], inputs.get_labels(source)]
        for name, attack in attacks.items():
            if source is not classifier and not has_budget(attack):
                continue
            if source is not classifier and isinstance(attack, Attack):
                try:
                    attack = adapt_to_source(attack, source, size, resolve_layer)
                except ConfigError as error:
                    raise ConfigError(f"{source.name}: {error}") from error
            cells.append(plan_cell(source, name, attack, size, device, partners))
    return cells
