"""What rows are grouped by, and which variants and runs each group holds."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from evalkit.analysis.columns import has_cases, key_columns, select_list
from evalkit.analysis.measures import cut_off, failed, listed
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection
from evalkit.store.views import POSITION

VARIANT = ("execution", "target", "model", "prompt")
SETUP = ("target", "model", "prompt")
IDENTITY = (*VARIANT, "prompt_version", "run")
MOST_GROUPS = 100_000
# What tells cases apart, less the metadata that an import may not know.
CASE = "scenario, split_part(case_version, '-', 1)"

Key = tuple[Any, ...]


@dataclass(frozen=True)
class Cell:
    """The rows that are alike in every grouping column, and in variant and run.

    Attributes:
        values: Those columns' values, and `params` where all the rows have the same.
        rows: How many rows there are.
        failures: How many of them failed.
        cut_off: How many have an answer that was cut off.
        cached: How many are results whose answer came from the cache.
        even_repeats: Whether later iterations are as common as earlier ones.
        since: The time of the first; for results without one, when they were stored.
        place: For results, where the first stands in the order in which they were added.
        version_forms: A bit each for unknown case versions, bare ones and those with metadata.
    """

    values: Mapping[str, Any]
    rows: int
    failures: int
    cut_off: int
    cached: int
    even_repeats: bool
    since: datetime | None
    place: int
    version_forms: int

    def key(self, columns: Iterable[str]) -> Key:
        """Its values in some columns."""
        return tuple(map(self.values.__getitem__, columns))


def survey(rows: Selection, by: Sequence[str] = ()) -> list[Cell]:
    """The cells of a selection, from one query that joins no metrics unless `by` names one."""
    of_logs = ["provider"] * ("provider" in rows.stored.columns) + usual_columns(rows)
    names = listed([*by, *(IDENTITY if has_cases(rows) else of_logs)])
    keys = key_columns(rows, names)
    form = "if(case_version is null, 1, if(contains(case_version, '-'), 4, 2))"
    facts = {
        "bad": failed(rows),
        "cut": cut_off(rows),
        "replayed": "false",
        "turn": "1",
        "since": "created_at",
        "place": "0",
        "form": "0",
        "settings": "null",
    }
    if has_cases(rows):
        facts |= {"since": "coalesce(created_at, stored_at)", "place": POSITION}
        facts |= {"form": form, "settings": "params"}
        facts |= {"replayed": rows.own("cached") + "::boolean", "turn": "coalesce(iteration, 1)"}
    # An import's parameters may differ in every row, so they cannot make cells of their own.
    constant = "if(min(settings) = max(settings), min(settings), null)"
    rows = rows.with_columns(*names, *([POSITION] if has_cases(rows) else []))
    found = rows.query(f"""
        select {", ".join([constant, *keys])}, count(*), count_if(bad)::bigint,
            count(nullif(cut, false)), count(nullif(replayed, false)),
            2 * sum(turn) = count(*) * (min(turn) + max(turn)),
            min(since), min(place), bit_or(form)
        from (select {select_list(keys | facts)} from rows)
        group by all having count(*) > 0 limit {MOST_GROUPS + 1}""")
    refuse_too_many(len(found), by)
    names.insert(0, "params")
    records = zip(*(column.to_pylist() for column in found.columns), strict=True)
    return [Cell(dict(zip(names, row, strict=False)), *row[len(names) :]) for row in records]


def refuse_too_many(groups: int, by: Sequence[str]) -> None:
    """Stop before a grouping by something like `id` fills the memory."""
    if groups > MOST_GROUPS:
        raise InputError(
            f"by={list(by)} makes more than {MOST_GROUPS:,} groups. Group by a column with fewer "
            "values, or use ws.sql()."
        )


def grouped(cells: Iterable[Cell], by: Sequence[str]) -> dict[Key, list[Cell]]:
    """The cells of each group."""
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.key(by)].append(cell)
    return dict(groups)


def usual_columns(rows: Selection) -> list[str]:
    """What tells rows apart that are no results: the model of a log, or else a `name`."""
    return [name for name in ("model", "name") if name in rows.stored.columns][:1]


def varying(rows: Selection, cells: Sequence[Cell]) -> list[str]:
    """The default grouping: whichever of execution, target, model and prompt vary."""
    columns = VARIANT if has_cases(rows) else usual_columns(rows)
    by = [name for name in columns if len(grouped(cells, [name])) > 1]
    # History also holds replaced runs, which are not repeats of the runs that replaced them.
    if rows.table == "history" and runs_overlap(rows, cells, by):
        by.append("run")
    return by


def runs_overlap(rows: Selection, cells: Sequence[Cell], by: Sequence[str]) -> bool:
    """Whether a group has a case from two runs. Shards and rescored results have none."""
    if len(grouped(cells, [*by, "run"])) == len(grouped(cells, by)):
        return False
    keys = ", ".join([*key_columns(rows, by).values(), "scenario"])
    twice = f"select 1 from rows group by {keys} having count(distinct run) > 1 limit 1"
    return bool(len(rows.with_columns(*by).query(twice)))


def prompt_with_two_texts(cells: Iterable[Cell]) -> str | None:
    """The name of a prompt that these cells hold in more than one version."""
    versions = {cell.key(["prompt", "prompt_version"]) for cell in cells}
    names = Counter(name for name, version in versions if version is not None)
    return next((str(name) for name, count in names.items() if count > 1), None)


def model_with_two_settings(cells: Iterable[Cell]) -> str | None:
    """The label of a model that these cells hold with more than one set of parameters."""
    labels = Counter(label for label, _ in grouped(cells, ["model", "params"]) if label is not None)
    return next((str(label) for label, count in labels.items() if count > 1), None)


def two_meanings(cells: Sequence[Cell]) -> tuple[str, str] | None:
    """What these results hold under one name, in words, and the column that tells it apart."""
    if prompt := prompt_with_two_texts(cells):
        return f"two different texts of the prompt {prompt!r}", "prompt_version"
    if model := model_with_two_settings(cells):
        return f"the model {model!r} with two different sets of parameters", "params"
    return None


def poolable(rows: Selection) -> list[Cell]:
    """The cells of results that are read as one group. Raises if one name has two meanings."""
    cells = survey(rows) if has_cases(rows) else []
    if unlike := two_meanings(cells):
        held, column = unlike
        raise InputError(
            f"These results hold {held}, which cannot be pooled. Keep one, as with "
            f"where(execution=...) or where({column}=...)."
        )
    return cells


def case_sets(rows: Selection, by: Sequence[str]) -> dict[Key, int]:
    """For each group of results, a number that is the same for those that ran the same cases."""
    keys = key_columns(rows, by)
    found = rows.with_columns(*by).query(f"""
        select {", ".join([*keys, "bit_xor(distinct item) as cases"])}
        from (select {select_list(keys | {"item": f"hash({CASE})"})} from rows)
        group by all order by all""")
    numbers: dict[int, int] = {}
    return {
        tuple(row[key] for key in keys): numbers.setdefault(row["cases"], len(numbers) + 1)
        for row in found.to_pylist()
    }


def mix(cells: Sequence[Cell], columns: Sequence[str]) -> dict[Key, float]:
    """The share of the rows that has each combination of values."""
    total = sum(cell.rows for cell in cells)
    parts = grouped(cells, columns)
    return {key: sum(cell.rows for cell in part) / total for key, part in parts.items()}


def mix_gap(first: Mapping[Key, float], second: Mapping[Key, float]) -> float:
    """The share of one mix that would have to move to make it the other."""
    return sum(abs(first.get(key, 0) - second.get(key, 0)) for key in {*first, *second}) / 2


def uneven_executions(groups: Collection[Sequence[Cell]]) -> bool:
    """Whether groups share some executions and not others, between which code may have changed.

    A prompt of known text, run with no target, is the same in each, so its results are repeats.
    """
    ran = {frozenset(grouped(group, ["execution"])) for group in groups}
    overlap = sum(map(len, ran)) > len(frozenset().union(*ran))
    return overlap and any(
        cell.values["target"] or not cell.values["prompt_version"]
        for group in groups
        for cell in group
    )


def pools_replaced_runs(rows: Selection, cells: Sequence[Cell], by: Sequence[str]) -> bool:
    """Whether a group would take a run and the run that replaced it for repeats."""
    return (
        rows.table == "history"
        and runs_overlap(rows, cells, listed([*by, *VARIANT]))
        and replace(rows, table="results").count() < rows.count()
    )


def split_unlike(cells: Sequence[Cell], by: Sequence[str]) -> list[str]:
    """A grouping of results, with the columns added that keep unlike things apart."""
    by = list(by)
    for name in SETUP:
        mixes = [mix(group, [name]) for group in grouped(cells, by).values()]
        pooled = any(len(shares) > 1 for shares in mixes)
        if pooled and any(mix_gap(mixes[0], shares) > 0.02 for shares in mixes):
            by.append(name)
    if uneven_executions(grouped(cells, by).values()):
        by.append("execution")
    if any(map(prompt_with_two_texts, grouped(cells, by).values())):
        by = listed([*by, "prompt", "prompt_version"])
    if any(map(model_with_two_settings, grouped(cells, by).values())):
        by = listed([*by, "model", "params"])
    return by


def grouping(rows: Selection, by: str | Sequence[str] | None) -> tuple[list[str], list[Cell]]:
    """The columns by which to summarize results, and their cells."""
    cells = survey(rows, listed(by or ()))
    columns = split_unlike(cells, varying(rows, cells) if by is None else listed(by))
    if pools_replaced_runs(rows, cells, columns):
        columns.append("run")
    return columns, cells
