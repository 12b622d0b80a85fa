"""An answer gets one score, however it is scored, and unlike scores never pass as alike."""

import json
import random
import shutil
from pathlib import Path

import pytest

import evalkit as ek
from tests.support import quiz
from tests.support.openai_server import Fault
from tests.support.results import add_logs
from tests.support.scoring import column

CASES = [{"input": str(number), "expected": "Bergen"} for number in range(12)]
THINKING = "<think>Oslo? No.</think>\n\nBergen"


def means(dataset):
    return dataset.summary()["mean"].tolist()


def is_bergen(output):
    return output == "Bergen"


async def is_bergen_later(output):
    return output == "Bergen"


class Lenient(ek.ExactMatch):
    def __call__(self, output, expected):
        return super().__call__(output[0].rstrip(".") if type(output) is list else "", expected)


def test_a_subclass_of_a_built_in_scores_the_same_in_a_run_and_afterwards(ws):
    results = ws.execution("e", [Lenient()]).run(CASES, target=lambda: ("Bergen.",))
    assert means(results) == means(results.evaluate([Lenient()])) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("reply", [THINKING, "Oslo? No.</think>Bergen"])
def test_no_evaluator_is_shown_thoughts_and_they_are_still_stored(ws, reply):
    checks = [
        *(ek.ExactMatch(), ek.MaxLength(6), ek.F1(), ek.Sql("in_sql", "output = 'Bergen'")),
        *(is_bergen, is_bergen_later),
    ]
    build = ws.execution("e", checks)
    results = build.run(CASES[:2], target=lambda: reply)
    assert means(results) == means(results.evaluate(checks)) == [1] * 6
    assert results.df()["output"].tolist() == [reply] * 2
    with build.scenario("by hand") as scenario:
        scores = scenario.evaluate(input="q", output=reply, expected=THINKING)
    assert [scores[name].value for name in ("exact_match", "in_sql", "is_bergen")] == [1, 1, 1]
    add_logs(ws, [{"output": reply, "metadata": {"expected": "Bergen"}}])
    assert means(ws.logs.evaluate(checks)) == [1] * 6


def test_thoughts_that_never_end_are_no_answer(ws):
    add_logs(ws, [{"output": "<think>It may be 12", "metadata": {"expected": "12"}}])
    assert means(ws.logs.evaluate([ek.NumericMatch(), ek.Contains()])) == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "output",
    [
        {"answer": THINKING},
        {"role": "assistant", "content": "Bergen", "reasoning": "Oslo?"},
        [{"type": "thinking", "thinking": "Oslo?"}, {"type": "text", "text": "Bergen"}],
        [{"text": "Oslo?", "thought": True}, {"text": "Bergen"}],
    ],
)
def test_thoughts_within_a_structured_output(ws, output):
    checks = [ek.Contains("Oslo"), ek.Contains(name="right"), ek.Sql("s", "output like '%Oslo%'")]
    results = ws.execution("e", checks).run(CASES[:1], target=lambda: output)
    for scored in (results, results.evaluate(checks)):
        assert scored.df()[["contains", "right", "s"]].values.tolist() == [[0, 1, 0]]


def test_judges_see_what_the_user_wrote_but_no_thoughts(ws, server):
    turns = [
        {"role": "user", "content": "<think>Is this a tag?</think>"},
        {"role": "assistant", "content": THINKING, "reasoning_content": "Oslo, surely."},
    ]
    cases = [{"input": "q", "previous_output": "<think>Oslo!</think>Moss"}]
    build = ws.execution("e", [ek.Relevance(), ek.Pairwise()], judge=server.model())
    build.run(cases, target=lambda: ek.Output(THINKING, messages=turns), label="a")
    build.run(cases, target=lambda: "<think>Oslo.</think>Bodø", label="b")
    before = len(server.requests)
    ws.results.rank(by="target", judge=server.model())
    sent = [json.dumps(request.messages) for request in server.requests]
    assert len(sent) > before and not any("Oslo" in text for text in sent)
    assert any("Is this a tag?" in text for text in sent)


@pytest.mark.slow
def test_the_optimizer_scores_answers_and_not_thoughts(ws):
    def thinker(input, prompt):
        return f"<think>It may be right.</think>{quiz.answer(input, prompt)}"

    found = quiz.optimize(ws, target=thinker, evaluators=[ek.Contains()], max_candidates=3)
    assert found.gain.diff > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("by", ["execution", "run"])
def test_equal_answers_are_not_better_because_a_file_changed(ws, tmp_path, by):
    accepted = tmp_path / "accepted.txt"

    def known(output):
        return output in accepted.read_text()

    for name, text in [("main", "Oslo"), ("pr", "Bergen")]:
        accepted.write_text(text)
        ws.execution(name, [known]).run(CASES, target=lambda: "Bergen", label="app")
    merged = ek.open(tmp_path / "merged")
    merged.merge(ws.path)
    with pytest.raises(ek.InputError, match="equal answers in 12 cases") as refusal:
        merged.history.compare(by=by)
    exec(str(refusal.value).splitlines()[-1], {"ws": merged, "known": known})
    assert merged.history.compare(by=by).df()["diff"].tolist() == [0]


def test_equal_answers_may_differ_in_what_else_an_evaluator_reads(ws):
    def cheap(output, steps_taken=0):
        return bool(output) and steps_taken < 2

    def ignoring_the_rest(output, **row):
        return row["metadata"]["steps_taken"] < 2

    for name, cost in [("main", 3), ("pr", 1)]:
        output = ek.Output("Bergen", metadata={"steps_taken": cost})
        ws.execution(name, [cheap, ignoring_the_rest]).run(CASES, target=lambda: output)  # noqa: B023
    assert ws.results.compare(by="execution").df()["verdict"].tolist() == ["better"] * 2


def test_an_evaluators_noise_is_noted_and_hides_no_real_gain(ws):
    def flaky(output, **_):
        return output == "Bergen" or (output == "Moss" and random.random() < 0.5)

    random.seed(0)
    cases = [{"input": number} for number in range(40)]
    for name, answer in [("main", "Oslo"), ("pr", "Bergen")]:
        answers = [answer, "Moss"]
        ws.execution(name, [flaky]).run(cases, target=lambda input: answers[input % 2])  # noqa: B023
    change = ws.results.compare(by="execution", baseline="main")
    assert change.df()["verdict"].tolist() == ["better"]
    assert "different scores to equal answers" in str(change)


@pytest.mark.slow
def test_scores_of_an_earlier_release_are_set_apart_until_one_line_is_run(tmp_path):
    released = Path(__file__).parents[1] / "store" / "format-1"
    ws = ek.open(shutil.copytree(released, tmp_path / "evals"))
    cases = ws.results.df()[["scenario", "input", "expected"]]
    answers = {json.dumps(row.input): row.expected for row in cases.itertuples()}
    ws.execution("pr", [ek.ExactMatch()]).run(
        cases, target=lambda input: answers[json.dumps(input)]
    )
    with pytest.raises(ek.InputError, match="new release") as refusal:
        ws.results.compare(by="execution", metrics="exact_match")
    line = str(refusal.value).splitlines()[-1]
    assert line == "ws.results.where(execution='main').evaluate([ek.ExactMatch()])"
    exec(line, {"ws": ws, "ek": ek})
    assert ws.results.compare(by="execution", metrics="exact_match").df()["diff"].tolist() == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        ek.ExactMatch(name="m", ignore_case=True, extract=r"(?i)bergen|oslo|\"'"),
        ek.NumericMatch(0.5, name="m"),
        ek.Regex(r"\w", name="m"),
        ek.Sql("m", "output = 'a'", higher_is_better=False),
        ek.evaluator(is_bergen, name="m"),
    ],
)
def test_the_line_that_scores_again_makes_the_same_evaluator(ws, check):
    for name, used in [("main", ek.MaxLength(1, name="m")), ("pr", check)]:
        ws.execution(name, [used]).run([{"input": "q", "expected": "1"}], target=lambda: "1")
    with pytest.raises(ek.InputError) as refusal:
        ws.results.compare(by="execution")
    exec(str(refusal.value).splitlines()[-1], {"ws": ws, "ek": ek, "is_bergen": is_bergen})
    assert len(set(column(ws.results, "m", "evaluator"))) == 1


def test_one_line_covers_every_built_in_that_changed(ws):
    for name, limit in [("main", 1), ("pr", 2)]:
        checks = [ek.MaxLength(limit), ek.Contains("a" * limit), ek.ValidJson()]
        ws.execution(name, checks).run(CASES[:1], target=lambda: "a")
    with pytest.raises(ek.InputError) as refusal:
        ws.results.compare(by="execution")
    assert str(refusal.value).endswith("([ek.Contains(text='aa'), ek.MaxLength(limit=2.0)])")


def test_a_judge_that_fails_leaves_the_scores_that_rows_had(ws, server):
    results = ws.execution("e").run(CASES[:3], target=lambda input: f"answer {input}")
    results.where(input=["0", "1"]).evaluate([ek.Truth()], judge=server.model("first"))
    scores = column(results, "truth")
    server.script = lambda _: Fault(400)
    with pytest.warns(UserWarning, match=r"failed on 3 rows. 2 .* truth\(judge=first\).*400"):
        results.evaluate([ek.Truth()], judge=server.model("second"))
    assert column(results, "truth") == scores and scores[0] is not None
    assert ["first" in each for each in column(results, "truth", "evaluator")] == [1, 1, 0]
    assert results.summary()[["n", "errors"]].values.tolist() == [[2, 1]]
    with pytest.warns(UserWarning, match="keep the scores that it gave them before"):
        results.evaluate([ek.Truth()], judge=server.model("first"), cache=False)
    with pytest.raises(ek.EvalkitError, match="not this evaluator's"):
        ws.evaluation("frozen", results, [ek.Truth()], judge=server.model("second"))


def test_kept_scores_are_not_pooled_with_the_new_ones(ws):
    results = ws.execution("e", [ek.evaluator(lambda: 5, name="m")]).run(
        CASES[:3], target=lambda: "a"
    )
    with pytest.warns(UserWarning, match="1 of them still show"):
        results.evaluate([ek.evaluator(lambda input: 2 / int(input), name="m")])
    assert sorted(results.summary()[["n", "mean"]].values.tolist()) == [[1, 5], [2, 1.5]]
