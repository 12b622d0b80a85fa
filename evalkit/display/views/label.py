"""The Label view: a random sample, a row at a time, with nothing that could sway the labeller."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from evalkit.analysis.agreement import agreement
from evalkit.analysis.measures import HUMAN
from evalkit.analysis.summary import summarize
from evalkit.core.errors import InputError
from evalkit.core.values import to_json
from evalkit.display.formats import MISSING, Unit, interval, quantity
from evalkit.display.views import detail
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import View, ViewScope
from evalkit.store.annotations import give_label
from evalkit.store.selection import Selection
from evalkit.store.views import field

# A sample is a document from its first label on. It lists digests, so that deleting a row whose
# id says something leaves no trace here.
_KIND = "label_samples"
_FIRST_SIZE, _ROWS_AHEAD = 50, 3
_MOST_ROWS = 10_000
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
class LabelState:
    """What is labelled, and how.

    Attributes:
        dataset: A key of `ViewScope.sources`; None for the results or, without any, the logs.
        size: The rows in the sample; None for as many as it had before.
        name: The metric that holds the labels.
        scale: "pass_fail", or "bounded" for 1 to 5.
        position: The row on screen, from 0; None for the first without a label.
    """

    dataset: str | None = None
    size: int | None = None
    name: str = "human_ok"
    scale: str = "pass_fail"
    position: int | None = None


def selection(scope: ViewScope, state: LabelState) -> Selection:
    """The sample."""
    return _population(scope, state).everything().matching({"id": _ids(scope, state)})


def code(scope: ViewScope, state: LabelState) -> str:
    """Python for the sample, and for what its labels are good for."""
    rows, sample, human = _population(scope, state), selection(scope, state), state.name
    lines = [f"rows = {scope.code(rows)}", f"sample = {sample.code()}"]
    for judge in list(_agreements(sample, human))[:1]:
        lines.append(f"sample.agreement({judge!r}, {human!r})")
        with suppress(InputError):  # As when the rows are those that have no label.
            if summarize(rows, None, judge, calibrate={judge: human})["mean"].notna().any():
                lines.append(f"rows.summary(metrics=[{judge!r}], calibrate={ ({judge: human})!r})")
    return "\n".join(lines)


def choices(scope: ViewScope, state: LabelState) -> Payload:
    """The datasets and scales on offer."""
    return {
        "dataset": _source(scope, state),
        "size": state.size or _kept(scope, state).get("size", _FIRST_SIZE),
        "datasets": [{"value": key, "label": name} for key, (name, _) in scope.sources().items()],
        "scales": [{"value": key, "label": label} for key, label in _SCALES.items()],
    }


def current(scope: ViewScope, state: LabelState, position: int | None = None) -> Payload:
    """The row to label and the next few, or the outcome once the sample has been gone through."""
    sample, ids = selection(scope, state), _ids(scope, state)
    if not ids:
        return {"advice": ("Nothing to label", "Choose a dataset that has successful calls.")}
    _check_name(sample, state)
    value = field(state.name, "value")
    labels = sample.with_columns(value).query(f"select id, {value} as value from rows")
    given = {one["id"]: one["value"] for one in labels.to_pylist()}
    skipped = [place for place, row_id in enumerate(ids) if given.get(row_id) is None]
    wanted = (position, state.position, *skipped, len(ids))
    position = min(next(place for place in wanted if place is not None), len(ids))
    ahead = ids[position : position + 1 + _ROWS_AHEAD]
    rows = detail.load(sample, ahead)
    finished = position == len(ids) and not skipped
    return {
        "position": position,
        "total": len(ids),
        "labelled": len(ids) - len(skipped),
        "answers": _ANSWERS[state.scale],
        "rows": [detail.reading(rows[x], scope.files) | {"given": given.get(x)} for x in ahead],
        "agreement": _agreement_table(sample, state.name) if finished else None,
    }


def label(scope: ViewScope, state: LabelState, row_id: str, value: bool | int) -> None:
    """Store one label. The first fixes the sample, whatever rows come later."""
    _check_name(_population(scope, state), state)
    name, sample = _name(scope, state), _sample(scope, state)
    if scope.store.documents.get(_KIND, name) != sample:
        scope.store.documents.put(_KIND, name, sample)
    scale = (1, 5) if state.scale == "bounded" else None
    give_label(scope.store, row_id, state.name, value, scale=scale)


def _source(scope: ViewScope, state: LabelState) -> str:
    return state.dataset if state.dataset in scope.sources() else scope.subject().table


def _population(scope: ViewScope, state: LabelState) -> Selection:
    _, rows = scope.sources()[_source(scope, state)]
    return rows.where(f"not {rows.stored.failed}")  # A failed call has no answer to judge.


def _name(scope: ViewScope, state: LabelState) -> str:
    """The name of the sample's document."""
    rows = to_json(_population(scope, state).dump())
    return f"{state.name} {hashlib.sha256(rows.encode()).hexdigest()[:16]}"


def _kept(scope: ViewScope, state: LabelState) -> dict[str, Any]:
    """The larger of the samples that were begun and that this explorer drew, if there is one."""
    name = _name(scope, state)
    found = [scope.store.documents.get(_KIND, name) or {}, scope.samples.get(name, {})]
    return max(found, key=lambda sample: sample.get("size", 0))


def _sample(scope: ViewScope, state: LabelState) -> dict[str, Any]:
    """The `size` that was asked for, and the `digests` of the rows' ids. It only ever grows."""
    kept, name = _kept(scope, state), _name(scope, state)
    size = kept.get("size", _FIRST_SIZE) if state.size is None else state.size
    if not isinstance(size, int) or not 1 <= size <= _MOST_ROWS:
        raise InputError(f"A sample has from 1 to {_MOST_ROWS:,} rows, not {size!r}.")
    digests = kept.get("digests", [])
    may_fill = len(digests) < size and scope.store.documents.get(_KIND, name) is None
    if size > kept.get("size", 0) or may_fill:
        drawn = _population(scope, state).shuffled_ids(size + len(digests))
        more = (hashlib.md5(one.encode(), usedforsecurity=False).hexdigest() for one in drawn)
        kept = {"size": size, "digests": list(dict.fromkeys([*digests, *more]))[:size]}
    elif size < kept["size"] and scope.store.documents.get(_KIND, name) is None:
        kept = {"size": size, "digests": digests[:size]}
    scope.samples[name] = kept
    return kept


def _ids(scope: ViewScope, state: LabelState) -> list[str]:
    """The ids of the sample's rows in their order, less any that have been deleted."""
    digests = _sample(scope, state)["digests"][: state.size]
    rows = _population(scope, state).everything()

    def find() -> list[str]:
        sql = "select md5(id), id from rows where md5(id) in (select unnest($digests::varchar[]))"
        found = dict(zip(*rows.query(sql, {"digests": digests}).to_pydict().values(), strict=True))
        return [found[digest] for digest in digests if digest in found]

    return scope.remember(("sample", rows.table, digests), find, rows.stored_table)


def _check_name(rows: Selection, state: LabelState) -> None:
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


def _agreements(sample: Selection, human: str) -> dict[str, Any]:
    """How far each evaluator's metric agrees with the labels."""
    found = {}
    for name, ways in sample.definitions().items():
        if any(way.evaluator != HUMAN and way.kind != "label" for way in ways):
            with suppress(InputError):  # It scored none of the labelled rows, or not in one way.
                found[name] = agreement(sample, name, human)
    return found


def _agreement_table(sample: Selection, human: str) -> Payload:
    statistics = {"accuracy": "Same answer", "kappa": "Kappa", "spearman": "Rank correlation"}
    lines = []
    for judge, found in _agreements(sample, human).items():
        table = found.df(list(statistics))
        cells = {row["statistic"]: _estimate(row) for row in table.to_dict("records")}
        lines.append([judge, f"{found.n:,}", *(cells.get(name, MISSING) for name in statistics)])
    return {"columns": ["Metric", "Rows", *statistics.values()], "rows": lines}


def _estimate(row: Mapping[Any, Any]) -> str:
    unit: Unit = "percent" if row["statistic"] == "accuracy" else "number"
    ends = interval(row["low"], row["high"], unit)
    return quantity(row["value"], unit) + ("" if ends == MISSING else f" ({ends})")


VIEW = View(LabelState, (choices, current, label), code, selection)
