"""The layout of tables and plots, from synthetic records."""

import re
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from bench.reporting.document import Table, split_columns
from bench.reporting.figures import list_figures
from bench.reporting.latex import render_latex
from bench.reporting.run_result import TransferResult
from bench.reporting.studies import build_study_sections
from bench.results.studies import build_transfer_study
from tests.bench.results.helpers import build_run


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr("bench.results.intervals.RESAMPLE_COUNT", 100)


@pytest.fixture
def draw_axes(monkeypatch):
    """A function that returns the first axes of each figure of some studies, by caption."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def draw(*studies):
        axes_by_study = []
        for study_figures in list_figures(list(studies)):
            axes_by_study.append({})
            for figure in study_figures:
                figure.render("pdf")
                axes_by_study[-1][figure.caption.rpartition("against ")[2]] = figures[-1].axes[0]
        return axes_by_study

    return draw


def build_study(attack_names, **axes):
    return build_transfer_study([build_run(attack_names, **axes)])


def test_latex_marks_best_at_each_budget_and_states_budget_in_captions():
    predictions = {("i-fgsm", 0.1): "1000", ("mi-fgsm", 0.1): "1100", ("i-fgsm", 0.2): "1111"}
    study = build_study(
        ["i-fgsm", "mi-fgsm"],
        eps=[0.1, 0.2],
        predict=lambda name, attack: predictions.get((name, attack.eps), "1110"),
    )
    text = render_latex(build_study_sections(study) * 2)
    summary = text[: text.index(r"\end{table}")]
    assert re.findall(r"(.*) & \\textbf{(.*?)}", summary) == [
        ("i-fgsm eps=0.2", "100.0"),
        ("mi-fgsm eps=0.1", "50.0"),
    ]
    captions, labels = (re.findall(rf"\\{name}{{(.*)}}", text) for name in ("caption", "label"))
    assert len(set(labels)) == len(captions) == text.count(r"\begin{table}")
    assert all(r"$L_\infty$ 0.1, $L_\infty$ 0.2" in caption for caption in captions)


def test_terminal_summary_of_large_grid_fits_one_screen_and_keeps_warnings():
    run = build_run(["i-fgsm", "mi-fgsm"], steps=list(range(1, 31)))
    run.manifest["caveats"] = {"unlisted_images": 7}
    text = str(TransferResult(Path("run"), {}, [build_transfer_study([run])]))
    lines = text.splitlines()
    assert 30 < len(lines) <= 40 and max(map(len, lines)) <= 100
    shown_count = sum("steps=" in line for line in lines)
    assert f"and {60 - shown_count} more row(s)" in text
    assert "7 image(s) were excluded" in text and "spillover report" in text
    assert "n/a" not in text and "SVD gain" not in text


def test_split_columns_repeats_keys_and_keeps_each_value_once():
    table = Table("T", [["key", *"abcdefg"], ["row", *"1234567"]], 1)
    assert ["".join(part.rows[1]) for part in split_columns(table, 3)] == [
        "row12",
        "row34",
        "row567",
    ]


def test_plots_have_true_positions_and_one_color_per_attack(draw_axes):
    first, second = draw_axes(
        build_study(["i-fgsm", "mi-fgsm"], steps=[20, 1, 2]), build_study(["mi-fgsm"], steps=[3, 4])
    )
    curves = first["gradients per image"].lines
    assert [list(line.get_xdata()) for line in curves] == [[1, 2, 20]] * 2
    assert first["Sweep of steps"].lines[-1].get_xydata()[:, 0].tolist() == [1, 2, 20]
    assert first["Sweep of steps"].lines[-1].get_color() == curves[0].get_color()
    assert curves[0].get_color() != curves[1].get_color()
    assert {axes.lines[-1].get_color() for axes in second.values()} == {curves[1].get_color()}


def test_study_with_one_cell_has_no_plot(draw_axes):
    assert draw_axes(build_study(["i-fgsm"], seed=[0, 1])) == [{}]
