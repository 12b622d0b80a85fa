"""Which variants the Compare view sets side by side: its controls, and their defaults."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.analysis.groups import SETUP, VARIANT, grouped, split_unlike, varying
from evalkit.analysis.pairing import Change
from evalkit.analysis.provenance import provenance
from evalkit.analysis.sides import Side, require_alike, sides_of
from evalkit.core.errors import InputError
from evalkit.display.views.payload import Payload, options
from evalkit.display.views.scope import Scope
from evalkit.display.views.within import Within, cells_of, drop_downs, executions_of, narrowed
from evalkit.store.selection import Selection

_RESULT_COLUMNS = ("execution", "prompt", "model", "target")
_LOG_COLUMNS = ("model", "provider")
_ALWAYS_OFFERED = ("cost", "duration_ms", "tokens_out", "thumbs_up")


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
    within: Within = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    variant: str | None = None
    metric: str | None = None
    change: Change | None = None
    page: int = 0


@dataclass(frozen=True)
class Setup:
    """A state with its defaults filled in, and the rows and variants that it comes to."""

    rows: Selection
    by: list[str]
    within: Within
    sides: dict[str, Side]
    baseline: str | None
    candidates: list[str]

    def arguments(self, state: State) -> dict[str, Any]:
        """The arguments of `compare`."""
        everyone = len(self.candidates) == len(self.sides) - 1
        return {
            "by": self.by[0] if len(self.by) == 1 else self.by,
            "baseline": self.baseline,
            "candidates": None if everyone else self.candidates,
            "metrics": list(state.metrics) or None,
            **state.options,
        }


def state_of(comparison: Evidence) -> State:
    """The state that shows a comparison that was made in Python."""
    names = dict.fromkeys(measure.name for measure in comparison.measures.values())
    return State(
        by=comparison.by,
        baseline=comparison.baseline,
        candidates=comparison.variants,
        metrics=list(names) if comparison.asked else [],
        within={"execution": None},
        options={"include_errors": comparison.include_errors, "cluster": comparison.cluster},
    )


def setup_of(scope: Scope, state: State) -> Setup:
    """Fill in what a state leaves open."""
    by = list(state.by or _default_grouping(scope))
    within = {**_default_within(scope, by), **state.within}
    rows = narrowed(scope.subject(), within)
    cells = cells_of(scope, rows, by)
    runs = scope.remember(("runs", rows.dump(), by), lambda: provenance(rows, cells))
    sides = {side.label: side for side in sides_of(cells, by, runs)}
    # Of many builds, the question is what the newest changed.
    usual = list(sides)[-2:] if by in (["execution"], ["run"]) else list(sides)
    baseline = state.baseline if state.baseline in sides else next(iter(usual), None)
    chosen = [label for label in state.candidates if label in sides] or usual
    return Setup(rows, by, within, sides, baseline, [one for one in chosen if one != baseline])


def controls(scope: Scope, setup: Setup, metrics: Sequence[str]) -> Payload:
    """What each control offers, and what it has chosen."""
    whole = scope.subject()
    ways = dict.fromkeys(map(tuple, [*_groupings(scope), setup.by]))
    offered = dict.fromkeys([*whole.definitions(), *_ALWAYS_OFFERED, *metrics])
    columns = VARIANT if has_cases(whole) else _LOG_COLUMNS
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
        "within": drop_downs(cells_of(scope, whole), others, setup.within),
    }


def _groupings(scope: Scope) -> list[list[str]]:
    """The ways in which the rows can be compared, the likeliest first."""
    rows = scope.subject()
    cells = cells_of(scope, rows)
    columns = _RESULT_COLUMNS if has_cases(rows) else _LOG_COLUMNS
    ways = [[name] for name in columns if len(grouped(cells, [name])) > 1]
    if has_cases(rows):
        ways.append(split_unlike(cells, varying(rows, cells)))
    if rows.table == "history":
        ways.insert(0, ["run"])
    return [way for way in ways if way] or [[columns[0]]]


def _default_grouping(scope: Scope) -> list[str]:
    """The likeliest way to compare the rows that does not set unlike things side by side."""
    ways = _groupings(scope)
    for by in ways:
        with suppress(InputError):
            setup = setup_of(scope, State(by))
            for label in setup.candidates:
                require_alike(setup.rows, setup.sides[str(setup.baseline)], setup.sides[label])
            if setup.candidates:
                return by
    return ways[0]


def _default_within(scope: Scope, by: Sequence[str]) -> Within:
    """Models and prompts are compared in the newest execution that has several, not across all."""
    rows = scope.subject()
    if not has_cases(rows) or not set(by) <= set(SETUP):
        return {}
    executions = grouped(cells_of(scope, rows), ["execution"])
    if len(executions) > 1:
        for name in reversed(executions_of(scope, rows)):
            if len(grouped(executions.get((name,), []), by)) > 1:
                return {"execution": [name]}
    return {}
