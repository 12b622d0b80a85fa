"""One conversation, written out by hand in each usual shape, reads the same."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit.core.errors import InputError
from evalkit.core.files import File
from evalkit.core.message import Link, Message, Text, read_input, read_messages, to_chat

ARGS = {"city": "Oslo"}
JSON = json.dumps(ARGS)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(250, 256)) * 4
B64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{B64}"


def turns(user, calling, result, answer, key="content", assistant="assistant"):
    roles = ("user", assistant, "user", assistant)
    said = (user, calling, result, answer)
    return [{"role": role, key: [part]} for role, part in zip(roles, said, strict=True)]


SHAPES = {
    "chat": [
        {"role": "user", "content": "Rain?"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "sky", "arguments": JSON}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ],
    "responses": [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "id": "fc", "call_id": "1", "name": "sky", "arguments": JSON},
        {"type": "function_call_output", "call_id": "1", "output": "wet"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Yes."}],
        },
    ],
    "anthropic": turns(
        {"type": "text", "text": "Rain?"},
        {"type": "tool_use", "id": "1", "name": "sky", "input": ARGS},
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "wet"}]},
        {"type": "text", "text": "Yes."},
    ),
    "gemini": turns(
        {"text": "Rain?"},
        {"functionCall": {"id": "1", "name": "sky", "args": ARGS}},
        {"function_response": {"id": "1", "name": "sky", "response": "wet"}},
        {"text": "Yes."},
        key="parts",
        assistant="model",
    ),
    "bedrock": turns(
        {"text": "Rain?"},
        {"toolUse": {"toolUseId": "1", "name": "sky", "input": ARGS}},
        {"toolResult": {"toolUseId": "1", "content": [{"text": "wet"}]}},
        {"text": "Yes."},
    ),
    "opentelemetry": turns(
        {"type": "text", "content": "Rain?"},
        {"type": "tool_call", "id": "1", "name": "sky", "arguments": ARGS},
        {"type": "tool_call_response", "id": "1", "response": "wet"},
        {"type": "text", "content": "Yes."},
        key="parts",
    ),
    "vercel": turns(
        {"type": "text", "text": "Rain?"},
        {"type": "tool-call", "toolCallId": "1", "toolName": "sky", "input": ARGS},
        {"type": "tool-result", "toolCallId": "1", "output": "wet"},
        {"type": "text", "text": "Yes."},
    ),
    "langchain": [
        {"type": "human", "content": "Rain?"},
        {"type": "ai", "content": [], "tool_calls": [{"name": "sky", "args": ARGS, "id": "1"}]},
        {"type": "tool", "data": {"content": "wet", "tool_call_id": "1"}},
        {"lc": 1, "id": ["langchain", "AIMessage"], "kwargs": {"content": "Yes."}},
    ],
    "sharegpt": [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps({"name": "sky", "arguments": ARGS})},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ],
}


def gist(messages):
    return [
        (turn.role, turn.text, [(call.name, call.parsed_arguments) for call in turn.tool_calls])
        for turn in messages
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_reads_the_same_and_survives_the_chat_form(shape):
    messages = read_messages(SHAPES[shape])
    wanted = [
        ("user", "Rain?", []),
        ("assistant", None, [("sky", ARGS)]),
        ("tool", "wet", []),
        ("assistant", "Yes.", []),
    ]
    assert gist(messages) == gist(read_messages(to_chat(messages))) == wanted


@pytest.mark.parametrize(
    "part",
    [
        File(PNG),
        File(PNG).reference,
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": B64}},
        {"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(PNG).decode()}},
        {"image": {"format": "png", "source": {"bytes": B64}}},
        {"type": "blob", "mime_type": "image/png", "content": B64},
    ],
)
def test_every_way_to_attach_an_image(part):
    [message] = read_messages([{"role": "user", "content": ["What is it?", part]}])
    assert message.parts == (Text("What is it?"), File(PNG))
    assert to_chat([message])[0]["content"][1] == {"type": "image_url", "image_url": {"url": URL}}


def test_an_input_of_text_and_files(tmp_path):
    (path := tmp_path / "scan").write_bytes(PNG)
    linked = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    assert read_input(["Read it.", path, linked]) == [
        Message(
            "user", (Text("Read it."), File(PNG), Link("https://example.com/a.png", "image/png"))
        )
    ]
    assert read_input({"scan": path})[0].parts == (Text('{"scan":"[file 1]"}'), File(PNG))
    with pytest.raises(InputError, match=r"ek\.File"):
        read_input(["Read it.", PNG])


@pytest.mark.parametrize(
    "value", ["text", {"role": "user"}, [], [1], [{"role": "admin", "name": "A"}], [{"type": "a"}]]
)
def test_other_values_are_not_conversations(value):
    assert read_messages(value) == []


NAMES = "role content type text parts tool_calls function name source data url call_id kind from"
KINDS = "user assistant tool text image tool_use tool_result reasoning function_call request"
KEYS, WORDS = st.sampled_from(NAMES.split()), st.sampled_from(KINDS.split())
ANYTHING = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.lists(st.dictionaries(KEYS, ANYTHING, max_size=3), max_size=3), WORDS)
def test_nothing_that_was_logged_makes_the_reader_fail(parts, role):
    for value in (parts, [{"role": role, "content": parts}], [{**p, "role": role} for p in parts]):
        json.dumps(to_chat(read_messages(value)))
