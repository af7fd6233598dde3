"""CKA against the published formulas, Eigen-CAM against a known pattern, and the command."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import spillover
from bench.cli.main import main
from bench.jobs.analyze.eigen_cam import compute_eigen_cam
from bench.jobs.analyze.features import FeatureExtractor
from bench.models.classifier import Classifier
from bench.models.spec import ModelSpec
from bench.results.cka import compute_cka, estimate_jackknife_interval
from datamodules.image_io import read_image
from tests.helpers import Net, read_csv, save_image, seeded

TRANSFER_SETTINGS = [
    "sources=classifier",
    "victims=[classifier, other, jpeg+other]",
    "limit=40",
    "steps=2",
]


def compute_reference_cka(x, y):
    """Return linear CKA in its feature-space form."""
    x, y = x - x.mean(0), y - y.mean(0)
    return np.linalg.norm(y.T @ x) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def compute_reference_debiased_cka(x, y):
    """Return debiased CKA by U-centering (Szekely and Rizzo 2014)."""

    def center_gram(features):
        gram, count = features @ features.T, len(features)
        np.fill_diagonal(gram, 0)
        gram += (gram.sum() / (count - 1) - gram.sum(0) - gram.sum(1)[:, None]) / (count - 2)
        return gram[~np.eye(count, dtype=bool)]

    x, y = center_gram(x), center_gram(y)
    return x @ y / np.linalg.norm(x) / np.linalg.norm(y)


def test_compute_cka_matches_reference_with_each_image_omitted():
    x, noise = np.random.default_rng(0).normal(3, 1, (2, 12, 7))
    y = x + noise
    values = compute_cka(x @ x.T, y @ y.T)
    leave_one_out = [
        compute_reference_debiased_cka(np.delete(x, index, 0), np.delete(y, index, 0))
        for index in range(12)
    ]
    assert values.plain == pytest.approx(compute_reference_cka(x, y))
    assert values.debiased == pytest.approx([compute_reference_debiased_cka(x, y), *leave_one_out])


def test_compute_cka_of_independent_wide_features_is_high_only_if_biased():
    draws = np.random.default_rng(0).normal(size=(40, 2, 30, 2000))
    results = [compute_cka(x @ x.T, y @ y.T) for x, y in draws]
    assert min(values.plain for values in results) > 0.95
    intervals = [estimate_jackknife_interval(values.debiased) for values in results]
    assert np.mean([low < 0 < high for _, low, high in intervals]) > 0.9


@pytest.mark.parametrize("sign", [1, -1])
def test_compute_eigen_cam_recovers_rank_one_pattern(sign):
    generator, pattern = torch.Generator().manual_seed(0), torch.zeros(5, 5)
    pattern[1, 2:4] = torch.tensor([1, 0.5])
    feature = sign * torch.rand(30, 1, 1, generator=generator) * pattern
    feature += 0.001 * torch.randn(feature.shape, generator=generator)
    torch.testing.assert_close(compute_eigen_cam(feature), pattern, atol=0.01, rtol=0)


def test_feature_extractor_selects_svd_paper_layers_of_inception():
    model = Classifier(ModelSpec("", ""), timm.create_model("inception_v3"), None)
    expected = ["Conv2d_4a_3x3", "Mixed_5d", "Mixed_6e", "Mixed_7c", "embedding", "logits"]
    assert FeatureExtractor(model, (139, 139), []).feature_names == expected


@pytest.fixture
def run_analyze(command, capsys):
    command("train", "model=tiny", "epochs=1", "seed=1", "out=other")
    command("transfer", *TRANSFER_SETTINGS, "min_clean_accuracy=0")

    def run(*arguments, status=0):
        assert main(["analyze", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


def test_analyze_results_match_reference_implementation(run_analyze, monkeypatch):
    monkeypatch.setattr("bench.jobs.analyze.features.MAX_BUFFER_BYTES", 1)  # Blocks of 16 images.
    run_analyze("layers=layer1", "pictures=1")
    records = read_csv(Path("runs/transfer/records.csv"))
    records = [record for record in records if record["svd"] == "true"][:40]
    clean = [Path("data/test", record["image"]) for record in records]
    adversarial = [Path("runs/transfer", row["images_dir"], row["file"]) for row in records]

    @torch.no_grad()
    def extract_features(directory, files, depth=None):
        model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        layers = torch.nn.Sequential(*list(model.children())[:depth])
        pixels = torch.stack([read_image(file) for file in files]) / 255
        return layers((pixels - 0.5) / 0.25).flatten(1).double().numpy()

    rows = read_csv(Path("runs/transfer/analysis/results.csv"))
    svd_rows = {(row["compared_with"], row["layer"]): row for row in rows if row["svd"] == "true"}
    pairs = {
        ("its clean images", "layer1"): [
            extract_features("classifier", files, 5) for files in (clean, adversarial)
        ],
        ("other", "logits"): [
            extract_features(model, adversarial) for model in ("classifier", "other")
        ],
    }
    for key, pair in pairs.items():
        assert float(svd_rows[key]["cka"]) == pytest.approx(compute_reference_cka(*pair), abs=1e-4)
        assert float(svd_rows[key]["debiased"]) == pytest.approx(
            compute_reference_debiased_cka(*pair), abs=1e-4
        )
    (png_file,) = Path("runs/transfer/analysis/eigen-cam").rglob("*.png")
    assert min(Image.open(png_file).size) > 600


def test_analyze_rejects_changed_inputs(run_analyze):
    assert "differs from the run's sources" in run_analyze("sources=other", status=2)
    assert "no finished run" in run_analyze("run=nowhere", status=2)
    assert "a run of `detect`" in run_analyze("run=detect", status=2)
    save_image(next(Path("runs/transfer/images").rglob("*.png")))
    assert "has changed" in run_analyze(status=2)
    save_image(Path("data/test/red/red0.png"))
    assert "no longer holds" in run_analyze(status=2)


def test_analyze_executes_python_file_only_when_passed(work):
    work.run()
    file = work.directory / "nets.py"
    text = file.read_text()
    file.write_text("open('ran', 'w').close()")
    assert main(["analyze", "run=run"]) == 2
    assert not Path("ran").exists()
    file.write_text(text)
    assert main(["analyze", "run=run", "sources=nets.py:source"]) == 0
    assert {row["cka"] for row in read_csv(work.out / "analysis/results.csv")} == {"1.0"}


def test_analyze_rejects_edited_records(work):
    work.run()
    path = work.out / "records.csv"
    original = path.read_bytes()
    path.write_bytes(original.replace(b"mi-fgsm", b"ni-fgsm", 1))
    with pytest.raises(spillover.CorruptRunError, match=r"records\.csv"):
        spillover.run_analyze(run="run", sources="nets.py:source")
    assert not (work.out / "analysis").exists()


def test_analyze_uses_python_objects_only_when_passed_again(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    images = torch.rand(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    data, source, victim = (images, torch.arange(6) % 5), seeded(Net), seeded(Net, seed=1)
    settings = {"svd": False, "steps": 2, "min_clean_accuracy": 0, "wandb": "disabled"}
    run = spillover.run_transfer(data=data, sources=source, victims=victim, **settings)

    with pytest.raises(spillover.ConfigError, match=r"sources=\[\.\.\.\]"):
        spillover.run_analyze(run=run, data=data)
    with pytest.raises(spillover.ConfigError, match=r"was a Python object.*data="):
        spillover.run_analyze(run=run, sources=source)
    # This object gets the same reference as the run's source, but has other weights.
    with pytest.raises(spillover.ConfigError, match="differs from the run's sources"):
        spillover.run_analyze(run=run, data=data, sources=victim)
    with pytest.raises(spillover.DataError, match="no longer holds"):
        spillover.run_analyze(run=run, data=(1 - images, data[1]), sources=source)

    caplog.clear()
    result = spillover.run_analyze(run=run, data=data, sources=source, pictures=1)
    assert set(result.results["compared_with"]) == {"its clean images"}
    assert "Skipping python:Net_2, a Python object" in caplog.text
    assert len(list(result.directory.glob("eigen-cam/*/*.png"))) == 1
    result = spillover.run_analyze(run=run, data=data, sources=source, victims=victim, pictures=0)
    assert set(result.results["compared_with"]) == {"its clean images", "python:Net_2"}
