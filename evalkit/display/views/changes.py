"""What lies behind one difference: the variants that it pools, where it is, and its cases."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence, compare
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.groups import SETUP, grouped
from evalkit.analysis.measures import Measure, with_measures
from evalkit.analysis.pairing import CHANGES, REGRESSIONS, Change, count_changes
from evalkit.analysis.sides import Side
from evalkit.analysis.slices import SMALLEST, find_regressed_slices
from evalkit.core.errors import EvalkitError
from evalkit.core.values import Row, is_missing
from evalkit.display import verdicts
from evalkit.display.charts.frames import records, variant_name
from evalkit.display.diff import Piece, shared_start, word_diff
from evalkit.display.executions import counterparts
from evalkit.display.formats import counted, quantity, unit_of
from evalkit.display.transcript import (
    ShownFiles,
    as_asked,
    as_text,
    as_turn,
    asked,
    clipped,
    file_records,
    last_answered,
    readable,
    transcript,
    turn_records,
)
from evalkit.display.views import detail, payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.scenarios import MOST_LEVELS, group_sql
from evalkit.runs.run import PROMPT_VERSIONS
from evalkit.stats.verdicts import decide_together
from evalkit.store.selection import Selection
from evalkit.store.store import Store

_PAGE_SIZE = 5
_OUTPUT_LETTERS, _OTHER_LETTERS, _PROMPT_LETTERS = 4000, 1500, 12_000
_MOST_PARTS, _MOST_GROUPS, _MOST_SLICES, _MOST_PROMPTS = 60, 8, 3, 3
# A search for slices of more cases than this would keep the page waiting.
_MOST_SEARCHED = 50_000
_TONES = {"better": "better", "same": "plain"}


def pooled(
    rows: Selection, baseline: Side, candidate: Side, focus: Contrast | None, **options: Any
) -> Payload | None:
    """The verdict for each model, prompt or target, where the candidate has several.

    Args:
        rows: The results of both sides.
        baseline: One side.
        candidate: The other.
        focus: Says which metric is meant. Without it, each has the one that is least in doubt.
        **options: Further arguments of `compare`.
    """
    others = [name for name in SETUP if name not in baseline.values] if has_cases(rows) else []
    varying = [name for name in others if len(grouped(candidate.cells, [name])) > 1]
    pairs = counterparts(baseline.cells, candidate.cells, others) if varying else {}
    metrics = focus.measure.name if focus else None
    found = []
    for new, old in list(pairs.items())[:_MOST_PARTS]:
        within = {
            name: list(dict.fromkeys(both)) for name, *both in zip(others, old, new, strict=True)
        }
        try:
            part = compare(
                rows.matching(within),
                list(baseline.values),
                baseline.values,
                metrics,
                candidates=[candidate.values],
                **options,
            )
        except EvalkitError:  # It lacks the metric, or its two sides are not alike.
            continue
        alike = [pair for pair in part.findings if not focus or pair[0].metric == focus.metric]
        if alike:
            contrast, _ = min(alike, key=lambda pair: 1 if pair[1].p is None else pair[1].p)
            names = [
                variant_name(dict(zip(others, key, strict=True)), varying) for key in (old, new)
            ]
            found.append((" → ".join(dict.fromkeys(names)), within, part, contrast))
    if len(found) < 2:
        return None
    # Together, or one of twenty models would be called worse by chance.
    decisions, _ = decide_together(
        [contrast.estimate for *_, contrast in found],
        [contrast.measure.higher_is_better for *_, contrast in found],
    )
    parts = [
        {
            "name": name,
            "verdict": decision.verdict if contrast.measure.label is None else None,
            "text": f"{contrast.metric}: {verdicts.figures(part, contrast, decision)}",
            "within": within,
            "diff": (decision.diff or 0) * (1 if contrast.measure.higher_is_better else -1),
        }
        for (name, within, part, contrast), decision in zip(found, decisions, strict=True)
    ]
    parts.sort(key=lambda part: (verdicts.urgency(part["verdict"]), part["diff"]))
    tally = Counter(part["verdict"] or "shift" for part in parts)
    these = counted(len(parts), varying[0] if len(varying) == 1 else "variant")
    these += f" (of {len(pairs):,})" * (len(pairs) > len(parts))
    summary = f"Each of the {these} by itself"
    if len(tally) > 1:
        summary = f"The {these} disagree: {', '.join(f'{n} {word}' for word, n in tally.items())}"
    return {"summary": summary, "disagree": len(tally) > 1, "parts": parts}


def crashes(comparison: Evidence, contrast: Contrast) -> list[tuple[str, str]]:
    """A line to go beside a verdict if passes became errors, which its difference leaves out."""
    name, metric = contrast.side.label, contrast.metric
    count = contrast.coverage.errors and comparison.case_counts(name, metric)["new_error"]
    had = "passed" if contrast.measure.scale.kind == "pass_fail" else "had a value for"
    sentence = f"{name} has errors on {counted(count, 'case')} that {had} {metric} before."
    return [("new errors", sentence)] * bool(count)


def losses(comparison: Evidence, contrast: Contrast, group: str) -> Payload | None:
    """The scenario groups under `group` that lost the most cases, and any slice that stands out."""
    measure, pairing = contrast.measure, comparison.pair(contrast)
    if measure.label is not None or measure.statistic or not contrast.paired:
        return None
    if not (contrast.losses or contrast.coverage.errors):
        return None
    for depth in range(len(group.split(".")) + 1 if group else 1, MOST_LEVELS):
        counts = count_changes(pairing, measure, group_sql(depth))
        if len(counts) != 1:  # A start that all the names share tells nothing.
            break
    lost = {name: sum(own[change] for change in REGRESSIONS) for name, own in counts.items()}
    sizes = {name: sum(own.values()) for name, own in counts.items()}
    groups = [name for name in counts if lost[name] and 1 < sizes[name] < sum(sizes.values())]
    groups.sort(key=lambda name: (counts[name]["better"] - lost[name], name))

    slices = []
    if SMALLEST < sum(sizes.values()) <= _MOST_SEARCHED and sum(lost.values()) > 1:
        unit = unit_of(measure.name, measure.scale.kind)
        for one in find_regressed_slices(comparison, contrast.metric, contrast.side.label).found:
            own, rest = (
                quantity(round(one.numbers[name], 12), unit, signed=True)
                for name in ("diff", "rest")
            )
            cases = counted(one.numbers["n"], "case")
            slices.append(
                f"Beyond chance in {one.name} ({cases}): {own}, against {rest} elsewhere."
            )
    if not groups and not slices:
        return None
    shown: tuple[Change, ...] = ("worse", "new_error", "better")
    return {
        "note": f"{counted(sum(lost.values()), 'regression')} in {sum(sizes.values()):,} cases",
        "slices": slices[:_MOST_SLICES],
        "columns": ["Cases", "Worse", "New errors", "Better"],
        "groups": [
            {"path": name, "counts": [sizes[name], *(counts[name][change] for change in shown)]}
            for name in groups[:_MOST_GROUPS]
        ],
    }


def paired(
    comparison: Evidence, contrast: Contrast, change: Change | None, page: int, files: ShownFiles
) -> Payload:
    """A page of the cases that a candidate shares with the baseline, regressions first."""
    variant, metric = contrast.side.label, contrast.metric
    counts = comparison.case_counts(variant, metric)
    total = counts[change] if change else sum(counts.values())
    page = payload.page_within(page, total, _PAGE_SIZE)
    found = comparison.cases(variant, metric, change and (change,), _PAGE_SIZE, page * _PAGE_SIZE)
    labels = {name: word.capitalize() for name, word in _words(contrast.measure).items()}
    labels |= {"new_error": "New errors", "error": "Other errors"}
    groups = [
        {"value": name, "label": labels[name], "count": counts[name]}
        for name in CHANGES
        if counts[name] or name in (change, "worse", "better")
    ]
    return {
        "labels": [comparison.baseline, variant],
        "changes": [{"value": None, "label": "All", "count": sum(counts.values())}, *groups],
        "prompts": _prompt_diff(comparison.rows.store, comparison.pairing.sides[0], contrast.side),
        "cases": side_by_side(comparison, contrast, records(found), files),
        "total": total,
        "page": page,
        "size": _PAGE_SIZE,
    }


def side_by_side(
    comparison: Evidence, contrast: Contrast, cases: Sequence[Row], files: ShownFiles
) -> list[Payload]:
    """Rows of `Evidence.cases`, each with both outputs, the words that differ, and the reasons."""
    measure = contrast.measure
    ids = [case[name] for case in cases for name in ("baseline_id", "id")]
    whole = _load(comparison.rows, ids, measure)
    # The pair of outputs on show has one value of each column that varies within a side.
    mixed = [name for name in SETUP if len(grouped(contrast.side.cells, [name])) > 1]

    def pair(case: Row) -> Payload:
        old, new = whole[case["baseline_id"]], whole[case["id"]]
        diff = word_diff(_output(old), _output(new))
        means = (case["baseline_value"], case["value"])
        averaged = means != (old[":value"], new[":value"]) and not any(map(is_missing, means))
        before, after = (quantity(x, unit_of(measure.name, measure.scale.kind)) for x in means)
        return _question(new, files) | {
            "change": _words(measure)[case["change"]],
            "tone": _TONES.get(case["change"], "bad") if measure.label is None else "plain",
            "means": f"mean of its results: {before} → {after}" * (averaged and before != after),
            "old": _side(old, measure, mixed, files) | {"pieces": diff.old},
            "new": _side(new, measure, mixed, files) | {"pieces": diff.new},
        }

    return list(map(pair, cases))


def alone(rows: Selection, label: str, measure: Measure, page: int, files: ShownFiles) -> Payload:
    """A page of one variant's rows, the worst first, where there is nothing to pair them with."""
    measured = f"from rows where {measure.value} is not null or {measure.error}"
    rows = with_measures(rows, measure)
    total = rows.query(f"select count(*) {measured}")[0][0].as_py()
    page = payload.page_within(page, total, _PAGE_SIZE)
    # Errors come last: they have no score, and many would bury the rows that do.
    ids = rows.query(f"""select id {measured}
        order by {measure.value} {"asc" if measure.higher_is_better else "desc"} nulls last, id
        limit {_PAGE_SIZE} offset {page * _PAGE_SIZE}""")["id"].to_pylist()
    whole = _load(rows, ids, measure)

    def card(row: Row) -> Payload:
        side = _side(row, measure, [], files) | {"pieces": [Piece(_output(row), False)]}
        return _question(row, files) | {"new": side}

    return {
        "labels": [None, label],
        "note": f"Its own {'results' if has_cases(rows) else 'rows'}, the worst first",
        "prompts": [],
        "cases": [card(whole[row_id]) for row_id in ids],
        "total": total,
        "page": page,
        "size": _PAGE_SIZE,
    }


def _load(rows: Selection, ids: Sequence[str], measure: Measure) -> dict[str, Row]:
    """Whole rows, each with its own value of a measure under names that no column has."""
    error = "error" if "error" in rows.stored.columns else "null"
    parts = {"value": measure.value, "passed": measure.passed or "null"}
    parts["reason"] = f"coalesce({error}, {measure.reason})"
    more = [f'{sql} as ":{name}"' for name, sql in parts.items()]
    return detail.load(with_measures(rows, measure), ids, more)


def _question(row: Row, files: ShownFiles) -> Payload:
    return {
        "scenario": clipped(row.get("scenario") or row["id"], 300),
        "input": clipped(as_asked(row["input"]), _OTHER_LETTERS),
        "files": file_records((file for turn in asked(row["input"]) for file in turn.files), files),
        "expected": clipped(as_text(as_turn("expected", row.get("expected"))), _OTHER_LETTERS),
    }


def _output(row: Row) -> str:
    return clipped(last_answered(row["output"]), _OUTPUT_LETTERS)


def _side(row: Row, measure: Measure, mixed: Sequence[str], files: ShownFiles) -> Payload:
    turns = transcript(row)
    replies = [turn for turn in turns if turn.role == "assistant"]
    more_to_see = len(replies) > 1 or any(t.tool_calls or t.thoughts or t.files for t in replies)
    return {
        "score": detail.ShownScore.of(measure, row[":value"], row[":passed"]).pill(),
        "from": " · ".join(str(row[name]) for name in mixed if row[name] is not None),
        "reason": clipped(row[":reason"], _OTHER_LETTERS),
        "failed": row[":value"] is None,
        "turns": turn_records(turns, _OUTPUT_LETTERS, files) if more_to_see else [],
    }


def _words(measure: Measure) -> dict[str, str]:
    """The name of each change. To gain or lose a label is neither better nor worse."""
    words: dict[str, str] = {change: change.replace("_", " ") for change in CHANGES}
    return words if measure.label is None else words | {"worse": "lost it", "better": "gained it"}


def _prompt_diff(store: Store, baseline: Side, candidate: Side) -> list[Payload]:
    """Each part that differs, of the prompts whose texts a run has stored."""
    old, new = (
        {key[0]: key[1] for key in grouped(side.cells, ["prompt", "prompt_version"])}
        for side in (baseline, candidate)
    )
    if len(old) == len(new) == 1:
        pairs = {"": (*old.values(), *new.values())}
    else:
        pairs = {f"{name}: ": (old[name], new[name]) for name in old if name in new}
    edited = [(prefix, pair) for prefix, pair in pairs.items() if pair[0] != pair[1]]
    parts = []
    for prefix, versions in edited[:_MOST_PROMPTS]:
        before, after = (store.documents.get(PROMPT_VERSIONS, str(one)) for one in versions)
        for name in (before | after).keys() if before and after else ():
            texts = [_prompt_text(name, one or {}) for one in (before, after)]
            if name != "name" and texts[0] != texts[1]:
                parts.append(_edit(prefix + name.replace("_", " "), *texts))
    return parts


def _prompt_text(part: str, prompt: Mapping[str, Any]) -> str:
    if part != "examples":
        return readable(prompt.get(part))
    examples = prompt.get(part) or ()
    return "\n".join(" → ".join(map(readable, example.values())) for example in examples)


def _edit(name: str, old: str, new: str) -> Payload:
    # In a long prompt, begin near the first edit, or cutting it short might show none.
    start = shared_start(old, new) - _PROMPT_LETTERS // 10
    if max(len(old), len(new)) > _PROMPT_LETTERS and start > 0:
        old, new = f"…{old[start:]}", f"…{new[start:]}"
    diff = word_diff(clipped(old, _PROMPT_LETTERS), clipped(new, _PROMPT_LETTERS))
    return {"name": name, "old": {"pieces": diff.old}, "new": {"pieces": diff.new}}
