"""The `srun` job step that this process is a task of, read from SLURM's variables."""

import os
import re
from dataclasses import dataclass

MAX_NORMAL_STEP_ID = 0xFFFFFFF0  # From slurm.h. Batch scripts and salloc's shell have higher ids.


@dataclass(frozen=True)
class SlurmStep:
    """An `srun` step, as one of its tasks sees it."""

    step_id: int
    local_rank: int
    task_count: int
    tasks_per_node: tuple[int, ...]  # Empty if SLURM does not report the layout.


def read_slurm_step() -> SlurmStep | None:
    """Return this process's step, or None unless srun launched it.

    sbatch and salloc also export SLURM_NTASKS and SLURM_PROCID, and a step inherits the
    allocation's job name, so none of those identifies a step.
    """
    step_id = os.environ.get("SLURM_STEP_ID", "")
    if not step_id.isdecimal() or int(step_id) > MAX_NORMAL_STEP_ID or _is_run_from_pty_shell():
        return None
    # Run-length encoded: "4(x2),3" is 4, 4, 3.
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return SlurmStep(
        int(step_id),
        int(os.environ.get("SLURM_LOCALID", 0)),
        int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")),
        tuple(int(count) for count, repeats in layout for _ in range(int(repeats or 1))),
    )


def _is_run_from_pty_shell() -> bool:
    """`srun --pty bash` is a normal step, but a command typed there runs in one task only.
    Nested steps inherit SLURM_PTY_PORT; their tasks have no controlling terminal."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
