"""Failure modes recover planted kinds of failure, from records or from a judge's lines."""

import random

import pytest

import evalkit as ek
from tests.support.embeddings import bag_of_words, require_local_model
from tests.support.openai_server import Fault, OpenAIServer
from tests.support.results import ERROR, add_logs, add_results, on_scale

THINGS = ["refunds", "shipping", "passwords", "invoices", "the warranty", "opening hours"]
REASONS = {
    "language": [
        "The answer about {} is in French, but the user wrote in English.",
        "It replies in the wrong language to a question on {}.",
        "The response is written in Spanish instead of English.",
    ],
    "length": [
        "The answer about {} is far too long and wordy.",
        "Too verbose: it rambles on about {} for many paragraphs.",
        "The reply is much longer than it needs to be.",
    ],
    "invented": [
        "It makes up a fact about {} that is not in the provided context.",
        "The claim on {} is not supported by the context.",
        "The response invents details that the documents do not contain.",
    ],
}


def kinds(modes):
    """Each mode's planted kinds, with its size."""
    found = [(sorted({m["kind"] for m in mode.df()["metadata"]}), len(mode)) for mode in modes]
    assert [size for _, size in found] == modes.df()["n"].tolist()
    return sorted(found)


def planted(kind, count, **columns):
    return [
        {"metadata": {"kind": kind}}
        | {
            name: value.format(n) if isinstance(value, str) else value
            for name, value in columns.items()
        }
        for n in range(count)
    ]


@pytest.mark.slow
def test_errors_steps_and_cut_off_answers_are_told_apart_without_a_model(ws):
    add_logs(ws, planted("slow", 9, error="TimeoutError: no reply in {} s"), success=False)
    add_logs(ws, planted("busy", 5, error="HTTP 429: try later"), success=False)
    add_logs(ws, planted("down", 4, error="HTTP 503: try later"), success=False)
    add_logs(ws, planted("cut", 3, finish_reason="length", feedback=-1))
    add_logs(ws, planted("tool", 6, event_id="trace-{}", feedback=-1))
    add_logs(ws, planted("fine", 20, feedback=1))
    steps = [
        {"id": f"{name}-{n}", "parent_id": parent and f"{parent}-{n}", "event_id": f"trace-{n}"}
        | {"name": name, "error": f"KeyError: order {n}"}
        for n in range(6)
        for name, parent in (("agent", None), ("lookup", "agent"))
    ]
    ws._store.append(steps=steps)
    modes = ws.logs.failure_modes(embed=lambda texts: 1 / 0)
    assert kinds(modes) == [
        (["busy"], 5),
        (["cut"], 3),
        (["down"], 4),
        (["slow"], 9),
        (["tool"], 6),
    ]
    assert modes.names[1].startswith("lookup failed: KeyError: order")
    assert modes.df()["share"][0] == 9 / 27
    assert len(ws.logs.failure_modes("error_rate")) == 3
    assert kinds(ws.logs.failure_modes("thumbs_up")) == [(["cut"], 3), (["tool"], 6)]
    assert len(ws.steps.failure_modes()[0]) == 12


@pytest.mark.model
def test_reasons_in_varied_words_are_grouped_by_kind(ws):
    require_local_model()
    draw = random.Random(0)
    for first, (kind, count) in enumerate({"language": 50, "length": 30, "invented": 20}.items()):
        ids = add_results(ws, [None] * count, first=100 * first, metadata={"kind": kind})
        for row in ids:
            reason = draw.choice(REASONS[kind]).format(draw.choice(THINGS))
            ws.label(row, "good", False, reason=reason)
    found = kinds(ws.results.failure_modes("good"))
    # No mode mixes kinds, though all kinds speak of the same subjects. Nine wordings make fewer.
    assert {tuple(held) for held, _ in found} == {(kind,) for kind in REASONS}
    assert len(found) <= 5
    assert (["language"], 50) in found


def test_a_score_without_a_threshold_fails_in_its_worse_half(ws):
    add_results(ws, {"grade": [1, 2, 3, 5, ERROR]}, definition=on_scale(1, 5))
    add_results(ws, {"length": [10]}, first=9)
    assert ws.results.failure_modes("grade").df()["n"].tolist() == [2, 1]
    with pytest.raises(ek.InputError, match="which values of 'length' are failures"):
        ws.results.failure_modes("length")
    assert "No failures" in repr(ws.results.where(grade=5).failure_modes("grade"))


def test_a_comparison_groups_only_what_got_worse(ws):
    add_results(ws, [True] * 10 + [False] * 5, prompt="old")
    new = [False] * 4 + [ERROR] * 2 + [True] * 4 + [False] * 5
    add_results(ws, new, prompt="new", definition={"reason": "It is rude."})
    modes = ws.results.compare(by="prompt", baseline="old").failure_modes()
    table = modes.df()[["topic", "n", "source"]]
    assert table.values.tolist() == [["It is rude.", 4, "reason"], ["TimeoutError", 2, "error"]]
    assert set(modes[0].df()["scenario"]) == {f"case-{n}" for n in range(4)}


@pytest.mark.slow
def test_a_judge_describes_a_sample_cached_budgeted_and_after_a_dry_run(ws):
    add_logs(ws, planted("rude", 30, input="Question {}", output="Go away", feedback=-1))
    add_logs(ws, planted("vague", 20, input="Question {}", output="Perhaps", feedback=-1))

    def script(request):
        return "Insults the user." if "Go away" in request.text else "Gives nothing definite."

    with OpenAIServer(script) as server:
        options = {"judge": server.model("gpt-4o-mini"), "embed": bag_of_words, "sample": 20}
        dry = ws.logs.failure_modes("thumbs_up", dry_run=True, **options)
        assert (dry.calls, dry.cost > 0, server.requests) == (20, True, [])
        with pytest.raises(ek.BudgetError):
            ws.logs.failure_modes("thumbs_up", budget_usd=1e-9, **options)
        for _ in range(2):
            modes = ws.logs.failure_modes("thumbs_up", **options)
        assert len(server.requests) == 20
        assert ws.logs.failure_modes("thumbs_up", dry_run=True, **options).cached == 20
    assert [kind for kind, _ in kinds(modes)] == [["rude"], ["vague"]]
    assert sorted(modes.names) == ["Gives nothing definite", "Insults the user"]
    assert "random sample of the 50 failures" in repr(modes)
    assert ws.logs.delete().cached_replies == 20
    assert len(ws.evaluator_logs) == 0


def test_a_failure_that_the_judge_cannot_describe_still_counts(ws):
    add_logs(ws, planted("rude", 3, input="Question {}", output="Go away", feedback=-1))
    with OpenAIServer(lambda r: Fault(400) if "Question 0" in r.text else "Rude.") as server:
        modes = ws.logs.failure_modes(judge=server.model("gpt-4o-mini"))
    assert modes.df()[["n", "source"]].values.tolist() == [[2, "judge"], [1, "output"]]
    assert "The judge failed on 1" in repr(modes)


def test_a_tool_that_only_speaks_of_errors_has_not_failed(ws):
    failed = ["Error: no such file", "ERROR 503", "Error running the query"]
    for text in [*failed, "Errors: 0", "Error: none", "Error rate: 2%", "error_count=0"]:
        turns = [{"role": "user", "content": "Hi"}, {"role": "tool", "content": text}]
        add_results(ws, [False], messages=turns, output="Done", scenario=text)
    table = ws.results.failure_modes(embed=bag_of_words).df()
    assert table["n"][table["topic"].str.startswith("tool failed")].sum() == len(failed)
