"""Draw the manual's pictures again, into docs/images. It needs the `ci` extra and Chromium.

python scripts/pictures.py [NAME...]
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from markdown_it import MarkdownIt
from PIL import Image

import evalkit as ek

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.browser import chromium, settled  # noqa: E402
from tests.support.openai_server import Answer, OpenAIServer  # noqa: E402

COMMENT_STYLE = """<!doctype html><style>
body { font: 14px/1.5 sans-serif; margin: 0; padding: 4px 16px 16px; width: 980px }
table { border-collapse: collapse } td, th { border: 1px solid #ccc; padding: 4px 10px }
</style>"""


def first_example(page):
    """The variables that a guide's opening example leaves."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    variables = {"__name__": "example"}
    exec(re.search(r"^```python\n(.*?)^```", text, re.M | re.S)[1], variables)
    return variables


@contextlib.contextmanager
def viewing(page, ws, view):
    ws.flush()
    command = [sys.executable, "-m", "evalkit", "view", ws.path, "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as server:
        try:
            address = next(filter(None, (re.search(r"http\S+", line) for line in server.stdout)))
            page.goto(f"{address[0]}#{view}")
            yield settled(page.locator(".ex-root"))
        finally:
            server.terminate()


def explorer(page):
    with viewing(page, ek.demo("evals"), "compare"):
        return page.screenshot()


def compare(page):
    figure = first_example("compare.md")["change"].plot()
    figure.update_layout(paper_bgcolor="white").write_html("chart.html")
    page.set_viewport_size({"width": 900, "height": 600})
    page.goto(Path("chart.html").resolve().as_uri())
    return page.locator(".main-svg").first.screenshot()


def agent(page):
    def scripted_model(request):
        said = json.dumps(request.body["input"])
        order = re.search(r"order (\w+)", said)[1]
        if "function_call_output" not in said:
            return Answer(tool_calls=[("lookup", {"order": order})], tokens_in=90, tokens_out=20)
        return "It has shipped." if "shipped" in said else "Sorry, I cannot find that order."

    with OpenAIServer(scripted_model) as server:
        os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="none")
        os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "true"
        ws = first_example("agents.md")["ws"]
    with viewing(page, ws, "results") as root:
        root.locator("tbody tr", has_text="B2").click()
        steps = settled(root).locator(".ex-step")
        steps.last.evaluate("step => step.scrollIntoView({block: 'end'})")
        return root.screenshot()


def gate(page):
    example = first_example("ci.md")
    ws, add = example["ws"], example["add"]
    broken = ws.execution("pr-42", [ek.ExactMatch()])
    broken.run(example["cases"], target=lambda input: add(input)[-1], label="add")
    comment = ws.results.compare(by="execution", baseline="main").markdown()
    page.set_content(COMMENT_STYLE + MarkdownIt("js-default").render(comment))
    return page.locator("body").screenshot()


def topics(page):
    with viewing(page, first_example("production.md")["ws"], 'topics?sort="failing"') as root:
        return root.screenshot()


PICTURES = {draw.__name__: draw for draw in (explorer, compare, agent, gate, topics)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            chromium() as browser,
        ):
            page = browser.new_page(
                viewport={"width": 1180, "height": 860}, device_scale_factor=1.5
            )
            picture = Image.open(io.BytesIO(PICTURES[name](page))).convert("RGB")
        small = picture.quantize(128, Image.Quantize.MAXCOVERAGE)
        small.save(ROOT / "docs/images" / f"{name}.png", optimize=True)
