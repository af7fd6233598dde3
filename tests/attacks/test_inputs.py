"""A direct attack call accepts the image types of the data modules."""

import numpy as np
import pytest
import torch
from PIL import Image

import attacks
from bench.common.errors import DataError
from tests.helpers import Net, seeded

IMAGES = np.random.default_rng(0).integers(256, size=(2, 16, 16, 3), dtype=np.uint8)
PIXELS, LABELS = torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous(), np.array([0, 1])


def test_attack_gives_same_output_for_every_image_type():
    attack, model = attacks.build("pgd", steps=2), seeded(Net)
    expected = attack(model, PIXELS / 255, torch.tensor(LABELS))
    pil_images = list(map(Image.fromarray, IMAGES))
    for images in (IMAGES, IMAGES / 255, torch.tensor(IMAGES) / 255, PIXELS, pil_images):
        assert torch.equal(attack(model, images, LABELS), expected)
    assert attack(model, pil_images[0], 0).shape == (1, 3, 16, 16)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES, ["cat", "dog"], "labels must be class indices"),
        (IMAGES[..., 0], LABELS, r"\(N, C, H, W\) = \(2, 1, 16, 16\)"),
        (torch.zeros(2, 16, 16, 4), LABELS, r"\(N, C, H, W\) = \(2, 16, 16, 4\)"),
    ],
)
def test_attack_names_cause_of_invalid_input(images, labels, message):
    with pytest.raises(DataError, match=message):
        attacks.build("fgsm")(seeded(Net), images, labels)
