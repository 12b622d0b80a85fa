"""Results written straight to the store, and the metrics that evaluators give them."""

import uuid

from evalkit.runs.scoring.scorer import Scorer


def results_of(ws, rows, **shared):
    """Store a result for each dict, and return a dataset of just these."""
    execution = shared.pop("execution", uuid.uuid4().hex)
    base = {"execution": execution, "run": execution, "iteration": 1, "input": "q", **shared}
    ids = [f"{uuid.uuid4().hex[:8]}-{number:04}" for number in range(len(rows))]
    ws._store.append(
        results=[
            {"id": row_id, "scenario": f"case-{number}", **base, **row}
            for number, (row_id, row) in enumerate(zip(ids, rows, strict=True))
        ]
    )
    return ws.results.where(id=ids)


def stored(dataset, metric):
    """The newest stored row of a metric for each of the dataset's rows, as dicts, in order."""
    rows = dataset._rows.store.sql(
        "select * from metrics where metric = $metric order by created_at", {"metric": metric}
    )
    newest = {row["row_id"]: row for row in rows.to_pylist()}
    return [newest.get(row_id) for row_id in dataset.arrow(["id"])["id"].to_pylist()]


def column(dataset, metric, field="value"):
    return [row and row[field] for row in stored(dataset, metric)]


def scored(ws, evaluator, scope=None, **row):
    """The one metrics row that an evaluator gives a row of Python values."""
    scorer = Scorer(ws._store, [evaluator])
    [metric] = scorer.grade("row", scorer.call({"id": "row", **row}, scope))
    return metric
