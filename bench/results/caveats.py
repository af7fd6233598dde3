"""The counts in run.json that qualify a run's metrics, as notes and as W&B metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

CAVEATS = {
    "seen_images_excluded": "{} image(s) were excluded because a classifier or detector was fitted "
    "on them.",
    "seen_images_included": "{} image(s) were used to fit a classifier or detector and are counted "
    "(include_seen=true), so the metrics are optimistic.",
    "unverified_models": "{} model(s) of an earlier release have no record of their training "
    "images, so those could not be excluded.",
    "unlisted_images": "{} image(s) were excluded because the label table has no row for them.",
    "duplicate_training_images": "{} training image(s) are also test images, and were excluded "
    "from fitting.",
    "missing_files": "{} clean image(s) have no adversarial file. Each counts as a failed attack.",
    "missing_files_skipped": "{} clean image(s) have no adversarial file and are not counted "
    "(missing=skip). If the tool saved only its successes, the rates are too high.",
    "over_budget_clipped": "{} image(s) were over the budget, and were clipped to it before "
    "scoring. over_budget=keep scores them as they are.",
    "over_budget_kept": "{} image(s) are over the budget and were scored as they are, so the rates "
    "do not hold for this budget.",
}


def format_caveats(manifests: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return one sentence per distinct caveat in `manifests`, the contents of run.json files."""
    notes = [
        CAVEATS[name].format(count)
        for manifest in manifests
        for name, count in manifest["caveats"].items()
        if name in CAVEATS
    ]
    return list(dict.fromkeys(notes))


def get_caveat_metrics(manifests: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Return the maximum over `manifests` of each caveat count and of the models not run."""
    metrics: dict[str, int] = {}
    for manifest in manifests:
        counts = {**manifest["caveats"], "models_not_run": len(manifest["not_run"])}
        metrics |= {name: count for name, count in counts.items() if count > metrics.get(name, 0)}
    return metrics
