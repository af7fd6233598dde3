"""A run on other inputs overwrites neither stored outputs nor a user's files."""

import shutil
from pathlib import Path

import numpy as np

from bench.common.digests import compute_file_digest
from bench.screen import Screen
from tests.helpers import read_csv, save_image


def read_image_digests(work):
    records = work.read_table("records")
    return {work.out / row["images_dir"] / row["file"]: row["sha256"] for row in records}


def test_second_dataset_with_equal_filenames_keeps_first_adversarial_images(work):
    work.run()
    first = read_image_digests(work)
    shutil.copytree("data", "other")
    save_image(Path("other/20.png"), np.full((16, 16, 3), 25))
    work.run("data=other")
    assert work.attacked_count == 1
    second = read_image_digests(work)
    assert len(first | second) == 20
    assert all(compute_file_digest(path) == digest for path, digest in (first | second).items())
    for data, expected in (("data", first), ("other", second)):
        work.run(f"data={data}")
        assert (work.attacked_count, read_image_digests(work)) == (0, expected)


def test_sweep_plot_does_not_replace_user_file(work):
    work.out.mkdir()
    (work.out / "sweep-eps.png").write_text("mine")
    for budgets in ("[4/255,8/255]", "[4/255,16/255]"):
        work.run(f"eps={budgets}")
        assert (work.out / "sweep-eps.png").read_text() == "mine"
        assert "sweep-eps.spillover.png" in work.stdout
    work.run()
    assert [path.name for path in work.out.glob("*.png")] == ["sweep-eps.png"]
    assert len(list(work.out.glob("history/*/*.png"))) == 2
    assert not list(work.out.glob("*.pdf"))
    assert len(list(work.out.glob("history/*/*.pdf"))) == 2


def test_replaced_outputs_move_to_history_and_repeated_run_adds_none(work):
    work.run()
    work.run()
    assert not (work.out / "history").exists()
    annotated = (work.out / "results.csv").read_bytes() + b"my note\n"
    (work.out / "results.csv").write_bytes(annotated)
    work.run("limit=4")
    assert [path.read_bytes() for path in work.out.glob("history/*/results.csv")] == [annotated]


def test_second_detect_run_keeps_first_detector_usable(command):
    image = "data/test/red/red0.png"
    expected = Screen("detect", "forest")(image)
    settings = "attacks=[fgsm]", "detectors=[max-softmax]", "adaptive_limit=0", "out=detect"
    command("detect", "classifier=classifier", "limit=60", *settings)
    (archived,) = Path("detect/history").iterdir()
    assert Screen(archived, "forest")(image) == expected


def test_second_screen_run_keeps_first_results(command):
    command("screen", "detector=detect", "use=forest", "limit=3")
    expected = read_csv(Path("runs/screen/results.csv"))
    command("screen", "detector=detect", "use=forest", "data=data/train", "limit=2")
    assert list(map(read_csv, Path("runs/screen").glob("history/*/results.csv"))) == [expected]
