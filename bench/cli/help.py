"""The text of `--help`."""

from collections.abc import Mapping
from dataclasses import fields

from bench.config.loader import list_presets
from spillover.jobs import Job

OPERANDS = {"report": "[RUN ...]", "download": "nips2017", "list": "[NAME]"}


def format_main_help(commands: Mapping[str, Job]) -> str:
    """Return the usage, and a line for each of `commands`."""
    lines = "\n".join(f"  {name:<10}{command.summary}" for name, command in commands.items())
    return (
        f"usage: spillover COMMAND [PRESET | FILE.yaml] [key=value ...]\n\n{lines}\n\n"
        "`spillover COMMAND --help` lists its settings. Try: spillover transfer demo"
    )


def format_command_help(name: str, command: Job) -> str:
    """Return the usage of the command `name`, its settings with defaults, and its presets."""
    defaults, own_fields, lines = command.config_class(), command.config_class.__annotations__, []
    for field in sorted(
        fields(defaults), key=lambda f: (f.name != "data", f.name not in own_fields)
    ):
        value = getattr(defaults, field.name)
        text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
        example = f"{field.name}={text.lower().replace('none', 'null')}"
        choices = " | ".join(field.metadata["choices"])
        lines.append(f"  {example:<35}{choices and choices + ': '}{field.metadata['help']}")
    usage = f"usage: spillover {name} {OPERANDS.get(name, '[PRESET | FILE.yaml]')}"
    if lines:
        usage += " [key=value ...]"
    if presets := list_presets(name):
        lines.append(f"\npresets: {', '.join(presets)}")
    return "\n".join([f"{usage}\n\n{command.summary}\n", *lines])
