"""The `spillover` command: parse arguments, run a job, print its result, choose the exit status."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import metadata

from bench.cli.help import OPERANDS, format_command_help, format_main_help
from bench.cli.listing import format_component, format_listing
from bench.cli.process import pause_garbage_collection, retain_freed_memory
from bench.common.errors import ConfigError, SpilloverError
from bench.common.exit_status import (
    ERROR_PREFIX,
    EXPECTATION_STATUSES,
    INTERRUPTED_STATUS,
    PASS,
    USER_ERROR_STATUS,
)
from bench.config.loader import load_config
from bench.config.schema import JobConfig, SpeedConfig
from spillover.jobs import JOBS, Job, validate_component_names

COMMANDS = JOBS | {
    "list": Job("show the built-in attacks, defences, models, data and presets", JobConfig, ""),
    "speed": Job("time each feature here, beside its peers", SpeedConfig, "bench.speed.job:run"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and return the exit status."""
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = arguments.pop(0) if arguments else "--help"
    if name == "--version":
        print(metadata.version("spillover"))
        return 0
    if name in ("-h", "--help", "help") or {"-h", "--help"} & set(arguments):
        is_known = name in COMMANDS
        print(format_command_help(name, COMMANDS[name]) if is_known else format_main_help(COMMANDS))
        return 0
    _configure_logging()
    try:
        return _run_command(name, arguments, owns_process)
    except (SpilloverError, OSError) as error:
        if os.environ.get("SPILLOVER_DEBUG"):
            raise
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return USER_ERROR_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS


def _run_command(name: str, arguments: list[str], owns_process: bool) -> int:
    if name not in COMMANDS:
        raise ConfigError(f"Unknown command {name!r}. Commands: {', '.join(COMMANDS)}.")
    if name == "list":
        print("\n\n".join(format_component(text.lower()) for text in arguments) or format_listing())
        return 0
    if name == "download" and (not arguments or arguments.pop(0) != OPERANDS[name]):
        raise ConfigError(f"Usage: spillover {name} {OPERANDS[name]} [key=value ...]")
    config = load_config(COMMANDS[name].config_class, name, arguments)
    validate_component_names(config)
    if owns_process and name != "speed":  # It times Python callers and peers as they are.
        retain_freed_memory()
    with pause_garbage_collection() if owns_process else nullcontext():
        run_job = COMMANDS[name].load_function()
    if (result := run_job(config)) is None:  # On every rank but the first.
        return 0
    print(result, flush=True)
    return EXPECTATION_STATUSES[getattr(result, "outcome", PASS)]


def _configure_logging() -> None:
    for package in ("attacks", "bench", "datamodules", "defenses"):
        logger = logging.getLogger(package)
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.INFO)
