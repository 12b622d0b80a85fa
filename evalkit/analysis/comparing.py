"""Setting up a comparison: which variants, on which measures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evalkit.analysis import grouping
from evalkit.analysis.columns import has_cases
from evalkit.analysis.comparison import Comparison
from evalkit.analysis.consistency import require_consistent
from evalkit.analysis.contrasts import Contrast, contrasts
from evalkit.analysis.grouping import Cell
from evalkit.analysis.labels import trimmed
from evalkit.analysis.measures import (
    Measure,
    choices,
    either,
    label_shares,
    listed,
    measure_of,
    measures_of,
)
from evalkit.analysis.pairing import Pairing
from evalkit.analysis.provenance import provenance
from evalkit.analysis.sides import UNNAMED, Side, find, require_alike, sides_of
from evalkit.analysis.tallies import tally
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection
from evalkit.store.sql import literal


def compare(
    rows: Selection,
    by: str | Sequence[str] | None = None,
    baseline: Any = None,
    metrics: str | Sequence[str] | None = None,
    *,
    candidates: Any = None,
    include_errors: bool = False,
    cluster: str | None = None,
) -> Comparison:
    """The work behind `Dataset.compare`, which describes the arguments."""
    cells = grouping.survey(rows, listed(by or ()))
    columns = listed(by) if by else _default_columns(rows, cells, baseline)
    notes: list[str] = []
    asked_for = [baseline, *(candidates if isinstance(candidates, list) else [candidates])]
    if UNNAMED not in asked_for and (strays := _strays(rows, cells, columns)):
        rows, cells = _without(rows, strays), [cell for cell in cells if cell not in strays]
        notes.append(
            f"Left out: {sum(cell.rows for cell in strays):,} of the results, which have no "
            f"{' or '.join(columns)} and were not run like the others."
        )
    runs = provenance(rows, cells)
    sides = sides_of(cells, columns, runs)
    if sides:
        chosen = _chosen(sides, baseline, candidates)
        rows, sides = _narrowed(rows, chosen) if len(chosen) < len(sides) else rows, chosen
    notes += [note for side in sides[1:] for note in require_alike(rows, sides[0], side)]
    cells = [cell for side in sides for cell in side.cells]
    pairing = Pairing(rows, sides, Units.of(rows, cells, cluster))

    found: list[Contrast] = []
    for names in choices(rows, metrics, columns):
        measures = [m for name in names for m in _measures(pairing, name, include_errors)]
        if len(sides) < 2 or not measures:
            break
        found = contrasts(pairing, measures, runs, cluster)
        if metrics is None:
            found = list(filter(_worth_showing, found))
            # A shift in the shares of labels is neither better nor worse, and costs the rest power.
            found = [contrast for contrast in found if contrast.measure.label is None] or found
        if found:
            break
    notes += require_consistent(pairing, found)
    asked = metrics is not None
    return Comparison(pairing, columns, found, runs, notes, asked, include_errors, cluster)


def _worth_showing(contrast: Contrast) -> bool:
    if contrast.measure.sampled:
        return contrast.estimate.value is not None
    return contrast.coverage.present


def _default_columns(rows: Selection, cells: Sequence[Cell], baseline: Any) -> list[str]:
    by = grouping.varying(rows, cells)
    if not has_cases(rows):
        return by or ["provider" if len(grouping.grouped(cells, ["provider"])) > 1 else "model"]
    # In a grid of models and prompts, a prompt's name as the baseline asks about the prompts.
    for name in by:
        matching = [cell for cell in cells if baseline and cell.values[name] == baseline]
        if len(grouping.grouped(matching, by)) > 1:
            return [name]
    # With nothing to compare, the message should speak of the column that the baseline is from.
    named = [n for n in grouping.SETUP if baseline and any(c.values[n] == baseline for c in cells)]
    return grouping.split_unlike(cells, by) or named[:1] or ["execution"]


def _strays(rows: Selection, cells: Sequence[Cell], by: Sequence[str]) -> list[Cell]:
    """The cells, such as a target's, that have no prompt or model to compare and no counterpart."""
    if not has_cases(rows) or not set(by) <= set(grouping.SETUP):
        return []
    others = [name for name in grouping.SETUP if name not in by]
    groups = grouping.grouped(cells, by)
    unnamed = groups.pop((None,) * len(by), [])
    setups = {cell.key(others) for group in groups.values() for cell in group}
    if setups <= {cell.key(others) for cell in unnamed}:
        return [cell for cell in unnamed if setups and cell.key(others) not in setups]
    return unnamed


def _without(rows: Selection, strays: Sequence[Cell]) -> Selection:
    def test(name: str, value: str | None) -> str:
        return f"{name} is not distinct from {'null' if value is None else literal(value)}"

    setups = grouping.grouped(strays, grouping.SETUP)
    tests = (" and ".join(map(test, grouping.SETUP, setup)) for setup in setups)
    return rows.where(f"not ({' or '.join(tests)})")


def _chosen(sides: Sequence[Side], baseline: Any, candidates: Any) -> list[Side]:
    """The baseline, then the candidates."""
    others = sides
    if candidates is not None:
        names = candidates if isinstance(candidates, list) else [candidates]
        others = list({side.label: side for side in (find(sides, n) for n in names)}.values())
    if baseline is not None:
        first = find(sides, baseline)
    else:
        first = next((side for side in sides if side not in others), sides[0])
    return [first, *(side for side in others if side is not first)]


def _narrowed(rows: Selection, sides: Sequence[Side]) -> Selection:
    """The rows without those of other variants, whose evaluators must not matter."""
    plain = [name for name in sides[0].values if name in (*grouping.IDENTITY, "provider")]
    return rows.matching({name: [side.values[name] for side in sides] for name in plain})


def _measures(pairing: Pairing, name: str, include_errors: bool) -> list[Measure]:
    rows = pairing.rows
    if len(pairing.sides) < 2:
        return measures_of(rows, name, include_errors)
    # Whichever rows were scored, no variant may lead by failing on the others.
    measure = _across_runs(pairing, name) or measure_of(
        rows, name, include_errors, every_failure=True
    )
    if measure.scale.kind != "label":
        return [measure]
    right = f"{trimmed(measure.value)} = {trimmed('expected')}" if has_cases(rows) else "false"
    [found] = (
        rows.with_columns(*measure.columns, "expected")
        .query(f"select count({measure.passed}) as judged, bool_or({right}) as expected from rows")
        .to_pylist()
    )
    if found["judged"]:
        return [measure.as_pass_fail(str(measure.passed))]
    return (
        [replace(measure.as_pass_fail(right), columns=(*measure.columns, "expected"))]
        if found["expected"]
        else label_shares(rows, measure)
    )


def _across_runs(pairing: Pairing, name: str) -> Measure | None:
    """A metric whose evaluator was edited between runs, when the runs are what is compared."""
    by = list(pairing.sides[0].values)
    if "run" not in by or len(ways := measures_of(pairing.rows, name, every_failure=True)) == 1:
        return None
    if len({(way.scale, way.higher_is_better) for way in ways}) > 1:
        raise InputError(
            f"{name!r} changed its kind, scale or direction between these runs, so its values "
            "cannot be compared. Choose other metrics=."
        )
    tallies = tally(pairing.rows, by, ways, pairing.sides[0].cells)
    one_each = all(sum(one.present for one in group) <= 1 for group in tallies.values())
    return either(ways) if one_each else None
