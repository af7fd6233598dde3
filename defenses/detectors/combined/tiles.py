"""Split images into tiles, and measure each tile's energy by color and frequency."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.core.images import build_dct_matrix, get_image_size, resize

PATCH_SIZE = 4
TILE_SIZE = 32
TILES_PER_CHUNK = 32  # So that their spectra stay in the cache.
ENERGY_EXPONENTS = (0, 1, 2, 5)  # A patch's weight is proportional to energy ** -exponent.


def extract_tiles(images: Tensor) -> Tensor:
    """Return the tiles, ordered by image. They overlap as needed to cover each image."""
    for axis, side in enumerate(get_image_size(images), 2):
        size, count = min(side, TILE_SIZE), math.ceil(side / TILE_SIZE)
        images = images.unfold(axis, size, max(1, (side - size) // max(1, count - 1)))
    return images.movedim(1, 3).flatten(0, 2)


def compute_median_energy(tiles: Tensor) -> Tensor:
    """Return the median energy of each frequency in the float `tiles`."""
    spectra = _compute_spectra(tiles).transpose(0, 1).flatten(1)
    return spectra.median(1).values.clamp(min=1 / 12)  # 8-bit quantization noise.


def compute_tile_statistics(tiles: Tensor, median_energy: Tensor) -> Tensor:
    """Return (N, 120) log mean energies of float `tiles` in [0, 255]."""
    chunks = tiles.split(TILES_PER_CHUNK)
    return torch.cat([_compute_statistics(chunk, median_energy) for chunk in chunks])


def _compute_spectra(tiles: Tensor) -> Tensor:
    """Return the squared DCT, over channels, rows and columns, of the patch at every position."""
    tiles = resize(tiles, (max(tiles.shape[2], PATCH_SIZE), max(tiles.shape[3], PATCH_SIZE)))
    color, spatial = (build_dct_matrix(size, tiles.dtype, tiles.device) for size in (3, PATCH_SIZE))
    basis = torch.einsum("ai,bj,ck->abcijk", color, spatial, spatial).flatten(0, 2)
    return F.conv2d(tiles, basis).square()


def _compute_statistics(tiles: Tensor, median_energy: Tensor) -> Tensor:
    """Return each frequency's log mean energy. Low-energy patches mask least, so weigh most."""
    spectra = _compute_spectra(tiles).flatten(2)
    log_energy = (spectra / median_energy[:, None]).mean(1).add(0.1).log()
    weights = torch.stack([(-exponent * log_energy).softmax(1) for exponent in ENERGY_EXPONENTS], 2)
    means = (spectra @ weights).view(len(tiles), 3, PATCH_SIZE, PATCH_SIZE, -1)
    rows, columns = torch.triu_indices(PATCH_SIZE, PATCH_SIZE)  # For invariance to transposition.
    return (means[:, :, rows, columns] + means[:, :, columns, rows] + 0.02).log().flatten(1)
