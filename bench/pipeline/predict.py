"""The predict stage: each model's fp32 predictions, cached by the content of the images."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench.models.classifier import Classifier
from bench.models.defended_predictor import create_predictor
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.prediction_key import get_prediction_key
from bench.pipeline.progress import create_progress_bar
from bench.storage.store import RunStore
from datamodules.samples import Sample

if TYPE_CHECKING:
    from datamodules.predict import Batch

PREDICTION_TABLE = "verdicts"


class PredictionCache:
    """The predicted classes in `store`. All ranks of `distributed` compute the missing ones."""

    def __init__(self, store: RunStore, distributed: DistributedContext, batch_size: int) -> None:
        self._store = store
        self._distributed = distributed
        self._batch_size = batch_size

    def create_local_cache(self) -> "PredictionCache":
        """Return a cache of the same store that this rank can use without the others."""
        single_process = DistributedContext(self._distributed.device)
        return PredictionCache(self._store, single_process, self._batch_size)

    def get_table(self, model: Classifier) -> dict[str, int]:
        """Return the cached class indices of `model`, keyed by `get_prediction_key`."""
        return self._store.get_table(PREDICTION_TABLE, model.key)

    def predict_classes(
        self, model: Classifier, samples: Sequence[Sample], progress_label: str = "score"
    ) -> list[int]:
        """Return the class that `model` predicts for each of `samples`, computing it if needed."""
        self.compute_missing([model], samples, progress_label)
        return self.get_predictions(model, samples)

    def get_predictions(self, model: Classifier, samples: Sequence[Sample]) -> list[int]:
        """Return the class that `model` predicts for each of `samples`, which must be cached."""
        cached = self.get_table(model)
        return [cached[get_prediction_key(model, sample)] for sample in samples]

    def compute_missing(
        self, models: Sequence[Classifier], samples: Sequence[Sample], progress_label: str = "score"
    ) -> None:
        """Run each of `models` on those of `samples` for which it has no cached prediction."""
        tasks = []
        for model in models:
            samples_by_key = {get_prediction_key(model, sample): sample for sample in samples}
            if self._find_missing(model, samples_by_key):
                task = partial(self._run_model, model, samples_by_key, progress_label)
                tasks.append((model.key, task))
        self._distributed.run_with_locks(self._store, tasks)

    def _run_model(
        self, model: Classifier, samples_by_key: dict[str, Sample], progress_label: str
    ) -> None:
        # Lightning is slow to import, and a finished run does not need it.
        from bench.pipeline.predict_module import PredictModule
        from bench.pipeline.trainer import run_predict_loop
        from bench.pipeline.writers import BatchWriter

        def store_predictions(batch: "Batch", predictions: list[int]) -> None:
            keys = [get_prediction_key(model, samples[index]) for index in batch.indices]
            self._store.add(PREDICTION_TABLE, model.key, dict(zip(keys, predictions, strict=True)))

        samples, predictor = self._find_missing(model, samples_by_key), create_predictor(model)
        images_per_rank = math.ceil(len(samples) / self._distributed.world_size)
        with create_progress_bar(f"{progress_label} {model.name}", len(samples)) as bar:
            run_predict_loop(
                PredictModule(model, samples, predictor, predictor.predict_classes),
                BatchWriter(store_predictions),
                samples,
                min(self._batch_size, images_per_rank),
                self._distributed,
                bar.update,
            )
        self._synchronize_table(model, samples_by_key)

    def _find_missing(self, model: Classifier, samples_by_key: dict[str, Sample]) -> list[Sample]:
        self._store.get_table(PREDICTION_TABLE, model.key, refresh=True)
        cached = self._synchronize_table(model, samples_by_key)
        return [sample for key, sample in samples_by_key.items() if key not in cached]

    def _synchronize_table(self, model: Classifier, keys: Iterable[str]) -> dict[str, int]:
        """Add the entries that other ranks have for `keys` to this rank's table, and return it."""
        cached = self.get_table(model)
        cached |= self._distributed.all_gather_dict({k: cached[k] for k in keys if k in cached})
        return cached
