"""The bodies that the test server sends as Anthropic and as Gemini."""

import json


def anthropic(request, answer):
    blocks = [{"type": "text", "text": answer.text}] if answer.text is not None else []
    for number, (name, arguments) in enumerate(answer.tool_calls or ()):
        blocks.append(
            {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}
        )
    reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
    return {
        "id": f"msg_{request.number}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": reasons.get(answer.finish_reason, answer.finish_reason),
        "stop_sequence": None,
        "usage": {"input_tokens": answer.tokens_in, "output_tokens": answer.tokens_out},
    }


def anthropic_events(request, answer):
    whole = anthropic(request, answer)
    opening = {**whole, "content": [], "stop_reason": None}
    opening["usage"] = {"input_tokens": answer.tokens_in, "output_tokens": 1}
    events = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    usage = {"output_tokens": answer.tokens_out}
    return [
        *events,
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    ]


def gemini(request, answer):
    parts = [{"text": answer.text}] if answer.text is not None else []
    parts += [{"functionCall": {"name": n, "args": args}} for n, args in answer.tool_calls or ()]
    reason = "MAX_TOKENS" if answer.finish_reason == "length" else "STOP"
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason}],
        "modelVersion": request.model,
        "responseId": f"reply-{request.time}",
        "usageMetadata": {
            "promptTokenCount": answer.tokens_in,
            "candidatesTokenCount": answer.tokens_out,
            "totalTokenCount": answer.tokens_in + answer.tokens_out,
        },
    }


def gemini_events(request, answer):
    whole = gemini(request, answer)
    [candidate] = whole["candidates"]
    ending = {**candidate, "content": {"role": "model", "parts": [{"text": ""}]}}
    return [{"candidates": [{"content": candidate["content"]}]}, {**whole, "candidates": [ending]}]
