"""Google's generateContent, on the Gemini API and on Vertex AI."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.core.files import File
from evalkit.core.message import (
    ChatMessage,
    Link,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
    read_messages,
    read_parts,
)
from evalkit.models.prices import Usage, count
from evalkit.models.providers.provider import (
    BROKEN_STREAM,
    Exchange,
    Json,
    Provider,
    function_of,
    with_cap_as,
)

_MODEL_IN_URL = re.compile(r"/(?:models|tunedModels|endpoints)/([^/:]+):")
# Every other parameter belongs in `generationConfig`.
_TOP_LEVEL = ("tools", "toolConfig", "safetySettings", "cachedContent", "labels", "serviceTier")
_TOOL_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
# Google's documented stand-in, for a tool call in the history that came without its signature.
_NO_SIGNATURE = "skip_thought_signature_validator"


class Gemini(Provider):
    """generateContent."""

    name = "gemini"
    path = re.compile(r":(?:g|streamG)enerateContent$")
    default_url = "https://generativelanguage.googleapis.com"
    variables = ("GOOGLE_GEMINI_BASE_URL", "")
    key_variables = ("GOOGLE_API_KEY", "GEMINI_API_KEY")

    def is_request(self, request: Json) -> bool:
        return "contents" in request

    def recognizes(self, request: Json, reply: Json) -> bool:
        is_reply = not reply.keys().isdisjoint(("candidates", "usageMetadata", "promptFeedback"))
        return is_reply or "contents" in request

    def requested_model(self, request: Json, url: str) -> str | None:
        found = _MODEL_IN_URL.search(url)
        return found[1] if found else request.get("model")

    def conversation(self, request: Json) -> list[Message]:
        system = request.get("systemInstruction") or request.get("system_instruction") or {}
        parts = tuple(read_parts(system.get("parts") if isinstance(system, Mapping) else system))
        contents = request.get("contents") or []
        turns = [contents] if isinstance(contents, Mapping) else contents
        opening = [Message("system", parts)] if parts else []
        return opening + read_messages([{"role": "user", **turn} for turn in turns])

    def cap(self, request: Json) -> tuple[str, int] | None:
        tokens = _config(request).get("maxOutputTokens")
        return ("max_output_tokens", tokens) if isinstance(tokens, int) and tokens > 0 else None

    def choices(self, request: Json) -> int:
        return int(_config(request).get("candidateCount") or 1)

    def has_unseen_input(self, request: Json) -> bool:
        kinds = {_camel(kind) for tool in request.get("tools") or () for kind in tool}
        return "cachedContent" in request or bool(kinds - {"functionDeclarations"})

    def read_reply(self, exchange: Exchange) -> None:
        body = exchange.body
        candidate = (body.get("candidates") or [{}])[0]
        parts = (candidate.get("content") or {}).get("parts") or []
        # Other parts are code that the provider ran, and what that printed.
        said = [p for p in parts if not p.keys().isdisjoint(("text", "functionCall", "inlineData"))]
        exchange.answered_by = body.get("modelVersion")
        exchange.answer = Message("assistant", tuple(read_parts(said)))
        exchange.usage = _read_usage(body, candidate)
        exchange.finish(reason := candidate.get("finishReason"))
        feedback = body.get("promptFeedback") or {}
        if exchange.finish_reason == "stop" and exchange.answer.tool_calls:
            exchange.finish_reason = "tool_calls"
        elif blocked := feedback.get("blockReason"):
            exchange.finish_reason = "content_filter"
            why = feedback.get("blockReasonMessage", "")
            exchange.error = f"The prompt was blocked: {blocked}. {why}".strip()
        elif exchange.finish_reason not in (None, "stop", "length") and not exchange.output:
            verb = "was blocked" if exchange.finish_reason == "content_filter" else "failed"
            why = candidate.get("finishMessage", "")
            exchange.error = f"The answer {verb}: {reason}. {why}".strip()

    def merge_stream(self, events: Sequence[Json], done: bool) -> dict[str, Any]:
        body: dict[str, Any] = {}
        candidates: dict[int, dict[str, Any]] = {}
        for chunk in events:
            body |= chunk  # The last chunk's usage is the whole call's.
            for piece in chunk.get("candidates") or ():
                candidate = candidates.setdefault(piece.get("index") or 0, {})
                parts = candidate.get("content", {}).get("parts", [])
                for part in (piece.get("content") or {}).get("parts") or ():
                    _extend_parts(parts, part)
                candidate |= {**piece, "content": {"role": "model", "parts": parts}}
        body["candidates"] = [candidates[index] for index in sorted(candidates)]
        finished = candidates and all("finishReason" in each for each in candidates.values())
        if not (finished or body.get("promptFeedback", {}).get("blockReason")):
            body.setdefault("error", {"message": BROKEN_STREAM})
        return body

    def is_token(self, event: Json) -> bool:
        match event:
            case {"candidates": [{"content": {"parts": [_, *_]}}, *_]}:
                return True
        return False

    def headers(self, key: str, environment: Mapping[str, str]) -> dict[str, str | None]:
        return {"x-goog-api-key": key}

    def request(
        self, model: str, messages: Sequence[ChatMessage], params: Json
    ) -> tuple[str, dict[str, Any]]:
        config = {_camel(k): v for k, v in with_cap_as("max_output_tokens", params).items()}
        config = {**config.pop("generationConfig", {}), **config}
        body = {name: config.pop(name) for name in _TOP_LEVEL if name in config}
        if stop := config.pop("stop", None):
            config["stopSequences"] = [stop] if isinstance(stop, str) else stop
        if wanted := config.pop("responseFormat", None):
            config["responseMimeType"] = "application/json"
            if "json_schema" in wanted:
                config["responseJsonSchema"] = wanted["json_schema"]["schema"]
        if choice := config.pop("toolChoice", None):
            calling: dict[str, Any] = {"mode": _TOOL_MODES.get(str(choice), "ANY")}
            if chosen := function_of(choice):
                calling["allowedFunctionNames"] = [chosen["name"]]
            body["toolConfig"] = {"functionCallingConfig": calling}
        if functions := [f for tool in body.get("tools") or () if (f := function_of(tool))]:
            others = [tool for tool in body["tools"] if not function_of(tool)]
            body["tools"] = [{"functionDeclarations": list(map(_declaration, functions))}, *others]
        if config:
            body["generationConfig"] = config
        collection = "" if "/" in model else "models/"
        return f"/v1beta/{collection}{model}:generateContent", body | _contents(messages)


def _contents(chat: Sequence[ChatMessage]) -> dict[str, Any]:
    messages = read_messages(chat)
    # A result names its tool here, where the other APIs give only the call's id.
    tools = {call.id: call.name for message in messages for call in message.tool_calls}
    contents: list[dict[str, Any]] = []
    system: list[dict[str, Any]] = []
    for message in messages:
        parts = [written for part in message.parts for written in _parts(part, tools)]
        role = "model" if message.role == "assistant" else "user"
        if message.is_system:
            system += parts
        elif contents and contents[-1]["role"] == role:
            contents[-1]["parts"] += parts
        else:
            contents.append({"role": role, "parts": parts})
    return {"contents": contents, **({"systemInstruction": {"parts": system}} if system else {})}


def _parts(part: Part, tools: Mapping[str | None, str]) -> list[dict[str, Any]]:
    match part:
        case Text(text):
            return [{"text": text}]
        case File():
            return [{"inlineData": {"mimeType": part.media_type, "data": part.base64()}}]
        case Link(url, media_type):
            return [{"fileData": {"mimeType": media_type.replace("*", "jpeg"), "fileUri": url}}]
        case ToolCall(name):
            call = {"name": name, "args": part.parsed_arguments or {}}
            return [{"functionCall": call, "thoughtSignature": _NO_SIGNATURE}]
        case ToolResult(text, call_id, name, is_error, files):
            response = {"error" if is_error else "output": text}
            result = {
                "functionResponse": {"name": name or tools.get(call_id), "response": response}
            }
            return [result, *(written for file in files for written in _parts(file, tools))]
    return []


def _declaration(function: Json) -> dict[str, Any]:
    declared = {name: function[name] for name in ("name", "description") if name in function}
    schema = function.get("parameters")
    return {**declared, "parametersJsonSchema": schema} if schema else declared


def _extend_parts(parts: list[dict[str, Any]], part: Json) -> None:
    last = parts[-1] if parts else {}
    if "text" in last and "text" in part and last.get("thought") == part.get("thought"):
        last |= {**part, "text": last["text"] + part["text"]}
    else:
        parts.append(dict(part))


def _read_usage(body: Json, candidate: Json) -> Usage:
    usage = body.get("usageMetadata") or {}
    if (prompt := count(usage.get("promptTokenCount"))) is None:
        return Usage()
    thoughts = count(usage.get("thoughtsTokenCount"))

    def audio(details: str) -> int | None:
        listed = usage.get(details) or ()
        return next(
            (count(d.get("tokenCount")) for d in listed if d.get("modality") == "AUDIO"), None
        )

    searches = len((candidate.get("groundingMetadata") or {}).get("webSearchQueries") or ())
    by_the_prompt = str(body.get("modelVersion")).startswith(("gemini-1", "gemini-2"))
    return Usage(
        tokens_in=prompt + (count(usage.get("toolUsePromptTokenCount")) or 0),
        tokens_out=(count(usage.get("candidatesTokenCount")) or 0) + (thoughts or 0),
        tokens_total=count(usage.get("totalTokenCount")),
        cached=count(usage.get("cachedContentTokenCount")),
        reasoning=thoughts,
        audio_in=audio("promptTokensDetails"),
        audio_out=audio("candidatesTokensDetails"),
        web_searches=min(searches, 1) if by_the_prompt else searches,
    ).reconciled()


def _config(request: Json) -> dict[str, Any]:
    given = request.get("generationConfig") or request.get("generation_config") or {}
    return {_camel(name): value for name, value in given.items()}


def _camel(name: str) -> str:
    return re.sub(r"_(\w)", lambda found: found[1].upper(), name)
