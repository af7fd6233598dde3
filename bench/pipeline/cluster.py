"""Launch the processes of a job and initialize their process group, with Lightning Fabric."""

import logging
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy

from bench.common.errors import ConfigError
from bench.config.schema import DistributedConfig
from bench.pipeline.devices import get_local_device
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.progress import disable_progress_bars
from bench.pipeline.slurm import read_slurm_step
from bench.pipeline.slurm_environment import SlurmStepEnvironment

log = logging.getLogger(__name__)

COLLECTIVE_TIMEOUT = timedelta(days=30)  # A rank's shard of a cell may take arbitrarily long.
PARENT_PID_VARIABLE = "SPILLOVER_PARENT"
PARENT_POLL_INTERVAL_SECONDS = 0.1
MAX_PORT = 65_535


@contextmanager
def launch_processes(
    config: DistributedConfig, device: torch.device, single_process: bool
) -> Iterator[DistributedContext]:
    """Launch the other ranks, or connect to those that torchrun, `fabric run` or srun launched.

    With `single_process`, only validate the `devices` and `num_nodes` of `config`.
    """
    environment, device_count, node_count = _detect_cluster(config)
    if single_process or device_count * node_count == 1:
        yield DistributedContext(device)
        return
    if device.type == "mps":
        raise ConfigError(
            f"accelerator=mps runs in one process, but devices={device_count} and "
            f"num_nodes={node_count}."
        )
    # With --gpus-per-task or --gpu-bind, a task sees only some of its node's GPUs.
    has_hidden_gpus = device.type == "cuda" and device_count > torch.cuda.device_count()
    if has_hidden_gpus and not isinstance(environment, SlurmStepEnvironment):
        raise ConfigError(
            f"devices={device_count}, but there are {torch.cuda.device_count()} GPUs."
        )
    _validate_integer_variable("MASTER_PORT", MAX_PORT)
    thread_count = torch.get_num_threads()
    # NCCL's transports within a node can fail between GPUs that cgroups hide from each other.
    distributed = _launch_fabric(
        device, environment, device_count, node_count, "gloo" if has_hidden_gpus else None
    )
    try:
        if has_hidden_gpus:
            _check_distinct_gpus(distributed)
        yield distributed
        distributed.barrier()
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        if environment.local_rank():
            raise SystemExit(1) from error  # Report the error once per node.
        raise ConnectionError(
            "Another rank of this run has exited. Run the command again to resume."
        ) from error
    dist.destroy_process_group()
    torch.set_num_threads(thread_count)


@contextmanager
def suppress_lightning_output() -> Iterator[None]:
    """Limit Lightning's loggers to errors, and ignore its warnings within the context."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\..*")
        yield


def _detect_cluster(config: DistributedConfig) -> tuple[ClusterEnvironment, int, int]:
    """Return the launcher's environment, the number of devices per node and the node count."""
    device_count, node_count = config.devices, config.num_nodes
    world_size = device_count * node_count
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
        if world_size == 1:
            device_count = int(os.environ["LOCAL_WORLD_SIZE"])
            return environment, device_count, environment.world_size() // device_count
    elif world_size > 1 and (step := read_slurm_step()) and step.task_count > 1:
        environment = SlurmStepEnvironment(step)
        environment.validate_settings(device_count, node_count)
    else:
        if node_count > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
            raise ConfigError(
                f"num_nodes={node_count} needs srun, torchrun or `fabric run`, or else "
                "MASTER_ADDR, MASTER_PORT and NODE_RANK set on each node."
            )
        _validate_integer_variable("NODE_RANK", node_count - 1)
        return LightningEnvironment(), device_count, node_count
    if environment.world_size() != world_size:
        raise ConfigError(
            f"devices={device_count} and num_nodes={node_count} require {world_size} processes, "
            f"but {environment.world_size()} were started."
        )
    return environment, device_count, node_count


def _validate_integer_variable(name: str, maximum: int) -> None:
    value = os.environ.get(name, "0")
    if not value.strip().isdecimal() or int(value) > maximum:
        raise ConfigError(f"Invalid {name}={value}: expected an integer from 0 to {maximum}.")


def _launch_fabric(
    device: torch.device,
    environment: ClusterEnvironment,
    device_count: int,
    node_count: int,
    backend: str | None,
) -> DistributedContext:
    for name in [name for name in os.environ if name.startswith("LT_")]:
        del os.environ[name]  # Set by `fabric run`; they would override the job's settings.
    if node_count == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
    if not environment.creates_processes_externally:
        os.environ[PARENT_PID_VARIABLE] = str(os.getpid())
    elif PARENT_PID_VARIABLE in os.environ:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    if not environment.local_rank():
        log.info("Connecting %d processes on %s.", device_count * node_count, device.type)
    local_devices = [
        get_local_device(device.type, local_rank) for local_rank in range(device_count)
    ]
    with suppress_lightning_output():
        fabric = Fabric(
            accelerator=device.type,
            strategy=DDPStrategy(parallel_devices=local_devices, process_group_backend=backend),
            devices=1,  # Only checked against the visible GPUs: parallel_devices overrides it.
            num_nodes=node_count,
            plugins=[environment],
        )
        try:
            fabric.launch()
        except dist.DistError as error:
            raise ConnectionError(
                f"The process rendezvous failed: {str(error).splitlines()[0]}"
            ) from error
    if fabric.global_rank:
        disable_progress_bars()
        logging.disable(logging.WARNING)
    group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    return DistributedContext(
        fabric.device, fabric.global_rank, device_count * node_count, node_count, environment, group
    )


def _check_distinct_gpus(distributed: DistributedContext) -> None:
    # MIG instances may report their parent's UUID, but differ in CUDA_VISIBLE_DEVICES.
    uuid = str(torch.cuda.get_device_properties(distributed.device).uuid)
    gpu_count = len(set(distributed.all_gather((uuid, os.environ.get("CUDA_VISIBLE_DEVICES")))))
    if gpu_count < distributed.world_size:
        tasks_per_node = distributed.world_size // distributed.node_count
        raise ConfigError(
            f"{distributed.world_size} tasks share {gpu_count} GPUs. Request one GPU per task with "
            f"`srun --gpus-per-node={tasks_per_node}` or `--gpus-per-task=1`."
        )


def _exit_with_parent() -> None:
    """Lightning's child processes would outlive a killed parent and race with a restarted run."""
    while os.getppid() == int(os.environ[PARENT_PID_VARIABLE]):
        time.sleep(PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)
