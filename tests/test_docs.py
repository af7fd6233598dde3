"""The manual against the product: commands, links, examples and generated pages."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from attacks.evaluation.flags import FLAG_DESCRIPTIONS
from attacks.registry import MINIMUM_NORM_CLASSES, PART_CLASSES, SEARCH_CLASSES
from bench.cli.main import COMMANDS, main
from bench.config.loader import load_config
from defenses.registry import DEFENCE_CLASSES, DETECTOR_CLASSES
from spillover.jobs import validate_component_names

ROOT = Path(__file__).parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def iter_documented_commands():
    for page in PAGES:
        for block in page.read_text("utf-8").replace("\\\n", " ").split("```")[1::2]:
            for command in re.findall(r"(?<!from )\bspillover ([a-z]+[^\n&#`]*)", block):
                if not re.search("=value|yaml", command):
                    yield command.strip()


def iter_links(page):
    """Yield the target path and the anchor of each relative link in `page`."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        yield (page.parent / (file or page.name)).resolve(), anchor


def run_python_blocks(page, namespace):
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.fixture
def readme_namespace(tmp_path, monkeypatch):
    """Run the README's example in an empty directory, and return its variables."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    run_python_blocks(README, namespace)
    return namespace


@pytest.mark.parametrize("command", list(iter_documented_commands()))
def test_documented_command_is_accepted(command):
    name, *arguments = shlex.split(command)
    if name == "list":
        assert main([name, *arguments]) == 0
        return
    config_class = COMMANDS[name].config_class
    config = load_config(config_class, name, [text for text in arguments if text != "nips2017"])
    validate_component_names(config)
    assert isinstance(config, config_class)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_links_resolve(page):
    for target, anchor in iter_links(page):
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_readme_links_every_page():
    linked_pages = {target for target, _ in iter_links(README)}
    assert [page for page in PAGES[1:] if page.resolve() not in linked_pages] == []


def test_generated_pages_are_current():
    render_pages = runpy.run_path(str(DOCS / "generate.py"))["render_pages"]
    for path, expected in render_pages().items():
        assert path.read_text("utf-8") == expected, f"{path.name} is out of date: run `make docs`."


@pytest.mark.parametrize(
    ("filename", "names"),
    [
        ("*attacks.md", [*PART_CLASSES, *MINIMUM_NORM_CLASSES]),
        ("evaluation.md", [*SEARCH_CLASSES, *FLAG_DESCRIPTIONS]),
        ("defences.md", DEFENCE_CLASSES),
        ("detectors.md", DETECTOR_CLASSES),
    ],
)
def test_reference_page_describes_every_component(filename, names):
    text = "".join(path.read_text("utf-8") for path in (DOCS / "reference").glob(filename))
    assert [name for name in names if f"`{name}`" not in text] == []


def test_readme_example_transfers_to_accurate_victim(readme_namespace):
    results = readme_namespace["result"].results
    assert results["attack"].tolist() == ["fgsm", "mi-fgsm"]
    assert not results["white_box"].any()
    assert (results["clean_accuracy"] > 85).all()
    assert (results["success_rate_correct"] > 20).all()


def test_python_guide_examples_continue_readme_example(readme_namespace):
    run_python_blocks(DOCS / "guides/python.md", readme_namespace)
    results = readme_namespace["stored"].results
    assert results["victim"].tolist() == ["mine", "mine"]
    assert results["success_rate"][0] < results["success_rate"][1]
    assert (readme_namespace["report"].directory / "report.html").is_file()
