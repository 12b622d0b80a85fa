"""The Label view: a random sample, a row at a time, with nothing that could sway the labeller."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.analysis.agreement import agreement
from evalkit.analysis.measures import HUMAN, failed
from evalkit.core.errors import InputError
from evalkit.display.formats import MISSING, Unit, interval, quantity
from evalkit.display.views import detail, table
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import Scope
from evalkit.store.annotations import give_label
from evalkit.store.selection import Selection

MOST_ROWS = 10_000
_SCALES = {"pass_fail": "Pass or fail", "bounded": "1 to 5"}
_ANSWERS = {
    "pass_fail": [
        {"key": "y", "label": "Pass", "value": True},
        {"key": "n", "label": "Fail", "value": False},
    ],
    "bounded": [
        {"key": str(value), "label": label, "value": value}
        for value, label in enumerate(["Unacceptable", "Poor", "Average", "Good", "Exceptional"], 1)
    ],
}


@dataclass(frozen=True)
class State:
    """What is labelled, and how.

    Attributes:
        dataset: A key of `Scope.sources`; None for the results or, without any, the logs.
        size: The rows in the sample.
        name: The metric that holds the labels.
        scale: "pass_fail", or "bounded" for 1 to 5.
        position: The row on screen, from 0; None for the first without a label.
    """

    dataset: str | None = None
    size: int = 50
    name: str = "human_ok"
    scale: str = "pass_fail"
    position: int | None = None


def selection(scope: Scope, state: State) -> Selection:
    """The sample."""
    rows = _population(scope, state)
    return Selection(rows.store, rows.table).matching({"id": _sample(scope, state)})


def code(scope: Scope, state: State) -> str:
    """Python for the sample, and for what its labels are good for."""
    rows = _population(scope, state)
    judge = next(iter(_judges(rows)), "your_judge_metric")
    return "\n".join(
        [
            f"rows = {rows.code()}",
            f"sample = rows.sample({state.size}, seed=0)",
            f"rows.agreement({judge!r}, {state.name!r})",
            f"rows.summary(metrics=[{judge!r}], calibrate={ ({judge: state.name})!r})",
        ]
    )


def choices(scope: Scope, state: State) -> Payload:
    """The datasets and scales on offer."""
    return {
        "dataset": _source(scope, state),
        "datasets": [{"value": key, "label": name} for key, (name, _) in scope.sources().items()],
        "scales": [{"value": key, "label": label} for key, label in _SCALES.items()],
    }


def current(scope: Scope, state: State) -> Payload:
    """The row to label, or the outcome once the sample has been gone through."""
    rows, ids = _population(scope, state), _sample(scope, state)
    if not ids:
        return {"advice": ("Nothing to label", "Choose a dataset that has successful calls.")}
    _check_name(rows, state)
    measured = table.measurements(rows, ids)
    given = [measured[row_id].get(state.name, {}).get("value") for row_id in ids]
    position = [*given, None].index(None) if state.position is None else state.position
    position = min(position, len(ids))
    found: Payload = {
        "position": position,
        "total": len(ids),
        "labelled": len(ids) - given.count(None),
    }
    if position == len(ids):
        return found | {"agreement": None if None in given else _agreement(rows, state.name)}
    row = detail.load(rows, [ids[position]])[ids[position]]
    answers = [one | {"given": one["value"] == given[position]} for one in _ANSWERS[state.scale]]
    return found | {"row": detail.reading(row), "answers": answers}


def label(scope: Scope, state: State, row_id: str, value: bool | int) -> None:
    """Store one label."""
    _check_name(_population(scope, state), state)
    scale = (1, 5) if state.scale == "bounded" else None
    give_label(scope.store, row_id, state.name, value, scale=scale)


def _source(scope: Scope, state: State) -> str:
    return state.dataset if state.dataset in scope.sources() else scope.subject().table


def _population(scope: Scope, state: State) -> Selection:
    _, rows = scope.sources()[_source(scope, state)]
    return rows.where(f"not {failed(rows)}")  # A failed call has no answer to judge.


def _sample(scope: Scope, state: State) -> list[str]:
    if not isinstance(state.size, int) or not 1 <= state.size <= MOST_ROWS:
        raise InputError(f"A sample has from 1 to {MOST_ROWS:,} rows, not {state.size!r}.")
    rows = _population(scope, state)
    # Labels alone must not draw it again, even from a dataset of the rows that lack one.
    key = ("sample", rows.dump(), state.size)
    return scope.remember(key, lambda: rows.shuffled_ids(state.size), rows.stored_table)


def _check_name(rows: Selection, state: State) -> None:
    rows.store.check_metric_names([state.name], rows.stored_table)
    for way in rows.definitions().get(state.name, []):
        if way.evaluator != HUMAN:
            raise InputError(
                f"{state.name!r} holds scores that labels would replace. Choose another name."
            )
        ends = (way.scale_low, way.scale_high)
        if (
            way.kind != state.scale
            or not way.higher_is_better
            or (way.kind == "bounded" and ends != (1, 5))
        ):
            raise InputError(
                f"{state.name!r} has labels on another scale. Choose that scale, or another name."
            )


def _judges(rows: Selection) -> list[str]:
    return [
        name
        for name, ways in rows.definitions().items()
        if any(way.evaluator != HUMAN and way.kind != "label" for way in ways)
    ]


def _agreement(rows: Selection, human: str) -> Payload:
    statistics = {"accuracy": "Same answer", "kappa": "Kappa", "spearman": "Rank correlation"}
    lines = []
    for judge in _judges(rows):
        try:
            found = agreement(rows, judge, human)
        except InputError:  # It scored none of the sample, or not in one way.
            continue
        table = found.df(list(statistics))
        cells = {row["statistic"]: _estimate(row) for row in table.to_dict("records")}
        lines.append([judge, f"{found.n:,}", *(cells.get(name, MISSING) for name in statistics)])
    return {"columns": ["Metric", "Rows", *statistics.values()], "rows": lines}


def _estimate(row: Mapping[Any, Any]) -> str:
    unit: Unit = "percent" if row["statistic"] == "accuracy" else "number"
    ends = interval(row["low"], row["high"], unit)
    return quantity(row["value"], unit) + ("" if ends == MISSING else f" ({ends})")


ACTIONS = (choices, current, label)
