"""A user's classes in `build`, including those that shadow a built-in name."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import attacks
from bench.common.errors import ConfigError
from bench.models.user_code import load_class
from bench.pipeline.cells import serialize_component

SHADOWING_SOURCE = """
from dataclasses import dataclass

import attacks


@dataclass(frozen=True)
class Scale(attacks.Scale):
    def transform_chunk(self, images, slots):
        return 0.9 * images
"""


@dataclass(frozen=True)
class Gain(attacks.View):
    factor: float = 0.5

    def __post_init__(self):
        if self.factor < 0:
            raise ValueError("factor must not be negative")

    def draw(self, like, slot):
        return None

    def apply(self, images, draws):
        return images * self.factor


def create_view_class(name):
    return type(name, (Gain,), {})


def test_user_class_takes_settings_while_recipe_keeps_built_in_part():
    cls, recipe = create_view_class("Noise"), attacks.build("spill")
    attack = attacks.build([cls, "spill"], noise={"factor": 0.25})
    assert attack == replace(recipe, views=(cls(0.25), *recipe.views))


def test_user_class_keeps_its_position_beside_built_in_part():
    cls = create_view_class("Scale")
    attack = attacks.build(["scale", cls, "di-fgsm"], scale={"factor": 2})
    assert attack.views == (attacks.Scale(), cls(2), attacks.Diverse())


@pytest.mark.parametrize("name", ["Fgsm", "Pgd", "Cw", "Sign", "PatchWise", "Momentum"])
@pytest.mark.parametrize("recipes", [[], ["mi-fgsm"]])
def test_user_class_inherits_nothing_from_shadowed_name(name, recipes):
    cls = create_view_class(name)
    attack = attacks.build([cls, *recipes], **{name.lower(): {"factor": 2}})
    assert attack == replace(attacks.build(recipes or "i-fgsm"), views=(cls(2),))


def test_build_rejects_settings_of_shadowed_part():
    with pytest.raises(ConfigError, match=r"noise takes .*factor.*radius"):
        attacks.build([create_view_class("Noise"), "spill"], noise={"radius": 2})


def test_built_in_class_is_equivalent_to_its_name():
    expected = attacks.build("pi-ti-di-fgsm")
    assert attacks.build([attacks.Diverse, attacks.PatchWise, attacks.Smooth]) == expected


def test_build_converts_value_error_of_user_class():
    with pytest.raises(ConfigError, match=r"gain=\{'factor': -1\}: factor must not be negative"):
        attacks.build([Gain], gain={"factor": -1})


def test_loaded_class_does_not_share_key_with_shadowed_part(tmp_path):
    (path := tmp_path / "mine.py").write_text(SHADOWING_SOURCE)
    cls = load_class(f"{path}:Scale", attacks.View)
    user, built_in = (
        serialize_component(attacks.build([part, "mi-fgsm"]), False) for part in (cls, "scale")
    )
    assert user["views"][0].pop("code") == cls.code_digest
    assert user == built_in  # Only the digest distinguishes them.


def test_registry_import_does_not_import_torch():
    code = "import sys, attacks.registry; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(attacks.__file__).parents[1])
