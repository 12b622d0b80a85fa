"""The bodies that the test server sends."""

import json
import math
import re
import zlib
from dataclasses import dataclass, replace


@dataclass
class Answer:
    """A scripted reply. Token counts default to the number of words."""

    text: str | None = None
    tool_calls: list | None = None  # Pairs of a name and its arguments.
    refusal: str | None = None
    finish_reason: str | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
    delay: float = 0  # Seconds before the reply.
    gap: float = 0  # Seconds after each event of a stream.
    cut_after: int | None = None  # The events after which a stream ends.


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def complete(request, outcome):
    """What a script returned, as an Answer with nothing left to decide."""
    if not isinstance(outcome, Answer):
        outcome = Answer(None if outcome is None else as_text(outcome))
    if outcome.text is None and not (outcome.tool_calls or outcome.refusal):
        outcome = replace(outcome, text=_default_text(request))
    words_in = sum(len(as_text(turn.get("content")).split()) for turn in request.messages)
    words_out = len((outcome.text or "").split()) or 1
    return replace(
        outcome,
        finish_reason=outcome.finish_reason or ("tool_calls" if outcome.tool_calls else "stop"),
        tokens_in=words_in if outcome.tokens_in is None else outcome.tokens_in,
        tokens_out=words_out if outcome.tokens_out is None else outcome.tokens_out,
    )


def _default_text(request):
    wanted = request.body.get("response_format") or request.body.get("text", {}).get("format") or {}
    if schema := wanted.get("json_schema", wanted).get("schema"):
        return json.dumps(fit(schema, schema))
    if wanted.get("type") == "json_object":
        return json.dumps({"reason": "It does what was asked.", "score": 4})
    if "positive" in json.dumps(request.messages).lower():
        unhappy = r"\b(not|never|no|bad|late|broke\w*|refund|worst|wrong|terrible|awful)\b"
        return "negative" if re.search(unhappy, request.text, re.IGNORECASE) else "positive"
    return f"Here is a short answer about {' '.join(request.text.split()[:12])}"


def fit(schema, root):
    """A value that fits a JSON schema: the last of any choices, and the top of any range."""
    if "$ref" in schema:
        return fit(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[-1]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return fit(options[0], root)
    kind = schema.get("type", "object")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {name: fit(part, root) for name, part in schema.get("properties", {}).items()}
        case "array":
            return [fit(schema.get("items", {}), root)] * schema.get("minItems", 1)
        case "integer" | "number":
            return schema.get("maximum", schema.get("minimum", 1))
        case "boolean":
            return True
        case "string":
            return "It does what was asked."
    return None


def chat(request, answer):
    message = {"role": "assistant", "content": answer.text, "refusal": answer.refusal}
    if answer.tool_calls:
        message["tool_calls"] = [
            {
                "id": f"call_{number}",
                "type": "function",
                "function": {"name": name, "arguments": as_text(arguments)},
            }
            for number, (name, arguments) in enumerate(answer.tool_calls)
        ]
    return {
        "id": f"chatcmpl-{request.number}",
        "object": "chat.completion",
        "created": 1,
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": answer.finish_reason}],
        "usage": {
            "prompt_tokens": answer.tokens_in,
            "completion_tokens": answer.tokens_out,
            "total_tokens": answer.tokens_in + answer.tokens_out,
        },
    }


def chat_events(request, answer):
    whole = chat(request, answer)
    head = {**whole, "object": "chat.completion.chunk", "usage": None}
    calls = whole["choices"][0]["message"].get("tool_calls", [])
    deltas = [
        {"role": "assistant", "content": ""},
        *({"content": word} for word in _words(answer.text)),
        *({"refusal": word} for word in _words(answer.refusal)),
        *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)),
    ]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": answer.finish_reason})
    events = [{**head, "choices": [choice]} for choice in choices]
    if request.body.get("stream_options", {}).get("include_usage"):
        events.append({**head, "choices": [], "usage": whole["usage"]})
    return [*events, "[DONE]"]


def response(request, answer):
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    said = [{"type": "message", "id": "msg", "role": "assistant", "content": content}]
    calls = [
        {"type": "function_call", "call_id": f"call_{n}", "name": name, "arguments": as_text(args)}
        for n, (name, args) in enumerate(answer.tool_calls or ())
    ]
    return {
        "id": f"resp_{request.number}",
        "object": "response",
        "status": "completed",
        "model": request.model,
        "output": calls or said,
        "usage": {"input_tokens": answer.tokens_in, "output_tokens": answer.tokens_out},
    }


def response_events(request, answer):
    whole = response(request, answer)
    started = {**whole, "status": "in_progress", "output": [], "usage": None}
    return [
        {"type": "response.created", "response": started},
        *({"type": "response.output_text.delta", "delta": word} for word in _words(answer.text)),
        {"type": "response.completed", "response": whole},
    ]


def embeddings(request, vectors):
    given = request.body["input"]
    texts = [given] if isinstance(given, str) else given
    tokens = sum(len(text.split()) for text in texts)
    return {
        "object": "list",
        "model": request.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors or map(_bag_of_words, texts))
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _bag_of_words(text):
    counts = [0.0] * 64
    for word in re.findall(r"\w+", text.lower()) or [""]:
        counts[zlib.crc32(word.encode()) % 64] += 1
    return [count / math.hypot(*counts) for count in counts]


def _words(text):
    return re.findall(r"\s*\S+|\s+", text or "")
