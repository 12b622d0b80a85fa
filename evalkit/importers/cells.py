"""SQL that turns one cell into one of our types, with the check that it could."""

from dataclasses import dataclass

from evalkit.core.values import to_json
from evalkit.importers import numbers, times
from evalkit.importers.expressions import Check, complaint
from evalkit.importers.mapping import Source
from evalkit.importers.options import MAX_NESTING
from evalkit.importers.tables.table import Cell
from evalkit.store import schema
from evalkit.store.sql import literal

_NO_ERROR = "('0', '0.0', 'false', 'no', 'no error', 'nil', 'ok', 'success', '{}', '[]')"
_THUMBS = {
    1: "1 +1 1.0 true up thumbs_up thumbsup like positive good 👍",
    -1: "-1 -1.0 false down thumbs_down thumbsdown dislike negative bad 👎",
}


@dataclass(frozen=True)
class Habits:
    """How a table spells its values, as far as is known.

    Attributes:
        decimal: The decimal mark.
        semicolons: Whether 1.234 may be a thousand and more.
        day_first: Whether the day comes before the month.
        zero_is_unrated: Whether feedback of 0 means that there is none, not a thumb down.
        verbatim: Whether text is to be kept exactly, as in an export.
    """

    decimal: str | None = None
    semicolons: bool = False
    day_first: bool | None = None
    zero_is_unrated: bool = False
    verbatim: bool = False


def value(name: str, kind: str, source: Source, habits: Habits) -> str:
    """SQL for the value of one of our columns. It is NULL if the cell cannot be read."""
    cell = source.cell
    if name == "feedback":
        said = f"replace({numbers.word(cell)}, ' ', '')"
        thumbs = (f"WHEN {said} IN {tuple(words.split())} THEN {n}" for n, words in _THUMBS.items())
        return f"CASE WHEN {cell.sql} IS NULL THEN NULL {' '.join(thumbs)} END::DOUBLE"
    match kind:
        case schema.NUMBER | schema.COUNT:
            number = numbers.number(cell, habits.decimal, semicolons=habits.semicolons)
            scaled = source.factor != 1 and cell.type != "INTERVAL"
            # Rounded, or 1.001 s would be 1000.9999999999999 ms.
            return f"round({number} * {source.factor}, 9)" if scaled else number
        case schema.FLAG:
            return numbers.flag(cell)
        case schema.TIME:
            return times.moment(cell, habits.day_first)
        case schema.TAGS:
            return _tags(cell)
        case schema.JSON:
            return cell.json if habits.verbatim and cell.type != schema.TEXT else _json(cell)
    if name == "error" and not habits.verbatim:
        is_error = f"{numbers.is_known(cell)} AND {numbers.word(cell)} NOT IN {_NO_ERROR}"
        return f"CASE WHEN {is_error} THEN {cell.text} END"
    return cell.text


def tidied(name: str, kind: str, read: str, habits: Habits) -> str:
    """SQL for a value as it is stored: numbers finite, and names trimmed."""
    if kind == schema.COUNT:
        return f"try_cast({read} AS BIGINT)"
    if kind == schema.NUMBER:
        return f"CASE WHEN isfinite({read}) THEN {read} END"
    if habits.verbatim:
        return read
    if kind != schema.TEXT or name in schema.ANY_VALUE:
        return read
    padded = f"{read} < '!' OR ends_with({read}, ' ')"  # Testing is far cheaper than trimming.
    trimmed = f"if({padded}, nullif(trim({read}), ''), {read})"
    return f"nfc_normalize({trimmed})" if name in ("model", "prompt", "target") else trimmed


def _json(cell: Cell) -> str:
    """Text that holds a JSON object or list is that; other text is a JSON string."""
    text = cell.text
    opens = "(starts_with({0}, '{{') OR starts_with({0}, '[')) AND json_valid({0})"
    return f"""CASE WHEN {opens.format(text)} THEN {text}
        WHEN {opens.format(f"ltrim({text})")} THEN ltrim({text})
        WHEN {numbers.is_known(cell)} THEN {cell.json} END"""


def _tags(cell: Cell) -> str:
    text = cell.text
    split = f"list_filter([trim(tag) FOR tag IN string_split({text}, ',')], lambda tag: tag <> '')"
    return f"""CASE WHEN NOT starts_with({text}, '[') THEN {split}
        WHEN json_valid({text}) THEN ({text}) ->> '$[*]'
        ELSE coalesce(try_cast({text} AS VARCHAR[]), {split}) END"""


def check(name: str, kind: str, source: Source, read: str, habits: Habits) -> Check | None:
    """What is wrong with a cell, given SQL for what `value` made of it."""
    cell = source.cell

    def says(problem: str) -> str:
        mend = f" If it is not {name}, pass columns={{{name!r}: None}}."
        return complaint(source.name, cell, problem + mend)

    if name == "feedback":
        unrated = f"{numbers.word(cell)} IN ('0', '0.0')"
        zero = (
            "which could be a thumb down or no rating. Pass columns={'feedback': "
            f"'2 * {source.name} - 1'}} or columns={{'feedback': 'nullif({source.name}, 0)'}}."
        )
        fine = f"{read} IS NOT NULL" + (f" OR {unrated}" if habits.zero_is_unrated else "")
        message = _either(unrated, complaint(source.name, cell, zero), says("not 1 or -1."))
    elif kind in (schema.NUMBER, schema.COUNT):
        fine = f"{read} BETWEEN {-1e15 if name == 'status_code' else 0} AND 1e15"
        wanted = "a number"
        if kind == schema.COUNT:
            fine, wanted = f"{fine} AND {read} = round({read})", "a whole number"
        otherwise = says(f"which is not {wanted} of 0 or more.")
        message = _either(f"{read} IS NULL", number_complaint(source, otherwise), otherwise)
    elif kind == schema.FLAG:
        fine, message = f"{read} IS NOT NULL", says("which is neither true nor false.")
    elif kind == schema.TIME:
        fine = f"{read} BETWEEN '1970-01-01 00:00:00Z' AND '2200-01-01 00:00:00Z'"
        order = (
            "in which day and month could be either way. Pass day_first=True or False, or if the "
            "year comes first, SQL such as columns={'created_at': \"strptime(day, '%y-%m-%d')\"}."
        )
        other = says(
            "which is not a date, nor a Unix time after 2001 in seconds or milliseconds. Convert "
            "it with SQL, as in columns={'created_at': 'to_timestamp(seconds)'}."
        )
        serial = (
            "which may be a spreadsheet's count of days. Format the column as dates, or pass "
            "columns={'created_at': "
            f"""'to_timestamp(("{source.name}" - 25569) * 86400)'}}."""
        )
        is_serial = f"try_cast(replace({cell.text}, ',', '.') AS DOUBLE) BETWEEN 40000 AND 60000"
        other = _either(is_serial, complaint(source.name, cell, serial), other)
        undecided = times.has_day_and_month(cell) if habits.day_first is None else "false"
        message = _either(undecided, complaint(source.name, cell, order), other)
    elif kind == schema.JSON:
        return nesting_check(name, read)
    elif name in schema.ANY_VALUE and cell.type == schema.JSON:
        return nesting_check(name, f"{cell.sql}::VARCHAR")
    else:
        return None
    return Check(unless(fine, cell), message)


def unless(fine: str, cell: Cell) -> str:
    """SQL that is true where a cell holds something and yet is not fine."""
    return f"CASE WHEN {fine} OR {cell.sql} IS NULL THEN false ELSE {numbers.is_known(cell)} END"


def number_complaint(source: Source, otherwise: str) -> str:
    """SQL for the message about a cell that was not read as a number."""
    marks = "in which the decimal mark is unclear. Pass decimal=',' or decimal='.'."
    ambiguous = numbers.is_ambiguous(source.cell)
    return _either(ambiguous, complaint(source.name, source.cell, marks), otherwise)


def _either(test: str, then: str, otherwise: str) -> str:
    return f"CASE WHEN {test} THEN {then} ELSE {otherwise} END"


def nesting_check(name: str, text: str) -> Check:
    """JSON that is nested too deeply, which would overflow the stack of whatever reads it."""
    brackets = rf"""regexp_replace({text}, '"(?:[^"\\]|\\.)*"|[^\[\]{{}}"]+', '', 'g')"""
    steps = f"[if(mark IN ('[', '{{'), 1, -1) FOR mark IN string_split({brackets}, '')]"
    # The depth stays where it is once it has passed the limit.
    depth = f"list_reduce({steps}, lambda at_, step: if(at_ > {MAX_NESTING}, at_, at_ + step), 0)"
    many = f"strlen({text}) - strlen(replace(replace({text}, '[', ''), '{{', '')) > {MAX_NESTING}"
    failed = f"""CASE WHEN strlen({text}) <= {2 * MAX_NESTING} THEN false
        WHEN {many} THEN {depth} > {MAX_NESTING} END"""
    problem = f"{name} is nested more than {MAX_NESTING} levels deep, which is the limit."
    return Check(failed, literal(problem))


def constant(name: str, given: object) -> Source:
    """A value of `defaults=`, to be read as a cell would be."""
    return Source(Cell(f"{literal(to_json(given))}::JSON", schema.JSON), name)
