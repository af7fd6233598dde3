"""Download the ImageNet-compatible set of the NIPS 2017 adversarial competition."""

import hashlib
import http.client
import os
import tempfile
import urllib.request
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from bench.common.digests import compute_file_digest
from bench.common.errors import DataError

MAX_ARCHIVE_BYTES = 2**30  # The archive is 150 MB.
# urllib raises ValueError for a malformed URL.
DOWNLOAD_ERRORS = (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class DownloadSpec:
    """The checksums cover the content, because GitHub may archive a commit differently."""

    url: str
    table_sha256: str
    images_sha256: str  # Of the PNG files, concatenated in order of name.


NIPS2017 = DownloadSpec(
    "https://github.com/yuyang-long/SSA/archive/c955cf07c8372bfc4e9f17e647042e027f9f3b1d.zip",
    "3ab57da7939df5e6e57e0dfe93b0ea3362bf9d440c2a0c2b6377814d25be18b9",
    "4ecc9a1c4e1cbf2e6b648419c3bda85250d1dcc7904570c3fdb8a8d34cd16714",
)


def get_cache_directory() -> Path:
    """Return `$SPILLOVER_CACHE`, by default ~/.cache/spillover."""
    return Path(os.environ.get("SPILLOVER_CACHE") or "~/.cache/spillover").expanduser()


def get_nips2017_directory() -> Path:
    """Return the default download directory of `nips2017`."""
    return get_cache_directory() / "nips2017"


def download_dataset(spec: DownloadSpec, target: Path) -> Path:
    """Download and verify `spec`, and return `target`: created atomically, never overwritten."""
    if target.is_dir() and any(target.iterdir()):
        if _matches_checksums(spec, target):
            return target
        raise DataError(f"{target} does not match the expected checksums. Move it and retry.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".download-") as temporary:
        archive, extracted = Path(temporary, "archive.zip"), Path(temporary, "dataset")
        try:
            _download_archive(spec.url, archive)
            _extract_archive(archive, extracted)
        except DOWNLOAD_ERRORS as error:
            raise DataError(
                f"Cannot download {spec.url}: {error}. Retry, or pass a mirror or a saved copy: "
                "spillover download nips2017 url=URL"
            ) from error
        if not _matches_checksums(spec, extracted):
            raise DataError(f"The download from {spec.url} does not match the expected checksums.")
        try:
            extracted.replace(target)
        except OSError:
            if not _matches_checksums(spec, target):  # Another process may have just created it.
                raise
    return target


def _download_archive(url: str, archive: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
        total = int(response.headers.get("Content-Length") or 0) or None
        with tqdm(total=total, unit="B", unit_scale=True, desc="nips2017", disable=None) as bar:
            while block := response.read(2**20):
                bar.update(file.write(block))
                if file.tell() > MAX_ARCHIVE_BYTES:
                    raise OSError(f"the archive exceeds {MAX_ARCHIVE_BYTES:,} bytes")


def _extract_archive(archive: Path, directory: Path) -> None:
    (directory / "images").mkdir(parents=True)
    with zipfile.ZipFile(archive) as zip_file:
        if sum(member.file_size for member in zip_file.infolist()) > MAX_ARCHIVE_BYTES:
            raise OSError(f"the extracted size exceeds {MAX_ARCHIVE_BYTES:,} bytes")
        for member in zip_file.infolist():
            path = PurePosixPath(member.filename.replace("\\", "/"))
            if path.match("dataset/images.csv"):
                (directory / path.name).write_bytes(zip_file.read(member))
            elif path.match("dataset/images/*.png"):
                (directory / "images" / path.name).write_bytes(zip_file.read(member))


def _matches_checksums(spec: DownloadSpec, directory: Path) -> bool:
    table, images_hash = directory / "images.csv", hashlib.sha256()
    for image in sorted(directory.glob("images/*.png")):
        images_hash.update(image.read_bytes())
    table_digest = compute_file_digest(table) if table.is_file() else None
    return (table_digest, images_hash.hexdigest()) == (spec.table_sha256, spec.images_sha256)
