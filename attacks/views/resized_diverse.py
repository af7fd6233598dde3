"""The input diversity of targeted attacks."""

from dataclasses import dataclass

from attacks.views.geometric import NearestDiverse


@dataclass(frozen=True)
class ResizedDiverse(NearestDiverse):
    """RDI (Zou et al. 2020), as in FTM's release: at every step, enlarge, pad with zeros and
    resize back, by nearest-neighbor interpolation."""

    type_id = "ResizedDiverse"
    padding_value = 0.0

    probability: float = 1.0
    rate: float = 340 / 299
