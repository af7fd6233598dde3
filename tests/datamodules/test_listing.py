import pytest

from bench.common.errors import DataError
from datamodules.class_names import map_directories_to_classes
from datamodules.datasets import list_data
from datamodules.discovery import list_directory
from datamodules.image_io import read_image
from tests.helpers import save_image


def list_names_and_labels(path):
    return [(item.name, item.label) for item in list_directory(path).items]


@pytest.fixture
def directory(tmp_path):
    for name in ("images/b.png", "images/a.JPG", "images/unlisted.png"):
        save_image(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        b"filename,label,targeted_label\nb.png,7,1\na.JPG,0,2\n",
        b"filename,label\nb.png,7.000000000000000000e+00\na.JPG,0E0\n",
        b"ImageId,URL,TrueLabel,TargetClass,,,\nb,x,8,3,,,\na,y,1,4,,,\n",
        b"\xef\xbb\xbfFileName;Label\r\nb.png;7\r\na.jpg;0\r\n",
        b"My labels, final\n\n,File Name,,LABEL\n,b,,7.0\n,,,\n, a ,, 0\n\n",
        b"id,label\nb,7\na,0\n",
        b"id,filename,class\n1,b.png,7\n2,a.JPG,0\n",
        b"b.png,7\na.JPG,0\n",
        b"# From 0\nb.png 7\r\na.JPG   0 \r\n",
        b"filename label\nb.png 7\na.JPG 0\n",
        b"path,label\n/other/host/images/b.png,7\nC:\\sets\\a.JPG,0\n",
        b"sep=;\nlabel;image;author\n7,0;images\\b.png;Ren\xe9\n0;./images/a.JPG;\n",
        b'"filename"\t"label"\r"b.png"\t"7"\r"a.JPG"\t"0"\r"b.png"\t"7"',
    ],
)
def test_list_directory_reads_table_dialects(directory, table):
    (directory / "Labels.CSV").write_bytes(table)
    assert (
        list_names_and_labels(directory)
        == list_names_and_labels(directory / "Labels.CSV")
        == [("b.png", 7), ("a.JPG", 0)]
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"b.png,640,480\n", "no header"),
        (b"filename,width\nb.png,640\n", "no header"),
        ("filename,label\nb.png,7\n".encode("utf-16"), "UTF-8"),
        (b"filename,label\n", "no rows"),
        (b"filename,label\nb.png,cat\na,1\n", "line 2.*'cat'"),
        (b"filename,label\nb.png,cat\na,n/a\n", "line 3.*'n/a'"),
        (b"filename,label\nb.png,1.000\n", "line 2.*'1.000'"),
        (b"filename,label\nb.png,1.5\n", "line 2.*'1.5'"),
        (b"filename,label\nb.png\n", "line 2"),
        (b"filename,label,label\nb.png,1,2\n", "more than one column"),
        (b"filename,label\nb.png,1\nTotal,1\n", r"1 missing.*'Total' \(line 3\)"),
        (b"filename,label\nb.png,1\nb,2\n", "lines 2 and 3"),
        (
            b"filename,label\nb.png,1\nabsent.png,2\n../b.png,2\n",
            r"2 missing.*'absent.png' \(line 3\)",
        ),
    ],
)
def test_list_directory_rejects_invalid_table(directory, table, message):
    (directory / "labels.csv").write_bytes(table)
    with pytest.raises(DataError, match=message):
        list_directory(directory)


def test_list_directory_rejects_ambiguous_image_and_table(directory):
    save_image(directory / "images/b.jpg")
    (directory / "labels.csv").write_text("filename,label\nb,1\n")
    with pytest.raises(DataError, match=r"b\.jpg or images/b\.png"):
        list_directory(directory)
    (directory / "other.csv").write_text("filename,label\nb.png,1\n")
    with pytest.raises(DataError, match=r"labels\.csv and other\.csv"):
        list_directory(directory)


def test_list_directory_skips_hidden_and_non_image_files(directory):
    for name in (".DS_Store", "Thumbs.db", "._b.png", "notes.csv"):
        (directory / "images" / name).write_text("not an image")
    assert list_names_and_labels(directory / "images") == [
        ("a.JPG", None),
        ("b.png", None),
        ("unlisted.png", None),
    ]
    assert not list_directory(directory).is_labeled


def test_list_directory_interleaves_classes_of_held_out_split(tmp_path):
    for name in ("train/cat/0", "test/cat/1", "test/cat/2", "test/emu/3"):
        save_image(tmp_path / f"{name}.png")
    (tmp_path / "test/dog").mkdir()
    assert list_names_and_labels(tmp_path) == [("cat/1.png", 0), ("emu/3.png", 2), ("cat/2.png", 0)]


@pytest.mark.parametrize(
    ("directories", "class_count", "expected"),
    [
        (["n01440764", "n02102040", "n03888257"], 1000, [0, 217, 701]),
        (["English_springer", "parachute", "tench"], 1000, [217, 701, 0]),
        (["007", "10", "9"], 1000, [7, 10, 9]),
        (["n01440764", "n02102040", "n03888257"], 3, [0, 1, 2]),
    ],
)
def test_map_directories_matches_index_synset_name_or_order(directories, class_count, expected):
    assert map_directories_to_classes(directories, class_count) == expected


@pytest.mark.parametrize(
    ("directories", "class_count"), [(["cat", "dog"], 10), (["crane", "tench"], 1000)]
)
def test_map_directories_rejects_unmatched_names(directories, class_count):
    with pytest.raises(DataError, match="Cannot match 2 class directories"):
        map_directories_to_classes(directories, class_count)


def test_list_data_reads_samples_without_download():
    listing = list_data("samples")
    shapes = [read_image(item.source, listing.side).shape for item in listing.items]
    assert shapes == [(3, 299, 299)] * 8


def test_list_data_rejects_built_in_name_shadowed_by_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "samples/local.png")
    with pytest.raises(DataError, match=r"data=\./samples"):
        list_data("samples")
    assert [item.name for item in list_data("./samples").items] == ["local.png"]
