"""The LightningModule that evaluates a model on batches of images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from attacks import Ensemble, EvaluationResult, Evaluator
from attacks.core.images import to_uint8
from bench.jobs.evaluate.defended import DefenceSurrogate, predict_defended
from bench.jobs.evaluate.plan import Evaluation
from bench.models.channels import to_attack_pixels
from bench.models.composite import DefendedClassifier
from bench.models.defended_predictor import DefendedPredictor
from datamodules.predict import Batch


class EvaluationOutput(NamedTuple):
    clean: Tensor  # uint8 (N, C, H, W), with the channels that were attacked.
    results: list[EvaluationResult]  # By ascending budget.


class EvaluationModule(LightningModule):
    """Run `evaluation` on the DataModule's samples, which have the classes `labels`."""

    def __init__(self, evaluation: Evaluation, labels: Sequence[int]) -> None:
        super().__init__()
        config, model = evaluation.config, evaluation.model
        self.model = model
        self.sources = nn.ModuleList(
            Ensemble([source], [source.input_size]) for source in evaluation.sources
        )
        is_defended = isinstance(model, DefendedClassifier)
        self.surrogate = DefenceSurrogate(model) if isinstance(model, DefendedClassifier) else None
        self._labels = labels
        self._budgets = config.eps_values
        self._evaluator = Evaluator(
            protocol=config.protocol,
            norm=config.norm,
            seed=config.seed,
            input_size=None if is_defended else model.input_size,
            chunk_size=config.chunk_size,
            transfer_sources=list(self.sources),
        )

    def predict_step(self, batch: Batch, batch_idx: int) -> EvaluationOutput:
        """Attack `batch` at every budget."""
        # Three channels would change what an L2 budget means for a one-channel model.
        pixels, verify = to_attack_pixels(batch.images, self.model.channel_count), None
        if isinstance(self.model, DefendedClassifier):
            verify = partial(predict_defended, DefendedPredictor(self.model), batch.images)
        labels = torch.tensor([self._labels[index] for index in batch.indices])
        module = self.surrogate or self.model
        results = self._evaluator.run(module, pixels, labels, self._budgets, verify)
        if self.surrogate:
            flag = self.surrogate.flag
            results = [replace(r, flags=[(*flags, flag) for flags in r.flags]) for r in results]
        return EvaluationOutput(to_uint8(pixels), results)

    def on_predict_end(self) -> None:
        self._evaluator = replace(self._evaluator)  # Frees the optimized models.
