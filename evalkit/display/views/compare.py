"""The Compare view: the verdict, the differences, the grid, and the way to their cases."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from evalkit.analysis.columns import column_sql, has_cases, is_period
from evalkit.analysis.compare import Evidence, compare
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.gate import why_nothing
from evalkit.analysis.groups import SETUP, VARIANT, Cell, grouped, split_unlike, varying
from evalkit.analysis.pairing import CHANGES, Change
from evalkit.analysis.provenance import provenance
from evalkit.analysis.sides import Side, every_side, require_alike
from evalkit.analysis.summary import summarize
from evalkit.core.errors import EvalkitError, InputError
from evalkit.display import charts, verdicts
from evalkit.display.cards import Card
from evalkit.display.charts import theme
from evalkit.display.executions import predecessors, shared_setup
from evalkit.display.views import changes, payload, topics
from evalkit.display.views.payload import Payload, options
from evalkit.display.views.scenarios import group_condition, group_sql
from evalkit.display.views.scope import View, ViewScope, Within, drop_downs, narrowed, values_of
from evalkit.stats.verdicts import Decision
from evalkit.store.filters import Expression
from evalkit.store.selection import Selection
from evalkit.store.sql import literal

_RESULT_COLUMNS = ("execution", "prompt", "model", "target")
_LOG_COLUMNS = ("model", "provider", "name", "kind")
_ALWAYS_OFFERED = ("cost", "duration_ms", "tokens_out", "thumbs_up")
_MOST_GROUPS = 200
_GRID = ("model", "prompt")
# With more variants or longer names than this, a chart needs the whole width.
_FEW_VARIANTS, _SHORT_NAME = 8, 26


@dataclass(frozen=True)
class CompareState:
    """What is compared, and which of its cases are shown. What is left empty has a default.

    Attributes:
        by: The columns that tell the variants apart.
        baseline: The baseline's label.
        candidates: The labels of the variants that are set against it.
        metrics: The metrics to compare.
        within: The values to which the other columns are narrowed.
        group: The scenario, or the group of scenarios, to which the results are narrowed.
        options: Further arguments of `compare`.
        variant: The variant whose cases are shown.
        metric: The metric by which they are ranked.
        change: Only the cases that had this change.
        page: The page of cases, from 0.
    """

    by: Sequence[str] = ()
    baseline: str | None = None
    candidates: Sequence[str] = ()
    metrics: Sequence[str] = ()
    within: Within = field(default_factory=dict)
    group: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    variant: str | None = None
    metric: str | None = None
    change: Change | None = None
    page: int = 0


@dataclass(frozen=True)
class Setup:
    """A state with its defaults filled in, and the rows and variants that it comes to.

    Attributes:
        shared: The executions that are compared, and the models or prompts that all of them ran.
        notes: What that leaves out.
    """

    rows: Selection
    by: list[str]
    within: Within
    sides: dict[str, Side]
    baseline: str | None
    candidates: list[str]
    shared: Within = field(default_factory=dict)
    notes: Sequence[str] = ()

    @property
    def compared(self) -> Selection:
        """The rows that `compare` is given."""
        return narrowed(self.rows, self.shared)

    def arguments(self, state: CompareState) -> dict[str, Any]:
        """The arguments of `compare`."""
        everyone = len(self.candidates) == len(self.sides) - 1
        return {
            "by": self.by[0] if len(self.by) == 1 else self.by,
            "baseline": self.baseline,
            "candidates": None if everyone else self.candidates,
            "metrics": list(state.metrics) or None,
            **state.options,
        }


def state_of(comparison: Evidence) -> CompareState:
    """The state that shows a comparison that was made in Python."""
    names = dict.fromkeys(measure.name for measure in comparison.measures.values())
    return CompareState(
        by=comparison.by,
        baseline=comparison.baseline,
        candidates=comparison.variants,
        metrics=list(names) if comparison.asked else [],
        within={"execution": None},
        options={"include_errors": comparison.include_errors, "cluster": comparison.cluster},
    )


def _setup(scope: ViewScope, state: CompareState) -> Setup:
    """Fill in what a state leaves open."""
    by = list(state.by or _default_grouping(scope))
    within = {**_default_within(scope, by), **state.within}
    rows = _in_group(narrowed(scope.subject(), within), state.group)
    cells = scope.cells(rows, by)
    runs = scope.remember(("runs", rows.dump(), by), lambda: provenance(rows, cells))
    sides = {side.label: side for side in every_side(cells, by, runs)}
    # Of many builds, the question is what the newest changed.
    usual = list(sides)[-2:] if by in (["execution"], ["run"]) else list(sides)
    if by == ["execution"] and len(sides) > 2 and state.baseline not in sides:
        key = ("before", rows.dump())
        before = scope.remember(key, lambda: predecessors(rows, usual[1], list(sides)))
        usual = [*before[:1], usual[1]] if before else usual
    baseline = state.baseline if state.baseline in sides else next(iter(usual), None)
    chosen = [label for label in state.candidates if label in sides] or usual
    setup = Setup(rows, by, within, sides, baseline, [one for one in chosen if one != baseline])
    if baseline is None:
        return setup
    compared = [sides[label] for label in (baseline, *setup.candidates)]
    shared, notes = (
        shared_setup([side.cells for side in compared]) if by == ["execution"] else ({}, [])
    )
    # An interval allows for the variants that were passed over, but executions simply follow each
    # other. A comparison that was made in Python stays as it was made.
    in_turn = not scope.comparison.rivals if scope.comparison else by in (["execution"], ["run"])
    if in_turn and len(compared) < len(sides) and set(by) <= {*VARIANT, "run"}:
        shared |= {name: list(dict.fromkeys(s.values[name] for s in compared)) for name in by}
    return dataclasses.replace(setup, shared=shared, notes=notes)


def _controls(scope: ViewScope, setup: Setup, group: str, metrics: Sequence[str]) -> Payload:
    """What each control offers, and what it has chosen."""
    whole = scope.subject()
    ways = dict.fromkeys(map(tuple, [*_groupings(scope), setup.by]))
    offered = dict.fromkeys(
        [
            *whole.definitions(),
            *(
                x
                for x in _ALWAYS_OFFERED
                if x.replace("thumbs_up", "feedback") in whole.stored.columns
            ),
            *metrics,
        ]
    )
    columns = VARIANT if has_cases(whole) else _own_columns(whole)
    others = [name for name in columns if name not in setup.by]
    return {
        "by": {
            "chosen": setup.by,
            "options": [{"value": way, "label": " and ".join(way)} for way in ways],
        },
        "baseline": {"chosen": setup.baseline, "options": options(setup.sides)},
        "candidates": {
            "chosen": setup.candidates,
            "options": options(label for label in setup.sides if label != setup.baseline),
        },
        "metrics": {"chosen": list(dict.fromkeys(metrics)), "options": options(offered)},
        "within": drop_downs(
            scope.cells(whole, () if has_cases(whole) else others), others, setup.within
        ),
        "groups": {
            "chosen": group,
            "options": [
                {"value": path, "label": path or "All"}
                for path in sorted({"", group, *_scenario_groups(scope)})
            ],
        },
    }


def _scenario_groups(scope: ViewScope) -> list[str]:
    """The largest groups in the first two levels of the scenarios' names."""
    if not has_cases(rows := scope.subject()):
        return []
    sql = f"""select path from (
            select unnest(list_distinct([{group_sql(1)}, {group_sql(2)}])) as path
            from (select distinct scenario from rows)
        ) group by path having count(*) > 1 order by count(*) desc, path limit {_MOST_GROUPS}"""
    return scope.remember("groups", lambda: list(rows.query(sql)["path"].to_pylist()))


def _groupings(scope: ViewScope) -> list[list[str]]:
    """The ways in which the rows can be compared, the likeliest first."""
    rows = scope.subject()
    columns = _RESULT_COLUMNS if has_cases(rows) else _own_columns(rows)
    cells = scope.cells(rows, () if has_cases(rows) else columns)
    ways = [[name] for name in columns if len(grouped(cells, [name])) > 1]
    if has_cases(rows):
        ways.append(split_unlike(cells, varying(rows, cells)))
    if rows.table == "history":
        ways.insert(0, ["run"])
    return [way for way in ways if way] or [[columns[0]]]


def _own_columns(rows: Selection) -> list[str]:
    """What rows without cases can be compared by. Sessions have only their time."""
    return [name for name in _LOG_COLUMNS if name in rows.stored.columns] or ["day"]


def _default_grouping(scope: ViewScope) -> list[str]:
    """The likeliest way to compare the rows that does not set unlike things side by side."""

    def is_kept(cell: Cell, setup: Setup) -> bool:
        return all(cell.values[name] in (kept or ()) for name, kept in setup.shared.items())

    ways = _groupings(scope)
    for by in ways:
        with suppress(InputError):
            setup = _setup(scope, CompareState(by))
            sides = {
                label: dataclasses.replace(side, cells=[c for c in side.cells if is_kept(c, setup)])
                for label, side in setup.sides.items()
            }
            for label in setup.candidates:
                require_alike(setup.rows, sides[str(setup.baseline)], sides[label])
            if setup.candidates:
                return by
    return ways[0]


def _default_within(scope: ViewScope, by: Sequence[str]) -> Within:
    """Models and prompts are compared in the newest execution that has several, not across all."""
    rows = scope.subject()
    if not has_cases(rows) or not set(by) <= set(SETUP):
        return {}
    executions = grouped(scope.cells(rows), ["execution"])
    if len(executions) > 1:
        for name in reversed(scope.executions(rows)):
            if len(grouped(executions.get((name,), []), by)) > 1:
                return {"execution": [name]}
    return {}


# What the page asks for


def selection(scope: ViewScope, state: CompareState) -> Selection:
    """The rows that are compared."""
    return _comparison(scope, state).rows


def code(scope: ViewScope, state: CompareState) -> str:
    """Python for the comparison, its chart and the cases on screen."""
    setup, comparison = _setup(scope, state), _comparison(scope, state)
    arguments, rows = setup.arguments(state), scope.code(setup.compared)
    if scope.comparison and len(scope.comparison.given) == 2:
        chosen = (
            _in_group(narrowed(one, setup.within), state.group) for one in scope.comparison.given
        )
        old, rows = map(scope.code, chosen)
        arguments |= {"by": None, "candidates": None, "baseline": payload.Code(old)}
    lines = [f"change = {payload.call(f'{rows}.compare', **arguments)}", "change.plot().show()"]
    if comparison.contrasts and (contrast := _focus(comparison, state)).paired:
        variant = contrast.side.label if len(comparison.variants) > 1 else None
        listing = payload.call("change.cases", variant, contrast.metric, change=state.change)
        lines.append(listing + """.query("change == 'error'")""" * (state.change == "error"))
    return "\n".join(lines)


def card(scope: ViewScope, state: CompareState) -> Card:
    """The comparison in words, with the verdict that is on screen first."""
    comparison = _comparison(scope, state)
    made = verdicts.comparison_card(comparison)
    if not comparison.contrasts:
        return made
    first = verdicts.sentences(comparison)[comparison.contrasts.index(_focus(comparison, state))]
    where = f", where {words}" if (words := _setup(scope, state).compared.describe()) else ""
    sentences = list(dict.fromkeys([first, *made.sentences]))
    return dataclasses.replace(made, title=made.title + where, sentences=sentences)


def overview(scope: ViewScope, state: CompareState) -> Payload:
    """The controls, the verdict and the charts; or, with the controls, why there are none."""
    setup = _setup(scope, state)
    if len(setup.sides) < 2 and not (state.group or any(setup.within.values())):
        advice = "Run the same cases under a second execution, model or prompt, or import some."
        return {"advice": ("It takes two variants to compare", advice)}
    try:
        comparison = _comparison(scope, state)
    except InputError as error:
        advice = f"{error}\nThe controls above can do that too."
        offer = _controls(scope, setup, state.group, state.metrics)
        return {"controls": offer, "advice": ("Not comparable", advice)}
    compared = [measure.name for measure in comparison.measures.values()]
    offer = _controls(scope, setup, state.group, state.metrics or compared)
    if not comparison.contrasts:
        advice = why_nothing(comparison.pairing.sides)
        return {"controls": offer, "advice": ("Nothing was compared", advice)}
    contrast = _focus(comparison, state)
    place, table = comparison.contrasts.index(contrast), comparison.df()
    names = list(comparison.keys)
    narrow = len(names) <= _FEW_VARIANTS and max(map(len, names)) <= _SHORT_NAME
    width = min(scope.width, theme.HALF_PAGE) if narrow else scope.width
    return {
        "controls": offer,
        "verdict": table["verdict"][place],
        "sentence": verdicts.sentences(comparison)[place],
        "notes": [*setup.notes, *verdicts.notes(comparison)],
        "crashes": changes.crashes(comparison, contrast),
        "focus": [contrast.side.label, contrast.metric],
        "differences": payload.chart(charts.differences(table, setup.baseline, width)),
        "narrow": narrow,
        **_means(scope, state, contrast, narrow, width),
    }


def pooled(scope: ViewScope, state: CompareState) -> Payload | None:
    """The difference in focus for each of the models or prompts that it pools."""
    setup, comparison = _setup(scope, state), _compared(scope, state)
    # Executions that cannot be compared whole may still match variant by variant.
    focus = _focus(comparison, state) if comparison else None
    if not setup.candidates or (focus is None and setup.by != ["execution"]):
        return None
    sides = [
        setup.sides[str(x)]
        for x in (setup.baseline, focus.side.label if focus else setup.candidates[0])
    ]
    key = (
        "pooled",
        setup.rows.dump(),
        [side.values for side in sides],
        focus and focus.metric,
        state.options,
    )
    found = scope.remember(
        key, lambda: changes.pooled(setup.rows, sides[0], sides[1], focus, **state.options)
    )
    kept = {"by": setup.by, "baseline": setup.baseline, "candidates": setup.candidates}
    kept |= {"variant": sides[1].label, "metric": focus.metric if focus else None}
    for part in found["parts"] if found else ():
        part["state"] = kept | {"within": {**setup.within, **part["within"]}}
    return found


def losses(scope: ViewScope, state: CompareState) -> Payload | None:
    """Where the cases that got worse are, on the difference in focus."""
    if not (comparison := _compared(scope, state)):
        return None
    contrast = _focus(comparison, state)
    key = (
        "losses",
        comparison.rows.dump(),
        comparison.keys,
        contrast.side.label,
        contrast.metric,
        state.options,
    )
    return scope.remember(key, lambda: changes.losses(comparison, contrast, state.group))


def failure_modes(scope: ViewScope, state: CompareState, group: bool = False) -> Payload | None:
    """How the regressions on the difference in focus fail or, unless `group`, an offer of that."""
    if not (comparison := _compared(scope, state)):
        return None
    return topics.regression_modes(comparison, _focus(comparison, state), group)


def cases(scope: ViewScope, state: CompareState) -> Payload | None:
    """A page of the cases behind the difference in focus, regressions first."""
    if not (comparison := _compared(scope, state)):
        return None
    if state.change not in (None, *CHANGES):
        raise InputError(f"There is no change {state.change!r}.")
    contrast = _focus(comparison, state)
    variant = comparison.baseline if state.variant == comparison.baseline else contrast.side.label
    if variant == comparison.baseline or not contrast.paired:
        rows = _rows_with(comparison.rows, comparison.keys[str(variant)])
        found = changes.alone(rows, str(variant), contrast.measure, state.page, scope.files)
    else:
        found = changes.paired(comparison, contrast, state.change, state.page, scope.files)
    baseline = {"value": comparison.baseline, "label": f"{comparison.baseline} (baseline)"}
    return found | {
        "variant": variant,
        "variants": [*payload.options(comparison.variants), baseline],
        "metric": contrast.metric,
        "metrics": payload.options(comparison.metrics),
    }


def pick(scope: ViewScope, state: CompareState, model: Any, prompt: Any) -> Payload:
    """The changes of state that show the cases of one cell of the grid."""
    setup, cell = _setup(scope, state), {"model": model, "prompt": prompt}
    contrast = _focus(_comparison(scope, state), state)
    wanted = {name: cell.get(name, value) for name, value in contrast.side.values.items()}
    narrowing = {name: [value] for name, value in cell.items() if name not in setup.by}
    chosen: Payload = {"within": {**state.within, **narrowing}, "metric": contrast.metric}
    label = next((name for name, side in setup.sides.items() if side.values == wanted), None)
    if label not in (None, setup.baseline, *setup.candidates):
        chosen["candidates"] = [*setup.candidates, label]
    return chosen | {"variant": label, "change": None, "page": 0}


def _comparison(scope: ViewScope, state: CompareState) -> Evidence:
    setup = _setup(scope, state)
    arguments = setup.arguments(state)
    key = ("comparison", setup.compared.dump(), arguments)
    return scope.remember(key, lambda: compare(setup.compared, **arguments))


def _compared(scope: ViewScope, state: CompareState) -> Evidence | None:
    """The comparison, if it has any rows. Where it has none, the overview says why."""
    with suppress(EvalkitError):
        if (comparison := _comparison(scope, state)).contrasts:
            return comparison
    return None


def _in_group(rows: Selection, group: str) -> Selection:
    return rows.narrow(Expression(group_condition(group))) if group else rows


def _rows_with(rows: Selection, values: Mapping[str, Any]) -> Selection:
    """The rows of a variant, which may be a period of time or one of two datasets."""
    for name, value in values.items():
        if is_period(rows, name) or (name == "dataset" and rows.dataset):
            same = f"is not distinct from {'null' if value is None else literal(str(value))}"
            rows = rows.narrow(Expression(f"{column_sql(rows, name)} {same}"))
        else:
            rows = narrowed(rows, {name: [value]})
    return rows


def _focus(comparison: Evidence, state: CompareState) -> Contrast:
    """The difference that was clicked or, failing that, the one that matters most."""

    def rank(finding: tuple[Contrast, Decision]) -> tuple[bool, bool, int, float]:
        contrast, decision = finding
        return (
            contrast.metric != state.metric,
            contrast.side.label != state.variant,
            verdicts.urgency(decision.verdict),
            1 if decision.p is None else decision.p,
        )

    return min(comparison.findings, key=rank)[0]


def _has_grid(scope: ViewScope, rows: Selection) -> bool:
    cells = scope.cells(rows)
    return has_cases(rows) and all(len(values_of(cells, name)) > 1 for name in _GRID)


def _means(
    scope: ViewScope, state: CompareState, contrast: Contrast, narrow: bool, width: int
) -> Payload:
    """The model by prompt grid of the metric in focus or, where there is no grid, its scores."""
    setup, comparison = _setup(scope, state), _comparison(scope, state)
    metrics, errors, cluster = (
        [contrast.measure.name],
        comparison.include_errors,
        comparison.cluster,
    )

    def summary(rows: Selection, by: list[str]) -> pd.DataFrame:
        made = scope.remember(
            ("means", rows.dump(), by, metrics, errors, cluster),
            lambda: summarize(rows, by, metrics, include_errors=errors, cluster=cluster),
        )
        label = contrast.measure.label
        return made[made["label"] == label] if label is not None and "label" in made else made

    # Every column that has one value in the cases on show. The grid keeps its own two open.
    fixed = {name: chosen[-1] for name, chosen in setup.within.items() if chosen}
    fixed |= comparison.keys.get(str(state.variant), contrast.side.values)
    outside = {name: value for name, value in fixed.items() if name not in _GRID}
    rows = _in_group(_rows_with(scope.subject(), outside), state.group)
    if not _has_grid(scope, rows):
        if not narrow:
            return {}
        return {"scores": payload.chart(charts.scores(summary(comparison.rows, setup.by), width))}
    grid = payload.chart(charts.grid(summary(rows, list(_GRID)), width=width))
    grid["title"] += "".join(f", in {value}" for value in outside.values() if value is not None)
    return {"grid": grid, "cell": [fixed[name] for name in _GRID if name in fixed]}


VIEW = View(
    CompareState, (overview, pooled, losses, failure_modes, cases, pick), code, selection, card
)
