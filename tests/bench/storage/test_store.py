"""A rerun computes exactly what the store lacks."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.cli.main import main
from bench.pipeline.image_cache import CellImageCache
from bench.storage.files import write_atomically
from tests.helpers import save_image


def test_rerun_of_finished_run_computes_nothing(work):
    first = work.run("svd=[false,true]")
    assert work.attacked_count == 20
    assert work.run("svd=[false,true]", "batch_size=3", "chunk_size=1", "precision=fp32") == first
    assert work.attacked_count == work.predicted_count == 0


def test_rerun_with_new_victim_attacks_no_image(work):
    work.run("eps=2/255")
    assert len(work.run("eps=2/255", "victims=[nets.py:victim,nets.py:source]")) == 2
    assert (work.attacked_count, work.predicted_count) == (0, 10)


def test_rerun_with_more_images_attacks_only_new_images(work):
    work.run("limit=6")
    assert work.run()[0]["success_rate"] == "60.0"
    assert work.attacked_count == 4


@pytest.mark.parametrize(
    "change",
    [
        "eps=8/255",
        "steps=3",
        "seed=1",
        "svd_beta=0.3",
        "svd_top_k=2",
        "precision=bf16",
        "image_size=12",
        "attacks=[{name: mi-fgsm, momentum: {decay: 0.5}}]",
        "sources=[{model: nets.py:source, std: 0.9}]",
        "sources=[{model: nets.py:source, input_size: 12}]",
    ],
)
def test_cell_key_depends_on_setting(work, change):
    work.run("svd=[true]")
    work.run("svd=[true]", change)
    assert work.attacked_count == 10


def test_cell_key_depends_on_admix_partners(work):
    work.write_labels([0, 1] * 5)
    work.run("attacks=[admix]", "limit=6")
    work.run("attacks=[admix]")
    assert work.attacked_count == 10


def test_model_key_depends_on_weights_at_same_path(work):
    models = "sources=[nets.py:source@level.pt]", "victims=[nets.py:source@level.pt]"
    for level, accuracy in ((100.5, "80.0"), (50.5, "30.0")):
        torch.save({"level": torch.tensor(level / 255)}, "level.pt")
        assert work.run(*models)[0]["clean_accuracy"] == accuracy
        assert work.attacked_count == 10


def test_model_key_depends_on_imported_code(work):
    (work.directory / "outer.py").write_text("from nets import victim")
    assert work.run("victims=[outer.py:victim]")[0]["clean_accuracy"] == "80.0"
    file = work.directory / "nets.py"
    file.write_text(file.read_text().replace("- self.level", "- self.level / 2"))
    assert work.run("victims=[outer.py:victim]")[0]["clean_accuracy"] == "30.0"


def test_rerun_attacks_only_edited_image_or_label(work):
    work.run()
    save_image(work.directory / "data/20.png", np.full((16, 16, 3), 99))
    assert (work.run()[0]["success_rate"], work.attacked_count) == ("70.0", 1)
    work.write_labels([0] * 9 + [1])
    assert (work.run()[0]["success_rate"], work.attacked_count) == ("60.0", 1)


def test_rerun_recomputes_damaged_files(work):
    directory = work.out / work.run("batch_size=5")[0]["images_dir"]
    save_image(directory / "20.png", np.full((16, 16, 3), 255))
    (directory / "30.png").unlink()
    for file in work.out.glob("store/verdicts/*/*.json"):
        file.write_text(file.read_text().replace(": 0", ": 1"))
    assert (work.run()[0]["success_rate"], work.attacked_count) == ("60.0", 2)
    for file in work.out.glob("store/crafted/*/*.json"):
        file.write_text(file.read_text()[:50])
    assert (work.run()[0]["success_rate"], work.attacked_count) == ("60.0", 10)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_rerun_resumes_after_signal(work, monkeypatch, signal_number):
    record = CellImageCache.record

    def interrupt_second_batch(self, batch):
        if 4 in batch:
            os.kill(os.getpid(), signal_number)
        record(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(CellImageCache, "record", interrupt_second_batch)
        with pytest.raises(SystemExit) as exit_info:
            work.run("batch_size=4")
    assert exit_info.value.code
    assert work.read_table("results") is None
    assert (work.run()[0]["success_rate"], work.attacked_count) == ("60.0", 6)


def test_write_atomically_keeps_old_file_on_failure(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space remaining_writes on device")

    write_atomically(file := tmp_path / "results.csv", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"results\.csv: No space"):
        write_atomically(file, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("write_count", [0, 3, 9, 16, 20, 24, 27, 30])
def test_rerun_recovers_from_full_disk(work, monkeypatch, write_count):
    remaining_writes = iter(range(write_count))

    def fsync_until_disk_full(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(28, "No space remaining_writes on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_disk_full)
        assert "No space remaining_writes" in work.run("batch_size=4", status=2)
    assert main(["report", "run"]) == 2
    assert work.run()[0]["success_rate"] == "60.0"


def test_run_rejects_image_modified_before_scoring(work, monkeypatch):
    record = CellImageCache.record

    def overwrite(self, batch):
        record(self, batch)
        save_image(work.out / self.file(0), np.full((16, 16, 3), 255))

    with monkeypatch.context() as patch:
        patch.setattr(CellImageCache, "record", overwrite)
        assert "20.png has changed" in work.run(status=2)
    assert work.run()[0]["success_rate"] == "60.0"


def test_store_rejects_user_files_and_later_formats(work):
    work.out.mkdir()
    (work.out / "results.csv").write_text("mine")
    assert "would be overwritten" in work.run(status=2)
    (work.out / "spillover-format").write_text("2")
    assert "reads format 1" in work.run(status=2)
    assert (work.out / "results.csv").read_text() == "mine"


def test_rerun_with_renamed_model_or_attack_attacks_no_image(work):
    (first,) = work.run()
    renamed = "sources=[{model: nets.py:source, name: ../mine}]", "attacks=[momentum+sign]"
    assert (work.run(*renamed)[0]["images_dir"], work.attacked_count) == (first["images_dir"], 0)
    assert work.run(*renamed, "seed=1")[0]["images_dir"].startswith("images/mine_momentum_sign_")


def test_rerun_of_format_1_directory_crafts_random_cells_again_and_keeps_old_images(work):
    shutil.copytree(
        Path(__file__).parents[2] / "compatibility/format-1", work.directory, dirs_exist_ok=True
    )
    stored = {path: path.read_bytes() for path in Path("run/images").rglob("*.png")}
    work.build_arguments = lambda: ["transfer", "run/config.yaml"]
    work.run()
    assert work.attacked_count == len(stored) > 0
    assert all(path.read_bytes() == content for path, content in stored.items())


def test_rerun_of_format_1_directory_computes_nothing(work, monkeypatch):
    """Never edit the fixture: a release that fails this test needs a migration."""
    monkeypatch.setattr("attacks.Attack.is_random", False)  # The key without DRAW_VERSION.
    shutil.copytree(
        Path(__file__).parents[2] / "compatibility/format-1", work.directory, dirs_exist_ok=True
    )
    stored = {name: work.read_table(name) for name in ("results", "records")}
    work.build_arguments = lambda: ["transfer", "run/config.yaml"]
    work.run()
    assert work.attacked_count == work.predicted_count == 0
    for name, rows in stored.items():
        assert all(
            old.items() <= new.items() for old, new in zip(rows, work.read_table(name), strict=True)
        )
