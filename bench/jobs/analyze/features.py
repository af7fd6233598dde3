"""Extract a model's unpooled features, as spatial maps and as Gram matrices in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attacks.core.images import Size, get_image_size
from attacks.core.layers import (
    find_dominator_layers,
    find_named_layer,
    find_nearest_layer,
    find_stage_ends,
)
from bench.jobs.analyze.layout import SpatialLayout, infer_layout
from bench.models.classifier import Classifier
from bench.models.hooks import ActivationHook, find_last_linear
from bench.models.predictor import Predictor
from bench.pipeline.progress import create_progress_bar
from bench.storage.arrays import Arrays
from datamodules.samples import Sample
from defenses.observation import Activations

EMBEDDING, LOGITS = "embedding", "logits"
STAGE_COUNT = 4
MAX_BUFFER_BYTES = 5 * 2**28
BATCH_SIZE = 16


@dataclass(frozen=True)
class FeatureMapHook(ActivationHook):
    def extract_feature(self, feature: Tensor) -> Tensor:
        return feature.clone()  # The next layer may modify it in place.


class FeatureExtractor:
    """Extracts the features of some layers, the embedding and the logits of `model`.

    Args:
        model: The classifier.
        size: The (height, width) of the images.
        layer_names: The layers. Empty means the last four stages, and None means no layer.
    """

    def __init__(self, model: Classifier, size: Size, layer_names: Sequence[str] | None) -> None:
        self.model, self._size = model, size
        dominators = find_dominator_layers(model.network, model.create_probe(size))
        stage_ends = find_stage_ends(dominators)
        if dominators and len(stage_ends) < 3:  # The resolution hardly changes, as in a ViT.
            depths = [(stage + 1) / STAGE_COUNT for stage in range(STAGE_COUNT)]
            stage_ends = [find_nearest_layer(dominators, depth) for depth in depths]
        self._last_layer = stage_ends[-1] if stage_ends else None
        layers = [find_named_layer(model.network, dominators, name) for name in layer_names or []]
        if layer_names is not None and not layers:
            layers = stage_ends[-STAGE_COUNT:]
        hooks = {layer.name: FeatureMapHook(f"network.{layer.name}") for layer in layers}
        if head := find_last_linear(model, model.create_probe(size)):
            hooks[EMBEDDING] = FeatureMapHook(head, reads_input=True)
        self._predictor = Predictor(model, list(hooks.values()))
        self.feature_names = [*hooks, LOGITS]
        self._layouts: dict[Size, SpatialLayout] = {}

    def extract_last_stage(self, image: Tensor) -> Tensor | None:
        """Return the last stage's (C, H, W) map of the uint8 `image`, without class or register
        tokens, or None if the model has no stage."""
        if not self._last_layer:
            return None
        size = self.model.network_size or get_image_size(image)
        if size not in self._layouts:
            self._layouts[size] = infer_layout(self.model, self._last_layer, size)
        predictor = Predictor(self.model, [FeatureMapHook(f"network.{self._last_layer.name}")])
        return self._layouts[size].to_feature_map(predictor(image[None]).layers[0][0])

    def compute_gram_matrices(self, samples: Sequence[Sample]) -> Arrays:
        """Return the (N, N) Gram matrix of the N `samples` for each of `feature_names`.

        Early layers take gigabytes. So the features of one block of images are buffered, and those
        of the later images are recomputed for each block.
        """
        count = len(samples)
        self._predictor.prepare(count, self._size)
        # CKA ignores a common offset, and subtracting it reduces the rounding error of fp32 sums.
        offsets = [rows.mean(0) for rows in self._extract_features(samples[:BATCH_SIZE])]
        max_block_size = MAX_BUFFER_BYTES // sum(offset.nbytes for offset in offsets)
        block_size = min(count, max(1, max_block_size // BATCH_SIZE) * BATCH_SIZE)
        buffers = [torch.empty(block_size, len(offset)) for offset in offsets]
        grams = torch.zeros(len(offsets), count, count)
        batch_ranges = [
            (block_start, start, min(start + BATCH_SIZE, count))
            for block_start in range(0, count, block_size)
            for start in range(block_start, count, BATCH_SIZE)
        ]
        total = sum(end - start for _, start, end in batch_ranges)
        with create_progress_bar(f"analyze {self.model.name}", total) as progress_bar:
            for block_start, start, end in batch_ranges:
                block_end = min(block_start + block_size, end)
                features = self._extract_features(samples[start:end])
                for gram, buffer, rows, offset in zip(
                    grams, buffers, features, offsets, strict=True
                ):
                    rows -= offset
                    if start < block_end:
                        buffer[start - block_start : end - block_start] = rows
                    block_rows = buffer[: block_end - block_start]
                    gram[start:end, block_start:block_end] = rows @ block_rows.T
                progress_bar.update(end - start)
        symmetric_grams = grams.tril() + grams.tril(-1).mT
        return dict(zip(self.feature_names, symmetric_grams.numpy(), strict=True))

    def _extract_features(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Return an (N, D) tensor for each of `feature_names`."""
        images = [sample.read() for sample in samples]
        has_uniform_size = len({sample.size for sample in samples}) == 1
        batches = [torch.stack(images)] if has_uniform_size else [image[None] for image in images]
        activations = Activations.concatenate(list(map(self._predictor, batches)))
        return [feature.flatten(1) for feature in (*activations.layers, activations.logits)]
