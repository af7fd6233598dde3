"""`spillover detect`."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

from attacks.base import BaseAttack
from bench.common.arrays import Array
from bench.config.schema import DetectConfig
from bench.jobs.common import BenchmarkRun
from bench.jobs.detect.activations import ActivationExtractor
from bench.jobs.detect.adaptive import AdaptiveAttackRunner
from bench.jobs.detect.attack_records import iter_attack_records
from bench.jobs.detect.cells import SubsetImageCache, plan_cells
from bench.jobs.detect.dataset import DetectionDataset, build_clean_dataset
from bench.jobs.detect.export import build_detector_entry, export_detectors
from bench.jobs.detect.fitting import FittedDetector
from bench.jobs.detect.inputs import load_detection_inputs, load_training_set
from bench.jobs.detect.outputs import AttackOutputs, OutputCollector
from bench.jobs.detect.plan import build_attacks, build_detectors, resolve_adaptive_eps
from bench.jobs.detect.scoring import BenchmarkOutputs, score_dataset
from bench.jobs.detect.wandb_runs import build_wandb_runs
from bench.models.seen_images import SeenImages
from bench.pipeline.attack import run_attack_stage
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.examples import get_class_name, get_examples_per_cell, store_example
from bench.pipeline.gradient_check import check_gradient
from bench.pipeline.image_cache import CellImageCache
from bench.pipeline.inputs import JobInputs
from bench.pipeline.launch import init_distributed
from bench.pipeline.manifest import build_manifest, compute_plan_key
from bench.pipeline.predict import PredictionCache
from bench.pipeline.preflight.checks import run_preflight
from bench.reporting.run_result import DetectResult
from bench.results.detection_records import (
    CONTROL_NAMES,
    SPLIT_FRACTIONS,
    DetectionRecord,
    format_attack_label,
)
from bench.results.runs import RunRecord
from bench.results.studies import DetectionStudy, build_detection_study
from bench.storage.detector_file import DETECTOR_FILENAME
from bench.storage.layout import MAX_EXAMPLE_COUNT
from bench.storage.store import RunStore
from defenses.decisions import get_application_costs
from defenses.detectors.base import Detector
from defenses.detectors.verifier import Verifier

BATCH_SIZE = 512


class CleanData(NamedTuple):
    """What rank 0 computes before the attacks."""

    collector: OutputCollector  # With the dataset and the fitted detectors.
    seen_images: SeenImages | None = None  # None if the run has no detectors.
    duplicate_count: int = 0  # Of the training images.

    @property
    def attacked_splits(self) -> list[str]:
        """The splits whose adversarial images a detector needs, or all without detectors."""
        detectors = self.collector.detectors
        is_needed = {
            "fit": self.collector.needs_attack_examples,
            "calibration": any(isinstance(fitted.detector, Verifier) for fitted in detectors),
            "test": True,
        }
        return [split for split in SPLIT_FRACTIONS if is_needed[split] or not detectors]

    @property
    def attacked_indices(self) -> Array:
        return self.collector.dataset.find_correct(self.attacked_splits)


def run_detect(config: DetectConfig) -> DetectResult | None:
    """Fit the detectors of `config` on rank 0, attack on all ranks, and evaluate the detectors on
    rank 0. Return the result on rank 0, and None on the other ranks."""
    attacks, detectors = build_attacks(config), build_detectors(config)
    run = BenchmarkRun(config, config.out, "detect")
    with ExitStack() as job_lock:
        with init_distributed(config) as distributed:
            job = DetectJob(config, attacks, run.store, distributed)
            clean_data = None
            if distributed.is_global_zero:
                job_lock.enter_context(run.store.acquire_any_lock("job"))
                clean_data = job.prepare_clean_data(detectors)
            caches = job.run_attacks(clean_data)
        if clean_data is None:
            return None
        study = job.evaluate_and_publish(clean_data, caches)
    files = run.finalize(study, build_wandb_runs(config, job.model, detectors, study.tables))
    return DetectResult(run.store.output_directory, files, [study])


class DetectJob:
    """The steps of `run_detect`, in order. The constructor, which loads the inputs and plans the
    cells, and `run_attacks` run on all ranks. The other methods run on rank 0."""

    def __init__(
        self,
        config: DetectConfig,
        attacks: dict[str, BaseAttack],
        store: RunStore,
        distributed: DistributedContext,
    ) -> None:
        self._config, self._store, self._distributed = config, store, distributed
        self._adaptive_eps = resolve_adaptive_eps(config, attacks.values())
        device = distributed.device
        with distributed.rank_zero_first():
            self._inputs, self._train_listing = load_detection_inputs(config)
            self.model, samples = self._inputs.sources[0], self._inputs.samples
            self._cells = plan_cells(attacks, self._inputs, config.white_box, device)
            image_count = len(samples) * (1 + len(self._cells) + len(CONTROL_NAMES))
            self._extractor = ActivationExtractor(
                self.model, samples[0].size, store, device, image_count
            )
        self._manifest = build_manifest(config, self._inputs, self._cells, device)
        distributed.validate_rank_consistency(store, compute_plan_key(self._manifest))
        batch_size = config.batch_size or BATCH_SIZE
        self._prediction_cache = PredictionCache(store, DistributedContext(device), batch_size)

    def prepare_clean_data(self, detectors: dict[str, Detector]) -> CleanData:
        """Classify and split the test images, fit `detectors` and score the clean images. This
        precedes the attacks, because it determines which images are attacked."""
        config, inputs, extractor = self._config, self._inputs, self._extractor
        run_preflight(inputs, self._prediction_cache, config.min_clean_accuracy)
        labels = inputs.get_labels(self.model) or []
        dataset = build_clean_dataset(
            inputs.samples, labels, extractor, config.seed, bool(detectors)
        )
        if not detectors:
            return CleanData(OutputCollector(dataset, [], extractor, config.seed))
        training, seen_images, duplicate_count = load_training_set(
            config, self._train_listing, inputs, dataset, extractor
        )
        fitted = [FittedDetector(*entry, training, extractor) for entry in detectors.items()]
        collector = OutputCollector(dataset, fitted, extractor, config.seed)
        return CleanData(collector, seen_images, duplicate_count)

    def run_attacks(self, clean_data: CleanData | None) -> list[CellImageCache]:
        """Attack the images that rank 0's `clean_data` needs, in each cell."""
        store, distributed = self._store, self._distributed
        indices = distributed.broadcast(clean_data.attacked_indices if clean_data else None)
        assert indices is not None
        caches: list[CellImageCache] = [
            SubsetImageCache(store, cell, self._inputs, indices) for cell in self._cells
        ]
        run_attack_stage(caches, store, distributed, self._config.batch_size, self._manifest)
        return caches

    def evaluate_and_publish(
        self, clean_data: CleanData, caches: list[CellImageCache]
    ) -> DetectionStudy:
        """Evaluate the detectors and the victims on the images in `caches`, and write all files."""
        store, records, files = self._store, list[DetectionRecord](), {}
        collector, splits = clean_data.collector, clean_data.attacked_splits
        attacks = [
            collector.collect_attack(
                "" if cache.cell.source is self.model else cache.cell.source.name,
                cache,
                clean_data.attacked_indices,
            )
            for cache in caches
        ]
        examples = list(_store_examples(self._inputs, collector.dataset, attacks, store))
        manifest = self._manifest | {"examples": examples, "adaptive_eps": self._adaptive_eps}
        if seen_images := clean_data.seen_images:
            records, files[DETECTOR_FILENAME] = self._evaluate_detectors(
                collector, attacks, seen_images
            )
        if clean_data.duplicate_count:
            caveats = {"duplicate_training_images": clean_data.duplicate_count}
            manifest["caveats"] = self._manifest["caveats"] | caveats
        attack_records = [
            record
            for attack in attacks
            for record in iter_attack_records(
                collector.dataset, attack, splits, self._inputs, self._prediction_cache
            )
        ]
        study = build_detection_study(
            RunRecord(store.output_directory, store.job, manifest, records, attack_records)
        )
        manifest["gradient_flags"] = self._check_gradients(study)
        store.publish(study.tables.encode_files(attack_records, records) | files, manifest)
        return study

    def _check_gradients(self, study: DetectionStudy) -> dict[str, list[str]]:
        """Return the flags of each model that an attack of `study` has differentiated."""
        samples, budgets = self._inputs.samples, list(study.budgets.values())
        models = [self.model] if any(row.adaptive_images for row in study.rows) else []
        return {
            model.name: check_gradient(
                model, samples, budgets, self._store, self._manifest["config"]
            )
            for model in dict.fromkeys(models + [cell.source for cell in self._cells])
        }

    def _evaluate_detectors(
        self, collector: OutputCollector, attacks: list[AttackOutputs], seen_images: SeenImages
    ) -> tuple[list[DetectionRecord], str]:
        """Return the detectors' records and the content of detector.json."""
        inputs, extractor, dataset = self._inputs, self._extractor, collector.dataset
        outputs = BenchmarkOutputs(
            collector.clean,
            attacks,
            collector.collect_controls(),
            collector.collect_jpeg_examples(),
        )
        adaptive_runner = AdaptiveAttackRunner(
            self._config, extractor, dataset, attacks, inputs.png_names, self._adaptive_eps
        )
        class_count = inputs.class_counts[self.model]
        costs = get_application_costs(self._config.costs)
        all_records, entries = list[DetectionRecord](), {}
        for fitted in collector.detectors:
            records, weights = score_dataset(fitted, dataset, outputs, adaptive_runner)
            all_records += records
            entry = build_detector_entry(
                fitted.detector, fitted.file, weights, records, class_count, costs
            )
            if entry:
                entries[fitted.name] = entry
        content = export_detectors(self._store, entries, inputs, extractor.hooks, seen_images)
        return all_records, content


def _store_examples(
    inputs: JobInputs, dataset: DetectionDataset, attacks: list[AttackOutputs], store: RunStore
) -> Iterator[dict[str, Any]]:
    count = get_examples_per_cell(len(attacks))
    for number, attack in enumerate(attacks[:MAX_EXAMPLE_COUNT]):
        attack_label = format_attack_label(attack.name, attack.source)
        # Each attack has images of its own.
        for index, sample in islice(attack.samples.items(), number * count, (number + 1) * count):
            classes = dataset.labels[index], attack.adversarial.predictions[index]
            names = [get_class_name(inputs, inputs.sources[0], int(item)) for item in classes]
            clean = dataset.samples[index]
            yield store_example(store, f"{clean.name}, {attack_label}", clean, sample, names)
