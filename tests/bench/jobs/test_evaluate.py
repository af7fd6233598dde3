"""`evaluate`, on uniformly gray images and a threshold, whose robust accuracy has a closed form."""

import inspect
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn

import spillover
from attacks import Evaluator
from attacks.core.rng import RandomStream
from bench.cli.main import main
from bench.results.expectations import ExpectationChecker
from bench.results.records import EvaluationRecord
from bench.results.runs import RunRecord
from bench.results.studies import build_evaluation_study
from defenses.builder import build_defence
from defenses.constants import ABSTAIN
from defenses.inputs.base import Defence
from tests.helpers import batch, seeded

SIDE = 8
GRAY_VALUES = np.array([20, 30, 40, 84, 85, 90, 95, 100, 110, 120], np.uint8)  # All of class 0.
THRESHOLD = 100.5


class Threshold(nn.Module):
    """Predicts class 1 if the mean pixel exceeds THRESHOLD / 255."""

    def __init__(self, channel_count=3):
        super().__init__()
        self.conv = nn.Conv2d(channel_count, 1, SIDE)
        nn.init.constant_(self.conv.weight, 1 / self.conv.weight.numel())
        nn.init.constant_(self.conv.bias, -THRESHOLD / 255)

    def forward(self, x):
        score = self.conv(x).flatten(1)
        return torch.cat([-score, score], 1)


class HighFrequency(Threshold):
    def forward(self, x):
        return super().forward(x + 1e-3 * torch.sin(1e5 * x))


class Rounding(Threshold):
    def forward(self, x):
        return super().forward((255 * x).round() / 255)


class Saturated(Threshold):
    def forward(self, x):
        return 1e6 * super().forward(x)


def create_linear_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 3))


def classify_with_numpy(pixels):
    score = pixels.numpy().mean((1, 2, 3)) - THRESHOLD / 255
    return torch.from_numpy(np.stack([-score, score], 1))


@dataclass(frozen=True)
class AbstainNearThreshold(Defence):
    """Abstains on the gray values from 97.5 to 107.5."""

    is_random = False

    def classify(self, pixels, streams, models):
        is_near = (255 * pixels.mean((1, 2, 3)) - 102.5).abs() < 5
        return models[0](pixels).argmax(1).masked_fill(is_near, ABSTAIN).tolist()


def create_data(repeat_count=1):
    images = np.tile(GRAY_VALUES, repeat_count)[:, None, None] * np.ones((SIDE, SIDE), np.uint8)
    return images, np.zeros(len(images), int)


def compute_robust_accuracy(shift):
    """Return the accuracy in % if every pixel rises by `shift` / 255."""
    return 100 * np.mean(GRAY_VALUES + float(shift) < THRESHOLD)


def check_stored_run(result, **entry):
    """Return the row of the expectation `entry`, as `report` decides it from the run directory."""
    (row,) = ExpectationChecker([entry]).check(spillover.load_run(result).studies).rows
    return row


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """A function that runs the job. Its attribute `image_count` counts the attacked images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attacks.evaluation.fast.QUERY_COUNT", 200)  # Enough for these models.
    run_evaluator = Evaluator.run

    def count_images(evaluator, model, images, *arguments):
        run_job.image_count += len(images)
        return run_evaluator(evaluator, model, images, *arguments)

    def run_job(**settings):
        run_job.image_count = 0
        defaults = {"model": Threshold(), "data": create_data(), "eps": "16/255", "out": "run"}
        return spillover.run_evaluate(progress=False, **{"wandb": "disabled"} | defaults | settings)

    monkeypatch.setattr(Evaluator, "run", count_images)
    return run_job


def test_evaluate_curve_matches_closed_form(evaluate):
    shifts = [0, 0.7, 8, 15.7]
    result = evaluate(eps=[shift / 255 for shift in reversed(shifts)])
    results = result.results
    assert results["eps"].tolist() == [shift / 255 for shift in shifts]
    assert results["robust_accuracy"].tolist() == list(map(compute_robust_accuracy, shifts))
    assert results["robust_accuracy_8bit"].tolist() == [
        compute_robust_accuracy(int(shift)) for shift in shifts
    ]
    assert (results["clean_accuracy"] == 80).all()
    assert (results["flags"] == "").all()
    low, high = binomtest(4, 10).proportion_ci(method="wilson")
    last = results.iloc[-1]
    assert (last.robust_accuracy_low, last.robust_accuracy_high) == pytest.approx(
        (100 * low, 100 * high)
    )
    assert last.forward_passes > last.gradients > 0

    successes = result.records[result.records["file"] != ""]
    assert len(successes) == 1 + 2 + 4
    for record in successes.itertuples():
        image = np.load((result.directory / record.file).with_suffix(".npy"))
        distance = np.abs(image - GRAY_VALUES[int(record.image[:5])] / 255).max()
        assert 255 * image.mean() > THRESHOLD
        assert record.distance == pytest.approx(distance, abs=1e-6)
        assert distance < record.eps + 1e-6
    assert (result.directory / "sweep-eps.png").read_bytes().startswith(b"\x89PNG")
    lines = str(result).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100

    assert str(spillover.load_run("run")) == str(result)
    report = spillover.run_report(result)
    assert report.evaluation.drop(columns="study").equals(results)
    page = (report.directory / "report.html").read_text()
    assert "Robust accuracy against budget" in page
    assert "fools python:Threshold" in page


@pytest.mark.parametrize("channel_count", [1, 3])
def test_evaluate_l2_budget_covers_only_the_models_channels(evaluate, channel_count):
    result = evaluate(model=Threshold(channel_count), norm="l2", eps=0.5)
    shift = 255 * 0.5 / np.sqrt(channel_count * SIDE**2)
    assert result.results["robust_accuracy"].item() == compute_robust_accuracy(shift)


def test_evaluate_computes_only_missing_results(evaluate):
    images, _ = batch(8, (SIDE, SIDE))
    settings = {"model": seeded(create_linear_model), "data": images, "eps": ["1/255", "60/255"]}
    evaluate(**settings, limit=5, batch_size=2)
    resumed = evaluate(**settings).records
    assert evaluate.image_count == 3
    assert evaluate(**settings).records.equals(resumed)
    assert evaluate.image_count == 0

    fresh = evaluate(**settings, out="fresh")
    columns = ["adversarial_prediction", "fooled_8bit", "attack", "forward_passes", "gradients"]
    assert fresh.records[columns].equals(resumed[columns])
    assert fresh.results["clean_accuracy"].isna().all()
    (fresh.directory / max(fresh.records["file"])).write_bytes(b"damaged")
    evaluate(**settings, out="fresh")
    assert evaluate.image_count == 1
    evaluate(**settings, out="fresh", seed=1, limit=2)
    assert evaluate.image_count == 2


def test_evaluate_on_two_ranks_matches_closed_form(evaluate, tmp_path):
    (tmp_path / "net.py").write_text(
        f"import torch\nfrom torch import nn\n{SIDE=}\n{THRESHOLD=}\n{inspect.getsource(Threshold)}"
    )
    (tmp_path / "data").mkdir()
    images, labels = create_data()
    np.savez("data/gray.npz", images=images, labels=labels)
    result = evaluate(model="net.py:Threshold", data="data/gray.npz", devices=2)
    assert result.records["adversarial_prediction"].tolist() == [0] * 4 + [1] * 6
    assert len(list(result.directory.glob("store/evaluated/*/*.json"))) == 2  # A batch per rank.


def test_evaluate_logs_step_per_budget_to_wandb(evaluate, monkeypatch):
    runs = []
    monkeypatch.setattr("bench.jobs.common.log_runs", lambda _, __, logged: runs.extend(logged))
    evaluate(eps=["0", "16/255"])
    model_run, summary_run = runs
    assert [step["robust_accuracy"] for step in model_run.steps] == [80, 40]
    assert summary_run.steps[0]["robust_accuracy"] == 60


def test_evaluate_expectations_select_model_and_eps(evaluate):
    def get_outcome(**entry):
        models = [{"model": Threshold(), "name": name} for name in ("a", "b")]
        expect = {"figure": "robust_accuracy", **entry}
        return evaluate(model=models, eps=["2/255", "64/255"], expect=expect).outcome

    # Wilson's interval is 39.7 to 89.2 for 7 of 10, and 5.7 to 51.0 for 2 of 10.
    assert get_outcome(at_least=39, eps=2 / 255, model="b") == "pass"
    assert get_outcome(at_least=39) == "too few samples"
    assert get_outcome(at_least=52) == "fail"
    assert get_outcome(at_least="run", margin=20) == "pass"
    with pytest.raises(spillover.ConfigError, match="Valid values of eps: 2/255, 64/255"):
        get_outcome(at_least=39, eps="8/255")


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (HighFrequency(), "high-frequency-gradient"),
        (Rounding(), "zero-gradient"),
        (Saturated(), "saturated-logits"),
        (classify_with_numpy, "no-gradient"),
        ({"model": Threshold(), "defence": "jpeg"}, "approximated-defence"),
    ],
)
def test_evaluate_breaks_masked_model_and_passes_no_unproven_bound(evaluate, model, flag):
    expect = {"figure": "robust_accuracy", "at_least": 15, "at_most": 95}
    result = evaluate(model=model, eps="12/255", expect=expect)
    assert result.results["robust_accuracy"].item() == compute_robust_accuracy(12)
    assert f"{flag}: the " in str(result)
    assert result.expectations["verdict"].tolist() == ["pass", "unreliable gradient"]
    flags = result.results["flags"].item().split()
    row = check_stored_run(result, figure="robust_accuracy", at_least=15, accept=flags)
    assert row.verdict == "pass"


@pytest.mark.parametrize(
    ("flagged_survivor_count", "flagged_success_count", "outcome"),
    [
        (1, 0, "pass"),
        (10, 0, "unreliable gradient"),
        (0, 10, "pass"),
        (0, 30, "unreliable gradient"),
    ],
)
def test_lower_bound_on_robust_accuracy_counts_flagged_survivors_as_broken(
    flagged_survivor_count, flagged_success_count, outcome
):
    # 60 of 100 images survive, so Wilson's interval starts at 50.2.
    flagged = range(60 - flagged_survivor_count, 60 + flagged_success_count)
    records = [
        EvaluationRecord(
            "m",
            "linf",
            0.1,
            "fast",
            str(index),
            0,
            True,
            0,
            int(index >= 60),
            flags="zero-gradient" * (index in flagged),
        )
        for index in range(100)
    ]
    study = build_evaluation_study(RunRecord(None, "evaluate", {}, records, []))
    checker = ExpectationChecker([{"figure": "robust_accuracy", "at_least": 45}])
    assert checker.check([study]).overall == outcome


def test_evaluate_transfers_from_sources_to_model_without_gradient(evaluate):
    result = evaluate(model=classify_with_numpy, sources=Threshold())
    assert result.results["robust_accuracy"].item() == compute_robust_accuracy(16)
    assert "transfer-0" in result.results["attacks"].item()
    assert "by transfer from python:Threshold" in str(result)
    with pytest.raises(spillover.ConfigError, match="must have the 2 classes"):
        evaluate(model=classify_with_numpy, sources=create_linear_model())


def test_evaluate_counts_abstentions_apart(evaluate):
    model = {"model": Threshold(), "defence": AbstainNearThreshold}
    result = evaluate(model=model, eps="11/255")
    # 90 and 95 can only reach an abstention. 100 abstains when clean, and can reach a wrong class.
    assert result.records["adversarial_prediction"].tolist() == [0] * 5 + [ABSTAIN] * 2 + [1] * 3
    row = result.results.iloc[0]
    rates = row.clean_abstention_rate, row.robust_accuracy, row.abstention_rate, row.success_rate
    assert rates == (10, 50, 20, 30)
    assert "ignored-defence" in row["flags"]
    unlabeled = evaluate(model=model, eps="11/255", data=create_data()[0], limit=8)
    assert unlabeled.results["clean_abstention_rate"].item() == 12.5


def test_evaluate_success_on_random_defence_is_the_real_victims(evaluate):
    model = {"model": Threshold(), "defence": {"name": "rs", "sigma": 0.02, "copies": 20}}
    images, labels = create_data()
    result = evaluate(model=model, data=(images[[2, 5]], labels[:2]))
    assert result.records["adversarial_prediction"].tolist() == [0, 1]
    assert "randomized" in result.results["flags"].item()


@pytest.mark.parametrize("name", ["jpeg", "rp", "rs"])
def test_approximate_logits_have_gradient_of_backbone(name):
    def backbone(pixels):
        return torch.stack([pixels.sum((1, 2, 3)), -pixels.sum((1, 2, 3))], 1)

    backbone.input_size = None
    pixels = batch(2, (32, 32), torch.float32)[0].requires_grad_()
    streams = [RandomStream((seed,)) for seed in range(2)]
    logits = build_defence(name).approximate_logits(pixels, streams, [backbone])
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), pixels)
    assert gradient.min() == 1  # Enlarging repeats some pixels.
    assert (logits != backbone(pixels)).all()


@pytest.mark.parametrize(
    ("job", "model", "flag"),
    [
        ("transfer", HighFrequency(), "high-frequency-gradient"),
        ("transfer", Rounding(), "zero-gradient"),
        ("transfer", Saturated(), "saturated-logits"),
        ("score", HighFrequency(), "high-frequency-gradient"),
    ],
)
def test_white_box_expectation_on_masked_model_names_cause(tmp_path, job, model, flag):
    data = create_data(4)
    settings = {"sources": model, "attacks": "pgd", "svd": False}
    if job == "score":
        settings = {"source": model, "adversarial": data[0]}
    run_job = getattr(spillover, f"run_{job}")
    result = run_job(data=data, victims=model, wandb="disabled", out=tmp_path, **settings)
    assert flag in str(result)
    for bound in ({"at_most": 90}, {"at_least": 0}):
        row = check_stored_run(result, figure="success_rate", **bound)
        assert row.verdict == "unreliable gradient"
        assert flag in row.flags
    assert check_stored_run(result, figure="clean_accuracy", at_least=50).verdict == "pass"


def test_report_of_run_without_gradient_test_passes_no_white_box_upper_bound(work):
    work.run("victims=nets.py:source")
    expect = "expect={figure: success_rate, at_most: 90}"
    assert main(["report", "run", expect]) == 0
    manifest = json.loads((work.out / "run.json").read_text())
    del manifest["gradient_flags"], manifest["check"]  # As in release 0.6.0.
    (work.out / "run.json").write_text(json.dumps(manifest))
    assert main(["report", "run", expect]) == 4
    assert "unchecked-gradient: " in work.capsys.readouterr().out


def test_detect_expectation_on_masked_model_names_cause(tmp_path):
    images = np.random.default_rng(0).integers(60, 100, (40, SIDE, SIDE), np.uint8)
    splits = {"train": (images[:10], [0] * 10), "test": (images[10:], [0] * 30)}
    result = spillover.run_detect(
        classifier=HighFrequency(),
        data=splits,
        attacks="pgd",
        steps=2,
        detectors=[],
        expect={"figure": "success_rate", "at_most": 50},
        wandb="disabled",
        out=tmp_path,
    )
    assert result.outcome == "unreliable gradient"
    assert result.expectations["flags"].item() == "high-frequency-gradient"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["norm=l2"], "needs an eps"),
        (["eps=8"], "did you mean 8/255"),
        (["protocol=quick"], "fast, standard, rand"),
        (["model=[a,a]"], "model has a twice"),
        (["expect={figure: robust_accuracy, at_least: 5, accept: zero_gradient}"], "zero-gradient"),
        ([f"eps={','.join(f'{n}/255' for n in range(101))}"], "over the limit of 100"),
    ],
)
def test_evaluate_rejects_invalid_setting(tmp_path, capsys, arguments, message):
    assert main(["evaluate", f"out={tmp_path}/run", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
