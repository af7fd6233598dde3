"""Parse YAML settings within limits on size and nesting, and without interpolation."""

from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bench.common.errors import ConfigError

MAX_CHARACTER_COUNT = 100_000
MAX_NESTING_DEPTH = 16


def parse_yaml(text: str, origin: str) -> Any:
    """Return the plain value of `text`. `origin` names its file or setting in errors."""
    if len(text) > MAX_CHARACTER_COUNT:
        raise ConfigError(f"{origin} is over the limit of {MAX_CHARACTER_COUNT:,} characters.")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING_DEPTH:
                raise ConfigError(f"{origin} is nested more than {MAX_NESTING_DEPTH} deep.")
            if isinstance(event, yaml.ScalarEvent):
                reject_interpolation(event.value, origin)
        # OmegaConf's loader reads 1e-3 as a number, and rejects repeated keys and alias bombs.
        container = OmegaConf.create()
        container.merge_with_dotlist([f"value={text}"])
        return cast(dict[str, Any], OmegaConf.to_container(container))["value"]
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def reject_interpolation(text: str, origin: str) -> None:
    """Interpolation could copy an environment variable into the run's records and W&B."""
    if "${" in text:
        raise ConfigError(f"{origin}: ${{...}} is not supported; write the value itself.")
