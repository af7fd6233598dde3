"""Progress bars."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# tqdm's default lock starts a resource tracker process, which reports a leak on interruption.
tqdm.set_lock(threading.RLock())

LOG_INTERVAL_SECONDS = 60

_is_disabled = False


class _ProgressLog(tqdm):  # type: ignore[type-arg]
    """Writes a plain line in place of each redraw, so that a batch job's log shows its progress."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def disable_progress_bars() -> None:
    """Hide all later progress bars of this process, as every rank but 0 does."""
    global _is_disabled
    _is_disabled = True


@contextmanager
def set_progress_enabled(is_enabled: bool) -> Iterator[None]:
    """Show or hide the progress bars that are created within the context."""
    global _is_disabled
    was_disabled, _is_disabled = _is_disabled, not is_enabled
    try:
        yield
    finally:
        _is_disabled = was_disabled


def create_progress_bar(
    label: str, total: int, unit: str = "img", leave: bool = True
) -> "tqdm[Any]":
    """Return a bar named `label` that counts `total` of `unit` on stderr.

    Without `leave`, it appears only after 2 seconds and is erased when closed. If stderr is
    redirected, there is no bar: a line is written every LOG_INTERVAL_SECONDS.
    """
    settings: dict[str, Any] = {"desc": label, "total": total, "unit": unit}
    settings["disable"] = _is_disabled or not total
    if sys.stderr.isatty() or "ipykernel" in sys.modules:  # A notebook redraws bars too.
        return tqdm(mininterval=0.2, leave=leave, delay=0 if leave else 2, **settings)
    return _ProgressLog(
        bar_format="{desc} {n_fmt} of {total_fmt} {unit}, {remaining} remaining{postfix}",
        mininterval=LOG_INTERVAL_SECONDS,
        miniters=1,
        delay=LOG_INTERVAL_SECONDS,
        leave=False,
        **settings,
    )
