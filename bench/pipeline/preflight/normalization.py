"""Check whether a timm or torchvision model in the user's file was trained on [0, 1] pixels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.images import get_image_size, resize, to_float
from bench.models.classifier import Classifier
from bench.models.composite import EnsembleClassifier
from bench.models.published_weights import is_library_model
from bench.pipeline.inputs import JobInputs
from bench.pipeline.predict import PredictionCache
from bench.pipeline.preflight.alternatives import (
    NORMALIZATIONS,
    AccuracySample,
    format_model_entry,
    iter_normalization_variants,
    predict_classes,
)
from datamodules.samples import Sample

STATISTICS_SAMPLE_COUNT = 32
ACCURACY_SAMPLE_COUNT = 64
MAX_STATISTICS_PIXELS = 512**2  # Per image, for a model without an input size.
NORMALIZATION_LAYERS = (nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d, nn.LayerNorm, nn.RMSNorm)
DIVERGENCE_RATIO = 2  # By which another normalization must fit the running statistics better.


def diagnose_normalization(
    model: Classifier, inputs: JobInputs, prediction_cache: PredictionCache
) -> str | None:
    """Return a message if `model` seems to have been trained with another normalization."""
    if isinstance(model, EnsembleClassifier):
        if labels := inputs.get_labels(model):
            inputs = replace(inputs, model_labels=dict.fromkeys(model.members, labels))
        messages = (
            diagnose_normalization(member, inputs, prediction_cache) for member in model.members
        )
        return next(filter(None, messages), None)
    if "mean" not in model.assumed_settings:
        return None
    indices = inputs.get_stratified_indices()
    samples = [inputs.samples[index] for index in indices[:STATISTICS_SAMPLE_COUNT]]
    if not _passes_raw_pixels(model, samples[0]):
        return None
    if stem_norm := _find_stem_batch_norm(model, samples[0]):
        evidence, settings = _compare_statistics(model, stem_norm, samples)
    else:
        evidence, settings = _compare_accuracy(model, inputs, prediction_cache, indices)
    if evidence is None:
        return None
    return (
        f"{model.name} passes pixels in [0, 1] to a timm or torchvision model, but {evidence}. Set "
        f"the mean and std that it was trained with, such as {format_model_entry(model, settings)}"
        ". If it takes [0, 1] pixels, set mean: 0 and std: 1."
    )


def _passes_raw_pixels(model: Classifier, sample: Sample) -> bool:
    """Return whether a timm or torchvision model within `model` receives unnormalized pixels."""
    library_models = list(filter(is_library_model, model.network.modules()))
    gray = torch.full_like(model.create_probe(sample.size), 0.25)
    captured = _capture_input(model, library_models, gray) if library_models else None
    return bool(captured and abs(captured[1].median() - 0.25) < 1e-3)


def _find_stem_batch_norm(model: Classifier, sample: Sample) -> nn.BatchNorm2d | None:
    """Return the first normalization layer that runs, if it has running statistics."""
    norms = [layer for layer in model.modules() if isinstance(layer, NORMALIZATION_LAYERS)]
    first = _capture_input(model, norms, model.create_probe(sample.size))
    if first and isinstance(first[0], nn.BatchNorm2d) and first[0].running_var is not None:
        return first[0]
    return None


def _compare_statistics(
    model: Classifier, norm: nn.BatchNorm2d, samples: Sequence[Sample]
) -> tuple[str | None, str]:
    """The running statistics of the first BatchNorm record the scale of the training inputs."""
    assert norm.running_mean is not None and norm.running_var is not None
    expected_mean, expected_variance = norm.running_mean, norm.running_var + norm.eps
    if not expected_mean.any():  # Never trained.
        return None, ""

    def compute_divergence(variant: Classifier) -> float:
        moments = []
        for sample in samples:
            captured = _capture_input(variant, [norm], _read_pixels(variant, sample))
            assert captured
            moments.append(torch.stack([captured[1].pow(n).mean((0, 2, 3)) for n in (1, 2)]))
        mean, mean_square = torch.stack(moments).mean(0)
        variance = (mean_square - mean**2).clamp(min=0) + norm.eps
        # Kullback-Leibler divergence of the Gaussians, averaged over channels.
        ratio, shift = variance / expected_variance, (mean - expected_mean) ** 2 / expected_variance
        return float((ratio + shift - 1 - ratio.log()).mean() / 2)

    scores = {text: compute_divergence(other) for text, other in iter_normalization_variants(model)}
    best = min(scores, key=scores.__getitem__)
    if DIVERGENCE_RATIO * scores[best] < compute_divergence(model):
        return "its first BatchNorm has the statistics of another normalization", best
    return None, ""


def _compare_accuracy(
    model: Classifier, inputs: JobInputs, prediction_cache: PredictionCache, indices: Sequence[int]
) -> tuple[str | None, str]:
    if model not in inputs.model_labels:
        mean, std = NORMALIZATIONS[0]
        return (
            "no labels can confirm that it expects these",
            f"mean: {list(mean)}, std: {list(std)}",
        )
    baseline = AccuracySample.measure(
        model, inputs, prediction_cache, indices[:ACCURACY_SAMPLE_COUNT]
    )
    for settings, variant in iter_normalization_variants(model):
        predictions = predict_classes(variant, inputs, prediction_cache, baseline.indices)
        correct = predictions == baseline.labels
        if correct.sum() > baseline.correct.sum():
            accuracies = f"{correct.mean():.1%} against {baseline.correct.mean():.1%}"
            return f"it is more accurate with another normalization ({accuracies})", settings
    return None, ""


def _read_pixels(model: Classifier, sample: Sample) -> Tensor:
    pixels = to_float(sample.read())[None].to(model.mean.device)
    height, width = get_image_size(pixels)
    scale = min(1, (MAX_STATISTICS_PIXELS / (height * width)) ** 0.5)
    return resize(pixels, model.input_size or (round(height * scale), round(width * scale)))


class _LayerReachedError(Exception):
    """Ends a forward pass early. Its arguments are the layer and its input."""


def _capture_input(
    forward: Callable[[Tensor], Tensor], layers: Sequence[nn.Module], pixels: Tensor
) -> tuple[nn.Module, Tensor] | None:
    """Run `forward` up to the first of `layers`, and return that layer and its input."""

    def stop_forward(layer: nn.Module, arguments: Any) -> None:
        if arguments:
            raise _LayerReachedError(layer, arguments[0])

    hooks = [layer.register_forward_pre_hook(stop_forward) for layer in layers]
    try:
        with torch.no_grad():
            forward(pixels)
    except _LayerReachedError as reached:
        return reached.args[0], reached.args[1]
    finally:
        for hook in hooks:
            hook.remove()
    return None
