"""The user's SQL over a source's columns.

Columns are read as text, so that 007 stays 007. `secs * 1000` needs a number, so each expression
gets typed copies of the columns that it names.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import duckdb

from evalkit.core.errors import InputError, suggest
from evalkit.importers import numbers
from evalkit.importers.names import find_column
from evalkit.importers.tables.table import Cell, Table, Work
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import identifier, literal

_UNBOUND = (duckdb.BinderException, duckdb.CatalogException, duckdb.ParserException)


class UnknownColumnError(InputError):
    """An argument names a column that the source does not seem to have."""


class Check(NamedTuple):
    """SQL that is true for a bad row, and SQL for the words that say what is wrong."""

    failed: str
    message: str


class Computed(NamedTuple):
    """A table with one more cell, the columns that went into it, and what can go wrong."""

    table: Table
    cell: Cell
    named: list[str]
    checks: list[Check]


def complaint(column: str, cell: Cell, problem: str) -> str:
    """SQL for a message that names a column and quotes its value."""
    start = literal(f"the column {column!r} holds '")
    return f"concat({start}, left({cell.text}, 80), {literal(f'{chr(39)}, {problem}')})"


def compute(work: Work, table: Table, ours: str, expression: str) -> Computed:
    """Add an expression's value to a table. `filename` in it is the path of the file."""
    references = {name.lower(): name for name in _references(work, expression)}
    named = {
        written: column
        for written in references.values()
        if (column := find_column(written, table.columns))
    }
    constants = {} if "filename" in map(str.lower, named) else {"filename": literal(table.name)}
    readings = {written: _readings(work, table, table.columns[named[written]]) for written in named}
    alias = f"__{work.new_name()}"
    failure: Exception | None = None
    for attempt in range(3):
        typed = {written: choices[attempt] for written, choices in readings.items()} | constants
        copies = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in typed.items())
        rows = f"(SELECT *, {copies} FROM ({table.sql}))"
        for value, raised in _forms(expression, guarded=table.placed):
            sql = f"""SELECT * EXCLUDE ({", ".join(map(identifier, typed))}),
                {value} AS {alias}, {raised} AS {alias}_raised FROM {rows}"""
            try:
                cell = Cell(alias, work.types(sql)[alias])
            except _UNBOUND as error:
                failure = error
                continue
            checks = [
                _number_check(column, table.columns[column], typed[written])
                for written, column in named.items()
                if attempt == 1
            ]
            about = literal(f"the SQL for {ours}, {expression!r}, fails on it. ")
            values = (complaint(c, table.columns[c], "") for c in named.values())
            message = f"rtrim(concat({', '.join([about, *values])}), ', ') || '.'"
            checks.append(Check(f"{alias}_raised", message))
            return Computed(dataclasses.replace(table, sql=sql), cell, [*named.values()], checks)
    unknown = [name for name in references.values() if name not in {*named, *constants}]
    cause = str(failure).partition("\n")[0]
    raise UnknownColumnError(
        f"{table.name}: columns= gives {expression!r} for {ours}, which is neither a column nor "
        f"valid SQL over the columns ({cause}). "
        + suggest(unknown[0] if unknown else expression, table.columns)
    )


def _forms(expression: str, *, guarded: bool) -> Iterator[tuple[str, str]]:
    """SQL for the value, and for whether it raised. TRY refuses some things, such as windows."""
    if guarded:
        yield f"TRY(({expression}\n))", f"TRY(({expression}\n) IS NULL) IS NULL"
    yield f"({expression}\n)", "false"


def _number_check(column: str, cell: Cell, reading: str) -> Check:
    failed = f"({reading}) IS NULL AND {numbers.is_known(cell)}"
    return Check(failed, complaint(column, cell, numbers.NOT_A_NUMBER))


def _references(work: Work, expression: str) -> Iterator[str]:
    """Every name in an expression that may be a column's."""
    [tree] = work.row(f"SELECT json_serialize_sql({literal(f'SELECT ({expression}{chr(10)})')})")
    nodes: list[Any] = [json.loads(tree)]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and node.get("class") == "COLUMN_REF":
            yield node["column_names"][0]
        elif isinstance(node, dict | list):
            nodes += node.values() if isinstance(node, dict) else node


def _readings(work: Work, table: Table, cell: Cell) -> tuple[str, str, str]:
    """A column as the type that all its values have, as numbers if it is text, and as it is."""
    if cell.type not in (TEXT, JSON):
        return cell.sql, cell.sql, cell.sql
    text = cell.text
    decimal = work.options.decimal or numbers.find_decimal(work, table, [], [cell])
    number = numbers.number(cell, decimal, semicolons=table.semicolons)
    moment = f"CASE WHEN {text} LIKE '____-__-__%' THEN try_cast({text} AS TIMESTAMPTZ) END"
    typed = {
        "whole": f"CASE WHEN regexp_full_match(trim({text}), '0|-?[1-9]\\d*') "
        f"THEN try_cast({text} AS BIGINT) END",
        "number": f"CASE WHEN NOT regexp_matches({text}, '^0\\d|^\\d{{19,}}$') THEN {number} END",
        "flag": f"CASE {numbers.word(cell)} WHEN 'true' THEN true WHEN 'false' THEN false END",
        "moment": moment,
    }
    known = f"FILTER ({numbers.is_known(cell)})"
    counts = ", ".join(f"count({sql}) {known}" for sql in typed.values())
    nested = f"bool_or({cell.structured} AND left({text}, 1) IN ('{{', '['))"
    total, is_nested, *read = work.row(
        f"SELECT count(*) {known}, {nested}, {counts} FROM ({table.sql})"
    )
    if is_nested:
        [shape] = work.row(f"SELECT json_group_structure({cell.sql}) FROM ({table.sql})")
        shape = shape.replace(':"UBIGINT"', ':"BIGINT"').replace(':"NULL"', ':"VARCHAR"')
        return f"json_transform({cell.sql}, {literal(shape)})", cell.sql, cell.sql
    fitting = (sql for sql, count in zip(typed.values(), read, strict=True) if count == total > 0)
    best = next(fitting, text)
    return best, number if best == text else best, text
