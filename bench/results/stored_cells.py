"""The cells of finished runs, and how the cells of several runs are disambiguated."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from attacks.registry import DEFAULT_EPS
from bench.config.sweeps import SVD_AXES, format_sweep_point, remove_sweep_axes
from bench.config.values import parse_budget
from bench.results.records import TransferRecord
from bench.results.runs import RunRecord
from bench.storage.files import compute_content_key


class BudgetSpec(NamedTuple):
    """A perturbation budget. `norm` is "linf" or "l2"."""

    norm: str
    eps: float

    @property
    def description(self) -> str:
        """The budget with its norm, as "L-inf 16/255" or "L2 2"."""
        return f"L2 {self.eps:g}" if self.norm == "l2" else f"L-inf {self.text}"

    @property
    def text(self) -> str:
        """The budget as "16/255", "0.03" or "2 (L2)"."""
        if self.norm == "l2":
            return f"{self.eps:g} (L2)"
        numerator = self.eps * 255
        is_integer = abs(numerator - round(numerator)) < 1e-9
        return f"{round(numerator)}/255" if is_integer else f"{self.eps:g}"


class StoredCell(NamedTuple):
    """The records of one cell, and the settings that distinguish it from other cells."""

    records: list[TransferRecord]
    budget: BudgetSpec
    point: dict[str, Any]  # Every setting that can be swept.
    variant_key: str  # The content key of the other settings and of the source's weights.
    directory: Path


def get_budget(settings: dict[str, Any]) -> BudgetSpec | None:
    """Return the budget in a cell's `settings`, or None for a minimum-norm attack."""
    budget = settings.get("budget")
    return BudgetSpec(budget["type"].lower(), budget["eps"]) if budget else None


def iter_stored_cells(run: RunRecord) -> Iterator[StoredCell]:
    """Yield the cells of `run`, a run of `transfer` or `score`."""
    if run.job == "score":
        yield _build_score_cell(run)
        return
    records_by_cell = defaultdict(list)
    for record in run.records:
        records_by_cell[record.cell].append(record)
    model_keys = {model["name"]: model["key"] for model in run.manifest["models"]}
    for cell in run.manifest["cells"]:
        settings, budget = dict(cell["settings"]), get_budget(cell["settings"])
        assert budget
        svd = settings.pop("svd", None)  # APGD, FAB-T and Square have no `svd` or `step_size`.
        records = records_by_cell[cell["source"], cell["attack"], bool(svd), cell["sweep"]]
        point = {"eps": budget.text}
        point |= {axis: settings.pop(axis, None) for axis in ("steps", "step_size", "seed")}
        if svd:
            values = records[0].svd_layer, svd["beta"], svd["top_k"]
            point |= dict(zip(SVD_AXES, values, strict=True))
        settings["chunk_size"] = None
        settings.pop("compile", None)
        settings["precision"] = sorted({record.precision for record in records})
        settings["budget"] = settings["budget"] | {"eps": None}
        targets = {(record.image, record.target) for record in records if record.target is not None}
        variant_key = compute_content_key([settings, model_keys[cell["source"]], sorted(targets)])
        yield StoredCell(records, budget, point, variant_key, run.directory)


def _build_score_cell(run: RunRecord) -> StoredCell:
    eps, norm = run.manifest["config"]["eps"], run.manifest["config"]["norm"]
    budget = BudgetSpec(norm, DEFAULT_EPS if eps is None else parse_budget("eps", eps, norm))
    images_key = compute_content_key(sorted(record.sha256 for record in run.records))
    return StoredCell(run.records, budget, {"eps": budget.text}, images_key, run.directory)


def disambiguate_cells(cells: list[StoredCell]) -> Iterator[StoredCell]:
    """Yield each of `cells` once, with a `sweep` of all that varies among its attack's cells."""
    groups: dict[tuple[str, str], dict[str, StoredCell]] = defaultdict(dict)
    for cell in cells:
        first, key = cell.records[0], compute_content_key([cell.point, cell.variant_key])
        groups[first.source, first.attack][key] = cell
    # A varying budget is named even for an attack that has only one.
    common_axes = _find_varying_axes(cells) & {"eps"}
    for group in groups.values():
        members = sorted(group.values(), key=_get_sort_key)
        variant_names = _name_variants(members)
        axes = _find_varying_axes(members) | common_axes
        for cell in members:
            point = {"run": variant_names[cell.variant_key]} if len(variant_names) > 1 else {}
            point |= {axis: _format_value(cell.point[axis]) for axis in cell.point if axis in axes}
            sweep = format_sweep_point(point)
            yield cell._replace(records=[replace(record, sweep=sweep) for record in cell.records])


def merge_seeds(cells: list[StoredCell]) -> Iterator[StoredCell]:
    """Yield one cell for each group of `cells` that differ only in their seed. Its records are
    ordered by seed, and their `sweep` omits the seed."""
    groups = defaultdict(list)
    for cell in cells:
        first = cell.records[0]
        sweep = remove_sweep_axes(first.sweep, "seed")
        groups[first.source, first.attack, first.svd, sweep].append(cell)
    for (*_, sweep), group in groups.items():
        records = [
            record if record.sweep == sweep else replace(record, sweep=sweep)
            for cell in sorted(group, key=lambda cell: cell.point.get("seed") or 0)
            for record in cell.records
        ]
        yield group[0]._replace(records=records)


def _find_varying_axes(cells: list[StoredCell]) -> set[str]:
    counts = Counter(axis for axis, _ in {item for cell in cells for item in cell.point.items()})
    return {axis for axis, count in counts.items() if count > 1}


def _name_variants(cells: list[StoredCell]) -> dict[str, str]:
    """Return a unique name, from its run directory, for each `variant_key` of `cells`."""
    names = {cell.variant_key: cell.directory.resolve().name.replace("=", "_") for cell in cells}
    if len(set(names.values())) < len(names):
        return {key: f"{name}#{number}" for number, (key, name) in enumerate(names.items(), 1)}
    return names


def _get_sort_key(cell: StoredCell) -> list[Any]:
    numbers = [value or 0 for value in cell.point.values() if not isinstance(value, str)]
    return [cell.budget, *numbers]


def _format_value(value: Any) -> str:
    if value is None:
        return "default"
    return f"{value:g}" if isinstance(value, float) else str(value)
