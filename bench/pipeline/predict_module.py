"""The LightningModule that classifies images."""

from collections.abc import Callable, Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from bench.models.classifier import Classifier
from bench.models.defended_predictor import DefendedPredictor
from bench.models.predictor import Predictor
from datamodules.predict import Batch
from datamodules.samples import Sample


class PredictModule[Output](LightningModule):
    """Run the `predictor` of `model` on `samples`, which are those of the DataModule.

    `predict_batch` is the method of `predictor` that gives the output of a step: its
    `predict_classes` for class indices, or its `__call__` for logits and activations.
    """

    def __init__(
        self,
        model: Classifier,
        samples: Sequence[Sample],
        predictor: Predictor | DefendedPredictor,
        predict_batch: Callable[[Tensor, Tensor | None], Output],
    ) -> None:
        super().__init__()
        self.model = model
        self._samples = samples
        self._predictor = predictor
        self._predict_batch = predict_batch

    def on_predict_start(self) -> None:
        self._predictor.prepare(len(self._samples), self._samples[0].size)

    def predict_step(self, batch: Batch, batch_idx: int) -> Output:
        """Return the output for `batch`. The clean originals seed a randomized model's draws."""
        originals = None
        if self.model.is_randomized:
            samples = [self._samples[index] for index in batch.indices]
            originals = torch.stack([(sample.original or sample).read() for sample in samples])
        return self._predict_batch(batch.images, originals)

    def on_predict_end(self) -> None:
        # Frees the optimized model: Lightning keeps this module alive in a reference cycle.
        del self._predictor, self._predict_batch
