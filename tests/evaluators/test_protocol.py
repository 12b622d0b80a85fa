"""What users' functions are given, what they may return, and what is stored of it."""

import asyncio
import functools
import math
import re
import sqlite3
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest

import evalkit as ek
from tests.support.results import add_logs
from tests.support.scoring import column, results_of, scored, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*has an error in place of a value")


def numbered(ws, count):
    return results_of(ws, [{"output": number} for number in range(count)])


def test_a_function_becomes_a_column_and_stays_a_function(ws):
    @ek.evaluator
    def brief(output: str) -> bool:
        return len(output) < 5

    rows = results_of(ws, [{"output": "yes"}, {"output": "it depends"}])
    assert rows.evaluate([brief]).df()["brief"].tolist() == [1, 0]
    assert column(rows, "brief", "passed") == [True, False]
    assert column(rows, "brief", "rating") == ["exceptional", "unacceptable"]
    assert brief("no") is True


def test_values_arrive_as_they_were_given(ws):
    seen = []

    def spy(input, output, expected, tags, metadata, level, cost, style="plain"):
        seen.append((input, output, expected, tags, metadata, level, cost, style))
        return True

    row = {"input": {"q": [1]}, "output": "1", "expected": 1, "metadata": {"level": 2}}
    results_of(ws, [row]).evaluate([spy])
    scored(ws, spy, **row)
    assert seen == [({"q": [1]}, "1", 1, [], {"level": 2}, 2, None, "plain")] * 2
    assert type(seen[0][2]) is int


def test_an_evaluator_cannot_change_the_result_or_what_others_see(ws):
    def greedy(output):
        return output.pop("a")

    def second(output):
        return output["a"]

    results = ws.execution(evaluators=[greedy, second]).run(
        [{"input": "q"}], target=lambda: {"a": 3}
    )
    assert results.df()[["output", "second"]].values.tolist() == [[{"a": 3}, 3]]


@pytest.mark.parametrize(
    ("options", "returned", "expected"),
    [
        ({}, np.True_, {"kind": "pass_fail", "value": 1, "passed": True}),
        (
            {"higher_is_better": False},
            True,
            {"value": 1, "passed": False, "rating": "unacceptable"},
        ),
        ({}, np.float32(0.5), {"kind": "unbounded", "value": 0.5, "passed": None, "rating": None}),
        ({"threshold": 3}, 3, {"passed": True}),
        ({"threshold": 3, "higher_is_better": False}, 3.5, {"passed": False}),
        ({"scale": (1, 5)}, 4, {"kind": "bounded", "scale_low": 1, "rating": "good"}),
        ({"scale": (0, 1)}, 0.6, {"rating": "average"}),
        ({"scale": (0, 10), "higher_is_better": False}, 1, {"rating": "exceptional"}),
        ({}, {"score": 1, "reason": "ok"}, {"metric": "m", "value": 1, "reason": "ok"}),
        ({}, "spam", {"kind": "label", "label": "spam", "value": None}),
        (
            {},
            ek.Metric(2, name="other", passed=False, reason="why"),
            {"metric": "other", "passed": False, "reason": "why"},
        ),
    ],
)
def test_return_values(shared_ws, options, returned, expected):
    metric = scored(shared_ws, ek.evaluator(lambda: returned, name="m", **options))
    assert {name: metric[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "returned", "words"),
    [
        ({}, math.nan, "not a score"),
        ({"threshold": 1}, math.inf, "not a score"),
        ({"scale": (1, 5), "threshold": 4}, 6, "outside the scale"),
        ({"scale": (1, 5)}, False, "outside the scale"),
        ({"threshold": 1}, "5", "Expected a number"),
        ({}, ek.Metric(9, passed=True, scale=(0, 1)), "outside the scale"),
        ({}, ek.Metric(1, rating="great"), "A rating is one of"),
        ({}, (True, "because"), "need a name each"),
        ({}, object(), "not object"),
        ({}, re.match("a", "a"), "wrap it in bool()"),
    ],
)
def test_a_bad_value_is_an_error_and_never_a_score(shared_ws, options, returned, words):
    def m() -> float:
        return returned

    metric = scored(shared_ws, ek.evaluator(m, **options))
    assert words in metric["error"]
    assert (metric["value"], metric["passed"], metric["rating"]) == (None, None, None)


def test_every_float_is_checked_and_graded(ws):
    def share(output) -> float:
        return [0.1, 0.9, 1.5, math.nan][output]

    rows = numbered(ws, 4).evaluate([ek.evaluator(share, scale=(0, 1), threshold=0.5)])
    assert column(rows, "share") == [0.1, 0.9, None, None]
    assert column(rows, "share", "passed") == [False, True, None, None]
    assert rows.summary()[["errors", "pass_rate"]].values.tolist() == [[2, 0.25]]


def test_a_failed_call_is_never_scored(ws):
    add_logs(ws, [{"output": "ok"}, {"output": "ok", "success": False, "status_code": 429}])
    seen = []
    ws.logs.evaluate([ek.evaluator(lambda id: not seen.append(id), name="seen"), ek.Contains("ok")])
    assert len(seen) == 1
    assert ws.logs.summary()[["n", "errors", "pass_rate"]].values.tolist() == [[1, 1, 0.5]] * 2


def several(output):
    if output in (0, 3):
        raise KeyError("gone")
    return {"a": True, "b": 0.5} if output > 1 else {"a": False}


def test_a_failure_is_an_error_under_each_name_even_those_learnt_later(ws):
    rows = numbered(ws, 4).evaluate([several])
    ran = ws.execution("ran", evaluators=[ek.evaluator(several, name="again")])
    for dataset in (rows, ran.run([{"input": n} for n in range(4)], target=lambda input: input)):
        assert dataset.columns[-2:] == ["a", "b"]
        assert not {"several", "again"} & set(dataset.columns)
        for name in "ab":
            assert column(dataset, name, "error") == [
                "KeyError: 'gone'",
                None,
                None,
                "KeyError: 'gone'",
            ]


def test_a_metric_that_an_edited_evaluator_no_longer_gives_is_missing(ws):
    rows = numbered(ws, 2).evaluate([ek.evaluator(lambda: {"a": 1, "b": 2}, name="f")])
    with pytest.warns(UserWarning, match="not this evaluator's"):
        rows.evaluate([ek.evaluator(lambda output: {"a": 3 / output}, name="f")])
    assert (column(rows, "a"), column(rows, "b")) == ([1, 3], [2, None])


def test_a_function_may_return_the_same_dict_each_time(ws):
    scores = {}

    def reusing(output):
        scores["n"] = output
        return scores

    assert column(numbered(ws, 3).evaluate([reusing]), "n") == [0, 1, 2]


def test_errors_are_reported_and_a_mended_function_clears_them(ws):
    with pytest.warns(UserWarning, match="'f' has an error .* on 2 rows.*ZeroDivisionError"):
        rows = numbered(ws, 2).evaluate([ek.evaluator(lambda: 1 / 0, name="f")])
    rows.evaluate([ek.evaluator(lambda: {"a": True}, name="f")])
    assert column(rows, "f", "error") == [None, None]


@pytest.mark.parametrize("values", [[True, False, 0.5], [0.5, True, False]])
def test_bools_among_numbers_are_numbers_in_any_order(ws, values):
    rows = numbered(ws, 3).evaluate([ek.evaluator(lambda output: values[output], name="m")])
    assert {(row["kind"], row["passed"]) for row in stored(rows, "m")} == {("unbounded", None)}
    assert rows.summary()["mean"].tolist() == [0.5]


def test_a_later_run_of_only_bools_keeps_the_kind(ws):
    def partial(output):
        return output or False

    for name, value in [("a", 0), ("b", 0.5), ("c", 0)]:
        with ws.execution(name, evaluators=[partial]).scenario("s") as scenario:
            scenario.evaluate(input="q", output=value)
    assert set(column(ws.results, "partial", "kind")) == {"unbounded"}


@pytest.mark.parametrize("values", [["", True], [True, ""]])
def test_text_among_bools_is_an_error_in_any_order(ws, values):
    rows = numbered(ws, 2).evaluate([ek.evaluator(lambda output: values[output], name="m")])
    assert rows.summary()[["n", "errors"]].values.tolist() == [[1, 1]]


def test_interpret_overrides_the_verdict_and_keeps_the_rest(ws):
    def stars(output):
        return ek.Metric(output + 3, reason="why")

    def strict(metric):
        return ek.Metric(metric.value, passed=False) if metric.value == 4 else None

    rows = numbered(ws, 3).evaluate(
        [ek.evaluator(stars, scale=(1, 5), threshold=4)], interpret=strict
    )
    assert column(rows, "stars", "passed") == [False, False, True]
    assert column(rows, "stars", "rating") == ["average", "good", "exceptional"]
    assert set(column(rows, "stars", "reason")) == {"why"}


def test_interpret_reaches_built_in_checks(ws):
    rows = results_of(ws, [{"output": "a"}, {"output": "b"}])
    rows.evaluate([ek.Contains("a")], interpret=lambda m: replace(m, passed=not m.passed))
    assert column(rows, "contains", "passed") == [False, True]


def test_interpret_can_turn_a_score_into_a_verdict(ws):
    stars = ek.evaluator(lambda output: output + 3, name="stars", scale=(1, 5), threshold=4)
    rows = numbered(ws, 3).evaluate([stars], interpret=lambda m: ek.Metric(m.value == 5))
    assert column(rows, "stars", "passed") == [False, False, True]
    assert set(column(rows, "stars", "kind")) == {"pass_fail"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("evaluators", "words"),
    [
        (lambda: [ek.ExactMatch(name="Cost")], "column 'cost'"),
        (lambda: [ek.Contains("a"), ek.Contains("b")], "Two evaluators"),
        (lambda: [ek.Contains("a", name="x"), ek.Contains("b", name="X")], "Two evaluators"),
        (lambda: [ek.evaluator(lambda: {"OUTPUT": 1}, name="f")], "column 'output'"),
        (
            lambda: [ek.evaluator(lambda: {"contains": 1}, name="f"), ek.Contains("a")],
            "Two evaluators",
        ),
        (lambda: [ek.ExactMatch], r"Write ExactMatch\(\)"),
        (lambda: ["exact_match"], "is a function or"),
        (lambda: [lambda output: True], "has no name"),
        (lambda: [ek.evaluator(lambda ouput: 1, name="f")], "Did you mean 'output'"),
        (lambda: [ek.ExactMatch()], "needs 'expected', which no row has"),
        (lambda: [ek.Relevance()], "needs a judge"),
        (lambda: [ek.evaluator(len, name="f")], "positional-only"),
        (lambda: [ek.evaluator(several, scale=(5, 1))], "lowest, highest"),
        (lambda: [ek.evaluator(several, scale=(0, 1), threshold=4)], "from 0 to 1"),
        (lambda: [ek.Sql("s", "tokens_ot > 1")], "Did you mean 'tokens_out'"),
        (lambda: [ek.Sql("s", "cost >")], "Cannot read"),
        (lambda: [ek.Sql("s", "cost > avg(cost) over ()")], "about one row"),
        (lambda: [ek.Sql("s", "sum(cost)")], "about one row"),
        (lambda: [ek.Sql("s", "created_at")], "Cast it"),
        (lambda: [ek.MaxLength(1), ek.Sql("s", "max_length = 1")], "same call writes"),
        (lambda: [ek.Regex("(")], "not a regular expression"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_stored(shared_ws, evaluators, words):
    rows = shared_ws.results if len(shared_ws.results) else numbered(shared_ws, 1)
    with pytest.raises(ek.InputError, match=words):
        rows.evaluate(evaluators())
    assert shared_ws.sql("select * from metrics").empty


def test_sql_fails_row_by_row_and_reads_stored_metrics(ws):
    rows = results_of(ws, [{"output": "7"}, {"output": "seven"}, {"output": None}])
    rows.evaluate([ek.Sql("parsed", "output::int -- it's a comment", threshold=5)])
    assert column(rows, "parsed", "passed") == [True, None, None]
    assert [error and "seven" in error for error in column(rows, "parsed", "error")] == [
        None,
        True,
        None,
    ]
    rows.evaluate([ek.Sql("size", "if(parsed > 5, 'big size', 'small')")])
    assert rows.df()["size"].tolist() == ["big size", "small", "small"]


def test_a_filter_on_the_metric_does_not_move_while_it_is_scored(ws):
    rows = numbered(ws, 4).evaluate([ek.evaluator(lambda output: output > 1, name="m")])
    rows.where(m=0).evaluate([ek.evaluator(lambda: True, name="m"), ek.MaxLength(9)])
    assert column(rows, "max_length") == [1, 1, None, None]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_interrupt_keeps_what_was_scored(ws, is_async):
    def plain(output) -> bool:
        if output == 30:
            raise KeyboardInterrupt
        return True

    async def waiting(output) -> bool:
        return plain(output)

    rows = numbered(ws, 50)
    with pytest.raises(KeyboardInterrupt):
        rows.evaluate([ek.evaluator(waiting if is_async else plain, name="m")], concurrency=1)
    assert len(rows.where(m=1)) == 30


def test_async_functions_overlap_and_plain_ones_only_when_told(ws):
    active, peaks = set(), {}

    def note(kind, output):
        active.add(output)
        peaks[kind] = max(peaks.get(kind, 0), len(active))

    async def waiting(output):
        note("async", output)
        await asyncio.sleep(0.01)
        active.remove(output)
        return True

    def plain(output, kind):
        note(kind, output)
        time.sleep(0.02)
        active.remove(output)
        return True

    rows = numbered(ws, 6)
    rows.evaluate([waiting], concurrency=4)
    rows.evaluate([functools.partial(plain, kind="alone")])
    rows.evaluate([functools.partial(plain, kind="told")], concurrency=3)
    assert (peaks["async"], peaks["alone"]) == (4, 1)
    assert 1 < peaks["told"] <= 3


def test_a_plain_function_finds_its_connection_in_a_run(ws):
    db = sqlite3.connect(":memory:")

    def runs(output) -> bool:
        return db.execute(output).fetchone() == (1,)

    async def app(input):
        return input

    results = ws.execution(evaluators=[runs]).run([{"input": "select 1"}], target=app)
    db.close()
    assert results.df()["runs"].tolist() == [1]


def test_sql_reads_a_row_alike_in_a_run_and_afterwards(ws):
    row = {"cost": 0.5, "metadata": {"n": 2}, "tags": ["x"], "output": {"a": 1}}
    test = "cost * metadata.n::int = 1 and 'x' in tags and output->>'a' = '1'"
    check = ek.Sql("s", f"{test} and created_at < now()")
    assert scored(ws, check, **row)["passed"]
    assert column(results_of(ws, [row]).evaluate([check]), "s") == [1]


def test_a_subclass_is_an_evaluator(ws):
    @dataclass
    class AtLeast(ek.Evaluator):
        least: int

        def __call__(self, output) -> bool:
            return output >= self.least

    rows = numbered(ws, 3).evaluate([AtLeast(1), AtLeast(2, name="two"), ek.Cost()])
    assert rows.df().iloc[:, -2:].to_dict("list") == {"at_least": [0, 1, 1], "two": [0, 0, 1]}


def test_a_log_whose_text_was_not_kept_is_missing_and_not_an_empty_answer(ws):
    add_logs(ws, [{"output": None}, {"output": ""}])
    assert column(ws.logs.evaluate([ek.MaxLength(5)]), "max_length") == [None, 1]
    with pytest.raises(ek.InputError, match="needs 'output'"):
        ws.logs.where(output=None).evaluate([ek.MaxLength(5)])


def test_built_ins_read_a_field_of_the_metadata_and_not_a_metric_of_its_name(ws):
    add_logs(ws, [{"output": "a", "metadata": {"expected": "a"}}])
    ws.logs.evaluate([ek.evaluator(lambda: False, name="expected")])
    assert column(ws.logs.evaluate([ek.ExactMatch()]), "exact_match") == [1]


def test_many_small_batches_and_writes_store_each_row_once(ws, monkeypatch):
    for name in ("_READ_ROWS", "_MOST_BATCH_ROWS", "_PUBLISH_ROWS"):
        monkeypatch.setattr(f"evalkit.runs.evaluate.{name}", 16)
    rows = results_of(ws, [{"output": "é" * (n % 3), "expected": "É"} for n in range(40)])
    rows.evaluate(
        [ek.ExactMatch(ignore_case=True), ek.evaluator(lambda output: len(output), name="n")]
    )
    assert column(rows, "exact_match") == [n % 3 == 1 for n in range(40)]
    assert column(rows, "n") == [n % 3 for n in range(40)]
    assert ws.sql("select count(*) from metrics").iloc[0, 0] == 80


def test_a_score_with_its_explanation_is_one_metric(ws):
    verdict = {"score": 3, "passed": False, "explanation": "Curt."}
    metric = scored(ws, ek.evaluator(lambda: verdict, name="tone"))
    assert [metric[key] for key in ("metric", "value", "passed", "reason")] == [
        "tone",
        *verdict.values(),
    ]


def test_a_key_in_an_evaluators_error_is_not_stored(ws, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "from-the-environment")

    def graded():
        raise ValueError("No access for from-the-environment")

    results = results_of(ws, [{"output": "a"}]).evaluate([graded])
    assert column(results, "graded", "error") == ["ValueError: No access for [key]"]
