"""Test the gradient of an attacked model, so that masking does not pass for robustness."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import attacks
from attacks.core.images import to_float
from attacks.registry import DEFAULT_EPS
from bench.models.classifier import Classifier
from bench.pipeline.devices import choose_device
from bench.results.stored_cells import BudgetSpec
from bench.storage.files import compute_content_key
from bench.storage.store import RunStore
from datamodules.samples import Sample

CACHE_VERSION = 1  # Increment when the tests of `diagnose_gradient` change.
FLAG_TABLE = "gradient-flags"
MAX_IMAGE_COUNT = 8


def check_gradient(
    model: Classifier,
    samples: Sequence[Sample],
    budgets: Sequence[BudgetSpec | None],
    store: RunStore,
    config: dict[str, Any],
) -> list[str]:
    """Return the flag of `model` if its gradient is unreliable, and else an empty list.

    Args:
        samples: The run's images, of which a few evenly spaced ones are tested.
        budgets: Those of the run's attacks; None is a minimum-norm attack. The largest is used.
        config: The settings in run.json.
    """
    norm, eps = max(filter(None, budgets), default=BudgetSpec("linf", DEFAULT_EPS))
    samples = [sample for sample in samples if sample.size == samples[0].size]
    samples = samples[:: math.ceil(len(samples) / MAX_IMAGE_COUNT)]
    key = compute_content_key([CACHE_VERSION, norm, eps, [sample.id for sample in samples]])
    if key not in store.get_table(FLAG_TABLE, model.key):
        device, original_device = choose_device(config["accelerator"]), model.mean.device
        images = to_float(torch.stack([sample.read() for sample in samples]).to(device))
        diagnosis = attacks.diagnose_gradient(model.to(device), images, eps, norm, model.input_size)
        model.to(original_device)
        store.add(FLAG_TABLE, model.key, {key: [diagnosis.flag] if diagnosis else []})
    return store.get_table(FLAG_TABLE, model.key)[key]
