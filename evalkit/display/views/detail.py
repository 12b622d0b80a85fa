"""One row in full: its conversation, its steps, its scores and its other columns."""

import mimetypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalkit.analysis.columns import struct
from evalkit.analysis.measures import Measure, measures_of, with_measures
from evalkit.core.errors import InputError, NotFoundError
from evalkit.core.files import File
from evalkit.core.message import Link, Message, mark_files
from evalkit.core.values import Row
from evalkit.display.formats import MISSING, quantity, shown, unit_of
from evalkit.display.transcript import (
    ShownFiles,
    as_turn,
    clipped,
    transcript,
    turn_record,
    turn_records,
)
from evalkit.display.views.filters import label_of
from evalkit.display.views.payload import Payload
from evalkit.display.views.steps import step_trees
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection
from evalkit.store.views import field

_TEXT_LETTERS, _VALUE_LETTERS, _MOST_ENTRIES = 6000, 400, 60
_MOST_FILE_BYTES = 32 << 20
_REFERENCES = ("error", "expected", "expected_tool_calls", "goal", "context", "retrieved")
_BODIES = ("request", "response")
_SHOWN_ELSEWHERE = ("input", "output", "messages", "tool_calls", "metadata", "feedback")


class ShownScore(NamedTuple):
    """One row's value of a metric.

    Attributes:
        text: What to show.
        passed: Whether it passed, if anything says.
        error: Whether it is an error, as a summary counts them.
        value: The number or the label.
        reason: The evaluator's reason, or the error.
        stored: Whether anything tried to score the row.
    """

    text: str = MISSING
    passed: bool | None = None
    error: bool = False
    value: float | str | None = None
    reason: str | None = None
    stored: bool = True

    @classmethod
    def of(cls, measure: Measure, value: Any, passed: bool | None = None) -> "ShownScore":
        """A value in words. None is an error."""
        if value is None:
            return cls("error", error=True)
        if measure.label is not None:
            return cls(measure.label if value else f"not {measure.label}", value=value)
        if measure.scale.kind == "pass_fail":
            passed = value == measure.higher_is_better if passed is None else passed
            return cls("pass" if passed else "fail", passed, value=value)
        text = value if isinstance(value, str) else quantity(value, unit_of(measure.name))
        return cls(clipped(text, _VALUE_LETTERS // 2), passed, value=value)

    def pill(self) -> Payload:
        """Its text and its tone."""
        tones = {True: "good", False: "bad", None: None}
        return {"text": self.text, "tone": "bad" if self.error else tones[self.passed]}


@dataclass(frozen=True)
class Scoring:
    """Reads rows' scores with the SQL that summaries use, so that the two never disagree."""

    measures: Sequence[Measure]

    @classmethod
    def of(cls, rows: Selection, metrics: Iterable[str]) -> "Scoring":
        """The way to read some of the stored metrics of these rows."""
        return cls([m for name in metrics for m in measures_of(rows, name, every_failure=True)])

    def joined(self, rows: Selection) -> Selection:
        """The rows, with what `select` reads."""
        stored = (field(measure.name, "created_at") for measure in self.measures)
        return with_measures(rows, *self.measures).with_columns(*stored)

    def select(self, *, reasons: bool = True) -> list[str]:
        """The items of a select list from which `scores` can read."""
        return [
            struct(
                {"value": m.value, "passed": m.passed or "null", "error": m.error}
                | {"reason": m.reason if reasons else "null"}
                | {"stored": f"{field(m.name, 'created_at')} is not null"}
            )
            + f' as "score {index}:"'
            for index, m in enumerate(self.measures)
        ]

    def scores(self, row: Row) -> dict[str, ShownScore]:
        """A row's score on each metric."""
        found: dict[str, ShownScore] = {}
        for index, measure in enumerate(self.measures):
            part = row[f"score {index}:"]
            if part["error"] or part["value"] is not None:
                score = ShownScore.of(measure, part["value"], part["passed"])
            elif measure.name not in found:  # Another evaluator of this name may have scored it.
                score = ShownScore()
            else:
                continue
            reason = part["reason"] or ("The call failed." if part["error"] else None)
            found[measure.name] = score._replace(reason=reason, stored=part["stored"])
        return found


def load(rows: Selection, ids: Sequence[str], more: Sequence[str] = ()) -> dict[str, Row]:
    """Whole rows by id, whether or not they still pass the filter or are still current."""
    wanted = rows.everything().with_columns(*rows.declared).matching({"id": list(ids)})
    found = {row["id"]: row for row in decode(wanted.page(limit=len(ids), more=more))}
    if gone := set(ids) - found.keys():
        raise NotFoundError(f"The row {min(gone)!r} has been deleted. Press Refresh.")
    # The step of a call leaves what was asked to the call's log.
    calls = {x["log_id"]: x for x in found.values() if x.get("log_id") and x["input"] is None}
    if calls:
        logs = Selection(rows.store, "logs").matching({"id": list(calls)})
        for log in decode(logs.page(limit=len(calls))):
            calls[log["id"]]["input"] = log["input"]
    return found


def reading(row: Row, files: ShownFiles, letters: int = 40_000, longest: int = 40_000) -> Payload:
    """What was said, and what is known of the right answer. Nothing here tells how it scored.

    The conversation has about `letters` characters, and no one text has more than `longest`.
    """
    references = [
        as_turn(name.replace("_", " "), row[name])
        for name in _REFERENCES
        if row.get(name) is not None
    ]
    # A case's other fields are kept in its metadata, and a file among them is part of its question.
    attached: list[File | Link] = []
    mark_files(row.get("metadata"), attached)
    if attached:
        references.append(Message("files", tuple(attached)))
    limit = min(longest, _TEXT_LETTERS)
    return {
        "id": row["id"],
        "turns": turn_records(transcript(row), letters, files, longest),
        "references": [turn_record(turn, limit, files) for turn in references],
    }


def scored(row: Row, scores: dict[str, ShownScore]) -> Payload:
    """A row's title, scores and metadata."""
    metadata = row["metadata"] or {}
    entries = metadata.items() if isinstance(metadata, dict) else [("metadata", metadata)]
    name = row.get("scenario") or row.get("name") or row.get("model") or row["id"]
    return {
        "title": clipped(name, _VALUE_LETTERS),
        "scores": [
            score.pill() | {"name": name, "reason": clipped(score.reason, _TEXT_LETTERS // 4)}
            for name, score in scores.items()
            if score.stored
        ][:_MOST_ENTRIES],
        "metadata": [
            [clipped(key, _VALUE_LETTERS), clipped(value, _VALUE_LETTERS)]
            for key, value in list(entries)[:_MOST_ENTRIES]
        ],
    }


def facts(rows: Selection, row: Row, names: Iterable[str]) -> list[list[str]]:
    """Those of some columns in which a row has a value, each with its name on screen."""

    def text(name: str, value: Any) -> str:
        if name == "success":
            return "success" if value else "error"
        if name == "tags":
            return ", ".join(map(str, value))
        return shown(value, unit_of(name)) + (" UTC" if name == "created_at" else "")

    return [
        [label_of(rows, name).partition(" (")[0], clipped(text(name, row[name]), _VALUE_LETTERS)]
        for name in names
        if row.get(name) not in (None, [], {})
    ]


def detail(rows: Selection, row_id: str, scoring: Scoring, files: ShownFiles) -> Payload:
    """All that is known of a row."""
    row = load(scoring.joined(rows), [row_id], scoring.select())[row_id]
    elsewhere = (*_SHOWN_ELSEWHERE, *_REFERENCES, *_BODIES)
    bodies = (name for name in _BODIES if row.get(name))
    return {
        **reading(row, files),
        **scored(row, scoring.scores(row)),
        "steps": step_trees(rows, [row], files).get(row_id, []),
        **({"feedback": row["feedback"]} if "feedback" in row else {}),
        "facts": facts(rows, row, (name for name in rows.stored.shown if name not in elsewhere)),
        "bodies": [[f"Raw {name}", clipped(row[name], _TEXT_LETTERS)] for name in bodies],
    }


def file_content(file: File) -> Payload:
    """A file's bytes, and a name under which to download it."""
    text = file.base64()
    if len(text) > _MOST_FILE_BYTES * 4 // 3:
        raise InputError(f"It is too large to show: the limit is {_MOST_FILE_BYTES >> 20} MiB.")
    ending = mimetypes.guess_extension(file.media_type) or ""
    return {"base64": text, "name": f"{file.sha256[:12]}{ending}"}
