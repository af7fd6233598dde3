"""Eigen-CAM (Muhammad and Yeasin 2020): a heat map of a layer's first principal component."""

import io
import textwrap

import torch
from torch import Tensor

from attacks.core.images import Size, get_image_size, resize, to_float
from bench.jobs.analyze.features import FeatureExtractor
from bench.models.center_crop import compute_crop_size
from bench.models.classifier import Classifier
from bench.reporting.plots import open_figure

MAX_THUMBNAIL_SIDE = 400
PANEL_INCHES = 2.1


def compute_eigen_cam(feature: Tensor) -> Tensor:
    """Return the (H, W) heat map, in [0, 1], of the (C, H, W) `feature`."""
    component = torch.linalg.svd(feature.flatten(1).double(), full_matrices=False).Vh[0]
    if component.sum() < 0:  # The sign of a singular vector is arbitrary.
        component = -component
    component = component - component.min()
    return (component / component.max().clamp(min=1e-12)).view(feature.shape[1:]).float()


def render_eigen_cam(images: dict[str, Tensor], extractors: list[FeatureExtractor]) -> bytes:
    """Return a PNG with a row for each of `images`, which are uint8 (3, H, W) by label. The first
    column shows the image, and the others its heat map under each of `extractors`."""
    png, row_count, column_count = io.BytesIO(), len(images), len(extractors) + 1
    figure_size = PANEL_INCHES * column_count + 0.5, PANEL_INCHES * row_count + 0.3
    with open_figure(png, *figure_size) as figure:
        grid = figure.subplots(row_count, column_count, squeeze=False)
        for row, (label, image) in zip(grid, images.items(), strict=True):
            scale = min(1, MAX_THUMBNAIL_SIDE / max(get_image_size(image)))
            height, width = (max(1, round(side * scale)) for side in get_image_size(image))
            thumbnail = resize(to_float(image)[None], (height, width))[0].clamp(0, 1)
            for axes in row:
                axes.imshow(thumbnail.permute(1, 2, 0).numpy())
                axes.set(xticks=[], yticks=[])
            row[0].set_ylabel(textwrap.fill(label, 28))
            for axes, extractor in zip(row[1:], extractors, strict=True):
                if (feature := extractor.extract_last_stage(image)) is not None:
                    heat_map = resize(compute_eigen_cam(feature)[None, None], (height, width))[0, 0]
                    extent = _get_input_extent(extractor.model, (height, width))
                    axes.set_autoscale_on(False)
                    axes.imshow(
                        heat_map.numpy(), cmap="turbo", alpha=0.5, vmin=0, vmax=1, extent=extent
                    )
        for axes, extractor in zip(grid[0, 1:], extractors, strict=True):
            axes.set_title(textwrap.fill(extractor.model.name, 30), fontsize=9)
    return png.getvalue()


def _get_input_extent(model: Classifier, size: Size) -> tuple[float, ...]:
    """Return the (left, right, bottom, top) edges of the crop that `model` takes of an image."""
    crop_height, crop_width = compute_crop_size(size, model.crop_size or size)
    left, top = (size[1] - crop_width - 1) / 2, (size[0] - crop_height - 1) / 2
    return left, left + crop_width, top + crop_height, top
