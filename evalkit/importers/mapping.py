"""Deciding what becomes of each of a source's columns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from evalkit.core.errors import InputError, suggest
from evalkit.importers import assertions
from evalkit.importers.credentials import credential_columns
from evalkit.importers.expressions import Check, UnknownColumnError, compute
from evalkit.importers.names import find_column, recognize
from evalkit.importers.tables.table import Cell, Table, Work
from evalkit.store import schema

FIELDS = {
    "logs": schema.LOGS.shown,
    "results": schema.RESULTS.shown,
    "cases": {
        name: schema.RESULTS.columns[name]
        for name in (
            *("scenario", "input", "expected", "context", "expected_tool_calls", "goal"),
            *("tags", "metadata"),
        )
    },
}
# The columns that every export has, and that go into an id. One that is added later changes none.
FIRST_FIELDS = {
    kind: [name for name in FIELDS[kind] if name not in schema.TABLES[kind].added]
    for kind in ("logs", "results")
}
# In a table of the user's own, columns with these names mean something else.
_OURS_ALONE = ("id", "run", "case_version")
# What exports and the readers of known formats say about a row, beside its columns.
SIDE_COLUMNS = (
    *("metric_details", "metric_errors", "lower_is_better", "run_details", "json_fields"),
    *("usual_execution", "source_id"),
)
_TELLS_NOTHING = {"id", "created_at", "scenario", "tags", "metadata"}


class Source(NamedTuple):
    """Where one of our columns comes from."""

    cell: Cell
    name: str
    factor: float = 1.0


@dataclass
class ColumnMapping:
    """What becomes of a table's columns.

    Attributes:
        table: The table, with the values of the user's SQL added.
        kind: "logs", "results" or "cases".
        fields: The source of each of our columns that has one.
        scores: The source of each metric.
        extras: The columns that go to metadata.
        credentials: The columns that are left out.
        side: Those of `SIDE_COLUMNS` that a known format has.
        constants: The values of SQL that names no column. They are like defaults.
        cache: The counts of tokens read from and written to a prompt cache.
        cache_is_apart: SQL that is true where the source of `tokens_in` leaves those out.
        checks: What makes a row bad.
    """

    table: Table
    kind: str
    fields: dict[str, Source] = field(default_factory=dict)
    scores: dict[str, Source] = field(default_factory=dict)
    extras: dict[str, Cell] = field(default_factory=dict)
    credentials: dict[str, Cell] = field(default_factory=dict)
    side: dict[str, Cell] = field(default_factory=dict)
    constants: dict[str, Cell] = field(default_factory=dict)
    cache: dict[str, Source] = field(default_factory=dict)
    cache_is_apart: str = "false"
    checks: list[Check] = field(default_factory=list)

    @property
    def scored(self) -> bool:
        """Whether the rows may have metrics."""
        return bool(self.scores) or "metric_details" in self.side


def map_columns(work: Work, table: Table, kind: str) -> ColumnMapping:
    """Follow the user's arguments, then match the other columns by name."""
    ours, options = FIELDS[kind], work.options
    _refuse_unknown_names(work, table, kind)
    mapping = ColumnMapping(table, kind, extras=dict(table.columns))
    if table.known is not None:
        mapping.side = {n: mapping.extras.pop(n) for n in SIDE_COLUMNS if n in table.columns}
    for name, theirs in options.columns.items():
        if theirs is not None:
            sources = mapping.fields if name in ours else mapping.scores
            sources[name] = _follow(work, mapping, name, theirs)
    for metric in options.metrics:
        if metric not in mapping.scores:
            _find_metric(mapping, metric)
    unset = [name for name in ours if name not in options.columns]
    for name, (theirs, factor) in _match(work, mapping, unset).items():
        mapping.fields[name] = Source(mapping.extras.pop(theirs), theirs, factor)
    if "expected" in mapping.fields and "expected" in unset and table.known is None:
        _set_assertions_apart(work, mapping)
    if table.exported:
        _claim_exported_metrics(work, mapping)
    elif table.known is None and kind != "cases":
        _refuse_unrecognized(mapping)
    if kind != "cases" and not table.exported:
        _leave_out_credentials(work, mapping)
    return mapping


def _refuse_unknown_names(work: Work, table: Table, kind: str) -> None:
    ours, options = FIELDS[kind], work.options
    for name, theirs in options.columns.items():
        if name not in ours and name not in options.metrics:
            hint = suggest(str(name), ours)
            if theirs in ours and name in table.columns:
                hint = f"Ours comes first: columns={{{theirs!r}: {name!r}}}."
            raise InputError(f"columns= names {name!r}, which is no column of {kind}. {hint}")
    for name in options.defaults:
        if name not in ours or name == "id":
            hint = suggest(str(name), [other for other in ours if other != "id"])
            raise InputError(
                f"defaults= cannot set {name!r} on {kind}. {hint} "
                "Anything else goes in defaults={'metadata': {...}}."
            )


def _follow(work: Work, mapping: ColumnMapping, name: str, theirs: str) -> Source:
    if column := find_column(theirs, mapping.table.columns):
        mapping.extras.pop(column, None)
        return Source(mapping.table.columns[column], column)
    mapping.table, cell, named, checks = compute(work, mapping.table, name, theirs)
    mapping.checks += checks
    if not named:
        mapping.constants[name] = cell
    # A change of unit uses its column up. Other SQL may take only a part, so the rest is kept.
    is_quantity = FIELDS[mapping.kind].get(name) in (schema.NUMBER, schema.COUNT, schema.TIME)
    if is_quantity and len(named) == 1 and not _reaches_inside(theirs, named[0]):
        mapping.extras.pop(named[0], None)
    return Source(cell, theirs)


def _reaches_inside(expression: str, column: str) -> bool:
    after = expression.lower().partition(column.lower())[2].lstrip('" ')
    return after.startswith((".", "[", "->")) or "extract" in expression.lower()


def _find_metric(mapping: ColumnMapping, metric: str) -> None:
    table = mapping.table
    if column := find_column(metric, table.columns):
        mapping.scores[metric] = Source(table.columns[column], column)
        mapping.extras.pop(column, None)
    elif table.known is None:
        raise UnknownColumnError(
            f"{table.name} has no column {metric!r}, which metrics= names. "
            + suggest(metric, table.columns)
        )


def _match(work: Work, mapping: ColumnMapping, unset: list[str]) -> dict[str, tuple[str, float]]:
    table, free = mapping.table, mapping.extras
    if table.known is not None:
        names = {name: table.known.get(name, name) for name in unset}
        return {name: (theirs, 1.0) for name, theirs in names.items() if theirs in free}
    if mapping.kind == "results" and not _has_our_ids(work, table):
        unset = [name for name in unset if name not in (*_OURS_ALONE, *schema.RESULTS.added)]
    elif mapping.kind == "logs":  # They stay in metadata, where filters on them find them.
        unset = [name for name in unset if name not in schema.LOGS.added]
    found = recognize(table.name, mapping.kind, unset, free)
    if mapping.kind == "results" and not {"input", "scenario"} & {*found, *mapping.fields}:
        if "prompt" in found:
            prompt = found["prompt"][0]
            raise InputError(
                f"{table.name}: the column {prompt!r} could hold each case's input or the name of "
                f"a prompt. Pass columns={{'input': {prompt!r}}} or "
                f"columns={{'prompt': {prompt!r}}}."
            )
        # With an input, `id` may number the rows rather than the cases, which would never pair.
        if "scenario" in unset and (column := find_column("id", free)):
            found["scenario"] = (column, 1.0)
    return found


def _has_our_ids(work: Work, table: Table) -> bool:
    """Whether these are results that evalkit made, which logs may refer to by id."""
    if not {"id", "execution", "scenario"} <= table.columns.keys():
        return False
    shaped = f"regexp_full_match({table.columns['id'].text}, '[0-9a-f]{{26}}')"
    return bool(work.row(f"SELECT bool_and({shaped}) FROM ({table.sql})")[0])


def _set_assertions_apart(work: Work, mapping: ColumnMapping) -> None:
    source = mapping.fields["expected"]
    if mapping.kind == "cases" or source.name == assertions.COLUMN:
        answer, assertion = assertions.answer_and_assertion(source.name, source.cell)
        if work.row(f"SELECT 1 FROM ({mapping.table.sql}) WHERE {assertion.sql} NOT NULL LIMIT 1"):
            mapping.extras.setdefault(assertions.COLUMN, assertion)
            work.problems.note(assertions.NOTE)
        mapping.fields["expected"] = source._replace(cell=answer)


def _leave_out_credentials(work: Work, mapping: ColumnMapping, *, only_text: bool = False) -> None:
    """Drop the spare columns that hold credentials. A metric's numbers are none, by any name."""
    spare = {
        name: Cell(f"if(try_cast({cell.text} AS DOUBLE) IS NULL, {cell.sql}, NULL)", cell.type)
        for name, cell in mapping.extras.items()
    }
    for name in credential_columns(work, mapping.table, spare if only_text else mapping.extras):
        mapping.credentials[name] = mapping.extras.pop(name)
        work.problems.note(f"The column {name!r} was left out: credentials are never stored.")


def _claim_exported_metrics(work: Work, mapping: ColumnMapping) -> None:
    """What an export has beside our columns are its metrics."""
    _leave_out_credentials(work, mapping, only_text=True)
    mapping.scores |= {name: Source(cell, name) for name, cell in mapping.extras.items()}
    mapping.extras = {}


def _refuse_unrecognized(mapping: ColumnMapping) -> None:
    if mapping.scores or mapping.fields.keys() - _TELLS_NOTHING or not mapping.extras:
        return
    theirs = list(mapping.table.columns)
    listed = ", ".join(repr(name[:40]) for name in theirs[:12]) + (", ..." * (len(theirs) > 12))
    raise UnknownColumnError(
        f"{mapping.table.name}: the format is unknown, and its columns ({listed}) do not look like "
        f"those of {mapping.kind}. Say which is which, as in "
        f"columns={{'output': {theirs[-1][:40]!r}}}."
    )
