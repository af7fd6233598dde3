"""Render sections as a LaTeX document whose tables can be pasted into a paper."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from bench.reporting.document import INTERVAL_LABEL, Heading, Note, Section, Table, split_columns
from bench.reporting.text import MetricText, replace_unprintable, split_words, to_slug

MAX_ROWS_PER_FLOAT, MAX_COLUMNS_PER_FLOAT = 36, 9
MAX_PENDING_FLOATS = 12  # LaTeX fails when its queue of unplaced floats overflows.
HEADER_WIDTH = 12  # In characters. A longer header continues on another line.
PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{times,booktabs,graphicx}
\setlength{\textwidth}{6.5in}\setlength{\oddsidemargin}{0in}\setlength{\parindent}{0in}
\setlength{\belowcaptionskip}{4pt}
\begin{document}\sloppy"""
TABLE_STYLE = r"\centering\small\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}"
SHRINK_TO_LINE_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
NORM_SYMBOLS = {"L-inf": r"$L_\infty$", "L2": "$L_2$"}


def render_latex(sections: Iterable[Section]) -> str:
    """Return `sections` as a complete document. Each table is a float with a unique label, and a
    caption that states its study's images and budget."""
    blocks, subject, setup, label_counts = [PREAMBLE], "", "", Counter[str]()
    for section in sections:
        if isinstance(section, Heading) and section.setup:
            subject, setup = "", section.setup
            blocks += [r"\clearpage"] * bool(label_counts)
            blocks.append(rf"\section*{{{_escape_text(section.text)}}}")
        elif isinstance(section, Heading):
            subject = section.text
        elif isinstance(section, Note):
            blocks += map(_escape_text, section.lines)
        else:
            for table in _split_table(section):
                name = to_slug(f"{subject} {re.split(r'[,(\[]', section.title)[0]}")
                label_counts[name] += 1
                label = (
                    f"tab:{name}:{count}" if (count := label_counts[name]) > 1 else f"tab:{name}"
                )
                blocks.append(_render_float(table, _render_caption(table, subject, setup), label))
                if label_counts.total() % MAX_PENDING_FLOATS == 0:
                    blocks.append(r"\clearpage")
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _split_table(table: Table) -> Iterator[Table]:
    for part in split_columns(table, MAX_COLUMNS_PER_FLOAT):
        header, *rows = part.rows
        for start in range(0, len(rows), MAX_ROWS_PER_FLOAT):
            title = f"{table.title} (continued)" if start else part.title
            yield part._replace(title=title, rows=[header, *rows[start:][:MAX_ROWS_PER_FLOAT]])


def _render_caption(table: Table, subject: str, setup: str) -> str:
    metrics = [cell for row in table.rows for cell in row if isinstance(cell, MetricText)]
    setup = re.sub(r"\b(L-inf|L2)(?= \d)", lambda m: NORM_SYMBOLS[m[0]], _escape_text(setup))
    sentences = [*map(_escape_text, (table.title.replace(INTERVAL_LABEL, ""), subject)), setup]
    if any(metric.bounds for metric in metrics):
        sentences.append(r"Subscripts and superscripts bound the 95\% interval")
    if any(metric.is_best for metric in metrics):
        sentences.append("The best at each budget is in bold")
    sentences.append(_escape_text(table.footnote))
    return " ".join(f"{sentence.removesuffix('.')}." for sentence in sentences if sentence)


def _render_float(table: Table, caption: str, label: str) -> str:
    header, *body = table.rows
    alignments = "".join(
        "r" if any(isinstance(cell, MetricText) for cell in column) else "l"
        for column in zip(*body, strict=True)
    )
    cells = [map(_render_header, header, alignments), *(map(_render_cell, row) for row in body)]
    # The braces keep a leading [ or * from being parsed as an option of the preceding \\.
    first, *rows = (re.sub(r"^(?=\s*[\[*])", "{}", " & ".join(row)) + r" \\" for row in cells)
    return "\n".join(
        [
            *(r"\begin{table}[!htbp]", rf"\caption{{{caption}}}", rf"\label{{{label}}}"),
            *(TABLE_STYLE, SHRINK_TO_LINE_WIDTH, rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}"),
            *(r"\toprule", first, r"\midrule", *rows),
            *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
        ]
    )


def _render_header(text: str, alignment: str) -> str:
    lines = [""]
    for word in split_words(text.removesuffix(INTERVAL_LABEL)):
        if len(lines[-1] + word.rstrip()) > HEADER_WIDTH and len(lines[-1]) > 2:
            lines.append("")
        lines[-1] += word
    if len(lines) == 1:
        return NORM_SYMBOLS.get(text) or _escape_text(lines[0])
    stack = r"\\{}".join(_escape_text(line.strip()) for line in lines)
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{stack}\end{{tabular}}"


def _render_cell(cell: str) -> str:
    if not isinstance(cell, MetricText):
        return _escape_text(cell)
    number = re.sub(r"^[-+]", r"$\g<0>$", cell.number)
    text = rf"\textbf{{{number}}}" if cell.is_best else number
    if not cell.bounds:
        return text
    low, high = (bound.replace("inf", r"\infty") for bound in cell.bounds)
    return rf"{text}\,{{\scriptsize$_{{{low}}}^{{{high}}}$}}"


def _escape_text(text: str) -> str:
    """pdfLaTeX fails on a character outside its fonts, so that is written as its code point."""
    characters = (
        ESCAPES.get(character, character)
        if character.isascii() or "À" <= character <= "ÿ"
        else f"(U+{ord(character):04X})"
        for character in replace_unprintable(text)
    )
    return re.sub("-(?=-)", "-{}", "".join(characters))
