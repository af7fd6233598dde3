"""Describe the software and hardware of a run, for its manifest."""

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench.storage.store import RUN_FORMAT

PACKAGES = (
    "spillover",
    "torch",
    "torchvision",
    "timm",
    "lightning",
    "torchmetrics",
    "pillow",
    "scikit-learn",
)


def describe_environment(config: Any, device: torch.device) -> dict[str, Any]:
    """Return the run.json entries common to all jobs, for the dataclass `config` on `device`."""
    return {
        "format": RUN_FORMAT,
        "config": asdict(config),
        "versions": get_package_versions(),
        "hardware": describe_hardware(device),
    }


def get_package_versions() -> dict[str, str]:
    """Return the installed versions of Python and of `PACKAGES`, by name."""
    return {"python": platform.python_version()} | {
        name: metadata.version(name) for name in PACKAGES
    }


def describe_hardware(device: torch.device) -> str:
    """Return the model name of `device`, with the thread count for a CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"Apple GPU (MPS), {platform.machine()}"
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.get_num_threads()} threads"
