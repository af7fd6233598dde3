"""Initialize a job's processes, without importing Lightning if there is only one."""

from contextlib import AbstractContextManager, nullcontext

import torch.distributed as dist

from bench.config.schema import DistributedConfig
from bench.pipeline.devices import choose_device
from bench.pipeline.distributed import DistributedContext


def init_distributed(
    config: DistributedConfig, single_process: bool = False
) -> AbstractContextManager[DistributedContext]:
    """Return a context manager for the ranks that `config` requests, or a single one."""
    device = choose_device(config.accelerator)
    if config.devices * config.num_nodes == 1 and not dist.is_torchelastic_launched():
        return nullcontext(DistributedContext(device))
    from bench.pipeline.cluster import launch_processes  # Lightning is slow to import.

    return launch_processes(config, device, single_process)
