"""Compare `spillover train` with a plain Lightning loop, from the same initial weights."""

import copy
import shutil
from dataclasses import asdict
from pathlib import Path
from statistics import median

import spillover
from bench.config.schema import SpeedConfig, TrainConfig
from bench.jobs.train import job
from bench.reporting.text import format_table
from bench.speed.plain_training import train_with_plain_loop
from bench.speed.timing import format_speedup

MAX_TEST_IMAGE_COUNT = 2000


def train_with_spillover(config: SpeedConfig, output_directory: Path) -> tuple[float, float]:
    """Train `config.train_model`, and return the seconds of training and the test accuracy in %."""
    epochs = spillover.run_train(**asdict(_build_train_config(config, output_directory))).results
    return epochs["seconds"].sum(), epochs["test_accuracy"].iloc[-1]


def compare_training(config: SpeedConfig, output_directory: Path) -> str:
    """Return a table of training throughput. The last model is left in `output_directory`."""
    train_config = _build_train_config(config, output_directory)
    initial, data, *_ = job.load_training_inputs(train_config, 1)
    plain_runs, spillover_runs = [], []
    for _ in range(config.rounds):
        plain_runs.append(train_with_plain_loop(copy.deepcopy(initial.model), data, train_config))
        shutil.rmtree(output_directory, ignore_errors=True)
        spillover_runs.append(train_with_spillover(config, output_directory))
    baseline_seconds = [seconds for seconds, _ in plain_runs]
    rows = [["", "images per second", "speed-up [range]", "test accuracy"]]
    for title, runs in (("plain Lightning loop", plain_runs), ("spillover", spillover_runs)):
        seconds, accuracies = map(list, zip(*runs, strict=True))
        rows.append(
            [
                title,
                f"{config.epochs * len(data.train) / median(seconds):.0f}",
                format_speedup(baseline_seconds, seconds),
                f"{accuracies[-1]:.1f}% of {len(data.test)}",
            ]
        )
    return f"Training {config.train_model} on {len(data.train)} images\n{format_table(rows)}"


def _build_train_config(config: SpeedConfig, output_directory: Path) -> TrainConfig:
    return TrainConfig(
        accelerator=config.accelerator,
        data=config.train_data,
        model=config.train_model,
        limit=config.train_limit,
        test_limit=MAX_TEST_IMAGE_COUNT,
        epochs=config.epochs,
        wandb="disabled",
        out=str(output_directory),
    )
