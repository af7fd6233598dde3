"""Synthetic transfer records and runs."""

import itertools
from dataclasses import fields, replace
from pathlib import Path

import attacks
from bench.config.sweeps import format_sweep_point
from bench.pipeline.cells import serialize_component
from bench.results.records import TransferRecord
from bench.results.runs import RunRecord

WHITE_BOX_VICTIM = "source"


def build_records(svd, victim, clean, adversarial, **columns):
    """Return a record of label 0 for each digit of the predictions `clean` and `adversarial`."""
    defaults = {
        field.name: field.type() if isinstance(field.type, type) else None
        for field in fields(TransferRecord)
    }
    columns |= {"svd": svd, "victim": victim, "white_box": victim == WHITE_BOX_VICTIM}
    template = TransferRecord(**defaults | columns | {"labelled": True})
    return [
        replace(template, image=str(index), clean_prediction=int(a), adversarial_prediction=int(b))
        for index, (a, b) in enumerate(zip(clean, adversarial, strict=True))
    ]


def build_run(attack_names, predict=lambda name, attack: "01", **axes):
    """Return a finished transfer run with one cell per attack and sweep point. `predict` returns
    a cell's adversarial predictions."""
    cells, records = [], []
    for name, *values in itertools.product(attack_names, *axes.values()):
        settings = dict(zip(axes, values, strict=True))
        sweep = format_sweep_point(
            {axis: value for axis, value in settings.items() if len(axes[axis]) > 1}
        )
        attack = attacks.build(name, **settings)
        columns = {"source": "source", "attack": name, "sweep": sweep}
        cells.append(columns | {"settings": serialize_component(attack)})
        predictions = predict(name, attack)
        columns |= {"gradients": attack.gradients}
        records += build_records(
            bool(attack.svd), "a", "0" * len(predictions), predictions, **columns
        )
    manifest = {"models": [{"name": "source", "key": "key"}], "cells": cells, "caveats": {}}
    return RunRecord(Path("run"), "transfer", manifest, records, [])
