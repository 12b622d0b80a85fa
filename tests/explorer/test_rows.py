import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from tests.support.explorer import Page, RefusedError, where
from tests.support.results import ERROR, add_logs, add_results, on_scale

LOGS = [
    {
        "model": "small",
        "duration_ms": 100,
        "cost": 0.01,
        "feedback": 1,
        "metadata": {"app": "a", "user": {"plan": "pro"}, "beta": True},
    },
    {"model": "small", "duration_ms": 300, "cost": 0.02, "feedback": -1, "cached": True},
    {
        "model": "large",
        "duration_ms": 800,
        "metadata": {"app": "b", "tier": 2, "user.plan": "pro", "beta": "True"},
        "event_id": "e",
    },
    {"model": None, "duration_ms": 1, "success": False, "error": "Busy", "status_code": 429},
]


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """A workspace that no test changes, with log 0 on 1 March, log 1 on 2 March, and so on."""
    ws = ek.open(tmp_path_factory.mktemp("four"))
    dated = [
        log | {"id": str(n), "created_at": datetime(2026, 3, n + 1, tzinfo=UTC), "tokens_in": n}
        for n, log in enumerate(LOGS)
    ]
    add_logs(ws, dated)
    return ws


def ids(page):
    return [row["id"] for row in page.ask("page")["rows"]]


def cells(page):
    found = page.ask("page")
    names = [column["name"] for column in found["columns"]]
    return [dict(zip(names, row["cells"], strict=True)) for row in found["rows"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("control", "expected"),
    [
        (where("success", "is", False), "3"),
        (where("cached", "is_not", True), "023"),
        (where("model", "is", "large", None), "23"),
        (where("model", "is_not", "small"), "23"),
        (where("model", "contains", "ma"), "01"),
        (where("feedback", "is", None), "23"),
        (where("feedback", "is_not", 1), "123"),
        (where("duration_ms", "gt", "300"), "2"),
        (where("duration_ms", "between", "100", "3e2"), "01"),
        (where("tokens_in", "is_not", "0"), "123"),
        (where("cost", "le", "0.01"), "0"),
        (where("cost", "missing"), "23"),
        (where("error", "present"), "3"),
        (where("created_at", "ge", "2026-03-03T00:00"), "23"),
        (where("created_at", "between", "2026-03-02", "2026-03-02"), "1"),
        (where("created_at", "between", "3 March", "2 March 2026 "), "12"),
        (where("created_at", "is_not", "2026-03-02 00:00"), "023"),
        (where("created_at", "lt", "2026-03-02T02:00+01:00"), "01"),
        (where("metadata", "is", "user.plan ", "pro "), "02"),
        (where("metadata", "is_not", "user.plan", "pro"), "13"),
        (where("metadata", "is", "beta", "True"), "02"),
        (where("event_id", "is", " e "), "2"),
        (where("error", "contains", "Busy "), "3"),
        (where("metadata", "is", "tier", "2.0"), "2"),
        (where("metadata", "is", "tier", "2"), "2"),
        (where("metadata", "is_not", "app", "a"), "123"),
        (where("metadata_key", "is", "app"), "02"),
        (where("metadata_value", "is_not", "b"), "013"),
        (where("id", "is", "1"), "1"),
        (where("event_id", "is_not", "e"), "013"),
    ],
    ids=str,
)
def test_a_control_selects_the_same_rows_on_screen_in_python_and_in_code(four, control, expected):
    page = Page(four.explore()).show(filters=[control], descending=False)
    assert ids(page) == list(expected)
    assert list(page.explorer.dataset.df()["id"]) == list(expected)
    again = {"ws": four, "ek": ek}
    exec(page.explorer.code.splitlines()[0], again)
    assert list(again["rows"].df()["id"]) == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize("sort", ["input", "output", "cost", "created_at", "model"])
@pytest.mark.parametrize("descending", [False, True])
def test_the_code_gives_the_rows_in_the_order_on_screen(mixed, sort, descending):
    page = Page(mixed.explore()).show(sort=sort, descending=descending)
    *steps, last = (line for line in page.ask("code").splitlines() if ".show()" not in line)
    exec("\n".join(steps), again := {"ws": mixed, "ek": ek})
    assert list(eval(last, again)["id"]) == ids(page)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Conversations beside texts, with ties and gaps, stored out of the order of time."""
    ws = ek.open(tmp_path_factory.mktemp("mixed"))
    values = [[{"role": "user", "content": "b"}], "a", None, {"q": 1}, "É", "a", 7]
    times = [datetime(2026, 3, 1 + 5 * n % 4, tzinfo=UTC) for n in range(7)]
    rows = zip(values, times, strict=True)
    add_logs(ws, [{"input": x, "output": x, "created_at": t, "cost": t.day % 2} for x, t in rows])
    return ws


def test_the_code_reaches_an_evaluation_s_rows_through_the_evaluation(ws):
    add_logs(ws, [{"model": "a"}, {"model": "b"}])
    covered = ws.evaluation("march", {"all": ws.logs}).datasets["all"]
    add_logs(ws, [{"model": "a"}])
    for rows in (covered, covered.save("kept")):
        page = Page(rows.explore()).show(sql="model = 'a'")
        exec(page.ask("code").splitlines()[0], again := {"ws": ws, "ek": ek})
        assert list(again["rows"].df()["id"]) == ids(page)
        assert len(ids(page)) == 1


def test_every_column_has_a_control(four):
    offered = {field["name"] for field in Page(four.explore()).ask("controls")["fields"]}
    assert offered == {*four.logs.columns, "metadata_key", "metadata_value"}


def test_values_are_counted_under_the_other_filters(four):
    filters = [where("model", "is", "large"), where("success", "is", True)]
    page = Page(four.explore()).show(filters=filters)
    assert page.ask("values", field="model", search="") == [["small", 2], ["large", 1]]
    assert page.ask("values", field="model", search="LAR") == [["large", 1]]
    assert page.ask("values", field="metadata_key", search="p") == [["app", 1], ["user.plan", 1]]
    page.show(filters=[])
    assert page.ask("values", field="metadata", search="user.") == [["user.plan", 2]]
    assert page.ask("values", field="metadata", search="", key="app") == [["a", 1], ["b", 1]]


@pytest.mark.parametrize("sql", ["", "true"])
def test_headline_figures_leave_out_failed_calls_and_say_what_is_unknown(four, sql):
    found = Page(four.explore()).show(sql=sql).ask("overview")
    tiles = {one["label"]: (one["value"], one["note"]) for one in found["tiles"]}
    assert tiles["Calls"] == ("4", "1 cached")
    assert tiles["Errors"] == ("25.0%", "1 failed call")
    assert tiles["Median duration"] == ("300 ms", "p95 750 ms")
    assert tiles["Cost"] == ("$0.03", "1 of unknown cost")
    assert tiles["Tokens out"] == ("–", "6 in")
    assert tiles["Thumbs up"] == ("50.0%", "of 2 rated")


def test_figures_and_every_chart_follow_the_filter(four):
    page = Page(four.explore()).show(sql="duration_ms > 200")
    found = page.ask("overview")
    assert found["tiles"][0]["value"] == "2"
    assert sum(sum(trace["y"]) for trace in found["figure"]["data"]) == 2
    titles = [page.show(chart=name).ask("overview")["figure"]["title"] for name in found["charts"]]
    assert [title.split()[0] for title in titles] == ["Traffic", "Errors", "Cost", "Distribution"]


def test_pages_cover_every_row_once_when_the_sorted_values_tie(ws):
    added = add_logs(ws, [{"cost": n % 2} for n in range(40)])
    page = Page(ws.explore()).show(sort="cost")
    seen = [row_id for number in range(3) for row_id in ids(page.show(page=number))]
    assert sorted(seen) == sorted(added)
    assert set(seen[:20]) == set(added[1::2])
    assert page.show(page=99).ask("page")["page"] == 2


def test_the_first_page_has_the_newest_rows_even_when_their_times_tie(ws):
    times = [datetime(2026, 3, 1 + n // 10, tzinfo=UTC) for n in range(40)]
    added = add_logs(ws, [{"created_at": time} for time in times])
    page = Page(ws.explore()).show(sql="true")
    page.ask("overview")
    assert ids(page) + ids(page.show(page=1)) == added[::-1][:30]


def test_every_chart_of_results_is_drawn_or_says_why_not(ws):
    for execution in "abc":
        add_results(ws, [True, False], execution=execution)
    page = Page(ws.explore())
    charts = page.ask("overview")["charts"]
    assert charts == ["trend", "scores", "latency", "frontier"]
    figures = [page.show(chart=name).ask("overview")["figure"] for name in charts]
    assert [bool(figure["data"]) for figure in figures] == [True, True, False, False]
    assert "duration_ms" in figures[2]["layout"]["annotations"][0]["text"]


def test_new_rows_show_without_a_new_explorer(ws):
    page = Page(ws.explore())
    assert "import_logs" in page.ask("page")["advice"][1]
    add_logs(ws, [{}])
    assert page.ask("page")["total"] == 1
    assert page.show(sql="false").ask("page")["advice"][0] == "No rows match"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sql": "duraton_ms > 1"}, "Did you mean 'duration_ms'"),
        ({"sql": "true; select 1"}, "not a SQL condition"),
        ({"sort": "cost; select 1"}, "There is no column"),
        ({"filters": [where("cost) or (true", "is", "1")]}, "There is no column"),
        ({"filters": [where("cost", "gt", "cheap")]}, "takes a number"),
        ({"filters": [where("created_at", "ge", "02/03/2026")]}, "not clear as a time"),
        ({"dataset": "gone"}, "no saved dataset"),
    ],
)
def test_bad_input_gets_a_message_that_names_it(four, changes, message):
    with pytest.raises(RefusedError, match=message):
        Page(four.explore()).show(**changes).ask("page")


def test_the_dataset_is_never_an_older_selection_than_the_one_on_screen(four):
    page = Page(four.explore()).show(sql="nonsense > 1")
    with pytest.raises(RefusedError):
        page.ask("page")
    with pytest.raises(ek.EvalkitError, match="nonsense"):
        len(page.explorer.dataset)


def test_feedback_is_given_and_cleared(ws):
    [row_id] = add_logs(ws, [{}])
    page = Page(ws.explore()).show(row=row_id)
    page.ask("feedback", row_id=row_id, value=-1)
    assert page.ask("detail")["feedback"] == -1
    assert len(ws.logs.where(feedback=-1)) == 1
    page.ask("feedback", row_id=row_id, value=None)
    assert len(ws.logs.where(feedback=None)) == 1


def test_saving_asks_before_it_replaces(ws):
    add_logs(ws, [{"model": "a"}, {"model": "b"}, {"model": "b"}])
    page = Page(ws.explore()).show(sql="model = 'a'")
    assert page.ask("save", name="mine", replace=False)
    assert not page.show(sql="model = 'b'").ask("save", name="mine", replace=False)
    assert len(ws.datasets["mine"]) == 1
    assert page.ask("save", name="mine", replace=True)
    assert len(ws.datasets["mine"]) == 2


def test_results_show_their_metrics_reasons_and_errors(ws):
    grades = on_scale(1, 5, reason="Too curt.", passed=False)
    first, _ = add_results(ws, [2, ERROR], definition=grades, expected="Hello", tags=["greeting"])
    page = Page(ws.explore()).show(descending=False, row=first)
    assert page.view == "results"
    scored, failed = cells(page)
    assert scored["score"] == {"text": "2", "tone": "bad"}
    assert failed["output"] == {"text": "TimeoutError", "tone": "bad"}
    assert failed["score"]["text"] == "error"
    detail = page.ask("detail")
    assert detail["scores"] == [
        {"name": "score", "text": "2", "tone": "bad", "reason": "Too curt."}
    ]
    assert detail["references"] == [{"role": "expected", "text": "Hello"}]
    assert ["Tags", "greeting"] in detail["facts"]


def test_pass_means_the_good_value_when_lower_is_better(ws):
    clean, _ = add_results(ws, [False, True], definition={"higher_is_better": False})
    page = Page(ws.results.explore())
    [field] = [one for one in page.ask("controls")["fields"] if one["name"] == "score"]
    [passing] = [value for value, name in field["names"] if name == "pass"]
    assert ids(page.show(filters=[where("score", "is", passing)])) == [clean]


def test_a_dataset_is_explored_within_its_own_filter(four):
    page = Page(four.logs.where(model="small").explore())
    assert list(page.states) == ["logs"]
    assert page.ask("controls")["fixed"] == "model = 'small'"
    assert ids(page.show(sql="duration_ms > 200")) == ["1"]
    with pytest.raises(ek.EvalkitError, match="no view 'history'"):
        four.logs.explore("history")


def test_replies_stay_small_whatever_the_rows_hold(ws):
    long = "many words " * 20_000
    messages = [{"role": "user", "content": long[:2000]}] * 500
    row = {"input": messages, "output": long, "request": json.dumps({"messages": messages})}
    [first, *_] = add_logs(ws, [row | {"metadata": {str(n): long[:900] for n in range(200)}}] * 3)
    page = Page(ws.explore()).show(row=first)
    page.ask("page")
    assert "left out" in json.dumps(page.ask("detail")["turns"])
    assert page.received < 200_000


@pytest.mark.slow
@settings(max_examples=15)
@given(text=st.text(st.sampled_from("a'\"\\%$;-\n\0<é"), min_size=1))
def test_a_typed_value_is_only_ever_a_value(four, text):
    page = Page(four.explore()).show(filters=[where("model", "is_not", text)])
    assert page.ask("page")["total"] == 4
    again = {"ws": four, "ek": ek}
    exec(page.ask("code").splitlines()[0], again)
    assert len(again["rows"]) == 4


def test_the_results_of_one_case_share_one_thumb(ws):
    add_results(ws, [[True] * 3, True], each=lambda n: {"feedback": -1 if n else 1})
    tile = Page(ws.explore()).ask("overview")["tiles"][-1]
    assert (tile["value"], tile["note"]) == ("50.0%", "of 2 rated cases")


def test_a_failed_call_s_score_is_an_error_unless_a_person_gave_it(ws):
    [row_id] = add_results(ws, [True], error="Busy")
    ws.label(row_id, "human_ok", False)
    page = Page(ws.explore()).show(row=row_id)
    [row] = cells(page)
    in_pane = {one["name"]: one["text"] for one in page.ask("detail")["scores"]}
    assert in_pane == {name: row[name]["text"] for name in in_pane}
    assert in_pane == {"score": "error", "human_ok": "fail"}


def test_results_show_their_input_and_only_the_parts_of_a_variant_that_differ(ws):
    for model in "ab":
        add_results(ws, [True], model=model, prompt="same", input="Hi")
    assert list(cells(Page(ws.explore()))[0]) == ["scenario", "model", "input", "score"]


def test_cases_without_names_are_listed_by_their_input(ws):
    ws.execution("v1").run([{"input": "Refund?"}, {"input": "Total?"}], target=lambda input: "No")
    assert Page(ws.explore("results")).ask("page")["columns"][0]["name"] == "input"
