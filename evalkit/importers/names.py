"""Which of a source's columns is which of ours."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from evalkit.core.errors import InputError

_INPUT = "question query user_input user_message instruction problem inputs"
_OUTPUT = "answer completion prediction actual_output model_output model_answer generated_text"
_EXPECTED = (
    "expected_output expected_answer expected_response ground_truth reference reference_answer "
    "gold gold_answer ideal correct_answer"
)
_SCENARIO = "case case_id case_name test_id test_name test_case_id sample_id example_id question_id"
_CALL = {
    "created_at": "timestamp time date datetime created start_time started_at ts",
    "provider": "vendor llm_provider",
    "model": "model_name model_id llm",
    "error": "error_message error_msg exception",
    "tokens_in": "prompt_tokens input_tokens context_tokens number_input_tokens",
    "tokens_out": "completion_tokens output_tokens generated_tokens number_output_tokens",
    "cost": "cost_usd total_cost total_cost_usd spend response_cost",
}
_OTHER_NAMES = {
    "logs": {
        **_CALL,
        "id": "log_id request_id call_id",
        "status_code": "http_status http_status_code error_code",
        "cached": "cache_hit is_cached",
        "success": "ok succeeded is_success",
        "tokens_total": "total_tokens tokens number_total_tokens",
        "tokens_cached": "cached_tokens cache_read_tokens cache_read_input_tokens",
        "tokens_reasoning": "reasoning_tokens",
        "input": f"{_INPUT} prompt messages",
        "output": f"{_OUTPUT} gen_text",
        "request": "request_body",
        "response": "response_body",
    },
    "results": {
        **_CALL,
        "scenario": f"{_SCENARIO} task_id",
        "iteration": "trial epoch repeat repetition",
        "input": _INPUT,
        "output": f"{_OUTPUT} response",
        "expected": _EXPECTED,
        "context": "contexts",
        "retrieved": "retrieved_contexts retrieval_context",
    },
    "cases": {
        "scenario": f"{_SCENARIO} task_id id",
        "input": f"{_INPUT} prompt",
        "expected": f"{_EXPECTED} answer",
        "context": "contexts",
    },
}
# Used only where no column has one of the names above: they often mean something else.
_LAST_RESORTS = {"cases": {"input": "messages", "expected": "target"}}

_SPANS = {
    "duration_ms": "duration latency elapsed elapsed_time response_time end_to_end_latency",
    "ttft_ms": "ttft time_to_first_token",
}
_MILLISECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1.0),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1000.0),
    **dict.fromkeys(("us", "microseconds"), 1e-3),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-6),
}


@functools.lru_cache(maxsize=8192)
def folded(name: str) -> str:
    """A name without its case, spacing and punctuation: "Latency (ms)" is "latencyms"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


_USUAL = {
    folded(name)
    for kind in _OTHER_NAMES.values()
    for ours, others in kind.items()
    for name in (ours, *others.split())
}


def find_column(name: str, theirs: Collection[str]) -> str | None:
    """The column that a user's name means: as written, else in another case or spacing."""
    if name in theirs:
        return name
    if re.search(r"""[*/+|<>='".]|\s-""", name):  # It is SQL: "-a" is not the column "a".
        return None
    matches = [column for column in theirs if folded(column) == folded(name)]
    return matches[0] if len(matches) == 1 else None


def is_usual_name(name: str) -> bool:
    """Whether text is a usual name for a column of logs, results or cases."""
    return folded(name) in _USUAL


def usual_column(ours: str, theirs: Collection[str], first: Sequence[str]) -> str | None:
    """Which of a tool's columns is one of a result's: the first with a usual name for it."""
    columns = {folded(name): name for name in theirs}
    names = map(folded, (*first, ours, *_OTHER_NAMES["results"].get(ours, "").split()))
    return next((columns[name] for name in names if name in columns), None)


def looks_like_results(theirs: Iterable[str]) -> bool:
    """Whether some column is one that results have and logs do not."""
    fields = ("execution", "scenario", "iteration", "expected")
    telling = {name for f in fields for group in _spellings("results", f) for name in group}
    return not telling.isdisjoint(map(folded, theirs))


def recognize(
    file: str, kind: str, ours: Iterable[str], theirs: Collection[str]
) -> dict[str, tuple[str, float]]:
    """Match columns by name: for each of ours that is found, theirs and the factor to our unit.

    Raises:
        InputError: If two columns could be meant, or a time does not state its unit.
    """
    found = {}
    theirs = [column for column in theirs if not _has_foreign_unit(column)]
    for field in ours:
        for spellings in _spellings(kind, field):
            matches = [field] if field in theirs else [c for c in theirs if folded(c) in spellings]
            if len(matches) > 1:
                raise InputError(
                    f"{file}: {matches[0]!r} and {matches[1]!r} could both be {field}. Choose one, "
                    f"as in columns={{{field!r}: {matches[0]!r}}}; the other goes to metadata."
                )
            if matches:
                found[field] = (matches[0], spellings[folded(matches[0])])
                break
        else:
            _refuse_unitless(file, field, theirs)
    return found


def _has_foreign_unit(name: str) -> bool:
    """Whether a name has a unit that `folded` would drop, as "Cost (€)" and "Cost %" do."""
    return any(mark == "%" or unicodedata.category(mark) == "Sc" for mark in name.replace("$", ""))


def _spellings(kind: str, field: str) -> list[Mapping[str, float]]:
    """The names of a column, in groups from surest to least sure."""
    groups = (field, _OTHER_NAMES[kind].get(field, ""), _LAST_RESORTS.get(kind, {}).get(field, ""))
    with_units = {
        folded(stem) + joint + unit: factor
        for stem in _SPANS.get(field, "").split()
        for joint in ("", "in")
        for unit, factor in _MILLISECONDS_IN.items()
    }
    return [*({folded(name): 1.0 for name in group.split()} for group in groups), with_units]


def _refuse_unitless(file: str, field: str, theirs: Collection[str]) -> None:
    stems = set(map(folded, _SPANS.get(field, "").split()))
    for name in theirs:
        if folded(name) in stems:
            in_seconds = f"{name} * 1000" if name.isidentifier() else f'"{name}" * 1000'
            raise InputError(
                f"{file}: the column {name!r} could be in seconds or in milliseconds. Pass "
                f"columns={{{field!r}: {name!r}}} for milliseconds, or "
                f"columns={{{field!r}: {in_seconds!r}}} for seconds."
            )
