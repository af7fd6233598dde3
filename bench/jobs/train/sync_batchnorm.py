"""BatchNorm statistics over all GPUs of a training run."""

from lightning.pytorch.plugins import LayerSync
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import nn

# Exact types: converting any other subclass would discard its forward().
CONVERTIBLE_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d)


class TimmSyncBatchNorm(LayerSync):
    """Lightning's `sync_batchnorm=True` drops the activation inside timm's BatchNormAct2d, both
    when it converts the layer and when it reverts it."""

    def __init__(self) -> None:
        self._originals: dict[nn.Module, nn.Module] = {}

    def apply(self, model: nn.Module) -> nn.Module:
        converted: dict[nn.Module, nn.Module] = {
            layer: convert_sync_batchnorm(layer)
            for layer in model.modules()
            if type(layer) in CONVERTIBLE_TYPES
        }
        self._originals = {synced: original for original, synced in converted.items()}
        return _replace_layers(model, converted)

    def revert(self, model: nn.Module) -> nn.Module:
        for synced, original in self._originals.items():
            # Moving a module to another device replaces its buffers.
            for name, tensor in synced.named_buffers(recurse=False):
                setattr(original, name, tensor)
            original.train(synced.training)
        return _replace_layers(model, self._originals)


def _replace_layers(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in replacements:
            model.set_submodule(name, replacements[layer])
    return model
