import hashlib
import pickle
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR100

from bench.common.errors import DataError
from datamodules.class_names import map_directories_to_classes
from datamodules.datasets import list_data, list_splits
from datamodules.uniform_size import load_samples_at_uniform_size
from tests.helpers import save_image, save_tinted_dataset


def get_names(listing):
    return {item.name for item in listing.items}


def test_list_splits_splits_digits():
    train, test = list_splits("digits")
    assert (len(train.items), len(test.items)) == (1198, 599)
    assert get_names(list_data("digits")) == get_names(test) and not get_names(train) & get_names(
        test
    )
    assert [item.label for item in train.items[:10]] == list(range(10))
    assert (test.items[0].source.shape, test.items[0].source.dtype) == ((3, 32, 32), torch.uint8)


def test_list_splits_maps_test_labels_to_training_classes(tmp_path):
    save_tinted_dataset(tmp_path, {"Train": 1, "val": 1})
    shutil.rmtree(tmp_path / "val/blue")
    assert [(item.name, item.label) for item in list_splits(str(tmp_path)).test.items] == [
        ("green/green0.png", 1),
        ("red/red0.png", 2),
    ]
    save_image(tmp_path / "val/pink/a.png")
    with pytest.raises(DataError, match="'pink', which the training split lacks"):
        list_splits(str(tmp_path))


def test_list_splits_is_stable_when_files_are_added(tmp_path):
    before = list_splits(str(save_tinted_dataset(tmp_path, {"": 20}, side=2)))
    after = list_splits(str(save_tinted_dataset(tmp_path, {"": 60}, side=2)))
    assert all(get_names(old) < get_names(new) for old, new in zip(before, after, strict=True))
    assert not get_names(after.train) & get_names(after.test)
    assert len(after.test.items) == pytest.approx(36, abs=12)


def test_list_splits_rejects_unlabeled_images(tmp_path):
    save_image(tmp_path / "a.png")
    for data in (str(tmp_path), "samples"):
        with pytest.raises(DataError, match="no labels"):
            list_splits(data)


def test_map_directories_prefers_model_class_names():
    assert map_directories_to_classes(["1", "10"], 3, ["1", "10", "2"]) == [0, 1]
    class_names = ["bee", "cup", "maple_tree"]
    assert map_directories_to_classes(["Maple Tree", "bee"], 3, class_names) == [2, 0]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([(8, 6)] * 20, (8, 6)), ([(8, 6)] * 19 + [(6, 8)], (16, 16)), ([(40, 40)], (16, 16))],
)
def test_load_samples_at_uniform_size_resizes_mixed_or_large_images(tmp_path, sizes, expected):
    for index, size in enumerate(sizes):
        save_image(tmp_path / f"{index:02}.png", size=size)
    samples = load_samples_at_uniform_size(list_data(str(tmp_path)).items, None, (16, 16))
    assert {sample.read().shape[1:] for sample in samples} == {expected}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Two images in the official layout, with torchvision's checksums patched to match."""
    directory = tmp_path / "extracted/cifar-100-python"
    directory.mkdir(parents=True)
    pixels = np.repeat(np.uint8([[10, 20, 30], [40, 50, 60]]), 1024, axis=1)
    files = {
        "train": {"data": pixels, "fine_labels": [1, 0]},
        "test": {"data": pixels[1:], "fine_labels": [1]},
        "meta": {"fine_label_names": ["apple", "bee"]},
    }
    digests = {}
    for name, content in files.items():
        (directory / name).write_bytes(pickle.dumps(content))
        digests[name] = hashlib.md5(pickle.dumps(content)).hexdigest()
    with tarfile.open(archive_path := tmp_path / "archive.tar.gz", "w:gz") as tar:
        tar.add(directory, directory.name)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/{archive_path.name}"
    )
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(archive_path.read_bytes()).hexdigest())
    monkeypatch.setattr(CIFAR100, "train_list", [["train", digests["train"]]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", digests["test"]]])
    monkeypatch.setitem(CIFAR100.meta, "md5", digests["meta"])
    yield directory
    server.shutdown()
    server.server_close()


def test_cifar100_is_downloaded_once_or_read_from_path(archive, tmp_path):
    for data in ("cifar100", "cifar100", str(archive), str(archive.parent)):
        train, test = list_splits(data)
        assert [item.name for item in train.items] == ["bee/00000.png", "apple/00001.png"]
        assert test.items[0].source[:, 5, 7].tolist() == [40, 50, 60]
        (tmp_path / "archive.tar.gz").unlink(missing_ok=True)


def test_cifar100_rejects_unofficial_pickles(archive, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    (archive / "test").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(DataError, match="not an official copy"):
        list_splits(str(archive))
    assert not (tmp_path / "executed").exists()
    (tmp_path / "archive.tar.gz").unlink()
    with pytest.raises(DataError, match="Cannot download"):
        list_splits("cifar100")


@pytest.mark.parametrize(
    ("train", "test", "extra_path"),
    [
        ("train", "test", "annotations/"),
        ("train", "val", "unlabeled/0.png"),
        ("Training", "Testing", "notes/"),
        ("seg_train", "seg_test", "seg_pred/0.png"),
        ("training_set", "test_set", "notes/"),
    ],
)
def test_list_splits_recognizes_split_directory_names(tmp_path, train, test, extra_path):
    for split in (train, test):
        for name in ("cat", "dog"):
            save_image(tmp_path / split / name / f"{split}.png")
    (save_image if extra_path.endswith(".png") else Path.mkdir)(tmp_path / extra_path)
    splits = list_splits(str(tmp_path))
    assert splits.train.class_directories == ["cat", "dog"]
    assert [item.name for item in splits.test.items] == [f"cat/{test}.png", f"dog/{test}.png"]
    assert list_data(str(tmp_path)).items == splits.test.items


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["invalid", "valid"], ["bullet_train", "test_tube"]]
)
def test_list_data_keeps_classes_named_like_splits(tmp_path, classes):
    for name in classes:
        save_image(tmp_path / name / "0.png")
    assert list_data(str(tmp_path)).class_directories == classes


def test_list_data_is_unlabeled_for_images_and_empty_directory(tmp_path):
    save_image(tmp_path / "images/0.png")
    (tmp_path / "annotations").mkdir()
    assert not list_data(str(tmp_path)).is_labeled
