"""SLURM and CUDA branches, forced on a CPU. No process is spawned and no socket connects."""

import errno
import fcntl
import logging
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies.launchers import subprocess_script
from lightning.fabric.utilities.rank_zero import rank_zero_only

from attacks.core.device import disable_tf32
from bench.common.errors import ConfigError
from bench.config.schema import DistributedConfig
from bench.pipeline.distributed import DistributedContext
from bench.pipeline.launch import init_distributed
from bench.pipeline.trainer import create_trainer

INTERACTIVE_STEP_ID = 0xFFFFFFFA


@pytest.fixture
def cluster(monkeypatch):
    """Records what Lightning would spawn, connect to and select. Set `gpu_count` to add GPUs."""
    state = SimpleNamespace(gpu_count=0, spawn_count=0, current_device=None, shares_gpu=False)

    def spawn_children(launcher):
        state.spawn_count += launcher.num_processes - 1

    def init_process_group(backend, rank, world_size, **_):
        state.backend = backend
        state.address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    def all_gather_object(values, value, group):
        values[:] = [value if state.shares_gpu else (value, rank) for rank in range(len(values))]

    def set_device(device):
        assert device.index < state.gpu_count
        state.current_device = device

    launcher = subprocess_script._SubprocessScriptLauncher
    monkeypatch.setattr(launcher, "_call_children_scripts", spawn_children)
    monkeypatch.setattr(subprocess_script, "_launch_process_observer", mock.Mock())
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "new_group", mock.Mock())
    monkeypatch.setattr(dist, "destroy_process_group", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: state.gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: state.gpu_count)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    # Process-wide state that a rank other than 0 changes.
    monkeypatch.setattr("bench.pipeline.cluster.disable_progress_bars", mock.Mock())
    monkeypatch.setattr(logging, "disable", mock.Mock())
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    with mock.patch.dict(os.environ):
        yield state


def set_slurm_variables(**values):
    os.environ.update({f"SLURM_{name}": str(value) for name, value in values.items()})


def enter_allocation(node_count=1, job_name="job"):
    """What sbatch or salloc exports for --ntasks-per-node=4."""
    set_slurm_variables(JOB_ID=77, JOB_NAME=job_name, NODELIST=f"node[1-{node_count}]")
    set_slurm_variables(NNODES=node_count, NTASKS=4 * node_count, NTASKS_PER_NODE=4)
    set_slurm_variables(PROCID=0, LOCALID=0, NODEID=0)


def enter_step(rank, node_count=1, job_name="job"):
    """What srun adds in each task."""
    enter_allocation(node_count, job_name)
    set_slurm_variables(STEP_ID=0, STEP_NUM_TASKS=4 * node_count)
    set_slurm_variables(STEP_TASKS_PER_NODE=f"4(x{node_count})" if node_count > 1 else 4)
    set_slurm_variables(STEP_NODELIST=os.environ["SLURM_NODELIST"])
    set_slurm_variables(PROCID=rank, LOCALID=rank % 4, NODEID=rank // 4)


def create_context(**settings):
    with init_distributed(DistributedConfig(**settings)) as distributed:
        return distributed


def build_strategy(distributed):
    with create_trainer(distributed, []) as trainer:
        return trainer.strategy


@pytest.mark.parametrize("job_name", ["interactive", "bash", "job"])
@pytest.mark.parametrize(("node_count", "rank"), [(1, 2), (2, 6)])
def test_init_distributed_connects_srun_tasks_under_any_job_name(
    cluster, job_name, node_count, rank
):
    enter_step(rank, node_count, job_name)
    distributed = create_context(devices=4, num_nodes=node_count)
    assert (distributed.rank, distributed.world_size, cluster.spawn_count) == (
        rank,
        4 * node_count,
        0,
    )
    strategy = build_strategy(distributed)
    assert (strategy.global_rank, strategy.world_size) == (rank, 4 * node_count)


@pytest.mark.parametrize("step_id", [None, INTERACTIVE_STEP_ID], ids=["sbatch", "salloc"])
def test_init_distributed_spawns_processes_without_srun(cluster, step_id):
    enter_allocation()
    if step_id:
        set_slurm_variables(STEP_ID=step_id)
    assert (create_context(devices=4).world_size, cluster.spawn_count) == (4, 3)
    with pytest.raises(ConfigError, match="num_nodes=2 needs srun"):
        os.environ.pop("MASTER_ADDR")
        create_context(devices=4, num_nodes=2)


@pytest.mark.parametrize(
    ("terminal", "task_pid", "spawn_count"),
    [(os.devnull, 1, 3), ("missing", 1, 0), (os.devnull, os.getpid(), 0)],
    ids=["typed in the shell", "nested srun", "the task itself"],
)
def test_init_distributed_under_srun_with_pseudo_terminal(
    cluster, monkeypatch, terminal, task_pid, spawn_count
):
    enter_step(0, job_name="bash")
    set_slurm_variables(PTY_PORT=1, TASK_PID=task_pid)
    monkeypatch.setattr(os, "ctermid", lambda: terminal)
    assert (create_context(devices=4).world_size, cluster.spawn_count) == (4, spawn_count)


def test_slurm_environment_gives_concurrent_steps_distinct_addresses(cluster):
    addresses = []
    for step_id in (0, 1):
        with mock.patch.dict(os.environ):
            enter_step(0, node_count=3)
            set_slurm_variables(STEP_ID=step_id, STEP_NODELIST="node3")
            set_slurm_variables(STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE=2)
            assert create_context(devices=2).world_size == 2
            addresses.append(cluster.address)
    assert {host for host, _ in addresses} == {"node3"}
    assert len(set(addresses)) == 2


def test_slurm_environment_reads_task_layout_from_step(cluster):
    enter_step(5, node_count=2)
    del os.environ["SLURM_NTASKS_PER_NODE"]
    assert create_context(devices=4, num_nodes=2).rank == 5
    set_slurm_variables(STEP_TASKS_PER_NODE="5,3")
    with pytest.raises(ConfigError, match=r"--ntasks-per-node=4.*\[5, 3\]"):
        create_context(devices=4, num_nodes=2)


@pytest.mark.parametrize(
    ("gpu_count", "index", "backend"),
    [(4, 3, "nccl"), (1, 0, "gloo"), (2, 1, "gloo")],
    ids=["gpus-per-node", "gpus-per-task", "gpu-bind"],
)
def test_init_distributed_assigns_one_gpu_per_task(cluster, gpu_count, index, backend):
    cluster.gpu_count = gpu_count
    enter_step(7, node_count=2)
    distributed = create_context(devices=4, num_nodes=2)
    assert distributed.device == cluster.current_device == torch.device("cuda", index)
    assert cluster.backend == backend
    strategy = build_strategy(distributed)
    assert (strategy.root_device, strategy.global_rank, strategy.world_size) == (
        distributed.device,
        7,
        8,
    )
    predict_strategy = build_strategy(DistributedContext(distributed.device))
    assert predict_strategy.root_device == distributed.device


def test_init_distributed_rejects_tasks_that_share_gpu(cluster):
    cluster.gpu_count, cluster.shares_gpu = 1, True
    enter_step(0)
    with pytest.raises(ConfigError, match="4 tasks share 1 GPUs"):
        create_context(devices=4)


@pytest.mark.parametrize(("gpu_count", "indices"), [(4, [0, 1, 2, 3]), (1, [0, 0, 0, 0])])
def test_choose_device_uses_local_id_of_independent_tasks(cluster, gpu_count, indices):
    cluster.gpu_count = gpu_count
    for rank, index in enumerate(indices):
        enter_step(rank)
        assert build_strategy(create_context()).root_device == torch.device("cuda", index)
    assert cluster.current_device == torch.device("cuda", indices[-1])


@pytest.mark.parametrize("launcher", ["subprocess", "torchrun"])
def test_init_distributed_uses_gpu_of_local_rank_without_slurm(cluster, launcher):
    cluster.gpu_count = 2
    os.environ.update(LOCAL_RANK="1", MASTER_PORT="1")
    if launcher == "torchrun":
        os.environ.update(TORCHELASTIC_RUN_ID="a", RANK="1", GROUP_RANK="0")
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    distributed = create_context(devices=2)
    assert distributed.device == build_strategy(distributed).root_device == torch.device("cuda", 1)
    cluster.gpu_count = 1
    with pytest.raises(ConfigError, match="devices=2, but there are 1 GPUs"):
        create_context(devices=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("MASTER_PORT", "http"), ("MASTER_PORT", "65536"), ("NODE_RANK", "b"), ("NODE_RANK", "2")],
)
def test_init_distributed_rejects_invalid_variable(cluster, name, value):
    os.environ.update(
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "NODE_RANK": "0", name: value}
    )
    with pytest.raises(ConfigError, match=f"{name}={value}: expected an integer"):
        create_context(num_nodes=2)


def test_create_trainer_reports_out_of_memory_as_config_error():
    with (
        pytest.raises(ConfigError, match=r"cpu is out of memory\. Lower batch_size"),
        create_trainer(DistributedContext(torch.device("cpu")), []),
    ):
        raise torch.OutOfMemoryError


def test_trainer_sets_up_gpu_after_tf32_was_toggled(cluster):
    """Lightning reads the legacy TF32 setting, which can raise once the new one has been used."""
    cluster.gpu_count = 1
    with disable_tf32():
        strategy = build_strategy(create_context())
    strategy.setup_environment()
    assert cluster.current_device == torch.device("cuda", 0)


def test_choose_device_rejects_allocated_gpus_without_cuda(cluster):
    set_slurm_variables(GPUS_ON_NODE=4)
    with pytest.raises(ConfigError, match="SLURM allocated GPUs"):
        create_context()
    assert create_context(accelerator="cpu").device.type == "cpu"


def test_documented_srun_commands_request_gpus():
    page = (Path(__file__).parents[3] / "docs/guides/devices.md").read_text(encoding="utf-8")
    commands = re.findall(r"^srun .*", page.replace("\\\n", " "), re.MULTILINE)
    assert commands
    for arguments in map(shlex.split, commands):
        assert any(argument.startswith("--gpus-per-") for argument in arguments)
        assert "accelerator=cuda" in arguments


def test_trainer_ignores_requeue_checkpoint_of_another_program(work, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    Path("hpc_ckpt_1.ckpt").write_bytes(b"another program's checkpoint")
    assert work.run()[0]["success_rate"] == "60.0"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_transfer_rejects_file_system_without_flock_before_attacking(work, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    assert "does not support flock" in work.run(status=2)
    assert work.attacked_count == 0
