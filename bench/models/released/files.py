"""Locate released weights files in the cache directory."""

from collections.abc import Sequence
from pathlib import Path

from bench.models.checkpoints import MissingWeightsError
from datamodules.download import get_cache_directory

URLS_BY_FILENAME_PREFIX = {
    "tf_": "https://github.com/ylhz/tf_to_pytorch_model/releases/download/v1.0/{filename}",
    "denoise_": "https://www.dropbox.com/sh/q9ssnbhpx8l515t/AACvjiMmGRCteaApmj1zTrLTa",
    "NRP": "https://drive.google.com/file/d/1qWqUS9MKGLC5GxQiqqZsw7z72XCSB8Oc/view",
    "resnet50/": "https://drive.google.com/file/d/1h_TpbXm5haY5f-l4--IKylmdz6tvPoR4/view",
}


def find_released_files(model_name: str, filenames: Sequence[str]) -> list[Path]:
    """Return the paths of `filenames`, or raise a `MissingWeightsError` for `model_name`.

    Nothing is downloaded, because these hosts publish no checksums.
    """
    directory = get_cache_directory() / "weights"
    missing_by_url: dict[str, list[str]] = {}
    for filename in filenames:
        if not (directory / filename).is_file():
            prefix = next(filter(filename.startswith, URLS_BY_FILENAME_PREFIX))
            url = URLS_BY_FILENAME_PREFIX[prefix].format(filename=filename)
            missing_by_url.setdefault(url, []).append(filename)
    if missing_by_url:
        sources = "; ".join(
            f"{', '.join(names)} from {url}" for url, names in missing_by_url.items()
        )
        raise MissingWeightsError(f"{model_name} needs weights in {directory}: download {sources}")
    return [directory / filename for filename in filenames]
