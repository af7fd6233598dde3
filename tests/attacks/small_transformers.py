"""Small transformers that differ in how they compute attention."""

import timm
import torch
import torchvision
from torch import nn

from attacks.registry import RECIPES

TRANSFORMER_RECIPES = "tgr", "att", "ll2s"
# test_modifiers.py checks the invariants of these on a network with ReLU and max-pooling.
SEPARATELY_TESTED = ("bpa", "cfm", "ftm", "smer")
CNN_RECIPES = [
    name for name in RECIPES if name not in TRANSFORMER_RECIPES and name not in SEPARATELY_TESTED
]
SIDE, PATCH_SIDE, WIDTH, HEAD_COUNT, DEPTH, CLASS_COUNT = 16, 4, 20, 5, 3, 5


class ManualBlock(nn.Module):
    def __init__(self, uses_einsum):
        super().__init__()
        self.uses_einsum = uses_einsum
        # Wider than the tokens, so the attention's projections also widen and narrow them.
        self.a, self.b = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.c, self.d = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.randn(HEAD_COUNT, 1, 1))

    def forward(self, x):
        q, k, v = self.a(x).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        if self.uses_einsum:
            weights = (0.3 * torch.einsum("b h i d, b h j d -> b h i j", q, k)).softmax(-1)
            heads = torch.einsum("b h i j, b h j d -> b h i d", weights, v)
        else:
            heads = torch.softmax(q @ k.transpose(2, 3) / 3 + self.bias, dim=3) @ v
        x = x + self.b(heads.transpose(1, 2).flatten(2))
        return x + self.d(self.c(x).tanh())


class PatchClassifier(nn.Module):
    """Mean-pools the tokens of `encoder`, without a class token."""

    def __init__(self, encoder, batch_axis=0):
        super().__init__()
        self.embed = nn.Conv2d(3, WIDTH, PATCH_SIDE, PATCH_SIDE)
        self.encoder, self.batch_axis = encoder, batch_axis
        self.head = nn.Linear(WIDTH, CLASS_COUNT)

    def forward(self, x):
        tokens = self.embed(x).flatten(2).mT.movedim(0, self.batch_axis)
        return self.head(self.encoder(tokens).mean(1 - self.batch_axis))


def build_timm(is_fused=True, width=WIDTH, **settings):
    model = timm.models.VisionTransformer(
        SIDE,
        PATCH_SIDE,
        num_classes=CLASS_COUNT,
        embed_dim=width,
        depth=DEPTH,
        num_heads=HEAD_COUNT,
        **settings,
    )
    for block in model.blocks:
        block.attn.fused_attn = is_fused
    for parameter in model.parameters():
        if parameter.ndim == 2:  # The default weights give almost uniform attention.
            nn.init.normal_(parameter, std=width**-0.5)
    return model


def build_torchvision():
    model = torchvision.models.VisionTransformer(
        SIDE, PATCH_SIDE, DEPTH, HEAD_COUNT, WIDTH, 2 * WIDTH, num_classes=CLASS_COUNT
    )
    nn.init.normal_(model.heads.head.weight)  # It starts at zero.
    return model


def build_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, 2 * WIDTH)
    return PatchClassifier(nn.TransformerEncoder(layer, DEPTH, enable_nested_tensor=False), 1)


def build_manual(uses_einsum):
    return PatchClassifier(nn.Sequential(*(ManualBlock(uses_einsum) for _ in range(DEPTH))))


BUILDERS = {
    "timm": build_timm,
    "timm_unfused": lambda: build_timm(is_fused=False),
    "torchvision": build_torchvision,
    "sequence_first": build_encoder,
    "matmul": lambda: build_manual(uses_einsum=False),
    "einsum": lambda: build_manual(uses_einsum=True),
}
