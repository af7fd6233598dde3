"""Run a job of several processes from Python."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.common.errors import ConfigError
from bench.common.exit_status import ERROR_PREFIX, EXPECTATION_STATUSES, USER_ERROR_STATUS
from bench.config.schema import DistributedConfig, JobConfig
from bench.pipeline.slurm import read_slurm_step
from bench.reporting.run_result import RunResult, load_run


def needs_new_processes(config: JobConfig) -> bool:
    """Return whether the job has several processes, and no launcher has started them."""
    if not isinstance(config, DistributedConfig) or getattr(config, "dry_run", False):
        return False
    step = read_slurm_step()
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or bool(step and step.task_count > 1)
    return config.devices > 1 and config.num_nodes == 1 and not is_launched


def run_in_subprocess(job: str, config: Any, references: list[str], progress: bool) -> RunResult:
    """Run the command in place of the job: Lightning starts the other ranks by executing the
    main script again, which would repeat the caller's own code and cannot work in a notebook."""
    if references:
        raise ConfigError(
            f"devices={config.devices} starts new processes, which cannot receive "
            f"{', '.join(references)}. Name models and data by their files, or use torchrun."
        )
    with TemporaryDirectory() as directory:
        (path := Path(directory, "config.yaml")).write_text(json.dumps(asdict(config)))
        command = [sys.executable, "-P", "-m", "bench", job, str(path)]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            lines = []
            for line in process.stderr or ():
                lines.append(line)
                if progress:
                    sys.stderr.write(line)
    output = "".join(lines)
    if process.returncode == USER_ERROR_STATUS:
        raise ConfigError(output.rpartition(ERROR_PREFIX)[2].strip())
    if process.returncode not in EXPECTATION_STATUSES.values():
        raise subprocess.CalledProcessError(process.returncode, command, stderr=output)
    return load_run(config.out)
