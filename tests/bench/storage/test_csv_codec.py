"""The CSV codec keeps every value, and rejects malformed content."""

from dataclasses import astuple, dataclass, fields

import pandas as pd
import pytest

from bench.common.errors import CorruptRunError
from bench.storage.csv_codec import decode_csv, encode_csv, read_dataframe
from bench.storage.files import to_bytes

HEADER = b"image,label,target,score,flagged,dead,sweep\r\n"
NAMES = ["007", "1e3", "NA", "n/a", "nan", "true", "=1+1", "-1", "'a", " a ", 'a,"b"', "a\r\nb"]
NAMES += ["'=x", "''=x", "'-1,2", "./'=x", "././'=x", "./a"]
NON_UTF8_NAME = b"caf\xe9.png".decode(errors="surrogateescape")


@dataclass
class Row:
    image: str
    label: int = -1
    target: int | None = None
    score: float | None = 0.1 + 0.2
    flagged: bool = True
    dead: bool | None = None
    sweep: str = ""


def test_encode_csv_writes_stored_format():
    rows = [Row("=1+1"), Row(NON_UTF8_NAME, 2, 3, None, False, True, "eps=8/255")]
    assert to_bytes(encode_csv(rows, Row)) == HEADER + (
        b"'=1+1,-1,n/a,0.3,true,n/a,\r\ncaf\xe9.png,2,3,n/a,false,true,eps=8/255\r\n"
    )


@pytest.mark.parametrize("name", [*NAMES, NON_UTF8_NAME, ""], ids=ascii)
def test_csv_round_trip_keeps_image_name(name):
    rows = [Row(name), Row(name, 7, 2**53 + 1, None, False, False, "seed=1")]
    content = to_bytes(encode_csv(rows, Row, exact=True))
    assert decode_csv(content, Row) == rows
    frame = read_dataframe(content, Row)
    assert [
        tuple(None if pd.isna(value) else value for value in row)
        for row in frame.itertuples(index=False)
    ] == [astuple(row) for row in rows]
    assert frame.groupby(["image", "sweep"]).size().tolist() == [1, 1]


def test_decode_csv_keeps_apostrophes_of_stored_names():
    rows = decode_csv(b"image\r\n'=x\r\n''=x\r\n'a\r\n", Row)
    assert [row.image for row in rows] == ["=x", "''=x", "'a"]


@pytest.mark.parametrize("content", [b"", HEADER, HEADER + b"007,1,n/a,n/a,true,n/a,\r\n"])
def test_read_dataframe_dtypes_do_not_depend_on_content(content):
    frame = read_dataframe(content, Row)
    assert list(frame.columns) == [field.name for field in fields(Row)]
    expected = ["string", "int64", "Int64", "float64", "bool", "boolean", "string"]
    assert list(map(str, frame.dtypes)) == expected


def test_read_dataframe_reads_study_column():
    content = to_bytes(encode_csv([Row("a"), Row("b")], Row, study=[1, 3]))
    assert read_dataframe(content, Row).study.tolist() == [1, 3]


def test_decode_csv_uses_defaults_for_missing_columns():
    assert decode_csv(b"image,label\r\na,2\r\n", Row) == [Row("a", 2)]
    with pytest.raises(CorruptRunError, match=r"required column.*image"):
        decode_csv(b"label\r\n2\r\n", Row)


@pytest.mark.parametrize("decode", [decode_csv, read_dataframe])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + b"a,1,2,0.5,true,true", "line 2: expected 7 cells, got 6"),
        (HEADER + b"a,1,2,0.5,true,true,,extra\r\n", "expected 7 cells, got 8"),
        (HEADER + b"a,n/a,2,0.5,true,true,\r\n", "line 2.*'n/a'"),
        (HEADER + b"a,1,2,0.5,yes,true,\r\n", "expected true or false, got 'yes'"),
        (b"image,color\r\na,1\r\n", "unknown column 'color'"),
    ],
)
def test_csv_reader_rejects_malformed_content(decode, content, message):
    with pytest.raises(CorruptRunError, match=message):
        decode(content, Row)
