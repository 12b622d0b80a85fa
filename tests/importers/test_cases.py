"""Conversations and other tools' syntax among cases. The model never sees the answer."""

import json

import pandas as pd
import pytest

import evalkit as ek
from tests.support.openai_server import OpenAIServer

SAID = [("system", "Be brief."), ("user", "Capital of Peru?"), ("assistant", "Lima")]
TURNS = [{"role": role, "content": text} for role, text in SAID]
ASKED, ANSWER = TURNS[:2], TURNS[2]
CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"of":"Peru"}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
FOUND = {"role": "tool", "tool_call_id": "c", "content": "Lima, 10 million"}
FIND = [{"name": "find", "arguments": {"of": "Peru"}}]


def spelled(roles, turn):
    return [turn(role, text) for role, (_, text) in zip(roles.split(), SAID, strict=True)]


def langchain(kind, text):
    name = ["langchain", "schema", "messages", kind]
    return {"lc": 1, "type": "constructor", "id": name, "kwargs": {"content": text}}


SHAREGPT = spelled("system human gpt", lambda role, text: {"from": role, "value": text})
GEMINI = spelled("user user model", lambda role, text: {"role": role, "parts": [{"text": text}]})
SHAPES = {
    "fine-tuning": {"messages": TURNS},
    "in a list": {"input": [TURNS]},
    "in a dict": {"input": {"messages": TURNS}},
    "a history": {"input": {"chat_history": TURNS}},
    "an agent": {"input": spelled("system customer agent", lambda r, x: {"role": r, "content": x})},
    "as JSON": {"input": json.dumps({"messages": TURNS})},
    "as pandas writes it": {"input": str(TURNS)},
    "system beside": {"system": "Be brief.", "messages": TURNS[1:]},
    "ShareGPT": {"conversations": SHAREGPT},
    "ShareGPT as JSON": {"conversations": json.dumps(SHAREGPT)},
    "Gemini": {"systemInstruction": GEMINI[0], "contents": GEMINI[1:]},
    "LangChain": {"input": spelled("system human ai", lambda r, x: {"type": r, "content": x})},
    "LangChain stored": {
        "input": spelled("system human ai", lambda r, x: {"type": r, "data": {"content": x}})
    },
    "LangChain serialized": {"input": spelled("SystemMessage HumanMessage AIMessage", langchain)},
    "pairs": {"input": spelled("system human ai", lambda role, text: (role, text))},
    "other roles": {
        "input": spelled("SYSTEM USER CHATBOT", lambda r, x: {"role": r, "message": x})
    },
    "ShareGPT's other names": {
        "input": spelled("system prompter chatgpt", lambda r, x: {"from": r, "value": x})
    },
    "authors": {"input": spelled("system user bot", lambda r, x: {"author": r, "content": x})},
    "utterances": {
        "input": spelled("SYSTEM USER ASSISTANT", lambda r, x: {"speaker": r, "utterance": x})
    },
    "exchanges": {
        "system": "Be brief.",
        "conversation": [{"human": SAID[1][1], "assistant": "Lima"}],
    },
    "with thoughts": {"input": [*ASKED, ANSWER | {"content": "<think>Cusco?</think>Lima"}]},
    "in parts": {"input": [*ASKED, ANSWER | {"content": [{"type": "text", "text": "Lima"}]}]},
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_last_turn_is_the_answer_in_every_shape_and_source(write, shape):
    record = SHAPES[shape]
    cells = {name: x if isinstance(x, str) else json.dumps(x) for name, x in record.items()}
    sources = [[record], pd.DataFrame([record]), write("a.jsonl", [record])]
    sources.append(write("a.csv", pd.DataFrame([cells]).to_csv(index=False)))
    for source in sources:
        [case] = ek.read_cases(source)
        assert (case.input, case.expected) == (ASKED, "Lima")
        assert "Lima" not in str(case.metadata)


def test_a_model_gets_the_question_and_is_scored_on_the_answer(ws, tmp_path):
    talks = [TURNS, [*ASKED, CALLING, FOUND, ANSWER]]
    pd.DataFrame({"messages": talks}).to_parquet(tmp_path / "a.parquet")
    with OpenAIServer(lambda request: "Lima") as server:
        build = ws.execution("e", [ek.ExactMatch()])
        for cases in (tmp_path / "a.parquet", pd.read_parquet(tmp_path / "a.parquet")):
            results = build.run(cases, models=[server.model()], concurrency=1)
            assert results.df().exact_match.tolist() == [1, 1]
        assert [request.messages for request in server.requests[:2]] == [x[:-1] for x in talks]


@pytest.mark.parametrize(
    ("ending", "sent", "expected", "calls"),
    [
        ([CALLING], [], None, FIND),
        ([ANSWER, CALLING], [], "Lima", FIND),
        ([{"role": "assistant", "function_call": CALL["function"]}], [], None, FIND),
        ([{"type": "function_call", "call_id": "c", **CALL["function"]}], [], None, FIND),
        ([CALLING, FOUND], [CALLING, FOUND], None, None),
        ([ANSWER | {"content": ""}], [], None, None),
        ([ANSWER | {"prefix": True}], [ANSWER | {"prefix": True}], None, None),
    ],
)
def test_how_a_conversation_ends(ending, sent, expected, calls):
    [case] = ek.read_cases([{"input": ASKED + ending}])
    assert (case.input, case.expected, case.expected_tool_calls) == (ASKED + sent, expected, calls)


def test_tool_calls_that_are_paired_by_order_get_ids():
    steps = [("function_call", json.dumps(FIND[0])), ("observation", "Found.")]
    turns = [SHAREGPT[1], *({"from": x, "value": y} for x, y in steps), SHAREGPT[2]]
    [case] = ek.read_cases([{"conversations": turns}])
    assert case.input[1]["tool_calls"] == [CALL | {"id": case.input[2]["tool_call_id"]}]
    assert case.input[2]["tool_call_id"]


def test_an_answer_of_its_own_wins_and_the_turn_is_still_not_sent():
    with pytest.warns(UserWarning, match="'a'.*prefill=True"):
        [case] = ek.read_cases([{"scenario": "a", "input": TURNS, "expected": "LIM"}])
    assert (case.scenario, case.input, case.expected) == ("a", ASKED, "LIM")


@pytest.mark.parametrize(
    "record",
    [
        {"input": TURNS, "goal": "Learn more."},
        {"input": [ANSWER]},
        {"input": {"conversation": TURNS, "question": "Was it polite?"}},
        {"conversation": TURNS, "expected": "polite"},
        {"input": [TURNS, TURNS]},
        {"input": [{"from": "ann", "value": 3}]},
        {"input": '[{"type": "invoice", "content": 1}]'},
        {"input": {"role": "engineer"}},
        {"input": [[1, 2], [3]]},
        {"input": {"messages": ["a", "b"]}},
    ],
)
def test_what_stays_as_it_was_given(record):
    [case] = ek.read_cases([record])
    assert {name: getattr(case, name, case.metadata.get(name)) for name in record} == record


def test_a_prefill_keeps_the_version_of_its_content():
    [case] = ek.read_cases([{"input": TURNS, "prefill": True}])
    assert (case.input, case.expected, "-" in case.version) == (TURNS, None, False)


def test_promptfoo_s_assertions_are_not_answers(ws, write):
    checks = ["icontains: oui", "is-json", "similar(0.8):oui", "fn:x > 1", "file://a.py", "{{x}}"]
    answers = {"oui": "oui", "equals: oui": "oui", "Note: 9:30": "Note: 9:30", "python": "python"}
    rows = "".join(f"q{n},{cell}\n" for n, cell in enumerate([*checks, *answers]))
    path = write("tests.csv", f"input,__expected\n{rows}")
    with pytest.warns(UserWarning, match="not answers"):
        cases = ek.read_cases(path)
    assert [case.expected for case in cases] == [None] * 6 + [*answers.values()]
    assert [case.metadata["__expected"] for case in cases[:6]] == checks
    ws.import_results(path)
    assert ws.results.df().expected.dropna().tolist() == [*answers.values()]

    listed = [{"type": "contains", "value": "oui"}]
    lines = [{"expected": x} for x in ("llm-rubric: Is kind", listed, "contains: nuts")]
    lines.append({"assert": listed, "__expected1": "contains: oui"})
    path = write("a.jsonl", [{"input": n} | line for n, line in enumerate(lines)])
    with pytest.warns(UserWarning, match="not answers"):
        assert [case.expected for case in ek.read_cases(path)] == [
            None,
            None,
            "contains: nuts",
            None,
        ]


@pytest.mark.parametrize("turn", [{"from": "hooman", "value": "Hi"}, {"from": "human"}])
def test_a_conversation_with_a_broken_turn_is_refused(turn):
    with pytest.raises(ek.InputError, match=r"case 'a' has a turn that cannot be read.*'h"):
        ek.read_cases([{"scenario": "a", "input": [turn, SHAREGPT[2]]}])
