"""The Label view: a label queue, a row at a time, with nothing that could sway the labeller."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from evalkit.analysis.agreement import agreement, people_agreement
from evalkit.analysis.label_queue import MOST_ROWS, LabelSample, usual_guides
from evalkit.analysis.summary import summarize
from evalkit.core.errors import InputError
from evalkit.core.values import plain, to_json
from evalkit.display.formats import MISSING, Unit, counted, interval, quantity, unit_of
from evalkit.display.views import detail
from evalkit.display.views.payload import Code, Payload, call
from evalkit.display.views.scope import View, ViewScope
from evalkit.store.annotations import give_label, labeller_of, refuse_scores
from evalkit.store.filters import Match
from evalkit.store.labels import people_labels
from evalkit.store.selection import Selection

_FIRST_SIZE, _ROWS_AHEAD, _MOST_ANSWERS = 50, 3, 20
_SCALES = {"pass_fail": "Pass or fail", "bounded": "1 to 5"}
_GRADES = ("Unacceptable", "Poor", "Average", "Good", "Exceptional")


@dataclass(frozen=True)
class LabelState:
    """What is labelled, and how.

    Attributes:
        dataset: A key of `ViewScope.sources`; None for the results or, without any, the logs.
        size: The rows in the sample; None for as many as it had before.
        name: The metric that holds the labels.
        scale: "pass_fail", or "bounded" for 1 to 5.
        guide: As for `Dataset.label_queue`.
        by: The person's name; empty for none.
        position: The row on screen, from 0; None for the first without a label.
    """

    dataset: str | None = None
    size: int | None = None
    name: str = "human_ok"
    scale: str = "pass_fail"
    guide: Sequence[str] | None = None
    by: str = ""
    position: int | None = None

    @property
    def person(self) -> str | None:
        """The name as labels have it."""
        return labeller_of(self.by.strip() or None)


class Answers(NamedTuple):
    """What a person may say of a row: each `key`, `label` and `value`, and the scale of grades."""

    keys: list[Payload]
    scale: tuple[int, int] | None = None


def answers_for(sample: LabelSample, wanted: Any = None) -> Answers:
    """The answers on a scale, of some classes, or else like a metric's earlier labels."""
    earlier = next(iter(sample.rows.definitions().get(sample.metric, ())), None)
    ends = earlier and [earlier.scale_low, earlier.scale_high]
    if wanted is None and earlier and earlier.kind == "label":
        given = people_labels(sample.rows.everything(), sample.metric, "label is not null")
        wanted = sorted(set(given["label"].to_pylist()))
    elif wanted is None and earlier and earlier.kind != "pass_fail":
        wanted = ends
    choices: Iterable[tuple[str, str, Any]]
    match wanted := plain(wanted):
        case None | "pass_fail":
            is_good = earlier is None or earlier.higher_is_better
            words = ("Pass", "Fail") if is_good else ("Yes", "No")
            kind, scale, choices = "pass_fail", None, zip("yn", words, (True, False), strict=True)
        case [int() | float() as low, int() | float() as high] if (
            low % 1 == high % 1 == 0 and 0 < high - low < _MOST_ANSWERS
        ):
            kind, scale = "bounded", (int(low), int(high))
            grades = range(scale[0], scale[1] + 1)
            is_usual = scale == (1, 5) and (earlier is None or earlier.higher_is_better)
            names = _GRADES if is_usual else [str(x) * (not 0 <= x <= 9) for x in grades]
            choices = zip(map(_key, grades), names, grades, strict=True)
        case [_, _, *_] if len(wanted) <= _MOST_ANSWERS and all(isinstance(x, str) for x in wanted):
            kind, scale = "label", None
            choices = zip(map(_key, range(1, len(wanted) + 1)), wanted, wanted, strict=True)
        case _:
            raise InputError(
                "scale= takes the lowest and highest grade, such as (1, 5), or a list of classes, "
                f"for 2 to {_MOST_ANSWERS} answers. It cannot be {wanted!r:.80}."
            )
    if earlier and (earlier.kind != kind or (scale and list(scale) != ends)):
        raise InputError(
            f"{sample.metric!r} has labels on another scale. Choose that scale, or another name."
        )
    return Answers([{"key": key, "label": word, "value": x} for key, word, x in choices], scale)


def _key(number: int) -> str:
    return str(number) if 0 <= number <= 9 else ""


def selection(scope: ViewScope, state: LabelState) -> Selection:
    """The sample."""
    return _sample(scope, state).selection(state.size)


def code(scope: ViewScope, state: LabelState) -> str:
    """Python for the queue, and for what its labels are good for."""
    sample, rows, human = _sample(scope, state), _population(scope, state), state.name
    guide = {} if state.guide is None else {"guide": Code(repr(list(state.guide)))}
    lines = [
        f"rows = {scope.code(rows)}",
        f"queue = {call('rows.label_queue', human, n=_size(sample, state), **guide)}",
        f"sample = {sample.selection(state.size).code()}",
    ]
    for judge in list(_agreements(rows, human))[:1]:
        lines.append(f"rows.agreement({judge!r}, {human!r})")
        with suppress(InputError):
            if summarize(rows, None, judge, calibrate={judge: human})["mean"].notna().any():
                lines.append(f"rows.summary(metrics=[{judge!r}], calibrate={ ({judge: human})!r})")
    return "\n".join(lines)


def choices(scope: ViewScope, state: LabelState) -> Payload:
    """The datasets, scales and guides on offer."""
    scope.samples.clear()
    guides = [{"value": None, "label": "Your evaluators"}, {"value": [], "label": "Chance alone"}]
    guides += [{"value": [name], "label": name} for name in usual_guides(_population(scope, state))]
    size = state.size or _FIRST_SIZE
    with suppress(InputError):  # `current` reports it, under the controls that can mend it.
        size = _size(_sample(scope, state), state)
    return {
        "dataset": _source(scope, state),
        "size": size,
        "datasets": [{"value": key, "label": name} for key, (name, _) in scope.sources().items()],
        "scales": [{"value": key, "label": label} for key, label in _SCALES.items()],
        "guides": guides if len(guides) > 2 else [],
    }


def current(scope: ViewScope, state: LabelState, position: int | None = None) -> Payload:
    """The row to label and the next few, or the outcome once the sample has been gone through."""
    sample = _sample(scope, state)
    chosen = sample.chosen(state.size)
    if not (ids := list(chosen["id"])):
        return {"advice": ("Nothing to label", "Choose a dataset that has successful calls.")}
    answers, own = _answers(sample, state), sample.given_by(state.person)
    labelled = chosen.dropna(subset="value")
    done = set(own if state.person else labelled["id"])
    skipped = [place for place, row_id in enumerate(ids) if row_id not in done]
    wanted = (position, state.position, *skipped, len(ids))
    position = min(next(place for place in wanted if place is not None), len(ids))
    ahead = ids[position : position + 1 + _ROWS_AHEAD]
    rows = detail.load(sample.rows, ahead)
    found = {
        "position": position,
        "total": len(ids),
        "labelled": len(ids) - len(skipped),
        "answers": answers.keys,
        "rows": [detail.reading(rows[x], scope.files) | _said(own.get(x, {})) for x in ahead],
        "agreement": None,
    }
    if (measure := sample.measure()) is None:
        return found
    estimate, unit = sample.estimate(labelled, measure), unit_of(state.name, measure.scale.kind)
    low, high = estimate.interval()
    # Only the width until the end: the mean would tell a labeller what to expect.
    if low is not None and high is not None:
        found["margin"] = "±" + quantity((high - low) / 2, unit, signed=True).lstrip("+")
    if position == len(ids) and not skipped:
        said = f"{state.name} is {quantity(estimate.value, unit)} ({interval(low, high, unit)})."
        shared, alpha = people_agreement(sample.selection(), state.name)
        if alpha.value is not None:
            said += (
                f" On {counted(shared, 'row')}, people agree with alpha {quantity(alpha.value)}."
            )
        found |= {"outcome": said, "agreement": _agreement_table(sample.rows, state.name)}
    return found


def label(
    scope: ViewScope,
    state: LabelState,
    row_id: str,
    value: bool | int,
    reason: str | None = None,
    expected: str | None = None,
) -> None:
    """Store one label. The first fixes the sample, whatever rows come later."""
    sample = _sample(scope, state)
    scale = _answers(sample, state).scale
    sample.save()
    said = {"reason": reason or None, "expected": expected or None, "by": state.person}
    give_label(scope.store, row_id, state.name, value, scale=scale, higher_is_better=None, **said)


def _said(given: Mapping[str, Any]) -> Payload:
    notes = {"reason": given.get("reason"), "expected": given.get("corrected")}
    return {"given": given.get("value"), **{name: text for name, text in notes.items() if text}}


def _answers(sample: LabelSample, state: LabelState) -> Answers:
    refuse_scores(sample.rows.store, sample.rows.stored_table, state.name)
    return answers_for(sample, (1, 5) if state.scale == "bounded" else "pass_fail")


def _source(scope: ViewScope, state: LabelState) -> str:
    return state.dataset if state.dataset in scope.sources() else scope.subject().table


def _population(scope: ViewScope, state: LabelState) -> Selection:
    return scope.sources()[_source(scope, state)][1]


def _size(sample: LabelSample, state: LabelState) -> int:
    return state.size or len(sample.record.picks) or _FIRST_SIZE


def _sample(scope: ViewScope, state: LabelState) -> LabelSample:
    """The queue, with as many rows chosen as were asked for."""
    if (
        not isinstance(size := _FIRST_SIZE if state.size is None else state.size, int)
        or not 1 <= size <= MOST_ROWS
    ):
        raise InputError(f"A sample has from 1 to {MOST_ROWS:,} rows, not {size!r}.")
    rows = _population(scope, state)
    key = to_json([rows.dump(), state.name, state.guide, state.size])
    if key not in scope.samples:
        sample = LabelSample(rows, state.name, size, state.guide, 0)
        sample.grow(_size(sample, state), sample.chosen())
        scope.samples.clear()  # Each holds a digest for every row of its dataset.
        scope.samples[key] = sample
    return scope.samples[key]


def _agreements(rows: Selection, human: str) -> dict[str, Any]:
    """How far each evaluator's metric agrees with the labels."""
    # Rows that were picked for having no label have left their filter by now.
    others = (c for c in rows.conditions if not (isinstance(c, Match) and c.column == human))
    rows, found = replace(rows, conditions=tuple(others)), {}
    for name in usual_guides(rows):
        with suppress(InputError):  # It scored none of the labelled rows, or not in one way.
            found[name] = agreement(rows, name, human)
    return found


def _agreement_table(rows: Selection, human: str) -> Payload:
    statistics = {"accuracy": "Same answer", "kappa": "Kappa", "spearman": "Rank correlation"}
    lines = []
    for judge, found in _agreements(rows, human).items():
        table = found.df(list(statistics))
        cells = {row["statistic"]: _estimate(row) for row in table.to_dict("records")}
        lines.append([judge, f"{found.n:,}", *(cells.get(name, MISSING) for name in statistics)])
    return {"columns": ["Metric", "Rows", *statistics.values()], "rows": lines}


def _estimate(row: Mapping[Any, Any]) -> str:
    unit: Unit = "percent" if row["statistic"] == "accuracy" else "number"
    ends = interval(row["low"], row["high"], unit)
    return quantity(row["value"], unit) + ("" if ends == MISSING else f" ({ends})")


VIEW = View(LabelState, (choices, current, label), code, selection)
