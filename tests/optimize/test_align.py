import dataclasses
import json

import pandas as pd
import pytest

import evalkit as ek
from tests.support.leaks import holders

RUBRIC = ek.Rubric("It follows {policy}.", name="good")
FAULTS = ("rude", "vague")


def judge(request):
    """Passes all but the faults that its criteria name, or that an example shows it."""
    if request.model == "proposer":
        task = json.loads(request.text)
        fault = task["failures"][0]["metadata"]["graded"]["output"].split()[0]
        return {"changes": {"system": f"{task['parts']['system']} Not {fault}."}}
    taught = json.dumps(request.messages[:-1])
    is_bad = any(fault in request.text and fault in taught for fault in FAULTS)
    return {"reason": "So it seems.", "score": 1 if is_bad else 5}


@pytest.fixture
def rows(ws, server):
    """Two answers to each of 50 questions. People fail the half that are rude or vague."""
    server.script = judge
    kinds = ["fine", "rude", "fine", "vague"]
    ws.import_results(
        pd.DataFrame(
            {"scenario": f"c{n // 2}", "model": "ab"[n % 2], "input": f"question {n // 2}"}
            | {"output": f"{kinds[n % 4]} answer #{n};"}
            for n in range(100)
        )
    )
    table = ws.results.df()
    fine = table["output"].str.startswith("fine")
    ws.label(table["id"][fine], "human_ok", True)
    ws.label(table["id"][~fine], "human_ok", False, reason="It will not do.")
    return ws.results


pytestmark = pytest.mark.filterwarnings("ignore:Too few test cases")


@pytest.mark.slow
def test_examples_alone_align_it_and_tuned_labels_stay_out_of_calibration(ws, rows, server):
    model = server.model()
    aligned = rows.align(RUBRIC, "human_ok", judge=model, max_calls=300)

    assert (aligned.gain.baseline_mean, aligned.gain.mean) == (0.5, 1)
    assert (aligned.missed_failures.baseline_mean, aligned.missed_failures.mean) == (1, 0)
    assert "It misses 0" in repr(aligned)
    assert aligned.best.criteria == RUBRIC.criteria
    held_out = rows.where(id=list(aligned.search.test_scores["scenario"])).df()
    assert (held_out["scenario"].value_counts() == 2).all()
    assert not {each["output"] for each in aligned.best.examples} & set(held_out["output"])

    sent = len(server.requests)
    again = rows.align(RUBRIC, "human_ok", judge=model, max_calls=300)
    assert (again.best.examples, len(server.requests)) == (aligned.best.examples, sent)

    rows.evaluate([dataclasses.replace(aligned.best, name="tuned")], judge=model)
    cases = aligned.search.cases
    untouched = cases["test"]
    assert rows.agreement("tuned", "human_ok").df()["n"][0] == untouched
    assert "question" not in ws.sql("select max(evaluator) from metrics").iloc[0, 0]
    example = aligned.best.examples[0]["output"]
    removal = rows.where(id=list(rows.where(output=example).df()["id"])).delete()
    assert aligned.search.name in repr(removal)
    assert "showed a judge these rows as examples" in removal.copies[-1]
    assert (removal.delete_copies().copies, holders(ws, example)) == ([], set())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "function"])
def test_a_proposer_rewrites_the_criteria(rows, server, kind):
    def proposer(rubric, mistakes):
        assert not mistakes["label"].any()
        return f"{rubric.criteria} Not rude or vague."

    given = proposer if kind == "function" else server.model("proposer")
    aligned = rows.align(RUBRIC, "human_ok", judge=server.model(), proposer=given, max_calls=150)
    assert aligned.best.criteria.startswith("It follows {policy}. Not ")
    assert aligned.gain.diff > 0


@pytest.mark.slow
def test_a_rubric_that_nothing_beats_is_measured_and_kept(rows, server):
    right = ek.Rubric("It is not rude or vague.")
    aligned = rows.align(right, "human_ok", judge=server.model(), max_calls=100)
    assert aligned.best is right
    assert (aligned.gain.mean, aligned.gain.diff, aligned.gain.verdict) == (1, 0, "unclear")


def test_too_few_labels_are_refused(rows, server):
    with pytest.raises(ek.InputError, match="there are 10"):
        rows.sample(10).align(RUBRIC, "human_ok", judge=server.model())
    assert not server.requests


def test_examples_are_earlier_turns(rows, server):
    example = {"input": "Hi", "output": "Go away.", "score": False, "reason": "Rude."}
    rows.sample(1).evaluate([ek.Rubric("Polite.", examples=[example])], judge=server.model())

    _, shown, verdict, case = server.requests[0].messages
    assert "Go away." in shown["content"]
    assert json.loads(verdict["content"]) == {"reason": "Rude.", "score": 1}
    assert "question" in case["content"]
    with pytest.raises(ek.InputError, match="from 1 to 5"):
        ek.Rubric("Polite.", examples=[example | {"score": 7}])


@pytest.mark.slow
def test_rows_on_which_people_are_split_are_held_out_like_the_others(ws, rows, server):
    table = rows.df()
    # One answer to each question is split, so half of any fair sample of questions is.
    ws.label(table["id"][table["model"] == "a"], "human_ok", False, by="second")
    ws.label(table["id"][table["output"].str.startswith("vague")], "human_ok", False, by="second")
    ws.label(table["id"][table["output"].str.startswith("rude")], "human_ok", False, by="second")
    aligned = rows.align(RUBRIC, "human_ok", judge=server.model(), max_calls=300)
    rows.evaluate([aligned.best], judge=server.model())
    [found] = rows.summary([], "good", calibrate={"good": "human_ok"}).to_dict("records")
    assert 2 * found["labelled"] + found["used_in_tuning"] == 100  # Two rows to a case.
    assert found["used_in_tuning"] > 50  # More than all the rows on which people agree.


@pytest.mark.slow
def test_conversations_are_tuned_on_or_held_out_whole(ws, server, recwarn):
    server.script = judge
    kinds = ["fine", "rude"] * 50
    ws.import_logs(
        [
            {"id": f"l{n}", "output": f"{kind} answer #{n};"}
            | {"input": [{"role": r, "content": f"{r} {n}"} for r in ("user", "assistant")]}
            for n, kind in enumerate(kinds)
        ]
    )
    for n, kind in enumerate(kinds):
        ws.label(f"l{n}", "human_ok", kind == "fine")
    aligned = ws.logs.align(RUBRIC, "human_ok", judge=server.model(), max_calls=300)
    ws.logs.evaluate([aligned.best], judge=server.model())
    assert ws.logs.agreement("good", "human_ok").n == len(
        set(aligned.search.test_scores["scenario"])
    )
    assert not [each for each in recwarn if "prefill" in str(each.message)]


@pytest.mark.slow
def test_the_turns_of_a_session_are_held_out_together(ws, server):
    server.script = judge
    ws.import_logs(
        [
            {"id": f"l{n:03}", "session_id": f"s{n // 3}", "input": f"turn {n}"}
            | {"output": f"{['fine', 'rude'][n // 3 % 2]} answer #{n};"}
            for n in range(120)
        ]
    )
    table = ws.logs.df().set_index("id")
    for is_fine, part in table.groupby(table["output"].str.startswith("fine")):
        ws.label(part.index, "human_ok", is_fine)
    aligned = ws.logs.align(RUBRIC, "human_ok", judge=server.model(), max_calls=400)
    held_out = table["session_id"][aligned.search.test_scores["scenario"]].value_counts()
    assert (set(held_out), len(held_out)) == ({3}, aligned.gain.n)


def test_a_gain_on_a_few_documents_is_unclear(ws):
    def gain(**field):
        cases = [
            {"input": f"q{n}", "expected": "yes"} | dict.fromkeys(field, f"{n % 8}")
            for n in range(240)
        ]

        def app(input, prompt):
            return "yes" if prompt.system == "new" and int(input[1:]) % 8 < 2 else "no"

        settings = {"evaluators": [ek.ExactMatch()], "target": app, "max_calls": 600}
        settings["proposer"] = lambda prompt, failures: prompt.replace(system="new")
        return ws.optimize(f"p{len(field)}", ek.Prompt("p", "old"), train=cases, **settings).gain

    alone, together = gain(), gain(context=True)
    assert alone.diff == together.diff
    assert (alone.verdict, together.verdict) == ("better", "unclear")
