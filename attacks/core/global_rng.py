"""Seed the global generators of PyTorch, NumPy and Python, which a randomized model draws from."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from attacks.core.rng import RandomStream

SEEDED_DEVICE_TYPES = ("cuda", "mps")


@contextmanager
def seed_global_rngs(stream: RandomStream, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and `device` from `stream`, and restore them on exit."""
    seed = stream.scalars().getrandbits(32)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if device.type in SEEDED_DEVICE_TYPES else []
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every GPU.
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def get_rng_state(device: torch.device) -> bytes:
    """Return a value that changes with every draw from a generator of the CPU or `device`."""
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]
    if device.type in SEEDED_DEVICE_TYPES:
        states.append(torch.get_device_module(device).get_rng_state(device).numpy())
    return pickle.dumps(states)
