"""Dominator layers, and fused logits against a reference forward pass."""

import pytest
import timm
import torch
from torch import nn

import attacks
from attacks.core.images import create_probe_image
from attacks.core.layers import choose_layer, find_dominator_layers
from tests.helpers import Net, batch, seeded


def truncate_svd(matrices, k):
    u, s, vh = torch.linalg.svd(matrices, full_matrices=False)
    return u[..., :k] * s[..., None, :k] @ vh[..., :k, :]


def assert_fused(model, images, layer, decompose, beta=0.3, k=2):
    attack = attacks.build("fgsm", svd_layer=layer, svd_beta=beta, svd_top_k=k)
    images = images.clone().requires_grad_()
    actual = attack.prepare(model, images)(images, tuple(images.shape[2:]))
    plain = model(images)
    with model.get_submodule(layer).register_forward_hook(lambda _, __, x: decompose(x, k).clone()):
        expected = beta * plain + (1 - beta) * model(images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.cos().sum(), images) for y in (actual, expected))
    )


def truncate_feature_maps(x, k):
    return truncate_svd(x.flatten(2), k).view(x.shape)


class FixedBatchSizeNet(Net):
    def forward(self, x):
        batch_size = len(x)
        x = self.down(self.block(self.stem(x).relu_())).mean((2, 3))
        return self.head(x.view(batch_size, -1))


@pytest.mark.parametrize("factory", [Net, FixedBatchSizeNet])
@pytest.mark.parametrize("layer", ["stem", "block", "down"])
def test_svd_fusion_matches_reference_at_every_dominator_layer(factory, layer):
    assert_fused(seeded(factory).double(), batch(size=(10, 14))[0], layer, truncate_feature_maps)


def test_svd_fusion_matches_reference_on_vit_tokens():
    model = seeded(timm.create_model, "test_vit", img_size=64, num_classes=5).double()
    assert_fused(model, batch(size=(64, 64))[0], "blocks.3", truncate_svd, k=1)


def test_svd_fusion_matches_reference_on_channels_last_swin():
    sizes = {
        "img_size": 32,
        "embed_dim": 12,
        "depths": (1, 1),
        "num_heads": (1, 1),
        "window_size": 4,
    }
    model = seeded(timm.models.SwinTransformer, num_classes=5, **sizes).double()
    images = batch(size=(32, 32))[0]
    assert_fused(
        model, images, "layers.0", lambda x, k: truncate_svd(x.flatten(1, 2), k).view(x.shape)
    )


def test_find_dominator_layers_excludes_bypassed_layers():
    layers = find_dominator_layers(seeded(Net), create_probe_image((3, 14, 14)))
    assert [layer.name for layer in layers] == ["stem", "block", "down"]


@pytest.mark.parametrize(
    ("layer", "problem"),
    [
        ("blok", "Did you mean block"),
        ("block.conv1", "skip"),
        ("block.drop", "skip"),
        ("head", "not a dominator"),
    ],
)
def test_svd_layer_error_lists_valid_layers(layer, problem):
    with pytest.raises(ValueError, match=f"{problem}.*Layers that work: stem, block, down"):
        attacks.build("fgsm", svd_layer=layer)(seeded(Net), *batch())


def test_svd_layer_may_omit_wrapper_prefix():
    model, attack = seeded(Net).double(), attacks.build("mi-fgsm", svd_layer="block")
    wrapped = nn.Sequential(nn.Identity(), model)
    assert torch.equal(attack(wrapped, *batch()), attack(model, *batch()))


@pytest.mark.parametrize(
    ("name", "side", "layer"),
    [
        ("inception_v3", 139, "Mixed_6e"),
        ("resnet18", 64, "layer3"),
        ("densenet121", 64, "features.denseblock3"),
        ("convnext_atto", 64, "stages.2"),
        ("vit_tiny_patch16_224", 224, "blocks.7"),
    ],
)
def test_choose_layer_auto_selects_expected_layer(name, side, layer):
    model = timm.create_model(name).eval()
    assert choose_layer(model, create_probe_image((3, side, side)), "auto").name == layer


def test_svd_fusion_is_finite_on_zero_feature_map():
    model, (images, labels) = seeded(Net).double(), batch()
    model.stem.bias.data.zero_()
    images[0] = 0
    attack = attacks.build("mi-fgsm", svd_layer="stem")
    adversarial = attack(model, images, labels)
    assert adversarial.isfinite().all()
    assert torch.equal(adversarial[1:], attack(model, images[1:], labels[1:]))
