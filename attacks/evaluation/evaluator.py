"""Worst-case robustness: for each image, whether any attack of a protocol breaks it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attacks.algorithms.bounded.rounding import round_successes
from attacks.algorithms.bounded.search import Progress, Search
from attacks.base import check_class_range, enable_differentiation
from attacks.budgets import Budget, build_budget
from attacks.core.callables import to_module
from attacks.core.chunks import ChunkSizeLimiter, get_default_chunk_size
from attacks.core.counter_rng import RandomKeys
from attacks.core.images import Size, get_image_size, straight_through, to_uint8
from attacks.core.inputs import convert_batch
from attacks.core.logits import Forward
from attacks.core.modules import ModelSnapshot
from attacks.evaluation import flags
from attacks.evaluation.cascade import Cascade, run_rand, run_standard
from attacks.evaluation.diagnosis import diagnose_images
from attacks.evaluation.fast import run_fast
from attacks.evaluation.model import EvaluatedModel
from bench.common.errors import ConfigError, DataError
from bench.common.validation import check_integer, check_name, check_seed

PROTOCOLS = {"fast": run_fast, "standard": run_standard, "rand": run_rand}
# Images are attacked in batches of this many values, so that chunks stay full as images leave.
VALUES_PER_BATCH = 2**23
CLEAN_STAGE = "clean"

# Maps (M, C, H, W) pixels and their (M,) indices in `images` to the victim's M predictions.
Verify = Callable[[Tensor, Tensor], Tensor | Sequence[int]]


@dataclass(frozen=True)
class EvaluationResult:
    """The results for N images at one `eps`. A negative prediction is an abstention.

    An image is robust if its entry of `predictions` is its label.
    """

    eps: float
    seconds: float
    clean_predictions: Tensor  # (N,)
    adversarial: Tensor  # (N, C, H, W) in [0, 1]; the clean image where the prediction is its own.
    predictions: Tensor  # (N,), on `adversarial`.
    is_broken: Tensor  # (N,): the prediction is a wrong class, which it may be on the clean image.
    adversarial_8bit: Tensor  # uint8 (N, C, H, W), within the budget around the rounded image.
    is_broken_8bit: Tensor  # (N,)
    forward_passes: Tensor  # (N,), with those of gradients, and without those at smaller budgets.
    gradients: Tensor  # (N,)
    stages: list[str]  # "clean", the attack that broke the image, or "".
    flags: list[tuple[str, ...]]  # Keys of `FLAG_DESCRIPTIONS`.


class _ModelCache(NamedTuple):
    snapshots: list[ModelSnapshot]
    key: tuple[object, ...]
    models: list[EvaluatedModel]  # The victim, then the transfer sources.


@dataclass
class Evaluator:
    """Runs a cascade of attacks on a module that maps [0, 1] pixels to logits.

    An image's result depends on the seed and on that image, not on the others. The module is not
    modified, and its optimized copy is reused until it changes.
    """

    type_id = "Evaluator"

    protocol: str = "fast"
    norm: str = "linf"
    seed: int = 0
    input_size: Size | None = None  # Images are resized to this before the victim's forward pass.
    chunk_size: int | None = None  # Rows per forward pass, which bounds the memory use.
    # Differentiable modules with the victim's classes, which accept the images at their own size.
    transfer_sources: Sequence[nn.Module] = ()
    _cache: _ModelCache | None = field(default=None, init=False, repr=False, compare=False)
    _chunk_size_limiter: ChunkSizeLimiter = field(
        default_factory=ChunkSizeLimiter, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        check_name("protocol", self.protocol, PROTOCOLS)
        build_budget(self.norm, 0)
        check_seed(self.seed)
        if self.chunk_size is not None:
            check_integer("chunk_size", self.chunk_size)

    def __getstate__(self) -> dict[str, object]:
        """Exclude the optimized models from copies and pickles."""
        return vars(self) | {"_cache": None}

    def run(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        budgets: Sequence[float],
        verify: Verify | None = None,
    ) -> list[EvaluationResult]:
        """Return one result for each eps of `budgets`, in that order, on the device of `images`.

        Args:
            model: A module that maps (N, C, H, W) pixels in [0, 1] to (N, classes) logits. It may
                be randomized, or have no gradient.
            images: Clean images of shape (N, C, H, W) in [0, 1].
            labels: The (N,) true classes.
            budgets: Values of eps in `norm`. A success at one is reused at the larger ones.
            verify: The real victim, if `model` only approximates it. It receives pixels on the
                model's device and their indices in `images`, and returns classes; a negative one
                is an abstention. By default `model` itself confirms each success.
        """
        model = to_module(model)
        images, labels = convert_batch(images, labels)
        if not len(images):
            raise DataError("images is empty: an evaluation needs at least one image.")
        ascending = [build_budget(self.norm, eps) for eps in sorted(set(budgets))]
        with ExitStack() as stack:
            for module in (model, *self.transfer_sources):
                stack.enter_context(enable_differentiation(module, images.device))
            models = self._prepare(model, images)
            check_class_range("labels", labels, models[0].properties.class_count)
            chunk_size = self.chunk_size or get_default_chunk_size(
                models[0].device, False, get_image_size(images), self.input_size
            )
            batch_size = max(VALUES_PER_BATCH // images[0].numel(), 8 * chunk_size)
            batches = [
                self._chunk_size_limiter.run(
                    chunk_size,
                    partial(self._run_batch, models, images, labels, indices, ascending, verify),
                )
                for indices in torch.arange(len(images), device=images.device).split(batch_size)
            ]
        results = {
            parts[0].eps: _concatenate(parts, images.device) for parts in zip(*batches, strict=True)
        }
        return [results[eps] for eps in budgets]

    def _prepare(self, model: nn.Module, images: Tensor) -> list[EvaluatedModel]:
        modules = [model, *self.transfer_sources]
        key = images.shape[1:], images.device, self.input_size, len(modules)
        cache = self._cache
        if (
            cache
            and cache.key == key
            and not any(map(ModelSnapshot.differs_from, cache.snapshots, modules))
        ):
            return cache.models
        self._cache = None  # Free the old copies first.
        victim = EvaluatedModel(model, images, self.input_size)
        sources = [EvaluatedModel(source, images, None) for source in self.transfer_sources]
        for index, source in enumerate(sources):
            source.properties.require_gradient(f"transfer_sources[{index}]")
            if source.properties.class_count != victim.properties.class_count:
                raise ConfigError(
                    f"transfer_sources[{index}] has {source.properties.class_count} classes, but "
                    f"the model has {victim.properties.class_count}."
                )
        if self.protocol == "rand" and not sources and not victim.properties.has_gradient:
            raise ConfigError(
                "protocol=rand has only gradient attacks, but the model has no gradient: "
                f"{victim.properties.no_gradient_cause}. Use protocol=fast."
            )
        self._cache = _ModelCache(list(map(ModelSnapshot, modules)), key, [victim, *sources])
        return self._cache.models

    def _run_batch(
        self,
        models: Sequence[EvaluatedModel],
        images: Tensor,
        labels: Tensor,
        indices: Tensor,
        budgets: Sequence[Budget],
        verify: Verify | None,
        chunk_size: int,
    ) -> list[EvaluationResult]:
        """Return the results of the images at `indices`, for the ascending `budgets`."""
        victim, *sources = models
        clean = images.detach()[indices].to(victim.device, victim.dtype).clamp(0, 1).contiguous()
        labels = labels[indices.to(labels.device)].to(victim.device, torch.long)
        transfers: dict[str, Forward] = {
            f"transfer-{index}": partial(_substitute_gradient, victim.optimized, source)
            for index, source in enumerate(sources)
        }
        results: list[EvaluationResult] = []
        for budget in budgets:
            search = Search(
                victim.original,
                clean,
                labels,
                budget,
                RandomKeys.from_images(clean, self.seed),
                chunk_size,
                Progress.create(clean, labels),
                any(model.properties.is_randomized for model in models),
            )
            verifier = partial(_verify_candidates, search, verify, indices.to(victim.device))
            search = replace(search, forward=victim.optimized, verify=verifier)
            results.append(
                self._run_budget(search, victim, transfers, results[-1] if results else None)
            )
        return results

    def _run_budget(
        self,
        search: Search,
        victim: EvaluatedModel,
        transfers: dict[str, Forward],
        previous: EvaluationResult | None,
    ) -> EvaluationResult:
        """Attack the images that the `previous` result, at a smaller budget, leaves unbroken."""
        start_time = time.perf_counter()
        progress, clean, labels = search.progress, search.clean, search.labels
        all_rows = torch.arange(len(clean), device=clean.device)
        if previous is None:
            search.submit(clean, all_rows)
            is_wrong = progress.is_broken.clone()
            previous = EvaluationResult(
                eps=0,
                seconds=0,
                clean_predictions=progress.predictions.clone(),
                adversarial=clean,
                predictions=progress.predictions.clone(),
                is_broken=is_wrong,
                adversarial_8bit=to_uint8(clean),
                is_broken_8bit=is_wrong & (to_uint8(clean) / 255 == clean).flatten(1).all(1),
                forward_passes=progress.forward_counts,
                gradients=progress.gradient_counts,
                stages=[CLEAN_STAGE if wrong else "" for wrong in is_wrong.tolist()],
                flags=[()] * len(clean),
            )
        progress.images.copy_(previous.adversarial)
        progress.predictions.copy_(previous.predictions)
        progress.is_broken.copy_(previous.is_broken)

        rows = search.select_unbroken()
        clean_logits = clean.new_zeros(len(clean), victim.properties.class_count)
        gradient_flags = [""] * len(clean)
        cascade = Cascade(
            search, victim, transfers, clean_logits, gradient_flags, [*previous.stages]
        )
        if len(rows) and search.budget.eps:
            clean_logits[rows] = search.compute_logits(clean[rows], rows)
            causes = diagnose_images(search, rows, victim.properties)
            for row, cause in zip(rows.tolist(), causes, strict=True):
                gradient_flags[row] = cause
            PROTOCOLS[self.protocol](cascade)
            # The victim may differ from the attacked module, or lose a vote narrowly.
            if len(rows := search.select_unbroken()):
                with cascade.enter_stage("best-candidate"):
                    search.submit(progress.images[rows], rows)
        is_unchanged = progress.predictions == labels  # An earlier abstention stays.
        progress.images[is_unchanged] = previous.adversarial[is_unchanged]
        progress.predictions[is_unchanged] = previous.predictions[is_unchanged]

        rows = (progress.is_broken & ~previous.is_broken_8bit).nonzero()[:, 0]
        rounded = round_successes(search, rows, cascade.iter_differentiable())
        adversarial_8bit = previous.adversarial_8bit.clone()
        adversarial_8bit[rows] = to_uint8(rounded.images[rows])
        return EvaluationResult(
            eps=search.budget.eps,
            seconds=time.perf_counter() - start_time,
            clean_predictions=previous.clean_predictions,
            adversarial=progress.images,
            predictions=progress.predictions,
            is_broken=progress.is_broken,
            adversarial_8bit=adversarial_8bit,
            is_broken_8bit=previous.is_broken_8bit | rounded.is_broken,
            forward_passes=progress.forward_counts,
            gradients=progress.gradient_counts,
            stages=cascade.stages,
            flags=_collect_flags(cascade, previous),
        )


def _substitute_gradient(victim: Forward, source: EvaluatedModel, x: Tensor) -> Tensor:
    """Return the logits of `victim`, with the gradient of those of `source`."""
    with torch.no_grad():
        logits = victim(x.detach().clone())
    if not x.requires_grad:
        return logits
    return straight_through(logits, source.optimized(x.to(source.device)).to(logits))


def _verify_candidates(
    original: Search,
    verify: Verify | None,
    indices: Tensor,
    x: Tensor,
    rows: Tensor,
    is_final: bool,
) -> Tensor:
    """Return the victim's predictions on `x`. `original` runs the caller's own module."""
    if verify is None:
        return original.predict(x, rows, is_final)
    original.progress.forward_counts[rows] += 1
    with torch.no_grad():
        chunks = zip(
            x.split(original.chunk_size), indices[rows].split(original.chunk_size), strict=True
        )
        predictions = torch.cat([torch.as_tensor(verify(*chunk)) for chunk in chunks]).to(rows)
    if original.is_randomized and not is_final:  # One draw of `verify` may be a lucky one.
        labels = original.labels[rows]
        return predictions.where(original.predict(x, rows, is_final) != labels, labels)
    return predictions


def _collect_flags(cascade: Cascade, previous: EvaluationResult) -> list[tuple[str, ...]]:
    """Return each image's flags, which include its `previous` ones."""
    properties, progress = cascade.model.properties, cascade.search.progress
    has_mismatch = (progress.has_rejected_candidate & ~progress.is_broken).tolist()
    collected = []
    for row, stage in enumerate(cascade.stages):
        conditions = {
            flags.NO_GRADIENT: not properties.has_gradient,
            flags.BLACK_BOX_WINS: stage == "square" and properties.has_gradient,
            flags.SURROGATE_GRADIENT_WINS: "+" in stage,
            flags.VERIFICATION_MISMATCH: has_mismatch[row] and not properties.is_randomized,
        }
        earlier = *previous.flags[row], cascade.gradient_flags[row]
        collected.append(
            tuple(f for f in flags.FLAG_DESCRIPTIONS if f in earlier or conditions.get(f))
        )
    return collected


def _concatenate(parts: Sequence[EvaluationResult], device: torch.device) -> EvaluationResult:
    """Join the results of consecutive batches at one budget."""
    values: dict[str, Any] = {"seconds": sum(part.seconds for part in parts)}
    for name in vars(parts[0]):
        columns = [getattr(part, name) for part in parts]
        if isinstance(columns[0], Tensor):
            values[name] = torch.cat(columns).to(device)
        elif isinstance(columns[0], list):
            values[name] = [entry for column in columns for entry in column]
    return replace(parts[0], **values)
