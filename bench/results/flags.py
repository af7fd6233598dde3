"""The reasons for which a failed attack is no evidence of robustness."""

from collections.abc import Iterable, Sequence

from attacks.evaluation.flags import FLAG_DESCRIPTIONS
from bench.results.runs import RunRecord

DEAD_GRADIENT, UNCHECKED = "dead-gradient", "unchecked-gradient"
APPROXIMATED_DEFENCE, IGNORED_DEFENCE = "approximated-defence", "ignored-defence"
FLAGS = FLAG_DESCRIPTIONS | {
    DEAD_GRADIENT: "the gradient was zero or not finite at some step of the attack",
    UNCHECKED: "the release that made this run did not test the gradient; run its command again",
    APPROXIMATED_DEFENCE: "the attacks differentiated an approximation of the defence",
    IGNORED_DEFENCE: "the attacks differentiated only the classifier behind the defence",
}


def format_flags(flags: Iterable[str]) -> list[str]:
    """Return a sentence for each distinct one of `flags`."""
    return [f"{flag}: {FLAGS.get(flag, 'unknown flag')}." for flag in dict.fromkeys(flags)]


def get_gradient_flags(runs: Sequence[RunRecord], source: str, is_white_box: bool) -> list[str]:
    """Return the flags that `runs` of `transfer`, `score` or `detect` store for `source`."""
    flags = []
    for run in runs:
        if "gradient_flags" in run.manifest:
            flags += run.manifest["gradient_flags"].get(source, [])
        elif is_white_box:
            flags.append(UNCHECKED)
    return flags


def format_gradient_warnings(runs: Sequence[RunRecord]) -> list[str]:
    """Return a sentence for each source of `runs` whose gradient is unreliable."""
    warnings = [
        f"! The gradient of {source} is unreliable, so a failed attack is not robustness. "
        f"{' '.join(format_flags(flags))} Use `spillover evaluate`."
        for run in runs
        for source, flags in run.manifest.get("gradient_flags", {}).items()
        if flags
    ]
    return list(dict.fromkeys(warnings))
