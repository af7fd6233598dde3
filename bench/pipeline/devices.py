"""Select the device that a process computes on."""

import os

import torch

from bench.common.errors import ConfigError
from bench.pipeline.slurm import read_slurm_step


def choose_device(accelerator: str) -> torch.device:
    """Return this process's device for `accelerator`, which is auto, cpu, cuda or mps."""
    if accelerator == "cpu":
        return torch.device("cpu")
    if accelerator == "mps":
        if not torch.backends.mps.is_available():
            raise ConfigError("accelerator=mps, but PyTorch finds no MPS device.")
        return torch.device("mps", 0)
    if not torch.cuda.is_available():
        if accelerator == "cuda":
            raise ConfigError("accelerator=cuda, but PyTorch finds no CUDA device.")
        if int(os.environ.get("SLURM_GPUS_ON_NODE") or 0):
            raise ConfigError(
                "SLURM allocated GPUs on this node, but PyTorch finds no CUDA device. "
                "Install a CUDA build of PyTorch, or set accelerator=cpu."
            )
        return torch.device("cpu")
    step = read_slurm_step()
    if step is None or step.local_rank == 0:
        return torch.device("cuda")
    device = get_local_device("cuda", step.local_rank)
    torch.cuda.set_device(device)  # For calls without a device argument, such as synchronize().
    return device


def get_local_device(device_type: str, local_rank: int) -> torch.device:
    """Return the device of `local_rank`, which may see only the GPUs that SLURM bound to it."""
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", local_rank % torch.cuda.device_count())
