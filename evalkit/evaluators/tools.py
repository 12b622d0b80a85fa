"""Scoring an agent's tool calls against the expected ones."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from evalkit.core.errors import InputError
from evalkit.core.metric import Metric
from evalkit.core.values import plain, to_json
from evalkit.evaluators.protocol import Score, check_choice, preload
from evalkit.evaluators.structure import normalized_json, parse_json, same_json
from evalkit.evaluators.text import normalized, parse_cell, unpadded

_ARGUMENT_KEYS = ("arguments", "args", "kwargs", "input", "parameters")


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
    turns of `messages` that `input` did not already hold.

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

    version = 2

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
    ) -> Metric:
        if tool_calls is None:
            tool_calls = new_calls(messages, input)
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


def new_calls(messages: Any, input: Any) -> list[Any]:
    """The tool calls in a conversation, less those of the turns that the case began with."""
    calls = [call for turn in plain(messages or []) for call in turn.get("tool_calls") or []]
    given = plain(input) if isinstance(input, list | tuple) else []
    for turn in (turn for turn in given if isinstance(turn, dict)):
        for earlier in turn.get("tool_calls") or []:
            with suppress(ValueError):
                calls.remove(earlier)
    return calls


def _calls(calls: Any) -> list[_Call]:
    if isinstance(calls, str) and calls.lstrip().startswith(("[", "{")):
        calls = parse_cell(calls)
    calls = plain(calls)
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> _Call:
    if isinstance(call, str):
        return _Call(normalized(call), None)
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = call["function"]
    if not isinstance(call, Mapping) or "name" not in call:
        raise ValueError(f"A tool call needs a `name`: {to_json(call)[:200]}")
    key = next((key for key in _ARGUMENT_KEYS if call.get(key) is not None), None)
    others = unpadded(call).keys() - {"name", "id", "call_id", "type"}
    if others and not call.keys() & _ARGUMENT_KEYS:
        raise ValueError(f"Put a call's arguments under 'arguments', not {min(others)!r}.")
    arguments = call.get(key)
    if isinstance(arguments, str):
        # Broken arguments are the agent's fault: they stay text, and match nothing.
        with suppress(ValueError):
            arguments = parse_json(arguments or "{}")
    return _Call(normalized(str(call["name"])), normalized_json(arguments))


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
