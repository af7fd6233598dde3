"""A foreign loop as an attack: seeded, counted and audited."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attacks.base import AttackBatch, BaseAttack, BatchResult
from attacks.budgets import Budget, BudgetMixin, Linf
from attacks.core.global_rng import seed_global_rngs
from attacks.core.images import compute_image_ids, create_probe_image
from attacks.core.rng import RandomStream
from attacks.cost import fit_settings, fit_step_size
from attacks.foreign.loops import ForeignLoop, LoopInput
from attacks.foreign.model import ForeignSurrogate, PassCounter
from attacks.surrogates.surrogate import Surrogate
from attacks.surrogates.svd_fusion import SvdFusion
from bench.common.errors import ConfigError
from bench.common.validation import check_bool, check_integer, check_seed

AUDIT_TOLERANCE = 1e-5  # For fp32 rounding; 1/400 of an 8-bit level.


@dataclass
class ForeignAttack(BudgetMixin, BaseAttack):
    """Runs `loop` with `settings` on `images_per_call` images at a time.

    The global generators are seeded from `seed` and the images of each call. With one image per
    call, a result therefore depends on no other image.
    """

    type_id = "ForeignAttack"
    chunks_per_batch = 1
    feature_layer = None

    loop: ForeignLoop
    settings: Mapping[str, Any] = field(default_factory=dict)
    budget: Budget = field(default_factory=Linf)
    svd: SvdFusion | None = None
    seed: int = 0
    is_targeted: bool = False
    images_per_call: int = 1
    over_budget: str = "fail"  # Or "clip", which projects the loop's images into the budget.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)
        check_bool("targeted", self.is_targeted)
        check_integer("images_per_call", self.images_per_call)
        if self.over_budget not in ("fail", "clip"):
            raise ConfigError(f"Invalid over_budget={self.over_budget!r}: expected fail or clip.")
        self.loop.check_settings(self._get_loop_settings())

    @property
    def fusion(self) -> SvdFusion | None:
        return self.svd

    @property
    def targeted(self) -> bool:
        return self.is_targeted

    @property
    def steps(self) -> int | None:
        """The loop's setting `steps`, before any fit to `max_gradients`."""
        steps = self.settings.get("steps", self.loop.defaults.get("steps"))
        return steps if isinstance(steps, int) and steps > 0 else None

    @property
    def gradients(self) -> int:
        """An estimate, since only a run counts a loop's passes."""
        return self.max_gradients or self.steps or 1

    def get_batch_size(self, chunk_size: int) -> int:
        return self.images_per_call * max(1, chunk_size // self.images_per_call)

    def _build_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        return [ForeignSurrogate(model, images, self.svd, self.input_size)]

    def _get_surrogates(self, model: nn.Module, images: Tensor) -> list[Surrogate]:
        (surrogate,) = surrogates = super()._get_surrogates(model, images)
        assert isinstance(surrogate, ForeignSurrogate)
        if self._fit_key not in surrogate.fitted_settings:
            surrogate.fitted_settings[self._fit_key] = self._fit_settings(surrogate, images)
        return surrogates

    @property
    def _fit_key(self) -> object:
        return self.loop, repr(self)

    def _get_loop_settings(self) -> dict[str, Any]:
        """Return `settings`, and those of the run that the loop has a parameter for."""
        shared = {
            "norm": self.loop.format_norm(self.norm),
            "seed": self.seed,
            "max_gradients": self.max_gradients,
        }
        declared = {
            name: value
            for name, value in shared.items()
            if name in self.loop.defaults and value is not None
        }
        return {**declared, **self.settings}

    def _fit_settings(self, surrogate: ForeignSurrogate, images: Tensor) -> dict[str, Any]:
        """Return the loop's settings, with `steps` fitted from its passes on a probe image."""
        settings = self._get_loop_settings()
        if not self.max_gradients or not self.steps or settings.keys() & {"steps", "max_gradients"}:
            return settings
        dtype = torch.promote_types(images.dtype, torch.float32)
        probe = create_probe_image(images.shape[1:]).to(surrogate.device, dtype)
        probes = torch.cat([probe, 1 - probe][: self.images_per_call])
        with torch.no_grad():  # A loop may skip a misclassified image.
            labels = surrogate.create_model(PassCounter())(probes).argmax(1)
        targets = (labels + 1) % surrogate.class_count

        def count_gradients(steps: int, counts: Mapping[str, int]) -> int:
            values = settings | {"steps": steps}
            counter = self._call_loop(surrogate, probes, labels, targets, values)[1]
            return math.ceil(counter.backward_rows / len(probes) / surrogate.member_count)

        steps, _ = fit_settings(count_gradients, self.max_gradients, self.steps, False, {})
        if default_size := self.loop.get_default_step_size(self.eps, self.steps):
            step_size = fit_step_size(default_size, self.steps, steps, self.eps)
            settings.setdefault(self.loop.step_size_name, step_size)
        return settings | {"steps": steps}

    def _attack_batch(self, batch: AttackBatch) -> BatchResult:
        (surrogate,) = batch.surrogates
        assert isinstance(surrogate, ForeignSurrogate)
        settings, results = surrogate.fitted_settings[self._fit_key], []
        for start in range(0, len(batch.clean), self.images_per_call):
            rows = slice(start, start + self.images_per_call)
            clean, labels = batch.clean[rows], batch.labels[rows]
            output, counter = self._call_loop(
                surrogate, clean, labels, batch.objective_labels[rows], settings
            )
            gradient_counts, forward_counts = (
                torch.full_like(labels, math.ceil(row_count / len(clean) / surrogate.member_count))
                for row_count in (counter.backward_rows, counter.forward_rows)
            )
            is_dead = torch.zeros_like(labels, dtype=torch.bool) | counter.has_invalid_gradient
            results.append((self._audit(output, clean), gradient_counts, is_dead, forward_counts))
        adversarial, gradient_counts, is_dead, forward_counts = map(
            torch.cat, zip(*results, strict=True)
        )
        return BatchResult(adversarial, gradient_counts, is_dead, forward_counts=forward_counts)

    def _call_loop(
        self,
        surrogate: ForeignSurrogate,
        clean: Tensor,
        labels: Tensor,
        targets: Tensor,
        settings: Mapping[str, Any],
    ) -> tuple[Any, PassCounter]:
        """Return the loop's output and passes. It receives copies, which it may modify."""
        counter = PassCounter()
        inputs = LoopInput(
            surrogate.create_model(counter),
            clean.clone(),
            labels.clone(),
            self.eps,
            targets.clone() if self.is_targeted else None,
        )
        stream = RandomStream((self.seed, *compute_image_ids(clean), "foreign"))
        try:
            with seed_global_rngs(stream, clean.device), torch.enable_grad():
                return self.loop(inputs, settings), counter
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The user's code may raise any exception.
            hint = " It ran with SVD fusion; if it hooks layers, set svd=false." if self.svd else ""
            raise ConfigError(
                f"The attack {self.loop.name} failed: {type(error).__name__}: {error}{hint}"
            ) from error

    def _audit(self, output: Any, clean: Tensor) -> Tensor:
        """Return the loop's `output` for `clean` as images within the budget, or raise."""
        prefix = f"The attack {self.loop.name} returned"
        if isinstance(output, np.ndarray):
            output = torch.from_numpy(output.copy())
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise ConfigError(f"{prefix} {found}; expected a float tensor of adversarial images.")
        if output.shape != clean.shape:
            raise ConfigError(
                f"{prefix} shape {tuple(output.shape)} for images of shape {tuple(clean.shape)}."
            )
        images = output.detach().to(clean)
        if not images.isfinite().all():
            raise ConfigError(f"{prefix} NaN or infinite pixels, as from dividing a zero gradient.")
        if self.over_budget == "clip":
            return self.budget.project(images, clean)
        low, high = map(float, images.aminmax())
        if low < -AUDIT_TOLERANCE or high > 1 + AUDIT_TOLERANCE:
            raise ConfigError(
                f"{prefix} pixels from {low:.4g} to {high:.4g}; expected images in [0, 1], "
                "not perturbations or normalized images."
            )
        order = math.inf if self.norm == "linf" else 2
        distance = float(torch.linalg.vector_norm(images - clean, order, dim=(1, 2, 3)).max())
        if distance > self.eps + AUDIT_TOLERANCE * max(1, self.eps):
            raise ConfigError(
                f"{prefix} an image at {self.norm} distance {distance:.6g}, over "
                f"eps={self.eps:.6g}. To project its images into the budget, set over_budget: clip."
            )
        return images.clamp(0, 1)
