"""Real processes: several devices and nodes, concurrent runs in one directory, and signals."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from bench.cli.main import main
from tests.helpers import read_csv, save_image

BIN_DIRECTORY = Path(sys.executable).parent
SPILLOVER = str(BIN_DIRECTORY / "spillover")
KILL_COUNT = int(os.environ.get("SPILLOVER_KILLS", 4))
TIMEOUT_SECONDS = 300
# A view that logs the process id and the random draw for each image at each attack step.
LOGGING_VIEW_SOURCE = """
import os, time
from dataclasses import dataclass
import torch
import attacks

@dataclass(frozen=True)
class LoggingView(attacks.View):
    copies: int = 1

    def draw(self, like, slot):
        return slot.stream.scalars().uniform(0.5, 1)

    def apply(self, images, draws):
        assert not torch.is_inference_mode_enabled()
        with open("draws.log", "a") as file:
            file.writelines(f"{os.getpid()} {draw}\\n" for draw in draws)
        time.sleep(float(os.environ.get("STEP_DELAY", 0)))
        return images * images.new_tensor(draws).view(-1, 1, 1, 1)
"""
DRAW_LOG, STDERR_LOG = Path("draws.log"), Path("stderr.log")
STEP_COUNT, BATCH_SIZE = 2, 4
TRANSFER = [
    *("transfer", "data=data", "sources=classifier", "victims=[classifier,jpeg+classifier]"),
    "attacks=[{name: logged, parts: [attacks.py:LoggingView, mi-fgsm]}]",
    *(f"steps={STEP_COUNT}", "limit=11", f"batch_size={BATCH_SIZE}", "precision=fp32", "wandb=off"),
]


@pytest.fixture
def start_process(command, monkeypatch):
    """A function that starts a process beside a user's attacks.py, bench.py and conf/."""
    Path("attacks.py").write_text(LOGGING_VIEW_SOURCE)
    Path("bench.py").write_text("raise SystemExit('the wrong bench')")
    Path("conf").mkdir()
    processes, thread_count = [], torch.get_num_threads()
    # The thread count may change how a sum is rounded.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    # A shell's background jobs ignore SIGINT, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def popen(*arguments, **variables):
        environment = os.environ | {key: str(value) for key, value in variables.items()}
        with STDERR_LOG.open("a") as stderr:
            process = subprocess.Popen(arguments, env=environment, stderr=stderr, process_group=0)
        processes.append(process)
        return process

    yield popen
    torch.set_num_threads(thread_count)
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_success(*processes):
    statuses = [process.wait(TIMEOUT_SECONDS) for process in processes]
    assert statuses == [0] * len(processes), STDERR_LOG.read_text()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def consume_draw_log():
    """Return the step count per process id and the count of each draw, and delete the log."""
    lines = [line.split() for line in DRAW_LOG.read_text().splitlines()]
    DRAW_LOG.unlink()
    return Counter(pid for pid, _ in lines), Counter(draw for _, draw in lines)


def read_rows(run_directory, name="records"):
    """Return the rows of `name`.csv with image digests, but without machine-dependent columns."""
    return [
        {key: value for key, value in row.items() if key not in ("seconds", "run")}
        for row in read_csv(Path(run_directory, f"{name}.csv"))
    ]


def run_reference(*overrides):
    """Run `transfer` uninterrupted in this process, and return the count of each draw."""
    assert main([*TRANSFER, *overrides, "out=expected"]) == 0
    return consume_draw_log()[1]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_subprocesses(start_process, *arguments):
    return [start_process(SPILLOVER, *arguments, "devices=2")]


def launch_two_nodes(start_process, *arguments):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"}
    return [
        start_process(SPILLOVER, *arguments, "num_nodes=2", NODE_RANK=rank, **variables)
        for rank in (0, 1)
    ]


def launch_slurm_tasks(start_process, *arguments):
    variables = {"SLURM_NTASKS": 2, "SLURM_NODEID": 0, "SLURM_JOB_NAME": "interactive"}
    variables |= {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2}
    variables |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": find_free_port()}
    command = SPILLOVER, *arguments, "devices=2"
    return [
        start_process(*command, SLURM_PROCID=rank, SLURM_LOCALID=rank, **variables)
        for rank in (0, 1)
    ]


def launch_torchrun(start_process, *arguments):
    launcher = [BIN_DIRECTORY / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={find_free_port()}", "--no-python"]
    return [start_process(*launcher, SPILLOVER, *arguments, "devices=2")]


def launch_fabric(start_process, *arguments):
    launcher = [BIN_DIRECTORY / "fabric", "run", "--accelerator=cpu", "--devices=2"]
    return [start_process(*launcher, f"--main-port={find_free_port()}", SPILLOVER, *arguments)]


@pytest.mark.parametrize(
    "launch",
    [launch_subprocesses, launch_two_nodes, launch_slurm_tasks, launch_torchrun, launch_fabric],
)
def test_transfer_on_two_ranks_matches_single_process(start_process, launch):
    expected_draws = run_reference()
    wait_for_success(*launch(start_process, *TRANSFER, "out=actual"))
    steps_by_pid, draws = consume_draw_log()
    assert sorted(steps_by_pid.values()) == [2 * STEP_COUNT * 4, 2 * STEP_COUNT * 7]
    assert draws == expected_draws
    assert read_rows("actual") == read_rows("expected")


def test_transfer_with_fewer_unlabeled_images_than_ranks_resumes_on_one_rank(start_process):
    expected_draws = run_reference("data=data/test/red", "limit=5")
    arguments = *TRANSFER, "data=data/test/red", "out=actual"
    wait_for_success(start_process(SPILLOVER, *arguments, "limit=1", "devices=2"))
    assert {row["images"] for row in read_rows("actual", "results")} == {"1"}
    assert main([*arguments, "limit=5"]) == 0
    assert consume_draw_log()[1] == expected_draws
    assert read_rows("actual") == read_rows("expected")


def test_detect_on_two_ranks_matches_single_process(start_process):
    settings = ["detect", "data=data", "classifier=classifier", "attacks=[pgd,deepfool]", "steps=5"]
    settings += ["detectors=[knn,lid]", "batch_size=32", "precision=fp32", "wandb=off"]
    settings.append("adaptive_steps=10")
    assert main([*settings, "out=expected"]) == 0
    wait_for_success(start_process(SPILLOVER, *settings, "devices=2", "out=actual"))
    assert read_rows("actual", "images") == read_rows("expected", "images")
    assert read_rows("actual", "results") == read_rows("expected", "results")


def test_train_on_two_nodes_counts_each_test_image_once(start_process):
    save_image(Path("data/test/red/odd.png"))
    settings = "model=tiny", "epochs=8", "batch_size=30", "lr=0.01", "precision=fp32", "wandb=off"
    wait_for_success(*launch_two_nodes(start_process, "train", "data=data", *settings, "out=model"))
    models = "sources=model", "victims=model"
    assert main([*TRANSFER, *models, "limit=null", "svd=false", "out=transfer"]) == 0
    reported, measured = read_rows("model", "results")[-1], read_rows("transfer", "results")[0]
    assert reported["test_accuracy"] == measured["clean_accuracy"]
    assert float(reported["test_accuracy"]) > 50


def test_transfer_rejects_nodes_without_shared_output_directory(start_process):
    def start_with_separate_directory(*arguments, **variables):
        return start_process(*arguments, f"out={variables['NODE_RANK']}", **variables)

    nodes = launch_two_nodes(start_with_separate_directory, *TRANSFER)
    assert [node.wait(TIMEOUT_SECONDS) for node in nodes] == [2, 2]
    stderr = STDERR_LOG.read_text()
    assert "all nodes share" in stderr and "Traceback" not in stderr


def test_concurrent_runs_in_one_directory_compute_each_cell_once(start_process):
    expected_draws = run_reference("seed=[0,1,2]")
    processes = [
        start_process(SPILLOVER, *TRANSFER, f"seed=[0,1,{seed}]", "out=actual", STEP_DELAY=0.3)
        for seed in (2, 3)
    ]
    wait_for_success(*processes)
    steps_by_pid, draws = consume_draw_log()
    assert len(steps_by_pid) == 2
    assert draws >= expected_draws and draws.total() == expected_draws.total() * 4 / 3
    assert main(["report", "actual", "all=true"]) == 0
    merged_row = read_rows("actual/report", "transfer")[0]
    assert (merged_row["sweep"], merged_row["seeds"]) == ("", "4")
    entries = [f"{{figure: success_rate, at_most: 100, sweep: seed={seed}}}" for seed in range(3)]
    for name in ("actual", "expected"):
        assert main(["report", name, "all=true", f"expect=[{', '.join(entries)}]"]) == 0
    assert read_rows("actual/report", "expectations") == read_rows(
        "expected/report", "expectations"
    )


def test_transfer_killed_at_random_times_loses_one_batch_per_rank(start_process):
    """SPILLOVER_KILLS sets the number of interruptions."""
    rng, executed_steps, repeated_steps = random.Random(0), 0, 0
    settings = f"limit={min(150, 15 * KILL_COUNT)}", f"seed={list(range(2 + KILL_COUNT // 20))}"
    expected_steps = run_reference(*settings).total()
    arguments = [*TRANSFER, *settings, "out=actual"]
    for kill_index in range(KILL_COUNT):
        device_count = 1 if kill_index % 5 == 4 else 2
        process = start_process(SPILLOVER, *arguments, f"devices={device_count}", STEP_DELAY=0.1)
        # After the first four, every third interruption may also come during start-up.
        is_during_attack = kill_index < 4 or kill_index % 3 != 0
        while is_during_attack and not DRAW_LOG.exists() and process.poll() is None:
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.5 if is_during_attack else 6))
        ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        match kill_index % 4:
            case 0:
                ranks[0].kill()
            case 1:
                ranks[0].terminate()
            case 2:
                os.killpg(process.pid, signal.SIGINT)  # As Ctrl-C does.
            case 3:
                ranks[-1].kill()
        assert process.wait(120) != 0
        deadline = time.monotonic() + 60
        while any(map(is_running, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        table_paths = Path("actual").glob("store/crafted/*/[!.]*")
        stored_count = sum(len(json.loads(path.read_text())) for path in table_paths)
        DRAW_LOG.touch()
        executed_steps += consume_draw_log()[1].total()
        lost_steps = executed_steps - stored_count * STEP_COUNT - repeated_steps
        assert 0 <= lost_steps <= device_count * BATCH_SIZE * STEP_COUNT
        repeated_steps += lost_steps
    assert not Path("actual/results.csv").exists()
    print(
        f"{KILL_COUNT} interruptions lost {repeated_steps / STEP_COUNT} "
        f"of {expected_steps // STEP_COUNT} image attacks."
    )
    assert main(arguments) == 0
    assert executed_steps + consume_draw_log()[1].total() == expected_steps + repeated_steps
    for name in ("records", "results"):
        assert read_rows("actual", name) == read_rows("expected", name)
