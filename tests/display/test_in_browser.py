"""The report, exported charts and the notebook script, with a real browser."""

import io
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import pairwise, product
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest

import evalkit as ek
from evalkit.store.staging import staging
from tests.support.browser import (
    LAPTOP,
    chromium_path,
    click_mark,
    out_of_sight,
    press,
    settled,
)
from tests.support.jupyter import PATIENCE_MS, Notebook, jupyterlab
from tests.support.results import ERROR, add_logs, add_results

pytestmark = pytest.mark.browser

START = datetime(2026, 3, 2, tzinfo=UTC)
MARKUP = "<b>x</b>&amp;$a$"
SCRIPT = "</script><!--<img src=x onerror=alert(1)>{{ 7 * 7 }}"
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is my parcel?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": "{}"}}]},
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Two builds of 40 cases. The second breaks refunds.0 to refunds.9, and has one error."""
    folder = tmp_path_factory.mktemp("report")
    ws = ek.open(folder / "evals")

    def each(n):
        name = f"refunds.{n}" if n < 20 else f"{MARKUP}.{n}"
        return {"scenario": name, "input": f"Question {n}", "tags": [MARKUP] if n % 4 == 0 else []}

    shared = {"each": each, "messages": CONVERSATION, "duration_ms": 5}
    old = {"execution": "old", "created_at": START, "output": "Within thirty days"}
    new = {"execution": MARKUP, "output": f"Within 60 days {SCRIPT}"}
    add_results(ws, [True] * 40, **old, **shared)
    reason = {"reason": f"Wrong period {SCRIPT}"}
    add_results(ws, [False] * 10 + [True] * 29 + [ERROR], definition=reason, **new, **shared)
    return ws.results.report(folder / "report.html", title=SCRIPT).as_uri()


@pytest.fixture
def expect():
    assertions = pytest.importorskip("playwright.sync_api").expect
    assertions.set_options(timeout=PATIENCE_MS)
    return assertions


def opened(page, address):
    page.goto(address)
    return settled(page.locator(".ex-root"))


def test_a_click_on_a_bar_leads_to_its_regressions(page, report, expect):
    root = opened(page, report)
    expect(page.locator("h1")).to_have_text(SCRIPT)
    expect(root.locator(".ex-tile").first).to_have_text("Pass rate72.5%")
    expect(root.locator(".ytick", has_text=MARKUP).first).to_be_visible()
    expect(root.locator(".ex-card")).to_contain_text("95% interval")

    press(root, "comparison", "tab")
    expect(root.locator(".ex-verdict")).to_contain_text(
        [f"{MARKUP} is worse than old on score", "errors on 1 case that passed"]
    )
    expect(root.locator("ins").first).to_have_text("60")
    assert root.locator(".modebar-btn[data-title*='Download']").count()
    assert root.locator(".modebar-btn[data-title*='Share']").count() == 0
    click_mark(root, root.locator(".barlayer .point path"))

    expect(root.locator(".ex-listed .ex-pill")).to_have_text(["regressed"] * 11)
    root.locator(".ex-listed summary", has_text="refunds.0").click()
    for text in (
        "Be brief.",
        "track",
        f"Wrong period {SCRIPT}",
        "Within thirty days",
        "pass → fail",
    ):
        expect(root.locator(".ex-detail-body")).to_contain_text(text)
    assert root.locator("img").count() == 0
    page.go_back()
    expect(root.get_by_role("tab", selected=True)).to_have_text("comparison")


def test_cases_are_narrowed_by_tree_search_tag_and_failure(page, report, expect):
    root = opened(page, f"{report}#cases")
    count, rate = root.locator(".ex-status"), root.locator("[aria-current=true] .ex-rate")
    expect(count).to_contain_text("40 of 80")
    expect(rate).to_contain_text("73%")
    page.get_by_label("Search").fill("thirty days")
    expect(count).to_contain_text("40 of 80")  # All of the execution before the newest.
    page.get_by_label("execution", exact=True).select_option(label=MARKUP)
    press(root, "40 more in other executions")
    page.get_by_label("Search").fill("")
    expect(root.locator(".ex-listed")).to_have_count(50)
    expect(press(root, "Show more cases").locator(".ex-listed")).to_have_count(80)

    page.get_by_label("Failed only").check()
    expect(count).to_contain_text("11 of 80")
    page.get_by_label("tag", exact=True).select_option(label=MARKUP)
    expect(count).to_contain_text("3 of 80")
    page.get_by_label("tag", exact=True).select_option(index=0)
    page.get_by_label("Search").fill("timeouterror")
    expect(root.locator(".ex-listed")).to_contain_text([f"{MARKUP}.39"])
    page.get_by_label("Search").fill("no such words")
    expect(count).to_contain_text("Nothing matches")

    page.get_by_label("Search").fill("")
    page.get_by_label("Failed only").uncheck()
    page.get_by_label("execution", exact=True).select_option(label=MARKUP)
    press(root, "refunds")
    expect(count).to_contain_text("20 of 80")
    expect(rate).to_have_text("50%")


@pytest.mark.parametrize(
    ("most", "listed"), [(20_000_000, "556 of 1,112"), (5_400_000, "of these 556")]
)
def test_a_bar_lists_every_changed_case_or_says_how_many_it_lacks(
    page, ws, tmp_path, expect, monkeypatch, most, listed
):
    monkeypatch.setattr("evalkit.display.report.cases.MOST_BYTES", most)
    add_results(ws, [n < 167 for n in range(556)], execution="old", output="x" * 2000)
    add_results(ws, [n >= 167 for n in range(556)], execution="new", output="y")
    root = opened(page, f"{ws.results.report(tmp_path / 'r.html').as_uri()}#comparison")
    click_mark(root, root.locator(".barlayer .point path"))
    expect(root.locator(".ex-status")).to_contain_text(listed)


def test_history_is_in_time_order_and_follows_a_dark_system(page, report, expect):
    root = opened(page, f"{report}#history")
    expect(root.locator(".xtick")).to_have_text(["old", MARKUP])
    tick = root.locator(".xtick text").first
    light = tick.evaluate("(text) => getComputedStyle(text).fill")
    page.emulate_media(color_scheme="dark")
    expect(root).to_have_css("color", "rgb(230, 233, 238)")
    expect(tick).not_to_have_css("fill", light)


def test_on_a_phone_charts_fit_and_let_a_swipe_scroll_the_page(browser, report):
    phone = {"viewport": {"width": 390, "height": 500}, "has_touch": True, "is_mobile": True}
    with browser.new_context(**phone) as context:
        root = opened(page := context.new_page(), report)
        for tab in ("history", "comparison", "overview"):
            assert out_of_sight(press(root, tab, "tab"), ".ex-chart, .ex-chart text") == []
        root.locator(".ex-chart").first.scroll_into_view_if_needed()
        box, before = root.locator(".nsewdrag").first.bounding_box(), page.evaluate("scrollY")
        touch, x, y = context.new_cdp_session(page), box["x"] + 100, box["y"] + box["height"] / 2
        for kind, up in (("Start", 0), ("Move", 30), ("Move", 60), ("Move", 90)):
            points = [{"x": x, "y": y - up}]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_timeout(300)
        assert page.evaluate("scrollY") > before + 30
        press(root, "cases", "tab").locator("summary", has_text="refunds.0").click()
        assert root.locator(".ex-score .ex-reason").bounding_box()["width"] > 300


def test_a_report_of_logs(page, ws, tmp_path, expect):
    calls = [{"created_at": START + timedelta(hours=n), "success": n > 0} for n in range(9)]
    add_logs(ws, calls, model="m", cost=0.01, duration_ms=20, input="Hello")
    root = opened(page, ws.logs.report(tmp_path / "logs.html").as_uri() + "#history")
    expect(root.locator(".ex-chart-header")).to_contain_text(["Traffic", "Cost", "Errors"])
    press(root, "cases", "tab").get_by_label("Failed only").check()
    expect(root.locator(".ex-listed")).to_have_count(1)


def test_a_hundred_thousand_results_fit_in_twenty_megabytes(page, ws, tmp_path, expect):
    with staging(ws._store) as stage:
        stage.write(
            "results",
            """select i::varchar as id, 'build-' || i // 50000 as execution, 'r' as run,
                'suite-' || i % 50 || '.case-' || i % 50000 as scenario, 1 as iteration,
                repeat('<é> ' || i, 150) as output, to_timestamp(i) as created_at
            from range(100000) as t(i)""",
        )
        stage.write(
            "metrics",
            """select i::varchar as row_id, 'results' as row_table, 'ok' as metric,
                'pass_fail' as kind, (i < 99900)::double as value, i < 99900 as passed
            from range(100000) as t(i)""",
        )
        stage.publish()
    path = ws.results.report(tmp_path / "report.html")
    assert 15e6 < path.stat().st_size < 20e6

    page.goto(f"{path.as_uri()}#cases")
    expect(page.locator(".ex-left-out")).to_contain_text(
        "of 100,000 rows, regressions and failures"
    )
    expect(page.locator(".ex-left-out")).to_contain_text(
        "with 0 failures, 0 errors and 0 regressions"
    )
    page.get_by_label("Failed only").check()
    expect(page.locator(".ex-status")).to_contain_text("100 of ")


def test_thirty_long_names_stay_apart_and_inside_the_chart(page, ws, tmp_path, expect):
    for n in range(30):
        add_results(ws, [True, False], model=f"{'very-long-name-' * 9}{n}{f'.{n}' * 40}")
    ws.results.plot.scores().write_html(tmp_path / "chart.html")
    page.goto((tmp_path / "chart.html").as_uri())

    ticks = page.locator(".ytick text")
    expect(ticks).to_have_count(30)
    expect(ticks.first).to_contain_text("name-0.0")
    boxes = ticks.evaluate_all("ticks => ticks.map(tick => tick.getBoundingClientRect().toJSON())")
    assert all(above["bottom"] <= below["top"] for above, below in pairwise(boxes))
    assert all(0 <= box["left"] < box["right"] < 400 for box in boxes)
    assert page.locator(".modebar-btn[data-title*='Download']").count()
    assert page.locator(".modebar-btn[data-title*='Share']").count() == 0


def test_images_are_drawn_without_looking_up_any_host(ws, tmp_path, monkeypatch):
    pytest.importorskip("kaleido")
    log, browser = tmp_path / "net.json", tmp_path / "chromium"
    browser.write_text(f'#!/bin/sh\nexec {chromium_path()} --log-net-log="{log}" "$@"\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER_PATH", str(browser))
    add_results(ws, [True, False], model=MARKUP)
    figure, stream = ws.results.plot.scores(by="model"), io.BytesIO()

    figure.write_image(tmp_path / "chart.svg")
    figure.write_image(stream, "pdf")
    assert MARKUP in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    assert stream.getvalue().startswith(b"%PDF")
    assert figure.to_image().startswith(b"\x89PNG")
    photo = pytest.importorskip("PIL.Image").open(io.BytesIO(figure.to_image("jpeg")))
    assert photo.getpixel((0, 0)) == (255, 255, 255)
    traffic = log.read_text(encoding="utf-8")
    assert "host-resolver-rules" in traffic
    assert "mathjax" not in traffic.lower()
    assert '"remote_address"' not in traffic


def test_export_without_a_browser_or_kaleido_says_what_to_install(ws, tmp_path, monkeypatch):
    pytest.importorskip("kaleido")
    figure = ws.results.plot.scores()
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "absent"))
    with pytest.raises(ek.EvalkitError, match="apt install chromium"):
        figure.write_image(tmp_path / "chart.png")
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(ek.EvalkitError, match="pip install kaleido"):
        figure.write_image(tmp_path / "chart.png")
    assert not (tmp_path / "chart.png").exists()


def test_a_saved_notebook_has_pictures_and_no_widgets_or_paths(tmp_path):
    chromium_path()
    pytest.importorskip("kaleido")
    pytest.importorskip("PIL")
    cells = [
        "import ipywidgets\nprint(42)\nipywidgets.Button()",
        "from evalkit.display.charts import theme\ntheme.empty('A chart', 'of nothing')",
    ]
    good, bad, leaky = (tmp_path / f"{name}.ipynb" for name in ("good", "bad", "leaky"))
    for path, sources in [(good, cells), (bad, ["1 / 0"]), (leaky, ["%pwd"])]:
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        nbformat.write(notebook, path)
    script = Path(__file__).parents[2] / "scripts" / "notebooks.py"
    done = subprocess.run(
        [sys.executable, script, "--save", good, bad, leaky], capture_output=True, text=True
    )

    assert done.returncode == 1
    assert "good.ipynb: ok" in done.stdout
    assert "ZeroDivisionError" in done.stdout
    assert "leaky.ipynb: FAILED\nAn output shows a path" in done.stdout
    saved = json.loads(good.read_text(encoding="utf-8"))
    first, second = (cell["outputs"] for cell in saved["cells"])
    assert [output["text"] for output in first] == [["42\n"]]
    assert set(second[0]["data"]) == {"image/png", "text/plain"}
    assert "widgets" not in saved["metadata"]


def test_in_jupyterlab_prices_are_not_formulas_and_charts_offer_no_cloud(browser, tmp_path, expect):
    with jupyterlab(tmp_path) as address, browser.new_context(viewport=LAPTOP) as context:
        notebook = Notebook(context, address)
        output = notebook.run(
            "from IPython.display import HTML\n"
            "from evalkit.display import cards\nfrom evalkit.display.charts import theme\n"
            "prices = 'from $1 to $2'\n"
            "display(cards.Card(prices), HTML(prices), theme.empty(prices, 'Nothing'))"
        )
        expect(output.locator(".gtitle")).to_have_text("from $1 to $2")
        # The bare HTML shows that MathJax has been at work.
        expect(output.locator("mjx-container")).to_have_count(1)
        expect(output.locator(".ek-title")).to_have_text("from $1 to $2")
        assert output.locator(".modebar-btn[data-title*='Download']").count()
        assert output.locator(".modebar-btn[data-title*='Share']").count() == 0
        assert notebook.page.seen.outside == []


def test_a_weaker_model_has_not_regressed_and_an_old_name_labels_no_chart(page, ws, tmp_path):
    for night, target in enumerate(["bot", "bot-v2"]):
        shared = {"execution": f"night-{night}", "target": target}
        add_results(ws, [True, True, True], model="large", **shared)
        add_results(ws, [False, True, not night], model="small", **shared)
    page.goto(ws.results.report(tmp_path / "r.html").as_uri())
    root = settled(page.locator(".ex-root"))
    assert root.locator(".ex-chart-header span").first.inner_text() == "Scores by model"
    marks = press(root, "cases", "tab").locator(".ex-listed > summary > .ex-pill")
    assert marks.all_text_contents()[:3] == ["regressed", "failed", "passed"]


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_on_the_frontier_no_error_count_touches_a_name(
    page, ws, tmp_path, expect, higher_is_better
):
    for model, passes, cost in [("small", 8, 1.0), ("medium", 16, 2.6), ("the-largest", 18, 3.0)]:
        scores = [(n < passes) == higher_is_better for n in range(18)] + [ERROR] * 2
        definition = {"higher_is_better": higher_is_better}
        add_results(ws, scores, model=model, cost=cost, definition=definition)
    ws.results.plot.frontier().write_html(tmp_path / "chart.html")
    page.goto((tmp_path / "chart.html").as_uri())

    boxes = []
    for selector in (".annotation-text", ".textpoint text"):
        expect(page.locator(selector)).to_have_count(3)
        boxes.append([text.bounding_box() for text in page.locator(selector).all()])
    for one, other in product(*boxes):
        assert any(
            a[start] + a[size] <= b[start]
            for a, b in ((one, other), (other, one))
            for start, size in (("x", "width"), ("y", "height"))
        )
