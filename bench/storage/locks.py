"""File locks that the operating system releases when their process ends."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

KERNEL_ENOTSUPP = 524  # Linux's internal code, which some network file systems return.
UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, KERNEL_ENOTSUPP)


def try_acquire_lock(path: Path) -> BaseFileLock | None:
    """Return the acquired lock on the file `path`, or None if another process holds it."""
    # The fallback is a marker file. One left by a job killed on another node is never removed.
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise
        raise OSError(
            f"Cannot lock {path}: its file system does not support flock ({error.strerror}). "
            "Set `out` to a directory on one that does; Lustre needs the `flock` mount option."
        ) from error
    return lock
