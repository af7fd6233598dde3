"""Remove absolute directories from logged values: they contain user, project and mount names."""

import re
from pathlib import PurePath
from typing import Any

from bench.storage.files import compute_content_key

# Paths are embedded in names and titles, as in `resnet18@/a/w.pt` or `success_rate//a/net.py:f`.
DELIMITERS = r"""\s@+=:,(\['" """
ABSOLUTE_DIRECTORY = re.compile(
    rf"""
    (?<![^{DELIMITERS}/]) /+
    (?:
        (?: (?! \.py: | :\s | \s\w+=[\d.]+/\d ) [^/] )+  # Not `file.py:f`, `: ` or ` eps=8/255`.
        (?<![{DELIMITERS}]) /+                           # After a delimiter, a new path starts.
    )*
    (?=[^\s/:+])
    """,
    re.VERBOSE,
)


def redact_paths(value: Any) -> Any:
    """Return `value` with `/a/b/net.py:f` replaced by `dir-HASH/net.py:f`, in nested keys and
    values too. The hash distinguishes files of the same name, and is the same in every run."""
    if isinstance(value, str | PurePath):
        return ABSOLUTE_DIRECTORY.sub(
            lambda match: f"dir-{compute_content_key(match[0])[:8]}/", str(value)
        )
    if isinstance(value, dict):
        return {redact_paths(key): redact_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    return value
