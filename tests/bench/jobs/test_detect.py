"""`spillover detect`: its metrics are recomputed independently from its files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.functional import to_tensor

from bench.config.loader import list_presets, load_config
from bench.config.schema import DetectConfig, TrainConfig
from bench.jobs.detect import plan
from bench.jobs.detect.dataset import permute_perturbation
from bench.models.loading import load_classifier
from bench.models.spec import parse_model
from bench.results.intervals import estimate_auc
from bench.screen import Screen
from defenses.registry import DETECTOR_CLASSES
from tests.helpers import read_csv

FIXTURE_SETTINGS = ("classifier=classifier", "precision=fp32", "top_k=[1,2]", "costs=[9,0,0,9,0,0]")
FIXTURE_SETTINGS += ("adaptive_steps=25",)
NON_ADAPTIVE_SETTINGS = (*FIXTURE_SETTINGS, "adaptive_limit=0")


def read_rows(run, name, **filters):
    return [row for row in read_csv(Path(run, f"{name}.csv")) if filters.items() <= row.items()]


def get_floats(records, column):
    return np.array([float(record[column]) for record in records])


def select_correct(records):
    return [record for record in records if record["clean_prediction"] == record["label"]]


def select_fooled(records):
    return [
        record
        for record in select_correct(records)
        if record["adversarial_prediction"] != record["label"]
    ]


@pytest.mark.parametrize("detector", DETECTOR_CLASSES)
def test_default_protocol_metrics_match_records(trained, detector):
    run, filters = trained / "detect", {"detector": detector, "attack": "pgd"}
    (result,), test = (
        read_rows(run, "results", **filters),
        read_rows(run, "records", **filters, split="test"),
    )
    calibration = select_correct(read_rows(run, "records", **filters, split="calibration"))
    clean, attacked, noisy = (
        get_floats(select_fooled(test), f"{category}_score")
        for category in ("clean", "adversarial", "noise")
    )
    ground_truth = np.arange(2 * len(clean)) >= len(clean)
    assert 19 <= len(calibration) < 39  # The 5% threshold is then the maximum score.
    threshold = get_floats(calibration, "clean_score").max()
    accepted = get_floats(select_correct(test), "clean_score") <= threshold
    expected = {
        "pairs": len(clean),
        "auc": 100 * roc_auc_score(ground_truth, np.append(clean, attacked)),
        "noise_auc": 100 * roc_auc_score(ground_truth, np.append(clean, noisy)),
        "tpr_at_5_fpr": 100 * (attacked > threshold).mean(),
        "false_alarms_at_5": 100 * (~accepted).mean(),
        "clean_accuracy_after_rejection": 100 * accepted.sum() / len(test),
    }
    assert len(clean) > 30
    assert {name: float(result[name]) for name in expected} == pytest.approx(expected, abs=1e-5)


def test_paper_protocol_metrics_match_records(trained):
    run, filters = trained / "detect", {"detector": "forest", "attack": "fgsm"}
    test = read_rows(run, "records", **filters, split="test")
    adversarial = select_fooled(test)
    robust = [record for record in select_correct(test) if record not in adversarial]
    misclassified = [record for record in test if record not in select_correct(test)]
    assert adversarial and robust and misclassified
    a = (get_floats(robust, "clean_rank") <= 1).sum()
    b = (get_floats(misclassified, "clean_rank") > 1).sum()
    c = (get_floats(adversarial, "adversarial_rank") > 1).sum()
    (top_1,) = read_rows(run, "paper", **filters, top_k="1")
    assert float(top_1["auc"]) == pytest.approx(50 * (a / len(robust) + c / len(adversarial)))
    assert float(top_1["accuracy"]) == pytest.approx(100 * (a + b + c) / len(test))
    decisions = read_rows(run, "decisions", **filters)
    assert [sum(int(row[f"n_{category}"]) for category in "abcdef") for row in decisions] == [
        len(test)
    ] * 5
    # These costs count only clean images, so k is the minimum that accepts the calibration split.
    calibration = select_correct(read_rows(run, "records", **filters, split="calibration"))
    passed = [record for record in calibration if record not in select_fooled(calibration)]
    assert int(decisions[-1]["k"]) == np.ceil(get_floats(passed, "clean_rank").max())
    curve = get_floats(read_rows(run, "top_k", **filters), "clean_accuracy")
    assert curve[0] == pytest.approx(100 * (get_floats(test, "clean_label_rank") <= 1).mean())
    assert curve[0] > 70 and curve[-1] == 100


@pytest.mark.parametrize("attack", ["fgsm", "deepfool", "cw", "pgd"])
def test_stored_images_reproduce_predictions_at_any_batch_size(trained, attack):
    model = load_classifier(parse_model(str(trained / "classifier")))
    records = select_correct(read_rows(trained / "detect", "images", attack=attack))
    stored = torch.stack(
        [to_tensor(Image.open(trained / "detect" / record["file"])) for record in records]
    )
    clean = torch.stack(
        [to_tensor(Image.open(trained / "data/test" / record["image"])) for record in records]
    )
    for batch_size in (1, 5, 16):
        predictions = torch.cat([model(chunk).argmax(1) for chunk in stored.split(batch_size)])
        assert predictions.tolist() == get_floats(records, "adversarial_prediction").tolist()
    perturbation = (stored - clean).flatten(1)
    np.testing.assert_allclose(perturbation.norm(dim=1), get_floats(records, "l2"), atol=1e-5)
    if attack in ("fgsm", "pgd"):
        assert round(255 * perturbation.abs().max().item()) == {"fgsm": 1, "pgd": 7}[attack]
    else:
        assert len(select_fooled(records)) > 0.7 * len(records)


def test_detect_fits_no_weight_threshold_or_k_to_test_split(command):
    for record in read_rows("detect", "records", detector="lid", attack="pgd", split="test")[::2]:
        Path("data/test", record["image"]).unlink()
    command("detect", *NON_ADAPTIVE_SETTINGS, "detectors=[forest,lid]", "out=fewer")
    for detector, name, column in (
        ("forest", "results", "threshold_at_5"),
        ("lid", "results", "threshold_at_5"),
        ("forest", "decisions", "k"),
    ):
        old, new = (read_rows(run, name, detector=detector) for run in ("detect", "fewer"))
        np.testing.assert_allclose(get_floats(new, column), get_floats(old, column), rtol=0.02)


def test_detect_recomputes_only_missing_or_damaged_files(command):
    before = Path("detect/results.csv").read_text()
    output = command("detect", *FIXTURE_SETTINGS, "out=detect")
    assert "Fitting" not in output and "craft" not in output
    for pattern in ("detectors/lid_*", "store/outputs/*", "store/activations/*"):
        file = next(Path("detect").glob(pattern))
        file.write_bytes(file.read_bytes()[:-40])
    output = command("detect", *FIXTURE_SETTINGS, "out=detect")
    assert output.count("Fitting") == 1 and "craft" not in output
    assert Path("detect/results.csv").read_text() == before


def test_detect_excludes_test_duplicates_and_refits_on_changed_training_images(command):
    shutil.copy("data/test/red/red0.png", "data/train/red/copy.png")
    output = command("detect", *NON_ADAPTIVE_SETTINGS, "detectors=forest", "out=detect")
    assert "1 training image(s) are also test images" in output
    Path("data/train/red/red0.png").unlink()
    assert "Fitting forest to 119" in command(
        "detect", *NON_ADAPTIVE_SETTINGS, "detectors=forest", "out=detect"
    )


def test_detect_scores_victims_without_detectors(command):
    entries = "{model: classifier, name: duplicate}, {model: classifier, std: 0.26, name: rescaled}"
    victims = f"victims=[{entries}]"
    command("detect", *FIXTURE_SETTINGS, "detectors=[]", "attacks=deepfool", victims, "out=detect")
    source, duplicate, rescaled = read_rows("detect", "attacks")
    assert float(source["accuracy"]) == float(duplicate["accuracy"]) < float(rescaled["accuracy"])
    assert Path("detect/detector.json").exists()


def test_detect_handles_attack_without_successes(command):
    output = command(
        "detect", *NON_ADAPTIVE_SETTINGS, "attacks=fgsm", "eps=0", "detectors=[lid,forest]"
    )
    results = read_rows("runs/detect", "results")
    assert [(row["pairs"], row["auc"]) for row in results] == [("0", "n/a")] * 2
    assert "Not fitted" in output and "Few pairs" in output


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("detectors=[forrest]", "Did you mean forest"),
        ("detectors=[forest,forest]", "twice"),
        ("detectors=[{name: lid, kind: forest}]", "built-in"),
        ("attacks=[{name: cw, eps: 0.1}]", "no setting 'eps'"),
        ("costs=[1,2]", "six numbers"),
        ("top_k=0", "from 1"),
        ("limit=2", "Use more images"),
        ("label_offset=1", "label offset of -1"),
        ("classifier=runs/train", "spillover train"),
    ],
)
def test_detect_rejects_invalid_settings(command, argument, message):
    assert message in command("detect", *FIXTURE_SETTINGS, argument, status=2)


def test_build_attacks_uses_paper_settings_unless_overridden():
    def build_attacks(*arguments):
        return plan.build_attacks(load_config(DetectConfig, "detect", arguments))

    fgsm, deepfool, cw, pgd = build_attacks().values()
    assert (fgsm.eps, fgsm.steps, pgd.eps, pgd.effective_step_size, pgd.steps) == (
        0.007,
        1,
        0.03,
        0.004,
        40,
    )
    assert (deepfool.steps, deepfool.overshoot) == (50, 0.02)
    assert (cw.c, cw.kappa, cw.steps, cw.lr) == (1, 0, 50, 0.01)
    fgsm, deepfool, _, pgd = build_attacks("eps=16/255", "steps=5").values()
    assert (fgsm.eps, deepfool.steps) == (
        16 / 255,
        5,
    ) and pgd.effective_step_size * pgd.steps > pgd.eps


def test_detect_presets_use_outputs_of_train_presets():
    output_directories = {
        load_config(TrainConfig, "train", [name]).out for name in list_presets("train")
    }
    for name in list_presets("detect"):
        config = load_config(DetectConfig, "detect", [name])
        assert {config.classifier, *config.victims} <= output_directories
        assert plan.build_attacks(config)
        assert plan.build_detectors(config).keys() <= DETECTOR_CLASSES.keys()


def test_permute_perturbation_preserves_magnitudes():
    clean = torch.tensor([0, 255, 100]).byte().view(3, 1, 1).repeat(1, 9, 9)
    attacked = clean.clone()
    attacked[0, :4] = 7
    perturbation = permute_perturbation(clean, attacked, 0).int() - clean
    assert sorted(perturbation.abs().flatten().tolist()) == [0] * (243 - 36) + [7] * 36
    assert perturbation.any((1, 2)).all() and {-7, 7} <= set(perturbation[2].flatten().tolist())


@pytest.mark.parametrize(("pairs", "shift", "shared"), [(200, 1, 0), (200, 0.3, 3), (10, 1, 0)])
def test_estimate_auc_interval_covers_true_value(pairs, shift, shared):
    generator = np.random.default_rng(0)
    ground_truth = 100 * torch.special.ndtr(torch.tensor(shift / (2 + 2 * shared**2) ** 0.5)).item()
    covered = []
    for _ in range(600):
        clean, attacked = generator.normal(size=(2, pairs)) + shared * generator.normal(size=pairs)
        _, low, high = estimate_auc(clean, attacked + shift)
        covered.append(low <= ground_truth <= high)
    assert 0.925 < np.mean(covered) < (0.975 if pairs > 10 else 1)


def test_estimate_auc_with_ties_nans_and_separated_scores():
    clean, suspect = np.array([1, 2, 2, np.nan]), np.array([np.nan, 2, np.nan, 3])
    assert estimate_auc(clean, suspect).value == pytest.approx(100 * 5 / 6)
    value, low, _ = estimate_auc(np.arange(50.0), np.arange(50.0) + 99)
    assert value == 100 and 90 < low < 95


def test_detect_sweeps_budgets(command):
    attacks = "attacks=[fgsm, {name: cw, steps: 2}]"
    command("detect", *NON_ADAPTIVE_SETTINGS, attacks, "eps=[2/255,5/255]", "detectors=knn")
    results = read_csv(Path("runs/detect/attacks.csv"))
    assert [row["attack"] for row in results] == ["fgsm eps=2/255", "fgsm eps=5/255", "cw"]
    assert [row["linf_levels"] for row in results[:2]] == ["2", "5"]


@pytest.mark.parametrize("detector", ["combined", "forest", "lid"])
def test_adaptive_success_matches_screening_of_stored_images(trained, detector):
    run, filters = trained / "detect", {"detector": detector, "attack": "pgd"}
    (result,), test = (
        read_rows(run, "results", **filters),
        read_rows(run, "records", **filters, split="test"),
    )
    (directory,) = run.glob(f"images/adaptive_{detector}_*")
    outcomes = Screen(run, detector)(directory / record["image"] for record in select_correct(test))
    evaded = [
        not outcome.flagged and outcome.prediction != int(record["label"])
        for outcome, record in zip(outcomes, select_correct(test), strict=True)
    ]
    assert int(result["adaptive_images"]) == len(evaded)
    assert float(result["adaptive_success"]) == pytest.approx(100 * np.mean(evaded))
    oblivious = get_floats(select_fooled(test), "adversarial_score") <= float(
        result["threshold_at_5"]
    )
    # The forest's threshold is the largest of 31 scores. Depending on the seed, it accepts the
    # second of the three classes for every image, or for fewer than a fifth of them.
    min_gain = oblivious.sum() if detector == "forest" else 0.25 * len(evaded)
    assert sum(evaded) > oblivious.sum() + min_gain


def test_jpeg_control_matches_screening_of_jpeg_files(trained, tmp_path):
    run, filters = trained / "detect", {"detector": "forest", "attack": "pgd"}
    files = []
    for record in select_correct(read_rows(run, "records", **filters, split="test")):
        files.append(tmp_path / f"{len(files)}.jpg")
        Image.open(trained / "data/test" / record["image"]).save(files[-1])
    flagged = 100 * np.mean([outcome.flagged for outcome in Screen(run, "forest")(files)])
    assert (
        0 < flagged == pytest.approx(float(read_rows(run, "results", **filters)[0]["jpeg_flagged"]))
    )


def test_unseen_attack_scores_match_run_without_that_attack(command):
    others = "attacks=[fgsm,deepfool,cw]"
    command("detect", *FIXTURE_SETTINGS, "detectors=lid", others, "adaptive_limit=0", "out=without")
    assert read_rows("without", "results")[0]["adaptive_success"] == "n/a"
    records = select_fooled(
        read_rows("detect", "records", detector="lid", attack="pgd", split="test")
    )
    directory = next(Path("detect/images").glob("*_pgd_*"))
    scores = [
        result.score
        for result in Screen("without")(directory / record["image"] for record in records)
    ]
    np.testing.assert_allclose(get_floats(records, "adversarial_unseen_score"), scores, atol=0.02)
    assert np.abs(get_floats(records, "adversarial_score") - scores).max() > 0.2


def test_detect_checks_expectation_on_adaptive_success(command):
    expect = "expect=[{figure: adaptive_success, at_most: 20}]"
    assert "fail" in command(
        "detect", *FIXTURE_SETTINGS, "detectors=lid", expect, "out=detect", status=3
    )
