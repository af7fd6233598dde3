"""run.json and detector.json are migrated and validated on reading."""

import json
import shutil
from pathlib import Path

import pytest

from bench.common.errors import ConfigError, CorruptRunError
from bench.results.runs import read_runs
from bench.results.studies import group_runs
from bench.storage.detector_file import read_detector_file
from bench.storage.files import compute_content_key
from bench.storage.history import list_generated_plots

FIXTURES = Path(__file__).parents[2] / "compatibility"


@pytest.fixture
def transfer_directory(tmp_path):
    return shutil.copytree(FIXTURES / "format-1/run", tmp_path / "transfer")


@pytest.fixture
def detect_directory(tmp_path):
    return shutil.copytree(FIXTURES / "format-1-detection/detect", tmp_path / "detect")


def edit_json(path, edit):
    """Apply `edit` to the JSON object in `path`, and give it a valid checksum."""
    document = json.loads(path.read_text())
    document.pop("check", None)
    edit(document)
    path.write_text(json.dumps(document | {"check": compute_content_key(document)}))


def test_migration_completes_transfer_manifest(transfer_directory):
    (run,) = read_runs(transfer_directory)
    assert run.job == "transfer"
    assert [cell["sweep"] for cell in run.manifest["cells"]] == ["", ""]
    expected = {"records": {}, "caveats": {}, "not_run": {}, "plots": [], "examples": []}
    assert expected.items() <= run.manifest.items()


def test_migration_completes_detect_manifest(detect_directory):
    (run,) = read_runs(detect_directory)
    assert (run.manifest["models"][0]["classes"], run.manifest["adaptive_eps"]) == (3, 0)


def test_migration_ignores_null_settings_of_later_release(transfer_directory):
    (old_run,) = read_runs(transfer_directory)
    edit_json(transfer_directory / "run.json", lambda m: m["cells"][0]["settings"].update(new=None))
    (study,) = group_runs([old_run, *read_runs(transfer_directory)])
    assert study.records == old_run.records


def test_migration_infers_plots_from_swept_settings(transfer_directory):
    edit_json(transfer_directory / "run.json", lambda m: m["cells"][0].update(sweep="eps=8/255"))
    for name in ("sweep-eps.png", "sweep-notes.png"):
        (transfer_directory / name).touch()
    assert list_generated_plots(transfer_directory) == {"sweep-eps.png"}


def test_read_runs_accepts_non_utf8_names(transfer_directory):
    not_run = {"caf\udce9": "caf\udce9.pt is missing"}
    edit_json(transfer_directory / "run.json", lambda manifest: manifest.update(not_run=not_run))
    assert read_runs(transfer_directory)[0].manifest["not_run"] == not_run


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.pop("hardware"), "`hardware`"),
        (lambda manifest: manifest.pop("config"), "config"),
        (lambda manifest: manifest["data"].update(images="2"), "`data.images`"),
        (lambda manifest: manifest["data"].update(images=0), "`data.images`"),
        (lambda manifest: manifest["models"][0].pop("key"), "`models.0.key`"),
        (lambda manifest: manifest.update(cells=[1]), "no known format"),
    ],
)
def test_read_runs_rejects_invalid_manifest(transfer_directory, edit, message):
    edit_json(transfer_directory / "run.json", edit)
    with pytest.raises(CorruptRunError, match=f"run.json is damaged.*{message}"):
        read_runs(transfer_directory)


def test_read_runs_rejects_missing_records(transfer_directory):
    (transfer_directory / "records.csv").unlink()
    with pytest.raises(CorruptRunError, match=r"records\.csv"):
        read_runs(transfer_directory)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda document: document.pop("format"), "`format`"),
        (lambda document: document.update(image_size=[8]), "`image_size.1`"),
        (lambda document: document["detectors"][0][1].pop("file"), "`detectors.0.1.file`"),
    ],
)
def test_read_detector_file_rejects_invalid_content(detect_directory, edit, message):
    edit_json(detect_directory / "detector.json", edit)
    with pytest.raises(CorruptRunError, match=f"detector.json is damaged.*{message}"):
        read_detector_file(detect_directory)


@pytest.mark.parametrize("read", [read_runs, read_detector_file])
def test_reader_raises_config_error_for_wrong_directory(read, tmp_path):
    for directory in (tmp_path, FIXTURES / "format-1-detection/classifier"):
        with pytest.raises(ConfigError, match="holds"):
            read(directory)
