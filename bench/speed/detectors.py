"""Time the fitting and scoring of each detector. No peer library implements them."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.config.schema import SpeedConfig
from bench.jobs.detect.dataset import stack_images
from bench.models.hooks import choose_activation_hooks
from bench.models.loading import load_classifier
from bench.models.predictor import Predictor
from bench.models.screen_fitting import build_differentiable_classifier
from bench.models.spec import parse_model
from bench.pipeline.progress import create_progress_bar
from bench.pipeline.timing import measure_seconds
from bench.reporting.text import format_table
from datamodules.datasets import list_splits
from datamodules.uniform_size import load_samples_at_uniform_size
from defenses.builder import build_detector
from defenses.detectors.base import Training
from defenses.observation import Observation
from defenses.registry import DETECTOR_CLASSES

MAX_TEST_IMAGE_COUNT = 500


def time_detectors(config: SpeedConfig, model_directory: Path, device: torch.device) -> str:
    """Return a table of detector durations for the classifier in `model_directory` on `device`."""
    model = load_classifier(parse_model(str(model_directory))).to(device)
    splits = list_splits(config.train_data)
    train_items = splits.train.items[: config.train_limit]
    items = train_items + splits.test.items[:MAX_TEST_IMAGE_COUNT]
    samples = load_samples_at_uniform_size(items, None, model.input_size)
    predictor = Predictor(
        model, choose_activation_hooks(model, model.create_probe(samples[0].size))
    )
    predictor.prepare(len(samples), samples[0].size)
    train_images, test_images = stack_images(samples).tensor_split([len(train_items)])
    train, test = Observation(train_images, predictor), Observation(test_images, predictor)
    labels = np.array([item.label for item in train_items])
    classify = build_differentiable_classifier(model, samples[0].size)
    training = Training(train, labels, len(model.class_names), classify_differentiably=classify)

    def format_row(title: str, fit_seconds: float, score_seconds: float) -> list[str]:
        return [title, f"{fit_seconds:.1f}", f"{1000 * score_seconds / len(test_images):.2f}"]

    rows = [["", "seconds to fit", "ms per image to screen"]]
    rows.append(format_row("feature extraction", _time_extraction(train), _time_extraction(test)))
    with create_progress_bar("detectors", len(DETECTOR_CLASSES), unit="fit", leave=False) as bar:
        for name in DETECTOR_CLASSES:
            fit_seconds, state = measure_seconds(partial(build_detector(name).fit, training))
            score_seconds, _ = measure_seconds(partial(build_detector(name).score, state, test))
            rows.append(format_row(name, fit_seconds, score_seconds))
            bar.update()
    return (
        f"Detectors on {len(train_items)} images: one run each, excluding feature extraction\n"
        f"{format_table(rows)}"
    )


def _time_extraction(observation: Observation) -> float:
    return measure_seconds(lambda: observation.activations)[0]
