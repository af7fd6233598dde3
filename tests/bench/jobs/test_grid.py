"""Defences, sweeps, targets, ensembles and L2, through the transfer command."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from attacks.core.images import to_float
from bench.models.defended_predictor import create_predictor
from bench.models.factory import load_model
from bench.models.spec import parse_model
from defenses.inputs.jpeg import compress
from tests.bench.conftest import GRAY_VALUES
from tests.helpers import batch, save_tiny_timm_model


def get_column(rows, name):
    return [row[name] for row in rows]


def test_jpeg_defence_precedes_single_normalization(work):
    entry = {"model": "jpeg+nets.py:victim", "mean": [0.485, 0.456, 0.406], "std": 0.225}
    model, network_inputs = load_model(parse_model(entry)), []
    model.members[0].network.register_forward_pre_hook(
        lambda _, inputs: network_inputs.append(inputs[0])
    )
    pixels = (batch(1)[0] * 255).round().byte()
    create_predictor(model).predict_classes(pixels)
    mean = torch.tensor(entry["mean"]).view(3, 1, 1)
    torch.testing.assert_close(
        network_inputs[0][0], (compress(to_float(pixels)[0], 95) - mean) / 0.225
    )


def test_transfer_records_defence_metadata(work):
    victims = (
        "victims=[JPEG+nets.py:victim, {model: nets.py:source, defence: {name: jpeg, quality: 90}}]"
    )
    first, second = work.run(victims)
    assert (first["victim"], first["success_rate"]) == ("jpeg+nets.py:victim", "60.0")
    metadata = [second[name] for name in ("backbone", "defence", "published", "white_box")]
    assert metadata == ["nets.py:source", "jpeg quality=90", "other backbone", "true"]
    work.run(victims, "seed=1")
    assert work.predicted_count == 0


def test_transfer_does_not_count_abstentions_as_successes(work):
    """The noise shifts the mean by 2.3/255, so the model abstains at 100 and 101, near 100.5."""
    (row,) = work.run("victims=[rs+nets.py:victim]")
    abstained = [
        record["image"]
        for record in work.read_table("records")
        if record["adversarial_prediction"] == "-1"
    ]
    assert abstained == ["84.png", "85.png"]
    names = "success_rate", "abstention_rate", "clean_accuracy", "clean_abstention_rate"
    assert [float(row[name]) for name in names] == [50, 20, 70, 10]
    assert "Abstentions" in work.stdout


def test_transfer_reports_missing_weights_and_optionally_skips_them(work):
    victims = "victims=[nets.py:victim, nrp, inc-v3-ens4]"
    error = work.run(victims, status=2)
    for text in ("NRP.pth", "drive.google.com", "tf_ens4_adv_inc_v3.npy", "cache/weights"):
        assert text in error
    assert get_column(work.run(victims, "skip_missing=true"), "victim") == ["nets.py:victim"]
    assert work.stdout.count("Not run") == 2
    not_run = json.loads((work.out / "run.json").read_text())["not_run"]
    assert list(not_run) == ["nrp", "tf_ens4_adv_inc_v3"]
    assert "denoise_res_015" in work.run("victims=[hgd]", "skip_missing=true", status=2)


def test_sweep_pairs_cells_and_writes_plots(work):
    rows = work.run("eps=[1/255, 16/255]", "svd=[false,true]", "svd_beta=0.2,1")
    points = ["", " svd_beta=0.2", " svd_beta=1.0"]
    assert get_column(rows, "sweep") == [
        f"eps={eps}/255{point}" for eps in (1, 16) for point in points
    ]
    assert get_column(rows, "success_rate") == ["30.0"] * 3 + ["60.0"] * 3
    assert get_column(rows, "svd_gain") == ["n/a", "0.0", "0.0"] * 2
    for axis in ("eps", "svd_beta"):
        assert np.ptp(Image.open(work.out / f"sweep-{axis}.png").convert("L")) == 255
    work.build_arguments = lambda: ["transfer", "run/config.yaml"]
    assert (work.run(), work.attacked_count) == (rows, 0)


def test_sweep_skips_setting_that_attack_overrides(work):
    rows = work.run("steps=[1,2]", "attacks=[pgd, {name: mi-fgsm, steps: 3}]")
    assert get_column(rows, "sweep") == ["steps=1", "steps=2", ""]
    assert get_column(rows, "gradients") == ["1", "2", "3"]


def write_targets(work, targets):
    rows = [f"{level},2,{target}" for level, target in zip(GRAY_VALUES, targets, strict=True)]
    (work.directory / "data/labels.csv").write_text(
        "\n".join(["ImageId,TrueLabel,TargetClass", *rows])
    )


def test_targeted_attack_succeeds_only_on_target_class(work):
    """Classes 1 and 2 are dark and bright. No image can reach class 0."""
    models = "sources=[nets.py:background]", "victims=[nets.py:background]"
    write_targets(work, [3] * 6 + [1] * 4)
    rows = work.run(*models, "attacks=[mi-fgsm, mi-fgsm+targeted, target-logit]")
    assert get_column(rows, "success_rate") == ["60.0", "20.0", "20.0"]
    assert get_column(rows, "targeted") == ["false", "true", "true"]
    write_targets(work, [3] * 10)
    assert work.run(*models, "attacks=[mi-fgsm+targeted]")[0]["success_rate"] == "60.0"
    assert work.attacked_count == 4
    write_targets(work, [3] * 9 + [""])
    assert "120.png has no target" in work.run(*models, "attacks=[targeted]", status=2)
    assert work.run(*models)[0]["success_rate"] == "60.0"


def test_ensemble_is_white_box_for_its_members(work):
    victims = "victims=[nets.py:source, nets.py:victim, nets.py:never]"
    settings = "sources=[[nets.py:source, nets.py:victim]]", "svd=true", "min_clean_accuracy=0"
    rows = work.run(victims, *settings)
    assert get_column(rows, "white_box") == ["true", "true", "false"]
    assert (rows[1]["success_rate"], rows[1]["svd_layer"]) == ("60.0", "feature+feature")
    work.run(victims, *settings, "seed=1", "dry_run=true")
    assert "10 of 10" in work.stdout


def test_transfer_audits_l2_budget_in_l2_norm(work):
    eps = 16.2 / 255 * 768**0.5
    (row,) = work.run("norm=l2", f"eps={eps}")
    assert float(row["l2"]) == pytest.approx(16 / 255 * 768**0.5)
    assert row["success_rate"] == "60.0"


def test_feature_attack_has_no_svd_cell(work):
    source = f"sources=[{save_tiny_timm_model(work.directory / 'tiny')}]"
    settings = source, "min_clean_accuracy=0", "limit=2"
    rows = work.run(
        *settings, "attacks=[{name: naa, naa: {layer: layer1}}, fgsm]", "svd=false,true"
    )
    assert get_column(rows, "svd") == ["false", "false", "true"]
    assert (rows[0]["feature_layer"], rows[0]["gradients"]) == ("layer1", "32")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["attacks=fia", "svd=true"], "reads no logits"),
        (["attacks=fia", "sources=[[nets.py:source, nets.py:victim]]"], "no ensemble"),
        (["attacks=mi-fgsm,sgm"], "ResNet or DenseNet"),
        (["attacks=targeted"], "TargetClass"),
        (["attacks=pi-ti-di-fgsm", "norm=l2", "eps=1"], "L2 has none"),
        (["sources=jpeg+nets.py:source"], "only be a victim"),
    ],
)
def test_transfer_rejects_unsupported_combination_before_attacking(work, settings, message):
    assert message in work.run(*settings, status=2)
    assert work.attacked_count == 0
