"""Rows that are not data: totals, a second header, and remarks among cases."""

from evalkit.importers.expressions import Check
from evalkit.importers.mapping import ColumnMapping
from evalkit.store.sql import literal

TEXT_FORMATS = ("CSV", "TSV", "Excel")
_TOTALS = r"(?i)\pZ*((grand |sub-?)?totals?|sum|average|avg|mean):?\pZ*"
_NUMBER = "[-+$€£%.,0-9eE ]*"


def stray_row_checks(mapping: ColumnMapping) -> list[Check]:
    """The checks that apply to a table. They may name its converted columns, as `__input`."""
    checks = []
    if mapping.table.format in TEXT_FORMATS and len(mapping.table.columns) > 1:
        checks += [_repeated_header(mapping), _totals(mapping)]
    if mapping.kind == "cases" and "input" in mapping.fields:
        empty = " AND ".join(f"__{name} IS NULL" for name in mapping.fields)
        checks.append(Check(empty, "'it has no input, nor any other field of a case. Delete it.'"))
    return checks


def _repeated_header(mapping: ColumnMapping) -> Check:
    """Files that were joined end to end bring their headers and byte-order marks along."""
    same = (
        f"coalesce(nullif(trim({cell.sql}, ' \ufeff'), ''), 'column {number}') = {literal(name)}"
        for number, (name, cell) in enumerate(mapping.table.columns.items(), 1)
    )
    name, last = [*mapping.table.columns.items()][-1]
    suspect = f"coalesce(contains({last.sql}, {literal(name)}), true)"
    failed = f"CASE WHEN {suspect} THEN {' AND '.join(same)} END"
    return Check(failed, "'it repeats the header. Delete it.'")


def _totals(mapping: ColumnMapping) -> Check:
    """A label in the first column, or in the second after an empty cell, and then only numbers."""
    first, second, *rest = mapping.table.columns.values()
    label = f"coalesce({first.sql}, {second.sql})"
    figures = [f"if({first.sql} IS NULL, NULL, {second.sql})", *(cell.sql for cell in rest)]
    only_numbers = " AND ".join(
        f"coalesce(regexp_full_match({sql}, '{_NUMBER}'), true)" for sql in figures
    )
    # "sum" can be a case's input or name, so a row with content must also have an empty cell.
    content = [f"__{name}" for name in ("input", "output", "expected") if name in mapping.fields]
    no_content = f"coalesce({', '.join([*content, 'NULL'])}) IS NULL"
    gaps = [f"{cell.sql} IS NULL" for cell in (second, *rest)] if rest else []
    unlike_data = " OR ".join([*gaps, "false" if mapping.kind == "cases" else no_content])
    failed = f"""CASE WHEN regexp_full_match({label}, '{_TOTALS}')
        THEN {only_numbers} AND ({unlike_data}) END"""
    problem = "it is a row of totals, which would be counted as data. Delete it, or rename it."
    return Check(failed, literal(problem))
