"""An ensemble of gated multilayer perceptrons, stored as arrays, with differentiable logits."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from defenses.detectors.base import State

HIDDEN_SIZES = (64, 32)
MEMBER_COUNT = 4
EPOCH_COUNT = 5  # With more, it overfits to perturbations that are too weak to be detectable.
MIN_STEP_COUNT = 100
BATCH_SIZE = 256
LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.3
MIN_VARIANCE = 3e-2  # Added in each direction, so that whitening does not amplify sampling noise.


@torch.enable_grad()
def fit_network(rows: Tensor, labels: Tensor, class_count: int, seed: int) -> State:
    """Return the layers of a classifier of (N, features) `rows` into their (N,) `labels`."""
    generator = torch.Generator().manual_seed(seed)
    mean = rows.mean(0)
    variances, directions = torch.linalg.eigh(rows.T.double().cov(correction=0))
    whitening = (directions / (variances + MIN_VARIANCE).sqrt()).float()
    rows = (rows - mean) @ whitening
    layers = []  # Each is (members, inputs + 1, outputs), with the bias as the last row.
    for inputs, outputs in itertools.pairwise([len(mean), *HIDDEN_SIZES, class_count]):
        layer = torch.randn(MEMBER_COUNT, inputs + 1, outputs, generator=generator)
        layers.append((layer / math.sqrt(3 * inputs)).requires_grad_())
    optimizer = torch.optim.AdamW(layers, weight_decay=WEIGHT_DECAY, fused=True)
    step_count = max(MIN_STEP_COUNT, EPOCH_COUNT * len(rows) // BATCH_SIZE)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / step_count)
        batch = torch.randint(len(rows), (MEMBER_COUNT, BATCH_SIZE), generator=generator)
        optimizer.zero_grad()
        F.cross_entropy(_apply_layers(layers, rows[batch]).mT, labels[batch]).backward()
        optimizer.step()
    state = {f"layer_{index}": layer.detach().numpy() for index, layer in enumerate(layers)}
    return state | {"mean": mean.numpy(), "whitening": whitening.numpy()}


def compute_network_logits(state: State, rows: Tensor) -> Tensor:
    """Return the (N, classes) mean logits of the ensemble `state` for (N, features) `rows`."""
    names = sorted(name for name in state if name.startswith("layer_"))
    mean, whitening, *layers = (
        torch.from_numpy(state[name]).to(rows) for name in ("mean", "whitening", *names)
    )
    return _apply_layers(layers, (rows - mean) @ whitening).mean(0)


def _apply_layers(layers: list[Tensor], rows: Tensor) -> Tensor:
    for index, layer in enumerate(layers):
        if index:  # Products of units can enclose a narrow class, such as white noise.
            rows = rows * rows.roll(1, -1).tanh()
        rows = rows @ layer[:, :-1] + layer[:, -1:]
    return rows
