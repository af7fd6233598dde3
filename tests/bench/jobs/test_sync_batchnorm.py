"""Conversion of BatchNorm layers for training on several GPUs."""

import copy

import torch
from timm.layers import BatchNormAct2d
from torch import nn

from bench.jobs.train.sync_batchnorm import TimmSyncBatchNorm
from tests.helpers import batch


class NegatedBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return -super().forward(x)


def test_sync_batchnorm_preserves_outputs_and_reverts_to_same_layers():
    shared = BatchNormAct2d(3)
    layers = [shared, NegatedBatchNorm(3), nn.BatchNorm2d(3), shared]
    model, plugin = nn.Sequential(*layers), TimmSyncBatchNorm()
    reference, (images, _) = copy.deepcopy(model).double(), batch()
    plugin.apply(model).double()  # Like a move to a GPU, this replaces the buffers.
    assert [isinstance(layer, nn.SyncBatchNorm) for layer in model] == [True, False, True, True]
    torch.testing.assert_close(model(images), reference(images))
    assert list(plugin.revert(model.eval())) == layers
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(model(images), reference.eval()(images))
