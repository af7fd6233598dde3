"""Build a job's validated config from a preset, a YAML file, arguments or plain values."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin

from bench.common.errors import ConfigError, SpilloverError
from bench.common.validation import check_name
from bench.config.schema import JobConfig
from bench.config.yaml_reader import MAX_CHARACTER_COUNT, parse_yaml, reject_interpolation

if TYPE_CHECKING:
    import pydantic

REQUIREMENTS = {  # By pydantic's error type. Other errors keep its message.
    "greater_than_equal": "must be at least {ge:g}",
    "less_than_equal": "is over the limit of {le:g}",
    "too_short": "is empty",
    "string_too_short": "is empty",
}


def list_presets(job: str) -> dict[str, Traversable]:
    """Return the preset files of `job` by name."""
    directory = resources.files("conf") / job
    files = sorted(directory.iterdir(), key=lambda file: file.name) if directory.is_dir() else []
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def load_config[Config: JobConfig](
    schema: type[Config], job: str, arguments: Sequence[str]
) -> Config:
    """Parse the command line `arguments` of `job`: a preset or file, then key=value overrides."""
    types = {field.name: field.type for field in fields(schema)}
    values: dict[str, Any] = {}
    for index, argument in enumerate(arguments):
        key, has_value, text = argument.partition("=")
        reject_interpolation(argument, key)
        if "runs" in types and _is_run_directory(argument):
            values["runs"] = [*_to_list(values.get("runs")), argument]
        elif has_value or argument.startswith("--"):
            key = key.removeprefix("--").replace("-", "_")
            check_name("setting", key, types)
            if not has_value and types[key] is not bool:
                raise ConfigError(f"{argument} needs a value: write {key}=VALUE.")
            values[key] = _parse_override(key, text if has_value else "true", types[key])
        elif index == 0:
            values |= read_config_file(job, argument)
        else:
            raise ConfigError(
                f"Expected key=value, not {argument!r}. A preset comes first, "
                "and a list with spaces needs quotes."
            )
    return build_config(schema, values)


def build_config[Config: JobConfig](schema: type[Config], values: Mapping[str, Any]) -> Config:
    """Validate the plain `values`, and return them as an instance of `schema`."""
    import pydantic  # Slow to import.

    fields_by_name, normalized = {field.name: field for field in fields(schema)}, {}
    for key, value in values.items():
        check_name("setting", str(key), fields_by_name)
        field = fields_by_name[key]
        if key == "wandb" and str(value).lower() in ("off", "false"):  # YAML reads `off` as false.
            value = "disabled"
        is_list = get_origin(field.type) is list
        items = _to_list(value) if is_list else [value]
        if choices := field.metadata["choices"]:
            items = [str(item).lower() for item in items]
            if invalid := [item for item in items if item not in choices]:
                raise ConfigError(f"{key} is one of {', '.join(choices)}, not {invalid[0]}.")
        normalized[key] = items if is_list else items[0]
    try:
        return pydantic.TypeAdapter(schema).validate_python(normalized)
    except pydantic.ValidationError as error:
        raise ConfigError(format_validation_error(error)) from error


def format_validation_error(error: "pydantic.ValidationError") -> str:
    """Return the first of pydantic's errors as one line, with the setting and its value."""
    details = error.errors()[0]
    context = details.get("ctx", {})
    if isinstance(context.get("error"), SpilloverError):  # From `__post_init__`.
        return str(context["error"])
    setting = f"{details['loc'][0]}={details['input']}"
    if requirement := REQUIREMENTS.get(details["type"]):
        return f"{setting} {requirement.format(**context)}."
    return f"{setting}: {details['msg']}."


def read_config_file(job: str, name: str) -> dict[str, Any]:
    """Return the settings in the preset of `job` or the YAML file called `name`."""
    presets = list_presets(job)
    file = presets.get(name, Path(name).expanduser())
    if not file.is_file():
        alternative = f" or a preset ({', '.join(presets)})" if presets else ""
        raise ConfigError(f"{name!r} is not key=value, a YAML file{alternative}.")
    with file.open("r", encoding="utf-8-sig", errors="replace") as stream:
        values = parse_yaml(stream.read(MAX_CHARACTER_COUNT + 1), name)
    if not isinstance(values, dict):
        raise ConfigError(f"{name} must hold settings as `key: value` lines.")
    return values


def _is_run_directory(argument: str) -> bool:
    path = Path(argument).expanduser()
    is_bare = "=" not in argument and not argument.startswith("--")
    # Path.is_dir raises on a long argument.
    return os.path.isdir(path) or (is_bare and path.suffix.lower() not in (".yaml", ".yml"))  # noqa: PTH112


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _parse_override(key: str, text: str, field_type: Any) -> Any:
    if text in ("null", "None"):
        return None
    is_name = field_type is Any and not text.lstrip().startswith("{")
    if is_name or field_type in (str, str | None, int, int | None):
        return text  # As YAML, 010 would become 8 and 1.10 would become 1.1.
    if field_type in (list[str], list[int], list[float]):
        if not text.strip():  # An unset shell variable must not select the default.
            raise ConfigError(f"{key} is empty.")
        items = text.strip().removeprefix("[").removesuffix("]").split(",")
        return [item.strip(" '\"") for item in items if item.strip()]
    if get_origin(field_type) is list and not text.lstrip().startswith("["):
        text = f"[{text}]"
    return parse_yaml(text, key)
