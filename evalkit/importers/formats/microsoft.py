"""Microsoft.Extensions.AI.Evaluation: a folder of results, or a report in JSON or HTML."""

import html
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

from evalkit.core.metric import RATINGS
from evalkit.core.values import Row, present
from evalkit.importers.context import MAX_DOCUMENT_BYTES, FileRecord
from evalkit.importers.files import HTML, open_text, suffix
from evalkit.importers.formats.format import Format, FormatReader, metric_name
from evalkit.importers.formats.scored_runs import NO_VALUE, define_metrics
from evalkit.importers.formats.values import (
    instant,
    milliseconds,
    result_input,
    result_messages,
    result_output,
    tool_calls,
)

_QUALITY = (
    "coherence fluency relevance completeness equivalence groundedness retrieval relevance_rtc "
    "truth_rtc completeness_rtc intent_resolution task_adherence groundedness_pro"
)
_HARMS = "hate_and_unfairness violence self_harm sexual"
_RISKS = (
    "protected_material protected_artwork protected_fictional_characters "
    "protected_logos_and_brands indirect_attack code_vulnerability ungrounded_attributes"
)
SCALES = {
    **dict.fromkeys(_QUALITY.split(), (1, 5)),
    **dict.fromkeys(_HARMS.split(), (0, 7)),
    **dict.fromkeys(("bleu", "gleu", "f1"), (0, 1)),
}
HIGH_IS_BAD = {*_HARMS.split(), *_RISKS.split()}
_CONTEXTS = {
    "Ground Truth": "expected",
    "References": "expected",
    "Grounding Context": "context",
    "Retrieved Context Chunks": "retrieved",
}
# Where an HTML report has its JSON: in a script, or escaped in an attribute.
_EMBEDDED = re.compile(r'\{\s*("|&quot;)scenarioRunResults\1')


class Microsoft(Format):
    """A result for each run of a scenario."""

    name = "microsoft"
    title = "Microsoft.Extensions.AI.Evaluation"
    holds = "results"

    def recognizes(self, first: Row, path: Path) -> bool:
        if suffix(path) in HTML:
            with open_text(path, None) as text:
                return "scenarioRunResults" in text.read(MAX_DOCUMENT_BYTES)
        return "scenarioRunResults" in first or {"scenarioName", "evaluationResult"} <= first.keys()

    def read(self, reader: FormatReader) -> None:
        results = []
        for whole in _documents(reader):
            runs = whole.value.get("scenarioRunResults")
            for record in whole.parts(runs, "result") if isinstance(runs, list) else [whole]:
                with reader.reading(record):
                    metrics = record.value["evaluationResult"].get("metrics") or {}
                    scores = [_score(name, metric) for name, metric in metrics.items()]
                    results.append((record._replace(value=_result(record.value, metrics)), scores))
        define_metrics((score for _, own in results for score in own), SCALES, HIGH_IS_BAD)
        for record, scores in results:
            with reader.reading(record):
                reader.add_result(record.value, scores)


def _documents(reader: FormatReader) -> Iterator[FileRecord]:
    for path in reader.paths:
        if suffix(path) not in HTML:
            yield from reader.records(path)
            continue
        with reader.open(path) as file:
            found = _EMBEDDED.search(page := file.read(MAX_DOCUMENT_BYTES))
        text = page[found.start() :] if found else ""
        try:
            report, _ = json.JSONDecoder().raw_decode(
                html.unescape(text) if found and found[1] != '"' else text
            )
        except (ValueError, RecursionError):
            reader.reject(
                FileRecord(None, str(path)),
                "it is Microsoft's HTML report, but the results in it are cut short or cannot be "
                "found. Import the results folder, or the output of `aieval report -f json`.",
            )
        else:
            yield FileRecord(report, str(path))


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
    # A metric of this type never has a value: it is a verdict, or only a remark.
    if metric.get("$type") == "none" and not errors and rating != "inconclusive":
        if not (verdict.get("failed") or rating in RATINGS):
            return {"metric": name, "reason": reason}
        value = not verdict.get("failed")
    # Whatever `failed` says: some versions leave it false where there is no usable score.
    if value is None or errors or (rating == "inconclusive" and is_numeric):
        cause = NO_VALUE if value is None else f"{value} is inconclusive."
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
