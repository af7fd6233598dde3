"""Small models and files for tests."""

import csv
import json

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from attacks.core.rng import RandomStream
from attacks.views.base import Slot, SlotBatch


class BasicBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.drop = nn.Identity()

    def forward(self, x):
        return torch.tanh(x + self.norm(self.conv1(self.drop(x))))


class Net(nn.Module):
    """Smooth, so that no gradient is exactly zero, and of any input size."""

    def __init__(self, width=6, classes=5):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.block = BasicBlock(width)
        self.down = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.head = nn.Linear(width, classes)

    def tail(self, feature):
        return self.head(torch.tanh(self.down(feature)).mean((2, 3)))

    def forward(self, x):
        return self.tail(self.block(self.stem(x)))


def seeded(make, *arguments, seed=0, **keywords):
    """A model in eval mode whose BatchNorm statistics are not the trivial ones."""
    torch.manual_seed(seed)
    model = make(*arguments, **keywords)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.track_running_stats:
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.7, 1.3)
            module.weight.data.uniform_(0.7, 1.3)
            module.bias.data.normal_(0, 0.1)
    return model.eval()


def batch(count=3, size=(14, 14), dtype=torch.float64, seed=1):
    generator = torch.Generator().manual_seed(seed)
    levels = torch.randint(256, (count, 3, *size), generator=generator)
    return levels.to(dtype) / 255, torch.arange(count) % 5


def create_slots(seeds, eps=16 / 255, partners=None):
    """Return the slots of one row of label 0 per entry of `seeds`."""
    return SlotBatch.from_slots([Slot(RandomStream((s,)), 0, 0, eps, partners) for s in seeds])


def record_results(monkeypatch, cls, method_name):
    """Return a list that receives each result of the method."""
    results, method = [], getattr(cls, method_name)

    def record_result(*arguments):
        results.append(method(*arguments))
        return results[-1]

    monkeypatch.setattr(cls, method_name, record_result)
    return results


def save_image(path, pixels=None, size=(16, 16), seed=0):
    if pixels is None:
        pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, dtype=np.uint8)).save(path)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_tiny_timm_model(directory):
    """A timm directory with a ResNet of 3,000 random weights, for 16-px images."""
    arguments = {"channels": [4, 4, 8, 8], "stem_width": 4, "zero_init_last": False}
    network = seeded(timm.create_model, "resnet10t", num_classes=2, **arguments)
    config = {"architecture": "resnet10t", "num_classes": 2, "model_args": arguments}
    pretrained = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.25] * 3}
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pretrained}))
    torch.save(network.state_dict(), directory / "weights.pt")
    return directory


def save_tinted_dataset(root, counts, side=16):
    """Noisy images whose class, named as a colour, is their slightly brighter channel."""
    generator = np.random.default_rng(0)
    for split, count in counts.items():
        for channel, name in enumerate(("red", "green", "blue")):
            for index in range(count):
                pixels = generator.normal(120, 12, (side, side, 3)) + generator.normal(0, 3, 3)
                pixels[..., channel] += 12
                save_image(root / split / name / f"{name}{index}.png", pixels.clip(0, 255))
    return root
