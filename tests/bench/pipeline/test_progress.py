"""Progress on a terminal and in a redirected stderr."""

import sys

from bench.pipeline.progress import create_progress_bar


def show_progress(capsys):
    with create_progress_bar("craft", 2) as bar:
        bar.update()
        bar.update()
    return capsys.readouterr().err


def test_progress_with_redirected_stderr_writes_only_periodic_lines(capsys, monkeypatch):
    assert show_progress(capsys) == ""
    monkeypatch.setattr("bench.pipeline.progress.LOG_INTERVAL_SECONDS", 1e-9)
    lines = show_progress(capsys).split("\n")
    assert [line.partition(",")[0] for line in lines] == [
        "craft 1 of 2 img",
        "craft 2 of 2 img",
        "",
    ]


def test_progress_on_terminal_draws_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\rcraft: 100%|" in show_progress(capsys)
