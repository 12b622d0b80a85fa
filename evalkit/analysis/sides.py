"""The variants of a comparison, and whether they are alike in all but what is compared."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from evalkit.analysis.columns import has_cases, key_text
from evalkit.analysis.groups import (
    SETUP,
    Cell,
    Key,
    grouped,
    mix,
    mix_gap,
    model_with_two_settings,
    prompt_with_two_texts,
    runs_overlap,
    two_meanings,
    uneven_executions,
)
from evalkit.analysis.measures import listed
from evalkit.analysis.provenance import Provenance
from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.store.selection import Selection

MOST_VARIANTS = 200
UNNAMED = "(none)"


@dataclass(frozen=True)
class Side:
    """One variant: its name, its values in the compared columns, and its cells."""

    label: str
    values: Mapping[str, Any]
    cells: Sequence[Cell]

    @property
    def key(self) -> Key:
        """Its values, in the order of the columns."""
        return tuple(self.values.values())

    def total(self, count: str) -> int:
        """The sum of one of its cells' counts, such as "failures"."""
        return sum(getattr(cell, count) for cell in self.cells)

    def is_called(self, name: Any) -> bool:
        """Whether a label, a value, a tuple of values or a dict of some means this variant."""
        if isinstance(name, Mapping):
            return all(self.values.get(column, self) == value for column, value in name.items())
        if isinstance(name, list | tuple):
            return tuple(name) == self.key
        if isinstance(name, date):
            return key_text(name) in map(key_text, self.key)
        return str(name) == self.label or name in self.key


def sides_of(cells: Sequence[Cell], by: Sequence[str], runs: Provenance) -> list[Side]:
    """Like `every_side`, for variants that are all to be shown."""
    refuse_too_many_sides(len(grouped(cells, by)), by)
    return every_side(cells, by, runs)


def refuse_too_many_sides(count: int, by: Sequence[str]) -> None:
    """Stop before a comparison by something like `id` takes hours."""
    if count > MOST_VARIANTS:
        raise InputError(
            f"by={list(by)} makes {count:,} variants, and at most {MOST_VARIANTS} can be "
            "compared. Filter the rows with where(), or compare by another column."
        )


def every_side(cells: Sequence[Cell], by: Sequence[str], runs: Provenance) -> list[Side]:
    """The variants, oldest first, and those of one run in the order in which it was given them."""
    groups = grouped(cells, by)
    labels = [" / ".join(key_text(x) for x in key if x is not None) or UNNAMED for key in groups]
    if len(set(labels)) < len(labels):
        labels = [" / ".join(map("{}={!r}".format, by, key)) for key in groups]

    def batch(cell: Cell) -> Key:
        return cell.key(["run", "execution"] if "run" in cell.values else by)

    def since(cell: Cell) -> float:
        return cell.since.timestamp() if cell.since else math.inf

    started: dict[Key, float] = {}
    for cell in cells:
        started[batch(cell)] = min(since(cell), started.get(batch(cell), math.inf))

    def age(side: Side) -> tuple[float, int, float, int, str]:
        # Within a run, which variant answered first is chance.
        return min(
            (started[batch(c)], runs.position(c), since(c), c.place, side.label) for c in side.cells
        )

    sides = [
        Side(label, dict(zip(by, key, strict=True)), group)
        for label, (key, group) in zip(labels, groups.items(), strict=True)
    ]
    sides.sort(key=age)
    if len(sides) > 2 and "run" not in cells[0].values:
        # Logs with no model or key, such as refused calls, are not what the others set out to beat.
        sides.sort(key=lambda side: side.label == UNNAMED)
    return sides


def find(sides: Sequence[Side], name: Any) -> Side:
    """The one variant that a name means."""
    found = [side for side in sides if side.label == name]
    found = found or [side for side in sides if side.is_called(name)]
    if len(found) > 1:
        options = ", ".join(repr(side.label) for side in found)
        raise InputError(f"{name!r} could mean several variants: {options}. Name one of them.")
    if not found:
        labels = [side.label for side in sides]
        raise NotFoundError(f"These rows have no variant {name!r}. {suggest(str(name), labels)}")
    return found[0]


def strata(rows: Selection, baseline: Side, candidate: Side) -> list[str]:
    """The columns besides those compared in which a side's results vary, to be paired on too."""
    others = [name for name in SETUP if name not in baseline.values] if has_cases(rows) else []
    sides = (baseline, candidate)
    return [name for name in others if any(len(grouped(s.cells, [name])) > 1 for s in sides)]


def require_alike(rows: Selection, baseline: Side, candidate: Side) -> list[str]:
    """Raise if a difference could come from something other than what is compared.

    Returns:
        Notes on what else differs, where that is part of the change being judged.
    """
    if not has_cases(rows):
        return _alike_logs(baseline, candidate)
    for side in (baseline, candidate):
        _require_one_meaning(side)
    mixed = strata(rows, baseline, candidate)
    if mix(baseline.cells, mixed).keys() != mix(candidate.cells, mixed).keys():
        raise _different_mixes(baseline, candidate, mixed)
    if uneven_executions([baseline.cells, candidate.cells]):
        raise _different_mixes(baseline, candidate, ["execution"])

    by, notes = list(baseline.values), []
    for column, difference, certain in _other_differences(baseline, candidate, mixed):
        if column in by:
            continue
        # An execution or a run is meant to change other things. A model or a prompt is not.
        if certain and set(by) <= set(SETUP):
            raise InputError(
                f"{difference}, which alone could make them differ. Run both the same way, or "
                f"compare the combinations with by={[*by, column]}."
            )
        notes.append(f"{difference}.")
    return notes + _pooled_runs(rows, baseline) + _pooled_runs(rows, candidate)


def require_same_mix(baseline: Side, candidate: Side, columns: Sequence[str]) -> None:
    """Raise if unpaired sides are made of the same parts, in shares that chance did not set."""
    old, new = mix(baseline.cells, columns), mix(candidate.cells, columns)
    sizes = (sum(cell.rows for cell in side.cells) for side in (baseline, candidate))
    by_chance = math.sqrt(max(len(old), len(new)) * sum(1 / size for size in sizes))
    if old.keys() & new.keys() and mix_gap(old, new) > min(max(by_chance, 0.02), 0.25):
        raise _different_mixes(baseline, candidate, columns)


def _require_one_meaning(side: Side) -> None:
    if unlike := two_meanings(side.cells):
        held, column = unlike
        raise InputError(
            f"{side.label!r} holds {held}, which cannot be pooled. Compare with "
            f"by={[*side.values, column]}, or keep one, as with where(execution=...)."
        )


def _other_differences(
    baseline: Side, candidate: Side, mixed: Sequence[str]
) -> Iterator[tuple[str, str, bool]]:
    """Each column in which the sides differ, how, and whether both sides' values are known."""
    both, cells = _both(baseline, candidate), [*baseline.cells, *candidate.cells]
    for name in SETUP:
        old, new = (side.cells[0].values[name] for side in (baseline, candidate))
        if name not in mixed and old != new and None not in (old, new):
            yield name, f"{candidate.label} used the {name} {new}, and {baseline.label} {old}", True
    if prompt := prompt_with_two_texts(cells):
        yield "prompt_version", f"The text of the prompt {prompt} differs between {both}", True
    if model := model_with_two_settings(cells):
        known = all(cell.values["params"] for cell in cells)
        yield "params", f"The parameters of the model {model} differ between {both}", known


def _alike_logs(baseline: Side, candidate: Side) -> list[str]:
    if "model" in baseline.values or "model" not in baseline.cells[0].values:
        return []
    require_same_mix(baseline, candidate, ["model"])
    if mix(baseline.cells, ["model"]).keys() & mix(candidate.cells, ["model"]).keys():
        return []
    return [f"The models differ too: {_mixes(baseline, candidate, ['model'])}."]


def _pooled_runs(rows: Selection, side: Side) -> list[str]:
    column = "run" if rows.table == "history" else "execution"
    count = max(len(grouped(part, [column])) for part in grouped(side.cells, SETUP).values())
    by = listed([*side.values, *SETUP])
    if count == 1 or (column == "run" and not runs_overlap(rows, side.cells, by)):
        return []
    return [f"{side.label} has results from {count} {column}s, which count as repeats."]


def _different_mixes(baseline: Side, candidate: Side, columns: Sequence[str]) -> InputError:
    return InputError(
        f"{_both(baseline, candidate)} were run on different mixes of {' and '.join(columns)}, "
        f"which alone could make them differ: {_mixes(baseline, candidate, columns)}. Keep what "
        f"they share with where({columns[0]}=...), or use by={[*baseline.values, *columns]}."
    )


def _both(baseline: Side, candidate: Side) -> str:
    return f"{baseline.label} and {candidate.label}"


def _mixes(baseline: Side, candidate: Side, columns: Sequence[str]) -> str:
    def words(side: Side) -> str:
        shares = sorted(mix(side.cells, columns).items(), key=lambda item: -item[1])
        parts = [f"{' / '.join(map(str, key))} ({share:.0%})" for key, share in shares[:5]]
        return f"{side.label} on {', '.join(parts)}"

    return f"{words(baseline)}; {words(candidate)}"
