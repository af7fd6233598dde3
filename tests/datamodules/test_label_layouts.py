"""Label files in the layouts in which data sets are distributed."""

import pytest

from bench.common.errors import DataError
from datamodules.class_names import map_directories_to_classes
from datamodules.datasets import list_data, list_splits
from tests.helpers import save_image

TENCH, SPRINGER = "n01440764", "n02102040"  # ImageNet's classes 0 and 217.


@pytest.fixture
def create_files(tmp_path):
    """Return a function that creates images by name, and text files from a mapping."""

    def create(image_names, texts):
        for name in image_names:
            save_image(tmp_path / "set" / name)
        for name, text in texts.items():
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tmp_path / "set"

    return create


def get_classes(listing):
    names = listing.class_directories
    return [(item.name, names[item.label] if names else item.label) for item in listing.items]


@pytest.mark.parametrize(
    "data", ["", "LOC_val_solution.csv", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val"]
)
def test_list_data_reads_kaggle_imagenet(create_files, data):
    names = ["val/v1", "val/v2", "test/t1", f"train/{TENCH}/a", f"train/{SPRINGER}/b"]
    header = "ImageId,PredictionString\n"
    root = create_files(
        [f"ILSVRC/Data/CLS-LOC/{name}.JPEG" for name in names],
        {
            "LOC_val_solution.csv": f"{header}v2,{SPRINGER} 1 2 3 4 {SPRINGER} 5 6 7 8 \n"
            f"v1,{TENCH} 1 2 3 4 \n",
            "LOC_train_solution.csv": f"{header}a,{TENCH} 1 2 3 4\n",
            "LOC_sample_submission.csv": f"{header}t1,{TENCH} 1 2 3 4\n",
            "ILSVRC/ImageSets/CLS-LOC/val.txt": "v1 1\nv2 2\n",
        },
    )
    listing = list_data(str(root / data))
    assert get_classes(listing) == [("v2.JPEG", SPRINGER), ("v1.JPEG", TENCH)]
    assert map_directories_to_classes(listing.class_directories, 1000) == [0, 217]
    assert listing.unlisted_count == 0
    train, test = list_splits(str(root))
    assert len(train.items) == 2 and test.items == listing.items


@pytest.mark.parametrize("data", ["", "val", "val/val_annotations.txt"])
def test_list_data_reads_tiny_imagenet(create_files, data, caplog):
    names = [
        "val/images/v",
        "test/images/t",
        f"train/{TENCH}/images/a",
        f"train/{SPRINGER}/images/b",
    ]
    root = create_files(
        [f"{name}.JPEG" for name in names],
        {"val/val_annotations.txt": f"v.JPEG\t{SPRINGER}\t0\t32\t44\t62\n", "wnids.txt": TENCH},
    )
    assert get_classes(list_data(str(root / data))) == [("v.JPEG", SPRINGER)]
    assert [item.label for item in list_splits(str(root)).test.items] == [1]
    assert "ignored" not in caplog.text


@pytest.mark.parametrize("data", ["", "val", "val.txt"])
@pytest.mark.parametrize("prefix", ["", "val/"])
def test_list_data_reads_caffe_lists(create_files, data, prefix):
    root = create_files(
        ["val/a b.JPEG", "train/x/a b.JPEG", "train/y/c.JPEG"],
        {"val.txt": f"{prefix}a b.JPEG 65\n", "train.txt": "x/a b.JPEG 65\ny/c.JPEG 3\n"},
    )
    assert get_classes(list_data(str(root / data))) == [("a b.JPEG", 65)]
    assert [item.label for item in list_splits(str(root)).train.items] == [65, 3]


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("any.csv", "filename,class\nb.png,dog\na.png,sea lion\n"),
        ("any.csv", "b.png,dog\na.png,sea lion\n"),
        ("labels.txt", "b.png\tdog\na.png\tsea lion\n"),
        ("metadata.csv", "file_name,label\nb.png,dog\na.png,sea lion\n"),
        (
            "metadata.jsonl",
            '{"file_name":"b.png","label":"dog"}\n{"label":"sea lion","file_name":"a"}',
        ),
    ],
)
def test_list_data_reads_class_names(create_files, filename, text):
    root = create_files(["a.png", "b.png"], {filename: text})
    assert get_classes(list_data(str(root))) == [("b.png", "dog"), ("a.png", "sea lion")]


@pytest.mark.parametrize("header", ["filename,label", "id,class"])
def test_list_splits_reads_one_table_per_split(create_files, header):
    texts = {"train.csv": f"{header}\na,cat\nb,dog\n", "test.csv": f"{header}\nc,dog\n"}
    root = create_files([f"images/{name}.png" for name in "abc"], texts)
    train, test = list_splits(str(root))
    assert [item.label for item in train.items + test.items] == [0, 1, 1]
    assert get_classes(list_data(str(root))) == [("c.png", "dog")]


def test_list_data_prefers_table_to_unlabeled_test_directory(create_files):
    texts = {"labels.csv": "id,breed\na,pug\n", "sample_submission.csv": "id,label\nb,0\n"}
    root = create_files(["train/a.jpg", "test/b.jpg"], texts)
    assert get_classes(list_data(str(root))) == [("train/a.jpg", "pug")]


@pytest.mark.parametrize("table", ["labels.csv", "tables/labels.csv"])
def test_list_data_reads_absolute_paths(create_files, tmp_path, table):
    names = ["x/a.png", "y/a.png"]
    rows = [f"{tmp_path / 'set' / name},{label}" for label, name in enumerate(names)]
    root = create_files(names, {table: "\n".join(["path,label", *rows])})
    listing = list_data(str(root / table))
    assert get_classes(listing) == [("x/a.png", 0), ("y/a.png", 1)]
    assert [item.source for item in listing.items] == [root / name for name in names]


def test_list_data_rejects_absolute_path_into_other_directory(create_files):
    root = create_files(["test/a.png"], {"labels.csv": "path,label\n/absent/train/a.png,1\n"})
    with pytest.raises(DataError, match="1 missing"):
        list_data(str(root))


@pytest.mark.parametrize(
    ("image_names", "texts", "expected"),
    [
        (["x/a.png", "y/b.png"], {}, [("x/a.png", "x"), ("y/b.png", "y")]),
        (["a.png", "b.png"], {"mine.csv": "file,label\na.png,1\n"}, [("a.png", 1)]),
    ],
)
def test_list_data_reports_table_of_lower_precedence(
    create_files, caplog, image_names, texts, expected
):
    root = create_files(image_names, texts | {"val.txt": "b.png 5\n"})
    assert get_classes(list_data(str(root))) == expected
    assert "val.txt" in caplog.text and "ignored" in caplog.text


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("val/metadata.csv", "file_name,text\na.png,A dog.\n"),
        ("val/scores.csv", "a.png,0.93\n"),
        ("val/answers.txt", "490\n"),
        ("val/annotations/instances.json", "{}"),
        ("ILSVRC2012_validation_ground_truth.txt", "490\n"),
        ("val.txt", "a 1\n"),
        ("labels.csv", "filename,label\na.png,1\n"),
    ],
)
def test_list_data_reports_unused_label_file(create_files, caplog, filename, text):
    root = create_files(["val/a.png"], {filename: text})
    assert not list_data(str(root / "val")).is_labeled
    assert str(root / filename) in caplog.text


def test_list_data_requires_adjacent_table_only_for_its_own_split(create_files, caplog):
    root = create_files(["val/a.png", "val_subset/a.png"], {"val.txt": "a.png 1\nb.png 2\n"})
    assert not list_data(str(root / "val_subset")).is_labeled and "1 missing" in caplog.text
    with pytest.raises(DataError, match="1 missing"):
        list_data(str(root / "val"))
