"""The benign controls, against Pillow, SciPy and the moments of their noise."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from bench.common.errors import ConfigError
from defenses.benign import CONTROLS, apply_control

COLOR_IMAGE = torch.randint(64, 192, (3, 21, 30), generator=torch.Generator().manual_seed(0)).byte()


def measure_noise(name, level):
    """Return the noise that the control `name` adds to a nearly gray image of `level`."""
    image = torch.tensor([level, level, level + 1]).byte().view(3, 1, 1).repeat(1, 128, 128)
    return (apply_control(name, image).float() - image).numpy()


def correlate_neighbors(noise):
    return np.corrcoef(noise[0, :, 1:].ravel(), noise[0, :, :-1].ravel())[0, 1]


@pytest.mark.parametrize("name", CONTROLS)
def test_apply_control_preserves_format_and_grayscale(name):
    result = apply_control(name, COLOR_IMAGE)
    assert (result.dtype, result.shape) == (torch.uint8, COLOR_IMAGE.shape)
    assert not result.equal(COLOR_IMAGE) and result.equal(apply_control(name, COLOR_IMAGE))
    assert result.equal(apply_control(name, COLOR_IMAGE, seed=1)) != name.endswith("noise")
    gray = apply_control(name, COLOR_IMAGE[:1].repeat(3, 1, 1))
    assert (gray == gray[0]).all()
    assert apply_control(name, COLOR_IMAGE[:, :1, :1]).shape == (3, 1, 1)


@pytest.mark.parametrize("name", ["jpeg", "webp"])
def test_compression_control_matches_pillow_defaults(name):
    file = io.BytesIO()
    Image.fromarray(COLOR_IMAGE.permute(1, 2, 0).numpy()).save(file, name)
    assert np.array_equal(apply_control(name, COLOR_IMAGE).permute(1, 2, 0), Image.open(file))


@pytest.mark.parametrize(("name", "image_weight"), [("blur", 0), ("sharpen", 2)])
def test_filter_control_approximates_gaussian_filter(name, image_weight):
    pixels = COLOR_IMAGE.double().numpy()
    blurred = gaussian_filter(pixels, (0, 1, 1), mode="nearest")
    expected = image_weight * pixels + (1 - image_weight) * blurred
    assert np.abs(apply_control(name, COLOR_IMAGE).numpy() - expected).mean() < 1.5


def test_white_noise_is_uncorrelated_with_documented_std():
    noise = measure_noise("white_noise", 118)
    assert noise.std() == pytest.approx(5, rel=0.02) and abs(correlate_neighbors(noise)) < 0.03


def test_camera_noise_is_correlated_and_signal_dependent():
    dark, mid_gray, bright = (measure_noise("camera_noise", level) for level in (50, 118, 220))
    assert mid_gray[0, ::2, ::2].std() == pytest.approx(5, rel=0.04)  # The red photosites.
    assert correlate_neighbors(mid_gray) > 0.5
    assert dark.std() > 1.2 * bright.std()  # Gamma encoding amplifies the noise of shadows.


@pytest.mark.parametrize(
    ("name", "strength", "message"),
    [("jpg", None, "Did you mean jpeg"), ("webp", 101, "strength of webp .* not 101")],
)
def test_apply_control_rejects_invalid_arguments(name, strength, message):
    with pytest.raises(ConfigError, match=message):
        apply_control(name, COLOR_IMAGE, strength=strength)
