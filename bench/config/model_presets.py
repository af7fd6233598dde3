"""The model aliases of conf/models.yaml."""

import functools
import re
from importlib import resources

import yaml


@functools.cache
def load_model_presets() -> dict[str, dict[str, str]]:
    """Return each alias's model id and default layers."""
    return yaml.safe_load((resources.files("conf") / "models.yaml").read_text(encoding="utf-8"))


def resolve_model_alias(name: str) -> str:
    """Return `name`, such as `jpeg+inc-v3@weights.pt`, with each alias replaced by its model id."""
    presets = load_model_presets()
    tokens = re.split(r"([+@])", name)
    return "".join(presets.get(token.lower(), {"model": token})["model"] for token in tokens)
