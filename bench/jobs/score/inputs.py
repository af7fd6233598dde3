"""Load the clean images, adversarial images and models of `score`."""

from dataclasses import replace
from pathlib import Path

from bench.common.errors import DataError
from bench.common.objects import is_object_reference
from bench.config.schema import ScoreConfig
from bench.jobs.score.pairing import pair_files
from bench.pipeline.held_out import select_held_out
from bench.pipeline.inputs import JobInputs, build_job_inputs, load_models
from datamodules.datasets import list_data
from datamodules.discovery import Item, Listing
from datamodules.samples import Sample, load_samples


def load_score_inputs(config: ScoreConfig) -> tuple[JobInputs, dict[int, Sample]]:
    """Return the inputs of `config`, and the adversarial images by their clean sample's index."""
    listing = list_data(config.data)
    items_by_name = _pair_items(config.adversarial, listing)
    sources = [] if config.source is None else [config.source]
    models = load_models(sources, config.victims, config.seed, config.skip_missing)
    skipped_count = 0
    if config.missing == "skip":
        listing, skipped_count = _drop_unpaired_items(listing, items_by_name, config.limit)
    listing, caveats = select_held_out(
        listing, models.unique, config.data, config.limit, config.include_seen
    )
    samples = load_samples(listing.items[: config.limit], config.image_size or listing.side)
    indices = [index for index, sample in enumerate(samples) if sample.name in items_by_name]
    if not indices:
        raise DataError(
            f"adversarial={config.adversarial} has no file for any of the {len(samples)} "
            "selected images."
        )
    adversarial_samples = load_samples([items_by_name[samples[index].name] for index in indices])
    caveats.update(missing_files=len(samples) - len(indices), missing_files_skipped=skipped_count)
    inputs = build_job_inputs(listing, samples, models, config.label_offset, caveats)
    if config.targeted:
        for victim in inputs.victims:
            inputs.get_targets(victim)  # Raises for a missing or invalid target.
    return inputs, {
        index: replace(sample, original=samples[index])
        for index, sample in zip(indices, adversarial_samples, strict=True)
    }


def _pair_items(adversarial: str, listing: Listing) -> dict[str, Item]:
    """Return the images of `adversarial` by the name of their clean image in `listing`."""
    names = [item.name for item in listing.items]
    if not is_object_reference(adversarial):
        directory = Path(adversarial).expanduser()
        filenames = pair_files(names, directory)
        return {name: Item(file, directory / file, None) for name, file in filenames.items()}
    items = list_data(adversarial).items
    if len(items) != len(names):
        raise DataError(f"adversarial has {len(items)} images, but data has {len(names)}.")
    return dict(zip(names, items, strict=True))


def _drop_unpaired_items(
    listing: Listing, items_by_name: dict[str, Item], limit: int | None
) -> tuple[Listing, int]:
    """Return the items of `listing` that have an adversarial image, and the number of items that
    are skipped before `limit` is reached."""
    indices = [index for index, item in enumerate(listing.items) if item.name in items_by_name]
    end = indices[limit - 1] + 1 if limit and limit < len(indices) else len(listing.items)
    items = [listing.items[index] for index in indices]
    return replace(listing, items=items), end - len(indices[:limit])
