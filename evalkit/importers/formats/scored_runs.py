"""What the readers of evaluation tools share: a run's results, whose metrics no file defines."""

import ast
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from evalkit.core.message import read_messages, to_chat
from evalkit.core.values import Row, to_json
from evalkit.importers.cells import UNKNOWN
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import FormatReader, metric_name
from evalkit.importers.formats.values import result_input, result_output, tool_calls
from evalkit.importers.names import find_column, usual_column
from evalkit.importers.scores import usually_bad

Scales = Mapping[str, tuple[int, int]]
NO_VALUE = "The evaluator gave no value."
_SQL_NAME = re.compile(r"""'[^']*'|"([^"]+)"|(\w+)""")  # A text in single quotes names nothing.
_CONTENT = ("input", "output", "expected", "context", "retrieved", "scenario", "model")


def add_run(
    reader: FormatReader,
    tool: str,
    results: Sequence[tuple[FileRecord, list[Row]]],
    scales: Scales,
    *,
    high_is_bad: Collection[str] = (),
    name: str | None = None,
) -> None:
    """Add one run's results, each a record of its columns with its scores, as one execution."""
    define_metrics((score for _, scores in results for score in scores), scales, high_is_bad)
    # Not the file's name: each run overwrites that file, and a copy of it is the same run.
    content = to_json([(record.value, scores) for record, scores in results], sort_keys=True)
    name = name or f"{tool}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"
    for record, scores in results:
        with reader.reading(record):
            reader.add_result(record.value, scores, usual_execution=name)
    if results and "execution" not in {*reader.options.defaults, *reader.options.columns}:
        file = results[0][0].file
        reader.note(f"{file} is the execution {name!r}. defaults={{'execution': ...}} names it.")


def define_metrics(scores: Iterable[Row], scales: Scales, high_is_bad: Collection[str]) -> None:
    """Give scores their metric's direction if they have none, and its usual scale if they fit."""
    by_metric = defaultdict(list)
    for score in scores:
        by_metric[metric_name(score["metric"])].append(score)
    for name, alike in by_metric.items():
        scored = [each for each in alike if isinstance(each.get("value"), int | float)]
        higher = alike[0].get("higher_is_better", _shows_higher_is_better(scored))
        if higher is None:
            higher = name not in high_is_bad and not usually_bad(name)
        low, high = scales.get(name, (0, -1))
        fits = all(low <= each["value"] <= high for each in scored)
        for each in alike:
            each["higher_is_better"] = higher
        for each in scored:
            if not isinstance(each["value"], bool):
                each.update({"scale": (low, high), "kind": "bounded"} if fits else {})
            elif each.get("passed") is None:
                each["passed"] = each["value"] == higher


def _shows_higher_is_better(scores: list[Row]) -> bool | None:
    """What the verdicts show. A name is no proof: some tools turned `toxicity` around."""
    passes, fails = ([s["value"] for s in scores if s.get("passed") is x] for x in (True, False))
    if passes and fails:
        return bool(max(passes) >= min(fails))
    for score in (score for score in scores if score.get("passed") is not None):
        limit = 0.5 if isinstance(score["value"], bool) else score.get("threshold")
        if limit is not None and limit != score["value"]:
            return bool((score["value"] > limit) == score["passed"])
    return None


def typed(cell: Any) -> Any:
    """A number, a bool, a list or a dict that a CSV file holds as text. NaN and "" are None."""
    if isinstance(cell, str):
        text = cell.strip()
        if text.lower() in UNKNOWN:
            return None
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        with suppress(ValueError):
            cell = float(text)
    return None if isinstance(cell, float) and not math.isfinite(cell) else nested(cell)


def nested(cell: Any) -> Any:
    """A list or a dict that a CSV file holds as JSON, or as pandas writes one."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def score_in(column: str, cell: Any) -> Any:
    """A cell that holds a score. A number with a comma is refused, or it would be a label."""
    value = typed(cell)
    if isinstance(value, str) and isinstance(typed(value.replace(",", "")), float):
        raise ValueError(f"{column} holds {value!r}; save the file with decimal points")
    return value


def own_columns(reader: FormatReader, fields: Row, other_names: Mapping[str, str]) -> Row:
    """The fields of a user's data set by our columns' names, with the rest in `metadata`.

    Args:
        reader: Its `columns=` may name fields, which then stay as they are.
        fields: One row.
        other_names: For our columns, what this tool calls them beside the usual names.
    """
    asked = reader.options.columns
    named = {name for theirs in filter(None, asked.values()) for name in _named_by(theirs, fields)}
    row = {name: value for name, value in fields.items() if name in named}
    rest = {name: value for name, value in fields.items() if name not in row}
    for ours in (name for name in _CONTENT if name not in asked):
        if theirs := usual_column(ours, rest, other_names.get(ours, "").split()):
            value = rest.pop(theirs)
            row[ours] = value if ours == "expected" else _conversation_or(value)
    if isinstance(output := row.get("output"), list) and (said := read_messages(output)):
        row |= {"output": result_output(to_chat(said)), "tool_calls": tool_calls(to_chat(said))}
    if isinstance(row.get("input"), list) and (turns := read_messages(row["input"])):
        row["input"] = result_input(to_chat(turns))
    kept = {name: value for name, value in rest.items() if typed(value) is not None}
    return {name: None if x != x else x for name, x in row.items()} | {"metadata": kept or None}


def _named_by(theirs: str, fields: Row) -> list[str]:
    """The fields that a value of `columns=` names: it is a field's name, or else SQL."""
    if column := find_column(theirs, fields):
        return [column]
    words = {(quoted or bare).lower() for quoted, bare in _SQL_NAME.findall(theirs)}
    return [name for name in fields if name.lower() in words]


def _conversation_or(cell: Any) -> Any:
    return turns if isinstance(cell, str) and read_messages(turns := nested(cell)) else cell


def conversation_columns(turns: Any) -> Row:
    """A finished conversation as a result: what was asked, and the assistant's last turn."""
    chat = to_chat(read_messages(turns))
    asked = max((n for n, turn in enumerate(chat, 1) if turn["role"] == "user"), default=0)
    return {
        "input": result_input(chat[:asked]),
        "output": result_output(chat[asked:]),
        "messages": chat or None,
        "tool_calls": tool_calls(chat),
    }
