"""The explorer in a real JupyterLab, with each action checked in the workspace."""

import base64
import io
import re

import pytest

from tests.support.browser import LAPTOP, Watch, out_of_sight, press, settled
from tests.support.explorer import add_examples
from tests.support.jupyter import PATIENCE_MS, Notebook, jupyterlab
from tests.support.results import add_logs, add_results

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def notebook(browser, tmp_path_factory):
    with jupyterlab(folder := tmp_path_factory.mktemp("lab")) as address:
        context = browser.new_context(viewport=LAPTOP)
        notebook = Notebook(context, address)
        notebook.file = folder / "explore.ipynb"
        yield notebook
        context.close()


@pytest.fixture
def explore(notebook, ws):
    """Shows an explorer of `ws`. The test fails if the page calls out, throws or opens a dialog."""

    def show(expression="ws.explore()"):
        code = f"import evalkit as ek\nws = ek.open({ws.path!r})\nshown = {expression}\nshown"
        return settled(notebook.run(code).locator(".ex-root"))

    yield show
    assert notebook.page.seen == Watch()


def test_filter_sort_and_save_a_dataset(ws, notebook, explore):
    add_examples(ws)
    root = explore()
    calls, rows = root.locator(".ex-tile strong").first, root.locator("tbody tr")
    expect(calls).to_have_text("60")
    press(root, "Next page")
    expect(rows.first).to_contain_text("Question 44")

    press(root, "Model").get_by_label("small").check()
    press(root, "Apply")
    expect(calls).to_have_text("20")
    expect(root.locator(".legendtext")).to_have_text(["small"])
    press(root, "More filters").locator(".ex-menu").get_by_text("Duration (ms)").click()
    root.get_by_label("Value").fill("100")
    press(root, "Apply")
    expect(calls).to_have_text("16")

    sql = root.get_by_label("SQL filter")
    sql.fill("duraton_ms < 300")
    sql.press("Enter")
    expect(root.get_by_role("status")).to_contain_text("Did you mean 'duration_ms'")
    sql.fill("duration_ms < 300")
    sql.press("Enter")
    expect(calls).to_have_text("6")
    press(settled(root), "Duration")
    expect(root.locator("th[aria-sort]")).to_have_text("Duration")

    wanted = [f"log-{n}" for n in range(12, 30, 3)]
    assert notebook.value("list(shown.dataset.df()['id'])") == wanted
    press(root, "Code")
    expect(root.locator(".ex-code")).to_contain_text("where(duration_ms=ek.gt(100))")
    press(root, "Save as dataset").get_by_label("Name").fill("middling")
    press(root, "Save")
    expect(root.get_by_role("status")).to_contain_text("Saved as “middling”")
    assert list(ws.datasets["middling"].df()["id"]) == wanted


def test_label_a_sample_by_keyboard(ws, notebook, explore):
    add_results(ws, [True, True, False], each=lambda n: {"output": f"Answer {n}"})
    root = press(explore(), "label", "tab")
    given = {}
    for number, key in enumerate("yny", start=1):
        expect(root).to_contain_text(f"Row {number} of 3")
        given[root.locator(".ex-turn .ex-text").inner_text()] = key == "y"
        for pressed in ("ArrowDown", "ArrowUp", "ArrowRight", "ArrowLeft"):
            root.page.keyboard.press(pressed)
        root.page.keyboard.press(key)
    expect(root).to_contain_text("Agreement with the labels")
    root.get_by_role("button", name="Back").focus()
    root.page.keyboard.type("bdd")  # In a notebook these add a cell and delete one.
    expect(root.get_by_role("button", name="Back")).to_be_focused()
    expect(root.page.locator(".jp-Cell")).to_have_count(1)
    stored = ws.results.df()
    assert dict(zip(stored["output"], stored["human_ok"], strict=True)) == given


def test_charts_follow_the_theme_and_plotly_is_sent_once(ws, notebook, explore):
    add_examples(ws)
    explore()
    notebook.page.evaluate("() => { window.firstPlotly = window.Plotly }")
    tick = explore("ws.logs.explore()").locator(".ytick text").first
    assert notebook.page.evaluate("window.firstPlotly === window.Plotly")
    light = tick.evaluate("(text) => getComputedStyle(text).fill")
    notebook.set_theme("Dark")
    expect(tick).not_to_have_css("fill", light)
    notebook.set_theme("Light")


def test_the_code_runs_in_the_notebook_with_its_own_judge_and_evaluators(ws, notebook, explore):
    add_logs(ws, [{"input": "Hi", "output": "Hello"}])
    notebook.run(
        "import evalkit as ek\n"
        "mine = ek.Model('own', base_url='http://127.0.0.1:9', api_key='secret')\n"
        "checks = [ek.Contains('Hello')]"
    )
    root = explore("ws.explore('evaluations', evaluators=checks, judge=mine)")
    for name in ("All logs", "contains", "fluency"):
        root.get_by_label(name).check()
    settled(root)
    assert "ek.Contains(text='Hello'), ek.Fluency()], judge=mine," in notebook.value("shown.code")


def test_a_notebook_without_its_kernel_keeps_a_picture_and_shows_no_error(ws, notebook):
    nbformat, image = pytest.importorskip("nbformat"), pytest.importorskip("PIL.Image")
    add_examples(ws)
    output = notebook.run(
        f"import time, evalkit as ek\nws = ek.open({ws.path!r})\n"
        "def slow(output) -> bool:\n    return not time.sleep(0.7)\n"
        "ws.logs.sample(3).evaluate([slow])\nws.explore()"
    )
    root = press(settled(output.locator(".ex-root")), "compare", "tab")
    root.get_by_label("Within model").select_option("small")
    picture, verdict = output.locator(".ek-picture"), "chatty is worse than terse on right: −50.0"
    expect(picture).to_contain_text(verdict)
    expect(picture).to_be_hidden()
    notebook.page.set_viewport_size({"width": 820, "height": 900})
    assert out_of_sight(root, "[role=tab]") == []
    notebook.page.set_viewport_size(LAPTOP)

    output = notebook.reopen_without_kernel()
    expect(output.locator(".ek-picture img")).to_be_visible()
    expect(output.locator("progress")).to_be_visible()
    expect(output.get_by_text("Error displaying widget")).to_be_attached()
    assert verdict in output.inner_text()
    assert "widget" not in output.inner_text()
    saved = nbformat.read(notebook.file, 4).cells[0].outputs[-1].data
    assert verdict in saved["text/plain"]
    png = base64.b64decode(re.search(r"png;base64,([^\"]+)", saved["text/html"])[1])
    drawn = image.open(io.BytesIO(png)).convert("RGB")
    assert len(drawn.getcolors(1 << 24)) > 100
