"""Reports, from stored records alone."""

import base64
import io
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

from bench.cli.main import main
from bench.reporting.document import Table
from bench.reporting.markdown import render_markdown
from bench.reporting.text import format_table, replace_unprintable
from tests.helpers import read_csv

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "compatibility"
SPECIAL_NAME = "=<b>&_%$#{}~^\\|[x](y)*日本--"


class ParsedHtml(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def get_attributes(self, tag_name):
        return [attributes for tag, attributes in self.tags if tag == tag_name]

    def decode_images(self, alt):
        uris = [image["src"] for image in self.get_attributes("img") if image["alt"] == alt]
        pngs = [base64.b64decode(uri.split(",")[1]) for uri in uris]
        return [np.array(Image.open(io.BytesIO(png))) for png in pngs]


@pytest.fixture
def run_report(capsys):
    def run(*arguments, status=0):
        assert main(["report", *arguments, "out=report"]) == status
        output, errors = capsys.readouterr()
        assert max(map(len, output.splitlines()), default=0) <= 100
        return errors if status else read_csv(Path("report/transfer.csv"))

    return run


def drop_mean_rows(rows):
    return [row for row in rows if row["victim"] != "transfer mean"]


def test_report_needs_no_model_data_or_image(work, run_report):
    expected_rows = work.run("svd=[false,true]", "eps=[8/255,16/255]")
    for directory in ("data", "run/images"):
        shutil.rmtree(directory)
    for file in ("nets.py", "run/results.csv", "run/means.csv"):
        Path(file).unlink()
    for row, expected in zip(drop_mean_rows(run_report("run")), expected_rows, strict=True):
        assert float(row.pop("seconds")) == pytest.approx(float(expected.pop("seconds")), abs=1e-4)
        assert float(row.pop("ssim")) == pytest.approx(float(expected.pop("ssim")), abs=2e-6)
        assert float(row.pop("psnr")) == pytest.approx(float(expected.pop("psnr")), abs=2e-6)
        assert row == expected | {"study": "1"}
    page = ParsedHtml(Path("report/report.html").read_text())
    links = [
        attributes[key]
        for _, attributes in page.tags
        for key in ("src", "href")
        if key in attributes
    ]
    assert links and all(link.startswith("data:") for link in links)
    titles = " ".join(image["alt"] for image in page.get_attributes("img"))
    assert all(name in titles for name in ("paired gain", "against seconds", "against budget"))
    images = [page.decode_images(view)[0] for view in ("clean", "adversarial", "perturbation")]
    assert [set(image.flat) for image in images] == [{20}, {28}, {255}]
    assert len({image.tobytes() for image in page.decode_images("clean")}) == 8
    assert "class 0" in page.texts and "class 1" in page.texts
    plot_count = sum(link.startswith("data:image/svg") for link in links)
    assert [path.read_bytes()[:4] for path in Path("report").glob("*.pdf")] == [
        b"%PDF"
    ] * plot_count
    run_report("run", "pictures=false")
    assert not ParsedHtml(Path("report/report.html").read_text()).decode_images("clean")


def test_report_merges_and_pairs_runs_on_same_images(work, run_report):
    work.run("out=a", "eps=16/255")
    work.run("out=b", "eps=6/255", "svd=[false,true]")
    work.run("out=c", "svd=true", "svd_beta=0.3", "chunk_size=2")
    work.run("out=fewer", "limit=5")
    rows = drop_mean_rows(run_report("a", "b", "c", "./a", "fewer"))
    assert [(row["study"], row["sweep"], row["success_rate"], row["svd_gain"]) for row in rows] == [
        ("1", "eps=6/255", "40.0", "n/a"),
        ("1", "eps=6/255 svd_beta=0.5", "40.0", "0.0"),
        ("1", "eps=16/255", "60.0", "n/a"),
        ("1", "eps=16/255 svd_beta=0.3", "60.0", "0.0"),
        ("2", "", "20.0", "n/a"),
    ]


def test_report_separates_different_cells_with_same_name(work, run_report):
    work.run("out=a")
    work.run("out=b", "svd=true", "attacks=[{name: mi-fgsm, momentum: {decay: 0.5}}]")
    work.run("out=c", "victims=[{model: nets.py:source, name: 'nets.py:victim'}]")
    rows = drop_mean_rows(run_report("a", "b", "c"))
    assert [(row["study"], row["sweep"], row["svd_gain"]) for row in rows] == [
        ("1", "run=a", "n/a"),
        ("1", "run=b", "n/a"),
        ("2", "", "n/a"),
    ]


def test_report_with_all_includes_earlier_runs_and_score_runs(work, run_report):
    (first_row,) = work.run()
    work.run("eps=6/255")
    assert [row["success_rate"] for row in drop_mean_rows(run_report("run"))] == ["40.0"]
    settings = (
        f"adversarial=run/{first_row['images_dir']}",
        "attack=theirs",
        "victims=nets.py:victim",
    )
    assert main(["score", "data=data", *settings, "wandb=off", "out=scored"]) == 0
    assert main(["score", "scored/config.yaml", "devices=1"]) == 0  # Older runs stored it.
    work.capsys.readouterr()
    rows = drop_mean_rows(run_report("run", "scored", "all=true"))
    assert [(row["attack"], row["sweep"], row["success_rate"], row["study"]) for row in rows] == [
        ("mi-fgsm", "eps=6/255", "40.0", "1"),
        ("mi-fgsm", "eps=16/255", "60.0", "1"),
        ("theirs", "eps=16/255", "60.0", "1"),
    ]


def test_report_rejects_damaged_records(work, run_report):
    assert "no finished run" in run_report("run", status=2)
    work.run()
    original = Path("run/records.csv").read_bytes()
    for content in (
        original[: original.rindex(b"\n", 0, -1) + 1],
        original.replace(b",0,0,1,", b",0,0,0,"),
    ):
        Path("run/records.csv").write_bytes(content)
        assert "records.csv is damaged" in run_report("run", status=2)
    (archive,) = Path("run").glob("store/commands/*/records.csv.gz")
    archive.write_bytes(archive.read_bytes()[:-9])
    assert "records.csv.gz is damaged" in run_report("run", "all=true", status=2)
    for text in (Path("run/run.json").read_text().replace("0.0627", "0.0127"), "[]"):
        Path("run/run.json").write_text(text)
        assert "run.json is damaged" in run_report("run", status=2)
    shutil.copytree(FIXTURE_DIRECTORY / "format-1/run", "old")
    lines = Path("old/records.csv").read_text().splitlines(keepends=True)
    Path("old/records.csv").write_text("".join(lines[:-1]))
    assert "lacks rows" in run_report("old", status=2)


def test_report_reads_format_1_runs(tmp_path, monkeypatch, run_report):
    monkeypatch.chdir(tmp_path)
    transfer_run = FIXTURE_DIRECTORY / "format-1/run"
    detect_run = FIXTURE_DIRECTORY / "format-1-detection/detect"
    directories = transfer_run, detect_run, detect_run.parent / "classifier"
    rows = run_report(*map(str, directories), "all=true")
    expected_rows = read_csv(transfer_run / "results.csv")
    assert [row["success_rate"] for row in rows] == [row["success_rate"] for row in expected_rows]
    rows = read_csv(Path("report/detection.csv"))
    for row, expected in zip(rows, read_csv(detect_run / "results.csv"), strict=True):
        assert (expected | {"study": "2", "adaptive_success": "n/a"}).items() <= row.items()


@pytest.fixture
def special_name_rows(work, run_report):
    Path("data/labels.csv").unlink()
    Path("data/20.png").rename("data/0<b>&_%.png")
    Path("data/30.png").rename("data/=1+1.png")
    victims = f"victims=[{{model: nets.py:victim, name: '{SPECIAL_NAME}'}}]"
    work.run(victims, f"attacks=[{{name: '[{SPECIAL_NAME * 5}', parts: mi-fgsm}}]", "seed=[0,1]")
    return run_report("run")


def test_report_escapes_special_characters_in_names(special_name_rows):
    assert special_name_rows[0]["victim"] == f"'{SPECIAL_NAME}"
    assert "'=1+1.png" in {row["image"] for row in read_csv(Path("run/records.csv"))}
    page = ParsedHtml(Path("report/report.html").read_text())
    assert SPECIAL_NAME in "".join(page.texts) and any(
        text.startswith("0<b>&_%.png") for text in page.texts
    )
    assert "b" not in dict(page.tags)
    assert r"=\textless{}b\textgreater{}\&\_\%\$\#\{\}" in Path("report/report.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_render_latex_output_compiles(special_name_rows, trained, run_report):
    run_report("run", str(trained / "detect"))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "report.tex"]
    subprocess.run(command, cwd="report", check=True)


@given(st.text("ab1 _*`[]()<>|&\\~$#!:;-", min_size=1).filter(lambda text: text == text.strip()))
def test_render_markdown_cell_round_trips_through_parser(name):
    markdown = render_markdown([Table("T", [["x"], [name]])])
    page = ParsedHtml(MarkdownIt().enable(["table", "strikethrough"]).render(markdown))
    assert page.tags[-1][0] == "td" and [text for text in page.texts if text != "\n"][-1] == name


@given(st.lists(st.text(max_size=150), min_size=3, max_size=12), st.sampled_from([None, 1, 2]))
def test_format_table_fits_terminal_and_keeps_all_characters(cells, key_column_count):
    cells = [cell * 9 for cell in cells]
    text = format_table([["-"] * len(cells), cells], key_column_count)
    assert max(map(len, text.splitlines())) <= 100
    assert set(replace_unprintable("".join(cells))) <= {*text, " "}
