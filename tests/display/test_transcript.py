import json

from hypothesis import given
from hypothesis import strategies as st

from evalkit.display.transcript import ToolCall, Turn, transcript

LOOKUP = ToolCall("lookup", '{\n  "order": 7\n}')
CHAT_CALL = {"function": {"name": "lookup", "arguments": '{"order": 7}'}}


def test_a_plain_row_is_a_question_and_an_answer():
    turns = transcript({"input": "Hi", "output": {"a": 1}})
    assert turns == [Turn("user", "Hi"), Turn("assistant", '{\n  "a": 1\n}')]


def test_a_chat_log_shows_its_whole_request_and_the_tools_it_called():
    parts = [{"type": "text", "text": "Where is it?"}, {"type": "image_url", "image_url": "x"}]
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": parts}]
    reply = {"choices": [{"message": {"role": "assistant", "tool_calls": [CHAT_CALL]}}]}
    row = {"request": json.dumps({"messages": messages}), "response": json.dumps(reply)}
    assert transcript(row) == [
        Turn("system", "Be kind."),
        Turn("user", "Where is it?\n[image_url]"),
        Turn("assistant", "", [LOOKUP]),
    ]


def test_a_responses_log_shows_instructions_calls_and_their_outputs():
    items = [
        {"role": "user", "content": "Where?"},
        {"type": "function_call", "call_id": "c", "name": "lookup", "arguments": '{"order":7}'},
        {"type": "function_call_output", "call_id": "c", "output": "Leeds"},
    ]
    row = {"request": json.dumps({"instructions": "Help.", "input": items}), "output": "In Leeds."}
    assert transcript(row) == [
        Turn("system", "Help."),
        Turn("user", "Where?"),
        Turn("assistant", "", [LOOKUP]),
        Turn("tool", "Leeds"),
        Turn("assistant", "In Leeds."),
    ]


def test_what_the_messages_already_hold_is_not_repeated():
    messages = [
        {"role": "assistant", "tool_calls": [CHAT_CALL]},
        {"role": "assistant", "content": "Leeds"},
    ]
    calls = [{"name": "lookup", "arguments": {"order": 7}}]
    turns = transcript({"messages": messages, "output": "Leeds", "tool_calls": calls})
    assert turns == [Turn("assistant", "", [LOOKUP]), Turn("assistant", "Leeds")]


def test_a_request_that_was_cut_short_falls_back_to_the_input():
    assert transcript({"request": '{"messages": [{"ro', "input": "Hi"}) == [Turn("user", "Hi")]


KEYS = st.sampled_from(
    ["role", "content", "type", "text", "name", "function", "tool_calls", "choices", "message"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "tool_use", "function_call"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(VALUES, VALUES)
def test_any_shape_of_row_gives_text(first, second):
    row = {"input": first, "messages": second, "tool_calls": first, "response": json.dumps(second)}
    assert all(isinstance(turn.text, str) for turn in transcript(row))
