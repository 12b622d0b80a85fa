"""Grouping failures by what was recorded of them, or by a judge's line on each."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evalkit.analysis import topic_texts
from evalkit.analysis.compare import Evidence
from evalkit.analysis.drift import measures_or_errors, quality_metrics
from evalkit.analysis.label_weights import LabelWeights
from evalkit.analysis.measures import ERROR_RATE, Measure, cut_off, with_measures
from evalkit.analysis.pairing import REGRESSIONS
from evalkit.analysis.row_groups import (
    EXAMPLES,
    Embedded,
    LineWriter,
    Request,
    RowGroup,
    RowGroups,
    shares,
)
from evalkit.analysis.units import independent_unit
from evalkit.core.errors import EvalkitError, InputError, whole_number
from evalkit.core.message import ToolResult, read_messages
from evalkit.core.values import Row, to_text
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import LocalCaller
from evalkit.models.embeddings import Embed, Embedder, embedder_for
from evalkit.models.model import Model, as_model
from evalkit.stats.clustering import find_centres, normalized
from evalkit.store import schema
from evalkit.store.encoding import decode
from evalkit.store.filters import Expression, Match
from evalkit.store.labels import row_digest
from evalkit.store.selection import Selection
from evalkit.store.sql import literal
from evalkit.store.topics import claim_name

JUDGED_SAMPLE, SAMPLE = 200, 10_000
ANY_FAILURE = "an error, a thumb down or a failed metric"
_SAME_MODE = 0.7  # The cosine above which two groups say the same thing.
_LINE_LETTERS, _NAME_LETTERS, _SHOWN_LETTERS = 400, 100, 40_000
_SHOWN = ("input", "context", "messages", "tool_calls", "output", "expected", "error")
_ERROR_CLASS = re.compile(r"^[\w.]*(?:Error|Exception|Timeout)\b")
_STATUS = re.compile(r"(?i)(?:^|http|status|code)\W{0,3}([45]\d\d)\b")
# "Error: no such file" and "Error running it", but not "Errors: 0", "Error: none" or "Error rate".
_REPORTS_ERROR = re.compile(
    r"(?i)\s*error\b(?!\W*(code\W*)?(0|none|null|false)\b)"
    r"(?! *-?(free|rates?|counts?|logs?|levels?|budgets?|bars?)\b)"
)
_MEANINGS = {"thumbs_up": "a thumb down", "feedback": "a thumb down", ERROR_RATE: "an error"}
_ASKING = """\
This work of an AI system was marked as a failure. Say in one short sentence what went wrong. \
Describe the kind of mistake, in words that would fit other cases of it, and leave out this case's \
names, numbers and subject. If you can see no mistake, say so. Reply with that sentence alone."""


@dataclass(frozen=True)
class Failures:
    """The rows that failed, and how to read why.

    Attributes:
        rows: The rows, with the columns that `reason` reads.
        reason: SQL for what the evaluators said.
        meaning: What counts as a failure, in words.
        queued: How a queue chose the rows, if its labels say which failed.
    """

    rows: Selection
    reason: str
    meaning: str
    queued: LabelWeights | None = None


class _Account(NamedTuple):
    """What is known of one failure. Only those with the same `kind` can share a mode."""

    source: str
    kind: str
    text: str
    asked: str = ""  # The question, whose subject a reason tends to repeat.


def failure_measures(rows: Selection, metric: str | None) -> list[Measure]:
    """The measures on which a row may fail: a metric's, or by default all that can say so."""
    if metric is not None:
        return measures_or_errors(rows, metric)
    names = quality_metrics(rows)
    return [m for name in names for m in measures_or_errors(rows, name) if m.scale.kind != "label"]


def fails(measure: Measure, is_named: bool) -> str:
    """SQL, never NULL, for whether a row fails on a measure.

    A score with no threshold fails in the worse half of its scale, if it was asked for by name.
    """
    scale, passed = measure.scale, measure.passed or "null"
    if is_named and scale.bounded:
        side = ">=" if measure.higher_is_better else "<="
        passed = f"coalesce({passed}, {measure.value} {side} {(scale.low + scale.high) / 2})"
    return f"coalesce({measure.error} or not {passed}, false)"


def failures_of(rows: Selection, metric: str | None) -> Failures:
    """The rows that failed a metric or, without one, anything."""
    measures = failure_measures(rows, metric)
    first = measures[0]
    if metric is not None and not first.scale.bounded:
        judged = f"select 1 from rows where {first.passed or 'null'} is not null limit 1"
        if first.scale.kind == "label" or not len(with_measures(rows, first).query(judged)):
            raise InputError(
                f"Nothing says which values of {metric!r} are failures. Keep those rows with "
                "where(), and name a metric that passes or fails, or none."
            )
    tests = [fails(measure, metric is not None) for measure in measures]
    reasons = (f"if({test}, {m.reason}, null)" for test, m in zip(tests, measures, strict=True))
    meaning = ANY_FAILURE
    if metric is not None:
        meaning = _MEANINGS.get(first.name, f"an error, or a failure of {metric}")
        if first.scale.kind == "bounded" and not first.volunteered:
            meaning += " (without a threshold, the worse half of its scale)"
    failing = with_measures(rows, *measures).narrow(Expression(" or ".join(tests)))
    queued = None if metric is None else LabelWeights.of(rows, metric)
    return Failures(failing, f"concat_ws(' ', {', '.join(reasons)})", meaning, queued)


def regressions_of(evidence: Evidence, metric: str | None, variant: Any) -> Failures:
    """For each case that got worse, the candidate's result that shows it."""
    contrasts = [c for c in evidence.select(variant, metric) if c.measure.label is None]
    if not any(contrast.paired for contrast in contrasts):
        raise InputError(
            "Only a paired comparison has cases that regressed. Use dataset.failure_modes() on "
            "the rows of one variant."
        )
    cases = evidence.cases(variant, metric, REGRESSIONS)
    # A case that merely took longer or cost more has not failed, unless that is what was asked.
    measures = {c.metric: c.measure for c in contrasts if c.measure.passed}
    measures = measures or {c.metric: c.measure for c in contrasts}
    ids = {name: sorted(set(cases["id"][cases["metric"] == name])) for name in measures}
    reasons = (
        f"if(id in ({', '.join(map(literal, ids[name]))}), {measure.reason}, null)"
        for name, measure in measures.items()
        if ids[name]
    )
    worse = Match("id", sorted(set().union(*ids.values())), "the case regressed")
    rows = with_measures(evidence.rows.everything(), *measures.values()).narrow(worse)
    meaning = f"a case that got worse on {' or '.join(measures)}"
    return Failures(rows, f"concat_ws(' ', {', '.join([*reasons, 'null'])})", meaning)


def find_failure_modes(
    failures: Failures,
    caller: LocalCaller,
    judge: Model | str | None = None,
    embed: Embed = None,
    sample: int | None = None,
) -> RowGroups:
    """What `Dataset.failure_modes` does, which describes the arguments."""
    embedder, total = embedder_for(embed, caller), failures.rows.count()
    notes = [f"A failure is {failures.meaning}."]
    if not (records := _read(failures, judge is not None, sample)):
        return RowGroups([], total, notes, ["source"])
    if len(records) < total:
        notes.append(f"The counts and shares are of a random sample of the {total:,} failures.")
    accounts = list(map(_account, records))
    if judge is not None:
        lines, failure = LineWriter(_ASKING, as_model(judge), caller).write(_requests(records))
        if not any(lines):
            raise EvalkitError(f"The judge described none of the failures. {failure or ''}")
        if failure:
            notes.append(f"The judge failed on {lines.count(None):,} of them. {failure}")
        pairs = zip(lines, accounts, strict=True)
        accounts = [_Account("judge", "", line) if line else own for line, own in pairs]
    if any(account.source == "output" for account in accounts):
        notes.append("Failures with no reason are grouped by their output. A judge= can say more.")

    modes = _modes(accounts, [record["id"] for record in records], embedder)
    groups = np.zeros(len(records), int)
    for number, members in enumerate(modes):
        groups[members] = number
    found, taken = [], set[str]()
    units, weights = np.array([r["unit"] for r in records], "u8"), None
    if failures.queued:
        # A row that no queue chose stands for itself alone.
        digests = [row_digest(record["id"]) for record in records]
        weights = failures.queued.table["weight"].reindex(digests, fill_value=1.0).to_numpy()
    for number, numbers in shares(groups, units, weights).items():
        typical = accounts[modes[number][0]]
        name = claim_name(_name(typical), taken)
        texts = dict.fromkeys(accounts[place].text for place in modes[number])
        numbers |= {"examples": list(texts)[:EXAMPLES], "source": typical.source}
        ids = [records[place]["id"] for place in modes[number]]
        rows = Selection(failures.rows.store, failures.rows.table)
        own = rows.narrow(Match("id", ids, "the row is in one failure mode"))
        found.append(RowGroup(name, own, numbers))
    notes.append("A mode is what was seen of a failure, which need not be its cause.")
    return RowGroups(found, total, notes, ["source"])


def estimate_failure_modes(
    failures: Failures, caller: LocalCaller, judge: Model | str | None, sample: int | None
) -> CallEstimate:
    """The judge's calls that `find_failure_modes` would make."""
    if judge is None:
        return CallEstimate()
    writer = LineWriter(_ASKING, as_model(judge), caller)
    return writer.estimate(_requests(_read(failures, True, sample)))


def _read(failures: Failures, for_judge: bool, sample: int | None) -> list[Row]:
    """A random sample of the failures, each with its `reason` and its `steps`."""
    size = (JUDGED_SAMPLE if for_judge else SAMPLE) if sample is None else sample
    ids = failures.rows.shuffled_ids(whole_number("sample", size))
    rows, unit = independent_unit(failures.rows)
    rows, columns = rows.narrow(Match("id", ids)), rows.stored.columns
    wanted = _SHOWN if for_judge else ("input", "messages", "output", "error")
    texts = [name for name in wanted if name in columns]
    link = schema.STEP_LINKS.get(rows.stored_table, ("null", ""))
    status = "status_code" if "status_code" in columns else "null"
    select = f"""select id, {unit} as unit, {failures.reason} as reason, {link[0]} as link,
        {status} as status, {cut_off(rows)} as is_cut_off, {rows.stored.failed} as has_failed,
        {", ".join(texts)}, json_fields from rows"""
    found = {}
    for batch in rows.with_columns(*texts).batches(select, size=256):
        for record in decode(batch):
            record["tool_error"] = _tool_error(record.get("messages"))
            if not for_judge:  # Thousands of whole conversations might not fit in memory.
                record |= {"messages": None, "input": topic_texts.own_words(record["input"])}
            found[record["id"]] = record
    steps = _steps(rows, link[1], found, for_judge)
    return [
        found[key] | {"steps": steps.get(found[key]["link"], [])} for key in ids if key in found
    ]


def _steps(
    rows: Selection, link: str, records: Mapping[str, Row], for_judge: bool
) -> dict[str, list[Row]]:
    """Each trace's failed steps or, for a judge, all. A session's failed calls count as steps."""
    keys = sorted({record["link"] for record in records.values()} - {None})
    found: dict[str, list[Row]] = defaultdict(list)
    if not keys or (rows.table == "steps" and not for_judge):
        return found
    shown = ["kind", "input", "output"] * for_judge
    steps = Selection(rows.store, "steps").narrow(Match(link, keys)).with_columns(*shown)
    columns = ", ".join([f"{link} as link", "id", "parent_id", "name", "error", *shown])
    wanted = "true" if for_judge else "error is not null"
    queries = [(steps, f"select {columns} from rows where {wanted} order by created_at")]
    if rows.table == "sessions":
        calls = Selection(rows.store, "logs").narrow(Match("session_id", keys))
        columns = "session_id as link, id, null as parent_id, 'The model call' as name, error"
        queries.append((calls, f"select {columns} from rows where error is not null"))
    for source, sql in queries:
        for step in source.query(sql).to_pylist():
            found[step["link"]].append(step)
    return found


def _tool_error(messages: Any) -> tuple[str, str] | None:
    """The name and the result of the first tool in a conversation that reported an error."""
    names: dict[str | None, str] = {}
    for turn in read_messages(messages):
        names |= {call.id: call.name for call in turn.tool_calls}
        for result in turn.parts_of(ToolResult):
            if result.is_error or _REPORTS_ERROR.match(result.text):
                return result.name or names.get(result.call_id, "tool"), result.text
    return None


def _account(record: Row) -> _Account:
    """The most direct thing that was recorded of a failure."""
    failed = [step for step in record["steps"] if step["error"] is not None]
    passing_on = {step["parent_id"] for step in failed}  # Their error is that of a step within.
    origins = ((step["name"], step["error"]) for step in failed if step["id"] not in passing_on)
    if step := next(origins, record["tool_error"]):
        name, error = step
        return _Account("step", f"{name} {_kind(error)}", f"{name} failed: {_one_line(error)}")
    if record["has_failed"]:
        error = record.get("error") or f"The call failed with the status {record['status']}"
        return _Account("error", f"{record['status']} {_kind(error)}", _one_line(error))
    if record["is_cut_off"]:
        return _Account("cut off", "", "The answer was cut off")
    if reason := _one_line(record["reason"] or ""):
        return _Account("reason", _kind(reason), reason, topic_texts.own_words(record["input"]))
    output = topic_texts.own_words(record["output"], "assistant")
    return _Account("output", "text" if output else "none", _one_line(output))


def _kind(error: str) -> str:
    """An error's class and HTTP status, which embeddings would take for small differences."""
    found = (_ERROR_CLASS.search(error), _STATUS.search(error[:200]))
    return " ".join(match[match.lastindex or 0] for match in found if match)


def _one_line(text: str) -> str:
    return " ".join(topic_texts.clipped(text, _LINE_LETTERS).split())


def _name(account: _Account) -> str:
    text = account.text
    if account.source == "output":
        text = f"Outputs like: {text}" if text else "No output, and no reason"
    return text if len(text) <= _NAME_LETTERS else f"{text[: _NAME_LETTERS - 1]}…"


def _requests(records: Sequence[Row]) -> list[Request]:
    def shown(value: Any) -> Any:
        text = to_text(value) or ""
        return value if len(text) <= _SHOWN_LETTERS else topic_texts.clipped(text, _SHOWN_LETTERS)

    def material(record: Row) -> dict[str, Any]:
        parts = ("name", "kind", "input", "output", "error")
        steps = [{part: step[part] for part in parts if step.get(part)} for step in record["steps"]]
        known = {name: record.get(name) for name in _SHOWN}
        known |= {"steps": steps, "evaluation": record["reason"]}
        return {name: shown(value) for name, value in known.items() if value not in (None, "", [])}

    return [Request(material(record), [record["id"]]) for record in records]


def _modes(accounts: Sequence[_Account], ids: Sequence[str], embedder: Embedder) -> list[list[int]]:
    """The places of the failures of each mode, the most typical first."""
    kinds: dict[tuple[str, str], list[int]] = defaultdict(list)
    for place, account in enumerate(accounts):
        kinds[account.source, account.kind].append(place)
    modes = []
    for places in kinds.values():
        said = (topic_texts.without_subject(accounts[at].text, accounts[at].asked) for at in places)
        plain = list(map(topic_texts.without_numbers, said))
        general = topic_texts.without_fillings(dict.fromkeys(plain))
        texts = {ids[at]: general[text] or text for at, text in zip(places, plain, strict=True)}
        if len(set(texts.values())) == 1:
            modes.append(places)
            continue
        seen = Embedded.of(texts, embedder)
        centres = find_centres(seen.vectors, seen.counts, merge_above=_SAME_MODE)
        groups, vectors = centres.nearest(seen.vectors)[0][seen.places], seen.vectors[seen.places]
        for group in np.unique(groups):
            own = np.flatnonzero(groups == group)
            cosines = vectors[own] @ normalized(vectors[own].mean(axis=0, keepdims=True))[0]
            modes.append([places[at] for at in own[np.argsort(-cosines, kind="stable")]])
    return modes
