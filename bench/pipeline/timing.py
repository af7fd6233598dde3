"""Wall-clock timing with device synchronization."""

import time
from collections.abc import Callable

import torch


def measure_seconds[T](function: Callable[[], T]) -> tuple[float, T]:
    """Call `function`, and return its duration in seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter() - start_time, result
