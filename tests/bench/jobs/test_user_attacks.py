"""The examples of docs/guides/own-attacks.md, and foreign attacks in the jobs."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import attacks
import spillover
from attacks.foreign import libraries
from bench.config.schema import DetectConfig, TransferConfig
from bench.jobs.detect.plan import build_attacks as build_detect_attacks
from bench.jobs.transfer.cells import build_attacks
from bench.pipeline.attack_entries import parse_attack
from bench.pipeline.cells import plan_cell
from tests.compatibility.golden_values import CPU, IMAGE_SIZE, build_classifier
from tests.helpers import Net, batch, save_tiny_timm_model, seeded

PAGE = (Path(__file__).parents[3] / "docs/guides/own-attacks.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
CODE = "\n".join(block for block in BLOCKS if "transferattack" not in block)


@pytest.fixture(autouse=True)
def _write_user_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)


def compute_key(entry, **settings):
    (variant,) = build_attacks(TransferConfig(attacks=[entry], **settings))
    return plan_cell(build_classifier(), "name", variant.attack, IMAGE_SIZE, CPU, []).key


def test_transfer_fits_user_and_library_attacks_to_each_cost(work):
    """The gradient's sign is constant, so each attack adds 16 levels and fools 6 of 10 images."""
    entries = "attacks=[mine.py:my_attack,torchattacks:MIFGSM,mine.py:Median+mi-fgsm]"
    rows = work.run(entries, "steps=null", "max_gradients=[3,7]", "svd=true")
    assert [row["gradients"] for row in rows] == ["3", "7"] * 3
    assert {row["success_rate"] for row in rows} == {"60.0"}
    assert [row["sweep"] for row in rows[:2]] == ["max_gradients=3", "max_gradients=7"]


def test_dry_run_counts_foreign_gradients_through_named_layer():
    def hook_layer(model, images, labels, eps):
        features = []
        model.layer2[0].register_forward_hook(lambda _, __, output: features.append(output))
        model(images.expand(7, -1, -1, -1))
        features[0].sum().backward()
        return images

    model = str(save_tiny_timm_model(Path("tiny")))
    result = spillover.run_transfer(
        data=batch(2, (16, 16)), sources=model, victims=model, attacks=[hook_layer, "apgd-ce"],
        svd=False, dry_run=True, min_clean_accuracy=0, progress=False,
    )  # fmt: skip
    assert [row[3] for row in result.sections[0].rows[1:]] == ["7", "101"]


def test_key_changes_with_code_version_and_settings(monkeypatch):
    entries = ["mine.py:my_attack", {"name": "mine.py:my_attack", "noise": 0.1}, "torchattacks:PGD"]
    keys = [compute_key(entry) for entry in entries]
    assert keys == [compute_key(entry) for entry in entries]
    keys += [compute_key(entries[0], seed=[1]), compute_key(entries[0], max_gradients=[5])]
    Path("mine.py").write_text(CODE.replace("gradient.sign()", "gradient.tanh()"))
    monkeypatch.setattr(libraries, "version", lambda _: "99")
    keys += [compute_key(entries[0]), compute_key(entries[2])]
    assert len(set(keys)) == 7


def test_fitted_attack_shares_key_with_equal_settings():
    assert compute_key("mi-fgsm", max_gradients=[4]) == compute_key("mi-fgsm", steps=[4])


def test_detect_builds_foreign_attack_at_its_budget():
    config = DetectConfig(attacks=[{"name": "torchattacks:BIM", "alpha": "8/255"}], steps=[1])
    images, labels = batch(2)
    adversarial = build_detect_attacks(config)["torchattacks:BIM"](
        seeded(Net).double(), images, labels
    )
    assert (adversarial - images).abs().max() == pytest.approx(0.03)


def test_user_modifier_changes_gradient_of_inactive_relu():
    """Every ReLU is inactive, so only the modifier's slope carries a gradient."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 1), nn.ReLU(), nn.Linear(1, 2))
    model[1].weight.data.fill_(1), model[1].bias.data.fill_(-99)
    model[3].weight.data = torch.tensor([[-1.0], [1.0]])
    attack = attacks.build(parse_attack("mine.py:Leaky+fgsm")[1], eps=0.1)
    adversarial = attack(model, torch.full((1, 3, 2, 2), 0.5), [0])
    torch.testing.assert_close(adversarial, torch.full((1, 3, 2, 2), 0.6))
