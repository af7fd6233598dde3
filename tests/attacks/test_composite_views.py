"""The views of SID, S4ST and OPS, against per-row references built on PyTorch, torchvision and
SciPy with the same draws."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from scipy import fft, stats

import attacks
from attacks.views.augment import Augmentation
from attacks.views.compose import OPERATORS
from tests.helpers import create_slots
from tests.simulated_device import DEVICE, simulate_device

VIEWS = attacks.Blend(), attacks.Augment(), attacks.Rescale(), attacks.Compose()
MANY_KEYS = create_slots([0]).keys.child(np.arange(4000))


def create_rows(count, size, channel_count=3):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(count, channel_count, *size, generator=generator, dtype=torch.float64)
    slots = create_slots(range(count))._replace(copy_indices=np.arange(count) % 20)
    return images.requires_grad_(), slots


def assert_values_and_gradients_match(view, images, slots, expected_rows, tolerance=1e-10):
    actual, expected = view.transform_chunk(images, slots), torch.stack(expected_rows)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    weights = torch.sin(torch.arange(images.numel())).view(images.shape).to(images)
    gradients = (torch.autograd.grad(result, images, weights)[0] for result in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=100 * tolerance)


def resize(image, size, antialias=False):
    return F.interpolate(image[None], tuple(size), mode="bilinear", antialias=antialias)[0]


def pad_to(image, size, offsets):
    (top, left), (bottom, right) = offsets, np.subtract(size, image.shape[1:]) - offsets
    return F.pad(image, (left, right, top, bottom))


def mirror_if(image, condition):
    return image.flip(2) if condition else image


def iter_blocks(ends):
    """Yield the index and the slices of each block that is not empty."""
    axes = [
        [(index, slice(*pair)) for index, pair in enumerate(pairwise([0, *axis_ends]))]
        for axis_ends in ends.astype(int)
    ]
    for (i, rows), (j, columns) in product(*axes):
        if rows.stop > rows.start and columns.stop > columns.start:
            yield (i, j), (slice(None), rows, columns)


def replace_low_frequencies(image, donor):
    left, right = (torch.tensor(fft.dct(np.eye(n), axis=0, norm="ortho")) for n in image.shape[1:])
    spectrum, donor_spectrum = (left @ x @ right.T for x in (image, donor))
    low = slice(None), *(slice(int(0.4 * side)) for side in image.shape[1:])
    spectrum[low] = donor_spectrum[low]
    return left.T @ spectrum @ right


def compute_blend(image, ends, weights, mirrors_thumbnail, mirrors_block, size, offsets, mirrors):
    result = torch.zeros_like(image)
    for index, region in iter_blocks(ends):
        block = image[region]
        thumbnail = mirror_if(resize(image, block.shape[1:]), mirrors_thumbnail[index])
        if weights[index] == 1:
            block = replace_low_frequencies(thumbnail, block)
        elif weights[index]:
            block = (block + thumbnail) / 2
        result[region] = mirror_if(block, mirrors_block[index])
    return mirror_if(pad_to(resize(result, size), image.shape[1:], offsets), mirrors)


@pytest.mark.parametrize(("size", "blocks"), [((32, 45), 2), ((17, 12), 3), ((2, 3), 2)])
def test_blend_matches_per_block_reference(size, blocks):
    view, (images, slots) = attacks.Blend(blocks=blocks), create_rows(20, size)
    parameters = view.draw_parameters(size, slots.keys, slots.copy_indices)
    expected = list(map(compute_blend, images, *parameters))
    assert_values_and_gradients_match(view, images, slots, expected)


def test_blend_draws_follow_definition():
    drawn = attacks.Blend().draw_parameters((224, 224), MANY_KEYS, np.arange(4000) % 20)
    frequencies = [(drawn.thumbnail_weights == weight).mean() for weight in (0, 0.5, 1)]
    assert frequencies == pytest.approx([0.5, 0.25, 0.25], abs=0.015)
    assert drawn.sizes[[0, 1, 10, 19], 0].tolist() == [224, 222, 212, 202]
    assert set(drawn.offsets[19::20].flatten()) == set(range(22))
    first, second = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4000))
    expected_cuts = (224 * first / (first + second)).round()
    assert stats.ks_2samp(drawn.ends[:, 0, 0], expected_cuts).pvalue > 0.01


def compute_augmentation(image, kind, amount):
    return {
        Augmentation.FLIP: lambda: TF.hflip(image) if amount < 0.5 else TF.vflip(image),
        Augmentation.CONTRAST: lambda: TF.adjust_contrast(image, 2 * amount),
        Augmentation.BRIGHTNESS: lambda: TF.adjust_brightness(image, 2 * amount),
        Augmentation.SATURATION: lambda: TF.adjust_saturation(image, 2 * amount),
        Augmentation.HUE: lambda: TF.adjust_hue(image, amount - 0.5),
        Augmentation.IDENTITY: lambda: image,
    }[kind]()


@pytest.mark.parametrize("channel_count", [1, 3])
def test_augment_matches_torchvision(channel_count):
    view, (images, slots) = attacks.Augment(probability=0.8), create_rows(40, (6, 5), channel_count)
    images.data[:, :, 0] = images.data[:, :1, 0]  # Gray pixels have no hue.
    kinds, amounts = view.draw_parameters(slots.keys)
    assert set(kinds) == set(Augmentation)
    expected = list(map(compute_augmentation, images, kinds, amounts))
    # torchvision rotates the hue in fp32.
    assert_values_and_gradients_match(view, images, slots, expected, tolerance=2e-6)


def compute_rescale(image, ends, scales, offsets):
    result = torch.zeros_like(image)
    for index, region in iter_blocks(ends):
        block, scale, fractions = image[region], scales[index], offsets[:, *index]
        size = np.array(block.shape[1:])
        if scale < 1:
            shrunk_size = np.maximum(1, (size * scale).astype(int))
            corner = (fractions * (size - shrunk_size)).astype(int)
            result[region] = pad_to(resize(block, shrunk_size, antialias=True), size, corner)
        else:
            crop_size = np.maximum(1, (size / scale).round().astype(int))
            corner = (fractions * (size - crop_size + 1)).astype(int)
            result[region] = resize(TF.crop(block, *corner, *crop_size), size)
    return result


@pytest.mark.parametrize("size", [(32, 45), (3, 4)])
def test_rescale_matches_per_block_reference(size):
    view, (images, slots) = attacks.Rescale(), create_rows(12, size)
    expected = list(map(compute_rescale, images, *view.draw_parameters(size, slots.keys)))
    assert_values_and_gradients_match(view, images, slots, expected)


@pytest.mark.parametrize(("side", "min_side"), [(299, 30), (224, 30), (32, 30 / 7)])
def test_rescale_cuts_match_rejection_sampling(side, min_side):
    ends, scales, _ = attacks.Rescale().draw_parameters((side, side), MANY_KEYS)
    block_counts = (np.diff(ends, prepend=0) > 0).sum(2)
    assert set(map(tuple, block_counts)) == {(2, 3), (3, 2)}
    for count in (2, 3):
        cuts = np.sort(np.random.default_rng(0).uniform(0, side, (8000, count - 1)))
        cuts = cuts[np.diff(cuts, prepend=0, append=side).min(1) >= min_side].astype(int)
        for actual, expected in zip(ends[block_counts == count].T, cuts.T, strict=False):
            assert stats.ks_2samp(actual, expected).pvalue > 0.01
    assert (scales == 1).mean() == pytest.approx(0.1, abs=0.01)
    assert (scales.min(), scales.max()) == pytest.approx((1 / 1.9, 1.9), abs=0.001)


def compute_composition(image, indices, amounts):
    size = np.array(image.shape[1:])
    for index, (amount, *fractions) in zip(indices, amounts, strict=True):
        flip_axis, roll_axis, degrees, divisor, rate = OPERATORS[index]
        if flip_axis >= 0:
            image = image.flip(1 + flip_axis)
        elif roll_axis >= 0:
            image = image.roll(int(amount * size[roll_axis]), 1 + roll_axis)
        elif rate > 1:
            padded_size = (size * rate).astype(int)
            enlarged_size = size + (amount * (padded_size - size)).astype(int)
            corner = (fractions * (padded_size - enlarged_size)).astype(int)
            image = resize(pad_to(resize(image, enlarged_size), padded_size, corner), size)
        else:
            image = TF.rotate(image, degrees) / divisor
    return image


@pytest.mark.parametrize("size", [(32, 32), (9, 14)])
def test_compose_matches_sequential_reference(size):
    view, (images, slots) = attacks.Compose(), create_rows(60, size)
    images = images.float()  # The ties of a rotation by 45 degrees depend on the dtype.
    indices, amounts = view.draw_parameters(slots.keys)
    assert set(indices.flatten()) == set(range(31))
    expected = list(map(compute_composition, images, indices, amounts))
    assert_values_and_gradients_match(view, images, slots, expected, tolerance=2e-5)


def test_compose_draws_two_to_four_operators():
    is_used = attacks.Compose().draw_parameters(MANY_KEYS)[0] > 0
    assert is_used.mean(0) * 31 / 30 == pytest.approx([1, 1, 2 / 3, 1 / 3], abs=0.025)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_view_in_fp32_on_device_matches_fp64_without_synchronization(view, channel_count):
    images, slots = create_rows(20, (32, 32), channel_count)
    expected = view.transform_chunk(images, slots)
    with simulate_device() as device:
        actual = view.transform_chunk(images.float().to(DEVICE), slots)
        assert not device.synchronization_counts
        actual = actual.cpu()
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-5)
