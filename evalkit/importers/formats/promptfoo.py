"""promptfoo's results, as `promptfoo eval -o` writes them in JSON or JSON Lines."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.core.message import read_messages, to_input
from evalkit.core.values import Row, parsed, present, to_json, to_text
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.values import (
    instant,
)
from evalkit.models.prices import Usage

_CALL_FAILED = 2  # Its failureReason. With 1, `error` holds only why an assertion failed.
_GRADED = (
    "llm-rubric",
    "g-eval",
    "similar",
    "bleu",
    "gleu",
    "meteor",
    "rouge",
    "answer-",
    "context-",
)


class Promptfoo(Format):
    """A result and a log for each test of each prompt and provider."""

    name = "promptfoo"
    holds = "results"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first:
            case {"results": {"results": list(), "version": _}} | {"promptIdx": _, "testIdx": _}:
                return True
        return False

    def read(self, reader: FormatReader) -> None:
        for path in reader.paths:
            run, records = _run_and_rows(reader, path)
            models: dict[int, str] = {}
            for record in records:
                with reader.reading(record):
                    row = record.value
                    if row["promptIdx"] not in models:
                        models[row["promptIdx"]] = _model_label(row, records)
                    log = _log(run, row)
                    result = _result(row, log) | {"model": models[row["promptIdx"]]}
                    scores, judging = [] if log["error"] else [*_scores(row)], _judging(row, log)
                    reader.add_result(result, scores, key=log["id"], usual_execution=run.get("id"))
                    reader.add_log(log)
                    if judging:
                        reader.add_log(judging, by_evaluator=True)


def _run_and_rows(reader: FormatReader, path: Path) -> tuple[Row, list[FileRecord]]:
    run: Row = {}
    records = []
    for record in reader.records(path):
        with reader.reading(record):
            if (results := record.value.get("results")) is None:
                records.append(record)
            else:
                run = {"id": record.value.get("evalId"), "at": instant(results.get("timestamp"))}
                records += record.parts(map(dict, results["results"]), "result")
    # They are written as they finish.
    return run, sorted(records, key=lambda record: str(record.value.get("testIdx")).zfill(12))


def _digest(*values: Any) -> str:
    return hashlib.sha256(to_json(values, sort_keys=True).encode()).hexdigest()[:26]


def _provider_and_model(row: Row) -> tuple[str | None, str]:
    """From ids such as openai:gpt-5, openai:chat:gpt-5 and ollama:chat:llama3:8b."""
    name = row["provider"]["id"]
    provider, _, model = name.partition(":")
    if not model or model.startswith("//") or provider in ("exec", "python"):
        return None, name
    return provider, re.sub("^(chat|completion|responses|messages|embeddings?):", "", model)


def _model_label(row: Row, rows: list[FileRecord]) -> str:
    """A label that tells this column of the results from others with the same model and prompt."""

    def variant(row: Row) -> tuple[str, str]:
        return row["provider"].get("label") or _provider_and_model(row)[1], row["prompt"]["label"]

    columns = {
        other.get("promptIdx"): other
        for other, *_ in rows
        if {"provider", "prompt"} <= other.keys()
    }
    alike = sorted(
        index
        for index, other in columns.items()
        if index is not None and variant(other) == variant(row)
    )
    label, _ = variant(row)
    return f"{label} #{alike.index(row['promptIdx']) + 1}" if len(alike) > 1 else label


def _log(run: Row, row: Row) -> Row:
    response = row.get("response") or {}
    provider, model = _provider_and_model(row)
    cached = bool(response.get("cached"))
    usage = _usage(response.get("tokenUsage") or {}, cached)
    failed = row.get("failureReason") == _CALL_FAILED or not row.get("gradingResult")
    name = row.get("id") or _digest(run, row)
    # The row's own cost is 0 where the provider gave none.
    cost = response.get("cost", row.get("cost") or None)
    prompt = parsed(row["prompt"]["raw"])
    return usage.columns() | {
        "created_at": run.get("at"),
        "provider": provider,
        "model": model,
        "cost": cost,
        "finish_reason": response.get("finishReason"),
        "id": name,
        "result_id": name,
        "cached": cached,
        "error": response.get("error") or (row.get("error") if failed else None),
        "duration_ms": row.get("latencyMs"),
        "input": to_input(read_messages(prompt)) or row["prompt"]["raw"],
        "output": response.get("output"),
    }


def _usage(counts: Row, cached: bool) -> Usage:
    # A reply from promptfoo's own cache has only a total, which it also calls `cached`.
    if cached and not counts.get("prompt"):
        return Usage(tokens_total=counts.get("total"))
    if not counts.get("total") and not counts.get("prompt"):
        return Usage()
    details = counts.get("completionDetails") or {}
    return Usage(
        counts.get("prompt"),
        counts.get("completion"),
        counts.get("total"),
        cached=details.get("cacheReadInputTokens"),
        reasoning=details.get("reasoning"),
    )


def _judging(row: Row, log: Row) -> Row | None:
    """The judges' tokens, of which promptfoo keeps one sum for each result."""
    usage = _usage((row.get("gradingResult") or {}).get("tokensUsed") or {}, cached=False)
    if not usage.tokens_in:
        return None
    return {
        "id": f"{log['id']}-judges",
        "result_id": log["id"],
        "created_at": log["created_at"],
        "tokens_in": usage.tokens_in,
        "tokens_out": usage.tokens_out,
    }


def _result(row: Row, log: Row) -> Row:
    test, response = row.get("testCase") or {}, row.get("response") or {}
    variables = {
        k: v
        for k, v in (test.get("vars") or row.get("vars") or {}).items()
        if not k.startswith("__")
    }
    checks = [(check.get("type"), check.get("value")) for check in test.get("assert") or ()]
    expected = [_literal(value, variables) for kind, value in checks if kind == "equals"]
    shared = ("provider", "created_at", "output", "error", "tokens_in", "tokens_out", "cost")
    return {name: log[name] for name in (*shared, "cached", "finish_reason")} | {
        # Not testIdx, which is a position: it moves when a test is added, and with each repeat.
        "scenario": f"{test.get('description') or 'test'}-{_digest(variables, checks)[:8]}",
        "prompt": row["prompt"]["label"],
        "input": next(iter(variables.values())) if len(variables) == 1 else variables or None,
        "expected": expected[0] if len(expected) == 1 else None,
        # The latency of a cached reply is that of reading it from disk.
        "duration_ms": response.get("latencyMs") if log["cached"] else log["duration_ms"],
        "metadata": present(cached=log["cached"] or None, vars=variables)
        | (test.get("metadata") or {}),
    }


def _literal(value: Any, variables: Row) -> Any:
    """What an `equals` assertion compares with, or None if a file or a template hides that."""
    if not isinstance(value, str):
        return value
    filled = re.sub(
        r"\{\{\s*(\w+)\s*\}\}", lambda x: to_text(variables.get(x[1], x[0])) or "", value
    )
    return None if re.search(r"^file://|\{\{.*\}\}|\{%", filled) else filled


def _scores(row: Row) -> Iterator[Row]:
    grading = row.get("gradingResult") or {}
    yield {"metric": "pass", "value": bool(row["success"]), "reason": grading.get("reason")}
    yield {"metric": "score", "value": float(row["score"])}
    for part in grading.get("componentResults") or ():
        if assertion := part.get("assertion"):
            name, reason = assertion.get("metric") or assertion["type"], part.get("reason")
            if (part.get("metadata") or {}).get("graderError"):
                yield {"metric": name, "error": reason or "The grader failed."}
                continue
            is_graded = assertion["type"].startswith(_GRADED) or assertion.get("metric")
            value = float(part["score"]) if is_graded else bool(part["pass"])
            yield {"metric": name, "value": value, "passed": bool(part["pass"]), "reason": reason}
