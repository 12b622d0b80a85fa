"""The rows that a report lists: as many as fit, those that need attention first."""

import functools
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.measures import Measure, with_measures
from evalkit.analysis.pairing import REGRESSIONS, reasons_sql
from evalkit.core.values import Row, is_missing
from evalkit.display.charts.frames import records
from evalkit.display.formats import counted, quantity, unit_of
from evalkit.display.report.content import Report
from evalkit.display.transcript import clipped
from evalkit.display.views.detail import Scoring, ShownScore
from evalkit.display.views.scenarios import status_sql
from evalkit.display.views.steps import step_trees
from evalkit.display.web import script_json
from evalkit.store import frames
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection

MOST_BYTES, MOST_CASES, MOST_LETTERS = 19_000_000, 20_000, 4000
_MOST_CONTRASTS, _MOST_SAMPLED = 120, 3
_DECODED_ROWS = 1000
_MOST_STEPS, _STEP_LETTERS = 60, 400

# Makes the plain data that a format keeps of a row, given its scores.
Describe = Callable[[Row, dict[str, ShownScore]], dict[str, Any]]


@dataclass(frozen=True)
class Cases:
    """The listed rows, and how many rows, failures, errors and regressions did not fit."""

    records: Sequence[dict[str, Any]] = ()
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


def collect(report: Report, describe: Describe, room: int, most: int = MOST_CASES) -> Cases:
    """Up to `most` rows in order of interest, whose JSON takes at most `room` bytes."""
    changes = _changes_by_result(report.comparisons, most)
    rows, status = status_sql(report.rows, report.metrics)
    ranked = _ranked(report, rows, status, changes, most)
    places = {row_id: place for place, row_id in enumerate(ranked)}
    stored = report.rows.definitions()
    scoring = Scoring.of(report.rows, (x for x in report.metrics or stored if x in stored))
    columns = [*rows.stored.shown, "json_fields"]
    select = ", ".join([*columns, *scoring.select()])

    # Whole texts may not fit in memory, so rows are taken a few at a time and cut at once. The
    # heap's first is the one that matters least, which gives way when there is no more room.
    kept: list[tuple[int, int, dict[str, Any]]] = []
    end = len(ranked)

    def still_wanted() -> int:
        return end

    whole = scoring.joined(report.rows).with_columns(*columns)
    for batch in _decoded(frames.by_rank(whole, select, list(ranked), still_wanted), places):
        wanted = [row for row in batch if places[row["id"]] < end]
        steps = step_trees(report.rows, wanted, {}, most=_MOST_STEPS, letters=_STEP_LETTERS)
        for row in wanted:
            if places[row["id"]] >= end:  # The end has moved since this batch was read.
                break
            record = describe(row, scoring.scores(row)) | {"status": ranked[row["id"]]}
            record |= {"steps": steps[row["id"]]} if row["id"] in steps else {}
            record |= {"changes": changes[row["id"]]} if row["id"] in changes else {}
            room -= (size := len(script_json(record).encode()) + 1)
            heapq.heappush(kept, (-places[row["id"]], size, record))
            while room < 0 and kept:
                place, size, _ = heapq.heappop(kept)
                end, room = -place, room + size
    listed = [record for _, _, record in sorted(kept, key=lambda entry: -entry[0])]

    found = rows.query(f"select {status} as status, count(*) as n from rows group by 1")
    left = Counter({row["status"]: row["n"] for row in found.to_pylist()})
    left -= Counter(record["status"] for record in listed)
    marked = sum(c["change"] in REGRESSIONS for one in listed for c in one.get("changes", ()))
    counts = {"rows": left.total(), "failed": left["failed"], "errors": left["error"]}
    return Cases(listed, counts | {"regressions": count_regressions(report.comparisons) - marked})


def _decoded(batches: Iterable[pa.Table], places: Mapping[str, int]) -> Iterator[list[Row]]:
    """Rows by their places, and fewer at a time: metadata takes ten times the memory as dicts."""
    for batch in batches:
        order = np.argsort([places[row_id] for row_id in batch["id"].to_pylist()])
        for start in range(0, len(order), _DECODED_ROWS):
            yield decode(batch.take(order[start : start + _DECODED_ROWS]))


def _ranked(
    report: Report, rows: Selection, status: str, changes: Mapping[str, Sequence[Row]], most: int
) -> dict[str, str]:
    """The status of each row to list, by its id and in order. No long text is read for this."""
    losses = [(x, c) for x, found in changes.items() for c in found if c["change"] in REGRESSIONS]
    ids = {"worse": [x for x, _ in losses], "first": [x for x, c in losses if not c["comparison"]]}
    order = [
        "id in (select unnest($first::varchar[])) desc",
        "id in (select unnest($worse::varchar[])) desc",
        "status in ('error', 'failed') desc",
        "id in (select unnest($changed::varchar[])) desc",
    ]
    if has_cases(rows):
        order += ["list_position($executions::varchar[], execution) desc", "status = 'error' desc"]
        order += ["scenario", "target", "model", "prompt", "iteration"]
    else:
        order += ["created_at desc"]
    executions = list(report.executions["execution"])
    found = rows.query(
        f"select id, {status} as status from rows order by {', '.join(order)}, id limit {most:d}",
        ids | {"changed": list(changes), "executions": executions},
    )
    return dict(zip(*found.to_pydict().values(), strict=True))


# The cases that did better or worse than their baseline


def change_counts(comparisons: Sequence[Evidence]) -> list[Row]:
    """How many cases had each change, for each `comparison`, `variant` and `metric`."""
    return [
        {"comparison": index, "variant": contrast.side.label, "metric": contrast.metric}
        | {"change": change, "count": count}
        for index, comparison in enumerate(comparisons)
        for contrast, counts in _moved(comparison)
        for change, count in counts.items()
    ]


def count_regressions(comparisons: Sequence[Evidence]) -> int:
    """How many pairs of a case and a metric got worse, or became an error."""
    return sum(one["count"] for one in change_counts(comparisons) if one["change"] in REGRESSIONS)


def some_regressions(comparison: Evidence, most: int) -> list[tuple[Contrast, list[Row]]]:
    """The largest regressions behind the worst verdicts, each result once, as rows of `cases`."""
    worst = [c for c, counts in _moved(comparison) if any(map(counts.get, REGRESSIONS))]
    found, seen = [], set[str]()
    for place, contrast in enumerate(worst[:_MOST_SAMPLED], start=1):
        cases = comparison.cases(contrast.side.label, contrast.metric, REGRESSIONS, limit=most)
        share = math.ceil(most * place / min(len(worst), _MOST_SAMPLED)) - len(seen)
        unseen = [case for case in records(cases) if case["id"] not in seen][:share]
        seen.update(case["id"] for case in unseen)
        found.append((contrast, unseen))
    return found


def movement(contrast: Contrast, case: Row) -> str:
    """How a case's value moved, such as `pass → fail`, `4 → 2` or `pass → error`."""
    measure, ends = contrast.measure, (case["baseline_value"], case["value"])
    if all(is_missing(end) or end in (0, 1) for end in ends):
        old, new = (ShownScore.of(measure, None if is_missing(end) else end).text for end in ends)
    else:  # They may be means of repeats.
        old, new = (quantity(end, unit_of(measure.name, measure.scale.kind)) for end in ends)
    return f"{old} → {'error' if case['change'] == 'new_error' else new}"


def _changes_by_result(comparisons: Sequence[Evidence], most: int) -> dict[str, list[Row]]:
    """For the id of each result that moved, how it did, up to `most` changes in all."""
    moved = [
        (sum(counts.values()), index, contrast)
        for index, comparison in enumerate(comparisons)
        for contrast, counts in _moved(comparison)
    ][:_MOST_CONTRASTS]
    # The smallest first, so that what they leave of their share goes to the others.
    shares = defaultdict(list)
    for place, (count, index, contrast) in enumerate(sorted(moved, key=lambda m: m[0])):
        most -= (limit := min(count, most // (len(moved) - place)))
        shares[index].append((contrast, limit))
    changes = defaultdict(list)
    for index, own in shares.items():
        comparison, chosen = comparisons[index], [contrast for contrast, _ in own]
        found = comparison.changed(
            chosen, (*REGRESSIONS, "better"), [n for _, n in own]
        ).to_pylist()
        before = _baseline_texts(comparison.rows, comparison.together(chosen)[1], found)
        for case in (case for case in found if case["baseline_id"] in before):
            contrast, (output, reasons) = chosen[case["place"]], before[case["baseline_id"]]
            changes[case["id"]].append(
                {"variant": contrast.side.label, "metric": contrast.metric}
                | {"change": case["change"], "baseline_output": output}
                | {"baseline_reason": reasons[case["measure"]], "comparison": index}
                | {"baseline": comparison.baseline, "baseline_value": case["baseline_value"]}
                | {"text": movement(contrast, case)}
            )
    return changes


def _baseline_texts(
    rows: Selection, measures: Sequence[Measure], cases: Sequence[Row]
) -> dict[str, tuple[str, list[str]]]:
    """The output and the reasons of the baseline's result in each case, cut as they are read."""
    ids = list({case["baseline_id"] for case in cases})
    select = f"id, output, json_fields, {reasons_sql(measures)} as reasons"
    rows = with_measures(rows, *measures).with_columns("output")
    return {
        row["id"]: (
            clipped(row["output"], MOST_LETTERS),
            [clipped(reason, MOST_LETTERS) for reason in row["reasons"]],
        )
        for batch in frames.by_rank(rows, select, ids, lambda: len(ids))
        for row in decode(batch)
    }


@functools.lru_cache(maxsize=4)
def _moved(comparison: Evidence) -> list[tuple[Contrast, dict[str, int]]]:
    """The contrasts in which some case moved, with those changes counted, the worst first."""
    ranked = sorted(
        comparison.findings,
        key=lambda found: (found[1].verdict != "worse", -(found[0].losses or 0)),
    )
    paired = [c for c, _ in ranked if c.paired and c.measure.label is None]
    counts = [{"worse": c.losses or 0, "better": c.wins or 0} for c in paired]
    unsure = [
        i for i, c in enumerate(paired) if c.coverage.errors or comparison.pairing.units.cluster
    ]
    for i, found in zip(unsure, comparison.count_cases([paired[i] for i in unsure]), strict=True):
        counts[i] = {change: found[change] for change in (*REGRESSIONS, "better")}
    return [pair for pair in zip(paired, counts, strict=True) if any(pair[1].values())]
