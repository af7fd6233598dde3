"""A classifier and its detector, applied to new images."""

from bench.models.screen import Screen, Verdict
from bench.models.screen_fitting import fit_detector

__all__ = ["Screen", "Verdict", "fit_detector"]
