from datetime import UTC, datetime

import pandas as pd
import pytest

import evalkit as ek
from tests.support.explorer import Page
from tests.support.results import ERROR, add_logs, add_results, on_scale


def answering(*outputs):
    return lambda case: {"output": outputs[case % len(outputs)], "input": f"Question {case}"}


def changed(side):
    return [text for text, differs in side["pieces"] if differs]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """Two models by two prompts on 40 cases. Chatty breaks the first 20, on the small one only."""
    ws = ek.open(tmp_path_factory.mktemp("grid"))
    for prompt, system in (("terse", "Answer in one word."), ("chatty", "Answer in a sentence.")):
        ws._store.documents.put("prompt_versions", prompt, {"name": prompt, "system": system})
        for model in ("small", "large"):
            scores = [(prompt, model) != ("chatty", "small") or n >= 20 for n in range(40)]
            said = answering("It is Paris." if prompt == "terse" else "It is Rome.")
            add_results(ws, scores, each=said, model=model, prompt=prompt, prompt_version=prompt)
    return ws


def test_it_opens_on_the_verdict_that_python_gives(grid):
    found = Page(grid.explore("compare")).ask("overview")
    assert found["verdict"] == "worse"
    assert [found["sentence"]] == grid.results.compare(by="prompt", baseline="terse").sentences()
    assert "−25.0 points" in found["sentence"]
    assert found["grid"]["title"] == "score by model and prompt"


def test_regressions_come_first_with_the_words_and_the_prompt_that_changed(grid):
    found = Page(grid.explore("compare")).ask("cases")
    counts = {group["label"]: group["count"] for group in found["changes"]}
    assert counts == {"All": 40, "Worse": 20, "Better": 0, "Same": 20}
    first = found["cases"][0]
    assert (first["change"], first["input"]) == ("worse", "Question 0")
    assert (changed(first["old"]), changed(first["new"])) == (["Paris"], ["Rome"])
    [part] = found["prompts"]
    assert (changed(part["old"]), changed(part["new"])) == (["one word"], ["a sentence"])


def test_an_output_carries_its_own_score_and_the_case_its_mean(grid):
    first = Page(grid.explore("compare")).ask("cases")["cases"][0]
    assert (first["new"]["from"], first["new"]["score"]["text"]) == ("small", "fail")
    assert first["means"].endswith("100.0% → 50.0%")


def test_a_cell_of_the_grid_narrows_to_its_model(grid):
    page = Page(grid.explore("compare"))
    page.show(**page.ask("pick", model="small", prompt="chatty"))
    assert "−50.0 points" in page.ask("overview")["sentence"]
    assert set(page.explorer.dataset.df()["model"]) == {"small"}
    page.show(**page.ask("pick", model="large", prompt="chatty"))
    assert page.ask("overview")["verdict"] == "unclear"


def test_a_cell_of_the_baseline_shows_its_own_results(grid):
    page = Page(grid.explore("compare")).show(baseline="chatty")
    found = page.show(**page.ask("pick", model="small", prompt="chatty")).ask("cases")
    assert (found["variant"], found["total"]) == ("chatty", 40)
    assert {case["new"]["score"]["text"] for case in found["cases"]} == {"fail"}


def test_the_code_reproduces_the_comparison_and_its_cases(grid):
    page = Page(grid.explore("compare")).show(within={"model": ["small"]}, change="worse")
    first, _, last = page.ask("code").splitlines()
    again = {"ws": grid, "ek": ek}
    exec(first, again)
    assert again["change"].sentences() == [page.ask("overview")["sentence"]]
    assert len(eval(last, again)) == page.ask("cases")["total"] == 20


def test_of_many_executions_the_newest_is_set_against_the_one_before(ws):
    for name in ("b", "c", "a"):
        add_results(ws, [True, False], execution=name)
    controls = Page(ws.explore("compare")).ask("overview")["controls"]
    assert (controls["baseline"]["chosen"], controls["candidates"]["chosen"]) == ("c", ["a"])


def test_the_metric_that_got_worse_is_in_focus(ws):
    add_results(ws, {"a_up": [False] * 30, "down": [True] * 30}, prompt="old")
    add_results(ws, {"a_up": [True] * 30, "down": [False] * 20 + [True] * 10}, prompt="new")
    page = Page(ws.explore("compare"))
    assert page.ask("overview")["focus"] == ["new", "down"]
    assert page.show(variant="new", metric="a_up").ask("overview")["verdict"] == "better"


def test_reasons_and_errors_are_shown_and_errors_are_never_scores(ws):
    add_results(ws, [5, 5], prompt="old", definition=on_scale(1, 5, reason="Clear."))
    add_results(ws, [2, ERROR], prompt="new", definition=on_scale(1, 5, reason="Muddled."))
    worse, broken = Page(ws.explore("compare")).ask("cases")["cases"]
    assert (worse["old"]["reason"], worse["new"]["reason"]) == ("Clear.", "Muddled.")
    assert (broken["change"], broken["new"]["score"]["text"]) == ("new error", "error")
    assert broken["new"]["reason"] == "TimeoutError"


def test_a_comparison_is_explored_with_the_options_that_it_was_made_with(ws):
    add_logs(ws, [{"duration_ms": 100 + n} for n in range(30)], model="steady")
    add_logs(ws, [{"duration_ms": 200 + n} for n in range(10)], model="flaky")
    add_logs(ws, [{"duration_ms": 1, "success": False}] * 20, model="flaky")
    change = ws.logs.compare(baseline="steady", metrics=["duration_ms"], include_errors=True)
    page = Page(change.explore())
    assert list(page.states) == ["compare"]
    assert [page.ask("overview")["sentence"]] == change.sentences()
    assert page.ask("cases")["cases"][0]["new"]["score"]["text"] == "209 ms"


def test_unlike_things_get_the_reason_and_keep_the_controls(ws):
    add_results(ws, [True], model="small", prompt="a")
    add_results(ws, [True], model="large", prompt="b")
    page = Page(ws.explore("compare"))
    assert page.ask("overview")["sentence"].startswith("large / b")
    found = page.show(by=["prompt"]).ask("overview")
    with pytest.raises(ek.EvalkitError) as refusal:
        ws.results.compare(by="prompt")
    assert str(refusal.value) in found["advice"][1]
    assert len(found["controls"]["by"]["options"]) == 3
    assert page.ask("cases") is None


def test_one_variant_gets_advice(ws):
    page = Page(ws.explore("compare"))
    assert "two variants" in page.ask("overview")["advice"][0]
    add_results(ws, [True])
    assert "two variants" in page.ask("overview")["advice"][0]
    assert page.ask("cases") is None


def test_an_edit_deep_in_a_long_prompt_is_shown(ws):
    for name in ("red", "blue"):
        text = {"name": name, "system": "Mind the rules. " * 5000 + f"Say {name}."}
        ws._store.documents.put("prompt_versions", name, text)
        add_results(ws, [True], prompt=name, prompt_version=name)
    [part] = Page(ws.explore("compare")).ask("cases")["prompts"]
    assert (changed(part["old"]), changed(part["new"])) == (["red"], ["blue"])


def test_a_shift_in_labels_is_neither_better_nor_worse(ws):
    add_results(ws, {"tone": ["warm"] * 30}, prompt="old")
    add_results(ws, {"tone": ["cold"] * 30}, prompt="new")
    page = Page(ws.explore("compare")).show(metric="tone=warm")
    assert page.ask("overview")["verdict"] is None
    first = page.ask("cases")["cases"][0]
    assert (first["change"], first["new"]["score"]["text"]) == ("lost it", "not warm")


def test_an_edited_prompt_is_found_between_two_real_runs(ws):
    def echo(messages):
        return messages[0]["content"]

    for execution, system in (("v1", "Be brief."), ("v2", "Be thorough.")):
        build = ws.execution(execution, evaluators=[ek.Contains("brief")])
        build.run([{"input": "Hi"}], target=echo, prompts=[ek.Prompt("main", system=system)])
    found = Page(ws.explore("compare")).ask("cases")
    [part] = found["prompts"]
    assert (part["name"], changed(part["new"])) == ("system", ["thorough"])
    assert found["cases"][0]["change"] == "worse"


@pytest.mark.slow
def test_models_are_compared_in_the_newest_execution_unless_python_pooled_them(ws):
    for execution, passes in (("v1", True), ("v2", False)):
        add_results(ws, [True] * 20, execution=execution, model="a")
        add_results(ws, [passes] * 20, execution=execution, model="b")
    assert (
        "−100.0 points"
        in Page(ws.explore("compare")).show(by=["model"]).ask("overview")["sentence"]
    )
    pooled = ws.results.compare(by="model")
    assert "−50.0 points" in Page(pooled.explore()).ask("overview")["sentence"]


def test_a_comparison_by_a_metadata_key_has_its_cases_too(ws):
    for release, duration in (("old", 100), ("new", 300)):
        rows = [{"duration_ms": duration + n} for n in range(20)]
        add_logs(ws, rows, metadata={"release": release})
    page = Page(ws.logs.compare(by="metadata.release", baseline="old").explore())
    assert page.ask("overview")["verdict"] == "worse"
    assert page.ask("cases")["total"] == 20


@pytest.mark.slow
def test_the_history_of_one_execution_shows_what_an_edit_did(ws):
    build = ws.execution("main", evaluators=[ek.ExactMatch()])
    for answer in ("Paris", "Rome"):
        build.run(
            [{"input": "Capital?", "expected": "Paris"}], target=lambda a=answer: a, label="app"
        )
    page = Page(ws.history.explore("compare", "results", "history", "label"))
    assert page.ask("overview")["controls"]["by"]["chosen"] == ["run"]
    [case] = page.ask("cases")["cases"]
    assert (case["change"], changed(case["new"])) == ("worse", ["Rome"])
    assert page.show("results").ask("page")["total"] == 2
    assert page.show("history").ask("trend")["single"]


def test_the_scores_beside_a_clustered_comparison_are_clustered_too(ws):
    for prompt in ("old", "new"):
        add_results(
            ws, [True] * 3 + [False], prompt=prompt, each=lambda n: {"metadata": {"doc": n // 3}}
        )
    found = Page(ws.results.compare(cluster="doc").explore()).ask("overview")
    assert found["scores"]["data"][0]["x"] == [0.5]


def test_executions_imported_without_times_are_compared_in_the_order_of_their_file(ws):
    table = pd.DataFrame({"execution": ["v9", "v10", "final"], "scenario": "a", "ok": True})
    ws.import_results(table, metrics=["ok"])
    assert Page(ws.explore("compare")).ask("cases")["labels"] == ["v10", "final"]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("varied"))
    for day, model in enumerate("abc", start=1):
        said = ["yes" if n % (day + 1) else "no" for n in range(30)]
        columns = {"model": model, "created_at": datetime(2026, 3, day, tzinfo=UTC)}
        each = lambda n: {"expected": "yes" if n % 2 else "no", "duration_ms": n * day}  # noqa: E731, B023
        add_results(ws, {"ok": [x == "yes" for x in said], "said": said}, each=each, **columns)
        add_logs(ws, [{"duration_ms": n * day} for n in range(30)], **columns | {"model": "m"})
    return ws


@pytest.mark.slow
@pytest.mark.parametrize(
    "made",
    [
        "ws.results.compare(baseline='a', candidates=['c'], metrics='ok')",
        "ws.results.compare(by='model', baseline='previous', metrics='ok')",
        "ws.results.compare(metrics=[ek.MacroF1('said'), ek.Percentile('duration_ms', 50)])",
        "ws.logs.compare(by='day')",
        "ws.logs.where(created_at='2026-03-03').compare(baseline=ws.logs.where(created_at='2026-03-01'))",
    ],
)
def test_any_comparison_is_explored_and_reproduced_with_python_s_own_numbers(varied, made):
    change = eval(made, again := {"ws": varied, "ek": ek})
    page = Page(change.explore())
    found = page.ask("overview")
    assert found.get("advice") is None
    assert found["sentence"] in change.sentences()
    assert page.ask("cases")["total"] == 30
    assert page.ask("pooled") is None
    page.ask("losses")
    exec(page.ask("code").replace(".show()", ""), again)
    pd.testing.assert_frame_equal(again["change"].df(), change.df())
