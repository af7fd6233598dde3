"""Render self-contained HTML, which needs no other file, script or network connection."""

import base64
from functools import partial
from typing import Any

import jinja2

from bench.reporting.document import Heading, Note, Section, Table, split_columns
from bench.reporting.examples import read_examples
from bench.reporting.figures import Figure
from bench.reporting.studies import build_provenance_note, build_study_sections
from bench.reporting.text import replace_unprintable, split_words
from bench.results.studies import Study

MAX_COLUMN_COUNT = 10  # Beside the key columns, in the page's width of 1,240 px.


def render_html(
    studies: list[Study],
    figures: list[list[Figure]],
    expectation_sections: list[Section],
    include_examples: bool,
) -> str:
    """Return the report page: a summary of `expectation_sections` and `studies`, and then each
    study's `figures`, other tables and example images (if `include_examples`)."""
    return _load_template("page.html").render(
        studies=list(map(partial(_build_study_context, include_examples), studies, figures)),
        expectation_sections=expectation_sections,
    )


def render_notebook_html(sections: list[Section], studies: list[Study]) -> str:
    """Return `sections` and the example images of `studies` as an HTML fragment for Jupyter."""
    examples = [example for study in studies for example in read_examples(study.runs)]
    return _load_template("notebook.html").render(sections=sections, examples=examples)


def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bench.reporting"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: replace_unprintable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "split_words": split_words,
        "split_columns": partial(split_columns, max_column_count=MAX_COLUMN_COUNT),
        "data_uri": _encode_data_uri,
        "type_name": lambda section: type(section).__name__,
    }
    return environment.get_template(name)


def _build_study_context(
    include_examples: bool, study: Study, figures: list[Figure]
) -> dict[str, Any]:
    heading, *sections = build_study_sections(study)
    assert isinstance(heading, Heading)
    summary = [
        s for s in sections if isinstance(s, Note) or (isinstance(s, Table) and s.is_summary)
    ]
    return {
        "title": heading.text,
        "summary": [heading, *summary],
        "figures": figures,
        "details": [section for section in sections if section not in summary],
        "examples": list(read_examples(study.runs)) if include_examples else [],
        "provenance": build_provenance_note(study),
    }


def _encode_data_uri(image: bytes, media_subtype: str = "png") -> str:
    return f"data:image/{media_subtype};base64,{base64.b64encode(image).decode()}"
