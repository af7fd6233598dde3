"""A `run_NAME` function per job. Its keywords are the settings of `spillover NAME --help`.

A model may also be an `nn.Module` or a callable from [0, 1] pixels to logits, and `data` may be
arrays or a `Dataset`. These objects are never modified. Invalid input raises `ConfigError`,
`DataError` or `CorruptRunError`. A failed expectation raises nothing: see `result.outcome`.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.common.objects import object_scope, register_object, to_plain_value
from bench.config.loader import build_config, read_config_file
from spillover.jobs import JOBS, validate_component_names

if TYPE_CHECKING:
    from bench.reporting.run_result import (
        AnalyzeResult,
        DetectResult,
        EvaluateResult,
        ReportResult,
        RunResult,
        ScoreResult,
        ScreenResult,
        TrainResult,
        TransferResult,
    )

Preset = str | os.PathLike[str] | None
DATA_SETTINGS = ("data", "adversarial")


def run_transfer(
    preset: Preset = None, *, progress: bool = True, **settings: Any
) -> "TransferResult":
    """Craft adversarial images on `sources`, and score them on `victims`.

    Args:
        preset: The name of a preset or the path of a YAML file, which `settings` override.
        progress: Whether to show progress bars on stderr.
        settings: The command's settings. `data` may be images, a tuple (images, labels) or
            (images, labels, targets), or a `Dataset`. Images are (N, C, H, W) or (N, H, W, C), in
            uint8 or as floats in [0, 1], which are rounded to 8 bits.
    """
    return _run_job("transfer", preset, progress, settings)


def run_evaluate(
    preset: Preset = None, *, progress: bool = True, **settings: Any
) -> "EvaluateResult":
    """Measure the worst-case robust accuracy of `model`. Arguments as for `run_transfer`."""
    return _run_job("evaluate", preset, progress, settings)


def run_score(preset: Preset = None, *, progress: bool = True, **settings: Any) -> "ScoreResult":
    """Audit another tool's images and score them on `victims`. Arguments as for `run_transfer`;
    `adversarial` may be images in the order of `data`."""
    return _run_job("score", preset, progress, settings)


def run_analyze(
    preset: Preset = None, *, progress: bool = True, **settings: Any
) -> "AnalyzeResult":
    """Compute CKA and Eigen-CAM for the transfer run `run`. Arguments as for `run_transfer`."""
    return _run_job("analyze", preset, progress, settings)


def run_train(preset: Preset = None, *, progress: bool = True, **settings: Any) -> "TrainResult":
    """Train or fine-tune a timm classifier. Arguments as for `run_transfer`; `data` may also be a
    mapping of `train` and `test`. The result is a model for the other jobs."""
    return _run_job("train", preset, progress, settings)


def run_detect(preset: Preset = None, *, progress: bool = True, **settings: Any) -> "DetectResult":
    """Attack `classifier`, then fit and compare `detectors`. Arguments as for `run_train`."""
    return _run_job("detect", preset, progress, settings)


def run_screen(preset: Preset = None, *, progress: bool = True, **settings: Any) -> "ScreenResult":
    """Apply the saved `detector` to `data`. Arguments as for `run_transfer`."""
    return _run_job("screen", preset, progress, settings)


def run_report(*runs: "str | os.PathLike[str] | RunResult", **settings: Any) -> "ReportResult":
    """Write tables, plots and a web page for `runs`, which are run directories or results."""
    return _run_job("report", None, False, settings | {"runs": runs} if runs else settings)


def run_download(**settings: Any) -> Path:
    """Download the ImageNet-compatible data set, and return its directory."""
    return _run_job("download", None, True, settings)


def _run_job(name: str, preset: Preset, progress: bool, settings: dict[str, Any]) -> Any:
    from bench.pipeline.progress import set_progress_enabled  # Slow to import.
    from datamodules.in_memory import list_in_memory  # Slow to import.
    from spillover.processes import needs_new_processes, run_in_subprocess  # Slow to import.

    job = JOBS[name]
    values = {} if preset is None else read_config_file(name, os.fspath(preset))
    with object_scope() as objects:
        for key, value in settings.items():
            if key in DATA_SETTINGS and not isinstance(value, str | os.PathLike | None):
                limit = (values | settings).get("limit") if job.stops_at_limit else None
                value = register_object(list_in_memory(value, limit), key)
            values[key] = to_plain_value(value)
        config = build_config(job.config_class, values)
        validate_component_names(config)
        if needs_new_processes(config):
            return run_in_subprocess(name, config, list(objects), progress)
        with set_progress_enabled(progress):
            return job.load_function()(config)
