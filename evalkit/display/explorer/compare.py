"""The Compare view: the verdict, the differences, the grid, and the way to their cases."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evalkit.analysis import grouping
from evalkit.analysis.changes import Change
from evalkit.analysis.checks import why_nothing
from evalkit.analysis.columns import has_cases
from evalkit.analysis.comparing import compare
from evalkit.analysis.comparison import Comparison
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.provenance import provenance
from evalkit.analysis.sides import Side, require_alike, sides_of
from evalkit.analysis.summary import summarize
from evalkit.core.errors import EvalkitError, InputError
from evalkit.display import charts, verdicts
from evalkit.display.explorer import cases as case_lists
from evalkit.display.explorer import payload, within
from evalkit.display.explorer.payload import Payload
from evalkit.display.explorer.scope import Scope
from evalkit.store.selection import Selection

_GRID = ("model", "prompt")
_LOG_COLUMNS = ("model", "provider")
_ALWAYS_OFFERED = ("cost", "duration_ms", "tokens_out", "thumbs_up")
_URGENCY = {"worse": 0, "better": 1}


@dataclass(frozen=True)
class State:
    """What is compared, and which of its cases are shown. What is left empty has a default.

    Attributes:
        by: The columns that tell the variants apart.
        baseline: The baseline's label.
        candidates: The labels of the variants that are set against it.
        metrics: The metrics to compare.
        within: The values to which the other columns are narrowed.
        options: Further arguments of `compare`.
        variant: The variant whose cases are shown.
        metric: The metric by which they are ranked.
        change: Only the cases that got "worse" or "better", stayed the "same" or have an "error".
        page: The page of cases, from 0.
    """

    by: Sequence[str] = ()
    baseline: str | None = None
    candidates: Sequence[str] = ()
    metrics: Sequence[str] = ()
    within: Mapping[str, Sequence[Any] | None] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    variant: str | None = None
    metric: str | None = None
    change: Change | None = None
    page: int = 0


@dataclass(frozen=True)
class _Setup:
    """A state with its defaults filled in."""

    rows: Selection
    by: list[str]
    sides: dict[str, Side]
    baseline: str | None
    candidates: list[str]


def state_of(comparison: Comparison) -> State:
    """The state that shows a comparison that was made in Python."""
    names = dict.fromkeys(measure.name for measure in comparison.measures.values())
    return State(
        by=comparison.by,
        baseline=comparison.baseline,
        candidates=comparison.variants,
        metrics=list(names) if comparison.asked else [],
        options={"include_errors": comparison.include_errors, "cluster": comparison.cluster},
    )


def selection(scope: Scope, state: State) -> Selection:
    """The rows that are compared."""
    return _comparison(scope, state).rows


def code(scope: Scope, state: State) -> str:
    """Python for the comparison, its chart and the cases on screen."""
    setup, comparison = _setup(scope, state), _comparison(scope, state)
    call = payload.call(f"{setup.rows.code()}.compare", **_arguments(setup, state))
    lines = [f"change = {call}", "change.plot().show()"]
    if comparison.contrasts and (contrast := _focus(comparison, state)).paired:
        lines.append(
            payload.call("change.cases", contrast.side.label, contrast.metric, change=state.change)
        )
    return "\n".join(lines)


def overview(scope: Scope, state: State) -> Payload:
    """The controls, the verdict and the charts; or, with the controls, why there are none."""
    setup = _setup(scope, state)
    if len(setup.sides) < 2 and not any(state.within.values()):
        advice = "Run the same cases under a second execution, model or prompt, or import some."
        return {"advice": ("It takes two variants to compare", advice)}
    try:
        comparison = _comparison(scope, state)
    except InputError as error:
        advice = f"{error}\nThe controls above can do that too."
        return {"controls": _controls(scope, state, []), "advice": ("Not comparable", advice)}
    controls = _controls(scope, state, [one.name for one in comparison.measures.values()])
    if not comparison.contrasts:
        advice = why_nothing(comparison.pairing.sides)
        return {"controls": controls, "advice": ("Nothing was compared", advice)}
    contrast = _focus(comparison, state)
    place, table = comparison.contrasts.index(contrast), comparison.df()
    differences = charts.differences(table, verdicts.units(comparison), setup.baseline, narrow=True)
    return {
        "controls": controls,
        "verdict": table["verdict"][place],
        "sentence": verdicts.sentences(comparison)[place],
        "notes": verdicts.notes(comparison),
        "focus": [contrast.side.label, contrast.metric],
        "differences": payload.chart(differences),
        **_means(scope, state, comparison, contrast),
    }


def cases(scope: Scope, state: State) -> Payload | None:
    """A page of the cases behind the difference in focus, regressions first."""
    try:
        comparison = _comparison(scope, state)
    except EvalkitError:  # The overview says why.
        return None
    if not comparison.contrasts:
        return None
    contrast = _focus(comparison, state)
    variant = comparison.baseline if state.variant == comparison.baseline else contrast.side.label
    if variant == comparison.baseline or not contrast.paired:
        rows = comparison.rows.matching(comparison.keys[str(variant)])
        found = case_lists.alone(rows, str(variant), contrast.measure, state.page)
    else:
        found = case_lists.paired(comparison, contrast, state.change, state.page)
    baseline = {"value": comparison.baseline, "label": f"{comparison.baseline} (baseline)"}
    return found | {
        "variant": variant,
        "variants": [*payload.options(comparison.variants), baseline],
        "metric": contrast.metric,
        "metrics": payload.options(comparison.metrics),
    }


def pick(scope: Scope, state: State, model: Any, prompt: Any) -> Payload:
    """The changes of state that show the cases of one cell of the grid."""
    setup, cell = _setup(scope, state), {"model": model, "prompt": prompt}
    contrast = _focus(_comparison(scope, state), state)
    wanted = {name: cell.get(name, value) for name, value in contrast.side.values.items()}
    narrowing = {name: [value] for name, value in cell.items() if name not in setup.by}
    changes: Payload = {"within": {**state.within, **narrowing}, "metric": contrast.metric}
    label = next((name for name, side in setup.sides.items() if side.values == wanted), None)
    if label not in (None, setup.baseline, *setup.candidates):
        changes["candidates"] = [*setup.candidates, label]
    return changes | {"variant": label, "change": None, "page": 0}


def _setup(scope: Scope, state: State) -> _Setup:
    by = list(state.by or _default_grouping(scope))
    rows = within.narrowed(scope.subject(), state.within)
    cells = within.cells_of(scope, rows, by)
    runs = scope.remember(("runs", rows.dump(), by), lambda: provenance(rows, cells))
    sides = {side.label: side for side in sides_of(cells, by, runs)}
    # Of many builds, the question is what the newest changed.
    usual = list(sides)[-2:] if by in (["execution"], ["run"]) else list(sides)
    baseline = state.baseline if state.baseline in sides else next(iter(usual), None)
    chosen = [label for label in state.candidates if label in sides] or usual
    return _Setup(rows, by, sides, baseline, [label for label in chosen if label != baseline])


def _default_grouping(scope: Scope) -> list[str]:
    """The likeliest way to compare the rows that does not set unlike things side by side."""
    ways = _groupings(scope, scope.subject())
    for by in ways:
        with suppress(InputError):
            setup = _setup(scope, State(by))
            for label in setup.candidates:
                require_alike(setup.rows, setup.sides[str(setup.baseline)], setup.sides[label])
            return by
    return ways[0]


def _groupings(scope: Scope, rows: Selection) -> list[list[str]]:
    """The ways in which the rows can be compared, the likeliest first."""
    cells = within.cells_of(scope, rows)
    columns = ("execution", "prompt", "model", "target") if has_cases(rows) else _LOG_COLUMNS
    varying = [name for name in columns if len(grouping.grouped(cells, [name])) > 1]
    ways = [[name] for name in varying or columns[:1]]
    if has_cases(rows):
        ways.append(grouping.split_unlike(cells, grouping.varying(rows, cells)))
        ways += [["run"]] if rows.table == "history" else []
    return [list(way) for way in dict.fromkeys(map(tuple, ways)) if way]


def _arguments(setup: _Setup, state: State) -> dict[str, Any]:
    everyone = len(setup.candidates) == len(setup.sides) - 1
    return {
        "by": setup.by[0] if len(setup.by) == 1 else setup.by,
        "baseline": setup.baseline,
        "candidates": None if everyone else setup.candidates,
        "metrics": list(state.metrics) or None,
        **state.options,
    }


def _comparison(scope: Scope, state: State) -> Comparison:
    setup = _setup(scope, state)
    arguments = _arguments(setup, state)
    key = ("comparison", setup.rows.dump(), arguments)
    return scope.remember(key, lambda: compare(setup.rows, **arguments))


def _focus(comparison: Comparison, state: State) -> Contrast:
    """The difference that was clicked or, failing that, the one that matters most."""

    def rank(finding: tuple[Contrast, Any]) -> tuple[bool, bool, int, float]:
        contrast, decision = finding
        return (
            contrast.metric != state.metric,
            contrast.side.label != state.variant,
            _URGENCY.get(decision.verdict, 2),
            1 if decision.p is None else decision.p,
        )

    return min(comparison.findings, key=rank)[0]


def _controls(scope: Scope, state: State, compared: Sequence[str]) -> Payload:
    setup, whole = _setup(scope, state), scope.subject()
    ways = [*_groupings(scope, whole), setup.by]
    metrics = list(dict.fromkeys(state.metrics or compared))
    others = grouping.VARIANT if has_cases(whole) else _LOG_COLUMNS
    return {
        "by": {
            "chosen": setup.by,
            "options": [
                {"value": way, "label": " and ".join(way)}
                for way in dict.fromkeys(map(tuple, ways))
            ],
        },
        "baseline": {"chosen": setup.baseline, "options": payload.options(setup.sides)},
        "candidates": {
            "chosen": setup.candidates,
            "options": payload.options(label for label in setup.sides if label != setup.baseline),
        },
        "metrics": {
            "chosen": metrics,
            "options": payload.options(
                dict.fromkeys([*whole.definitions(), *_ALWAYS_OFFERED, *metrics])
            ),
        },
        "within": within.drop_downs(
            within.cells_of(scope, whole), [c for c in others if c not in setup.by], state.within
        ),
    }


def _means(scope: Scope, state: State, comparison: Comparison, contrast: Contrast) -> Payload:
    """The model by prompt grid of the metric in focus or, where there is no grid, its scores."""
    metric, errors = contrast.measure.name, bool(state.options.get("include_errors"))
    outside = {name: chosen for name, chosen in state.within.items() if name not in _GRID}
    rows = within.narrowed(scope.subject(), outside)
    rows = rows.matching({k: v for k, v in contrast.side.values.items() if k not in _GRID})
    cells = within.cells_of(scope, rows)
    gridded = has_cases(rows) and all(len(within.values_of(cells, name)) > 1 for name in _GRID)
    rows, by = (rows, list(_GRID)) if gridded else (comparison.rows, comparison.by)
    summary = scope.remember(
        ("means", rows.dump(), by, metric, errors),
        lambda: summarize(rows, by, [metric], include_errors=errors),
    )
    if not gridded:
        return {"scores": payload.chart(charts.scores(summary, narrow=True))}
    grid = payload.chart(charts.grid(summary, narrow=True))
    if not set(comparison.by) <= set(_GRID):
        grid["title"] += f", in {contrast.side.label}"
    shown = comparison.keys.get(str(state.variant), contrast.side.values)
    fixed = {name: chosen[0] for name, chosen in state.within.items() if chosen} | dict(shown)
    return {
        "grid": grid,
        "cell": [fixed[name] for name in _GRID] if fixed.keys() >= {*_GRID} else None,
    }


ACTIONS = (overview, cases, pick)
