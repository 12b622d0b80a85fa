"""OpenTelemetry's spans, with GenAI or OpenInference attributes, as logs.

A call to a model is one log, however many spans it has.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from evalkit.core.credentials import body_without_credentials
from evalkit.core.message import read_messages, to_input
from evalkit.core.stamps import EPOCH
from evalkit.core.values import Row, parsed, present
from evalkit.models.prices import Price, Usage, find_price
from evalkit.models.providers import read_exchange, read_output

_NAMES = {
    "asked": "gen_ai.request.model",
    "answered": "gen_ai.response.model llm.model_name embedding.model_name",
    "provider": "gen_ai.provider.name llm.provider gen_ai.system llm.system",
    "tokens_in": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt",
    "tokens_out": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens "
    "llm.token_count.completion",
    "cached": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens "
    "llm.token_count.prompt_details.cache_read",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens "
    "gen_ai.usage.cache_creation_input_tokens llm.token_count.prompt_details.cache_write",
    "reasoning": "gen_ai.usage.reasoning.output_tokens llm.usage.reasoning_tokens "
    "llm.token_count.completion_details.reasoning",
    "cost": "gen_ai.usage.cost llm.cost.total operation.cost",
}
_TEXT = {
    "input": ("gen_ai.input.messages", "gen_ai.prompt.", "llm.input_messages."),
    "output": ("gen_ai.output.messages", "gen_ai.completion.", "llm.output_messages."),
}
_COUNTS = ("tokens_in", "tokens_out", "cached", "cache_write", "reasoning")
_AGENT_STEPS = ("invoke_agent", "create_agent", "invoke_workflow", "execute_tool", "AGENT", "TOOL")


@dataclass
class Span:
    """One span, with its times in nanoseconds. `scope` names the library that wrote it."""

    trace: str
    id: str
    parent: str
    name: str
    scope: str
    service: str | None
    start: int
    end: int
    error: str | None
    attributes: Row


def model_calls(spans: dict[str, Span]) -> list[Span]:
    """Of one trace's spans by their ids, one for each call to a model, in order of start."""
    return sorted(_without_repeats(_innermost(spans)), key=lambda span: span.start)


def _get(span: Span, name: str) -> Any:
    values = (span.attributes.get(key) for key in _NAMES[name].split())
    return next((value for value in values if value not in (None, "")), None)


def _operation(span: Span) -> Any:
    return span.attributes.get("openinference.span.kind") or span.attributes.get(
        "gen_ai.operation.name"
    )


def _is_call(span: Span) -> bool:
    if "openinference.span.kind" in span.attributes:
        return _operation(span) in ("LLM", "EMBEDDING")
    return (
        bool(_get(span, "asked") or _get(span, "answered")) and _operation(span) not in _AGENT_STEPS
    )


def _innermost(spans: dict[str, Span]) -> list[Span]:
    """The calls that wrap no other. Theirs is the provider's own time."""
    calls = [span for span in spans.values() if _is_call(span)]
    wrappers = {call.id: list(_wrappers(call, spans)) for call in calls}
    wrapped = defaultdict(list)
    outer = {wrapper.id for found in wrappers.values() for wrapper in found}
    leaves = [call for call in calls if call.id not in outer]
    for leaf in leaves:
        for wrapper in wrappers[leaf.id]:
            wrapped[wrapper.id].append(leaf)
    for wrapper_id, inside in wrapped.items():
        if len(inside) == 1:
            _learn(inside[0], spans[wrapper_id])
    return leaves


def _wrappers(call: Span, spans: dict[str, Span]) -> Iterator[Span]:
    """The calls above a span. One above a tool or an agent is a call of its own."""
    seen, span = {call.id}, spans.get(call.parent)
    while span and span.id not in seen and _operation(span) not in _AGENT_STEPS:
        if _is_call(span):
            yield span
        seen.add(span.id)
        span = spans.get(span.parent)


def _learn(span: Span, other: Span) -> None:
    """Fill in what a span lacks from another that describes the same call."""
    known = {
        key for name, keys in _NAMES.items() if _get(span, name) is not None for key in keys.split()
    }
    for side, prefixes in _TEXT.items():
        if _messages(span, side):
            known |= {key for key in other.attributes if key.startswith(prefixes)}
    span.attributes = {
        k: v for k, v in other.attributes.items() if k not in known
    } | span.attributes


def _without_repeats(calls: list[Span]) -> list[Span]:
    """Two libraries may each record a call, with neither span under the other."""
    kept: dict[str, list[Span]] = defaultdict(list)
    paired = set()
    for call in sorted(calls, key=lambda span: span.end - span.start):
        others = (span for scope, spans in kept.items() if scope != call.scope for span in spans)
        same = [s for s in others if (s.id, call.scope) not in paired and _is_same_call(s, call)]
        if same:
            paired.add((same[-1].id, call.scope))
            _learn(same[-1], call)
        else:
            kept[call.scope].append(call)
    return [call for spans in kept.values() for call in spans]


def _is_same_call(inner: Span, outer: Span) -> bool:
    if not (outer.start <= inner.start and inner.end <= outer.end):
        return False
    for name in ("tokens_in", "tokens_out"):
        if len({_get(inner, name), _get(outer, name)} - {None}) > 1:
            return False
    shorter, longer = sorted((str(_model(span)) for span in (inner, outer)), key=len)
    if shorter not in longer:
        return False
    asked = [_messages(span, "input")[-1:] for span in (inner, outer)]
    if all(asked):
        return bool(asked[0][0].get("content") == asked[1][0].get("content"))
    return inner.end - inner.start >= 0.9 * (outer.end - outer.start)


def _model(span: Span) -> str | None:
    return read_exchange(
        present(model=_get(span, "asked")), present(model=_get(span, "answered"))
    ).model


def _messages(span: Span, side: str) -> list[Row]:
    as_json, *prefixes = _TEXT[side]
    whole = parsed(span.attributes.get(as_json))
    if isinstance(whole, list) and all(isinstance(message, dict) for message in whole):
        rules = (
            parsed(span.attributes.get("gen_ai.system_instructions")) if side == "input" else None
        )
        return [{"role": "system", "parts": rules}, *whole] if rules else whole
    listed = max((_unflattened(span.attributes, prefix) for prefix in prefixes), key=len)
    return [{"role": "user" if side == "input" else "assistant", **message} for message in listed]


def _unflattened(attributes: Row, prefix: str) -> list[Row]:
    """The list that attributes such as `prefix.0.tool_calls.1.name` spell out."""
    tree: Row = {}
    for key, value in attributes.items():
        steps = key.removeprefix(prefix).split(".")
        if key.startswith(prefix) and steps[0].isdigit() and len(steps) > 1:
            *branches, leaf = (
                s for s in steps if s not in ("message", "tool_call", "message_content")
            )
            node = tree
            for branch in branches:
                node = node.setdefault(branch, {})
            node[leaf] = value
    return list(_with_lists(tree))


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(key.isdigit() for key in node):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(value) for key, value in node.items()}


def log_of(span: Span, prices: Mapping[str, Price] | None) -> Row:
    """The log of one of the `model_calls`."""
    counts: Row = {name: int(n) for name in _COUNTS if (n := _get(span, name)) is not None}
    at = EPOCH + timedelta(microseconds=span.start // 1000)
    provider = str(_get(span, "provider") or "").lower() or None
    attributes = span.attributes
    embeds = "embed" in str(_operation(span) or attributes.get("llm.request.type")).lower()
    usage, model, cost = Usage(**counts).reconciled(), _model(span), _get(span, "cost")
    source = "reported"
    if (
        cost is None
        and span.error is None
        and (price := find_price(model, provider, at, None, prices))
    ):
        cost, source = price.cost(usage), "computed"
    return usage.columns() | {
        "created_at": at,
        "provider": provider,
        "model": model,
        "cost": cost,
        "cost_source": None if cost is None else source,
        "id": f"{span.trace:0>32}-{span.id:0>16}",
        "event_id": span.trace,
        "request_type": "embeddings" if embeds else "chat",
        "error": span.error,
        "duration_ms": (span.end - span.start) / 1e6 if span.end else None,
        "input": to_input(read_messages(_messages(span, "input"))) or _body(span, "input"),
        "output": read_output(_messages(span, "output")[:1]) or _body(span, "output"),
        "metadata": present(
            span=span.name,
            service=span.service,
            session=attributes.get("gen_ai.conversation.id") or attributes.get("session.id"),
            agent=attributes.get("gen_ai.agent.name"),
        )
        | {key: value for key, value in attributes.items() if _is_the_applications(key, value)},
    }


def _body(span: Span, side: str) -> Any:
    """OpenInference's whole request or reply, which may have the client's settings too."""
    value = parsed(span.attributes.get(f"{side}.value"))
    return body_without_credentials(value) if isinstance(value, dict) else value


def _is_the_applications(key: str, value: Any) -> bool:
    conventions = ("gen_ai.", "llm.", "openinference.", "input.", "output.", "embedding.", "otel.")
    plumbing = ("span.", "internal.", "http.", "openai.", "gcp.vertex.", "error", "metadata")
    return not key.startswith(conventions + plumbing) and len(str(value)) <= 200
