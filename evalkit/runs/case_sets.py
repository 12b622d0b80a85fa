"""Changing a case set: what counts as a duplicate, and whose answer a case keeps."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from evalkit.core.case import (
    CASE_SET,
    CASE_SET_VERSION,
    CONTENT_FIELDS,
    SOURCE_FIELDS,
    TIMES_ASKED,
    Case,
    case_name,
    lasting_metadata,
)
from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.core.files import paths_as_files, to_inline, with_files
from evalkit.core.message import read_messages, to_input
from evalkit.core.stamps import EPOCH, now
from evalkit.core.values import Row, is_missing, plain, to_json
from evalkit.importers.cases import as_cases
from evalkit.runs.replay import cases_of_rows
from evalkit.store.case_sets import CaseLog, KeptCase, changing
from evalkit.store.labels import corrected_answers
from evalkit.store.selection import Selection
from evalkit.store.store import Store

FIELDS = ("scenario", *CONTENT_FIELDS, "tags", "metadata")
ANSWERS = ("expected", "expected_tool_calls")
_OLD_ANSWER = "previous_output"


@dataclass(frozen=True)
class Offer:
    """A case that is to be added.

    Attributes:
        fields: As they are stored.
        source: The table and id of the row that it came from.
        from_set: The set that it was read from.
        is_named: Whether its name was given, and not made from its content.
        is_row: Whether it is straight from a dataset, whose answers may be out of date.
        corrected_at: When a person gave its answer in a label.
    """

    fields: Row
    source: tuple[str, str] | None
    from_set: str | None
    is_named: bool
    is_row: bool = False
    corrected_at: datetime | None = None


def offers_of_cases(cases: Iterable[Case]) -> list[Offer]:
    """Cases from a file, a frame or a list."""
    offers = []
    for case in cases:
        from_set = case.metadata.get(CASE_SET) if CASE_SET_VERSION in case.metadata else None
        table, row_id = (from_set and case.metadata.get(name) for name in SOURCE_FIELDS)
        source = (str(table), str(row_id)) if table and row_id else None
        is_named = case.scenario != case_name(case.version)
        offers.append(Offer(_stored(case), source, from_set, is_named))
    return offers


def offers_of_rows(rows: Selection) -> list[Offer]:
    """A case for each row, with any answer that a person has corrected."""
    records, corrected = cases_of_rows(rows), corrected_answers(rows)
    if not records:
        raise InputError("This dataset has no rows, so there are no cases to add.")
    offers = []
    for row_id, case in zip(records, as_cases(records.values()), strict=True):
        fields, (answer, when) = _stored(case), corrected.get(row_id, (None, None))
        fields |= {} if when is None else {"expected": answer}
        offers.append(Offer(fields, (rows.stored_table, row_id), None, True, True, when))
    return offers


def _stored(case: Case) -> Row:
    fields = {name: getattr(case, name) for name in FIELDS}
    if CASE_SET_VERSION in case.metadata:
        ours = (CASE_SET, CASE_SET_VERSION, *SOURCE_FIELDS)
        fields["metadata"] = {k: v for k, v in case.metadata.items() if k not in ours}
    return dict(
        plain(fields | {name: paths_as_files(fields[name]) for name in ("input", "context")})
    )


def add(store: Store, name: str, offers: Sequence[Offer], expected: Any = None) -> None:
    """Add what a set lacks, as one version.

    Args:
        store: The workspace.
        name: The set, which need not exist.
        offers: The cases.
        expected: An answer for all of them, which takes the place of any other.
    """
    with changing(store, name, create=True) as log:
        kept = log.cases()
        index, groups, answered = _Index(name, kept), defaultdict(list), _answered_at(log)
        for offer in offers:
            key = index.key_for(offer)
            is_outdated = key in kept and (offer.corrected_at or EPOCH) <= answered.get(key, EPOCH)
            groups[key].append(replace(offer, corrected_at=None) if is_outdated else offer)
        entries = {key: _entry(name, kept.get(key), same, expected) for key, same in groups.items()}
        log.append({key: entry for key, entry in entries.items() if entry})


def _answered_at(log: CaseLog) -> dict[str, datetime]:
    """When a person last gave each case its answer, in a label or by an edit."""
    times = {}
    for change in log.changes:
        for key, entry in change.cases.items():
            if "corrected_at" in entry:
                times[key] = datetime.fromisoformat(entry["corrected_at"])
            elif "expected" in entry.get("edit", ()):
                times[key] = EPOCH + timedelta(microseconds=change.time)
    return times


class _Index:
    """Finds the case of which an offer is a duplicate. Cases are known by every past state too."""

    def __init__(self, name: str, kept: Mapping[str, KeptCase]) -> None:
        self._name = name
        self._by_name = {case.name: key for key, case in kept.items()}
        self._keys: dict[tuple[str, ...], str] = {}
        self._states: dict[str, list[Row]] = defaultdict(list)
        self._offered: set[str] = set()
        for key, case in kept.items():
            for state in (*case.states, case.fields):
                self._enter(key, state)

    def key_for(self, offer: Offer) -> str:
        """The key of its case, which is a new one if there is none."""
        fields = offer.fields
        key = self._find(offer) or _digest(
            [question_digest(fields), fields["scenario"], _own(fields)]
        )
        if key not in self._offered:
            self._enter(key, fields)
        self._offered.add(key)
        return key

    def _enter(self, key: str, fields: Row) -> None:
        asked = question_digest(fields)
        self._states[key].append(fields)
        for place in (("any",), ("name", fields["scenario"]), ("metadata", _own(fields))):
            self._keys.setdefault((asked, *place), key)

    def _find(self, offer: Offer) -> str | None:
        fields, asked = offer.fields, question_digest(offer.fields)
        if offer.from_set == self._name and fields["scenario"] in self._by_name:
            return self._by_name[fields["scenario"]]
        key = self._keys.get((asked, "name", fields["scenario"]))
        if key and (offer.is_row or any(_agree(fields, state) for state in self._states[key])):
            return key
        # A case's own fields may be part of the question, as a template's variables are.
        own = _own(fields)
        places = [("metadata", own), ("metadata", "") if own else ("any",)]
        found, loosely = (self._keys.get((asked, *place)) for place in places)
        if loosely and not found and (not own or _is_from_log(self._states[loosely][0])):
            found = loosely
        if found is None or offer.corrected_at or fields["expected"] is None:
            return found
        # Two answers to one question are two cases, unless the second is plainly a correction.
        answers = [state["expected"] for state in self._states[found]]
        differs = answers[-1] is not None and not any(
            is_same(fields["expected"], x) for x in answers
        )
        return None if differs and (offer.is_named or found in self._offered) else found


def question_digest(fields: Row) -> str:
    """A digest of what a case asks. A lone message of the user's asks what its text does."""
    if (asked := fields["input"]) is None:
        asked = [None, lasting_metadata(fields["metadata"])]
    elif isinstance(text := to_input(read_messages(asked)), str):
        asked = text
    return _digest([asked, fields["context"], fields["goal"], fields["metadata"].get("prefill")])


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are equal as JSON, in which True is not 1, and a file is its base64."""
    first, second = to_json(one, sort_keys=True), to_json(other, sort_keys=True)
    return first == second or to_inline(first) == to_inline(second)


def _digest(value: Any) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:24]


def _is_from_log(fields: Row) -> bool:
    return _OLD_ANSWER in fields["metadata"] or "previous_model" in fields["metadata"]


def _own(fields: Row) -> str:
    """A digest of a case's own fields; empty if it has none. A log's say only who asked."""
    own = lasting_metadata(fields["metadata"])
    return _digest(own) if own and not _is_from_log(fields) else ""


def _agree(one: Row, other: Row) -> bool:
    theirs = other["metadata"]
    return all(theirs.get(k, v) == v for k, v in lasting_metadata(one["metadata"]).items())


def _entry(name: str, case: KeptCase | None, offers: Sequence[Offer], expected: Any) -> Row:
    """What some offers of one case change. Only a new correction puts back an earlier value."""
    start = case.states[-1] if case else offers[0].fields
    wanted = dict(start)
    for offer in sorted(offers, key=lambda offer: offer.corrected_at or EPOCH):
        given = {field: x for field, x in offer.fields.items() if x is not None}
        del given["scenario"]
        if offer.from_set != name:
            given = {field: given[field] for field in ANSWERS if field in given}
            given["tags"] = list(dict.fromkeys([*wanted["tags"], *offer.fields["tags"]]))
            if offer.is_row:
                stale = ANSWERS[1:] if offer.corrected_at else ANSWERS
                given |= {field: wanted[field] for field in stale if wanted[field] is not None}
            elif not _is_from_log(offer.fields):
                given["metadata"] = offer.fields["metadata"] | wanted["metadata"]
        wanted |= given
    when = max((offer.corrected_at for offer in offers if offer.corrected_at), default=None)
    when, answer = (when, wanted["expected"]) if expected is None else (now(), plain(expected))
    forced, dated = ({"expected": answer}, {"corrected_at": when.isoformat()}) if when else ({}, {})
    sources = dict.fromkeys(offer.source for offer in offers if offer.source)
    if case is None:
        return {"add": wanted | forced, "sources": list(sources)} | dated
    edit = {f: x for f, x in wanted.items() if all(_differs(f, x, old[f]) for old in case.states)}
    edit = {field: x for field, x in (edit | forced).items() if not is_same(x, start[field])}
    entry: Row = {"edit": edit, "sources": [each for each in sources if each not in case.sources]}
    entry |= dated if "expected" in edit else {}
    return {part: content for part, content in entry.items() if content}


def _differs(field: str, one: Any, other: Any) -> bool:
    if field == "metadata":
        one, other = lasting_metadata(one), lasting_metadata(other)
    return not is_same(one, other)


def edit(store: Store, name: str, scenario: str, changes: Mapping[str, Any]) -> None:
    """Change some fields of a case, as one version. None clears one."""
    if not changes:
        raise InputError('Say what to change, as in edit(scenario, expected="30 days").')
    with changing(store, name) as log:
        kept = log.cases()
        [key] = _keys(name, kept, [scenario])
        old = kept[key].fields
        metadata = old["metadata"] | {k: v for k, v in changes.items() if k not in FIELDS}
        record = old | {"metadata": {k: v for k, v in metadata.items() if not is_missing(v)}}
        [case] = as_cases([record | {k: v for k, v in changes.items() if k in FIELDS}])
        edited = {field: x for field, x in _stored(case).items() if not is_same(x, old[field])}
        log.append({key: {"edit": edited}} if edited else {})


def remove(store: Store, name: str, scenarios: Iterable[str]) -> None:
    """Leave some cases out from a new version on."""
    with changing(store, name) as log:
        log.append({key: {"remove": True} for key in _keys(name, log.cases(), scenarios)})


def _keys(name: str, kept: Mapping[str, KeptCase], scenarios: Iterable[str]) -> Iterator[str]:
    keys = {case.name: key for key, case in kept.items()}
    for scenario in map(str, scenarios):
        if scenario not in keys:
            raise NotFoundError(f"{name!r} has no case {scenario!r}. {suggest(scenario, keys)}")
        yield keys[scenario]


def record_of(case: KeptCase, name: str, version: int) -> Row:
    """A case as `run` takes it. Its metadata tells its results which version they ran."""
    record = dict(with_files(case.fields))
    if asked := sum(table == "logs" for table, _ in case.sources):
        record["metadata"][TIMES_ASKED] = max(asked, record["metadata"].get(TIMES_ASKED, 0))
    record["metadata"] |= {CASE_SET: name, CASE_SET_VERSION: version}
    return record


def differences(old: Mapping[str, KeptCase], new: Mapping[str, KeptCase]) -> Iterator[Row]:
    """A row for each case that was added or removed, and for each field that was edited."""
    for key, case in {**old, **new}.items():
        before, after = (_flat(side[key]) if key in side else {} for side in (old, new))
        change = "edited" if before and after else "added" if after else "removed"
        edited = [name for name in before | after if not is_same(before.get(name), after.get(name))]
        for name in edited if change == "edited" else ["input"]:
            values = {"before": before.get(name), "after": after.get(name)}
            yield {"scenario": case.name, "change": change, "field": name, **with_files(values)}


def _flat(case: KeptCase) -> Row:
    fields = case.fields
    return {**fields.pop("metadata"), **fields}
