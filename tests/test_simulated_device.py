"""The simulated device must fail where a real one does, or the tests that use it prove nothing."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.helpers import Net, batch, seeded
from tests.simulated_device import DEVICE, PlacementError, simulate_device


def convert_in_thread(tensor):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lambda: tensor.numpy()).result()


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda x: x + torch.ones(3), "mixes"),
        (lambda x: torch.cat([x, torch.ones(3)]), "mixes"),
        (lambda x: torch.nn.Linear(3, 1)(x), "mixes"),
        (lambda x: torch.tensor(0.0).add_(x.sum()), "mixes"),
        (lambda x: x.__setitem__(torch.tensor([0, 1]), torch.ones(2)), "mixes"),
        (lambda x: torch.ones(3)[x.long()], "indexes a CPU tensor"),
        (lambda x: x[1:].numpy(), "converts"),
        (lambda x: np.asarray(copy.deepcopy(x)), "converts"),
        (lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0].numpy(), "converts"),
        (convert_in_thread, "converts"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.sum(dtype=torch.float64), "float64"),
        (lambda x: torch.from_numpy(np.ones(3)).to(x.device), "float64"),
        (lambda x: torch.rand(3, device=x.device, generator=torch.Generator()), "another device"),
    ],
)
def test_simulated_device_raises_for_invalid_placement(operation, message):
    operation(torch.ones(3))
    with simulate_device(), pytest.raises(PlacementError, match=message):
        operation(torch.ones(3, device=DEVICE))


def test_simulated_device_computes_cpu_gradient_and_counts_synchronizations():
    model, (images, _) = seeded(Net), batch(dtype=torch.float32)
    (expected,) = torch.autograd.grad(model(images.requires_grad_()).sum(), images)
    with simulate_device() as device:
        pixels = images.detach().to(DEVICE).requires_grad_()
        (gradient,) = torch.autograd.grad(model.to(DEVICE)(pixels).sum(), pixels)
        assert (gradient.device, images.device.type) == (DEVICE, "cpu")
        assert not device.synchronization_counts
        assert gradient.any()
        assert torch.equal(gradient.cpu(), expected)
        assert device.synchronization_counts == {"__bool__": 1, "cpu": 1}
        assert next(model.cpu().parameters()).device.type == "cpu"
