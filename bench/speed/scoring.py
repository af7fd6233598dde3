"""Compare `Predictor` with a plain fp32 loop."""

from functools import partial
from statistics import median

import torch
from torch import Tensor

from attacks.core.device import disable_tf32
from attacks.core.images import get_image_size, to_float, to_uint8
from bench.config.schema import SpeedConfig
from bench.models.classifier import Classifier
from bench.models.predictor import Predictor
from bench.pipeline.timing import measure_seconds
from bench.reporting.text import format_table
from bench.speed.timing import (
    find_best_batch_size,
    format_speedup,
    make_batched,
    read_images,
    time_implementations,
)

IMAGE_COUNT_MULTIPLIER = 16  # Of `limit`, since a prediction costs far less than an attack.
WARM_UP_IMAGE_COUNT = 32


def compare_scoring(config: SpeedConfig, model: Classifier) -> str:
    """Return a table of the time per prediction of `model` on `config.data`."""
    image_count = IMAGE_COUNT_MULTIPLIER * config.limit
    images = to_uint8(read_images(config, model.input_size, image_count)).to(model.mean.device)
    dummy_labels, predictor = torch.zeros(image_count), Predictor(model)

    @torch.no_grad()
    def predict_batch(batch: Tensor, _: Tensor) -> Tensor:
        with disable_tf32():
            return model(to_float(batch)).argmax(1).cpu()

    batch_size = find_best_batch_size(predict_batch, images, dummy_labels)
    prepare = partial(predictor.prepare, image_count, get_image_size(images))
    setup_seconds, _ = measure_seconds(prepare)
    baseline = f"plain loop, batch {batch_size}"
    implementations = {
        baseline: make_batched(predict_batch, batch_size),
        "spillover": lambda batch, _: torch.tensor(predictor.predict_classes(batch)),
    }
    timings, predictions = time_implementations(
        implementations, images, dummy_labels, config.rounds, WARM_UP_IMAGE_COUNT
    )
    rows = [["", "ms per image", "speed-up [range]", "same prediction"]] + [
        [
            title,
            f"{1000 * median(seconds) / image_count:.1f}",
            format_speedup(timings[baseline], seconds),
            f"{int((predictions[title] == predictions[baseline]).sum())} of {image_count}",
        ]
        for title, seconds in timings.items()
    ]
    return f"Scoring\n{format_table(rows)}\nSpillover's setup takes {setup_seconds:.1f} s."
