"""Render sections as Markdown, with user-supplied names escaped."""

import re
from collections.abc import Iterable

from bench.reporting.document import Heading, Note, Section
from bench.reporting.text import MetricText, replace_unprintable

MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|&~$#]|(?<=\])[(:]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )")


def render_markdown(sections: Iterable[Section]) -> str:
    """Return `sections` as GitHub-flavored Markdown."""
    blocks = []
    for section in sections:
        if isinstance(section, Heading):
            marker = "##" if section.setup else "###"
            blocks += [f"{marker} {_escape_text(section.text)}", _escape_text(section.setup)]
        elif isinstance(section, Note):
            blocks += map(_escape_text, section.lines)
        else:
            header, *rows = (f"| {' | '.join(map(_render_cell, row))} |" for row in section.rows)
            body = "\n".join([header, "|---" * len(section.rows[0]) + "|", *rows])
            blocks += [_escape_text(section.title), body, _escape_text(section.footnote)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_cell(cell: str) -> str:
    if isinstance(cell, MetricText) and cell.is_best:
        return cell.replace(cell.number, f"**{cell.number}**", 1)
    return _escape_text(cell)


def _escape_text(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", replace_unprintable(text))
