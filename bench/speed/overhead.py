"""Measure the time that an attack spends outside the model."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attacks import Attack, Partners
from attacks.core.images import get_image_size
from attacks.core.layers import choose_layer
from attacks.surrogates.svd_fusion import decompose
from bench.models.classifier import Classifier
from bench.speed.operators import TrivialModel, count_operators
from bench.speed.timing import measure_min_seconds

FULL_CHUNK_SIZE = 256


def time_without_model(attack: Attack, images: Tensor, partners: Partners) -> float:
    """Return the seconds of the input transformations and updates of `attack` on `images`."""
    attack, model = replace(attack, precision="fp32"), TrivialModel()
    labels = torch.zeros(len(images), dtype=torch.long)
    return measure_min_seconds(lambda: attack.run(model, images, labels, partners))


def count_operators_per_gradient(attack: Attack, partners: Partners) -> float:
    """Return the operators per gradient of `attack` in full chunks, on a trivial model."""
    attack = replace(attack, precision="fp32", chunk_size=FULL_CHUNK_SIZE, steps=2)
    generator, model = torch.Generator().manual_seed(0), TrivialModel()
    images = torch.rand(FULL_CHUNK_SIZE, 3, 8, 8, generator=generator)
    run_attack = partial(attack.run, model, images, torch.arange(len(images)) % 3, partners)
    run_attack()  # Builds the surrogate.
    return count_operators(run_attack) / len(images) / attack.gradients


def time_decomposition(attack: Attack, model: Classifier, images: Tensor) -> float:
    """Return the seconds of the SVD's forward and backward passes over all gradients of `attack`.

    They are extrapolated from the features of `model` for one chunk of the clean `images`.
    """
    assert attack.svd
    layer, features = choose_layer(model, images[:1], attack.svd.layer), []
    is_bf16 = attack.prepare(model, images).precision == "bf16"
    batch = images[: attack.get_chunk_size(get_image_size(images), images.device, is_bf16)]
    with model.get_submodule(layer.name).register_forward_hook(
        lambda _, __, feature: features.append(feature.clone())
    ):
        model(batch.contiguous(memory_format=torch.channels_last))
    feature = features[0].to(torch.bfloat16 if is_bf16 else torch.float32).requires_grad_()
    top_k, output_gradient = attack.svd.top_k, torch.randn_like(feature)
    seconds = measure_min_seconds(
        lambda: torch.autograd.grad(decompose(feature, layer, top_k), feature, output_gradient)
    )
    return seconds * attack.gradients * len(images) / len(batch)
