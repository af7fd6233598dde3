"""The calling conventions of foreign attacks, behind one interface."""

import importlib
import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from torch import Tensor, nn

from attacks.base import BaseAttack
from attacks.foreign.libraries import describe_library, find_library
from bench.common.errors import ConfigError
from bench.common.validation import check_settings

CALL_PARAMETERS = ("model", "images", "labels", "eps")
PART_HINT = "A part must be a subclass of View, Objective, Rule or BackwardModifier."


class LoopInput(NamedTuple):
    """The arguments of one call."""

    model: nn.Module
    images: Tensor
    labels: Tensor
    eps: float
    targets: Tensor | None


class ForeignLoop:
    """Calls `definition(model, images, labels, eps, **settings)`.

    `code_digest` identifies the code of `definition` in stored keys, which contain the `repr`.
    """

    step_size_name = "step_size"

    def __init__(self, definition: Any, code_digest: str = "") -> None:
        self.definition, self._code_digest = definition, code_digest
        self.name = getattr(definition, "__name__", type(definition).__name__)
        self._signature = self._get_settings_signature()
        parameters = self._signature.parameters.values()
        self._accepts_any_setting = any(item.kind == item.VAR_KEYWORD for item in parameters)
        self.defaults = {  # `Parameter.empty` for a required setting.
            item.name: item.default
            for item in parameters
            if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)
            and item.name not in ("eps", "targets")
        }

    def __repr__(self) -> str:
        return f"{self.name} {self._code_digest}".rstrip()

    def __call__(self, inputs: LoopInput, settings: Mapping[str, Any]) -> Any:
        return _call_function(self.definition, inputs, settings)

    @property
    def requires_targets(self) -> bool:
        parameter = self._get_call_signature().parameters.get("targets")
        return parameter is not None and parameter.default is Parameter.empty

    def accepts_setting(self, name: str) -> bool:
        return self._accepts_any_setting or name in self.defaults

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise `ConfigError` if `settings` has an unknown name, or lacks a required one."""
        if not self._accepts_any_setting:
            check_settings(self.name, settings, self.defaults)
        for name, default in self.defaults.items():
            if default is Parameter.empty and name not in settings:
                raise ConfigError(f"{self.name} needs the setting {name!r}, which has no default.")

    def format_norm(self, norm: str) -> str:
        """Return "linf" or "l2" as the setting `norm` of `definition` spells it."""
        return norm

    def get_default_step_size(self, eps: float, steps: int) -> float | None:
        """Return the step size at the default `steps`, or None if it is unknown."""
        default = self.defaults.get(self.step_size_name)
        return default if isinstance(default, float) else None

    def _get_call_signature(self) -> inspect.Signature:
        return inspect.signature(self.definition)

    def _get_settings_signature(self) -> inspect.Signature:
        return self._remove_call_parameters(self._get_call_signature())

    def _remove_call_parameters(self, signature: inspect.Signature) -> inspect.Signature:
        """Return the parameters of `signature` that follow `eps`."""
        try:
            bound = signature.bind_partial(*CALL_PARAMETERS).arguments
        except TypeError:
            bound = {}
        # A fourth parameter such as `steps` must not receive the budget.
        last_name = next(reversed(bound), "")
        if not last_name.startswith("eps") and not isinstance(bound.get(last_name), tuple):
            raise ConfigError(
                f"{self.name} must take ({', '.join(CALL_PARAMETERS)}, **settings), not "
                f"({', '.join(signature.parameters)}). {PART_HINT}"
            )
        return inspect.Signature([p for p in signature.parameters.values() if p.name not in bound])


class SettingsClassLoop(ForeignLoop):
    """Calls `definition(**settings)(model, images, labels, eps)`."""

    def __call__(self, inputs: LoopInput, settings: Mapping[str, Any]) -> Any:
        return _call_function(self.definition(**settings), inputs, {})

    def _get_call_signature(self) -> inspect.Signature:
        method = self.definition.__call__
        if issubclass(self.definition, nn.Module):
            method = self.definition.forward
        return _remove_first_parameter(inspect.signature(method))

    def _get_settings_signature(self) -> inspect.Signature:
        self._remove_call_parameters(self._get_call_signature())  # Validates the signature.
        return inspect.signature(self.definition)


class ModelClassLoop(ForeignLoop):
    """Calls `definition(model, eps=eps, **settings)(images, labels)`. If it is targeted, it also
    gets `targeted=True`, and the targets in place of the labels."""

    def __call__(self, inputs: LoopInput, settings: Mapping[str, Any]) -> Any:
        keywords = dict(settings)
        if "eps" in self._signature.parameters or self._accepts_any_setting:
            keywords["eps"] = inputs.eps
        if "device" in self.defaults:
            keywords["device"] = inputs.images.device
        is_targeted = inputs.targets is not None
        attack = self._create_attack(inputs.model, keywords, is_targeted)
        return attack(inputs.images, inputs.targets if is_targeted else inputs.labels)

    def _create_attack(self, model: Any, keywords: dict[str, Any], is_targeted: bool) -> Any:
        return self.definition(model, **keywords | ({"targeted": True} if is_targeted else {}))

    def _get_settings_signature(self) -> inspect.Signature:
        return _remove_first_parameter(inspect.signature(self.definition))


class TorchattacksLoop(ModelClassLoop):
    """A subclass of `torchattacks.attack.Attack`."""

    step_size_name = "alpha"

    def format_norm(self, norm: str) -> str:
        return norm.capitalize()

    def _create_attack(self, model: Any, keywords: dict[str, Any], is_targeted: bool) -> Any:
        attack = self.definition(model, **keywords)
        if is_targeted:
            attack.set_mode_targeted_by_label(quiet=True)
        return attack


class TorchattackLoop(ModelClassLoop):
    """A subclass of `torchattack.Attack`."""

    step_size_name = "alpha"

    def get_default_step_size(self, eps: float, steps: int) -> float | None:
        if self.defaults.get(self.step_size_name, 0) is None:
            return eps / steps
        return super().get_default_step_size(eps, steps)

    def _create_attack(self, model: Any, keywords: dict[str, Any], is_targeted: bool) -> Any:
        # Its attacks look up their layers by the name of the architecture.
        if name := getattr(model, "pretrained_cfg", {}).get("architecture"):
            wrapper = importlib.import_module("torchattack").AttackModel
            model = wrapper(name, model, nn.Identity(), nn.Identity())
        return super()._create_attack(model, keywords, is_targeted)


LIBRARY_LOOPS = {"torchattacks": TorchattacksLoop, "torchattack": TorchattackLoop}


def create_loop(definition: Any, code_digest: str = "") -> ForeignLoop:
    """Return the loop that calls `definition`, a function or a class, by its convention."""
    cls = definition if isinstance(definition, type) else type(definition)
    library = find_library(cls)
    if issubclass(cls, BaseAttack):
        raise ConfigError(
            f"{cls.__name__} is built from a name or from parts: pass those, with its settings."
        )
    if not callable(definition) or (library and cls is not definition):
        raise ConfigError(f"An attack must be a function or a class, not a {cls.__name__} object.")
    if library:
        return LIBRARY_LOOPS[library](definition, f"{describe_library(library)} {code_digest}")
    if cls is not definition:
        return ForeignLoop(definition, code_digest)
    if not any("__call__" in vars(base) for base in cls.__mro__):
        raise ConfigError(f"The attack class {cls.__name__} must define __call__. {PART_HINT}")
    takes_model = list(inspect.signature(cls).parameters)[:1] == ["model"]
    return (ModelClassLoop if takes_model else SettingsClassLoop)(cls, code_digest)


def _call_function(function: Any, inputs: LoopInput, settings: Mapping[str, Any]) -> Any:
    keywords = {**settings, **({} if inputs.targets is None else {"targets": inputs.targets})}
    return function(inputs.model, inputs.images, inputs.labels, inputs.eps, **keywords)


def _remove_first_parameter(signature: inspect.Signature) -> inspect.Signature:
    return inspect.Signature(list(signature.parameters.values())[1:])
