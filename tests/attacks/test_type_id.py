"""`type_id` decouples stored keys and random draws from class names."""

import importlib
import inspect
import pkgutil
from dataclasses import fields, is_dataclass, replace

import pytest
import torch

import attacks
from attacks.base import BaseAttack
from attacks.budgets import Budget
from attacks.registry import RECIPES
from attacks.rules.base import Rule
from bench.pipeline.cells import serialize_component
from tests.helpers import Net, batch, seeded


def list_component_classes():
    """Return every concrete class whose instances can enter a stored key or a seed."""
    classes = {attacks.SvdFusion, *attacks.PARTS.values(), *attacks.MINIMAL.values()}
    for recipe in RECIPES.values():
        classes.update(map(pkgutil.resolve_name, recipe.part_classes.values()))
    bases = BaseAttack, Budget, Rule, attacks.View, attacks.Objective
    for module in pkgutil.walk_packages(attacks.__path__, "attacks."):
        members = inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        classes.update(
            cls for _, cls in members if issubclass(cls, bases) and not inspect.isabstract(cls)
        )
    return sorted(classes, key=lambda cls: cls.__name__)


COMPONENT_CLASSES = list_component_classes()


@pytest.mark.parametrize("cls", COMPONENT_CLASSES)
def test_component_declares_type_id_outside_its_fields(cls):
    assert isinstance(vars(cls).get("type_id"), str)
    assert is_dataclass(cls)
    assert "type_id" not in [field.name for field in fields(cls)]


def test_type_ids_are_unique():
    assert len({cls.type_id for cls in COMPONENT_CLASSES}) == len(COMPONENT_CLASSES)


@pytest.mark.parametrize("keeps_type_id", [True, False])
@pytest.mark.parametrize("cls", [attacks.Diverse, attacks.Jitter, attacks.NormPenalty])
def test_renamed_subclass_has_same_draws_and_key_only_with_same_type_id(cls, keeps_type_id):
    def build_attack(part_class):
        attack = attacks.build("i-fgsm", steps=3)
        if issubclass(part_class, Rule):
            return replace(attack, rule=attacks.Sign(part_class(attacks.Gradient(), neighbours=2)))
        return replace(attack, views=(part_class(),))

    subclass = type("Renamed", (cls,), {"type_id": cls.type_id} if keeps_type_id else {})
    original, renamed = build_attack(cls), build_attack(subclass)
    model = seeded(Net).double()
    assert torch.equal(renamed(model, *batch()), original(model, *batch())) == keeps_type_id
    assert (serialize_component(renamed) == serialize_component(original)) == keeps_type_id
