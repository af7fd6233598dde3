"""Cells of different precisions are stored separately."""

import attacks
from attacks.core.device import PRECISIONS
from bench.pipeline.cells import plan_cell
from tests.compatibility.golden_values import CPU, IMAGE_SIZE, build_classifier


def test_plan_cell_key_depends_on_resolved_precision():
    keys = {
        precision: plan_cell(
            build_classifier(),
            "fgsm",
            attacks.build("fgsm", precision=precision),
            IMAGE_SIZE,
            CPU,
            [],
        ).key
        for precision in PRECISIONS
    }
    assert keys.pop("auto") == keys["fp32"]
    assert len(set(keys.values())) == len(keys)
