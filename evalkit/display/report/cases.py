"""The rows that a report lists: as many as fit, those that need attention first."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.analysis.columns import has_cases, select_list
from evalkit.analysis.comparison import Comparison
from evalkit.analysis.contrasts import Contrast
from evalkit.core.values import plain
from evalkit.display import verdicts
from evalkit.display.charts.frames import variant_name
from evalkit.display.formats import counted, quantity, shown, unit_of
from evalkit.display.report.content import Report
from evalkit.display.transcript import Turn, readable, transcript
from evalkit.display.tree import status_sql
from evalkit.store import schema
from evalkit.store.encoding import decode
from evalkit.store.engine import relation
from evalkit.store.views import field

Record = dict[str, Any]

# With plotly's 5 MB and the charts, this keeps the page under 20 MB.
MOST_BYTES = 11_000_000
MOST_CASES = 20_000
MOST_LETTERS = 4000
_MOST_TURNS, _MOST_CONTRASTS, _MOST_IMPROVEMENTS = 60, 24, 200
_METRIC_FIELDS = ("value", "label", "passed", "reason", "error", "kind")
_TEXTS = ("input", "output", "expected", "error", "context", "retrieved", "metadata")


@dataclass(frozen=True)
class Cases:
    """The listed rows, and how many of each kind did not fit."""

    records: list[Record]
    left_out: dict[str, int]

    def omission(self) -> str:
        """What was left out, in words; empty if nothing was."""
        rows = self.left_out["rows"]
        regressions = counted(self.left_out["regressions"], "regression")
        if not rows:
            return f"Not marked: {regressions}." if self.left_out["regressions"] else ""
        return (
            f"This report lists {len(self.records):,} of {len(self.records) + rows:,} rows, "
            f"regressions and failures first. Left out: {counted(rows, 'row')}, with "
            f"{counted(self.left_out['failed'], 'failure')}, "
            f"{counted(self.left_out['errors'], 'error')} and {regressions}. "
            "Every score, verdict and pass rate counts all rows."
        )


def collect(report: Report, most: int = MOST_CASES, *, with_changes: bool = True) -> Cases:
    """Up to `most` rows in order of interest, stopping when they fill `MOST_BYTES`."""
    changes = _changes(report) if with_changes else {}
    status = status_sql(report.rows, report.metrics)
    records, size = [], 0
    for row in _rows(report, status, changes, most):
        record = _record(report, row, changes.get(row["id"], []))
        size += len(script_json(record).encode())
        if size > MOST_BYTES:
            break
        records.append(record)

    found = report.rows.query(f"select {status} as status, count(*) as n from rows group by 1")
    left = Counter({row["status"]: row["n"] for row in found.to_pylist()})
    left -= Counter(record["status"] for record in records)
    losses = sum(contrast.losses or 0 for _, _, contrast in _directed(report))
    marked = sum(c["change"] == "worse" for record in records for c in record.get("changes", ()))
    counts = {"rows": left.total(), "failed": left["failed"], "errors": left["error"]}
    return Cases(records, counts | {"regressions": losses - marked})


def script_json(value: Any) -> str:
    """Compact JSON that is safe inside a script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def clipped(value: Any, limit: int = MOST_LETTERS) -> str:
    """A value as text. A long one keeps its start and its end, where the answer tends to be."""
    text = readable(plain(value))
    if len(text) <= limit + 100:
        return text
    gap = f"\n[… {len(text) - limit:,} characters left out …]\n"
    return text[: limit // 2] + gap + text[-(limit // 2) :]


def change_text(comparison: Comparison, case: Mapping[Any, Any]) -> str:
    """How a case's value moved, such as `pass → fail` or `4 → 2`."""
    measure = comparison.measures[case["metric"]]
    ends = (case["baseline_value"], case["value"])
    if measure.scale.kind == "pass_fail" and set(ends) <= {0, 1}:
        return " → ".join("pass" if end == measure.higher_is_better else "fail" for end in ends)
    unit = unit_of(case["metric"], verdicts.units(comparison))
    return " → ".join(quantity(end, unit) for end in ends)


def _directed(report: Report) -> list[tuple[int, Comparison, Contrast]]:
    return [
        (index, comparison, contrast)
        for index, comparison in enumerate(report.comparisons)
        for contrast in comparison.contrasts
        if contrast.paired and contrast.measure.label is None
    ]


def _changes(report: Report) -> dict[str, list[Record]]:
    """For each result that did better or worse than its baseline, how."""
    moved = [found for found in _directed(report) if found[2].losses or found[2].wins]
    moved = sorted(moved, key=lambda found: (found[0], -(found[2].losses or 0)))[:_MOST_CONTRASTS]
    changes = defaultdict(list)
    for index, comparison, contrast in moved:
        # The cases come as the worse, those with errors, and then the better.
        wanted = (contrast.losses or 0) + min(contrast.wins or 0, _MOST_IMPROVEMENTS)
        wanted += contrast.coverage.errors + contrast.coverage.baseline_errors
        limit = min(wanted, MOST_CASES // len(moved))
        cases = comparison.cases(contrast.side.label, contrast.metric, limit=limit)
        for case in cases[cases["change"].isin(["worse", "better"])].to_dict("records"):
            changes[case["id"]].append(
                {name: case[name] for name in ("variant", "metric", "change", "baseline_value")}
                | {name: clipped(case[name]) for name in ("baseline_output", "baseline_reason")}
                | {"comparison": index, "baseline": comparison.baseline}
                | {"text": change_text(comparison, case)}
            )
    return changes


def _rows(
    report: Report, status: str, changes: Mapping[str, list[Record]], most: int
) -> Iterator[Record]:
    """Whole rows, most interesting first. They are ranked without reading any long text."""
    rows = report.rows
    worse = [key for key, found in changes.items() if any(c["change"] == "worse" for c in found)]
    within = "created_at desc"
    if has_cases(rows):
        within = (
            "list_position($executions, execution) desc, scenario, target, model, prompt, iteration"
        )
    order = """id in (select unnest($worse::varchar[])) desc,
        status in ('error', 'failed') desc, id in (select unnest($changed::varchar[])) desc"""
    ranked = rows.query(
        f"""select id, {status} as status from rows
        order by {order}, {within.replace(" desc,", " desc, status = 'error' desc,")}, id limit {most:d}""",
        {
            "worse": worse,
            "changed": list(changes),
            "executions": list(report.executions["execution"]),
        },
    )
    metrics = {
        f"metric_{index}_{name}": field(metric, name)
        for index, metric in enumerate(_metric_names(report))
        for name in _METRIC_FIELDS
    }
    columns = {name: name for name in (*schema.shown_columns(rows.stored_table), "json_fields")}
    whole = f"""select {select_list(columns | metrics)}, place, status from rows join (
        select unnest($ids::varchar[]) as id, unnest($statuses::varchar[]) as status,
            unnest(range({len(ranked)})) as place
    ) using (id)"""
    chosen = {"ids": ranked["id"].to_pylist(), "statuses": ranked["status"].to_pylist()}
    with rows.scratch(whole, chosen) as db:
        for batch in relation(db, "from scratch order by place").to_arrow_reader(500):
            yield from decode(batch)


def _metric_names(report: Report) -> list[str]:
    stored = report.rows.definitions()
    return [name for name in report.metrics or stored if name in stored]


def _record(report: Report, row: Record, changes: list[Record]) -> Record:
    turns = transcript(row)
    record = {
        name: row.get(name) for name in ("id", "execution", "scenario", "iteration", "status")
    }
    record["variant"] = variant_name(row, report.setup) if report.setup else None
    record |= {name: clipped(row[name]) for name in _TEXTS if row.get(name) not in (None, {})}
    record |= {name: row[name] for name in ("duration_ms", "cost")}
    spent = [
        shown(row[name], unit_of(name)) for name in ("duration_ms", "cost") if row[name] is not None
    ]
    record["facts"] = " · ".join(
        [shown(row["created_at"]) + " UTC"] * bool(row["created_at"]) + spent
    )
    record |= {"tags": row.get("tags"), "metrics": list(_metrics(report, row)), "changes": changes}
    said = [Turn("user", readable(row["input"])), Turn("assistant", readable(row["output"]))]
    if turns not in (said, said[:1], said[1:]):
        record["transcript"] = _turns(turns)
    return {name: value for name, value in record.items() if value not in (None, [])}


def _turns(turns: list[Turn]) -> list[Record]:
    if (extra := len(turns) - _MOST_TURNS) > 0:
        gap = Turn("…", f"[{counted(extra, 'turn')} left out]")
        turns = [*turns[: _MOST_TURNS // 2], gap, *turns[-(_MOST_TURNS // 2) :]]
    return [
        {
            "role": turn.role,
            "text": clipped(turn.text),
            "tool_calls": [
                {"name": call.name, "arguments": clipped(call.arguments)}
                for call in turn.tool_calls
            ],
        }
        for turn in turns
    ]


def _metrics(report: Report, row: Record) -> Iterator[Record]:
    for index, metric in enumerate(_metric_names(report)):
        value, label, passed, reason, error, kind = (
            row[f"metric_{index}_{name}"] for name in _METRIC_FIELDS
        )
        if value is None and label is None and error is None:
            continue
        text = quantity(value, unit_of(metric)) if label is None else clipped(label, 200)
        if kind == "pass_fail" and passed is not None:
            text = "pass" if passed else "fail"
        record = {"name": metric, "value": value if label is None else text, "text": text}
        record |= {
            "passed": passed,
            "reason": reason and clipped(reason),
            "error": error and clipped(error),
        }
        yield {name: part for name, part in record.items() if part is not None}
