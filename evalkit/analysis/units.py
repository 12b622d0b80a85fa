"""What counts as one independent observation: a log, a case or a cluster of either."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from evalkit.analysis.columns import column_sql, has_cases, select_list
from evalkit.analysis.groups import Cell
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection


@dataclass(frozen=True)
class Units:
    """How rows are gathered into units.

    Attributes:
        cases: Whether rows with the same scenario and content are repeats of one case.
        mixed_versions: Whether some case versions say less than others, as an import's may.
        cluster: SQL for a row's cluster.
    """

    cases: bool = False
    mixed_versions: bool = False
    cluster: str | None = None
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, rows: Selection, cells: Iterable[Cell], cluster: str | None = None) -> Self:
        """The units of some rows, whose cells these are."""
        mixed = {cell.version_forms for cell in cells} not in ({1}, {2}, {4})
        if cluster is None:
            return cls(has_cases(rows), mixed)
        if cluster == "tags":
            raise InputError("A row can be in one cluster only, so cluster= cannot be tags.")
        alone = "scenario" if has_cases(rows) else "id"
        sql = f"coalesce('in ' || {column_sql(rows, cluster)}::varchar, 'alone ' || {alone})"
        return cls(has_cases(rows), mixed, sql, (cluster,))

    @property
    def levels(self) -> list[list[str]]:
        """The columns of `select` to average within, one list after the other."""
        clusters = ["cluster"] if self.cluster else []
        levels = [[*clusters, "scenario", "content"]] if self.cases else []
        return [*levels, clusters] if clusters else levels

    @property
    def noun(self) -> str:
        """What one unit is called."""
        return "cluster" if self.cluster else "case" if self.cases else "row"

    def select(
        self, keys: Mapping[str, str], values: Mapping[str, str], source: str = "rows"
    ) -> str:
        """SQL for each row's keys and values, under their aliases, and the columns of its unit."""
        columns = {**keys, **values}
        if self.cluster:
            columns["cluster"] = self.cluster
        if self.cases:
            columns |= {"scenario": "scenario", "content": "case_version"}
        select = f"select {select_list(columns)} from {source}"
        if not (self.cases and self.mixed_versions):
            return select
        # Within a group, a version that says less stands for the fuller one that it fits.
        name = ", ".join([*keys, "scenario"])
        fullest = f"""case
            when content is null then max(content) over (partition by {name})
            when contains(content, '-') then content
            else max(content) over (partition by {name}, split_part(content, '-', 1)) end"""
        others = ", ".join(alias for alias in columns if alias != "content")
        return f"select {others}, {fullest} as content from ({select})"
