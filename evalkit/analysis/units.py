"""What counts as one observation, and which observations belong together.

Repeats are averaged within a case. Cases or logs that share a session, an event or a `context`
form a cluster, which widens an interval and changes nothing else.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from evalkit.analysis.columns import (
    column_sql,
    has_any,
    has_cases,
    metadata_sql,
    of_files,
    select_list,
)
from evalkit.analysis.groups import CASE, Cell
from evalkit.core.case import REPLAYED_SESSION
from evalkit.core.errors import InputError
from evalkit.core.sessions import session_keys
from evalkit.stats.clusters import Sums
from evalkit.stats.estimate import ROUNDING, Sample, Scale
from evalkit.store.schema import Table
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot

# Fewer contexts than this are the conditions of a test, and not a sample of documents.
FEWEST_CONTEXTS = 6
_ID_COLUMNS = {"session_id": "session", "event_id": "event"}
_ROWS_SEARCHED = 20_000  # Of each file, for keys of metadata that hold a session.


@dataclass(frozen=True)
class Units:
    """How rows are gathered into cases and clusters.

    Attributes:
        cases: Whether rows with the same scenario and content are repeats of one case.
        mixed_versions: Whether some case versions say less than others, as an import's may.
        cluster: SQL for a number that stands for a row's cluster; NULL if it stands alone.
        cluster_noun: What a cluster is called.
        named: Whether the user named the clusters. Each then weighs the same, and `n` counts them.
        certain: Whether even a lone cluster is one draw, as a session is and a context is not.
        columns: What `cluster` reads.
    """

    cases: bool = False
    mixed_versions: bool = False
    cluster: str | None = None
    cluster_noun: str = "cluster"
    named: bool = False
    certain: bool = True
    columns: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        rows: Selection,
        cells: Iterable[Cell],
        by: Sequence[str] = (),
        cluster: str | None = None,
    ) -> Self:
        """The units of some rows, whose cells these are, in groups by some columns."""
        plain = cls(has_cases(rows), {cell.version_forms for cell in cells} not in ({1}, {2}, {4}))
        if cluster == "tags":
            raise InputError("A row can be in one cluster only, so cluster= cannot be tags.")
        if cluster is not None:
            key, alone = column_sql(rows, cluster), "scenario" if plain.cases else "id"
            sql = f"if({key} is null, hash({alone}, 'alone'), hash({key}))"
            return replace(plain, cluster=sql, named=True, columns=(cluster,))
        if not (links := _links(rows, by)):
            return plain
        # One id may be in a column of newer rows and in the metadata of older ones.
        first = f"coalesce({', '.join(link.sql for link in links)})"
        return replace(
            plain,
            cluster=f"nullif(hash(nullif({first}, '')), hash(null))",
            cluster_noun=links[0].noun,
            certain=links[0].name in _ID_COLUMNS,
            columns=tuple(link.name for link in links),
        )

    @property
    def noun(self) -> str:
        """What `n` counts."""
        return "cluster" if self.named else "case" if self.cases else "row"

    @property
    def own_id(self) -> str:
        """SQL over `select` for a number that stands for a row's case or, in logs, the row."""
        return "hash(scenario, content)" if self.cases else "hash(id)"

    @property
    def independent_id(self) -> str:
        """Like `own_id`, for the cluster if the row has one."""
        return f"coalesce(cluster, {self.own_id})" if self.cluster else self.own_id

    @property
    def of_row(self) -> str:
        """Like `independent_id`, over the rows themselves."""
        return f"coalesce({self.cluster or 'null'}, hash({CASE if self.cases else 'id'}))"

    def count(self, sample: Sample) -> int:
        """The `n` of a sample."""
        return sample.clusters.count if self.named and sample.clusters else sample.n

    def averages(self, sample: Sample) -> Sample:
        """The moments of the things that `n` counts."""
        if not (self.named and sample.clusters):
            return sample
        count = sample.clusters.count
        return Sample(count, sample.mean, sample.clusters.variance * (count - 1))

    def select(
        self, keys: Mapping[str, str], values: Mapping[str, str], source: str = "rows"
    ) -> str:
        """SQL for each row's keys and values, under their aliases, and the columns of its unit."""
        columns = {**keys, **values}
        if self.cluster:
            columns["cluster"] = self.cluster
        columns |= (
            {"scenario": "scenario", "content": "case_version"} if self.cases else {"id": "id"}
        )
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

    def by_case(self, source: str, keys: Iterable[str], aggregates: Mapping[str, str]) -> str:
        """SQL for a row for each case of `select`, with its cluster."""
        group = ", ".join([*keys, "scenario", "content", *["cluster"] * self.named])
        if self.cluster and not self.named:
            aggregates = {**aggregates, "cluster": "min(cluster)"}
        return f"select {group}, {select_list(aggregates)} from ({source}) group by {group}"

    def sums(self, name: str, alone: str = "cluster is null") -> dict[str, str]:
        """SQL for the aggregates that `sample` reads, over a row for each cluster.

        Args:
            name: That which was given to `totals`.
            alone: SQL for whether a row holds values that each stand alone. Keeping those in one
                row spares a query from grouping by every id.
        """
        n, total, squares = (f"{name}_{part}" for part in ("n", "total", "squares"))
        if self.named:
            count, mean = f"count({total})", f"{total} / {n}"
            sums = dict.fromkeys(("clusters", "a", "aa", "aaa"), count)
            sums |= dict.fromkeys(("b", "ab"), f"sum({mean})")
            sums |= {"bb": f"sum(pow({mean}, 2))", "squares": f"sum({squares} / {n})"}
            return sums | {"weights": f"sum(1 / nullif({n}, 0))"}
        size = f"if({alone}, 1, {n})::double"
        terms = {
            "clusters": f"if({alone}, {n}, sign({n}))::double",
            "a": f"{n}::double",
            "b": total,
            "aa": f"{n} * {size}",
            "ab": f"{total} * {size}",
            "bb": f"if({alone}, {squares}, {total} * {total})",
            "aaa": f"{n} * {size} * {size}",
            "squares": squares,
            "weights": f"{n}::double",
        }
        return {part: f"sum({term})" for part, term in terms.items()}

    def sample(self, parts: Mapping[str, Any], scale: Scale) -> Sample:
        """The sample whose `moments` or `sums` these are.

        Repeats of a pass/fail metric that never disagree tell no more than one try, and get the
        same interval as one try.
        """
        if "clusters" in parts:
            sample = Sums(*(parts[name] or 0 for name in Sums._fields)).sample()
        else:
            sample = Sample(parts["n"], parts["mean"] or 0.0, parts["variance"] or 0.0)
        if sample.clusters and sample.clusters.count == 1 and not self.certain:
            sample = replace(sample, clusters=None)
        between = sample.mean * (1 - sample.mean) - sample.variance > 100 * ROUNDING
        return replace(sample, averaged=scale.kind == "pass_fail" and between)


def independent_unit(rows: Selection) -> tuple[Selection, str]:
    """The rows, and SQL over them for a number that those of one session or case share."""
    units = Units.of(rows, ())
    return rows.with_columns(*units.columns), units.of_row


def moments(value: str) -> dict[str, str]:
    """SQL for the aggregates of independent values that `Units.sample` reads."""
    return {"n": f"count({value})", "mean": f"avg({value})", "variance": f"var_pop({value})"}


def totals(value: str, name: str) -> dict[str, str]:
    """SQL for the aggregates of one cluster's values that `Units.sums` reads."""
    return {
        f"{name}_n": f"count({value})",
        f"{name}_total": f"sum({value})",
        f"{name}_squares": f"sum({value} * {value})",
    }


@dataclass(frozen=True)
class _Link:
    """A column or a key of metadata whose equal values mark rows that belong together."""

    name: str
    sql: str
    noun: str


def _links(rows: Selection, by: Sequence[str]) -> list[_Link]:
    """What ties these rows together, the widest first. What they are grouped by does not."""
    if rows.table == "sessions":
        return []
    grouping = {*by, *(f"metadata.{name}" for name in by)}
    links = [link for link in of_files(rows, _stored_links) if link.name not in grouping]
    if not (unsure := [link for link in links if link.name not in _ID_COLUMNS]):
        return links
    most = 100 * FEWEST_CONTEXTS  # Enough to tell documents from the conversations about them.
    counts = ", ".join(
        f"""(select count(*) from (
            select distinct hash({link.sql}) from rows where {link.sql} <> '' limit {most}))"""
        for link in unsure
    )
    found = rows.with_columns(*(link.name for link in unsure)).query(f"select {counts}")
    distinct = {link: found[place][0].as_py() for place, link in enumerate(unsure)}
    kept = [link for link in links if distinct.get(link, most) >= FEWEST_CONTEXTS]
    return sorted(kept, key=lambda link: (link.noun == "event", distinct.get(link, 0)))


def _stored_links(now: Snapshot, table: Table) -> list[_Link]:
    """The links that a table has values of."""
    columns, source = _ID_COLUMNS | {"context": "context"}, now.stored(table.name)
    links = [_Link(name, name, noun) for name, noun in columns.items() if has_any(now, table, name)]
    # Results have no column for a session, and nor had the logs of earlier releases.
    lacking = "session_id is null" if "session_id" in table.columns else "true"
    keys = now.db.execute(f"""select distinct unnest(json_keys(metadata)) from {source}
        where file_row_number < {_ROWS_SEARCHED} and {lacking}
            and regexp_matches(metadata, '(?i)session|conversation|thread|chat|event_id')""")
    names = [name for (name,) in keys.fetchall()]
    nouns = dict.fromkeys([*session_keys(names), *{REPLAYED_SESSION} & {*names}], "session")
    nouns |= {"event_id": "event"} if "event_id" in names else {}
    links += [_Link(f"metadata.{key}", metadata_sql(key), noun) for key, noun in nouns.items()]
    return links
