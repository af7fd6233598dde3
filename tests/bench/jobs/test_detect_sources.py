"""`spillover detect` with transferred attacks and benign controls, on linear models."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from torch import nn

import spillover
from bench.common.errors import ConfigError
from bench.config.loader import load_config
from bench.config.schema import DetectConfig
from bench.jobs.detect import activations, plan
from bench.jobs.detect.dataset import permute_perturbation
from bench.reporting.terminal import render_terminal
from bench.results.detection_records import CONTROL_NAMES
from datamodules.image_io import read_image
from defenses.benign import CONTROLS, apply_control
from tests.helpers import read_csv, save_tinted_dataset

SIDE = 8
SETTINGS = {"wandb": "disabled", "precision": "fp32", "progress": False, "adaptive_limit": 0}


def build_linear_model(seed):
    """Return a model that predicts the brightest channel, with noise of `seed` on its weights."""
    layer = nn.Linear(3 * SIDE**2, 3, bias=False)
    noise = torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(seed))
    noise = noise.view(3, 3, -1) - noise.view(3, 3, -1).mean(2, keepdim=True)
    layer.weight.data = (torch.eye(3)[[2, 1, 0], :, None] + 0.3 * noise).flatten(1)
    return nn.Sequential(nn.Flatten(), layer).eval()


CLASSIFIER, SOURCE = build_linear_model(0), build_linear_model(1)


def compute_max_softmax_scores(images):
    probability = CLASSIFIER(images / 255).detach().double().softmax(1).amax(1)
    return ((1 - probability) / probability).log().numpy()


def estimate_rate(flags):
    interval = binomtest(int(flags.sum()), len(flags)).proportion_ci(method="wilson")
    return pytest.approx([100 * flags.mean(), 100 * interval.low, 100 * interval.high], abs=1e-4)


def render_all_tables(result):
    return " ".join(render_terminal(result.build_sections()).split())


def get_rate(row, name):
    return [row[name + suffix] for suffix in ("", "_low", "_high")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_tinted_dataset(tmp_path_factory.mktemp("data"), {"train": 4, "test": 20}, SIDE)


@pytest.fixture(scope="module")
def result(data, tmp_path_factory):
    return spillover.run_detect(
        data=data,
        classifier=CLASSIFIER,
        sources=[{"model": SOURCE, "name": "other"}],
        attacks=[{"name": "fgsm", "eps": ["4/255", "8/255"]}, {"name": "deepfool", "steps": 2}],
        detectors=["max-softmax"],
        expect=[{"figure": "tpr_at_5_fpr", "source": "other", "at_least": 0}],
        out=tmp_path_factory.mktemp("runs") / "detect",
        **SETTINGS,
    )


def read_correct_test_images(result, data):
    query = "attack == 'deepfool' and split == 'test' and clean_prediction == label"
    records = result.records.query(query)
    images = torch.stack([read_image(data / "test" / name) for name in records.image])
    return images, torch.tensor(records.label.tolist())


def test_detect_with_sources_transfers_only_bounded_attacks(result):
    rows = read_csv(result.directory / "results.csv")
    bounded = ["fgsm eps=4/255", "fgsm eps=8/255"]
    assert [(row["source"], row["attack"]) for row in rows] == [
        *(("", name) for name in (*bounded, "deepfool")),
        *(("other", name) for name in bounded),
    ]
    assert "not run from sources: deepfool" in render_all_tables(result)
    assert result.attacks.white_box.tolist() == [True] * 3 + [False] * 2
    assert len(result.manifest["gradient_flags"].keys() - {"other"}) == 1
    assert result.manifest["gradient_flags"]["other"] == []
    assert ["source=other" in text for text in result.expectations["where"]] == [True] * 2
    assert str(spillover.load_run(result.directory)) == str(result)


@pytest.mark.parametrize("levels", [4, 8])
def test_transferred_detection_rate_matches_plain_fgsm(result, data, levels):
    images, labels = read_correct_test_images(result, data)
    pixels = (images / 255).requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(SOURCE(pixels), labels), pixels)
    adversarial = images + levels * gradient.sign()
    successful = adversarial[CLASSIFIER(adversarial / 255).argmax(1) != labels]
    row = result.results.query(f"source == 'other' and attack == 'fgsm eps={levels}/255'").iloc[0]
    assert row.eps == pytest.approx(levels / 255, abs=1e-6) and row.pairs == len(successful) > 0
    flagged = compute_max_softmax_scores(successful) > row.threshold_at_5
    assert get_rate(row, "tpr_at_5_fpr") == estimate_rate(flagged)


def test_control_rates_match_direct_scores(result, data):
    assert tuple(CONTROLS) == CONTROL_NAMES
    images, _ = read_correct_test_images(result, data)
    row, records = result.results.iloc[-1], result.records.query("attack == 'deepfool'")
    for name in CONTROLS:
        scores = compute_max_softmax_scores(torch.stack([apply_control(name, x) for x in images]))
        np.testing.assert_allclose(records[f"{name}_score"].dropna(), scores, atol=1e-3)
        assert get_rate(row, f"{name}_flagged") == estimate_rate(scores > row.threshold_at_5)
        assert name.replace("_", " ") in render_all_tables(result)


@pytest.mark.parametrize(
    ("detectors", "expected"),
    [
        (["max-softmax"], {"test"}),
        (["knn"], {"calibration", "test"}),
        (["mahalanobis"], {"fit", "test"}),
        ([], {"fit", "calibration", "test"}),
    ],
)
def test_detect_attacks_only_needed_splits(result, data, tmp_path, detectors, expected):
    settings = {"classifier": CLASSIFIER, "sources": [SOURCE], "white_box": False, **SETTINGS}
    run = spillover.run_detect(
        data=data, attacks=["fgsm"], detectors=detectors, out=tmp_path, **settings
    )
    splits = dict(zip(result.records.image, result.records.split, strict=True))
    paths = list(tmp_path.glob("images/*/*/*.png"))
    assert {splits[f"{path.parent.name}/{path.name}"] for path in paths} == expected
    (row,) = run.attacks.itertuples()
    assert row.images == sum(split in expected for split in splits.values())
    assert row.attacked == len(paths) and row.source


def test_detect_memory_is_independent_of_image_count(result, data, tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "MAX_CHUNK_SIZE", 6)
    classify, peak_bytes = activations.ActivationExtractor.classify, {}

    def measure_live_images(extractor, images):
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
        storages = [item.untyped_storage() for item in tensors if item.dtype == torch.uint8]
        total = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        peak_bytes[limit] = max(total, peak_bytes.get(limit, 0))
        return classify(extractor, images)

    monkeypatch.setattr(activations.ActivationExtractor, "classify", measure_live_images)
    settings = {"classifier": CLASSIFIER, "detectors": ["max-softmax"], "batch_size": 6, **SETTINGS}
    for limit in (20, 60):
        gc.freeze()  # Hides older objects from `get_objects`.
        try:
            run = spillover.run_detect(
                data=data, attacks=["fgsm"], limit=limit, out=tmp_path / str(limit), **settings
            )
        finally:
            gc.unfreeze()
    assert 0 < peak_bytes[60] <= peak_bytes[20] + 6 * 3 * SIDE**2
    unchunked = result.records.query("attack == 'deepfool'")
    for column in ("clean_score", "webp_score"):
        np.testing.assert_allclose(run.records[column], unchunked[column], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"white_box": False}, "Set `sources`"),
        ({"sources": ["other"], "attacks": ["cw"]}, "Not run from sources: cw"),
        ({"sources": ["other"], "white_box": False}, "Not run from sources: deepfool, cw"),
        ({"attacks": [{"name": "pgd", "eps": [0.1, 0.1]}]}, "eps has 0.1 twice"),
    ],
)
def test_build_attacks_rejects_invalid_grid(settings, message):
    with pytest.raises(ConfigError, match=message):
        plan.build_attacks(replace(load_config(DetectConfig, "detect", []), **settings))


def test_permute_perturbation_of_one_channel_model_stays_gray():
    clean = torch.full((3, 4, 4), 100, dtype=torch.uint8)
    attacked = clean.clone()
    attacked[:, 0] = 107
    perturbation = permute_perturbation(clean, attacked, 0, channel_count=1).int() - clean
    assert (perturbation == perturbation[0]).all() and perturbation[0].abs().sum() == 4 * 7
