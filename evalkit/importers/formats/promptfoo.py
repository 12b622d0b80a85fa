"""promptfoo's results, as `promptfoo eval -o` writes them in JSON or JSON Lines."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalkit.core.values import to_text
from evalkit.importers.context import ImportContext
from evalkit.importers.files import Document
from evalkit.importers.formats.format import (
    Format,
    Json,
    Row,
    digest,
    distinct,
    instant,
    parsed,
    present,
    read_documents,
    score,
    usage_columns,
)
from evalkit.importers.formats.messages import as_input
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


def _recognizes(first: Json) -> bool:
    match first:
        case {"results": {"results": list(), "version": _}} | {"promptIdx": _, "testIdx": _}:
            return True
    return False


def _read(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Row]:
    for path in paths:
        run, rows = _run_and_rows(path, ctx)
        models: dict[int, str] = {}
        for row, place in rows:
            with ctx.problems.reading(place):
                if row["promptIdx"] not in models:
                    models[row["promptIdx"]] = _model_label(row, rows)
                log = _log(ctx, run, row)
                result = _result(run, row, log) | {"model": models[row["promptIdx"]]}
                judging = _judging(row, log)
                yield from (Row("results", result, place), Row("logs", log, place))
                if judging:
                    yield Row("evaluator_logs", judging, place)


def _run_and_rows(path: Path, ctx: ImportContext) -> tuple[Json, list[Document]]:
    run: Json = {}
    rows = []
    for document, place in read_documents([path], ctx):
        with ctx.problems.reading(place):
            if "results" not in document:
                rows.append(Document(document, place))
                continue
            at = instant(document["results"].get("timestamp"))
            run = {"id": document.get("evalId"), "at": at}
            listed = enumerate(document["results"]["results"], 1)
            rows += [Document(dict(row), place.at(f"result {number}")) for number, row in listed]
    # They are written as they finish.
    return run, sorted(rows, key=lambda row: str(row.value.get("testIdx")).zfill(12))


def _provider_and_model(row: Json) -> tuple[str | None, str]:
    """From ids such as openai:gpt-5, openai:chat:gpt-5 and ollama:chat:llama3:8b."""
    name = row["provider"]["id"]
    provider, _, model = name.partition(":")
    if not model or model.startswith("//") or provider in ("exec", "python"):
        return None, name
    return provider, re.sub("^(chat|completion|responses|messages|embeddings?):", "", model)


def _model_label(row: Json, rows: list[Document]) -> str:
    """A label that tells this column of the results from others with the same model and prompt."""

    def variant(row: Json) -> tuple[str, str]:
        return row["provider"].get("label") or _provider_and_model(row)[1], row["prompt"]["label"]

    columns = {
        other.get("promptIdx"): other for other, _ in rows if {"provider", "prompt"} <= other.keys()
    }
    alike = sorted(
        index
        for index, other in columns.items()
        if index is not None and variant(other) == variant(row)
    )
    label, _ = variant(row)
    return f"{label} #{alike.index(row['promptIdx']) + 1}" if len(alike) > 1 else label


def _log(ctx: ImportContext, run: Json, row: Json) -> Json:
    response = row.get("response") or {}
    provider, model = _provider_and_model(row)
    cached = bool(response.get("cached"))
    usage = _usage(response.get("tokenUsage") or {}, cached)
    failed = row.get("failureReason") == _CALL_FAILED or not row.get("gradingResult")
    name = row.get("id") or digest(run, row)
    # The row's own cost is 0 where the provider gave none.
    cost = response.get("cost", row.get("cost") or None)
    prompt = parsed(row["prompt"]["raw"])
    return usage_columns(ctx, usage, model, provider, run.get("at"), cost) | {
        "id": name,
        "result_id": name,
        "cached": cached,
        "error": response.get("error") or (row.get("error") if failed else None),
        "duration_ms": row.get("latencyMs"),
        "input": as_input(prompt) if isinstance(prompt, list) else row["prompt"]["raw"],
        "output": response.get("output"),
    }


def _usage(counts: Json, cached: bool) -> Usage:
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


def _judging(row: Json, log: Json) -> Json | None:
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


def _result(run: Json, row: Json, log: Json) -> Json:
    test, response = row.get("testCase") or {}, row.get("response") or {}
    variables = {
        k: v
        for k, v in (test.get("vars") or row.get("vars") or {}).items()
        if not k.startswith("__")
    }
    checks = [(check.get("type"), check.get("value")) for check in test.get("assert") or ()]
    expected = [_literal(value, variables) for kind, value in checks if kind == "equals"]
    shared = ("provider", "created_at", "output", "error", "tokens_in", "tokens_out", "cost")
    return {name: log[name] for name in shared} | {
        "source_id": log["id"],
        "usual_execution": run.get("id"),
        # Not testIdx, which is a position: it moves when a test is added, and with each repeat.
        "scenario": f"{test.get('description') or 'test'}-{digest(variables, checks)[:8]}",
        "prompt": row["prompt"]["label"],
        "input": next(iter(variables.values())) if len(variables) == 1 else variables or None,
        "expected": expected[0] if len(expected) == 1 else None,
        # The latency of a cached reply is that of reading it from disk.
        "duration_ms": response.get("latencyMs") if log["cached"] else log["duration_ms"],
        "metadata": present(cached=log["cached"] or None, vars=variables)
        | (test.get("metadata") or {}),
        "metric_details": [] if log["error"] else distinct(_scores(row)),
    }


def _literal(value: Any, variables: Json) -> Any:
    """What an `equals` assertion compares with, or None if a file or a template hides that."""
    if not isinstance(value, str):
        return value
    filled = re.sub(
        r"\{\{\s*(\w+)\s*\}\}", lambda x: to_text(variables.get(x[1], x[0])) or "", value
    )
    return None if re.search(r"^file://|\{\{.*\}\}|\{%", filled) else filled


def _scores(row: Json) -> Iterator[Json]:
    grading = row.get("gradingResult") or {}
    yield score("pass", bool(row["success"]), reason=grading.get("reason"))
    yield score("score", float(row["score"]))
    for part in grading.get("componentResults") or ():
        if assertion := part.get("assertion"):
            name, reason = assertion.get("metric") or assertion["type"], part.get("reason")
            if (part.get("metadata") or {}).get("graderError"):
                yield score(name, None, error=reason or "The grader failed.")
            elif assertion["type"].startswith(_GRADED) or assertion.get("metric"):
                yield score(name, float(part["score"]), passed=part["pass"], reason=reason)
            else:
                yield score(name, bool(part["pass"]), passed=bool(part["pass"]), reason=reason)


PROMPTFOO = Format("promptfoo", "results", _recognizes, _read)
