"""The neural representation purifier (Naseer et al. 2020)."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks.core.images import straight_through, to_float, to_uint8
from attacks.core.rng import RandomStream
from bench.common.errors import ConfigError
from bench.common.validation import check_bool
from defenses.inputs.base import NeuralPurifier

NOISE_STD, NOISE_BOUND = 0.05, 16 / 255  # Independent of the attack's budget.
WIDTH, GROWTH_RATE, DEPTH = 64, 32, 23
MAX_PIXEL_COUNT = 1024**2  # The network needs about 2 kB of memory per pixel.


@dataclass(frozen=True)
class RepresentationPurifier(NeuralPurifier):
    """Purify at the image's size and round to 8 bits. If `dynamic`, add noise first."""

    type_id = "RepresentationPurifier"
    is_differentiable = True

    dynamic: bool = True

    def __post_init__(self) -> None:
        check_bool("nrp dynamic", self.dynamic)

    def purify(self, image: Tensor, stream: RandomStream) -> Tensor:
        if image[0].numel() > MAX_PIXEL_COUNT:
            raise ConfigError(
                f"nrp accepts images of up to {MAX_PIXEL_COUNT:,} pixels, "
                f"not {image[0].numel():,}. Set image_size."
            )
        if self.dynamic:
            noise = stream.normal(image, NOISE_STD).clamp(-NOISE_BOUND, NOISE_BOUND)
            image = (image + noise).clamp(0, 1)
        purified = self.apply_network(image)
        return straight_through(to_float(to_uint8(purified)), purified.clamp(0, 1))

    def build_architecture(self) -> nn.Module:
        trunk = nn.Sequential(*(_ResidualInResidualBlock() for _ in range(DEPTH)))
        first, last = _build_conv(3, WIDTH), _build_conv(WIDTH, 3)
        return nn.Sequential(OrderedDict(conv_first=first, RRDB_trunk=trunk, trunk_conv=last))


class _ResidualInResidualBlock(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(OrderedDict((f"RDB{number}", _DenseBlock()) for number in (1, 2, 3)))

    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x), alpha=0.2)


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for index, width in enumerate([GROWTH_RATE] * 4 + [WIDTH]):
            self.add_module(f"conv{index + 1}", _build_conv(WIDTH + index * GROWTH_RATE, width))

    def forward(self, x: Tensor) -> Tensor:
        *hidden_convs, last_conv = self.children()
        features = x
        for conv in hidden_convs:
            features = torch.cat([features, F.leaky_relu_(conv(features), 0.2)], 1)
        return x.add(last_conv(features), alpha=0.2)


def _build_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)
