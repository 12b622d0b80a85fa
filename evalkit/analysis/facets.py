"""The traits by which rows can be sliced."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from evalkit.analysis.columns import has_cases, metadata_keys, metadata_sql
from evalkit.store.selection import Selection
from evalkit.store.sql import literal


@dataclass(frozen=True)
class Facet:
    """One kind of trait. A missing value is a trait too.

    Attributes:
        values: SQL for the list of a row's values.
        name: Gives the name of a value's slice.
        narrow: Keeps the rows that have a value.
    """

    values: str
    name: Callable[[str | None], str]
    narrow: Callable[[Selection, str | None], Selection]


def facets_of(rows: Selection) -> list[Facet]:
    """The metadata keys, tags, scenario groups and input lengths of some rows."""
    by_case = [_tags(), _scenario_groups()] if has_cases(rows) else []
    return [*map(_metadata, metadata_keys(rows)), *by_case, _input_length(rows)]


def _metadata(key: str) -> Facet:
    return Facet(
        values=f"[{metadata_sql(key)}]",
        name=lambda value: f"no {key}" if value is None else f"{key} = {value}",
        narrow=lambda rows, value: rows.matching({"metadata": {key: value}}),
    )


def _tags() -> Facet:
    return Facet(
        values="if(len(tags) > 0, tags, [null])",
        name=lambda tag: "no tags" if tag is None else f"tag {tag}",
        narrow=lambda rows, tag: rows.matching({"tags": tag}),
    )


def _scenario_groups() -> Facet:
    """`refunds.late.7` is in the groups `refunds.` and `refunds.late.`."""
    parts = "string_split(scenario, '.')"
    prefix = f"array_to_string({parts}[:depth], '.') || '.'"
    return Facet(
        values=f"list_transform(range(1, len({parts})), lambda depth: {prefix})",
        name=lambda group: f"scenario {group}*",
        narrow=lambda rows, group: rows.where(f"starts_with(scenario, {literal(str(group))})"),
    )


def _input_length(rows: Selection) -> Facet:
    """The quarters by length, in characters or, for logs without text, in tokens."""
    rows = rows.with_columns("input")
    has_text = len(rows.query("select 1 from rows where input is not null limit 1"))
    size, unit = ("length(input)", "characters") if has_text else ("tokens_in", "tokens")
    found = rows.query(f"select quantile_disc({size}, [0, 0.25, 0.5, 0.75, 1]) from rows")
    quartiles = found[0][0].as_py()
    edges = sorted({quartiles[0] - 1, *quartiles[1:]}) if quartiles else []
    tests = {
        f"input of {low + 1:,} to {high:,} {unit}": f"{size} between {low + 1} and {high}"
        for low, high in pairwise(edges)
    }
    ranges = "".join(f"if({test}, {literal(name)}, null), " for name, test in tests.items())
    return Facet(
        values=f"list_filter([{ranges}null::varchar], lambda name: name is not null)",
        name=str,
        narrow=lambda rows, name: rows.where(tests[str(name)]),
    )
