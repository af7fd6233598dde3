import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from bench.common.errors import DataError
from bench.common.pixels import convert_to_uint8_rgb, stack_images

RGB = np.random.default_rng(0).integers(256, size=(3, 6, 5, 3), dtype=np.uint8)


@pytest.mark.parametrize("batch", [RGB, RGB[..., 0]], ids=["rgb", "gray"])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        list,
        torch.tensor,
        lambda batch: batch / 255,
        lambda batch: map(Image.fromarray, batch),
        lambda batch: [to_tensor(image).numpy() for image in batch],
        lambda batch: batch[:, ::-1].copy()[:, ::-1],
    ],
)
def test_stack_images_equals_torchvision(batch, convert):
    expected = torch.stack([to_tensor(image) for image in batch])
    torch.testing.assert_close(torch.from_numpy(stack_images(convert(batch), 3)), expected)


def test_stack_images_expands_gray_image_among_rgb():
    images = stack_images([Image.fromarray(RGB[0, ..., 0]), RGB[1]], 2)
    assert np.array_equal((255 * images[0]).round(), [RGB[0, ..., 0]] * 3)


def test_convert_to_uint8_rgb_accepts_bfloat16_with_gradient():
    image = torch.full((1, 4, 4), 0.25, dtype=torch.bfloat16, requires_grad=True)
    assert np.array_equal(convert_to_uint8_rgb(image, "image"), np.full((3, 4, 4), 64))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((2, 3, 8, 3)), r"\(3, 8, 3\) is ambiguous"),
        (np.zeros((8, 8, 4)), "alpha channel"),
        (np.zeros((2, 8, 8, 4)), r"1 or 3 channels.*\(8, 8, 4\)"),
        (np.zeros((2, 0, 8, 3)), r"\(0, 8, 3\)"),
        ([RGB[0], RGB[1, :4]], r"\(4, 5\), \(6, 5\)"),
        (RGB.astype(float), "Divide it"),
        (RGB.astype(int), "int64"),
        (RGB / 255 - 0.5, "normalized"),
        (RGB * np.nan, "NaN"),
        ("a.png", "not str"),
    ],
)
def test_stack_images_names_cause_of_invalid_input(images, message):
    with pytest.raises(DataError, match=message):
        stack_images(images, 2)
