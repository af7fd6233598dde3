"""Files that embed their images: .npz and Parquet."""

import io
import json
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

from bench.common.errors import DataError
from datamodules.datasets import list_data, list_splits
from datamodules.samples import load_samples

IMAGES = np.random.default_rng(0).integers(256, size=(3, 6, 5, 3), dtype=np.uint8)
GRAY, LABELS = IMAGES[..., 0], np.array([2, 0, 1])


def read_pixels(items):
    return np.stack([sample.read().permute(1, 2, 0) for sample in load_samples(items)])


def get_labels(listing):
    return [item.label for item in listing.items]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"images": IMAGES, "labels": LABELS}, IMAGES),
        ({"X": IMAGES.transpose(0, 3, 1, 2) / 255, "y": np.eye(3)[LABELS]}, IMAGES),
        ({"arr_0": IMAGES, "arr_1": LABELS.astype(float)}, IMAGES),
        ({"data": IMAGES, "targets": np.array([b"emu", b"cat", b"dog"])}, IMAGES),
        ({"test_images": GRAY, "test_labels": LABELS[:, None]}, np.stack([GRAY] * 3, -1)),
    ],
)
def test_list_data_reads_npz(tmp_path, arrays, expected):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    listing = list_data(str(tmp_path / "a.npz"))
    assert get_labels(listing) == [2, 0, 1]
    assert np.array_equal(read_pixels(listing.items), expected)


def test_list_splits_reads_npz_splits_and_reports_unused_array(tmp_path, caplog):
    arrays = {"x_train": IMAGES[:2], "y_train": LABELS[:2], "x_test": IMAGES[2:], "y_test": [1]}
    np.savez(tmp_path / "a.npz", **arrays, coarse=LABELS)
    assert list(map(get_labels, list_splits(str(tmp_path / "a.npz")))) == [[2, 0], [1]]
    assert "coarse" in caplog.text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "labels": np.array([{}, {}, {}])}, "allow_pickle"),
        ({"images": IMAGES, "labels": LABELS[:2]}, "same length"),
        ({"images": IMAGES, "labels": LABELS + 0.5}, "one integer"),
        ({"images": IMAGES, "labels": np.ones((3, 2))}, "one integer"),
        ({"images": IMAGES.reshape(3, -1)}, r"a\.npz.*\(90,\)"),
        ({"weights": IMAGES}, "it has weights"),
        ({"images": np.zeros((10**7, 0))}, "3,000,000 rows"),
        ({"images": np.broadcast_to(np.uint8(0), (70, 1024, 1024))}, "expands to 73,"),
    ],
)
def test_list_data_rejects_invalid_npz(tmp_path, arrays, message):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    with pytest.raises(DataError, match=message):
        list_data(str(tmp_path / "a.npz"))


def test_list_data_rejects_npz_header_larger_than_content(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "u1", "fortran_order": False, "shape": (2**20, 2**20, 2**20)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match=r"Cannot read .*a\.npz"):
        list_data(str(tmp_path / "a.npz"))


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def save_parquet(path, labels, contents=None):
    """Write the schema and metadata of the Hugging Face `datasets` library."""
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    images = [{"bytes": content, "path": None} for content in contents or map(encode_png, IMAGES)]
    label_feature = {"names": ["emu", "cat", "dog"], "_type": "ClassLabel"}
    info = {"info": {"features": {"img": {"_type": "Image"}, "label": label_feature}}}
    table = arrow.table(
        {"img": images, "label": labels}, metadata={"huggingface": json.dumps(info)}
    )
    parquet.write_table(table, path, row_group_size=2)
    return str(path)


def test_list_data_reads_parquet_with_class_names(tmp_path):
    listing = list_data(save_parquet(tmp_path / "a.parquet", LABELS))
    assert (get_labels(listing), listing.class_directories) == ([2, 0, 1], ["emu", "cat", "dog"])
    assert np.array_equal(read_pixels(listing.items), IMAGES)


def test_list_data_decodes_parquet_images_on_demand(tmp_path):
    contents = [encode_png(IMAGES[0]), None, b"corrupt"]
    items = list_data(save_parquet(tmp_path / "a.parquet", LABELS, contents)).items
    assert np.array_equal(read_pixels(items[:1]), IMAGES[:1])
    with pytest.raises(DataError, match=r"(?s)group 0, row 1.*group 1, row 0"):
        load_samples(items)


def test_list_splits_joins_parquet_shards_and_skips_unlabeled_split(tmp_path):
    (tmp_path / "data").mkdir()
    shards = {"train-0": [0] * 3, "train-1": [1] * 3, "validation-0": LABELS, "test-0": [-1] * 3}
    for name, labels in shards.items():
        save_parquet(tmp_path / f"data/{name}.parquet", labels)
    assert list(map(get_labels, list_splits(str(tmp_path)))) == [[0, 0, 0, 1, 1, 1], [2, 0, 1]]


def test_list_data_rejects_invalid_parquet(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"row 1\): expected a class index or name, got 3"):
        list_data(data := save_parquet(tmp_path / "a.parquet", [0, 3, 1]))
    (tmp_path / "a.parquet").write_text("version https://git-lfs")
    with pytest.raises(DataError, match="as Parquet"):
        list_data(data)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=r"spillover\[parquet\]"):
        list_data(data)
