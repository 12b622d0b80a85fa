import pickle

import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.case import Case
from evalkit.core.message import as_chat
from tests.support.calls import says

CONVERSATION = [
    {"role": "system", "content": "Old rules."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Refund?"},
]


def contents(messages):
    return [message["content"] for message in messages]


@given(st.text(alphabet="{}\\1 inputcx"))
def test_only_identifiers_are_filled_in_and_only_once(text):
    prompt = ek.Prompt("p", user='{"a": {input}} {} {0} { x } { {c} }')
    assert contents(prompt.messages(input=text, c="C")) == [
        f'{{"a": {text}}} {{}} {{0}} {{ x }} {{ C }}'
    ]


def test_a_case_supplies_its_fields_and_the_keys_of_its_input():
    case = Case.of({"input": {"question": "Why?"}, "context": ["a", "b"], "tone": "dry"})
    prompt = ek.Prompt("p", system="Be {tone}.", user="{question} {context}")
    assert contents(prompt.messages(case)) == ["Be dry.", 'Why? ["a","b"]']


def test_an_unknown_identifier_names_the_case_and_the_nearest_field():
    cases = [Case.of({"input": 1, "topc": 1}), Case.of({"scenario": "b", "input": 1, "topic": 1})]
    with pytest.raises(ek.InputError, match=r"\{topc\}, which case 'b'.*'topic'"):
        ek.Prompt("p", user="{topc}").check(cases)


def test_the_expected_answer_is_not_available():
    with pytest.raises(ek.InputError, match="give the answer away"):
        ek.Prompt("p", user="{expected}").messages({"input": "q", "expected": "a"})


def test_conversations():
    assert as_chat(CONVERSATION) == ek.Prompt("p").messages(input=CONVERSATION) == CONVERSATION
    assert as_chat(["a", "b"]) == says('["a","b"]')
    prompt = ek.Prompt("p", system="New rules.", user="Q: {input}")
    assert contents(prompt.messages(input=CONVERSATION)) == [
        "New rules.",
        "Hi",
        "Hello",
        "Q: Refund?",
    ]
    assert CONVERSATION[-1]["content"] == "Refund?"


def test_a_template_keeps_the_image_of_a_turn():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    turn = {"role": "user", "content": [{"type": "text", "text": "What?"}, image]}
    [filled] = ek.Prompt("p", user="Q: {input}").messages(input=[turn])
    assert filled["content"] == [{"type": "text", "text": "Q: What?"}, image]


def test_examples_and_skills():
    examples, skills = [{"input": "1+1", "output": 2}], {"maths": "Add."}
    prompt = ek.Prompt("p", "Help.", "Q: {input}", examples=examples, skills=skills)
    assert contents(prompt.messages(input="2+2")) == [
        "Help.\n\n## maths\nAdd.",
        "Q: 1+1",
        "2",
        "Q: 2+2",
    ]


def test_the_version_follows_the_content_and_not_the_name():
    tools = [{"type": "function", "function": {"name": "f"}}]
    prompt = ek.Prompt("p", system="a", tools=tools)
    tools[0]["function"]["name"] = "changed afterwards"
    assert prompt.params == {"tools": [{"type": "function", "function": {"name": "f"}}]}
    assert prompt.version == prompt.replace(name="q").version != prompt.replace(system="b").version
    assert {ek.Prompt.from_dict(prompt.to_dict()), pickle.loads(pickle.dumps(prompt))} == {prompt}


def test_a_pydantic_class_becomes_a_strict_schema():
    class Verdict(pydantic.BaseModel):
        label: str

    wanted = ek.Prompt("p", response_format=Verdict).params["response_format"]["json_schema"]
    assert (wanted["name"], wanted["schema"]["additionalProperties"]) == ("Verdict", False)


@pytest.mark.parametrize(
    "fields", [{"name": ""}, {"user": None}, {"system": ["a"]}, {"examples": [("a", "b")]}]
)
def test_a_bad_prompt_is_refused(fields):
    with pytest.raises(ek.InputError):
        ek.Prompt(**{"name": "p", **fields})


def test_a_conversation_may_come_from_parquet_or_hold_the_sdks_messages(tmp_path):
    from openai.types.chat import ChatCompletionMessage

    named = [*CONVERSATION, {"role": "user", "content": "Well?", "name": "first"}]
    pd.DataFrame({"input": [named]}).to_parquet(tmp_path / "cases.parquet")
    assert as_chat(pd.read_parquet(tmp_path / "cases.parquet")["input"][0]) == named
    mixed = [CONVERSATION[1], ChatCompletionMessage(role="assistant", content="Hello")]
    assert ek.Prompt("plain").messages(input=mixed) == CONVERSATION[1:3]


@pytest.mark.parametrize(
    "text",
    [
        r"Put it in \boxed{answer}.",
        "Put it in \boxed{answer} or \frac{answer}{answer}.",
        r"\boxed {answer}, \sqrt[3]{answer}, \frac{\text{a}}{answer}, \begin{align*}",
        r"The set \{answer\}, {answer: 42}, {{ nothing }} and {{'answer': 1}}",
    ],
)
def test_braces_that_are_text_never_send_a_field(text):
    [message] = ek.Prompt("p", user="{input} " + text).messages(input="Q", answer="42!")
    assert message["content"] == "Q " + text


@pytest.mark.parametrize(
    "text", ["{{answer}}", "{{ answer }}", "{{{answer}}}", "{{ answer | trim }}", "{answer:.2f}"]
)
def test_other_languages_placeholders_are_refused_before_any_call(ws, server, text):
    cases = [{"input": "a"}, {"input": "b", "answer": 42}]
    with pytest.raises(ek.InputError, match=r"\{% raw %\}"):
        ws.execution("e").run(cases, models=[server.model()], prompts=[ek.Prompt("p", system=text)])
    assert not server.requests


@given(st.text(alphabet="{}%\\ ab"))
def test_any_text_can_be_written_literally(text):
    prompt = ek.Prompt("p", user=f"{{% raw %}}{text}{{% endraw %}} \\boxed{{ {{a}} }}\\n{{b}}")
    assert prompt.messages(a=1, b=2)[0]["content"] == f"{text} \\boxed{{ 1 }}\\n2"
