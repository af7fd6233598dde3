"""Time complete commands, including the start-up of their process."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

import spillover
from attacks.core.images import to_uint8
from bench.common.errors import ConfigError
from bench.config.schema import SpeedConfig
from bench.models.classifier import Classifier
from bench.reporting.text import format_table
from bench.results.transfer import TransferRow
from bench.speed.timing import (
    find_best_batch_size,
    format_speedup,
    import_peer,
    predict_classes,
    read_distinct_images,
    time_interleaved,
)
from datamodules.image_io import to_pil_image

SPILLOVER_TITLE = "spillover transfer"
PEER_TITLE = "torchattacks script"


def compare_commands(config: SpeedConfig, model: Classifier, directory: Path) -> str:
    """Return a table of command durations for `model`. Files are written under `directory`."""
    data_directory = directory / "clean"
    run_directory, peer_directory = directory / "spillover", directory / "peer"
    images = read_distinct_images(config, model.input_size, config.limit).to(model.mean.device)
    data_directory.mkdir()
    for index, image in enumerate(to_uint8(images).cpu()):
        to_pil_image(image).save(data_directory / f"{index}.png")
    transfer = ["bench", "transfer", f"data={data_directory}", f"out={run_directory}"]
    transfer += [f"sources=[{config.model!r}]", f"victims=[{config.model!r}]"]
    transfer += [f"eps={config.eps}", f"steps={config.steps}", "svd=false"]
    transfer += [f"accelerator={images.device.type}", "wandb=disabled"]

    calls = {}
    if torchattacks := import_peer("torchattacks"):
        labels = predict_classes(model, images)
        batch_size = find_best_batch_size(torchattacks.FGSM(model), images, labels)
        script = "bench.speed.plain_grid", config.model, data_directory, peer_directory
        settings = config.eps_value, config.steps, batch_size, images.device
        calls[PEER_TITLE] = partial(_run_uncached, peer_directory, *script, *settings)
    calls |= {
        SPILLOVER_TITLE: partial(_run_uncached, run_directory, *transfer),
        "spillover transfer, cached": partial(_run_module, *transfer),
        "spillover --help": partial(_run_module, "bench", "--help"),
        "spillover list": partial(_run_module, "bench", "list"),
        "misspelled attack name": partial(
            _run_module, "bench", "transfer", "attacks=mifgsm", expected_status=2
        ),
    }
    timings, outputs = time_interleaved(calls, config.rounds)
    results = spillover.load_run(run_directory).read_table("results.csv", TransferRow)
    (success_rate,) = results["success_rate"]
    success_counts = {SPILLOVER_TITLE: round(success_rate * len(images) / 100)}
    if PEER_TITLE in outputs:
        success_counts[PEER_TITLE] = int(outputs[PEER_TITLE])
    rows = [["", "seconds", "speed-up [range]", "white-box success"]]
    for title, seconds in timings.items():
        speedup = success = ""
        if title in success_counts:
            speedup = format_speedup(next(iter(timings.values())), seconds)
            success = f"{success_counts[title]} of {len(images)}"
        rows.append([title, f"{median(seconds):.2f}", speedup, success])
    return f"Commands: mi-fgsm on {len(images)} images, end to end\n{format_table(rows)}"


def _run_uncached(output_directory: Path, *arguments: object) -> str:
    shutil.rmtree(output_directory, ignore_errors=True)
    return _run_module(*arguments)


def _run_module(*arguments: object, expected_status: int = 0) -> str:
    """Return the standard output of `python -m` with `arguments`."""
    # -P, since the working directory may contain a user's bench.py.
    command = [sys.executable, "-P", "-m", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode != expected_status:
        raise ConfigError(
            f"{arguments[0]} exited with status {process.returncode}, not {expected_status}: "
            f"{process.stderr[-500:]}"
        )
    return process.stdout
