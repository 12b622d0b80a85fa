"""Microsoft.Extensions.AI.Evaluation: a folder of results, or a JSON report."""

import math
from collections import defaultdict
from pathlib import Path

from evalkit.core.metric import RATINGS
from evalkit.core.values import Row, present
from evalkit.importers.formats.format import Format, FormatReader, metric_name
from evalkit.importers.formats.values import (
    instant,
    milliseconds,
    result_input,
    result_messages,
    result_output,
    tool_calls,
)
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


class Microsoft(Format):
    """A result for each run of a scenario."""

    name = "microsoft"
    title = "Microsoft.Extensions.AI.Evaluation"
    holds = "results"

    def recognizes(self, first: Row, path: Path) -> bool:
        return "scenarioRunResults" in first or {"scenarioName", "evaluationResult"} <= first.keys()

    def read(self, reader: FormatReader) -> None:
        results, by_metric = [], defaultdict(list)
        for whole in reader.records():
            runs = whole.value.get("scenarioRunResults")
            for record in whole.parts(runs, "result") if isinstance(runs, list) else [whole]:
                with reader.reading(record):
                    metrics = record.value["evaluationResult"].get("metrics") or {}
                    scores = [_score(name, metric) for name, metric in metrics.items()]
                    results.append((record._replace(value=_result(record.value, metrics)), scores))
                    for score in scores:
                        by_metric[metric_name(score["metric"])].append(score)
        for name, scores in by_metric.items():
            _define(name, scores)
        for record, scores in results:
            with reader.reading(record):
                reader.add_result(record.value, scores)


def _result(run: Row, metrics: Row) -> Row:
    response = run.get("modelResponse") or {}
    asked, replies = (result_messages(each.get("messages") or []) for each in (run, response))
    usage, turn = response.get("usage") or {}, _answering_turn(run, response)
    iteration = str(run.get("iterationName", "1"))
    diagnostics = {metric_name(name): m.get("diagnostics") for name, m in metrics.items()}
    # A report blanks the messages of older executions. With no content, they pair by name alone.
    content = {"input": result_input(run["messages"]), **_contexts(metrics)} if asked else {}
    return content | {
        "execution": run["executionName"],
        "scenario": run["scenarioName"],
        "iteration": int(iteration) if iteration.isdigit() else None,
        "created_at": instant(run.get("creationTime")),
        "tags": run.get("tags"),
        "provider": turn.get("modelProvider"),
        "model": response.get("modelId"),
        "output": result_output(replies),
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
        "cached": turn.get("cacheHit"),
        "finish_reason": response.get("finishReason"),
    }


def _answering_turn(run: Row, response: Row) -> Row:
    """The call that gave the response. Judges' calls are listed too, and are not marked."""
    turns = (run.get("chatDetails") or {}).get("turnDetails") or ()
    tokens = (response.get("usage") or {}).get("totalTokenCount")
    same = (t for t in turns if tokens and (t.get("usage") or {}).get("totalTokenCount") == tokens)
    return next(same, {})


def _contexts(metrics: Row) -> Row:
    """What the evaluators were given, such as `Ground Truth (Equivalence)`."""
    found: Row = {}
    for metric in metrics.values():
        for name, context in (metric.get("context") or {}).items():
            texts = [part["text"] for part in context.get("contents", ()) if "text" in part]
            if texts and (column := _CONTEXTS.get(name.partition(" (")[0])):
                found.setdefault(column, texts if column == "retrieved" or texts[1:] else texts[0])
    return found


def _score(name: str, metric: Row) -> Row:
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
        return {"metric": name, "error": " ".join(errors) or cause, "reason": reason}
    judge = (metric.get("metadata") or {}).get("eval-model")
    return {
        "metric": name,
        "value": value,
        "passed": not verdict.get("failed", False) if verdict else None,
        "rating": rating if rating in RATINGS else None,
        "reason": reason,
        "evaluator": judge and f"Microsoft's {name}, judged by {judge}",
    }


def _define(name: str, scores: list[Row]) -> None:
    """Set a metric's scale and direction, which the files do not state."""
    scored = [each for each in scores if isinstance(each.get("value"), int | float)]
    passes, fails = ([e["value"] for e in scored if e["passed"] is side] for side in (True, False))
    higher = name not in _HIGH_IS_BAD and not usually_bad(name)
    if passes and fails:
        higher = max(passes) >= min(fails)
    elif scored and isinstance(scored[0]["value"], bool) and (passes or fails):
        higher = bool(passes[0]) if passes else not fails[0]
    low, high = _SCALES.get(name, (0, -1))
    fits = all(low <= each["value"] <= high for each in scored)
    for each in scores:
        each["higher_is_better"] = higher
    for each in scored:
        if not isinstance(each["value"], bool):
            each["scale"] = (low, high) if fits else None
        elif each["passed"] is None:
            each["passed"] = each["value"] == higher
