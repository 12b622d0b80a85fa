"""The manual's examples run, a page at a time, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

import evalkit as ek
from tests.support.embeddings import require_local_model
from tests.support.openai_server import OpenAIServer

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
# Less the pages that only include another in the site.
PAGES = [
    p for p in sorted(ROOT.glob("docs/*.md")) if not p.read_bytes().startswith(b"```{include}")
]
MANUAL = [*PAGES, ROOT / "data/README.md", ROOT / "CONTRIBUTING.md"]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXAMPLE = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```", re.M | re.S)


def examples(page):
    """Each example, after enough blank lines that a traceback points into the page."""
    text = page.read_text("utf-8")
    found = (match for match in EXAMPLE.finditer(text) if not match[1])
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def with_marks(page):
    code = "".join(examples(page))
    marks = [pytest.mark.framework] * ("from agents import" in code)
    marks += [pytest.mark.model] * (".topics(" in code or ".failure_modes(" in code)
    return pytest.param(page, id=name_of(page), marks=marks)


@pytest.mark.parametrize("page", list(map(with_marks, filter(examples, MANUAL))))
def test_examples_run(page, tmp_path, monkeypatch, request):
    if request.node.get_closest_marker("framework"):
        pytest.importorskip("agents").set_tracing_disabled(True)
    if request.node.get_closest_marker("model"):
        require_local_model()
    monkeypatch.chdir(tmp_path)
    with OpenAIServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        namespace = {"__name__": "example"}
        for example in examples(page):
            exec(compile(example, page, "exec"), namespace)


def test_the_readme_needs_no_key_and_quotes_what_its_example_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    [example] = examples(README)
    setup, last_line = example.rstrip().rsplit("\n", 1)
    namespace = {}
    exec(setup, namespace)
    [quoted] = re.findall(r"^> (.+)$", README.read_text("utf-8"), re.M)
    assert quoted in " ".join(str(eval(last_line, namespace)).split())


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def markdown(page):
    if page.suffix == ".md":
        return page.read_text("utf-8")
    cells = json.loads(page.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


@pytest.mark.parametrize("page", [README, *MANUAL, *NOTEBOOKS], ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", markdown(page), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_notebook():
    readme = README.read_text("utf-8")
    assert [name for name in map(name_of, MANUAL + NOTEBOOKS) if name not in readme] == []


def test_the_reference_lists_every_public_name_once():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    listed = " ".join(re.findall(r"documented::\n(.*?)```", page, re.S)).split()
    assert sorted(listed) == sorted({*dir(ek), "Figure", "Plots", "Explorer"})
