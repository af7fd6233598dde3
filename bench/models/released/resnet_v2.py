"""TF-Slim's pre-activation ResNet, which strides at the end of a block and not at its start."""

from collections import OrderedDict

from torch import Tensor, nn

from bench.models.released.inceptions import CLASS_COUNT

UNIT_COUNTS_BY_DEPTH = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
BATCH_NORM_EPS = 1.001e-5


class ResNetV2(nn.Module):
    """Returns 1,000 logits. `depth` is 50, 101 or 152."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, 64, 7, 2, 3), pool1=nn.MaxPool2d(3, 2, ceil_mode=True)
        )
        in_channels = 64
        for block, unit_count in enumerate(UNIT_COUNTS_BY_DEPTH[depth], 1):
            layers[f"block{block}"] = stage = nn.Sequential()
            for unit in range(1, unit_count + 1):
                width, stride = 32 * 2**block, 2 if unit == unit_count and block < 4 else 1
                stage.add_module(f"unit_{unit}", _BottleneckUnit(in_channels, width, stride))
                in_channels = 4 * width
        layers.update(postnorm=nn.BatchNorm2d(in_channels, BATCH_NORM_EPS), relu=nn.ReLU())
        layers.update(pool5=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
        self.layers = nn.Sequential(OrderedDict(layers, logits=nn.Linear(in_channels, CLASS_COUNT)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[:, 1:]


class _BottleneckUnit(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.preact = nn.BatchNorm2d(in_channels, BATCH_NORM_EPS)
        self.relu = nn.ReLU()
        self.conv1 = nn.Conv2d(in_channels, width, 1, bias=False)
        self.conv1_BatchNorm = nn.BatchNorm2d(width, BATCH_NORM_EPS)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.conv2_BatchNorm = nn.BatchNorm2d(width, BATCH_NORM_EPS)
        self.conv3 = nn.Conv2d(width, 4 * width, 1)
        self.shortcut = nn.Conv2d(in_channels, 4 * width, 1) if in_channels != 4 * width else None

    def forward(self, x: Tensor) -> Tensor:
        preactivation = self.relu(self.preact(x))
        branch = self.relu(self.conv1_BatchNorm(self.conv1(preactivation)))
        branch = self.conv3(self.relu(self.conv2_BatchNorm(self.conv2(branch))))
        if self.shortcut is not None:
            return branch + self.shortcut(preactivation)
        return branch + x[:, :, :: self.stride, :: self.stride]
