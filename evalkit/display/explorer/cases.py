"""The cases behind a difference: both outputs, the words that changed, and the reasons."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from evalkit.analysis.changes import Change
from evalkit.analysis.columns import has_cases
from evalkit.analysis.comparison import Comparison
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.grouping import SETUP, grouped
from evalkit.analysis.measures import Measure
from evalkit.analysis.sides import Side
from evalkit.core.values import is_missing
from evalkit.display.diff import word_diff
from evalkit.display.explorer import detail, payload
from evalkit.display.explorer.payload import Payload, clip
from evalkit.display.formats import quantity, unit_of
from evalkit.display.transcript import transcript
from evalkit.runs.record import PROMPT_VERSIONS
from evalkit.store.selection import Selection

Row = Mapping[Any, Any]

PAGE_SIZE = 5
_OUTPUT_LETTERS, _PROMPT_LETTERS, _OTHER_LETTERS = 4000, 12_000, 1500
_MOST_PROMPTS = 3
_CHANGES = {"worse": "Worse", "error": "Errors", "better": "Better", "same": "Same"}
_TONES = {"worse": "bad", "error": "bad", "better": "good", "same": "plain"}


def paired(comparison: Comparison, contrast: Contrast, change: str | None, page: int) -> Payload:
    """A page of the cases that a candidate shares with the baseline, regressions first."""
    variant, metric = contrast.side.label, contrast.metric
    counts = comparison.case_counts(variant, metric)
    wanted = cast(Change | None, change)
    total = counts[wanted] if wanted else sum(counts.values())
    page = _last_if_beyond(page, total)
    found = comparison.cases(variant, metric, wanted, PAGE_SIZE, page * PAGE_SIZE)
    rows = detail.load(comparison.rows, [*found["baseline_id"], *found["id"]])
    # Columns that vary within a side: the pair of outputs on show is from one of their values.
    mixed = [name for name in SETUP if len(grouped(contrast.side.cells, [name])) > 1]
    groups = [
        {"value": name, "label": label, "count": counts[cast(Change, name)]}
        for name, label in _CHANGES.items()
        if name in (change, "worse", "better") or counts[cast(Change, name)]
    ]
    return {
        "labels": [comparison.baseline, variant],
        "changes": [{"value": None, "label": "All", "count": sum(counts.values())}, *groups],
        "prompts": _prompt_diff(comparison.rows, comparison.pairing.sides[0], contrast.side),
        "cases": [_pair(case, rows, contrast.measure, mixed) for case in found.to_dict("records")],
        "total": total,
        "page": page,
        "size": PAGE_SIZE,
    }


def alone(rows: Selection, label: str, measure: Measure, page: int) -> Payload:
    """A page of one variant's rows, the worst first, where there is nothing to pair them with."""
    measured = f"from rows where {measure.value} is not null or {measure.error}"
    total = rows.query(f"select count(*) {measured}")[0][0].as_py()
    page = _last_if_beyond(page, total)
    found = rows.query(f"""select id, {measure.value} as score, {measure.reason} as reason {measured}
        order by score {"asc" if measure.higher_is_better else "desc"} nulls first, id
        limit {PAGE_SIZE} offset {page * PAGE_SIZE}""").to_pylist()
    loaded = detail.load(rows, [one["id"] for one in found])

    def card(one: Row) -> Payload:
        row = loaded[one["id"]]
        side = _side(row, one["score"], one["reason"], measure, [])
        return _question(row) | {"new": side | {"pieces": [(_output(row), False)]}}

    noun = "results" if has_cases(rows) else "calls"
    return {
        "labels": [None, label],
        "note": f"Its own {noun}, the worst first",
        "prompts": [],
        "cases": list(map(card, found)),
        "total": total,
        "page": page,
        "size": PAGE_SIZE,
    }


def _last_if_beyond(page: int, total: int) -> int:
    return max(0, min(page, (total - 1) // PAGE_SIZE))


def _pair(case: Row, rows: Mapping[str, Row], measure: Measure, mixed: Sequence[str]) -> Payload:
    old, new = rows[case["baseline_id"]], rows[case["id"]]
    diff = word_diff(_output(old), _output(new))
    before = _side(old, case["baseline_value"], case["baseline_reason"], measure, mixed)
    after = _side(new, case["value"], case["reason"], measure, mixed)
    change = case["change"]
    if change in ("worse", "better") and measure.scale.kind != "pass_fail":
        change += f" {quantity(case['diff'], unit_of(measure.name), signed=True)}"
    return _question(new) | {
        "change": change,
        "tone": _TONES[case["change"]],
        "old": before | {"pieces": diff.old},
        "new": after | {"pieces": diff.new},
    }


def _question(row: Row) -> Payload:
    turns = transcript({"input": row["input"]})
    said = [turn.text if len(turns) == 1 else f"{turn.role}: {turn.text}" for turn in turns]
    return {
        "scenario": clip(row.get("scenario") or row["id"], 300),
        "input": clip("\n".join(said), _OTHER_LETTERS),
        "expected": clip(row.get("expected"), _OTHER_LETTERS),
    }


def _output(row: Row) -> str:
    return clip(row["output"], _OUTPUT_LETTERS)


def _side(row: Row, value: Any, reason: Any, measure: Measure, mixed: Sequence[str]) -> Payload:
    turns = transcript(row)
    more_to_see = any(turn.tool_calls or turn.role == "assistant" for turn in turns[:-1])
    return _score(value, measure) | {
        "from": " · ".join(str(row[name]) for name in mixed if row[name] is not None),
        "reason": clip(row["error"] or reason, _OTHER_LETTERS),
        "failed": is_missing(value),
        "turns": payload.turns(turns, _OUTPUT_LETTERS)
        if more_to_see or any(turn.tool_calls for turn in turns[-1:])
        else [],
    }


def _score(value: Any, measure: Measure) -> Payload:
    """A case's value, which is a mean if the case has several results."""
    if is_missing(value):
        return {"score": "error", "tone": "bad"}
    if measure.scale.kind != "pass_fail":
        return {"score": quantity(value, unit_of(measure.name)), "tone": "plain"}
    if measure.label is not None:
        return {"score": f"{measure.label}: {quantity(value, 'percent')}", "tone": "plain"}
    passing = value if measure.higher_is_better else 1 - value
    whole = {1: {"score": "pass", "tone": "good"}, 0: {"score": "fail", "tone": "bad"}}
    return whole.get(passing, {"score": f"{passing:.0%} pass", "tone": "plain"})


def _prompt_diff(rows: Selection, baseline: Side, candidate: Side) -> list[Payload]:
    """The parts of the prompts that differ, for prompts whose text a run has stored."""
    old, new = (_versions(side) for side in (baseline, candidate))
    if len(old) == len(new) == 1:
        pairs = [("", *old.values(), *new.values())]
    else:
        pairs = [(f"{name}: ", old[name], new[name]) for name in old if name in new]
    parts = []
    for prefix, *versions in [pair for pair in pairs if pair[1] != pair[2]][:_MOST_PROMPTS]:
        before, after = (rows.store.documents.get(PROMPT_VERSIONS, str(v)) for v in versions)
        if before is None or after is None:
            continue
        for name in (before | after).keys():
            if name != "name" and before.get(name) != after.get(name):
                diff = word_diff(*(clip(p.get(name), _PROMPT_LETTERS) for p in (before, after)))
                sides = {"old": {"pieces": diff.old}, "new": {"pieces": diff.new}}
                parts.append({"name": prefix + name.replace("_", " "), **sides})
    return parts


def _versions(side: Side) -> dict[Any, Any]:
    return {name: version for name, version in grouped(side.cells, ["prompt", "prompt_version"])}
