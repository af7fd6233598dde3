"""The W&B runs of a transfer grid."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from bench.config.schema import TransferConfig
from bench.pipeline.cells import Cell
from bench.reporting.wandb.logger import WandbRun
from bench.reporting.wandb.metrics import get_cell_metrics
from bench.results.studies import TransferStudy, build_transfer_study


def build_wandb_runs(
    config: TransferConfig, cells: list[Cell], study: TransferStudy
) -> list[WandbRun]:
    """Return one run per cell and seed, with its settings and its metrics from `study`."""
    if len(config.seed) > 1:
        study = build_transfer_study(study.runs, by_seed=True)
    rows_by_cell = defaultdict(list)
    for row in study.rows:
        rows_by_cell[row.cell].append(row)
    return [
        WandbRun(
            cell.title,
            cell.key,
            _build_wandb_config(config, cell),
            [get_cell_metrics(rows_by_cell[cell.source.name, cell.name, cell.svd, cell.sweep])],
        )
        for cell in cells
    ]


def _build_wandb_config(config: TransferConfig, cell: Cell) -> dict[str, Any]:
    attack = cell.attack
    settings = {
        "source": cell.source.name,
        "source_sha256": cell.source.weights_sha256,
        "attack": cell.name,
        "svd": cell.svd,
        "data": Path(config.data).name,
        "norm": attack.norm,
        "targeted": attack.targeted,
        "eps": attack.budget.eps,
        "steps": attack.steps,
        "step_size": getattr(attack, "effective_step_size", None),
        "seed": attack.seed,
        "precision": attack.precision,
        "cell": cell.key,
    }
    if attack.fusion:
        settings |= {
            "svd_layer": cell.svd_layer,
            "svd_beta": attack.fusion.beta,
            "svd_top_k": attack.fusion.top_k,
        }
    return settings
