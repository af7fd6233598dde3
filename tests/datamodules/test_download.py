import hashlib
import http.server
import threading
import zipfile
from dataclasses import replace
from functools import partial

import pytest

from bench.cli.main import main
from bench.common.errors import DataError
from bench.jobs import download as download_job
from datamodules import datasets
from datamodules.download import DownloadSpec, download_dataset, get_nips2017_directory
from tests.helpers import save_image


@pytest.fixture
def spec(tmp_path):
    """A two-image data set on a loopback server."""
    table = b"ImageId,TrueLabel\nb,5\na,1\n"
    files = [save_image(tmp_path / f"www/{name}.png", seed=ord(name)) for name in "ab"]
    with zipfile.ZipFile(tmp_path / "www/set.zip", "w") as archive:
        archive.writestr("repo/dataset/images.csv", table)
        archive.writestr("repo/attack.py", "not extracted")
        for file in reversed(files):
            archive.write(file, f"repo/dataset/images/{file.name}")
    (tmp_path / "www/truncated.zip").write_bytes((tmp_path / "www/set.zip").read_bytes()[:900])
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield DownloadSpec(
            f"http://127.0.0.1:{server.server_port}/set.zip",
            hashlib.sha256(table).hexdigest(),
            hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest(),
        )
        server.shutdown()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_download_command_shows_progress_bar_only_on_terminal(
    spec, monkeypatch, capsys, is_terminal
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr(download_job, "NIPS2017", spec)
    assert main(["download", "nips2017"]) == 0
    assert ("100%" in capsys.readouterr().err) == is_terminal
    files = sorted(
        path.name for path in get_nips2017_directory().parent.rglob("*") if path.is_file()
    )
    assert files == ["a.png", "b.png", "images.csv"]


def test_list_data_downloads_nips2017_once(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "NIPS2017", spec)
    first = datasets.list_data("nips2017")
    (tmp_path / "www/set.zip").unlink()
    assert datasets.list_data("nips2017") == first
    assert [(item.name, item.label) for item in first.items] == [("b.png", 4), ("a.png", 0)]


@pytest.mark.parametrize(
    ("modify_spec", "message"),
    [
        (lambda spec: replace(spec, table_sha256="0"), "checksums"),
        (lambda spec: replace(spec, images_sha256="0"), "checksums"),
        (lambda spec: replace(spec, url=spec.url.replace("set.zip", "truncated.zip")), "zip"),
        (lambda spec: replace(spec, url=spec.url.replace("set.zip", "missing.zip")), "404"),
        (lambda spec: replace(spec, url="set.zip"), "unknown url type"),
    ],
)
def test_download_dataset_leaves_no_files_on_failure(spec, modify_spec, message):
    with pytest.raises(DataError, match=message):
        download_dataset(modify_spec(spec), get_nips2017_directory())
    assert not list(get_nips2017_directory().parent.iterdir())


def test_download_dataset_rejects_and_preserves_modified_copy(spec):
    edited = download_dataset(spec, get_nips2017_directory()) / "images/a.png"
    edited.write_bytes(b"edited")
    with pytest.raises(DataError, match="checksums"):
        download_dataset(spec, get_nips2017_directory())
    assert edited.read_bytes() == b"edited"
