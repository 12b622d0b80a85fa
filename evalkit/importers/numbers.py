"""SQL that reads numbers and truth values as people write them. What it cannot read is NULL."""

from collections.abc import Iterable

from evalkit.importers.tables.table import Cell, Table, Work
from evalkit.store.schema import FLAG, JSON, TEXT

YES = "('true', 't', 'yes', 'y', 'pass', 'passed', 'success', 'succeeded', 'ok', 'correct', 'hit')"
NO = "('false', 'f', 'no', 'n', 'fail', 'failed', 'failure', 'incorrect', 'miss')"
NOT_A_NUMBER = "which is not a number."
_UNKNOWN = (
    "('', '-', 'na', 'n/a', '#n/a', '<na>', 'null', 'none', 'nan', '-nan', 'nat', "
    "'inf', '-inf', 'infinity', '-infinity')"
)
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{}]\d{{3}})+"


def word(cell: Cell) -> str:
    """SQL for the cell as a keyword: trimmed, in lower case."""
    return f"lower(trim({cell.text}))"


def is_known(cell: Cell) -> str:
    """SQL that tells a value from the spellings of "unknown", such as an empty cell or n/a."""
    return f"{word(cell)} NOT IN {_UNKNOWN}"


def number(cell: Cell, decimal: str | None, *, semicolons: bool = False) -> str:
    """SQL for a cell's number.

    Where the decimal mark is not known, 1,234 is not read, nor is 1.234 between semicolons.
    """
    if cell.type == "INTERVAL":
        return f"epoch({cell.sql}) * 1000"
    if cell.type == "DOUBLE" or cell.type.endswith(("INT", "INTEGER")):
        return f"{cell.sql}::DOUBLE"
    text = f"trim({cell.text}, ' $\u00a0')"
    if cell.type in (TEXT, JSON) and decimal == ",":
        plain = f"try_cast({cell.sql}::VARCHAR AS DOUBLE)" if cell.type == JSON else "NULL"
        return f"coalesce({plain}, {_with_marks(text, decimal=',', thousands='.')})"
    if semicolons and not decimal:
        grouped = f"regexp_full_match({text}, '{_GROUPED.format('.')}')"
        return f"CASE WHEN NOT {grouped} THEN try_cast({text} AS DOUBLE) END"
    typed = _with_marks(text, ".", ",") if decimal else f"try_cast({text} AS DOUBLE)"
    return f"coalesce(try_cast({cell.sql}::VARCHAR AS DOUBLE), {typed})"


def _with_marks(text: str, decimal: str, thousands: str) -> str:
    separators = f"{thousands} \u00a0\u202f"
    pattern = _GROUPED.format(separators) + rf"([{decimal}]\d*)?"
    return f"""try_cast(replace(CASE
        WHEN regexp_full_match({text}, '{pattern}') THEN translate({text}, '{separators}', '')
        WHEN NOT contains({text}, '{thousands}') THEN {text} END, '{decimal}', '.') AS DOUBLE)"""


def flag(cell: Cell) -> str:
    """SQL for a cell's truth value."""
    if cell.type == FLAG:
        return cell.sql
    raw, said = f"{cell.sql}::VARCHAR", word(cell)
    return f"""CASE WHEN {raw} = 'true' THEN true WHEN {raw} = 'false' THEN false
        WHEN {said} IN {YES} OR {said} IN ('1', '1.0') THEN true
        WHEN {said} IN {NO} OR {said} IN ('0', '0.0') THEN false END"""


def find_decimal(
    work: Work, table: Table, counts: Iterable[Cell], others: Iterable[Cell]
) -> str | None:
    """The decimal mark that the table's numbers show, or None if they could have either.

    1,5 and 0,125 show a comma. So does 1.234 where only whole numbers make sense.
    """
    shows: dict[str, list[str]] = {".": [], ",": []}
    for whole, cells in ((True, counts), (False, others)):
        for cell in (cell for cell in cells if cell.type in (TEXT, JSON)):
            text = f"trim({cell.text}, ' $\"')"
            for mark, other in (".,", ",."):
                fraction = rf"regexp_full_match({text}, '[-+]?[\d{other} ]*[{mark}]\d+([eE].+)?')"
                grouped = f"regexp_full_match({text}, '{_GROUPED.format(mark)}')"
                shows[mark].append(f"({fraction} AND NOT {grouped} AND NOT {cell.structured})")
                if whole:
                    shows[other].append(f"({grouped} AND NOT {cell.structured})")
    if not shows["."]:
        return None
    point, comma = (f"bool_or({' OR '.join(tests)})" for tests in shows.values())
    has_point, has_comma = work.row(f"SELECT {point}, {comma} FROM ({table.sql})")
    return "." if has_point else "," if has_comma else None


def is_ambiguous(cell: Cell) -> str:
    """SQL that tells whether a cell is a number once the decimal mark is known."""
    return f"regexp_full_match(trim({cell.text}), '[-+]?[0-9]+([.,][0-9]+)+')"
