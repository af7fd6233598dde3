"""The optimized copies of one model, which attacks can share."""

from collections.abc import Callable

from torch import nn

from attacks.core.modules import ModelSnapshot
from attacks.surrogates.surrogate import Surrogate


class SurrogateCache:
    """The surrogates of the model that was last attacked, by the settings that they depend on."""

    def __init__(self) -> None:
        self._snapshot: ModelSnapshot | None = None
        self._surrogates: dict[str, list[Surrogate]] = {}

    def get_or_build(
        self, model: nn.Module, key: str, build: Callable[[], list[Surrogate]]
    ) -> list[Surrogate]:
        """Return the surrogates under `key`, or `build` them if they are missing or `model` has
        changed."""
        if self._snapshot is None or self._snapshot.differs_from(model):
            self._snapshot, self._surrogates = None, {}  # Free the old copies first.
        if key not in self._surrogates:
            self._surrogates[key] = build()
            self._snapshot = ModelSnapshot(model)
        return self._surrogates[key]
