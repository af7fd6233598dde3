"""Convert what earlier releases stored to the current format, in memory, on reading."""

import re
from pathlib import Path
from typing import Any

from bench.storage.detector_file import read_detector_file

REQUIRED_ATTACK_SETTINGS = ("svd", "steps", "step_size", "seed")


def migrate_job_name(job: str) -> str:
    """Return `job`, or "transfer" if it is empty: the first release wrote no spillover-job."""
    return job or "transfer"


def migrate_manifest(manifest: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `manifest`, a run.json of the run directory `directory`, in the current format."""
    manifest = {"records": {}, "caveats": {}, "not_run": {}, "examples": []} | manifest
    if "cells" in manifest:
        manifest["cells"] = [_migrate_cell(cell) for cell in manifest["cells"]]
    if "plots" not in manifest:
        manifest["plots"] = _infer_plots(manifest.get("cells", []), directory)
    config = manifest["config"]
    if "detectors" in config:
        # Before its default depended on the run, the setting was the only record of it.
        manifest.setdefault("adaptive_eps", config.get("adaptive_eps") or 0)
        classifier, *victims = manifest["models"]
        if "classes" not in classifier:  # Only detector.json had the count.
            names = read_detector_file(directory)["class_names"] if config["detectors"] else []
            manifest["models"] = [classifier | {"classes": len(names)}, *victims]
    return manifest


def _migrate_cell(cell: dict[str, Any]) -> dict[str, Any]:
    """Drop null settings, so that `cell` equals that of a release that lacked those settings."""
    settings = {
        name: value
        for name, value in cell["settings"].items()
        if value is not None or name in REQUIRED_ATTACK_SETTINGS
    }
    return {"sweep": ""} | cell | {"settings": settings}


def _infer_plots(cells: list[dict[str, Any]], directory: Path) -> list[str]:
    """Return the plots of the settings that `cells` sweep. Release 0.6.0 did not list them."""
    sweeps = " ".join(cell["sweep"] for cell in cells)
    names = sorted(path.name for path in directory.glob("sweep-*.png"))
    return [name for name in names if f"{re.split(r'[-.]', name)[1]}=" in sweeps]
