"""Exclude the images that a classifier or detector of the run was fitted on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from bench.common.errors import DataError, SpilloverError
from bench.models.classifier import Classifier
from bench.results.runs import read_runs
from bench.storage.manifest import read_manifest
from bench.storage.store import read_job_name
from datamodules.datasets import BUILT_IN_DATASETS, list_splits
from datamodules.discovery import Item, Listing
from datamodules.samples import load_samples


def select_held_out(
    listing: Listing, models: Iterable[Classifier], data: str, limit: int | None, include_seen: bool
) -> tuple[Listing, Counter[str]]:
    """Return `listing` without the seen images before its `limit`-th unseen one, and the counts
    for run.json. With `include_seen` they are counted and kept. `data` is the run's setting."""
    counts = Counter(unlisted_images=listing.unlisted_count)
    fingerprints, counts["unverified_models"] = collect_seen_fingerprints(
        models, listing.items, data
    )
    if not fingerprints:
        return listing, counts
    items, selected, next_index = listing.items, list[Item](), 0
    limit = min(limit or len(items), len(items))
    while len(selected) < limit and next_index < len(items):
        batch = items[next_index : next_index + limit - len(selected)]
        next_index += len(batch)
        for item, sample in zip(batch, load_samples(batch), strict=True):
            is_seen = sample.fingerprint in fingerprints
            counts["seen_images_included" if include_seen else "seen_images_excluded"] += is_seen
            if include_seen or not is_seen:
                selected.append(item)
    if not selected:
        raise DataError(
            f"All {len(items)} images of data={data} were used to fit a classifier or detector of "
            "this run. Use other images, or set include_seen=true for optimistic metrics."
        )
    return replace(listing, items=selected + items[next_index:]), counts


def collect_seen_fingerprints(
    models: Iterable[Classifier], candidates: Sequence[Item], data: str
) -> tuple[set[str], int]:
    """Return the fingerprints of the images that `models` were fitted on, and the number of
    models whose images cannot be determined.

    For a model of release 0.6.0 the images are read again from its run's data. Only those with
    the file name of one of `candidates` are decoded.
    """
    fingerprints, unverified_count = set[str](), 0
    for image_set in {entry for model in models for entry in model.seen_images}:
        fingerprints |= image_set.decode_fingerprints()
        if not image_set.run_directory:
            continue
        filenames = {PurePosixPath(item.name).name for item in candidates}
        try:
            items = _list_fitted_items(image_set.run_directory, data)
            samples = load_samples([i for i in items if PurePosixPath(i.name).name in filenames])
            fingerprints |= {sample.fingerprint for sample in samples}
        except (SpilloverError, KeyError):  # The run's data or records are missing.
            unverified_count += 1
    return fingerprints, unverified_count


def _list_fitted_items(run_directory: Path, current_data: str) -> list[Item]:
    config = read_manifest(run_directory)["config"]
    data = config["data"]
    if data in BUILT_IN_DATASETS and data != current_data:
        return []  # Listing it could start a download.
    if not Path(data).expanduser().exists() and Path(data).name == Path(current_data).name:
        data = current_data  # A relative path, from another working directory.
    splits = list_splits(data)
    if read_job_name(run_directory) == "train":
        return splits.train.items[: config["limit"]]
    (run,) = read_runs(run_directory)
    fitted_names = {record.image for record in run.records if record.split != "test"}
    return splits.train.items + [item for item in splits.test.items if item.name in fitted_names]
