"""The rows that a report lists: as many as fit, those that need attention first."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.analysis.columns import has_cases, select_list
from evalkit.display.formats import counted
from evalkit.display.report.changes import changes_by_result, count_regressions
from evalkit.display.report.content import Report
from evalkit.display.report.records import Record, metric_columns, record_of
from evalkit.display.views.scenarios import status_sql
from evalkit.store.encoding import decode
from evalkit.store.engine import relation
from evalkit.store.selection import Selection

MOST_BYTES = 19_000_000
MOST_CASES = 20_000


@dataclass(frozen=True)
class Cases:
    """The listed rows, and how many rows, failures, errors and regressions did not fit."""

    records: Sequence[Record] = ()
    left_out: Mapping[str, int] = field(default_factory=dict)

    def omission(self) -> str:
        """What was left out, in words; empty if nothing was."""
        if not any(self.left_out.values()):
            return ""
        rows, listed = self.left_out["rows"], len(self.records)
        regressions = counted(self.left_out["regressions"], "regression")
        if not rows:
            return f"Every row is listed, but the marks of {regressions} are left out."
        return (
            f"This report lists {listed:,} of {listed + rows:,} rows, regressions and failures "
            f"first. Left out: {counted(rows, 'row')}, with "
            f"{counted(self.left_out['failed'], 'failure')}, "
            f"{counted(self.left_out['errors'], 'error')} and {regressions}. "
            "Every score, verdict and pass rate counts all rows."
        )


def collect(report: Report, room: int, most: int = MOST_CASES) -> Cases:
    """Up to `most` rows in order of interest, whose JSON takes at most `room` bytes."""
    changes = changes_by_result(report.comparisons, most)
    rows, status = status_sql(report.rows, report.metrics)
    stored = report.rows.definitions()
    metrics = [name for name in report.metrics or stored if name in stored]

    records = []
    for row in _whole_rows(report, _ranked(report, rows, status, changes, most), metrics):
        record = record_of(row, report.setup, metrics)
        if row["id"] in changes:
            record["changes"] = changes[row["id"]]
        room -= len(script_json(record).encode()) + 1
        if room < 0:
            break
        records.append(record)

    found = rows.query(f"select {status} as status, count(*) as n from rows group by 1")
    left = Counter({row["status"]: row["n"] for row in found.to_pylist()})
    left -= Counter(record["status"] for record in records)
    marked = sum(c["change"] == "worse" for record in records for c in record.get("changes", ()))
    counts = {"rows": left.total(), "failed": left["failed"], "errors": left["error"]}
    return Cases(records, counts | {"regressions": count_regressions(report.comparisons) - marked})


def script_json(value: Any) -> str:
    """Compact JSON that is safe inside a script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _ranked(
    report: Report, rows: Selection, status: str, changes: Mapping[str, Sequence[Record]], most: int
) -> dict[str, list[str]]:
    """The `id` and `status` of the rows to list, in order. No long text is read for this."""
    worse = [key for key, found in changes.items() if any(c["change"] == "worse" for c in found)]
    order = [
        "id in (select unnest($worse::varchar[])) desc",
        "status in ('error', 'failed') desc",
        "id in (select unnest($changed::varchar[])) desc",
    ]
    if has_cases(report.rows):
        order += ["list_position($executions::varchar[], execution) desc", "status = 'error' desc"]
        order += ["scenario", "target", "model", "prompt", "iteration"]
    else:
        order += ["created_at desc"]
    executions = list(report.executions["execution"])
    found = rows.query(
        f"select id, {status} as status from rows order by {', '.join(order)}, id limit {most:d}",
        {"worse": worse, "changed": list(changes), "executions": executions},
    )
    return dict(found.to_pydict())


def _whole_rows(
    report: Report, ranked: Mapping[str, list[str]], metrics: Sequence[str]
) -> Iterator[Record]:
    names = (*report.rows.stored.shown, "json_fields")
    columns = {name: name for name in names} | metric_columns(metrics)
    select = f"""select {select_list(columns)}, status, place from rows join (
        select unnest($id::varchar[]) as id, unnest($status::varchar[]) as status,
            unnest(range({len(ranked["id"])})) as place
    ) using (id)"""
    with report.rows.with_columns(*columns.values()).scratch(select, ranked) as db:
        for batch in relation(db, "from scratch order by place").to_arrow_reader(500):
            yield from decode(batch)
