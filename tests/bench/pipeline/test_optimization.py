"""A grid optimizes each model once, and holds the copies of one source at a time."""

import gc
import weakref

from attacks.surrogates import surrogate
from bench.models import predictor


def record_optimizations(monkeypatch, module):
    """Return a list that gets, for each optimization, the number of earlier copies still alive."""
    optimize_model, copies, live_counts = module.optimize_model, [], []

    def optimize_and_record(*arguments, **keywords):
        live_counts.append(sum(copy() is not None for copy in copies))
        copies.append(weakref.ref(optimized := optimize_model(*arguments, **keywords)))
        return optimized

    monkeypatch.setattr(module, "optimize_model", optimize_and_record)
    return live_counts


def test_grid_optimizes_each_source_and_victim_once(work, monkeypatch):
    monkeypatch.setattr(predictor, "MIN_IMAGES_TO_OPTIMIZE", 11)  # More than the clean images.
    sources, victims = (record_optimizations(monkeypatch, item) for item in (surrogate, predictor))
    gc.disable()  # A copy in a reference cycle would stay on the GPU for an arbitrary time.
    try:
        rows = work.run(
            "sources=[nets.py:source,nets.py:victim]",
            "attacks=[i-fgsm,mi-fgsm]",
            "eps=[1/255,2/255]",
        )
    finally:
        gc.enable()
    assert len(rows) == 8
    assert (sources, victims) == ([0, 0], [0])
