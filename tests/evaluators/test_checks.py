"""The evaluators that need no model, against published figures and other implementations."""

import datetime
import gzip
import json
import math
import re
import unicodedata

import pandas as pd
import pydantic
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.evaluators.judged import material
from evalkit.evaluators.overlap import tokens
from tests.support.scoring import column, results_of, scored


def value(returned):
    return returned.value if isinstance(returned, ek.Metric) else returned


@pytest.mark.parametrize(
    ("check", "output", "expected", "passes"),
    [
        (ek.ExactMatch(), " Paris\n", "Paris", True),
        (ek.ExactMatch(), "paris", "Paris", False),
        (ek.ExactMatch(), "42", 42.0, True),
        (ek.ExactMatch(), "NYC", ["New York", "NYC"], True),
        (ek.ExactMatch(), ["a"], ["a", "b"], False),
        (ek.ExactMatch(), {"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        (ek.ExactMatch(), '{"a": [1.0]}', {"a": [1]}, True),
        (ek.ExactMatch(), "True", True, True),
        (ek.ExactMatch(), "1", True, False),
        (ek.Contains(), "It is True.", True, True),
        (ek.Contains(), "It is Rome.", ["Paris", None], False),
        (ek.ExactMatch(), None, "a", False),
        (ek.ExactMatch(ignore_case=True), "STRASSE", "straße", True),
        (ek.ExactMatch(spaces="keep"), "a ", "a", False),
        (ek.ExactMatch(spaces="collapse"), "a \n b", "a b", True),
        (ek.ExactMatch(spaces="remove"), "1 000", "1000", True),
        (ek.ExactMatch(extract=r"\((\w)\)"), "Not (A) but (B).", "B", True),
        (ek.ExactMatch(extract=r"\((\w)\)"), "B", "B", False),
        (ek.ExactMatch(extract=lambda text: text.split()[-1]), "It is 7", "7", True),
        (ek.ExactMatch(extract=r"(?=Answer: ([A-D]))"), "Answer: B? No. Answer: C", "C", True),
        (ek.ExactMatch(extract=r"(?=(\d+))"), "3 and 18", "18", True),
        (ek.ExactMatch(extract=r"(?<=is (\w))"), "It is C", "C", True),
        (ek.ExactMatch(extract=r"(\d*)"), "It is 18.", "18", True),
        (ek.Contains(), "It is Paris.", ["Lyon", "Paris"], True),
        (ek.ExactMatch(), "Paris", '["Paris", "paris"]', True),
        (ek.ExactMatch(), "Paris", "['Paris', 'paris']", True),
        (ek.ExactMatch(), '["a","b"]', "['a', 'b']", True),
        (ek.ExactMatch(), "1", "[1, 2]", False),
        (ek.ExactMatch(), "ab", "['a' 'b']", False),
        (ek.Contains(require="all"), "b and a", '["a", "b"]', True),
        (ek.Contains('["a"]'), "a", None, False),
        (ek.Contains(), "anything", "", None),
        (ek.Contains(["a", "z"]), "abc", None, False),
        (ek.Contains(["a", "z"], require="any"), "abc", None, True),
        (ek.Contains("100%_'"), "100 of", None, False),
    ],
)
def test_checks_against_expected(check, output, expected, passes):
    assert value(check(output, expected)) is passes


@pytest.mark.slow
def test_every_built_in_runs_under_its_default_name(ws, server):
    arguments = {
        "Classify": [["yes", "no"]],
        "JsonSchema": [{"type": "integer"}],
        "MaxCost": [1],
        "MaxDuration": [1],
        "MaxLength": [1],
        "Regex": ["1"],
        "Rubric": ["It is polite."],
    }
    built_ins = [
        cls(*arguments.get(name, ()))
        for name in ek.evaluators.__all__
        if isinstance(cls := getattr(ek, name), type)
        and issubclass(cls, ek.Evaluator)
        and cls not in (ek.Evaluator, ek.Sql, ek.SemanticSimilarity, ek.MathMatch)
    ]
    built_ins.append(ek.SemanticSimilarity(server.model()))
    row = {"output": "1", "expected": "1", "goal": "Count.", "cost": 0.1, "duration_ms": 1.0}
    row |= {"retrieved": ["a"], "tool_calls": ["a"], "expected_tool_calls": ["a"]}
    row["metadata"] = {"relevant": ["a"], "previous_output": "2"}
    rows = results_of(ws, [row]).evaluate(built_ins, judge=server.model())
    measured = ws.sql("select metric from metrics where value is not null or label is not null")
    assert set(measured["metric"]) >= {each.name for each in built_ins if not each.reports}
    assert column(rows, "tool_calls_match") == [1]


def test_a_row_without_expected_is_missing_and_an_empty_answer_fails(shared_ws):
    for check in (ek.ExactMatch(), ek.NumericMatch(), ek.Bleu(), ek.JsonMatch()):
        missing = scored(shared_ws, check, output="1")
        assert (missing["value"], missing["passed"], missing["error"]) == (None, None, None)
        assert scored(shared_ws, check, output=None, expected="1")["passed"] is False


def test_limits(shared_ws):
    row = {"output": "héllo wörld", "duration_ms": 100.0, "cost": 0.002}
    checks = [
        ek.MaxLength(11),
        ek.MaxLength(1, unit="words"),
        ek.MaxDuration(100),
        ek.MaxCost(0.001),
    ]
    assert [scored(shared_ws, check, **row)["passed"] for check in checks] == [
        True,
        False,
        True,
        False,
    ]


def test_gsm8k_scores(ws, shared):
    with gzip.open(next((shared / "gsm8k-solutions").glob("*.gz")), "rt") as lines:
        problems = [json.loads(line) for line in lines]
    check = ek.ExactMatch(extract=r"(?m)^A: (.*)\Z", extract_expected=True, ignore=",")
    published = {
        "6b_finetuning": 286,
        "6b_verification": 515,
        "175b_finetuning": 458,
        "175b_verification": 742,
    }
    for system, right in published.items():
        verdicts = [value(check(p[system]["solution"], p["ground_truth"])) for p in problems]
        assert verdicts == [problem[system]["is_correct"] for problem in problems]
        assert sum(verdicts) == right


class Order(pydantic.BaseModel):
    id: int
    items: list[str]


def test_json_checks():
    outputs = ['{"a": 1}', {"a": 1}, "NaN", "[1,]", "", '```json\n{"a": 1}\n```']
    assert [ek.ValidJson()(output) for output in outputs] == [
        True,
        True,
        False,
        False,
        False,
        False,
    ]
    assert ek.ValidJson(allow_fence=True)(outputs[-1])
    assert ek.JsonSchema(Order)('{"id": 1, "items": []}') is True
    assert ek.JsonSchema(Order)({"id": 1, "items": [2]}).reason.startswith("$.items[0]")
    with pytest.raises(ek.InputError, match="schema is wrong"):
        ek.JsonSchema({"type": "thing"})


def test_a_schema_is_taken_out_of_a_response_format():
    named = {"name": "x", "strict": True, "schema": {"type": "object", "required": ["a"]}}
    for given_as in (named, {"type": "json_schema", "json_schema": named}):
        check = ek.JsonSchema(given_as)
        assert [value(check(output)) for output in ('{"a": 1}', "[1]")] == [True, False]
    with pytest.raises(ek.InputError, match="Any JSON would fit"):
        ek.JsonSchema({"name": "string", "age": "integer"})


def test_formats_and_a_models_validators_are_checked():
    class Visit(pydantic.BaseModel):
        day: datetime.date

        @pydantic.field_validator("day")
        @classmethod
        def is_recent(cls, day):
            assert day.year > 2000
            return day

    visits = [{"day": day} for day in ("2026-03-01", "banana", "1999-03-01")]
    assert [value(ek.JsonSchema(Visit)(visit)) for visit in visits] == [True, False, False]
    as_dict = ek.JsonSchema(Visit.model_json_schema())
    assert [value(as_dict(visit)) for visit in visits] == [True, False, True]


def test_a_misspelt_field_is_an_error(shared_ws):
    row = {"output": '{"name": "a", "age": 3}', "expected": {"name": "a", "age": 4}}
    assert "no field 'agee'" in scored(shared_ws, ek.JsonMatch(["name", "agee"]), **row)["error"]
    assert scored(shared_ws, ek.JsonMatch(["name", "age"]), **row)["value"] == 0.5


def test_a_schema_never_fetches_a_reference(shared_ws, server):
    metric = scored(shared_ws, ek.JsonSchema({"$ref": f"{server.url}/schema"}), output="{}")
    assert "Unresolvable" in metric["error"]
    assert not server.requests


def test_json_match_counts_fields():
    expected = {"name": "Ada", "age": 36, "vip": True, "address": {"city": "London", "zip": None}}
    output = '{"name": "Ada", "age": 36.0, "vip": 1, "address": {"city": "London"}, "pet": "cat"}'
    assert ek.JsonMatch()(output, expected) == ek.Metric(3 / 4, reason="vip is 1, not true")
    assert ek.JsonMatch(allow_extra=False)(output, expected).value == 3 / 5
    assert ek.JsonMatch(["name", "vip", "address"])(output, expected).value == 2 / 3


def test_edit_similarity():
    assert ek.EditSimilarity()("kitten", ["sitting", "dog"]) == pytest.approx(1 - 3 / 7)
    assert ek.EditSimilarity()("kitten", '["dog", "kitten"]') == 1
    assert ek.EditSimilarity()("kitten", []).value is None


OVERLAPS = [ek.Bleu(), ek.Gleu(), ek.F1(), ek.Rouge(), ek.Rouge(2), ek.Chrf()]
sentences = st.lists(
    st.sampled_from(["the", "cat", "sat", "on", "a", "mat", "and", "slept"]),
    min_size=1,
    max_size=12,
).map(" ".join)


@pytest.mark.slow
@given(sentences, st.lists(sentences, min_size=1, max_size=3))
def test_overlap_agrees_with_sacrebleu_nltk_and_rouge_score(output, wanted):
    from nltk.translate.gleu_score import sentence_gleu
    from rouge_score.rouge_scorer import RougeScorer

    rouge = RougeScorer(["rouge1", "rouge2", "rougeL"]).score_multi(wanted, output)
    theirs = [
        sacrebleu.sentence_bleu(output, wanted).score / 100,
        sentence_gleu([reference.split() for reference in wanted], output.split()),
        rouge["rouge1"].fmeasure,
        rouge["rougeL"].fmeasure,
        1 if output in wanted else rouge["rouge2"].fmeasure,
        sacrebleu.sentence_chrf(output, wanted).score / 100,
    ]
    assert [score(output, wanted) for score in OVERLAPS] == pytest.approx(theirs)


@pytest.mark.parametrize("score", OVERLAPS)
def test_overlap_on_short_unspaced_and_empty_text(score):
    for output, expected in [
        ("no", "no"),
        ("a b", "a b"),
        ("42.", "42"),
        ("?", "?"),
        ("是", ["否", "是"]),
    ]:
        assert score(output, expected) == 1
    assert 0.4 < score("今天北京的天气很好", "今天北京的天气不好") < 1
    assert score("他喜欢吃苹果", "今天北京的天气不好") == 0
    assert value(score("", "a")) == 0


def test_tokens_keep_what_changes_meaning():
    text = "It's -3.5°C, 1,000 in 2-3 GPT4模型; नमस्ते."
    assert tokens(text) == [
        "it",
        "s",
        "-3.5",
        "°",
        "c",
        "1000",
        "in",
        "2",
        "3",
        "gpt4",
        "模",
        "型",
        "नमस्ते",
    ]


def test_retrieval_by_hand():
    retrieved = ["x", {"id": "a", "text": "..."}, "a", "b", "c"]
    relevant = ["a", "b", "z"]
    assert ek.Precision(4)(retrieved, relevant) == 2 / 4
    assert ek.Precision(10)(retrieved, relevant) == 2 / 10
    assert ek.Recall(2)(retrieved, expected=relevant) == 1 / 3
    assert (ek.Mrr()(retrieved, relevant), ek.Mrr(1)(retrieved, relevant)) == (1 / 2, 0)
    gain, ideal = 1 / math.log2(3) + 1 / math.log2(5), 1 + 1 / math.log2(3) + 1 / 2
    assert ek.Ndcg(4)(retrieved, relevant) == pytest.approx(gain / ideal)
    assert [score([], relevant) for score in (ek.Precision(), ek.Recall(), ek.Ndcg())] == [0, 0, 0]
    assert ek.Recall()(retrieved, []).value is None


@pytest.mark.parametrize("cell", ['["a", "b"]', "['a', 'b']", '{"a": 2, "b": 1, "c": 0}'])
def test_documents_in_a_spreadsheets_cell(cell):
    assert ek.Recall()(["a", "c"], cell) == ek.Recall()("['a', 'c']", expected=cell) == 1 / 2


def test_documents_that_cannot_be_read_are_errors():
    for cell in ("[a, b]", "['a' 'b']"):
        with pytest.raises(ValueError, match="Write it as JSON"):
            ek.Recall()(["a"], cell)
    with pytest.raises(ValueError, match="needs `id` or `text`"):
        ek.Recall()([{"doc_id": "a", "score": 0.3}], ["a"])


def test_graded_ndcg_by_hand():
    # (3 + 2/log2(3) + 3/2 + 1/log2(6) + 2/log2(7)) over the same of 3, 3, 3, 2, 2, 2: 6.861 / 8.740
    grades = dict(enumerate([3, 2, 3, 0, 1, 2, 3, 2], start=1))
    assert ek.Ndcg(6)(list(range(1, 7)), grades) == pytest.approx(0.785, abs=5e-4)


def test_retrieval_does_not_take_an_answer_for_a_document(shared_ws):
    metric = scored(shared_ws, ek.Recall(), retrieved=["a"], expected="30 days")
    assert "`relevant`" in metric["error"]


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.mark.parametrize(
    ("options", "made", "wanted", "share"),
    [
        ({}, [call("b"), call("a", x=1.0)], [call("a", x=1), call("b")], 1),
        ({"ordered": True}, ["b", "a", "c"], ["a", "b", "c"], 2 / 3),
        ({}, [call("a", x=True)], [call("a", x=1)], 0),
        ({}, [call("a", x=1)], ["a"], 1),
        ({}, ["a", "delete"], ["a"], 1 / 2),
        ({"allow_extra": True}, ["a", "delete"], ["a"], 1),
        ({}, ["a"], ["a", "a"], 1 / 2),
        ({"count_repeats": False}, ["a", "b", "b", "c"], ["a", "a", "b"], 3 / 4),
        ({}, [], ["a"], 0),
        ({}, None, ["a"], None),
        ({}, [], [], 1),
        ({}, None, [], None),
        ({}, ["a", "b"], "['a', 'b']", 1),
        ({}, ["a"], [], 0),
        ({}, [{"function": {"name": "a", "arguments": '{"x": '}}], [call("a", x=1)], 0),
        ({}, [call("a", x=1)], '[{"name": "a", "args": {"x": 1}}]', 1),
        (
            {"arguments": "subset"},
            [call("a", x=1, y=2), call("a", x=1)],
            [call("a", x=1), call("a", y=2)],
            1,
        ),
    ],
)
def test_tool_calls(options, made, wanted, share):
    assert ek.ToolCalls(**options)(wanted, made).value == share


def test_tool_calls_reproduce_tau_bench(ws, shared):
    lines = (shared / "tau-bench" / "trajectories.jsonl").read_text().splitlines()
    runs = [json.loads(line) for line in lines]
    rows = [
        {
            "scenario": f"{run['task_id']}/{run['trial']}",
            "messages": run["traj"],
            "expected_tool_calls": run["info"]["task"]["actions"],
        }
        for run in runs
    ]
    evaluators = [
        ek.ToolCalls(name="by_name", arguments="ignore", allow_extra=True, count_repeats=False),
        ek.ToolCalls(name="exactly", allow_extra=True),
    ]
    found = {
        row.scenario: (
            count := len(row.expected_tool_calls),
            row.by_name * count,
            row.exactly * count,
        )
        for row in results_of(ws, rows).evaluate(evaluators).df().itertuples()
    }
    assert found == {
        "0/0": (1, 1, 0),
        "1/0": (1, 0, 0),
        "1/1": (1, 1, 1),
        "6/0": (1, 1, 1),
        "11/0": (1, 1, 1),
        "12/0": (0, 0, 0),
        "20/0": (3, 3, 3),
        "44/0": (2, 2, 2),
        "44/1": (2, 1, 1),
        "46/3": (4, 4, 3),
    }


def test_documents_without_an_id_are_told_apart_by_their_text():
    a, b, c = ({"id": None, "page_content": text} for text in "abc")
    assert (ek.Precision()([c], [a, b]), ek.Recall()([b, c], [a, b])) == (0, 1 / 2)


def test_calls_that_the_case_began_with_are_not_the_agents():
    looking = {"role": "assistant", "tool_calls": [call("weather")]}
    given = [{"role": "user", "content": "Today?"}, looking, {"role": "user", "content": "Next?"}]
    idle = [*given, {"role": "assistant", "content": "No idea."}]
    assert ek.ToolCalls()(["weather"], messages=idle, input=given).value == 0
    assert ek.ToolCalls()(["weather"], messages=[*given, looking], input=given).value == 1
    row = {"input": given, "messages": idle, "tool_calls": [call("forecast")]}
    assert material(row)["tool_calls"] == [call("forecast")]


@pytest.mark.parametrize("built_in", [ek.Relevance, ek.Bleu, ek.ExactMatch, ek.ContentHarm])
def test_a_scale_that_the_values_would_not_follow_is_refused(built_in):
    with pytest.raises(ek.InputError, match="has a scale of its own"):
        built_in(scale=(0, 10))


def test_expected_values_survive_pandas_files(ws, tmp_path):
    calls = [{"name": "find", "arguments": {"id": 1}}, {"name": "add", "arguments": {"n": [2]}}]
    pd.DataFrame({"calls": [calls]}).to_parquet(tmp_path / "cases.parquet")
    padded = pd.read_parquet(tmp_path / "cases.parquet")["calls"][0]
    assert scored(ws, ek.ToolCalls(), expected_tool_calls=padded, tool_calls=calls)["value"] == 1
    other = [calls[0], {"name": "add", "arguments": {"n": [2], "id": 1}}]
    assert scored(ws, ek.ToolCalls(), expected_tool_calls=padded, tool_calls=other)["value"] == 0.5
    assert ek.JsonMatch()('{"a": true, "b": 2}', "{'a': True, 'b': 1}").value == 0.5


def test_cost_and_speed_join_the_summary_of_what_evaluate_returns(ws):
    results = results_of(ws, [{"output": "a", "cost": n, "duration_ms": 10 * n} for n in (1, 3)])
    summary = results.evaluate([ek.MaxLength(1), ek.Cost(), ek.Speed()]).where(output="a").summary()
    means = dict(zip(summary["metric"], summary["mean"], strict=True))
    assert means == {"max_length": 1, "cost": 2, "duration_ms": 20}


def text_scores(output, expected, **options):
    """What each evaluator that compares texts makes of two."""
    scores = [
        ek.ExactMatch(**options)(output, expected),
        ek.ExactMatch(extract=f"(?i)is ({re.escape(expected)})", **options)(
            f"It is {output}", expected
        ),
        ek.Contains(**options)(output, expected),
        ek.Contains([expected], **options)(output),
        ek.Regex(re.escape(expected), full=True, **options)(output),
        ek.EditSimilarity(**options)(output, expected),
    ]
    if options:
        scores += [score(output, expected) for score in OVERLAPS]
    else:
        scores += [
            ek.ExactMatch()(json.dumps({output: [output]}), {expected: [expected]}),
            ek.JsonMatch()({output: output}, {expected: expected}),
            ek.ToolCalls()([call("a", x=expected)], [call("a", x=output)]),
            ek.Recall()([output], [expected]),
        ]
    return [value(score) for score in scores]


@pytest.mark.parametrize(
    ("one", "other", "options"),
    [
        ("cafe\u0301", "caf\u00e9", {}),
        ("\u1112\u1161\u11ab", "한", {}),
        ("\u22128", "-8", {}),
        ("x \u2212 y", "x - y", {}),
        ("CAFE\u0301 \u22128", "caf\u00e9 -8", {"ignore_case": True}),
        ("ＡＢ（１２）", "ab(12)", {"ignore_case": True}),
        ("ｶﾞｽ", "ガス", {"ignore_case": True}),
    ],
)
def test_texts_that_differ_only_in_form_are_equal(one, other, options):
    assert set(text_scores(one, other, **options) + text_scores(other, one, **options)) == {1}


@pytest.mark.parametrize("options", [{}, {"ignore_case": True}])
@pytest.mark.parametrize(
    ("one", "other"), [("2²", "22"), ("x₁", "x1"), ("1½", "11⁄2"), ("cafe\u0301", "cafe")]
)
def test_texts_that_differ_in_meaning_are_not(one, other, options):
    assert max(text_scores(one, other, **options) + text_scores(other, one, **options)) < 1


def test_patterns_meet_the_same_form_as_texts():
    assert value(ek.ExactMatch(extract=r"-?\d+")("It is \u22128", "8")) is False
    assert value(ek.ExactMatch()("\u20138", "-8")) is True
    assert value(ek.ExactMatch()("ＡＢ", "AB")) is False
    for pattern in ("[+\u2212×]8", r"\u22128", r"[\u2212]8"):
        check = ek.Regex(pattern)
        assert [check(text) for text in ("\u22128", "-8", "A8")] == [True, True, False]
    assert ek.Regex("^[０-９]+$", ignore_case=True)("１2")
    assert not ek.Regex(r"[\u3000-\u303f\u0080-\uffff]", ignore_case=True)("a - b")


@pytest.mark.slow
@given(st.text())
def test_any_text_equals_its_decomposed_form(text):
    for ignore_case in (False, True):
        assert ek.ExactMatch(ignore_case=ignore_case)(unicodedata.normalize("NFD", text), text)


@pytest.mark.parametrize("source", [str, pd.read_parquet])
def test_nulls_that_parquet_adds_change_no_score(ws, tmp_path, source):
    answers = [{"city": "Paris", "at": {"x": 1}}, {"zip": "75", "items": [{"a": 1}, {"b": 2}]}]
    calls = [[call("find", id=1)], [{"name": "add", "args": {"n": 2}}]]
    grades = [{"a": 1}, {"b": 2}]
    cases = {"input": [0, 1], "expected": answers, "expected_tool_calls": calls, "relevant": grades}
    pd.DataFrame(cases).to_parquet(tmp_path / "cases.parquet")
    checks = [ek.ExactMatch(), ek.JsonMatch(allow_extra=False), ek.F1(), ek.ToolCalls(), ek.Ndcg()]

    def app(input):
        text = json.dumps(answers[input], sort_keys=True)
        return ek.Output(text, tool_calls=calls[input], retrieved=list(grades[input]))

    results = ws.execution("e", checks).run(source(tmp_path / "cases.parquet"), target=app)
    assert results.summary()[["n", "mean"]].values.tolist() == [[2, 1]] * len(checks)


@pytest.mark.parametrize(
    ("output", "share"),
    [
        ({"a": 1}, 1),
        ({"a": 1, "b": None, "c": {}}, 1),
        ({"a": 2}, 0),
        ({"a": 1, "b": 0}, 1 / 2),
        ({"a": 1, "b": {"x": 1}}, 1 / 2),
        ({"a": 1, "c": "text"}, 1 / 2),
        ([], 0),
    ],
)
def test_an_expected_null_earns_nothing_and_fails_a_value(output, share):
    expected = {"a": 1, "b": None, "c": {"d": None}}
    assert ek.JsonMatch()(output, expected).value == share
    assert ek.JsonMatch(allow_extra=False)(output, expected).value == share
    assert ek.ExactMatch()({"a": 1, "b": 0}, {"a": 1, "b": None}) is False


@pytest.mark.parametrize("text", ['say "hi"', "one\ntwo", "C:\\new"])
def test_contains_finds_any_text_within_a_dict(text):
    assert ek.Contains(text)({"said": [f"I {text}."]}) is True
    assert ek.Contains(text)({"said": "hi"}) is False


def test_handing_in_a_typed_answer_is_no_extra_tool_call():
    check = ek.ToolCalls()
    assert check(["find"], ["find", "final_result"]).value == 1
    assert check(["find", "final_result"], ["find"]).value == 0.5
    assert check(["final_result"], ["final_result"]).value == 1
    assert check(["find"], ["find", "final_result_page"]).value == 0.5
