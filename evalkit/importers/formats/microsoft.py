"""Microsoft.Extensions.AI.Evaluation: a folder of results, or a JSON report."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from evalkit.core.metric import RATINGS
from evalkit.importers.context import ImportContext
from evalkit.importers.files import Document
from evalkit.importers.formats.format import (
    Format,
    Json,
    Row,
    distinct,
    instant,
    metric_name,
    milliseconds,
    present,
    read_documents,
    score,
)
from evalkit.importers.formats.messages import as_input, as_output, chat, tool_calls
from evalkit.importers.scores import usually_bad

_QUALITY = (
    "coherence fluency relevance completeness equivalence groundedness retrieval relevance_rtc "
    "truth_rtc completeness_rtc intent_resolution task_adherence groundedness_pro"
)
_HARMS = "hate_and_unfairness violence self_harm sexual"
_RISKS = (
    "protected_material protected_artwork protected_fictional_characters "
    "protected_logos_and_brands indirect_attack code_vulnerability ungrounded_attributes"
)
_SCALES = {
    **dict.fromkeys(_QUALITY.split(), (1, 5)),
    **dict.fromkeys(_HARMS.split(), (0, 7)),
    **dict.fromkeys(("bleu", "gleu", "f1"), (0, 1)),
}
_HIGH_IS_BAD = {*_HARMS.split(), *_RISKS.split()}
_CONTEXTS = {
    "Ground Truth": "expected",
    "References": "expected",
    "Grounding Context": "context",
    "Retrieved Context Chunks": "retrieved",
}


def _recognizes(first: Json) -> bool:
    return "scenarioRunResults" in first or {"scenarioName", "evaluationResult"} <= first.keys()


def _read(paths: Sequence[Path], ctx: ImportContext) -> list[Row]:
    rows = []
    for run, place in _runs(paths, ctx):
        with ctx.problems.reading(place):
            rows.append(Row("results", _result(run), place))
    by_metric = defaultdict(list)
    for row in rows:
        for entry in row.values["metric_details"]:
            by_metric[entry["metric"]].append(entry)
    for name, entries in by_metric.items():
        _define(name, entries)
    return rows


def _runs(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Document]:
    for document, place in read_documents(paths, ctx):
        if isinstance(runs := document.get("scenarioRunResults"), list):
            yield from (Document(run, place.at(f"result {n}")) for n, run in enumerate(runs, 1))
        else:
            yield Document(document, place)


def _result(run: Json) -> Json:
    response, metrics = run.get("modelResponse") or {}, run["evaluationResult"].get("metrics") or {}
    asked, replies = chat(run.get("messages") or []), chat(response.get("messages") or [])
    usage, turn = response.get("usage") or {}, _answering_turn(run, response)
    iteration = str(run.get("iterationName", "1"))
    diagnostics = {metric_name(name): m.get("diagnostics") for name, m in metrics.items()}
    # A report blanks the messages of older executions. With no content, they pair by name alone.
    content = {"input": as_input(asked), **_contexts(metrics)} if asked else {}
    return content | {
        "execution": run["executionName"],
        "scenario": run["scenarioName"],
        "iteration": int(iteration) if iteration.isdigit() else None,
        "created_at": instant(run.get("creationTime")),
        "tags": run.get("tags"),
        "provider": turn.get("modelProvider"),
        "model": response.get("modelId"),
        "output": as_output(replies),
        "messages": [*asked, *replies] or None,
        "tool_calls": tool_calls(replies),
        "tokens_in": usage.get("inputTokenCount"),
        "tokens_out": usage.get("outputTokenCount"),
        # The latency of a cache hit is that of reading it from disk.
        "duration_ms": None if turn.get("cacheHit") else milliseconds(turn.get("latency")),
        "metadata": present(
            iteration_name=None if iteration.isdigit() else iteration,
            diagnostics=present(**diagnostics),
        )
        or None,
        "metric_details": distinct(_score(name, metric) for name, metric in metrics.items()),
    }


def _answering_turn(run: Json, response: Json) -> Json:
    """The call that gave the response. Judges' calls are listed too, and are not marked."""
    turns = (run.get("chatDetails") or {}).get("turnDetails") or ()
    tokens = (response.get("usage") or {}).get("totalTokenCount")
    same = (t for t in turns if tokens and (t.get("usage") or {}).get("totalTokenCount") == tokens)
    return next(same, {})


def _contexts(metrics: Json) -> Json:
    """What the evaluators were given, such as `Ground Truth (Equivalence)`."""
    found: Json = {}
    for metric in metrics.values():
        for name, context in (metric.get("context") or {}).items():
            texts = [part["text"] for part in context.get("contents", ()) if "text" in part]
            if texts and (column := _CONTEXTS.get(name.partition(" (")[0])):
                found.setdefault(column, texts if column == "retrieved" or texts[1:] else texts[0])
    return found


def _score(name: str, metric: Json) -> Json:
    verdict, notes = metric.get("interpretation") or {}, metric.get("diagnostics") or []
    value, rating = metric.get("value"), verdict.get("rating")
    errors = [note["message"] for note in notes if note.get("severity") == "error"]
    remarks = [f"{n['severity']}: {n['message']}" for n in notes if n.get("severity") != "error"]
    reason = "\n".join(filter(None, [metric.get("reason") or verdict.get("reason"), *remarks]))
    is_numeric = metric.get("$type") == "numeric"
    if is_numeric and value is not None:  # .NET writes NaN as text.
        value = float(value) if math.isfinite(float(value)) else None
    # Whatever `failed` says: some versions leave it false where there is no usable score.
    if value is None or errors or (rating == "inconclusive" and is_numeric):
        cause = "The evaluator gave no value." if value is None else f"{value} is inconclusive."
        return score(name, None, error=" ".join(errors) or cause, reason=reason)
    judge = (metric.get("metadata") or {}).get("eval-model")
    return score(
        name,
        value,
        rating=rating if rating in RATINGS else None,
        reason=reason,
        evaluator=judge and f"Microsoft's {name}, judged by {judge}",
    ) | {"passed": not verdict.get("failed", False) if verdict else None}


def _define(name: str, entries: list[Json]) -> None:
    """Set a metric's scale and direction, which the files do not state."""
    scored = [entry for entry in entries if "value" in entry]
    passes, fails = ([e["value"] for e in scored if e["passed"] is side] for side in (True, False))
    higher = name not in _HIGH_IS_BAD and not usually_bad(name)
    if passes and fails:
        higher = max(passes) >= min(fails)
    elif scored and scored[0]["kind"] == "pass_fail" and (passes or fails):
        higher = bool(passes[0]) if passes else not fails[0]
    low, high = _SCALES.get(name, (0, -1))
    fits = all(low <= entry["value"] <= high for entry in scored)
    for entry in entries:
        entry["higher_is_better"] = higher
        if entry.get("kind") == "unbounded" and fits:
            entry.update(kind="bounded", scale_low=low, scale_high=high)
        if entry.get("kind") == "pass_fail" and entry["passed"] is None:
            entry["passed"] = bool(entry["value"]) == higher


MICROSOFT = Format("Microsoft.Extensions.AI.Evaluation", "results", _recognizes, _read)
