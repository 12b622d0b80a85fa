"""Logs and results as cases, to run them again."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pandas as pd

from evalkit.core.case import CONTENT_FIELDS, REPLAYED_SESSION, TIMES_ASKED
from evalkit.core.errors import InputError, warn
from evalkit.core.message import read_messages, to_input
from evalkit.core.values import to_json
from evalkit.importers.cases import answer_of, find_conversation
from evalkit.models.providers import read_exchange
from evalkit.store import frames
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection


def to_cases(rows: Selection) -> pd.DataFrame:
    """A row for each case. A log's answer becomes `previous_output`: it may well be wrong."""
    found = cases_of_rows(rows, whole_turns=rows.table == "sessions").values()
    if rows.stored_table == "results":
        cases, always = (
            list({case["scenario"]: case for case in found}.values()),
            ["scenario", "input"],
        )
    else:
        cases, always = _distinct(found), ["scenario", "input", "previous_output"]
    frame = pd.DataFrame(cases, dtype=object).dropna(axis=1, how="all")
    return frame.reindex(columns=list(dict.fromkeys([*always, *frame.columns])))


def cases_of_rows(rows: Selection, *, whole_turns: bool = True) -> dict[str, dict[str, Any]]:
    """Each row that can be asked again as a case, by the row's id and in order of time.

    With `whole_turns`, the tool calls and results that follow the user's last message are left
    out. An agent that was handed the old ones would never call its mended tool.
    """
    if rows.stored_table == "results":
        results = frames.load(rows, ["id", "scenario", *CONTENT_FIELDS, "tags", "metadata"])
        return {result.pop("id"): result for result in decode(results)}
    cases = _from_logs(rows) if "request" in rows.stored.columns else _from_steps_or_sessions(rows)
    for case in cases if whole_turns else ():
        case["input"] = _without_last_tool_calls(case["input"])
    return {case["scenario"]: case for case in cases}


def _without_last_tool_calls(asked: Any) -> Any:
    turns = read_messages(asked) if isinstance(asked, list) else []
    questions = [number for number, turn in enumerate(turns) if turn.role == "user"]
    if not questions or turns[-1].role != "tool":
        return asked
    return to_input(turns[: questions[-1] + 1])


def _from_steps_or_sessions(rows: Selection) -> list[dict[str, Any]]:
    asked = "messages" if rows.table == "sessions" else "input"
    cases = []
    for row in decode(frames.load(rows, ["id", asked, "output", "metadata"])):
        if row[asked] is not None:
            found = find_conversation(row[asked])
            fields = {"input": found.split()[0] if found else row[asked]}
            fields |= {"previous_output": row["output"], "metadata": row["metadata"]}
            cases.append({"scenario": row["id"], **fields})
    if not cases and rows.count():
        raise InputError(f"These {rows.table} were stored without their input. Choose others.")
    return cases


def _from_logs(rows: Selection) -> list[dict[str, Any]]:
    columns = ["id", "request_type", "input", "request", "output", "success", "model", "metadata"]
    session = f"coalesce({rows.own('session_id')}, event_id) as session"
    logs = decode(frames.load(rows, columns, session))
    cases = [
        {
            "scenario": log["id"],
            **_question_and_answer(log, conversation),
            "previous_model": log["model"],
            REPLAYED_SESSION: log["session"],
            "metadata": log["metadata"],
        }
        for log in logs
        if log["request_type"] != "embeddings" and (conversation := _conversation(log)) is not None
    ]
    cause = "are embeddings or were stored without their text, so they cannot be asked again"
    if logs and not cases:
        raise InputError(f"These logs {cause}. Choose logs that have an `input`.")
    if len(cases) < len(logs):
        warn(f"{len(logs) - len(cases):,} of {len(logs):,} logs {cause}.")
    return cases


def _distinct(cases: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A popular question is one case, or its one answer would count as many."""
    distinct: dict[str, dict[str, Any]] = {}
    for case in cases:
        asked = to_json([case["input"], case.get("prefill")], sort_keys=True)
        distinct.setdefault(asked, case | {TIMES_ASKED: 0})[TIMES_ASKED] += 1
    return list(distinct.values())


def _conversation(log: dict[str, Any]) -> Any:
    # An imported log's input may be only the last message of its request.
    with suppress(TypeError, ValueError):
        if isinstance(request := json.loads(log["request"]), dict):
            return read_exchange(request, None).input or log["input"]
    return log["input"]


def _question_and_answer(log: dict[str, Any], conversation: Any) -> dict[str, Any]:
    """A last turn of the assistant's is a prefill to send again, unless it is the old answer."""
    fields = {"input": conversation, "previous_output": log["output"]}
    found = find_conversation(conversation)
    asked, reply = found.split() if found else ([], [])
    if not (found and reply):
        return fields
    text, calls = answer_of(reply)
    if log["output"] is None and log["success"] and log["request"] is None:
        fields["previous_output"] = text or calls
    elif calls is None and (reply[-1].text or "").strip() != str(log["output"]).strip():
        return fields | {"prefill": True}
    return fields | {"input": found._replace(turns=asked).with_system(found.beside).turns}
