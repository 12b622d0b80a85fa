"""The Compare view: the verdict, the differences, the grid, and the way to their cases."""

from typing import Any

import pandas as pd

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence, compare
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.gate import why_nothing
from evalkit.analysis.summary import summarize
from evalkit.core.errors import EvalkitError, InputError
from evalkit.display import charts, verdicts
from evalkit.display.views import cases as case_lists
from evalkit.display.views import payload, within
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import Scope
from evalkit.display.views.variants import State, controls, setup_of
from evalkit.stats.verdicts import Decision
from evalkit.store.selection import Selection

_GRID = ("model", "prompt")
# With more variants or longer names than this, a chart needs the whole width.
_FEW_VARIANTS, _SHORT_NAME = 8, 26


def selection(scope: Scope, state: State) -> Selection:
    """The rows that are compared."""
    return _comparison(scope, state).rows


def code(scope: Scope, state: State) -> str:
    """Python for the comparison, its chart and the cases on screen."""
    setup, comparison = setup_of(scope, state), _comparison(scope, state)
    call = payload.call(f"{setup.rows.code()}.compare", **setup.arguments(state))
    lines = [f"change = {call}", "change.plot().show()"]
    if comparison.contrasts and (contrast := _focus(comparison, state)).paired:
        lines.append(
            payload.call("change.cases", contrast.side.label, contrast.metric, change=state.change)
        )
    return "\n".join(lines)


def overview(scope: Scope, state: State) -> Payload:
    """The controls, the verdict and the charts; or, with the controls, why there are none."""
    setup = setup_of(scope, state)
    if len(setup.sides) < 2 and not any(setup.within.values()):
        advice = "Run the same cases under a second execution, model or prompt, or import some."
        return {"advice": ("It takes two variants to compare", advice)}
    try:
        comparison = _comparison(scope, state)
    except InputError as error:
        advice = f"{error}\nThe controls above can do that too."
        offer = controls(scope, setup, state.metrics)
        return {"controls": offer, "advice": ("Not comparable", advice)}
    compared = [measure.name for measure in comparison.measures.values()]
    offer = controls(scope, setup, state.metrics or compared)
    if not comparison.contrasts:
        advice = why_nothing(comparison.pairing.sides)
        return {"controls": offer, "advice": ("Nothing was compared", advice)}
    contrast = _focus(comparison, state)
    place, table = comparison.contrasts.index(contrast), comparison.df()
    names = list(comparison.keys)
    narrow = len(names) <= _FEW_VARIANTS and max(map(len, names)) <= _SHORT_NAME
    return {
        "controls": offer,
        "verdict": table["verdict"][place],
        "sentence": verdicts.sentences(comparison)[place],
        "notes": verdicts.notes(comparison),
        "focus": [contrast.side.label, contrast.metric],
        "differences": payload.chart(
            charts.differences(table, setup.baseline, width=500 if narrow else 900)
        ),
        "narrow": narrow,
        **_means(scope, state, contrast, narrow),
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
        rows = within.rows_with(comparison.rows, comparison.keys[str(variant)])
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
    setup, cell = setup_of(scope, state), {"model": model, "prompt": prompt}
    contrast = _focus(_comparison(scope, state), state)
    wanted = {name: cell.get(name, value) for name, value in contrast.side.values.items()}
    narrowing = {name: [value] for name, value in cell.items() if name not in setup.by}
    changes: Payload = {"within": {**state.within, **narrowing}, "metric": contrast.metric}
    label = next((name for name, side in setup.sides.items() if side.values == wanted), None)
    if label not in (None, setup.baseline, *setup.candidates):
        changes["candidates"] = [*setup.candidates, label]
    return changes | {"variant": label, "change": None, "page": 0}


def _comparison(scope: Scope, state: State) -> Evidence:
    setup = setup_of(scope, state)
    arguments = setup.arguments(state)
    key = ("comparison", setup.rows.dump(), arguments)
    return scope.remember(key, lambda: compare(setup.rows, **arguments))


def _focus(comparison: Evidence, state: State) -> Contrast:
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


def _has_grid(scope: Scope, rows: Selection) -> bool:
    cells = within.cells_of(scope, rows)
    return has_cases(rows) and all(len(within.values_of(cells, name)) > 1 for name in _GRID)


def _means(scope: Scope, state: State, contrast: Contrast, narrow: bool) -> Payload:
    """The model by prompt grid of the metric in focus or, where there is no grid, its scores."""
    setup, comparison = setup_of(scope, state), _comparison(scope, state)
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
    fixed = {name: chosen[0] for name, chosen in setup.within.items() if chosen}
    fixed |= comparison.keys.get(str(state.variant), contrast.side.values)
    outside = {name: value for name, value in fixed.items() if name not in _GRID}
    rows = within.rows_with(scope.subject(), outside)
    if not _has_grid(scope, rows):
        if not narrow:
            return {}
        return {
            "scores": payload.chart(charts.scores(summary(comparison.rows, setup.by), width=500))
        }
    grid = payload.chart(charts.grid(summary(rows, list(_GRID)), width=500 if narrow else 900))
    grid["title"] += "".join(f", in {value}" for value in outside.values() if value is not None)
    return {"grid": grid, "cell": [fixed[name] for name in _GRID if name in fixed]}


ACTIONS = (overview, cases, pick)
