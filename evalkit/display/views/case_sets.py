"""The Cases view: read and correct case sets. And "Add to cases", for the views of rows."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from evalkit.core.case import TIMES_ASKED
from evalkit.core.errors import NotFoundError
from evalkit.core.files import PREFIX
from evalkit.core.values import to_json
from evalkit.display.formats import counted
from evalkit.display.transcript import as_turn, asked, readable, turn_record, turn_records
from evalkit.display.views.payload import Payload, options, page_within
from evalkit.display.views.scope import View, ViewScope
from evalkit.runs import case_sets
from evalkit.store.case_sets import CASE_SETS, CaseChange, CaseLog, KeptCase

_PAGE_SIZE, _LETTERS, _MOST_VERSIONS = 10, 6000, 100
_REFERENCES = ("context", "goal", "expected_tool_calls")


@dataclass(frozen=True)
class CasesState:
    """What the view shows.

    Attributes:
        name: The set; None for the first.
        version: An earlier version, which can only be read; None for the newest.
        search: A text that the cases hold.
        page: The list's page, from 0.
    """

    name: str | None = None
    version: int | None = None
    search: str = ""
    page: int = 0


def code(scope: ViewScope, state: CasesState) -> str:
    """Python for the set."""
    if (name := _name(scope, state)) is None:
        return "ws.cases"
    return f"kept = ws.cases[{name!r}]{f'.at({state.version})' if state.version else ''}\nkept.df()"


def listing(scope: ViewScope, state: CasesState) -> Payload | None:
    """A page of cases, and the sets and versions on offer. None if there is no set."""
    if (name := _name(scope, state)) is None:
        return None
    log, search = CaseLog.read(scope.store, name), state.search.strip().lower()
    cases = list(log.cases(state.version).values())
    found = [case for case in cases if not search or search in to_json(case.fields).lower()]
    page = page_within(state.page, len(found), _PAGE_SIZE)
    changes = sorted(log.changes, key=lambda change: -change.version)[:_MOST_VERSIONS]
    versions = [
        {"value": None if c.version == log.version else c.version, "label": _in_words(c)}
        for c in changes
    ]
    return {
        "names": {"options": options(scope.store.documents.all(CASE_SETS)), "chosen": name},
        "versions": {"options": versions, "chosen": state.version},
        "editable": state.version is None,
        "cases": [_card(scope, log, case) for case in found[page * _PAGE_SIZE :][:_PAGE_SIZE]],
        "all": len(cases),
        "unanswered": sum(case.fields["expected"] is None for case in cases),
        **{"page": page, "size": _PAGE_SIZE, "total": len(found)},
    }


def edit(
    scope: ViewScope,
    state: CasesState,
    scenario: str,
    expected: str | None = None,
    input: str | None = None,
) -> str:
    """Store what was typed for a case. None is for a box that was not touched."""
    name = str(state.name)
    changes: dict[str, Any] = {} if input is None else {"input": input}
    if expected is not None:
        cases = CaseLog.read(scope.store, name).cases().values()
        old = next((case.fields["expected"] for case in cases if case.name == scenario), None)
        changes["expected"] = _like(old, expected)
    case_sets.edit(scope.store, name, scenario, changes)
    return f"Saved. “{name}” is at version {CaseLog.read(scope.store, name).version}."


def remove(scope: ViewScope, state: CasesState, scenario: str) -> str:
    """Leave a case out from a new version on."""
    case_sets.remove(scope.store, str(state.name), [scenario])
    return f"Removed “{scenario}”. Earlier versions keep it."


def case_set_names(scope: ViewScope, state: object) -> list[str]:
    """The sets that a row could be added to."""
    return list(scope.store.documents.all(CASE_SETS))


def add_to_cases(scope: ViewScope, state: Any, row_id: str, name: str, expected: str) -> str:
    """Add a row of one of the views of rows to a set, with the answer that was typed, if any."""
    rows = scope.rows(state.source) if state.dataset is None else scope.saved(state.dataset)
    row = rows.everything().matching({"id": row_id})
    if not row.count():
        raise NotFoundError(f"The row {row_id!r} has been deleted. Press Refresh.")
    offers = case_sets.offers_of_rows(row)
    case_sets.add(scope.store, name, offers, _like(offers[0].fields["expected"], expected))
    log = CaseLog.read(scope.store, name)
    return f"“{name}” has it, among {counted(len(log.cases()), 'case')} at version {log.version}."


def _name(scope: ViewScope, state: CasesState) -> str | None:
    names = case_set_names(scope, state)
    return state.name if state.name in names else next(iter(names), None)


def _like(old: Any, typed: str) -> Any:
    """What was typed, as JSON if the answer that it replaces was shown as JSON."""
    if not isinstance(old, str | None):
        with suppress(ValueError, RecursionError):
            return json.loads(typed)
    return typed if typed.strip() else None


def _in_words(change: CaseChange) -> str:
    counts = [f"{count:,} {word}" for word, count in change.counts().items() if count]
    return f"{change.version}: {', '.join(counts) or 'no case changed'}"


def _card(scope: ViewScope, log: CaseLog, case: KeptCase) -> Payload:
    record = case_sets.record_of(case, log.name, log.version)
    given, own = record["input"], record["metadata"]
    shown = {name: record[name] for name in _REFERENCES}
    shown |= {"fields": case.fields["metadata"] if given is None else None}
    shown |= {"previous answer": own.get("previous_output")}
    notes = [f"from {table}" for table in dict.fromkeys(table for table, _ in case.sources)]
    notes += [f"asked {own[TIMES_ASKED]:,} times"] if own.get(TIMES_ASKED, 0) > 1 else []
    is_text = isinstance(given, str) and len(given) <= _LETTERS and not given.startswith(PREFIX)
    return {
        "scenario": case.name,
        "note": " · ".join([*notes, *record["tags"]]),
        "input": given if is_text else None,
        "turns": turn_records(asked(given), _LETTERS, scope.files),
        "references": [
            turn_record(as_turn(name.replace("_", " "), value), _LETTERS, scope.files)
            for name, value in shown.items()
            if value is not None
        ],
        "expected": readable(case.fields["expected"]),
    }


ROW_ACTIONS = (case_set_names, add_to_cases)
VIEW = View(CasesState, (listing, edit, remove), code)
