"""The entries of the `attacks` setting."""

from pathlib import Path

import pytest

import attacks
from bench.common.errors import ConfigError
from bench.pipeline.attack_entries import parse_attack

USER_VIEW_SOURCE = """
from dataclasses import dataclass
import attacks

@dataclass(frozen=True)
class Diverse(attacks.View):
    def draw(self, like, slot):
        return None

    def apply(self, images, draws):
        return images
"""


@pytest.mark.parametrize(
    "entry", ["mine.py:Diverse", {"name": "diverse", "parts": ["mine.py:Diverse"]}]
)
def test_parse_attack_accepts_user_class_named_like_built_in_part(tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(USER_VIEW_SOURCE)
    _, (part,), _ = parse_attack(entry)
    assert part.__name__ == "Diverse" and part is not attacks.Diverse


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"steps": 3}, "needs a `name` or `parts`"),
        ({"name": "PGD", "parts": ["momentum"]}, "name=PGD is a built-in attack"),
        ({"name": "pgd", "svd_beta": 0.3}, "cannot set svd_beta"),
    ],
)
def test_parse_attack_rejects_invalid_entry(entry, message):
    with pytest.raises(ConfigError, match=message):
        parse_attack(entry)
