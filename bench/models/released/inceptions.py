"""timm's Inception-v3 and Inception-ResNet-v2, modified to match TensorFlow's outputs."""

from collections import OrderedDict
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASS_COUNT = 1001  # Class 0 is "background".
# The block that feeds the auxiliary head, and its channel count.
AUXILIARY_INPUTS = {"inception_v3": ("Mixed_6e", 768), "inception_resnet_v2": ("repeat_1", 1088)}


def create_inception(architecture: str) -> Any:
    """Return timm's untrained `architecture` with TensorFlow's 1,001 classes."""
    return timm.create_model(architecture, num_classes=CLASS_COUNT)


def exclude_padding(network: nn.Module) -> None:
    """Make the average pooling of `network` ignore padding, as TensorFlow's does, unlike timm's."""
    for name, module in list(network.named_modules()):
        if name.endswith(".branch_pool"):
            network.set_submodule(name, nn.Sequential(_PaddingCorrection(), module))


class _PaddingCorrection(nn.Module):
    def forward(self, pooled: Tensor) -> Tensor:
        return pooled / F.avg_pool2d(torch.ones_like(pooled[:1, :1]), 3, 1, 1)


class Inception(nn.Module):
    """Returns 1,000 logits. `heads` is "main", or the defence whose auxiliary head is added."""

    def __init__(self, architecture: str, heads: str = "main") -> None:
        super().__init__()
        layers = list(create_inception(architecture).named_children())
        block_name, channel_count = AUXILIARY_INPUTS[architecture]
        split_index = [name for name, _ in layers].index(block_name) + 1
        self.lower = nn.Sequential(OrderedDict(layers[:split_index]))
        self.upper = nn.Sequential(OrderedDict(layers[split_index:]))
        self.heads = heads
        if heads != "main":
            self.auxiliary = nn.Sequential(
                nn.AvgPool2d(5, 3, padding=2 if heads == "rp" else 0, count_include_pad=False),
                *(
                    nn.Conv2d(channel_count, 128, 1, bias=False),
                    nn.BatchNorm2d(128, 1e-3),
                    nn.ReLU(),
                ),
                *(nn.Conv2d(128, 768, 5, bias=False), nn.BatchNorm2d(768, 1e-3), nn.ReLU()),
                *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(768, CLASS_COUNT)),
            )

    def forward(self, x: Tensor) -> Tensor:
        x = self.lower(x)
        logits = self.upper(x)
        if self.heads == "nips-r3":
            logits = logits + 0.8 * self.auxiliary(x)
        elif self.heads == "rp":  # rp sums probabilities, and applies softmax to this output.
            logits = (logits.softmax(1) + 0.4 * self.auxiliary(x).softmax(1)).clamp(min=1e-30).log()
        return logits[:, 1:]
