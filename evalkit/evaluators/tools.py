"""Scoring an agent's tool calls against the expected ones."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from evalkit.core.errors import InputError
from evalkit.core.message import new_tool_calls, read_messages, read_tool_call
from evalkit.core.metric import Metric
from evalkit.core.values import plain, to_json
from evalkit.evaluators.protocol import Score, check_choice, preload
from evalkit.evaluators.structure import json_key, normalized_json, parse_json
from evalkit.evaluators.text import normalized, parse_cell, unpadded

_ARGUMENT_KEYS = ("arguments", "args", "kwargs", "input", "parameters")
# pydantic-ai has the model hand in a typed answer as a call of such a tool.
_ANSWERING = re.compile(r"final_result(?:_[A-Z]\w*)?")
UNKNOWN_CALLS = (
    "It is not known which tools were called. Call ws.capture() before the run, mark the tools "
    "with ek.step, or return ek.Output(answer, tool_calls=[...])."
)


class _Call(NamedTuple):
    name: str
    arguments: Any  # None where the call does not give them.

    def __str__(self) -> str:
        return f"{self.name}({'' if self.arguments is None else to_json(self.arguments)[:200]})"


class _Fit(NamedTuple):
    """The places of some equal expected calls, and of the calls that meet them."""

    wanted: list[int]
    made: list[int]


_Part = Literal["all", "none"] | frozenset[str]  # The arguments that count.


@dataclass(kw_only=True, eq=False)
class ToolCalls(Score):
    """The share of `expected_tool_calls` that were made. It passes at 1.

    A call is in OpenAI's form, or `{"name": ..., "arguments": ...}`, or just a name; an expected
    call without arguments accepts any. Calls are read from `tool_calls`, or else from the
    turns of `messages` that `input` did not already hold. A row with neither gets no value.

    Attributes:
        ordered: Whether the calls must come in the expected order.
        arguments: "exact", "subset" (more are allowed than expected) or "ignore".
        allow_extra: Whether calls beyond the expected ones are forgiven. If not, the share is
            taken of the calls made, where those are more.
        count_repeats: Whether each expected call needs a call of its own. If not, one call may
            meet several, and repeating an expected call does no harm.
    """

    name: str = "tool_calls_match"  # `tool_calls` is a column.
    ordered: bool = False
    arguments: Literal["exact", "subset", "ignore"] = "exact"
    allow_extra: bool = False
    count_repeats: bool = True
    threshold: float | None = 1

    version = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("arguments", self.arguments, ("exact", "subset", "ignore"))
        if self.ordered and not self.count_repeats:
            raise InputError("ToolCalls can check the order only if it counts repeats.")
        preload("scipy.sparse.csgraph")

    def __call__(
        self,
        expected_tool_calls: Any,
        tool_calls: Any = None,
        messages: Any = None,
        input: Any = None,
        ended: Any = None,
    ) -> Metric:
        if tool_calls is None:
            tool_calls = [call.to_chat() for call in new_tool_calls(messages, input)]
            # A simulated conversation, which has `ended`, holds only what its user heard.
            if not tool_calls and (ended is not None or not read_messages(messages)):
                return Metric(None, reason=UNKNOWN_CALLS)
        wanted, made = _calls(expected_tool_calls), _calls(tool_calls)
        if not any(_ANSWERING.fullmatch(want.name) for want in wanted):
            made = [call for call in made if not _ANSWERING.fullmatch(call.name)]
        fits = self._fits(wanted, made)
        pairs = self._pairs(fits)
        used = set(pairs.values())
        if not self.count_repeats:
            used = {call for alike in fits for call in alike.made}
        reason = f"Made {len(pairs)} of {len(wanted)} expected calls."
        if missing := [str(want) for i, want in enumerate(wanted) if i not in pairs]:
            reason += f" Missing{' or out of order' * self.ordered}: {', '.join(missing[:5])}."
        extra = [str(call) for i, call in enumerate(made) if i not in used]
        if extra and (missing or not self.allow_extra):
            reason += f" Other calls: {', '.join(extra[:5])}."
        total = len(wanted) if self.allow_extra else max(len(wanted), len(pairs) + len(extra))
        return Metric(len(pairs) / total if total else 1.0, reason=reason)

    def _pairs(self, fits: list[_Fit]) -> dict[int, int]:
        if not self.count_repeats:
            return {want: fit.made[0] for fit in fits if fit.made for want in fit.wanted}
        return _match_in_order(fits) if self.ordered else _match(fits)

    def _fits(self, wanted: list[_Call], made: list[_Call]) -> list[_Fit]:
        """Looked up by their arguments, since trying each pair is too slow for a long trace."""
        fits: dict[str, dict[_Part, dict[Hashable, _Fit]]] = defaultdict(lambda: defaultdict(dict))
        for place, want in enumerate(wanted):
            part: _Part = "all"
            if self.arguments == "ignore" or want.arguments is None:
                part = "none"
            elif self.arguments == "subset" and isinstance(want.arguments, dict):
                part = frozenset(want.arguments)
            fit = fits[want.name][part].setdefault(_compared(want, part), _Fit([], []))
            fit.wanted.append(place)
        for place, call in enumerate(made):
            for part, known in fits[call.name].items():
                if found := known.get(_compared(call, part)):
                    found.made.append(place)
        return [
            fit for parts in fits.values() for known in parts.values() for fit in known.values()
        ]


def _compared(call: _Call, part: _Part) -> Hashable:
    given = {} if call.arguments is None else call.arguments
    if isinstance(part, frozenset) and isinstance(given, dict):
        given = {key: value for key, value in given.items() if key in part}
    return None if part == "none" else json_key(given)


def _calls(calls: Any) -> list[_Call]:
    if isinstance(calls, str) and calls.lstrip().startswith(("[", "{")):
        calls = parse_cell(calls)
    calls = plain(calls)
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(given: Any) -> _Call:
    call = read_tool_call(given)
    if isinstance(given, Mapping) and "name" in given and given.keys().isdisjoint(_ARGUMENT_KEYS):
        others = unpadded(given).keys() - {"name", "id", "call_id", "type"}
        if others and call.arguments is None:
            raise ValueError(f"Put a call's arguments under 'arguments', not {min(others)!r}.")
    arguments = plain(call.arguments)
    if isinstance(arguments, str):
        # Broken arguments are the agent's fault: they stay text, and match nothing.
        with suppress(ValueError):
            arguments = parse_json(arguments or "{}")
    return _Call(normalized(call.name), normalized_json(arguments))


def _match(fits: list[_Fit]) -> dict[int, int]:
    """The most pairs of an expected call and a made one. Taking the first fit can miss some."""
    calls = [call for fit in fits for call in fit.made]
    if len(set(calls)) == len(calls):  # No call is contested.
        return {want: call for fit in fits for want, call in zip(*fit, strict=False)}
    from scipy.sparse import csgraph, csr_array

    # A flow from a source, through the fits and the calls, to a sink.
    first_fit = max(calls) + 1
    source, sink = first_fit + len(fits), first_fit + len(fits) + 1
    edges = [(call, sink, 1) for call in set(calls)]
    for node, fit in enumerate(fits, start=first_fit):
        edges += [(source, node, len(fit.wanted)), *((node, call, 1) for call in fit.made)]
    starts, ends, sizes = np.array(edges, np.int32).T
    network = csr_array((sizes, (starts, ends)), shape=(sink + 1, sink + 1))
    flow = csgraph.maximum_flow(network, source, sink).flow
    used = set(zip(*(nodes.tolist() for nodes in (flow > 0).nonzero()), strict=True))
    pairs: dict[int, int] = {}
    for node, fit in enumerate(fits, start=first_fit):
        pairs.update(zip(fit.wanted, (c for c in fit.made if (node, c) in used), strict=False))
    return pairs


def _match_in_order(fits: list[_Fit]) -> dict[int, int]:
    """The most pairs that keep both orders: a longest common subsequence.

    Each row of the usual table is one integer, with a 0 for each call at which the length grows
    (Crochemore, Iliopoulos, Pinzon and Reid, 2001).
    """
    masks: dict[int, int] = {}
    for fit in fits:
        masks |= dict.fromkeys(fit.wanted, sum(1 << call for call in fit.made))
    call = max(masks.values(), default=0).bit_length() - 1
    rows = [every := (1 << call + 1) - 1]
    for want in range(len(masks)):
        rows.append((rows[-1] + (rows[-1] & masks[want]) | rows[-1] & ~masks[want]) & every)
    pairs, want = {}, len(masks) - 1
    while want >= 0 and call >= 0:
        if rows[want + 1] >> call & 1:
            call -= 1
            continue
        if rows[want] >> call & 1:
            pairs[want], call = call, call - 1
        want -= 1
    return pairs
