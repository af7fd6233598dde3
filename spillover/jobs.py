"""The table of jobs, and the one entry point through which the API and the command run them."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from attacks.registry import ATTACK_NAMES, PART_CLASSES
from bench.common.validation import check_name
from bench.config import schema
from defenses.registry import DETECTOR_CLASSES


class Job(NamedTuple):
    summary: str
    config_class: type[schema.JobConfig]
    function: str  # "module:function", imported late so that a wrong setting is reported at once.
    stops_at_limit: bool = False  # It reads no training split, so no image after `limit`.

    def load_function(self) -> Callable[[Any], Any]:
        """Import and return the job's function, which takes its config."""
        return pkgutil.resolve_name(self.function)


JOBS = {
    "evaluate": Job(
        "worst-case robust accuracy, with checks for gradient masking",
        schema.EvaluateConfig,
        "bench.jobs.evaluate.job:run_evaluate",
        stops_at_limit=True,
    ),
    "transfer": Job(
        "craft a grid of source x attack x SVD on/off and score it on victims",
        schema.TransferConfig,
        "bench.jobs.transfer.job:run_transfer",
        stops_at_limit=True,
    ),
    "score": Job(
        "audit and score another tool's adversarial images",
        schema.ScoreConfig,
        "bench.jobs.score.job:run_score",
    ),
    "analyze": Job(
        "CKA and Eigen-CAM on a finished transfer run",
        schema.AnalyzeConfig,
        "bench.jobs.analyze.job:run_analyze",
    ),
    "train": Job(
        "train or fine-tune a classifier", schema.TrainConfig, "bench.jobs.train.job:run_train"
    ),
    "detect": Job(
        "attack a classifier; fit, calibrate and compare detectors",
        schema.DetectConfig,
        "bench.jobs.detect.job:run_detect",
    ),
    "screen": Job(
        "apply a saved detector to new images",
        schema.ScreenConfig,
        "bench.jobs.screen:run_screen",
        stops_at_limit=True,
    ),
    "report": Job(
        "tables, plots and a web page from finished runs",
        schema.ReportConfig,
        "bench.jobs.report:run_report",
    ),
    "download": Job(
        "download a data set", schema.DownloadConfig, "bench.jobs.download:run_download"
    ),
}


def validate_component_names(config: schema.JobConfig) -> None:
    """Check plain attack and detector names. Other entries are checked when they are built."""
    names_by_category = {
        "attack": [*ATTACK_NAMES, *PART_CLASSES],
        "detector": [*DETECTOR_CLASSES, "all"],
    }
    for category, valid_names in names_by_category.items():
        for entry in getattr(config, f"{category}s", ()):
            if isinstance(entry, str) and "." not in entry and ":" not in entry:
                for name in entry.split("+"):
                    check_name(category, name.lower(), valid_names)
