"""The high-level representation guided denoiser (Liao et al. 2018)."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attacks.core.images import get_image_size, resize
from attacks.core.rng import RandomStream
from bench.common.validation import check_bool
from defenses.inputs.base import NeuralPurifier

SIZE = 299, 299
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WIDTHS, CONV_COUNTS = (64, 128, 256, 256, 256), (2, 3, 3, 3, 3)


@dataclass(frozen=True)
class GuidedDenoiser(NeuralPurifier):
    """As a purifier for another model, this is the denoiser trained for ResNet-152. It runs at
    299 px with ImageNet normalization, and its output is not clipped."""

    type_id = "GuidedDenoiser"
    is_random = False
    is_differentiable = True

    align_corners: bool = False  # As in TransferAttack. PyTorch's default in 2017 was True.

    def __post_init__(self) -> None:
        check_bool("hgd align_corners", self.align_corners)

    def purify(self, image: Tensor, stream: RandomStream) -> Tensor:
        mean, std = image.new_tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
        return self.apply_network((resize(image[None], SIZE)[0] - mean) / std) * std + mean

    def build_architecture(self) -> nn.Module:
        return UNet(self.align_corners)


class UNet(nn.Module):
    """The denoising U-Net. Its attribute names match the released weights."""

    def __init__(self, align_corners: bool) -> None:
        super().__init__()
        self.align_corners = align_corners
        stages = zip((3, *WIDTHS), WIDTHS, CONV_COUNTS, (1, 2, 2, 2, 2), strict=False)
        self.fwd = nn.ModuleList(_build_stage(*stage) for stage in stages)
        decoder_stages = zip(WIDTHS[1:], WIDTHS, CONV_COUNTS, strict=False)
        self.back = nn.ModuleList(
            _build_stage(deeper_width + width, width, conv_count, 1)
            for deeper_width, width, conv_count in decoder_stages
        )
        self.final = nn.Conv2d(WIDTHS[0], 3, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x]
        for stage in self.fwd:
            skips.append(stage(skips[-1]))
        features = skips.pop()
        for stage in reversed(self.back):
            skip = skips.pop()
            features = F.interpolate(
                features, get_image_size(skip), mode="bilinear", align_corners=self.align_corners
            )
            features = stage(torch.cat([features, skip], 1))
        return x + self.final(features)


def _build_stage(in_channels: int, width: int, conv_count: int, stride: int) -> nn.Module:
    convs = [nn.Conv2d(in_channels, width, 3, stride, 1, bias=False)]
    convs += [nn.Conv2d(width, width, 3, 1, 1, bias=False) for _ in range(conv_count - 1)]
    layers = (OrderedDict(conv=conv, bn=nn.BatchNorm2d(width), relu=nn.ReLU()) for conv in convs)
    return nn.Sequential(*map(nn.Sequential, layers))
