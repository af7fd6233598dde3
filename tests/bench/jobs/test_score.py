"""`spillover score`, on the workspace of uniform gray images."""

import numpy as np
import pytest

from tests.bench.conftest import GRAY_VALUES
from tests.helpers import save_image


@pytest.fixture
def workspace(work):
    """Adds images that are 16/255 brighter. 84.png gains the 17/255 that fools the victim."""
    for level in GRAY_VALUES:
        save_image(
            work.directory / f"adversarial/{level}.png",
            np.full((16, 16, 3), level + 16 + (level == 84)),
        )
    defaults = [
        "score",
        "data=data",
        "adversarial=adversarial",
        "victims=[nets.py:victim]",
        "out=run",
    ]
    work.build_arguments = lambda *overrides: [*defaults, "wandb=disabled", *overrides]
    return work


def test_score_reproduces_metrics_of_transfer_images(work):
    (expected,) = work.run()
    work.out = work.directory / "scored"
    settings = (
        f"adversarial=run/{expected['images_dir']}",
        "victims=[nets.py:victim,nets.py:source]",
    )
    work.build_arguments = lambda: [
        "score",
        "data=data",
        *settings,
        "source=nets.py:source",
        "out=scored",
    ]
    row, white_box_row = work.run()
    for name in ("success_rate", "success_rate_correct", "clean_accuracy", "ssim", "images", "l2"):
        assert row[name] == expected[name]
    assert (row["gradients"], row["white_box"], white_box_row["white_box"]) == (
        "n/a",
        "false",
        "true",
    )
    assert (work.out / row["images_dir"] / "20.png").is_file()
    assert "0 of 10 images are over" in work.stdout


@pytest.mark.parametrize(("policy", "rate", "levels"), [("clip", 60, 16), ("keep", 70, 17)])
def test_score_reports_image_over_budget(workspace, policy, rate, levels):
    overrides = [] if policy == "clip" else [f"over_budget={policy}"]  # `clip` is the default.
    (row,) = workspace.run(*overrides)
    columns = "success_rate", "linf_levels", "over_budget"
    assert [float(row[name]) for name in columns] == [rate, levels, 1]
    assert "'84.png' is 17/255" in workspace.stdout
    audit = workspace.read_table("audit")
    assert [record["file"] for record in audit if record["over_budget"] == "true"] == ["84.png"]
    assert len(list((workspace.out / row["images_dir"]).iterdir())) == 10


def test_score_with_over_budget_fail_and_other_budgets(workspace):
    assert "84.png" in workspace.run("over_budget=fail", status=2)
    assert workspace.read_table("results") is None
    assert workspace.run("eps=17/255")[0]["over_budget"] == "0"
    (row,) = workspace.run("norm=l2", "eps=1.8")
    assert (row["over_budget"], float(row["l2"]) <= 1.8) == ("1", True)


def test_score_pairs_filename_variants(workspace):
    directory, (expected,) = workspace.directory / "adversarial", workspace.run()
    (directory / "20.png").rename(directory / "20.png.PNG")
    (directory / "deep").mkdir()
    (directory / "30.png").rename(directory / "deep/30.png")
    save_image(directory / "40.bmp", np.full((16, 16, 3), 56))
    assert "two images for 40.png" in workspace.run(status=2)
    (directory / "40.png").unlink()
    assert workspace.run()[0]["success_rate"] == expected["success_rate"]


def test_score_handles_missing_unmatched_and_resized_files(workspace):
    (workspace.directory / "adversarial/20.png").unlink()
    assert workspace.run()[0]["missing_files"] == "1"
    assert "1 clean image(s) have no adversarial file" in workspace.stdout
    save_image(workspace.directory / "adversarial/20.png", size=(8, 8))
    assert "is 8x8 and its original 16x16" in workspace.run(status=2)
    save_image(workspace.directory / "adversarial/other.png")
    assert "other.png" in workspace.run(status=2)
    assert "inside" in workspace.run("out=adversarial/run", status=2)
