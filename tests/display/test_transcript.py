import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit.display import transcript as transcripts


def transcript(row):
    return transcripts.turn_records(transcripts.transcript(row), 10_000, {})


def said(role, text, **more):
    return {"role": role, "text": text, **more}


LOOKUP = [{"name": "lookup", "arguments": '{\n  "order": 7\n}'}]
CHAT_CALL = {"function": {"name": "lookup", "arguments": '{"order": 7}'}}


def test_a_plain_row_is_a_question_and_an_answer():
    turns = transcript({"input": "Hi", "output": {"a": 1}})
    assert turns == [said("user", "Hi"), said("assistant", '{\n  "a": 1\n}')]


def test_a_chat_log_shows_its_whole_request_and_the_tools_it_called():
    parts = [
        {"type": "text", "text": "Where is it?"},
        {"type": "image_url", "image_url": "https://x.test/a.png"},
    ]
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": parts}]
    reply = {"choices": [{"message": {"role": "assistant", "tool_calls": [CHAT_CALL]}}]}
    row = {"request": json.dumps({"messages": messages}), "response": json.dumps(reply)}
    assert transcript(row) == [
        said("system", "Be kind."),
        said("user", "Where is it?", files=[{"type": "image/png", "url": "https://x.test/a.png"}]),
        said("assistant", "", tool_calls=LOOKUP),
    ]


def test_a_responses_log_shows_instructions_calls_and_their_outputs():
    items = [
        {"role": "user", "content": "Where?"},
        {"type": "function_call", "call_id": "c", "name": "lookup", "arguments": '{"order":7}'},
        {"type": "function_call_output", "call_id": "c", "output": "Leeds"},
    ]
    row = {"request": json.dumps({"instructions": "Help.", "input": items}), "output": "In Leeds."}
    assert transcript(row) == [
        said("system", "Help."),
        said("user", "Where?"),
        said("assistant", "", tool_calls=LOOKUP),
        said("tool", "Leeds"),
        said("assistant", "In Leeds."),
    ]


def test_what_the_messages_already_hold_is_not_repeated():
    messages = [
        {"role": "assistant", "tool_calls": [CHAT_CALL]},
        {"role": "assistant", "content": "Leeds"},
    ]
    calls = [{"name": "lookup", "arguments": {"order": 7}}]
    turns = transcript({"messages": messages, "output": "Leeds", "tool_calls": calls})
    assert turns == [said("assistant", "", tool_calls=LOOKUP), said("assistant", "Leeds")]


def test_an_input_that_the_model_never_saw_and_tools_that_no_model_called_are_shown_in_order():
    messages = [{"role": "user", "content": "Summarize."}, {"role": "assistant", "content": "Done"}]
    row = {"input": "Order 7", "messages": messages, "output": "Done", "tool_calls": [CHAT_CALL]}
    assert transcript(row) == [
        said("input", "Order 7"),
        said("user", "Summarize."),
        said("assistant", "", tool_calls=LOOKUP),
        said("assistant", "Done"),
    ]


def test_a_request_that_was_cut_short_falls_back_to_the_input():
    assert transcript({"request": '{"messages": [{"ro', "input": "Hi"}) == [said("user", "Hi")]


GEMINI_CALL = {"functionCall": {"name": "lookup", "args": {"order": 7}}}
CLAUDE_CALL = {"type": "tool_use", "id": "c", "name": "lookup", "input": {"order": 7}}


@pytest.mark.parametrize("call", [CHAT_CALL | {"type": "function"}, GEMINI_CALL, CLAUDE_CALL])
@pytest.mark.parametrize("written", [list, json.dumps])
def test_an_output_of_tool_calls_is_shown_as_calls(call, written):
    assert transcript({"output": written([call])}) == [said("assistant", "", tool_calls=LOOKUP)]
    assert transcripts.last_answered(written([call])) == 'lookup({"order":7})'


def test_a_tool_s_result_is_never_the_user_s_turn():
    failed = {"type": "tool_result", "tool_use_id": "c", "content": "No such", "is_error": True}
    claude = [
        {"role": "assistant", "content": [CLAUDE_CALL]},
        {"role": "user", "content": [failed]},
    ]
    result = {"functionResponse": {"name": "lookup", "response": {"at": "Leeds"}}}
    gemini = [{"role": "model", "parts": [GEMINI_CALL]}, {"role": "user", "parts": [result]}]
    call = said("assistant", "", tool_calls=LOOKUP)
    assert transcript({"input": claude}) == [call, said("tool", "No such", failed=True)]
    assert transcript({"request": json.dumps({"contents": gemini})}) == [
        call,
        said("tool", '{"at":"Leeds"}', name="lookup"),
    ]


def test_thoughts_stand_apart_from_the_answer():
    wanted = [said("assistant", "Bergen", thoughts="Oslo? No.")]
    assert transcript({"output": "<think>Oslo? No.</think>\nBergen"}) == wanted
    content = [{"type": "thinking", "thinking": "Oslo? No."}, {"type": "text", "text": "Bergen"}]
    reply = {"type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}
    assert transcript({"output": "Bergen", "response": json.dumps(reply)}) == wanted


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
    assert all(isinstance(turn["text"], str) for turn in transcript(row))
