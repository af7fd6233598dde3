"""Lightning's cluster environment for the tasks of one `srun` step."""

import os

from lightning.fabric.plugins.environments import SLURMEnvironment

from bench.common.errors import ConfigError
from bench.pipeline.slurm import SlurmStep

FIRST_PORT, PORT_COUNT = 15_000, 10_000


class SlurmStepEnvironment(SLURMEnvironment):
    """The base class reads the allocation's variables, but a step may use only part of it."""

    def __init__(self, step: SlurmStep) -> None:
        # Not super().__init__(), which rejects a step started without --ntasks-per-node.
        self.auto_requeue = False
        self.requeue_signal = None
        self._step = step

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST")
        if nodes and "MASTER_ADDR" not in os.environ:
            return self.resolve_root_node_address(nodes)
        return super().main_address

    @property
    def main_port(self) -> int:
        # Distinct for concurrent steps of one job, and for consecutive jobs on one node.
        offset = 101 * int(os.environ.get("SLURM_JOB_ID", 0)) + self._step.step_id
        return int(os.environ.get("MASTER_PORT", FIRST_PORT + offset % PORT_COUNT))

    def world_size(self) -> int:
        return self._step.task_count

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        layout = self._step.tasks_per_node
        if layout and layout != (num_devices,) * num_nodes:
            raise ConfigError(
                f"devices={num_devices} and num_nodes={num_nodes} need `srun --nodes={num_nodes} "
                f"--ntasks-per-node={num_devices}`, but the step's tasks per node are "
                f"{list(layout)}."
            )
