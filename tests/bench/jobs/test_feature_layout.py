"""Eigen-CAM on token and channels-last features, located by a bright band in the image."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from bench.common.errors import ConfigError
from bench.jobs.analyze.eigen_cam import compute_eigen_cam
from bench.jobs.analyze.features import FeatureExtractor
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec
from tests.helpers import seeded


class PatchModel(nn.Module):
    """Embeds patches without a convolution. `arrange` maps (N, H, W, C) to the last stage."""

    def __init__(self, arrange, width=16):
        super().__init__()
        self.arrange = arrange
        self.embedding = nn.Linear(3 * 8 * 8, width, bias=False)
        self.stage = nn.Linear(width, width, bias=False)
        self.head = nn.Linear(width, 2)

    def forward(self, images):
        patches = images.unfold(2, 8, 8).unfold(3, 8, 8).movedim(1, 3).flatten(3)
        feature = self.stage(self.arrange(self.embedding(patches)))
        return self.head(feature.flatten(1, -2).mean(1))


def build_token_model(prefix_count, suffix_count):
    padding = 0, 0, prefix_count, suffix_count
    return seeded(PatchModel, lambda grid: F.pad(grid.flatten(1, 2), padding, value=9))


def compute_heat_map(network, size):
    """Return the Eigen-CAM of an image whose second row of 8-pixel patches is bright."""
    image = torch.zeros(3, *size, dtype=torch.uint8)
    image[:, 8:16] = 255
    model = Classifier(ModelSpec("patches", "patches"), network, None)
    return compute_eigen_cam(FeatureExtractor(model, size, None).extract_last_stage(image))


def assert_band_is_located(network, size):
    expected = torch.zeros(size[0] // 8, size[1] // 8)
    expected[1] = 1
    torch.testing.assert_close(compute_heat_map(network, size), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("size", [(32, 64), (64, 16), (24, 24), (35, 61)])
@pytest.mark.parametrize(("prefix_count", "suffix_count"), [(0, 0), (1, 0), (8, 0), (0, 1), (1, 4)])
def test_eigen_cam_locates_band_in_tokens(size, prefix_count, suffix_count):
    assert_band_is_located(build_token_model(prefix_count, suffix_count), size)


@pytest.mark.parametrize("register_count", [0, 4])
def test_eigen_cam_locates_band_in_timm_vit(register_count):
    settings = {"img_size": (32, 64), "patch_size": 8, "embed_dim": 12, "depth": 2}
    network = seeded(
        timm.create_model, "vit_tiny_patch16_224", reg_tokens=register_count, **settings
    )
    network.pos_embed.data.zero_()
    network.patch_embed.proj.bias.data.zero_()
    heat_map = compute_heat_map(network, (32, 64))
    assert heat_map.shape == (4, 8)
    assert (heat_map[1] - heat_map[[0, 2, 3]]).abs().min() > 0.9


@pytest.mark.parametrize(("size", "width"), [((32, 64), 16), ((32, 64), 20), ((32, 32), 4)])
def test_eigen_cam_locates_band_in_channels_last_map(size, width):
    """With a width of 16 or 4, the shape alone does not identify the channel axis."""
    assert_band_is_located(seeded(PatchModel, lambda grid: grid, width), size)


@pytest.mark.parametrize(
    "arrange",
    [lambda grid: grid.transpose(1, 2).flatten(1, 2), lambda grid: grid.flatten(1, 2)[:, 5:12]],
    ids=["column-major", "subset"],
)
def test_infer_layout_rejects_tokens_that_are_not_row_major_grid(arrange):
    with pytest.raises(ConfigError, match=r"layer stage of patches to a 64x32 input.*pictures=0"):
        compute_heat_map(seeded(PatchModel, arrange), (32, 64))
