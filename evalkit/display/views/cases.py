"""The cases behind a difference: both outputs, the words that changed, and the reasons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.groups import SETUP, grouped
from evalkit.analysis.measures import Measure
from evalkit.analysis.pairing import CHANGES, Change
from evalkit.core.values import is_missing
from evalkit.display.diff import Piece, word_diff
from evalkit.display.formats import quantity, unit_of
from evalkit.display.scores import compared_score
from evalkit.display.transcript import as_asked, clipped, transcript
from evalkit.display.views import detail, payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.prompts import prompt_diff
from evalkit.store.selection import Selection

Row = Mapping[Any, Any]

PAGE_SIZE = 5
_OUTPUT_LETTERS, _OTHER_LETTERS = 4000, 1500
_TONES = {"worse": "bad", "new_error": "bad", "error": "bad", "better": "better", "same": "plain"}


@dataclass(frozen=True)
class _Scored:
    """A whole row, with its own value of the metric in focus."""

    row: Row
    value: float | None
    passed: bool | None
    reason: str | None


def paired(comparison: Evidence, contrast: Contrast, change: Change | None, page: int) -> Payload:
    """A page of the cases that a candidate shares with the baseline, regressions first."""
    variant, metric, measure = contrast.side.label, contrast.metric, contrast.measure
    counts = comparison.case_counts(variant, metric)
    total = counts[change] if change else sum(counts.values())
    page = payload.page_within(page, total, PAGE_SIZE)
    found = comparison.cases(variant, metric, change, PAGE_SIZE, page * PAGE_SIZE)
    scored = _load(comparison.rows, [*found["baseline_id"], *found["id"]], measure)
    # The pair of outputs on show has one value of each column that varies within a side.
    mixed = [name for name in SETUP if len(grouped(contrast.side.cells, [name])) > 1]
    groups = [
        {"value": name, "label": _words(measure)[name].capitalize(), "count": counts[name]}
        for name in CHANGES
        if counts[name] or name in (change, "worse", "better")
    ]
    return {
        "labels": [comparison.baseline, variant],
        "changes": [{"value": None, "label": "All", "count": sum(counts.values())}, *groups],
        "prompts": prompt_diff(comparison.rows.store, comparison.pairing.sides[0], contrast.side),
        "cases": [_pair(case, scored, measure, mixed) for case in found.to_dict("records")],
        "total": total,
        "page": page,
        "size": PAGE_SIZE,
    }


def alone(rows: Selection, label: str, measure: Measure, page: int) -> Payload:
    """A page of one variant's rows, the worst first, where there is nothing to pair them with."""
    measured = f"from rows where {measure.value} is not null or {measure.error}"
    measuring = rows.with_columns(*measure.columns)
    total = measuring.query(f"select count(*) {measured}")[0][0].as_py()
    page = payload.page_within(page, total, PAGE_SIZE)
    # Errors come last: they have no score, and many would bury the rows that do.
    ids = measuring.query(f"""select id {measured}
        order by {measure.value} {"asc" if measure.higher_is_better else "desc"} nulls last, id
        limit {PAGE_SIZE} offset {page * PAGE_SIZE}""")["id"].to_pylist()
    scored = _load(rows, ids, measure)

    def card(one: _Scored) -> Payload:
        side = _side(one, measure, []) | {"pieces": [Piece(_output(one), False)]}
        return _question(one.row) | {"new": side}

    return {
        "labels": [None, label],
        "note": f"Its own {'results' if has_cases(rows) else 'calls'}, the worst first",
        "prompts": [],
        "cases": [card(scored[row_id]) for row_id in ids],
        "total": total,
        "page": page,
        "size": PAGE_SIZE,
    }


def _load(rows: Selection, ids: Sequence[str], measure: Measure) -> dict[str, _Scored]:
    whole = detail.load(rows, ids)
    sql = f"""select id, {measure.value} as value, {measure.passed or "null"} as passed,
        coalesce(error, {measure.reason}) as reason from rows"""
    scores = rows.matching({"id": list(ids)}).with_columns(*measure.columns).query(sql)
    return {
        one["id"]: _Scored(whole[one["id"]], one["value"], one["passed"], one["reason"])
        for one in scores.to_pylist()
    }


def _pair(case: Row, scored: Mapping[str, _Scored], measure: Measure, mixed: list[str]) -> Payload:
    old, new = scored[case["baseline_id"]], scored[case["id"]]
    diff = word_diff(_output(old), _output(new))
    means = (case["baseline_value"], case["value"])
    averaged = means != (old.value, new.value) and not any(map(is_missing, means))
    before, after = (quantity(mean, unit_of(measure.name, measure.scale.kind)) for mean in means)
    return _question(new.row) | {
        "change": _words(measure)[case["change"]],
        "tone": _TONES[case["change"]] if measure.label is None else "plain",
        "means": f"mean of its results: {before} → {after}" if averaged else "",
        "old": _side(old, measure, mixed) | {"pieces": diff.old},
        "new": _side(new, measure, mixed) | {"pieces": diff.new},
    }


def _question(row: Row) -> Payload:
    return {
        "scenario": clipped(row.get("scenario") or row["id"], 300),
        "input": clipped(as_asked(row["input"]), _OTHER_LETTERS),
        "expected": clipped(row.get("expected"), _OTHER_LETTERS),
    }


def _output(one: _Scored) -> str:
    return clipped(one.row["output"], _OUTPUT_LETTERS)


def _side(one: _Scored, measure: Measure, mixed: Sequence[str]) -> Payload:
    turns = transcript(one.row)
    replies = [turn for turn in turns if turn.role == "assistant"]
    more_to_see = len(replies) > 1 or any(turn.tool_calls for turn in replies)
    return {
        "score": payload.pill(compared_score(measure, one.value, one.passed)),
        "from": " · ".join(str(one.row[name]) for name in mixed if one.row[name] is not None),
        "reason": clipped(one.reason, _OTHER_LETTERS),
        "failed": one.value is None,
        "turns": payload.turns(turns, _OUTPUT_LETTERS) if more_to_see else [],
    }


def _words(measure: Measure) -> dict[str, str]:
    """The name of each change. To gain or lose a label is neither better nor worse."""
    words: dict[str, str] = {change: change for change in CHANGES}
    return words if measure.label is None else words | {"worse": "lost it", "better": "gained it"}
