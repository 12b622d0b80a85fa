"""Scored results and logs written straight to a workspace, for tests of what reads them."""

import itertools

ERROR = object()  # In place of a score: the application failed on this case.
JUDGE_ERROR = object()  # In place of a score: the evaluator failed.

_numbers = itertools.count()


def add_results(ws, scores, *, each=lambda case: {}, definition=None, first=0, **columns):
    """Store one variant's results, as an import would.

    Args:
        ws: The workspace.
        scores: Each case's score or, for repeats, a list of them. A dict gives several metrics.
        each: Gives more columns for a case's number.
        definition: Fields of the metrics' rows, such as `evaluator` and `scale_high`.
        first: The number of the first case.
        **columns: Columns that all the results share.
    """
    results, metrics = [], []
    shared = {"execution": "Default", "run": f"run-{next(_numbers)}", **columns}
    named = scores if isinstance(scores, dict) else {"score": scores}
    for case, values in enumerate(zip(*named.values(), strict=True), start=first):
        repeats = (value if isinstance(value, list) else [value] for value in values)
        for iteration, repeat in enumerate(zip(*repeats, strict=True), start=1):
            row = {"id": f"row-{next(_numbers)}", "scenario": f"case-{case}", "case_version": "v"}
            row |= {"iteration": iteration, **shared, **each(case)}
            if any(value is ERROR for value in repeat):
                row["error"] = "TimeoutError"
            results.append(row)
            for name, value in zip(named, repeat, strict=True):
                if fields := _metric(value, definition or {}):
                    metrics.append(
                        {"row_id": row["id"], "row_table": "results", "metric": name, **fields}
                    )
    ws._store.append(results=results, metrics=metrics)
    return [row["id"] for row in results]


def add_logs(ws, rows, **columns):
    """Store logs from dicts of their columns."""
    logs = [{"id": f"row-{next(_numbers)}", "success": True, **columns, **row} for row in rows]
    ws._store.append(logs=logs)
    return [log["id"] for log in logs]


def on_scale(low, high, **fields):
    """The definition of a bounded score."""
    return {"kind": "bounded", "scale_low": low, "scale_high": high, **fields}


def _metric(value, definition):
    if value is JUDGE_ERROR:
        return {
            "error": "The judge's reply was not JSON.",
            "evaluator": definition.get("evaluator"),
        }
    if value is ERROR or value is None:
        return None
    if isinstance(value, str):
        return {"kind": "label", "label": value, **definition}
    kind = "pass_fail" if isinstance(value, bool) else "unbounded"
    return {"kind": kind, "value": float(value), **definition}
