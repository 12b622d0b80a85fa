"""The explorer in a real browser, with each action checked in the workspace."""

import json
import re
import threading
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

import evalkit as ek
from tests.support.browser import PATIENCE_MS, click_mark, out_of_sight, press, settled
from tests.support.explorer import add_examples
from tests.support.openai_server import OpenAIServer
from tests.support.results import ERROR, add_logs, add_results, on_scale

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=PATIENCE_MS)

MARKUP = "<b>$x$</b><img src=x onerror=alert(1)>"
SIZES = ("3.1-70B", "3.1-8B", "3.3-70B")


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Eight nights of 120 cases on two models, each night under its own target.

    `login` always fails. On night 5 the prompt is renamed and breaks ten `refunds` on the small
    model. On night 8, fifteen `shipping` cases crash.
    """
    ws = ek.open(tmp_path_factory.mktemp("nights"))
    names = [
        f"{'login' if n < 12 else 'refunds' if n < 60 else 'shipping'}.{n}" for n in range(120)
    ]
    for night in range(1, 9):
        for model in ("large", "small"):
            broken = range(50, 60) if night >= 5 and model == "small" else ()
            add_results(
                ws,
                [
                    ERROR if night == 8 and n >= 105 else n >= 12 and n not in broken
                    for n in range(120)
                ],
                each=lambda n: {"scenario": names[n]},
                execution=f"night-{night}",
                target=f"build-{night}",
                model=model,
                prompt="support" if night < 5 else "support-v2",
                created_at=datetime(2026, 3, night, tzinfo=UTC),
            )
    return ws


def add_filter(root, field, operator=None, **typed):
    press(root, "More filters").locator(".ex-menu").get_by_text(field, exact=True).click()
    if operator:
        root.get_by_label("Operator").select_option(operator)
    for label, text in typed.items():
        root.get_by_label(label, exact=True).fill(text)
    return root


def test_drag_across_the_chart_to_filter_by_time(ws, explore):
    add_examples(ws)
    root = explore("logs")
    box = root.locator(".nsewdrag").bounding_box()
    mouse, level = root.page.mouse, box["y"] + box["height"] / 2
    mouse.move(box["x"] + box["width"] / 4, level)
    mouse.down()
    mouse.move(box["x"] + box["width"] * 3 / 4, level, steps=4)
    mouse.up()
    expect(root.locator(".ex-chip")).to_contain_text("between 2026-03-01")
    settled(root)
    assert int(root.locator(".ex-tile strong").first.inner_text()) == pytest.approx(30, abs=1)


def test_read_a_log_and_give_feedback(ws, explore):
    add_examples(ws)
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
    add_examples(ws)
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


def test_click_through_to_a_regression(ws, explore):
    add_examples(ws)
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
    expect(root.get_by_label("Within model").locator(":checked")).to_have_text("small")


def test_click_a_bar_of_a_comparison(ws, explore):
    add_results(ws, {"down": [True] * 30, "up": [False] * 30}, prompt="old")
    add_results(ws, {"down": [False] * 30, "up": [True] * 30}, prompt="new")
    root = explore("compare")
    expect(root.locator("article").first).to_contain_text("worse")
    click_mark(root, root.locator(".ex-chart").first.locator(".barlayer .point path").nth(1))
    expect(root.locator(".ex-verdict")).to_contain_text("new is better than old on up")
    expect(root.locator("article").first).to_contain_text("better")


def test_go_from_history_to_what_changed_and_to_a_case(ws, explore):
    for execution, passes in (("v1", 30), ("v2", 10), ("v3", 10)):
        scores = [n < passes for n in range(30)]
        add_results(ws, scores, each=lambda n: {"scenario": f"refunds.{n}"}, execution=execution)
    root = press(explore(), "history", "tab")
    click_mark(root, root.locator(".scatterlayer .point").nth(1))
    expect(root.locator(".ex-verdict")).to_contain_text("v2 is worse than v1")
    press(press(press(settled(root), "history", "tab"), "refunds"), "12")
    expect(root.locator("tbody tr")).to_have_count(3)
    expect(root.locator(".ex-chip")).to_contain_text("refunds.12")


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


def test_a_point_of_history_is_set_against_the_night_before_and_back_returns(nights, explore):
    root = explore("history", nights)
    expect(root.locator(".xtick").last).to_have_text("night-8")
    expect(root.locator(".textpoint")).to_have_text(["15 errors"] * 2)
    click_mark(
        root, root.locator(".scatterlayer .trace:has(.errorbar)").last.locator(".point").first
    )
    for _ in ("as clicked", "reloaded"):
        expect(root.locator(".ex-verdict")).to_contain_text("night-5 is worse than night-4")
        expect(root.locator(".ex-verdict")).to_contain_text("10 broken")
        root.page.reload()
        settled(root)
    root.page.go_back()
    expect(root.get_by_role("tab", selected=True)).to_have_text("history")


def test_a_cell_of_the_tree_shows_which_model_lost_and_where(nights, explore):
    root = explore("history", nights)
    expect(root.locator(".ex-tree th")).to_have_count(9)
    expect(root.locator(".ex-node")).to_have_text(["All scenarios", "shipping", "refunds", "login"])
    press(root, "shipping")
    expect(root.locator(".ex-node").nth(2)).to_have_text("105")
    expect(press(root, "Show more").locator("[data-node=case]")).to_have_count(60)

    press(root, "All scenarios in night-5: 86%")
    expect(root.locator(".ex-verdict")).to_contain_text("This pools 2 models: large, small")
    expect(root.locator(".ex-parts h3")).to_have_text("The 2 models disagree: 1 worse, 1 unclear")
    losses = root.locator(".ex-panel", has_text="Where the loss is")
    expect(losses.locator("td")).to_have_text(["refunds", "48", "10", "0", "0"])
    press(press(root, "refunds"), "small")
    expect(root.locator(".ex-verdict")).to_contain_text("−20.8 points")  # 10 of 48.


def test_passes_that_crashed_are_a_group_of_their_own(nights, explore):
    root = explore("compare", nights)
    expect(root.locator(".ex-verdict").last).to_contain_text("errors on 15 cases that passed")
    press(root, "New errors 15")
    expect(root.locator("article").first).to_contain_text("TimeoutError")
    expect(root.locator(".ex-pager")).to_contain_text("of 15")


def test_typed_filters_find_what_was_meant_and_a_failed_one_is_not_saved(ws, explore):
    start = datetime(2026, 3, 1, 18, tzinfo=UTC)
    days = [{"created_at": start + timedelta(hours=12 * n), "output": "Hi"} for n in range(4)]
    add_logs(ws, days, metadata={"user": {"plan": "pro"}, "beta": True})
    add_logs(ws, days, metadata={"user": {"plan": "free"}, "beta": True})
    root = add_filter(explore(), "Metadata pair", Key="user.")
    calls = root.locator(".ex-tile strong").first
    expect(
        root.locator("datalist").first.locator("[value='user.plan']:only-child")
    ).to_be_attached()
    root.get_by_label("Key").fill("user.plan")
    root.get_by_label("Value").focus()
    expect(root.locator("datalist").last.locator("option")).to_have_count(2)
    root.get_by_label("Value").fill("pro ")
    press(add_filter(press(root, "Apply"), "Metadata pair", Key="beta", Value="True"), "Apply")
    expect(calls).to_have_text("4")
    press(add_filter(root, "Time (UTC)", "between", From="2 March", To="2 March"), "Apply")
    expect(calls).to_have_text("2")

    sql = root.get_by_label("SQL filter")
    sql.fill("output::int > 1")
    press(root, "Save as dataset").get_by_label("Name").fill(" pros ")
    expect(press(root, "Save").get_by_role("status")).to_contain_text("Could not convert")
    expect(root.get_by_role("button", name="Save as dataset")).to_be_disabled()
    assert list(ws.datasets) == []
    sql.fill("")
    sql.press("Enter")
    root.page.keyboard.press("Escape")
    press(settled(root), "Save as dataset").get_by_label("Name").fill(" pros ")
    press(root, "Save")
    assert {name: len(rows) for name, rows in ws.datasets.items()} == {"pros": 2}


def test_the_keyboard_keeps_its_place_after_a_thumb_and_a_page_turn(ws, explore):
    add_examples(ws)
    root = explore()
    keys, pane = root.page.keyboard, root.locator(".ex-detail")
    root.get_by_text("Question 46").click()
    press(root, "Thumbs up")
    expect(root.get_by_role("button", name="Thumbs up")).to_be_focused()
    for answer in ("Answer 45", "Answer 44"):  # The second is on the next page.
        keys.press("ArrowDown")
        expect(pane).to_contain_text(answer)
        settled(root)
    root.get_by_role("button", name="Next page").focus()
    for rows in ("31–45", "46–60", "46–60"):
        keys.press("Enter")
        expect(settled(root).locator(".ex-pager")).to_contain_text(rows)
    expect(root.get_by_role("button", name="Next page")).to_be_focused()


def test_keys_typed_while_labels_are_saved_all_count_and_new_logs_change_nothing(ws, explore):
    add_logs(ws, [{"output": f"Answer {n}\n" * 200} for n in range(30)])
    root = explore("label?size=6")
    reading = root.locator(".ex-reading")
    assert reading.bounding_box()["height"] > 500
    root.page.keyboard.press("ArrowDown")
    assert reading.evaluate("(box) => box.scrollTop") > 0
    first = reading.locator(".ex-text").inner_text()
    with ws._store.lock():  # Nothing can be saved yet.
        root.page.keyboard.type("nyyyyy")
        expect(root).to_contain_text("End of the sample")
    expect(settled(root)).to_contain_text("The sample is labelled")
    assert list(ws.logs.where(human_ok=False).df()["output"].str.strip()) == [first.strip()]
    assert len(ws.logs.where(human_ok=True)) == 5
    add_logs(ws, [{"output": "New"}] * 90)
    expect(explore("label")).to_contain_text("6 labelled")
    expect(root).to_contain_text("The sample is labelled")


def test_a_built_in_never_replaces_an_import_and_the_code_follows_the_form(ws, explore):
    rows = pd.DataFrame({"scenario": range(5), "output": "a", "expected": "b"})
    ws.import_results(rows.assign(exact_match=[True] * 4 + [False]), metrics=["exact_match"])
    root = press(explore("evaluations"), "Code")
    root.get_by_label("All results").check()
    root.get_by_label("saved as exact_match_2").check()
    root.get_by_label("Name", exact=True).fill(" march ")
    code = root.locator(".ex-code pre")
    expect(code).to_contain_text(re.compile(r"'march'.*ExactMatch\(name='exact_match_2'\)"))
    exec(code.inner_text().replace("march", "by hand"), {"ws": ws, "ek": ek})
    expect(press(root, "Run evaluation").locator(".ex-pill")).to_have_text(["completed"] * 2)
    assert list(ws.results.summary()["mean"]) == [0.8, 0]
    assert ws.evaluations["march"].summary().equals(ws.evaluations["by hand"].summary())


@pytest.mark.filterwarnings("ignore:'fluency'")
def test_a_running_evaluation_shows_its_spending_and_stops_and_a_failed_one_says_why(ws, explore):
    add_logs(ws, [{"input": "Hi", "output": f"Answer {n}"} for n in range(6)])
    answers, go_on = iter([0, 0.7]), threading.Event()

    def judge(request):
        go_on.wait(next(answers, PATIENCE_MS / 1000))
        return "Not a verdict" if go_on.is_set() else {"reason": "Fine.", "score": 4}

    with OpenAIServer(judge) as server:
        link = 'evaluations?datasets=["logs"]&evaluators=["fluency"]&name="slow"'
        root = explore(link, judge=server.model("gpt-4o-mini"))
        expect(press(root, "Run evaluation")).to_contain_text(
            re.compile(r"2 of 6 scores\$0\.0\d+ spent")
        )
        expect(press(root, "Stop")).to_contain_text("It was stopped")
        assert len(ws.logs.where(fluency=4)) == 2
        go_on.set()
        ws.logs.where(fluency=4).delete()
        root.get_by_label("Name", exact=True).fill("broken")
        expect(press(root, "Run evaluation")).to_contain_text("'fluency' failed on 4 of 4 rows")
    expect(root.locator(".ex-pill")).to_have_text(["error", "error"])


def test_tool_calls_results_and_thoughts_each_show_as_what_they_are(ws, explore):
    call = {"functionCall": {"name": "track", "args": {"order": 7}}}
    result = {"functionResponse": {"name": "track", "response": {"at": "Leeds"}}}
    contents = [{"role": "model", "parts": [call]}, {"role": "user", "parts": [result]}]
    add_logs(
        ws, [{"request": json.dumps({"contents": contents}), "output": "<think>Hm</think>Leeds"}]
    )
    root = explore()
    root.get_by_text("Leeds", exact=True).click()
    expect(root.locator(".ex-role")).to_have_text(["assistant", "tool result", "assistant"])
    expect(root.locator(".ex-call strong")).to_have_text("track")
    expect(root.locator(".ex-turn > .ex-text").last).to_have_text("Leeds")
    expect(root.locator(".ex-thoughts")).to_have_text("Hm")


@pytest.mark.parametrize("width", [390, 820])
def test_long_names_stay_apart_and_everything_stays_in_sight(ws, page, explore, width):
    for night in range(2):
        for size in SIZES:
            for form in ("json", "plain"):
                add_results(
                    ws,
                    [True],
                    execution=f"nightly-build-of-the-main-branch-{night}",
                    model=f"meta-llama/Llama-{size}-Instruct",
                    prompt=f"chain-of-thought-{form}",
                )
    ws.results.where(model=[f"meta-llama/Llama-{size}-Instruct" for size in SIZES]).save("llamas")
    page.set_viewport_size({"width": width, "height": 900})
    root = explore("results")
    assert len(set(root.locator("tbody tr").all_inner_texts())) == 12
    assert root.locator("[data-kind=name] div").evaluate_all(
        "(names) => names.every((name) => name.scrollWidth <= name.clientWidth)"
    )
    legend = press(root, "history", "tab").locator(".legendtext")
    expect(legend).to_contain_text(["json", "plain", *SIZES])
    expect(root.locator(".xtick").last).to_contain_text("branch-1")
    assert out_of_sight(root, "[role=tab], .legendtext, .xtick text") == []
    assert out_of_sight(press(root, "datasets", "tab"), "button") == []
