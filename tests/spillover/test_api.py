"""The Python API: in-memory inputs, results, errors and side effects."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import attacks
import spillover
from bench.cli.main import main
from tests.helpers import Net, batch, save_tiny_timm_model, seeded

GRAY_LEVELS = [20, 30, 40, 84, 85, 90, 95, 100, 110, 120]
IMAGES = torch.tensor(GRAY_LEVELS, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
LABELS = torch.zeros(10, dtype=torch.long)
QUIET = {"wandb": "disabled", "progress": False}


class Threshold(nn.Module):
    """Predicts class 1 above a gray level. At 100.5, 16 levels fool it on 6 of `IMAGES`."""

    def __init__(self, level):
        super().__init__()
        self.level = nn.Parameter(torch.tensor(level / 255))

    def forward(self, x):
        score = x.mean((1, 2, 3)) - self.level
        return torch.stack([-score, score], 1)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_transfer(**settings):
    defaults = {"data": (IMAGES, LABELS), "sources": Threshold(120.5), "victims": Threshold(100.5)}
    return spillover.run_transfer(**defaults | {"svd": False, "steps": 2} | QUIET | settings)


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES / 255, LABELS),
        [IMAGES, LABELS],
        (IMAGES.permute(0, 2, 3, 1).numpy(), [0] * 10),
        TensorDataset(IMAGES[:, :1], LABELS),
        [(Image.new("L", (16, 16), level), 0) for level in GRAY_LEVELS],
    ],
    ids=["floats", "loader-batch", "channels-last", "dataset", "pil"],
)
def test_run_transfer_on_in_memory_data_gives_closed_form_rates(data):
    (row,) = run_transfer(data=data).results.itertuples()
    assert (row.clean_accuracy, row.success_rate, row.success_rate_correct) == (80, 60, 50)


def test_run_transfer_runs_search_attacks_without_svd():
    names = ["apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square"]
    results = run_transfer(attacks=names, sources=Threshold(100.5), steps=20).results
    assert results["attack"].tolist() == names
    assert results["success_rate"].tolist() == [60] * 5


def test_result_tables_equal_csv_files_and_load_run(capfd):
    result = run_transfer(eps=[8 / 255, "16/255"], out=Path("mine"))
    assert capfd.readouterr() == ("", "")
    expected = pd.read_csv("mine/results.csv", na_values="n/a", keep_default_na=False)
    assert result.results.columns.tolist() == expected.columns.tolist()
    assert result.results["success_rate"].tolist() == expected["success_rate"].tolist() == [40, 60]
    loaded = spillover.load_run("mine")
    assert type(loaded) is spillover.TransferResult
    pd.testing.assert_frame_equal(loaded.records, result.records)
    assert result.records["target"].dtype == "Int64"
    assert "60.0 [" in str(loaded)


def test_result_html_has_table_and_example_images_and_escapes_names():
    html = run_transfer(victims={"model": Threshold(100.5), "name": "<b>"})._repr_html_()
    assert "<table>" in html
    assert "data:image/png;base64," in html
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


def test_run_transfer_does_not_modify_model_or_data():
    model, images = seeded(Net).double().train(), batch(4, (16, 16))[0]
    state, original_images = copy.deepcopy(model.state_dict()), images.clone()

    def predict(pixels):
        return model(pixels.double()).float()

    result = run_transfer(data=images, sources=model, victims=[model, predict], svd=True)
    assert result.results["white_box"].tolist() == [True, True]
    assert result.results["success_rate"].nunique() == 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert torch.equal(images, original_images)


def test_stored_results_are_reused_until_code_or_captured_value_changes():
    level = 100.5

    def victim(pixels):
        score = pixels.mean((1, 2, 3)) - level / 255
        return torch.stack([-score, score], 1)

    first = run_transfer(victims=victim)
    pd.testing.assert_frame_equal(run_transfer(victims=victim).records, first.records)
    level = 35.5
    assert run_transfer(victims=victim).results["clean_accuracy"].tolist() == [20]

    class Inverted(Threshold):
        def forward(self, x):
            return -super().forward(x)

    Inverted.__qualname__ = Inverted.__name__ = "Threshold"  # As when a notebook cell is edited.
    run_transfer()
    assert run_transfer(victims=Inverted(100.5)).results["clean_accuracy"].tolist() == [20]


def test_component_class_is_accepted_as_object():
    @dataclass(frozen=True)
    class Reversed(attacks.Objective):
        def __call__(self, logits, labels):
            return logits.gather(1, labels[:, None])[:, 0]

    result = run_transfer(attacks=[{"name": "helpful", "parts": [Reversed, "i-fgsm"]}])
    assert result.results["success_rate"].tolist() == [10]
    assert "code_digest" not in vars(Reversed)


def test_failed_expectation_is_an_outcome():
    result = run_transfer(expect={"figure": "success_rate", "at_most": 5})
    assert (result.outcome, result.expectations["value"].tolist()) == ("fail", [60])


def test_run_score_and_run_report_accept_arrays_and_results():
    settings = {"data": (IMAGES, LABELS), "victims": Threshold(100.5)}
    scored = spillover.run_score(adversarial=IMAGES + 20, **settings, **QUIET)
    assert scored.results["success_rate"].tolist() == [60]
    assert scored.audit["linf_levels"].tolist() == [20] * 10
    report = spillover.run_report(scored, run_transfer())
    assert report.transfer["success_rate"].tolist() == [60] * 4


def test_train_detect_and_screen_run_on_arrays():
    generator, labels = np.random.default_rng(0), np.arange(400) % 2
    images = generator.normal(110 + 20 * labels[:, None, None, None], 12, (400, 16, 16, 3))
    data = images.clip(0, 255).astype(np.uint8), labels
    recipe = {
        "model": save_tiny_timm_model(Path("tiny")),
        "epochs": 4,
        "batch_size": 32,
        "lr": 0.01,
    }
    trained = spillover.run_train(data=data, **recipe, **QUIET)
    assert trained.results["test_accuracy"].iloc[-1] > 90
    pd.testing.assert_frame_equal(spillover.load_run(trained).results, trained.results)
    settings = {"attacks": ["fgsm", "apgd-ce"], "eps": 0.1, "detectors": "knn", "adaptive_limit": 0}
    detected = spillover.run_detect(data=data, classifier=trained, **settings, **QUIET)
    assert detected.attacks["clean_accuracy"][0] == trained.results["test_accuracy"].iloc[-1]
    screened = spillover.run_screen(detector=detected, data=data[0][:3], progress=False)
    assert screened.results["prediction"].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"stpes": 3}, spillover.ConfigError, "Did you mean steps"),
        ({"eps": 16}, spillover.ConfigError, "16/255"),
        ({"attacks": "mifgsm"}, spillover.ConfigError, "mi-fgsm"),
        ({"devices": 2}, spillover.ConfigError, "python:data"),
        ({"data": (IMAGES - 100.0, LABELS)}, spillover.DataError, r"\[0, 1\]"),
        ({"data": (IMAGES, LABELS[:3])}, spillover.DataError, "same length"),
        ({"data": "absent"}, spillover.DataError, "absent"),
    ],
)
def test_invalid_input_raises_typed_error(settings, error, message):
    with pytest.raises(error, match=message):
        run_transfer(**settings)


def test_load_run_raises_corrupt_run_error_on_edited_records():
    records = run_transfer().directory / "records.csv"
    records.write_bytes(records.read_bytes()[:-5])
    with pytest.raises(spillover.CorruptRunError, match=r"records\.csv"):
        spillover.load_run("runs/transfer")


def test_command_keeps_traceback_of_other_value_errors(monkeypatch):
    monkeypatch.setattr("bench.jobs.report.run_report", lambda config: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        main(["report"])
