"""The names that the manual of release 0.6.0 shows still exist."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import attacks
from bench.cli.main import main
from bench.screen import Screen

PUBLIC_NAMES = json.loads(Path(__file__).with_name("public_names.json").read_text())
MEMBERS = {
    "attacks:Attack": "run budget",
    "attacks:Linf": "quantise",
    "attacks:Partners": "of",
    "attacks:Result": "adversarial unrounded dead gradients gradients_each precision resized_back",
    "attacks:View": "copies draw apply output_size",
    "attacks:Objective": "targeted",
    "defenses.inputs.base:Purifier": "purify",
    "defenses.inputs.base:Defence": "classify",
    "defenses.detectors.base:Detector": "fit score stand_in __post_init__",
    "bench.screen:Screen": "stream",
    "bench.screen:Verdict": "prediction score threshold flagged label",
}


def test_attacks_package_exports_released_names():
    assert [name for name in PUBLIC_NAMES["attacks"] if not hasattr(attacks, name)] == []


@pytest.mark.parametrize(("reference", "members"), MEMBERS.items())
def test_class_has_documented_members(reference, members):
    cls = pkgutil.resolve_name(reference)
    assert set(members.split()) <= {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}


def test_signatures_keep_documented_parameters():
    def get_parameters(function):
        return list(inspect.signature(function).parameters)

    assert get_parameters(attacks.Attack)[:3] == ["rule", "views", "budget"]
    call_parameters = ["model", "images", "labels", "partners", "targets"]
    assert get_parameters(attacks.build("pgd"))[:5] == call_parameters
    keywords = {"use", "false_alarms", "top_k", "application", "classifier", "code", "device"}
    assert keywords <= set(get_parameters(Screen))


@pytest.mark.parametrize(("command", "settings"), PUBLIC_NAMES["settings"].items())
def test_command_help_lists_released_settings_and_presets(command, settings, capsys):
    assert main([command, "--help"]) == 0
    help_text = capsys.readouterr().out
    assert set(settings) <= set(re.findall(r"^ +(\w+)=", help_text, re.MULTILINE))
    listed_presets = re.findall(r"[\w-]+", help_text.partition("presets:")[2])
    assert set(PUBLIC_NAMES["presets"].get(command, ())) <= set(listed_presets)
