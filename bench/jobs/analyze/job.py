"""`spillover analyze`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.common.errors import DataError
from bench.config.schema import AnalyzeConfig
from bench.jobs.analyze.eigen_cam import render_eigen_cam
from bench.jobs.analyze.features import EMBEDDING, LOGITS, FeatureExtractor
from bench.jobs.analyze.transfer_run import load_transfer_run
from bench.pipeline.devices import choose_device
from bench.pipeline.provenance import describe_environment
from bench.reporting.run_result import AnalyzeResult
from bench.results.analysis import CLEAN_CELL, CLEAN_IMAGES_LABEL, CellId, CkaRow, build_cka_rows
from bench.results.cka import CkaValues, compute_cka
from bench.storage.arrays import Arrays
from bench.storage.csv_codec import encode_csv
from bench.storage.files import compute_content_key
from bench.storage.layout import get_array_path, sanitize_filename
from bench.storage.store import RunStore
from datamodules.samples import Sample

MIN_IMAGE_COUNT = 5  # Debiased CKA needs four images, and the jackknife omits one.
MAX_EIGEN_CAM_CELL_COUNT = 12


def run_analyze(config: AnalyzeConfig) -> AnalyzeResult:
    """Write the CKA table and the Eigen-CAM images of the transfer run `config.run`."""
    device = choose_device(config.accelerator)
    clean_samples, png_names, cells_by_source, victims = load_transfer_run(config)
    store = RunStore(Path(config.out or f"{config.run}/analysis").expanduser(), "analyze")
    if len(clean_samples) < MIN_IMAGE_COUNT:
        raise DataError(
            f"run={config.run} has {len(clean_samples)} images; CKA needs at least "
            f"{MIN_IMAGE_COUNT}."
        )
    store.check_locking()
    size, size_count = clean_samples[0].size, len({sample.size for sample in clean_samples})
    rows: list[CkaRow] = []
    files: dict[str, bytes | str] = {}
    victim_extractors = [FeatureExtractor(victim.to(device), size, None) for victim in victims]
    for source, adversarial_cells in cells_by_source.items():
        if not source.network_size and size_count > 1:
            raise DataError(
                f"run={config.run} has images of {size_count} sizes, and {source.name} does not "
                "resize them; CKA needs features of one size."
            )
        extractor = FeatureExtractor(source.to(device), size, config.layers)
        other_extractors = [other for other in victim_extractors if other.model.key != source.key]
        cells = {CLEAN_CELL: clean_samples} | adversarial_cells
        rows += _iter_cka_rows(extractor, other_extractors, cells, store)
        plotted_cells = list(cells.items())[: MAX_EIGEN_CAM_CELL_COUNT + 1]
        for index, png_name in enumerate(png_names[: min(config.pictures, len(clean_samples))]):
            images = {cell.title: samples[index].read() for cell, samples in plotted_cells}
            path = f"eigen-cam/{sanitize_filename(source.name)}/{png_name}"
            files[path] = render_eigen_cam(images, [extractor, *other_extractors])
    files["results.csv"] = encode_csv(rows, CkaRow)
    store.publish(files, describe_environment(config, device))
    return AnalyzeResult(store.output_directory, store.published)


def _iter_cka_rows(
    source: FeatureExtractor,
    victims: list[FeatureExtractor],
    cells: dict[CellId, list[Sample]],
    store: RunStore,
) -> Iterator[CkaRow]:
    """Compare the features of `source` on each of `cells` with its features on the clean images,
    and with those of each of `victims` on the same images."""
    comparisons: dict[str, dict[CellId, dict[str, CkaValues]]] = {CLEAN_IMAGES_LABEL: {}}
    clean_grams = _load_gram_matrices(source, cells[CLEAN_CELL], store)
    for cell, samples in cells.items():
        source_grams = clean_grams
        if cell != CLEAN_CELL:
            source_grams = _load_gram_matrices(source, samples, store)
            comparisons[CLEAN_IMAGES_LABEL][cell] = {
                name: compute_cka(clean_grams[name], source_grams[name])
                for name in source.feature_names
            }
        for victim in victims:
            victim_grams = _load_gram_matrices(victim, samples, store)
            comparisons.setdefault(victim.model.name, {})[cell] = {
                name: compute_cka(source_grams[name], victim_grams[name])
                for name in (EMBEDDING, LOGITS)
                if name in source_grams and name in victim_grams
            }
    for compared_with, values_by_cell in comparisons.items():
        yield from build_cka_rows(source.model.name, compared_with, values_by_cell)


def _load_gram_matrices(
    extractor: FeatureExtractor, samples: list[Sample], store: RunStore
) -> Arrays:
    """Return the Gram matrices of `samples` from `store`, computing them if they are absent."""
    sample_ids = [sample.id for sample in samples]
    key = compute_content_key([extractor.model.key, extractor.feature_names, sample_ids])
    return store.get_or_create_arrays(
        get_array_path("grams", key), partial(extractor.compute_gram_matrices, samples)
    )
