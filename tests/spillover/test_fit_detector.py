"""`fit_detector`, and saving the `Screen` that it returns."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import attacks
from bench.common.errors import ConfigError, CorruptRunError, DataError
from bench.screen import Screen, fit_detector
from tests.helpers import save_tiny_timm_model, seeded


def create_images(count, seed):
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return (60 + 130 * F.interpolate(coarse, (16, 16), mode="bicubic")).round().byte()


def build_model():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(784, 3)
    return nn.Sequential(*layers)


@pytest.fixture(scope="module")
def screen():
    return fit_detector(seeded(build_model), create_images(180, 0), 0.1)


def test_fit_detector_flags_attacks_and_requested_fraction_of_clean_images(screen):
    model, clean = seeded(build_model), create_images(300, 1) / 255
    verdicts, predictions = screen(clean), model(clean).argmax(1)
    assert [verdict.prediction for verdict in verdicts] == predictions.tolist()
    # With 60 calibration images, the rate's standard deviation is 0.04.
    assert 0.02 < np.mean([verdict.flagged for verdict in verdicts]) < 0.2
    adversarial = attacks.build("pgd", eps=8 / 255)(model, clean[:20], predictions[:20])
    assert [verdict.label for verdict in screen(adversarial)] == ["forged"] * 20


def test_fit_detector_gives_one_result_for_every_image_type_and_modifies_nothing():
    model, images = seeded(build_model).train(), create_images(24, 0)
    expected_state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    arrays = images.permute(0, 2, 3, 1).numpy()
    mixed = [*map(Image.fromarray, arrays[:8]), *arrays[8:16], *images[16:] / 255]
    first = fit_detector(model, images, 0.25)
    with torch.inference_mode():
        second = fit_detector(model, reversed(mixed), 0.25)
    assert first(images) == second(images)
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())
    assert torch.equal(images, create_images(24, 0))
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_saved_screen_keeps_verdicts_and_needs_same_module(screen, tmp_path):
    screen.save(tmp_path)
    images, model = create_images(5, 1), seeded(build_model)
    assert Screen(tmp_path, classifier=model)(images) == screen(images)
    ((_, entry),) = json.loads((tmp_path / "detector.json").read_text())["detectors"]
    assert sum(score > screen.threshold for score in entry["calibration"]) == 5  # Of 60.
    assert Screen(tmp_path, classifier=model, false_alarms=2).threshold == max(entry["calibration"])
    with pytest.raises(ConfigError, match="unless you name it"):
        Screen(tmp_path)
    with pytest.raises(ConfigError, match="differs in its weights"):
        Screen(tmp_path, classifier=seeded(build_model, seed=1))
    with pytest.raises(ConfigError, match="already holds"):
        screen.save(tmp_path)
    (tmp_path / entry["file"]).write_bytes(b"")
    with pytest.raises(CorruptRunError, match="does not match its digest"):
        Screen(tmp_path, classifier=model)


def test_saved_screen_includes_timm_classifier(tmp_path):
    images = create_images(24, 0)
    screen = fit_detector(save_tiny_timm_model(tmp_path / "model"), images, 0.25)
    screen.save(tmp_path / "saved")
    assert Screen(tmp_path / "saved")(images) == screen(images)


@pytest.mark.parametrize(
    ("images", "settings", "error", "message"),
    [
        (create_images(50, 0), {"false_positive_rate": 5}, ConfigError, r"\(a fraction\).* not 5"),
        (create_images(50, 0), {"false_positive_rate": 0.01}, DataError, "119 distinct .* has 50"),
        (create_images(1, 0).repeat(50, 1, 1, 1), {}, DataError, "39 distinct .* has 1"),
        ([], {}, DataError, "has 0"),
        (create_images(50, 0).float(), {}, DataError, "Divide it by"),
        ([torch.rand(3, 8, 8), torch.rand(3, 9, 9)], {}, DataError, "Set image_size"),
    ],
)
def test_fit_detector_rejects_invalid_input(images, settings, error, message):
    with pytest.raises(error, match=message):
        fit_detector(build_model(), images, **settings)
