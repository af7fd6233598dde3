"""The contract of input defences, and each defence against its definition."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch import nn

from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError
from defenses.builder import build_defence
from defenses.constants import ABSTAIN
from defenses.inputs import nips_r3, resize_pad
from defenses.inputs.base import NeuralPurifier
from defenses.registry import DEFENCE_CLASSES
from tests.helpers import Net, batch, seeded


class RecordingBackbone:
    """A backbone that records its inputs."""

    input_size = None

    def __init__(self, network=None):
        self.network, self.inputs = network or seeded(Net), []

    @torch.no_grad()
    def __call__(self, pixels):
        self.inputs += list(pixels)
        return self.network(pixels)


def create_streams(*keys):
    return [RandomStream((key,)) for key in keys]


def test_registered_defences_declare_stored_type_ids():
    type_ids = [vars(type(build_defence(name)))["type_id"] for name in DEFENCE_CLASSES]
    assert type_ids == [
        *("Jpeg", "ResizeAndPad", "NipsR3", "GuidedDenoiser", "Smoothing"),
        "RepresentationPurifier",
    ]


@pytest.mark.parametrize("name", DEFENCE_CLASSES)
@torch.no_grad()
def test_defence_depends_only_on_image_and_stream(name):
    defence, images = build_defence(name), batch(2, dtype=torch.float32)[0]
    if isinstance(defence, NeuralPurifier):
        with pytest.raises(ConfigError, match="trained weights"):
            defence.classify(images, create_streams(0, 1), [RecordingBackbone()])
        defence = replace(defence, network=seeded(nn.Conv2d, 3, 3, 3, padding=1))
    original = images.clone()
    batch_model, single_model, reseeded_model = [RecordingBackbone(seeded(Net)) for _ in range(3)]
    state = torch.get_rng_state()
    predictions = defence.classify(images, create_streams(0, 1), [batch_model])
    single_predictions = [
        defence.classify(images[[index]], create_streams(index), [single_model])[0]
        for index in (0, 1)
    ]
    defence.classify(images[:1], create_streams(7), [reseeded_model])
    assert predictions == single_predictions
    assert all(prediction in range(5) for prediction in predictions)
    input_pairs = zip(batch_model.inputs, single_model.inputs, strict=True)
    assert all(batched.equal(single) for batched, single in input_pairs)
    assert reseeded_model.inputs[0].equal(batch_model.inputs[0]) != defence.is_random
    assert not batch_model.inputs[0].equal(images[0])
    assert images.equal(original)
    assert state.equal(torch.get_rng_state())


def test_jpeg_matches_pillow_round_trip():
    image, file = batch(1, (24, 30), torch.float32)[0][0], io.BytesIO()
    Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(
        file, "JPEG", quality=60
    )
    purified = build_defence("jpeg", quality=60).purify(image, RandomStream(()))
    assert np.array_equal((purified * 255).round().permute(1, 2, 0), Image.open(file))


def test_resize_and_pad_samples_published_sizes_at_299():
    image, sides, flip_count = torch.zeros(1, 299, 299), set(), 0
    image[..., :100] = 1
    for stream in create_streams(*range(200)):
        transformed = resize_pad.transform_image(image, stream)[0]
        image_mask = transformed != 0.5
        side = int(image_mask.any(0).sum())
        assert (transformed.shape, image_mask.sum()) == ((331, 331), side**2)
        sides.add(side)
        flip_count += int(transformed[image_mask][0] == 0)
    assert sides == set(range(310, 331))
    assert 75 < flip_count < 125


@given(st.integers(0, 200), st.integers(0, 200))
def test_smoothing_matches_exact_binomial_test(first, second):
    expected = first > second and stats.binomtest(first, first + second).pvalue <= 0.001
    assert build_defence("rs").is_significant(first, second) == expected


@given(st.floats(0.3, 0.7), st.integers(0, 99))
def test_smoothing_early_stopping_preserves_prediction(gray, seed):
    image, stream = torch.full((3, 1, 1), gray), RandomStream((seed,))
    model = RecordingBackbone(lambda x: torch.stack([0.5 - x[:, 0, 0, 0], x[:, 0, 0, 0] - 0.5], 1))
    class_1_count = sum(
        int(gray + stream.child(vote).normal(image, 0.25)[0] > 0.5) for vote in range(100)
    )
    expected = (
        int(class_1_count > 50) if stats.binomtest(class_1_count, 100).pvalue <= 0.001 else ABSTAIN
    )
    assert build_defence("rs").classify(image[None], [stream], [model]) == [expected]


def test_smoothing_noise_is_not_clipped():
    model = RecordingBackbone()
    build_defence("rs").classify(torch.ones(1, 3, 16, 16), create_streams(0), [model])
    inputs = torch.stack(model.inputs)
    assert (inputs.mean(), inputs.std()) == pytest.approx((1, 0.25), abs=0.01)


def test_nips_r3_weights_logits_of_four_models():
    """The first has 0.8 of the votes, and the others 0.3, 0.1 and 0.05."""
    for first_logit, expected in ((0.56, 1), (0.57, 0)):
        votes = [[first_logit, 0], [0, 1], [0, 1], [0, 1]]
        models = [
            RecordingBackbone(lambda x, vote=vote: torch.tensor([vote]).float()) for vote in votes
        ]
        images = torch.rand(1, 3, 8, 8)
        assert build_defence("nips-r3").classify(images, create_streams(0), models) == [expected]
    assert [model.inputs[0].shape[-1] for model in models] == [299, 299, 224, 224]


def test_nips_r3_transforms_preserve_image_content():
    ramp = torch.linspace(0, 1, 299).expand(3, 299, 299)
    for transformed in nips_r3.apply_input_transforms(ramp, RandomStream(())).values():
        middle = transformed[:, 30:-30, 30:-30]
        assert (middle - torch.linspace(0, 1, transformed.shape[-1])[30:-30]).abs().max() < 0.09


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("jpg", {}, "Did you mean jpeg"),
        ("jpeg", {"qualty": 5}, "Did you mean quality"),
        ("jpeg", {"quality": 0.75}, "1 to 100"),
        ("rs", {"copies": 10}, "always abstain"),
        ("nrp", {"network": "x"}, "no setting"),
    ],
)
def test_build_defence_rejects_invalid_settings(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        build_defence(name, **settings)
