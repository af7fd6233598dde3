"""A cell: one attack on one source, keyed by its content."""

import re
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from attacks.acceleration.optimize import resolve_bf16
from attacks.algorithms.iterative import Attack
from attacks.base import BaseAttack
from attacks.core.chunks import get_max_chunk_size
from attacks.core.images import Size
from bench.common.type_id import get_type_id
from bench.models.classifier import Classifier
from bench.storage.files import compute_content_key

# Increment when unchanged settings produce different pixels, as when a part's default changes.
CACHE_VERSION = 1
# The same for the built-in random draws. Attacks without them keep their keys.
DRAW_VERSION = 2


@dataclass(frozen=True)
class Cell[AttackType: BaseAttack]:
    """An attack on a source model. `key` identifies its images in the store."""

    source: Classifier
    name: str  # The attack's label.
    attack: AttackType
    key: str
    chunk_size: int  # Images per forward pass, at the size of the run's first image.
    sweep: str = ""  # The values of the swept settings, as "eps=8/255 svd_beta=0.3".

    @property
    def svd(self) -> bool:
        return self.attack.fusion is not None

    @property
    def svd_layer(self) -> str:
        if not self.attack.fusion:
            return ""
        return re.sub(r"(^|(?<=\+))network\.", "", self.attack.fusion.layer)

    @property
    def feature_layer(self) -> str:
        return (getattr(self.attack, "feature_layer", None) or "").removeprefix("network.")

    @property
    def batch_size(self) -> int:
        return self.attack.get_batch_size(self.chunk_size)

    @property
    def title(self) -> str:
        return f"{self.source.name} {self.name}{' svd' if self.svd else ''} {self.sweep}".rstrip()


def plan_cell[AttackType: BaseAttack](
    source: Classifier,
    name: str,
    attack: AttackType,
    image_size: Size,
    device: torch.device,
    partners: Any,
) -> Cell[AttackType]:
    """Return the cell of `attack` on `source`, labeled `name`.

    Args:
        image_size: With `device`, determines the chunk size.
        device: Determines what precision=auto selects, which is part of the key.
        partners: JSON data that identifies the run's images and labels. It is part of the key
            only for attacks that mix in other images, such as Admix.
    """
    attack = replace(attack, input_size=source.input_size)
    bf16 = resolve_bf16(source, attack.precision, device)
    # These change no result beyond rounding, and the resolved precision is keyed separately.
    settings = serialize_component(replace(attack, precision="auto", chunk_size=None), False)
    settings.pop("compile", None)
    if isinstance(attack, Attack):  # Its fitted settings determine the result.
        settings.pop("max_gradients", None)
    content = {
        "algorithm": CACHE_VERSION,
        "source": source.key,
        "attack": settings,
        "bf16": bf16,
    }
    if attack.precision == "int8":  # Absent otherwise, so that stored keys stay valid.
        content["int8"] = True
    if attack.is_random:
        content["draws"] = DRAW_VERSION
    if attack.needs_partners:
        content["partners"] = compute_content_key(partners)
    chunk_size = attack.chunk_size or get_max_chunk_size(
        device, bf16, image_size, attack.input_size
    )
    return Cell(source, name, attack, compute_content_key(content), chunk_size)


def serialize_component(component: Any, include_defaults: bool = True) -> Any:
    """Return the type and settings of `component` as JSON data.

    Cache keys set `include_defaults=False`, so that adding a setting changes no key.
    """
    if isinstance(component, tuple | list):
        return [serialize_component(item, include_defaults) for item in component]
    if isinstance(component, dict):
        items = component.items()
        return {str(key): serialize_component(value, include_defaults) for key, value in items}
    if isinstance(component, float) and component.is_integer():
        return int(component)
    if isinstance(component, str | int | float | None):
        return component
    if not is_dataclass(component):
        return repr(component)
    code = {"code": component.code_digest} if hasattr(component, "code_digest") else {}
    return {"type": get_type_id(component), **code} | {
        field.name: serialize_component(getattr(component, field.name), include_defaults)
        for field in fields(component)
        if field.init
        and (
            (include_defaults and field.compare)
            or field.default is MISSING
            or getattr(component, field.name) != field.default
        )
    }
