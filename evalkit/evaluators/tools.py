"""Scoring an agent's tool calls against the expected ones."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from evalkit.core.errors import InputError
from evalkit.core.message import new_tool_calls, read_messages, read_tool_call
from evalkit.core.metric import Metric
from evalkit.core.values import plain, to_json
from evalkit.evaluators.protocol import Score, check_choice, preload
from evalkit.evaluators.structure import normalized_json, parse_json, same_json
from evalkit.evaluators.text import normalized, parse_cell, unpadded

_ARGUMENT_KEYS = ("arguments", "args", "kwargs", "input", "parameters")
UNKNOWN_CALLS = (
    "It is not known which tools were called. Call ws.capture() before the run, mark the tools "
    "with ek.step, or return ek.Output(answer, tool_calls=[...])."
)


class _Call(NamedTuple):
    name: str
    arguments: Any  # None where the call does not give them.

    def __str__(self) -> str:
        return f"{self.name}({'' if self.arguments is None else to_json(self.arguments)[:200]})"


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
        preload("scipy.optimize")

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
        fits = [[self._fits(call, want) for call in made] for want in wanted]
        pairs = self._pairs(fits) if wanted and made else {}
        used = set(pairs.values())
        if not self.count_repeats:
            used = {index for row in fits for index, fit in enumerate(row) if fit}
        reason = f"Made {len(pairs)} of {len(wanted)} expected calls."
        if missing := [str(want) for i, want in enumerate(wanted) if i not in pairs]:
            reason += f" Missing{' or out of order' * self.ordered}: {', '.join(missing[:5])}."
        extra = [str(call) for i, call in enumerate(made) if i not in used]
        if extra and (missing or not self.allow_extra):
            reason += f" Other calls: {', '.join(extra[:5])}."
        total = len(wanted) if self.allow_extra else max(len(wanted), len(pairs) + len(extra))
        return Metric(len(pairs) / total if total else 1.0, reason=reason)

    def _pairs(self, fits: list[list[bool]]) -> dict[int, int]:
        if not self.count_repeats:
            return {want: row.index(True) for want, row in enumerate(fits) if any(row)}
        return _match_in_order(fits) if self.ordered else _match(fits)

    def _fits(self, call: _Call, want: _Call) -> bool:
        if call.name != want.name or self.arguments == "ignore" or want.arguments is None:
            return call.name == want.name
        given = {} if call.arguments is None else call.arguments
        if self.arguments == "subset" and isinstance(given, dict):
            given = {key: value for key, value in given.items() if key in want.arguments}
        return same_json(given, want.arguments)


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


def _match(fits: list[list[bool]]) -> dict[int, int]:
    """The most pairs of an expected call and a made one. Taking the first fit can miss some."""
    from scipy.optimize import linear_sum_assignment

    pairs = zip(*linear_sum_assignment(fits, maximize=True), strict=True)
    return {int(want): int(call) for want, call in pairs if fits[want][call]}


def _match_in_order(fits: list[list[bool]]) -> dict[int, int]:
    """The most pairs that keep both orders: a longest common subsequence."""
    best: list[dict[int, int]] = [{}] * (len(fits[0]) + 1)
    for want, row in enumerate(fits):
        above, best = best, [{}]
        for call, fit in enumerate(row):
            paired = above[call] | {want: call} if fit else {}
            best.append(max(best[call], above[call + 1], paired, key=len))
    return best[-1]
