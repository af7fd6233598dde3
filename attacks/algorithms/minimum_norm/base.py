"""The base class of CW and DeepFool."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from attacks.algorithms.minimum_norm.margin import MarginEvaluator
from attacks.algorithms.minimum_norm.rounding import round_adversarial
from attacks.base import AttackBatch, BaseAttack, BatchResult
from attacks.core.images import to_uint8
from attacks.surrogates.surrogate import Surrogate
from bench.common.validation import check_integer


@dataclass
class MinimumNormAttack(BaseAttack):
    """A search that terminates separately for each image. The results are rounded to 8 bits so
    that they stay adversarial."""

    chunks_per_batch = 8  # So that chunks stay full as images finish.

    steps: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("steps", self.steps)

    @property
    def eps(self) -> float:
        return math.inf

    @property
    def gradients(self) -> int:
        return self.steps // 2 + 1

    @property
    def confidence(self) -> float:
        """The amount by which a wrong logit must exceed the true one."""
        return 0

    def quantise(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        return to_uint8(adversarial)

    @abstractmethod
    def _search(self, evaluator: MarginEvaluator, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the perturbed `clean` images, and the (N,) mask of the adversarial ones."""

    def _attack_batch(self, batch: AttackBatch) -> BatchResult:
        evaluator = MarginEvaluator(batch)
        unrounded, is_adversarial = self._search(evaluator, batch.clean)
        rows = is_adversarial.nonzero()[:, 0]
        rounded = round_adversarial(evaluator, unrounded, batch.clean, rows, self.confidence)
        return BatchResult(
            unrounded, evaluator.gradient_counts, evaluator.invalid_gradient_mask, rounded
        )

    def _build_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        surrogate = Surrogate(model, images, None, self.precision, self.input_size)
        if surrogate.precision not in ("bf16", "int8"):
            return [surrogate]
        return [surrogate, Surrogate(model, images, None, "fp32", self.input_size)]
