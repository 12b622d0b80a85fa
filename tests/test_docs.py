"""The manual's examples run, a page at a time, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.openai_server import OpenAIServer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("data/*.md")]
EXAMPLE = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```", re.M | re.S)


def examples(page):
    """Each example, after enough blank lines that a traceback points into the page."""
    text = page.read_text()
    found = (match for match in EXAMPLE.finditer(text) if not match[1])
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with OpenAIServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        namespace = {"__name__": "example"}
        for example in examples(page):
            exec(compile(example, page, "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
