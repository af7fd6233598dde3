"""The rows of a screening run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScreenRow:
    """The screening result of one image."""

    image: str
    prediction: int
    score: float
    threshold: float
    flagged: bool
    label: str
