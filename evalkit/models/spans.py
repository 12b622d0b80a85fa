"""OpenTelemetry's spans, with GenAI or OpenInference attributes, as steps and logs.

Imported traces and `ws.span_processor` are both read here. A call to a model is one log, however
many spans describe it: libraries wrap one another, or each records it by itself.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from evalkit.core.credentials import body_without_credentials
from evalkit.core.message import read_input, read_messages, to_input
from evalkit.core.stamps import EPOCH
from evalkit.core.values import Row, parsed, present
from evalkit.models.prices import Price, Usage, find_price, terms_in
from evalkit.models.providers import CHAT, PROVIDERS, read_exchange, read_output
from evalkit.models.providers.provider import Exchange, finish_reason

# What we call a value, and the attributes that may hold it.
_NAMES = {
    "operation": "openinference.span.kind gen_ai.operation.name traceloop.span.kind",
    "asked": "gen_ai.request.model",
    "answered": "gen_ai.response.model llm.model_name embedding.model_name",
    "provider": "gen_ai.provider.name llm.provider gen_ai.system llm.system",
    "tokens_in": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt",
    "tokens_out": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens "
    "llm.token_count.completion",
    "tokens_total": "gen_ai.usage.total_tokens llm.usage.total_tokens llm.token_count.total",
    "cached": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens "
    "llm.token_count.prompt_details.cache_read",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens gen_ai.usage.cache_write.input_tokens "
    "gen_ai.usage.cache_creation_input_tokens gen_ai.usage.cache_write_input_tokens "
    "llm.token_count.prompt_details.cache_write",
    "cache_write_1h": "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens gen_ai.usage.reasoning_tokens "
    "llm.usage.reasoning_tokens llm.token_count.completion_details.reasoning",
    "audio_in": "gen_ai.usage.audio.input_tokens llm.token_count.prompt_details.audio",
    "audio_out": "gen_ai.usage.audio.output_tokens llm.token_count.completion_details.audio",
    "tier": "openai.response.service_tier gen_ai.openai.response.service_tier",
    "prompt": "gen_ai.prompt.name",
    "prompt_version": "gen_ai.prompt.version",
    "cost": "gen_ai.usage.cost llm.cost.total operation.cost",
    "first_token": "gen_ai.response.time_to_first_chunk",
    "finish": "gen_ai.response.finish_reasons gen_ai.completion.0.finish_reason llm.finish_reason "
    "anthropic.message.stop_reason",
    "session": "gen_ai.conversation.id session.id traceloop.association.properties.session_id",
    "tool": "gen_ai.tool.name tool.name ai.toolCall.name",
    "agent": "gen_ai.agent.name agent.name",
    "input": "gen_ai.tool.call.arguments gen_ai.retrieval.query.text input.value tool_arguments "
    "gcp.vertex.agent.tool_call_args traceloop.entity.input ai.toolCall.args",
    "output": "gen_ai.tool.call.result output.value tool_response final_result "
    "gcp.vertex.agent.tool_response traceloop.entity.output ai.toolCall.result",
}
_KEYS = {name: keys.split() for name, keys in _NAMES.items()}
_TEXT = {
    "input": ("gen_ai.input.messages", "gen_ai.prompt.", "llm.input_messages."),
    "output": ("gen_ai.output.messages", "gen_ai.completion.", "llm.output_messages."),
}
_COUNTS = (
    *("tokens_in", "tokens_out", "tokens_total", "cached", "cache_write", "reasoning"),
    *("cache_write_1h", "audio_in", "audio_out"),
)
_KINDS = {
    **dict.fromkeys(("invoke_agent", "create_agent", "agent"), "agent"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("retrieval", "retriever"), "retriever"),
    **dict.fromkeys(("invoke_workflow", "workflow", "execute_task", "task", "chain"), "chain"),
}
# How the keys of attributes start.
_CONVENTIONS = (
    *("gen_ai.", "llm.", "openinference.", "input.", "output.", "embedding.", "otel.", "span."),
    *("internal.", "http.", "openai.", "gcp.vertex.", "error", "metadata"),
)
_OF_STEPS = ("retrieval.", "reranker.", "tool.", "traceloop.entity.", "logfire.", "pydantic_ai.")
_WHOLE_TEXT = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions")
_BEDROCK_PARTS = {"text", "toolUse", "toolResult", "reasoningContent", "image", "document"}
_TURN_EVENT = re.compile(r"gen_ai\.(?:(system|user|assistant|tool)\.message|choice)")
_ASKED = ("messages", "contents", "input", "prompt")
_INSTRUCTIONS = ("system", "instructions", "system_instruction", "systemInstruction")
_TRANSPORT = ("http.", "url.", "asgi.", "db.", "rpc.", "messaging.")


@dataclass
class Span:
    """One span, with its times in nanoseconds.

    Attributes:
        library: The instrumentation that wrote it.
        error: Why it failed, if its status says that it did.
        exception: What was raised within it, unless its status says that all went well.
        also_seen_by: The other libraries that are known to have recorded the same call.
    """

    trace: str
    id: str
    parent: str
    name: str
    library: str
    service: str | None
    start: int
    end: int
    error: str | None
    attributes: Mapping[str, Any]
    exception: str | None = None
    also_seen_by: set[str] = field(default_factory=set)

    def get(self, name: str) -> Any:
        """One of `_NAMES`, by whichever convention the span follows."""
        values = map(self.attributes.get, _KEYS[name])
        return next((value for value in values if value not in (None, "")), None)

    @property
    def log_id(self) -> str:
        """The id of its log, if it has one."""
        return f"{self.trace:0>32}-{self.id:0>16}"

    @property
    def step_id(self) -> str:
        """The id of its step."""
        return f"step-{self.log_id}"

    @property
    def parent_step_id(self) -> str | None:
        """The id of its parent's step."""
        return f"step-{self.trace:0>32}-{self.parent:0>16}" if self.parent else None

    @property
    def session(self) -> str | None:
        """The conversation that it names."""
        return None if (session := self.get("session")) is None else str(session)

    @property
    def is_call(self) -> bool:
        """Whether it describes a call to a model."""
        if kind := self.attributes.get("openinference.span.kind"):
            return kind in ("LLM", "EMBEDDING")
        operation = self.attributes.get("gen_ai.operation.name")
        has_model = bool(self.get("asked") or self.get("answered"))
        return has_model and operation not in (*_KINDS, "fetch_response")

    @property
    def kind(self) -> str:
        """The kind of its step, unless that stands for a log."""
        if self.is_call:
            return "chain"
        usual = "tool" if self.get("tool") else "other"
        return _KINDS.get(str(self.get("operation")).lower(), usual)

    @property
    def parts_calls(self) -> bool:
        """Whether a call within it and a call around it are two calls."""
        return self.kind in ("agent", "tool") or self.get("operation") == "invoke_workflow"

    @property
    def is_transport(self) -> bool:
        """Whether it is only a request or a query. It is a step only if it has steps within."""
        return self.kind == "other" and any(key.startswith(_TRANSPORT) for key in self.attributes)

    @property
    def model(self) -> str | None:
        """The model that it called."""
        asked, answered = (present(model=self.get(name)) for name in ("asked", "answered"))
        if not (asked or answered):  # OpenInference has only the settings of a call that failed.
            settings = parsed(self.attributes.get("llm.invocation_parameters"))
            asked = present(model=settings.get("model")) if isinstance(settings, dict) else {}
        return read_exchange(asked, answered).model

    @property
    def usage(self) -> Usage:
        """The tokens that it used."""
        counts: Row = {name: int(n) for name in _COUNTS if (n := self.get(name)) is not None}
        if not counts:  # The whole reply may have them.
            return reply_in(parsed(self.attributes.get("output.value"))).usage
        return Usage(**counts).reconciled()


def exception_in(events: Iterable[Mapping[str, Any]]) -> str | None:
    """The last exception among the attributes of a span's events, as an `error` column has it."""
    raised = [
        event for event in events if "exception.type" in event or "exception.message" in event
    ]
    if not raised:
        return None
    kind = str(raised[-1].get("exception.type") or "").rpartition(".")[2]
    return ": ".join(filter(None, (kind, str(raised[-1].get("exception.message") or ""))))


def text_in(events: Iterable[tuple[str, Mapping[str, Any]]]) -> Row:
    """The attributes for a span's text, from the names and fields of its events or log records.

    One event has a whole side of the conversation or, by the older conventions, a single turn.
    """
    whole, turns = Row(), defaultdict(list)
    for name, fields in events:
        whole |= {key: fields[key] for key in _WHOLE_TEXT if key in fields}
        if not (found := _TURN_EVENT.fullmatch(name)):
            continue
        said = parsed(fields.get("gen_ai.event.content")) or fields
        turn = said.get("message", said)
        turn = {**turn} if isinstance(turn, Mapping) else {"content": turn}
        match parsed(turn.get("content")):  # Strands writes Bedrock's parts as JSON.
            case [dict(first), *_] as parts if len(first) == 1 and first.keys() <= _BEDROCK_PARTS:
                turn["content"] = parts
        if turn.get("content") or turn.get("tool_calls"):
            ending = present(finish_reason=said.get("finish_reason"))
            side = "gen_ai.input.messages" if found[1] else "gen_ai.output.messages"
            turns[side].append({"role": found[1] or "assistant", **turn, **ending})
    return turns | whole


# One span as rows


def log_of(span: Span, prices: Mapping[str, Price] | None) -> Row:
    """The log of a call."""
    at, provider = _started(span), str(span.get("provider") or "").lower() or None
    usage, model, cost, source = span.usage, span.model, span.get("cost"), "reported"
    if cost is None and span.error is None:
        terms = terms_in({"service_tier": span.get("tier")})
        price = find_price(model, provider, at, terms, prices)
        cost, source = price and price.cost(usage), "computed"
    embeds = (
        "embed" in str(span.get("operation") or span.attributes.get("llm.request.type")).lower()
    )
    answers, first_token = _messages(span, "output")[:1], span.get("first_token")
    ending = parsed(span.get("finish"))
    ending = ending[0] if ending and not isinstance(ending, str) else ending
    return usage.columns() | {
        "id": span.log_id,
        "event_id": span.trace,
        "session_id": span.session,
        "created_at": at,
        "provider": provider,
        "model": model,
        "request_type": "embeddings" if embeds else "chat",
        "success": span.error is None,
        "error": span.error,
        "duration_ms": _duration_ms(span),
        "ttft_ms": None if first_token is None else float(first_token) * 1000,
        "cost": cost,
        "cost_source": None if cost is None else source,
        "finish_reason": finish_reason(str(ending)) if ending else ending_in(answers),
        "input": _conversation(span) or question_in(_body(span, "input")),
        "output": read_output(answers) or (None if embeds else answer_in(_body(span, "output"))),
        "metadata": present(span=span.name, service=span.service, session=span.session)
        | present(prompt=span.get("prompt"), prompt_version=span.get("prompt_version"))
        | present(agent=span.attributes.get("gen_ai.agent.name"))
        | _own_attributes(span, _CONVENTIONS),
    }


def step_of(span: Span, log: Row | None = None) -> Row:
    """A span's step. With a log it stands for that, and the conversation stays in the log."""
    kind, name = span.kind, span.name
    given, made = parsed(span.get("input")), parsed(span.get("output"))
    if span.is_call:
        given, made = None, read_output(_messages(span, "output")[:1])
    elif kind == "retriever":
        made = _documents(span) or documents_in(made)
    else:
        name = (span.get(kind) if kind in ("tool", "agent") else None) or name
        if given is None and kind == "tool":  # Its arguments may be the text of an event.
            given = next((parsed(turn.get("content")) for turn in _messages(span, "input")), None)
        given = _conversation(span) if given is None else given
        made = read_output(_messages(span, "output")) if made is None else made
    skipped = (*_CONVENTIONS, *_OF_STEPS, *_KEYS["input"], *_KEYS["output"])
    step = {
        "id": span.step_id,
        "parent_id": span.parent_step_id,
        "event_id": span.trace,
        "session_id": span.session,
        "log_id": None,
        "name": str(name or kind),
        "kind": kind,
        "created_at": _started(span),
        "duration_ms": _duration_ms(span),
        "input": given,
        "output": made,
        # Other spans also record exceptions that they went on from.
        "error": span.error or (span.exception if kind in ("tool", "retriever") else None),
        "metadata": present(service=span.service) | _own_attributes(span, skipped),
    }
    if log:
        step |= {"log_id": log["id"], "kind": "model", "name": log["model"] or span.model or name}
        step["output"] = log["output"]
    return step


def documents_in(output: Any) -> Any:
    """A retriever's documents, out of the dict in which some frameworks wrap them."""
    match output:
        case {"documents": list(documents)} | {"nodes": list(documents)}:
            return documents
    return output


def _documents(span: Span) -> Any:
    """Each is its text, or a dict with that under `text` if it has an id, a score or metadata."""
    listed = parsed(span.attributes.get("gen_ai.retrieval.documents"))
    if not isinstance(listed, list):
        listed = _unflattened(span.attributes, "retrieval.documents.")
    documents = [
        {"text" if key == "content" else key: value for key, value in each.items()}
        | present(metadata=parsed(each.get("metadata")))
        if isinstance(each, dict)
        else {"text": each}
        for each in listed
    ]
    return [each["text"] if each.keys() == {"text"} else each for each in documents]


def _started(span: Span) -> datetime:
    return EPOCH + timedelta(microseconds=span.start // 1000)


def _duration_ms(span: Span) -> float | None:
    return (span.end - span.start) / 1e6 if span.end >= span.start else None


def _conversation(span: Span) -> Any:
    return to_input(read_messages(_messages(span, "input")))


def _body(span: Span, side: str) -> Any:
    """OpenInference's whole request or reply, which may have the client's settings too."""
    value = parsed(span.attributes.get(f"{side}.value"))
    return body_without_credentials(value) if isinstance(value, dict) else value


def _own_attributes(span: Span, skipped: tuple[str, ...]) -> Row:
    entries = span.attributes.items()
    return {k: v for k, v in entries if not k.startswith(skipped) and len(str(v)) <= 200}


def _messages(span: Span, side: str) -> list[Row]:
    as_json, *prefixes = _TEXT[side]
    whole = parsed(span.attributes.get(as_json))
    if isinstance(whole, list) and all(isinstance(message, dict) for message in whole):
        rules = side == "input" and parsed(span.attributes.get("gen_ai.system_instructions"))
        return [{"role": "system", "parts": rules}, *whole] if rules else whole
    listed = max((_unflattened(span.attributes, prefix) for prefix in prefixes), key=len)
    return [{"role": "user" if side == "input" else "assistant", **message} for message in listed]


def _unflattened(attributes: Mapping[str, Any], prefix: str) -> list[Row]:
    """The list that attributes such as `prefix.0.tool_calls.1.name` spell out."""
    tree: Row = {}
    wrappers = ("message", "tool_call", "message_content", "document")
    for key in (key for key in attributes if key.startswith(prefix)):
        path = key.removeprefix(prefix).replace("image.image.", "image.").split(".")
        if path[0].isdigit() and len(path) > 1:
            *branches, leaf = (name for name in path if name not in wrappers)
            node = tree
            for branch in branches:
                node = node.setdefault(branch, {})
            node[leaf] = attributes[key]
    return list(_with_lists(tree))


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(key.isdigit() for key in node):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(value) for key, value in node.items()}


# What frameworks record as the input and the output of a call


def question_in(given: Any) -> Any:
    """A log's `input`, from messages, or from the request or the arguments that hold them."""
    match given:
        case {"args": [only], **rest} if not any(rest.values()):
            return question_in(only)
        case {"kwargs": dict(arguments), "args": []}:
            return question_in(arguments)
        case dict():
            fields = given | (given["config"] if isinstance(given.get("config"), dict) else {})
            said = next(filter(None, map(fields.get, _ASKED)), None)
            rules = next(filter(None, map(fields.get, _INSTRUCTIONS)), None)
            turns = read_input(said) if isinstance(said, str) else read_messages(said)
            # Beside other values, a text is more likely one of a template's variables.
            if not turns or (
                isinstance(said, str)
                and given.keys() - {*_ASKED, *_INSTRUCTIONS}
                and "model" not in given
            ):
                return body_without_credentials(given) or None
            content = rules.get("parts") if isinstance(rules, dict) else rules
            opening = read_messages([{"role": "system", "content": content}] if content else [])
            return to_input(opening + turns)
        case [list(batch)]:
            return question_in(batch)
        case list():  # LangChain lists the tools that are on offer as turns.
            offers = [x for x in given if isinstance(x, dict) and _is_tool_offer(x)]
            return to_input(read_messages([x for x in given if x not in offers])) or given or None
    return given or None


def _is_tool_offer(turn: Row) -> bool:
    match turn:
        case {"role": "tool", "content": {"type": "function"} | {"input_schema": _}}:
            return True
    return False


def answer_in(made: Any) -> Any:
    """A log's `output`, from a reply, a message, or what a framework wraps them in."""
    match made:
        case {"generations": [[dict(first), *_], *_]}:
            return answer_in(first.get("message") or first.get("text"))
        case [{"message": dict()} as choice, *_]:
            return answer_in(choice)
        case {"message": dict(inner)} | {"output": {"message": dict(inner)}} if read_messages(
            [inner]
        ):
            return answer_in(inner)
        case {"messages": list(turns)} if read_messages(turns):
            return answer_in(turns[-1])
        case {"additional_kwargs": dict(more)} if not made.get("tool_calls"):
            made = {**made, "tool_calls": more.get("tool_calls") or more.get("function_call")}
        case [{"toolName": _, "toolCallId": _}, *_]:  # Vercel's SDK lists the calls alone.
            made = {"role": "assistant", "tool_calls": made}
        case [{"type": "message" | "reasoning" | "function_call"}, *_]:
            made = {"object": "response", "status": "completed", "output": made}
    reply = reply_in(made)
    if reply.output is not None or reply.usage.tokens_in is not None:
        return reply.output
    answer = read_output(made)
    # An answer in JSON may well have a key such as `choices` or `candidates` of its own.
    is_own = isinstance(made, dict) and not made.keys().isdisjoint(
        ("choices", "candidates", "output")
    )
    return made if answer is None and is_own else answer


def ending_in(made: Any) -> str | None:
    """Why a generation ended, if its choice or its message says so."""
    match made:
        case {"finish_reason": str(word)} | [{"finish_reason": str(word)}, *_] if word:
            return finish_reason(word)
    return None


def reply_in(made: Any) -> Exchange:
    """What an output says if it is a provider's whole reply. Otherwise that is nothing."""
    match made:
        case {"candidates": list(candidates)}:  # Google's SDK dumps its replies with underscores.
            made = _in_camel_case(made) | {"candidates": list(map(_in_camel_case, candidates))}
            made["usageMetadata"] = _in_camel_case(made.get("usageMetadata"))
        case {"content": dict(), "usage_metadata": counts}:  # Google's agents have only one.
            return reply_in({"candidates": [made], "usage_metadata": counts})
    is_reply = isinstance(made, dict) and any(api.recognizes({}, made) for api in PROVIDERS)
    return read_exchange(None, made) if is_reply else Exchange(CHAT, {})


def _in_camel_case(fields: Any) -> Any:
    """A dict with its keys as JSON APIs spell them, and not with underscores."""
    if not isinstance(fields, dict):
        return fields
    return {re.sub("_(.)", lambda gap: gap[1].upper(), key): value for key, value in fields.items()}


# Spans that describe the same call


def is_same_call(inner: Span, outer: Span) -> bool:
    """Whether two libraries each recorded one call, though neither span is under the other."""
    if outer.library in (inner.library, *inner.also_seen_by):
        return False
    if not (outer.start <= inner.start and inner.end <= outer.end):
        return False
    counts = [{inner.get(name), outer.get(name)} for name in ("tokens_in", "tokens_out")]
    shorter, longer = sorted((str(inner.model), str(outer.model)), key=len)
    if any(len(each - {None}) > 1 for each in counts) or shorter not in longer:
        return False
    asked = [read_messages(_messages(span, "input"))[-1:] for span in (inner, outer)]
    if all(asked):
        return asked[0][0].text == asked[1][0].text
    is_as_long = inner.end - inner.start >= 0.9 * (outer.end - outer.start)
    return is_as_long or None not in counts[0] or inner.library == HTTP


HTTP = "evalkit"  # The library of a span that stands for a call which evalkit saw being sent.


def innermost_calls(spans: Mapping[str, Span]) -> list[Span]:
    """Of a whole trace's spans by their ids, the calls to a model that wrap no other.

    Their time is the provider's own. Each gains what only its wrappers say.
    """
    calls = [span for span in spans.values() if span.is_call]
    wrappers = {call.id: list(_wrappers(call, spans)) for call in calls}
    outer = {wrapper.id for found in wrappers.values() for wrapper in found}
    innermost = [call for call in calls if call.id not in outer]
    wrapped = defaultdict(list)
    for call in innermost:
        for wrapper in wrappers[call.id]:
            wrapped[wrapper.id].append(call)
    for wrapper_id, (call, *others) in wrapped.items():
        if not others:
            _learn(call, spans[wrapper_id])
    return innermost


def keep_call(kept: dict[str, Span], call: Span) -> None:
    """Add a call to those that ended before it, by their logs' ids, unless it is one of them.

    Where no span is current, each library starts a trace of its own for the same call.
    """
    recent = itertools.takewhile(lambda span: span.end >= call.start, reversed(kept.values()))
    near = (span for span in recent if span.trace == call.trace or span.service == call.service)
    same = [span for span in near if is_same_call(span, call)]
    if not same:
        kept[call.log_id] = call
        return
    stays, goes = max(same, key=lambda span: span.end - span.start), call
    if call.parent and not stays.parent:  # Its place among the application's steps matters more.
        stays, goes = call, kept.pop(stays.log_id)
        kept[call.log_id] = call
    stays.also_seen_by |= {goes.library, *goes.also_seen_by}
    _learn(stays, goes)


def ancestors(span: Span, spans: Mapping[str, Span]) -> Iterator[Span]:
    """The spans above one, the nearest first."""
    seen = {span.id}
    while span.parent in spans and span.parent not in seen:
        span = spans[span.parent]
        seen.add(span.id)
        yield span


def _wrappers(call: Span, spans: Mapping[str, Span]) -> Iterator[Span]:
    for span in ancestors(call, spans):
        if span.parts_calls:
            return
        if span.is_call:
            yield span


def _learn(span: Span, other: Span) -> None:
    """Fill in what a span lacks from another that describes the same call."""
    known = {key for name in _KEYS if span.get(name) is not None for key in _KEYS[name]}
    if span.get("tokens_in") is not None:
        known.update(_KEYS["tokens_total"])
    for side, prefixes in _TEXT.items():
        if _messages(span, side):
            known |= {key for key in other.attributes if key.startswith(prefixes)}
    span.attributes = {k: v for k, v in other.attributes.items() if k not in known} | {
        **span.attributes
    }
