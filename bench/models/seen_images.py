"""The identity of the images that a classifier or detector was fitted on."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from bench.common.errors import ConfigError
from datamodules.image_io import FINGERPRINT_LENGTH

MAX_SEEN_IMAGE_COUNT = 3_000_000  # 48 MB, within the size limit of each file that stores them.


@dataclass(frozen=True)
class SeenImages:
    """Image fingerprints, concatenated because a model is deep-copied with its attributes."""

    encoded: str = field(default="", repr=False)
    # A `train` or `detect` run of release 0.6.0 or earlier, which stored no fingerprints.
    run_directory: Path | None = None

    @classmethod
    def from_fingerprints(cls, fingerprints: Iterable[str]) -> "SeenImages":
        """Deduplicate, sort and concatenate `fingerprints`."""
        unique = sorted(set(fingerprints))
        if len(unique) > MAX_SEEN_IMAGE_COUNT:
            raise ConfigError(
                f"Fitting on {len(unique):,} images exceeds the limit of "
                f"{MAX_SEEN_IMAGE_COUNT:,}. Set limit or train_limit."
            )
        return cls("".join(unique))

    def decode_fingerprints(self) -> set[str]:
        """Return the fingerprints in `encoded`."""
        starts = range(0, len(self.encoded), FINGERPRINT_LENGTH)
        return {self.encoded[start : start + FINGERPRINT_LENGTH] for start in starts}
