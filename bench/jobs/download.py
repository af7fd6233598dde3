"""`spillover download`."""

from dataclasses import replace
from pathlib import Path

from bench.config.schema import DownloadConfig
from datamodules.download import NIPS2017, download_dataset, get_nips2017_directory


def run_download(config: DownloadConfig) -> Path:
    """Download the NIPS 2017 images to `config.out` or the cache, and return their directory."""
    directory = Path(config.out).expanduser() if config.out else get_nips2017_directory()
    return download_dataset(replace(NIPS2017, url=config.url or NIPS2017.url), directory)
