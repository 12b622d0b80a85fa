"""The explorer in a real JupyterLab, with each action checked in the workspace."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.browser import LAPTOP, Watch, watch
from tests.support.jupyter import PATIENCE_MS, Notebook, jupyterlab
from tests.support.results import add_logs, add_results, on_scale

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=PATIENCE_MS)

MARKUP = "<b>$x$</b><img src=x onerror=alert(1)>"


def fill(ws):
    """60 logs, an hour apart, and two prompts on two models. Chatty breaks 20 cases on one."""
    start = datetime(2026, 3, 1, tzinfo=UTC)
    logs = [
        {
            "id": f"log-{n}",
            "created_at": start + timedelta(hours=n),
            "model": "large" if n % 3 else "small",
            "duration_ms": 10 * n,
            "cost": 0.5,
            "input": f"Question {n}",
            "output": f"Answer {n}",
            "metadata": {"app": "support"},
        }
        for n in range(60)
    ]
    add_logs(ws, logs)
    for prompt, system in (("terse", "Answer in one word."), ("chatty", "Answer in a sentence.")):
        ws._store.documents.put("prompt_versions", prompt, {"name": prompt, "system": system})
        for model in ("small", "large"):
            broken = 20 * ((prompt, model) == ("chatty", "small"))
            add_results(
                ws,
                {"brief": [True] * 40, "right": [n >= broken for n in range(40)]},
                each=lambda n, broken=broken: {
                    "output": f"It is {'Rome' if n < broken else 'Paris'}."
                },
                definition={"reason": "The capital is Paris."},
                model=model,
                prompt=prompt,
                prompt_version=prompt,
            )


@pytest.fixture(scope="module")
def notebook(browser, tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as address:
        page = browser.new_page(viewport=LAPTOP)
        page.seen = watch(page)
        yield Notebook(page, address)
        page.close()


@pytest.fixture
def explore(notebook, ws):
    """Shows an explorer of `ws`. The test fails if the page calls out, throws or opens a dialog."""

    def show(expression="ws.explore()"):
        code = f"import evalkit as ek\nws = ek.open({ws.path!r})\nshown = {expression}\nshown"
        return settled(notebook.run(code).locator(".ex-root"))

    yield show
    assert notebook.page.seen == Watch()


def settled(root):
    expect(root).to_have_attribute("aria-busy", "false")
    expect(root.locator("[data-stale='true']")).to_have_count(0)
    return root


def press(root, name, role="button"):
    root.get_by_role(role, name=name, exact=True).first.click()
    return settled(root)


def click_mark(root, mark):
    """Click something in a chart. Plotly takes clicks on a layer above it, once it has hovered."""
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    root.page.mouse.move(*centre, steps=2)
    expect(root.locator(".hovertext")).to_have_count(1)
    root.page.mouse.click(*centre)


def test_filter_sort_and_save_a_dataset(ws, notebook, explore):
    fill(ws)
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


def test_drag_across_the_chart_to_filter_by_time(ws, notebook, explore):
    fill(ws)
    root = explore("ws.logs.explore()")
    box = root.locator(".nsewdrag").bounding_box()
    mouse, level = root.page.mouse, box["y"] + box["height"] / 2
    mouse.move(box["x"] + box["width"] / 4, level)
    mouse.down()
    mouse.move(box["x"] + box["width"] * 3 / 4, level, steps=4)
    mouse.up()
    expect(root.locator(".ex-chip")).to_contain_text("between 2026-03-01")
    settled(root)
    assert notebook.value("len(shown.dataset)") == pytest.approx(30, abs=1)


def test_read_a_log_and_give_feedback(ws, explore):
    fill(ws)
    root = explore()
    root.get_by_text("Question 58").click()
    pane, thumb = root.locator(".ex-detail"), root.get_by_role("button", name="Thumbs down")
    expect(pane).to_contain_text("Answer 58")
    root.page.keyboard.press("ArrowDown")
    expect(pane).to_contain_text("Answer 57")
    expect(pane).to_contain_text("support")
    thumb.click()
    expect(thumb).to_have_attribute("aria-pressed", "true")
    assert list(ws.logs.where(feedback=-1).df()["id"]) == ["log-57"]
    thumb.click()
    expect(thumb).to_have_attribute("aria-pressed", "false")
    assert len(ws.logs.where(feedback=None)) == 60


def test_run_an_evaluation_and_delete_its_dataset(ws, explore):
    fill(ws)
    ws.logs.where(model="small").save("small ones")
    root = press(press(explore(), "datasets", "tab"), "Evaluate")
    expect(root.get_by_label("small ones")).to_be_checked()
    root.get_by_label("All logs").check()
    root.get_by_label("Name", exact=True).fill("march")
    press(root, "Run evaluation")
    expect(root.locator(".ex-pill")).to_have_text("completed")
    speed = root.locator("tr", has_text="duration_ms")
    expect(speed.locator("strong")).to_have_text(["295 ms", "285 ms"])
    summary = ws.evaluations["march"].summary().query("metric == 'duration_ms'")
    assert summary[["n", "mean"]].to_numpy().tolist() == [[60, 295], [20, 285]]

    press(press(press(root, "datasets", "tab"), "Delete"), "Delete dataset")
    expect(root).to_contain_text("No saved datasets")
    assert list(ws.datasets) == []


def test_click_through_to_a_regression(ws, notebook, explore):
    fill(ws)
    root = press(explore(), "compare", "tab")
    verdict = root.locator(".ex-verdict")
    expect(verdict).to_contain_text("chatty is worse than terse on right: −25.0 points")
    click_mark(root, root.locator(".ex-chart text", has_text=re.compile(r"^50\.0%")))
    expect(verdict).to_contain_text("−50.0 points")

    case = settled(root).locator("article").first
    expect(case.locator("del, ins")).to_have_text(["Paris", "Rome"])
    expect(case).to_contain_text("The capital is Paris.")
    expect(root.locator(".ex-prompts").locator("del, ins")).to_have_text(["one word", "a sentence"])
    regressions = ws.results.where(model="small").compare(baseline="terse").regressions()
    expect(case.locator("header strong")).to_have_text(regressions["scenario"][0])
    assert notebook.value("sorted(set(shown.dataset.df()['model']))") == ["small"]


def test_click_a_bar_of_a_comparison(ws, explore):
    add_results(ws, {"down": [True] * 30, "up": [False] * 30}, prompt="old")
    add_results(ws, {"down": [False] * 30, "up": [True] * 30}, prompt="new")
    root = explore("ws.results.compare().explore()")
    expect(root.get_by_role("tab")).to_have_text(["compare"])
    expect(root.locator("article").first).to_contain_text("worse")
    click_mark(root, root.locator(".ex-chart").first.locator(".barlayer .point path").nth(1))
    expect(root.locator(".ex-verdict")).to_contain_text("new is better than old on up")
    expect(root.locator("article").first).to_contain_text("better")


def test_go_from_history_to_what_changed_and_to_a_case(ws, notebook, explore):
    for execution, passes in (("v1", 30), ("v2", 10), ("v3", 10)):
        scores = [n < passes for n in range(30)]
        add_results(ws, scores, each=lambda n: {"scenario": f"refunds.{n}"}, execution=execution)
    root = press(explore(), "history", "tab")
    click_mark(root, root.locator(".scatterlayer .point").nth(1))
    expect(root.locator(".ex-verdict")).to_contain_text("v2 is worse than v1")
    press(press(press(settled(root), "history", "tab"), "refunds"), "12")
    expect(root.locator("tbody tr")).to_have_count(3)
    assert notebook.value("sorted(set(shown.dataset.df()['scenario']))") == ["refunds.12"]


def test_label_a_sample_by_keyboard(ws, notebook, explore):
    add_results(ws, [True, True, False], each=lambda n: {"output": f"Answer {n}"})
    root = press(explore(), "label", "tab")
    given = {}
    for number, key in enumerate("yny", start=1):
        expect(root).to_contain_text(f"Row {number} of 3")
        given[root.locator(".ex-turn .ex-text").inner_text()] = key == "y"
        root.page.keyboard.press(key)
    expect(root).to_contain_text("Agreement with your labels")
    stored = ws.results.df()
    assert dict(zip(stored["output"], stored["human_ok"], strict=True)) == given


def test_markup_in_any_text_is_shown_as_text(ws, explore):
    texts = dict.fromkeys(("input", "output"), MARKUP) | {"metadata": {MARKUP: MARKUP}}
    add_logs(ws, [{"model": MARKUP, "cost": 1, **texts}])
    for name, grade in ((f"1{MARKUP}", 5), (f"2{MARKUP}", 1)):
        columns = {"execution": name, "scenario": MARKUP, "expected": MARKUP, **texts}
        add_results(ws, {MARKUP: [grade]}, definition=on_scale(1, 5, reason=MARKUP), **columns)
    ws.evaluation(MARKUP, [ws.logs.where(model=MARKUP).save(MARKUP)])
    root = explore()
    for view in ("logs", "results", "compare", "history", "datasets", "evaluations", "label"):
        press(root, view, "tab")
        if view in ("logs", "results"):
            root.locator("tbody tr").first.click()
            expect(root.locator(".ex-detail")).to_contain_text(MARKUP)
        expect(root).to_contain_text(MARKUP)
        if view not in ("datasets", "label"):
            expect(root.locator(".ex-chart").first).to_contain_text("<b>$x$")
        expect(root.locator("img, image, b, a, .MathJax")).to_have_count(0)
        expect(root.get_by_role("status", include_hidden=True)).to_be_hidden()


def test_an_empty_workspace_says_what_to_do_in_every_view(explore):
    root = explore()
    for tab in root.get_by_role("tab").all():
        tab.click()
        expect(settled(root).locator(".ex-empty p")).to_be_visible()
        expect(root.get_by_role("status", include_hidden=True)).to_be_hidden()


def test_charts_follow_the_theme_and_plotly_is_sent_once(ws, notebook, explore):
    fill(ws)
    explore()
    notebook.page.evaluate("() => { window.firstPlotly = window.Plotly }")
    tick = explore("ws.logs.explore()").locator(".ytick text").first
    assert notebook.page.evaluate("window.firstPlotly === window.Plotly")
    light = tick.evaluate("(text) => getComputedStyle(text).fill")
    notebook.set_theme("Dark")
    expect(tick).not_to_have_css("fill", light)
    notebook.set_theme("Light")
