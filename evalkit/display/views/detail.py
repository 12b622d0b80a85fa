"""One log or result in full."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.core.errors import NotFoundError
from evalkit.display.formats import shown, unit_of
from evalkit.display.scores import stored_score
from evalkit.display.transcript import clipped, transcript
from evalkit.display.views import payload, table
from evalkit.display.views.filters import label_of
from evalkit.display.views.payload import Payload
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection

Row = dict[str, Any]

_CONVERSATION_LETTERS, _TEXT_LETTERS, _VALUE_LETTERS = 40_000, 6000, 400
_MOST_ENTRIES = 60
_REFERENCES = ("error", "expected", "expected_tool_calls", "goal", "context", "retrieved")
_BODIES = ("request", "response")
_SHOWN_ELSEWHERE = ("input", "output", "messages", "tool_calls", "metadata", "feedback")


def load(rows: Selection, ids: Sequence[str]) -> dict[str, Row]:
    """Whole rows by id, whether or not they still pass the filter or are still current."""
    wanted = rows.everything().matching({"id": list(ids)})
    found = {row["id"]: row for row in decode(wanted.page(limit=len(ids)))}
    if gone := set(ids) - found.keys():
        raise NotFoundError(f"The row {min(gone)!r} has been deleted. Press Refresh.")
    return found


def reading(row: Mapping[str, Any]) -> Payload:
    """What was said, and what is known of the right answer. Nothing here tells how it scored."""
    return {
        "id": row["id"],
        "turns": payload.turns(transcript(row), _CONVERSATION_LETTERS),
        "references": [
            {"role": name.replace("_", " "), "text": clipped(row[name], _TEXT_LETTERS)}
            for name in _REFERENCES
            if row.get(name) is not None
        ],
    }


def detail(rows: Selection, row_id: str) -> Payload:
    """A row's conversation, metrics, metadata and other columns."""
    row = load(rows, [row_id])[row_id]
    measured = table.measurements(rows, [row_id])[row_id]
    metadata = row["metadata"] or {}
    entries = metadata.items() if isinstance(metadata, dict) else [("metadata", metadata)]
    return reading(row) | {
        "title": clipped(row.get("scenario") or row["model"] or row_id, _VALUE_LETTERS),
        "feedback": row["feedback"],
        "scores": [
            payload.pill(stored_score(row, name, one))
            | {"name": name, "reason": clipped(one["error"] or one["reason"], _TEXT_LETTERS // 4)}
            for name, one in sorted(measured.items())[:_MOST_ENTRIES]
        ],
        "metadata": [
            [clipped(key, _VALUE_LETTERS), clipped(value, _VALUE_LETTERS)]
            for key, value in list(entries)[:_MOST_ENTRIES]
        ],
        "facts": [
            [
                label_of(rows, name).partition(" (")[0],
                clipped(_fact(name, row[name]), _VALUE_LETTERS),
            ]
            for name in rows.stored.shown
            if row[name] not in (None, [], {})
            and name not in (*_SHOWN_ELSEWHERE, *_REFERENCES, *_BODIES)
        ],
        "bodies": [
            [f"Raw {name}", clipped(row[name], _TEXT_LETTERS)] for name in _BODIES if row.get(name)
        ],
    }


def _fact(name: str, value: Any) -> str:
    if name == "success":
        return "success" if value else "error"
    if name == "tags":
        return ", ".join(map(str, value))
    return shown(value, unit_of(name)) + (" UTC" if name == "created_at" else "")
