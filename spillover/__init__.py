"""Measure robust accuracy, and how well adversarial examples transfer and are detected.

result = spillover.run_transfer(data=(images, labels), sources=[model], victims=["inc-v4"])
result.results  # A DataFrame equal to results.csv.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from bench.common.errors import ConfigError, CorruptRunError, DataError, SpilloverError
from spillover.api import (
    run_analyze,
    run_detect,
    run_download,
    run_evaluate,
    run_report,
    run_score,
    run_screen,
    run_train,
    run_transfer,
)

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
        load_run,
    )
    from bench.screen import Screen, fit_detector

__all__ = [
    "AnalyzeResult",
    "ConfigError",
    "CorruptRunError",
    "DataError",
    "DetectResult",
    "EvaluateResult",
    "ReportResult",
    "RunResult",
    "ScoreResult",
    "Screen",
    "ScreenResult",
    "SpilloverError",
    "TrainResult",
    "TransferResult",
    "fit_detector",
    "load_run",
    "run_analyze",
    "run_detect",
    "run_download",
    "run_evaluate",
    "run_report",
    "run_score",
    "run_screen",
    "run_train",
    "run_transfer",
]


def __getattr__(name: str) -> Any:
    """Import results and screening on first use, so that `--help` needs no NumPy or torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "bench.screen" if name in ("Screen", "fit_detector") else "bench.reporting.run_result"
    return pkgutil.resolve_name(f"{module}:{name}")


def __dir__() -> list[str]:
    return __all__
