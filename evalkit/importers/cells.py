"""A source's table as SQL, and SQL that reads each of its cells as one of our types."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import duckdb

from evalkit.core.errors import InputError
from evalkit.core.metric import Definition
from evalkit.core.values import to_json
from evalkit.importers.context import MAX_COLUMNS, MAX_NESTING, PIECE_BYTES, ImportContext
from evalkit.store import schema
from evalkit.store.schema import FLAG, JSON, TEXT
from evalkit.store.sql import literal


@dataclass(frozen=True)
class SqlValue:
    """SQL for one value of a row, its type, and SQL for its text, if there is a quicker way."""

    sql: str
    type: str
    quick_text: str | None = None

    @property
    def nested(self) -> bool:
        """Whether the type is a list, a struct or a map."""
        return self.type.endswith("]") or self.type.startswith(("STRUCT", "MAP", "VARIANT"))

    @property
    def text(self) -> str:
        """SQL for text as it is, and for anything else as JSON would spell it."""
        if self.type == JSON:
            return self.quick_text or f"({self.sql} ->> '$')"
        return self.json if self.nested else f"{self.sql}::VARCHAR"

    @property
    def json(self) -> str:
        """SQL for the value as JSON text. NaN, which JSON lacks, is missing."""
        if self.type == TEXT:
            return f"to_json({self.sql})::VARCHAR"
        encoded = f"{self.sql if self.type == JSON else f'to_json({self.sql})'}::VARCHAR"
        lacking = "('null', 'NaN', 'Infinity', '-Infinity')"
        return f"CASE WHEN {encoded} NOT IN {lacking} THEN {encoded} END"

    @property
    def structured(self) -> str:
        """SQL that tells whether the value is something other than text."""
        return "false" if self.type == TEXT else f"(NOT starts_with({self.json}, '\"'))"


@dataclass(frozen=True)
class SourceTable:
    """The rows of a file or a DataFrame.

    Attributes:
        name: What messages call it.
        format: What the summary calls its format.
        sql: A query for the rows. If `placed`, they have the columns __file and __place too.
        columns: Each of its columns, by the name that the source gives it.
        placed: Whether the rows say where they are. Fast readers do not.
        reports: Whether each bad row is to be reported. Otherwise the first fails the query.
        semicolons: Whether it was saved where 1.234 may mean a thousand and more.
        sampled: Whether its columns were taken from the first rows alone.
        in_pieces: Whether DuckDB gets its rows a few at a time, however long they are.
        has_short_rows: Whether they are known to average under two kilobytes.
        has_empty_rows: Whether some rows may have no value at all.
        files: How many files it joins. If several, the column __origin tells them apart.
        known: In a known format, which of its columns is which of ours. Nothing is guessed then.
        meant: What `columns=` would say of a tool's table. The other names are matched as usual.
        exported: Our table, if evalkit wrote it from one. Its rows are then kept as they are.
        definitions: How its metrics were defined in the dataset that it came from.
    """

    name: str
    format: str
    sql: str
    columns: dict[str, SqlValue]
    placed: bool = False
    reports: bool = False
    semicolons: bool = False
    sampled: bool = False
    in_pieces: bool = False
    has_short_rows: bool = False
    has_empty_rows: bool = True
    files: int = 1
    known: dict[str, str] | None = None
    meant: dict[str, str] = field(default_factory=dict)
    exported: str | None = None
    definitions: dict[str, Definition] = field(default_factory=dict)


def named_cells(file: str, names: Sequence[str], types: Sequence[str]) -> dict[str, SqlValue]:
    """Name the cells __0, __1 and so on, so that no name of the source's can clash with ours."""
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{file} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
    for name, uses in Counter(names).most_common(1):
        if uses > 1:
            raise InputError(f"{file} has {uses} columns named {name!r}. Rename all but one.")
    return {name: SqlValue(f"__{n}", types[n]) for n, name in enumerate(names)}


def read_by_duckdb(cell: SqlValue) -> SqlValue:
    """A cell whose JSON DuckDB has just written, so that only a string needs parsing again."""
    raw = f"{cell.sql}::VARCHAR"
    text = f"""if(starts_with({raw}, '"'), {cell.text}, {raw})"""
    return SqlValue(cell.sql, JSON, text) if cell.type == JSON else cell


class RowCheck(NamedTuple):
    """SQL that is true for a bad row, and SQL for the words that say what is wrong."""

    failed: str
    message: str


def complaint(column: str, cell: SqlValue, problem: str) -> str:
    """SQL for a message that names a column and quotes its value."""
    start = literal(f"the column {column!r} holds '")
    return f"concat({start}, left({cell.text}, 80), {literal(f'{chr(39)}, {problem}')})"


class Origin(NamedTuple):
    """Where one of our columns comes from."""

    cell: SqlValue
    name: str
    factor: float = 1.0


# SQL that reads numbers and truth values as people write them. What it cannot read is NULL

YES = "('true', 't', 'yes', 'y', 'pass', 'passed', 'success', 'succeeded', 'ok', 'correct', 'hit')"
NO = "('false', 'f', 'no', 'n', 'fail', 'failed', 'failure', 'incorrect', 'miss')"
NOT_A_NUMBER = "which is not a number."
UNKNOWN = (
    *("", "-", "na", "n/a", "#n/a", "<na>", "null", "none", "nan", "-nan", "nat"),
    *("inf", "-inf", "infinity", "-infinity"),
)
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{}]\d{{3}})+"


def word(cell: SqlValue) -> str:
    """SQL for the cell as a keyword: trimmed, in lower case."""
    return f"lower(trim({cell.text}))"


def is_known(cell: SqlValue) -> str:
    """SQL that tells a value from the spellings of "unknown", such as an empty cell or n/a."""
    return f"{word(cell)} NOT IN {UNKNOWN}"


def number(cell: SqlValue, decimal: str | None, *, semicolons: bool = False) -> str:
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


def flag(cell: SqlValue) -> str:
    """SQL for a cell's truth value."""
    if cell.type == FLAG:
        return cell.sql
    raw, said = f"{cell.sql}::VARCHAR", word(cell)
    return f"""CASE WHEN {raw} = 'true' THEN true WHEN {raw} = 'false' THEN false
        WHEN {said} IN {YES} OR {said} IN ('1', '1.0') THEN true
        WHEN {said} IN {NO} OR {said} IN ('0', '0.0') THEN false END"""


def find_decimal(
    ctx: ImportContext, table: SourceTable, counts: Iterable[SqlValue], others: Iterable[SqlValue]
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
    has_point, has_comma = ctx.row(f"SELECT {point}, {comma} FROM ({table.sql})")
    return "." if has_point else "," if has_comma else None


def is_ambiguous(cell: SqlValue) -> str:
    """SQL that tells whether a cell is a number once the decimal mark is known."""
    return f"regexp_full_match(trim({cell.text}), '[-+]?[0-9]+([.,][0-9]+)+')"


# SQL that reads times as people write them. What it cannot read is NULL

_CLOCK = r"[ ,T]+(\d{1,2}):(\d\d.*)$"
_DAY_AND_MONTH = r"^\s*(\d{1,2})[/-](\d{1,2})[/-]\d\d"
# 26-03-14 may well be a day of 2026, whereas 14-03-26 is hardly a model's call in 2014.
_MAYBE_YEAR_FIRST = r"^\s*[23]\d[/-]\d\d?[/-]\d\d?(\D|$)"
# Two-digit years come first, since %Y would take 26 for the year 26.
_DATES = (
    *("%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%a, %d %b %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_YEAR_FIRST = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d")


def moment(cell: SqlValue, day_first: bool | None) -> str:
    """SQL for a cell's time. One that names no zone is in UTC."""
    if cell.type.startswith(("TIMESTAMP", "DATE")):
        return f"{cell.sql}::TIMESTAMPTZ"
    iso = "CASE WHEN {0} LIKE '____-__-__%' THEN try_cast({0} AS TIMESTAMPTZ) END"
    text = f"trim({cell.text})"
    others = [_unix(text), iso.format(f"replace({text}, ',', '.')"), _spelled(text, day_first)]
    return f"coalesce({iso.format(cell.text)}, {', '.join(others)})"


def _unix(text: str) -> str:
    # From 2001 to 2128, the four units give numbers of four different lengths.
    value = f"try_cast(replace({text}, ',', '.') AS DECIMAL(30, 6))"
    units = " ".join(
        f"WHEN {value} BETWEEN 1e{digits} AND 5e{digits} THEN {value} * {micros}"
        for digits, micros in ((9, 1_000_000), (12, 1000), (15, 1), (18, 0.001))
    )
    return f"make_timestamptz((CASE {units} END)::BIGINT)"


def _spelled(text: str, day_first: bool | None) -> str:
    date = f"regexp_replace({text}, '{_CLOCK}', '')"
    order = "%d{0}%m{0}{1}" if day_first else "%m{0}%d{0}{1}"
    numeric = [order.format(mark, year) for year in ("%y", "%Y") for mark in "/-"]
    dotted = "%m.%d." if day_first is False else "%d.%m."
    numeric += [f"{dotted}%y", f"{dotted}%Y"]
    undecided = "false" if day_first is not None else f"{_part(text, 1)} <> {_part(text, 2)}"
    day = f"""CASE WHEN regexp_matches({date}, '^\\d{{4}}')
        THEN try_strptime({date}, {list(_YEAR_FIRST)})
        WHEN {undecided} THEN NULL ELSE try_strptime({date}, {[*numeric, *_DATES]}) END"""
    hour = f"try_cast(regexp_extract({text}, '{_CLOCK}', 1) AS INTEGER)"
    rest = f"regexp_replace(regexp_extract({text}, '{_CLOCK}', 2), '(?i)[ \u202f]?[ap]m\\b', '')"
    clock = f"""CASE WHEN regexp_matches({text}, '(?i)\\d[ \u202f]?am\\b') THEN {hour} % 12
        WHEN regexp_matches({text}, '(?i)\\d[ \u202f]?pm\\b') THEN {hour} % 12 + 12 ELSE {hour} END
        || ':' || regexp_replace(regexp_replace({rest}, '^(\\d\\d)($|[^:])', '\\1:00\\2'),
            ' ([-+])', '\\1')"""
    return f"try_cast(({day})::DATE || coalesce(' ' || {clock}, '') AS TIMESTAMPTZ)"


def _part(text: str, group: int) -> str:
    return f"try_cast(regexp_extract({text}, '{_DAY_AND_MONTH}', {group}) AS INTEGER)"


def has_day_and_month(cell: SqlValue) -> str:
    """SQL that tells whether a cell starts like 01/02/2026."""
    return f"regexp_matches({cell.text}, '{_DAY_AND_MONTH}')"


def find_day_first(ctx: ImportContext, table: SourceTable, cell: SqlValue) -> bool | None:
    """Whether days come before months, if some date in the column settles it."""
    first, second, year_first = ctx.row(f"""
        SELECT max({_part(cell.text, 1)}) > 12, max({_part(cell.text, 2)}) > 12,
            bool_and(regexp_matches({cell.text}, '{_MAYBE_YEAR_FIRST}'))
                FILTER ({has_day_and_month(cell)})
        FROM ({table.sql})""")
    return None if first == second or year_first else bool(first)


# SQL that turns one cell into one of our types, with the check that it could

_NO_ERROR = "('0', '0.0', 'false', 'no', 'no error', 'nil', 'ok', 'success', '{}', '[]')"
_THUMBS = {
    1: "1 +1 1.0 true up thumbs_up thumbsup like positive good 👍",
    -1: "-1 -1.0 false down thumbs_down thumbsdown dislike negative bad 👎",
}


@dataclass(frozen=True)
class Conventions:
    """How a table spells its values, as far as is known.

    Attributes:
        decimal: The decimal mark.
        semicolons: Whether 1.234 may be a thousand and more.
        day_first: Whether the day comes before the month.
        zero_is_unrated: Whether feedback of 0 means that there is none, not a thumb down.
        verbatim: Whether text is to be kept exactly, as in an export.
        errors_are_stated: Whether any `error` is one, even "no" or "0".
    """

    decimal: str | None = None
    semicolons: bool = False
    day_first: bool | None = None
    zero_is_unrated: bool = False
    verbatim: bool = False
    errors_are_stated: bool = False


def value(name: str, kind: str, source: Origin, conventions: Conventions) -> str:
    """SQL for the value of one of our columns. It is NULL if the cell cannot be read."""
    cell = source.cell
    if name == "feedback":
        said = f"replace({word(cell)}, ' ', '')"
        thumbs = (f"WHEN {said} IN {tuple(words.split())} THEN {n}" for n, words in _THUMBS.items())
        return f"CASE WHEN {cell.sql} IS NULL THEN NULL {' '.join(thumbs)} END::DOUBLE"
    match kind:
        case schema.NUMBER | schema.COUNT:
            read = number(cell, conventions.decimal, semicolons=conventions.semicolons)
            scaled = source.factor != 1 and cell.type != "INTERVAL"
            # Rounded, or 1.001 s would be 1000.9999999999999 ms.
            return f"round({read} * {source.factor}, 9)" if scaled else read
        case schema.FLAG:
            return flag(cell)
        case schema.TIME:
            return moment(cell, conventions.day_first)
        case schema.TAGS:
            return _tags(cell)
        case schema.JSON:
            return cell.json if conventions.verbatim and cell.type != TEXT else _json(cell)
    if name == "error" and not conventions.errors_are_stated:
        is_error = f"{is_known(cell)} AND {word(cell)} NOT IN {_NO_ERROR}"
        return f"CASE WHEN {is_error} THEN {cell.text} END"
    return cell.text


def tidied(name: str, kind: str, read: str, conventions: Conventions) -> str:
    """SQL for a value as it is stored: numbers finite, and names trimmed."""
    if kind == schema.COUNT:
        return f"try_cast({read} AS BIGINT)"
    if kind == schema.NUMBER:
        return f"CASE WHEN isfinite({read}) THEN {read} END"
    if conventions.verbatim:
        return read
    if kind != TEXT or name in schema.ANY_VALUE:
        return read
    padded = f"{read} < '!' OR ends_with({read}, ' ')"  # Testing is far cheaper than trimming.
    trimmed = f"if({padded}, nullif(trim({read}), ''), {read})"
    return f"nfc_normalize({trimmed})" if name in ("model", "prompt", "target") else trimmed


def _json(cell: SqlValue) -> str:
    """Text that holds a JSON object or list is that; other text is a JSON string."""
    text = cell.text
    opens = "(starts_with({0}, '{{') OR starts_with({0}, '[')) AND json_valid({0})"
    return f"""CASE WHEN {opens.format(text)} THEN {text}
        WHEN {opens.format(f"ltrim({text})")} THEN ltrim({text})
        WHEN {is_known(cell)} THEN {cell.json} END"""


def _tags(cell: SqlValue) -> str:
    text = cell.text
    split = f"list_filter([trim(tag) FOR tag IN string_split({text}, ',')], lambda tag: tag <> '')"
    return f"""CASE WHEN NOT starts_with({text}, '[') THEN {split}
        WHEN json_valid({text}) THEN ({text}) ->> '$[*]'
        ELSE coalesce(try_cast({text} AS VARCHAR[]), {split}) END"""


def check(
    name: str, kind: str, source: Origin, read: str, conventions: Conventions
) -> RowCheck | None:
    """What is wrong with a cell, given SQL for what `value` made of it."""
    cell = source.cell

    def says(problem: str) -> str:
        mend = f" If it is not {name}, pass columns={{{name!r}: None}}."
        return complaint(source.name, cell, problem + mend)

    if name == "feedback":
        unrated = f"{word(cell)} IN ('0', '0.0')"
        zero = (
            "which could be a thumb down or no rating. Pass columns={'feedback': "
            f"'2 * {source.name} - 1'}} or columns={{'feedback': 'nullif({source.name}, 0)'}}."
        )
        fine = f"{read} IS NOT NULL" + (f" OR {unrated}" if conventions.zero_is_unrated else "")
        message = _either(unrated, complaint(source.name, cell, zero), says("not 1 or -1."))
    elif kind in (schema.NUMBER, schema.COUNT):
        fine = f"{read} BETWEEN {-1e15 if name == 'status_code' else 0} AND 1e15"
        wanted = "a number"
        if kind == schema.COUNT:
            fine, wanted = f"{fine} AND {read} = round({read})", "a whole number"
        otherwise = says(f"which is not {wanted} of 0 or more.")
        message = _either(f"{read} IS NULL", number_complaint(source, otherwise), otherwise)
    elif kind == FLAG:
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
        undecided = has_day_and_month(cell) if conventions.day_first is None else "false"
        message = _either(undecided, complaint(source.name, cell, order), other)
    elif kind == JSON:
        return nesting_check(name, read)
    elif name in schema.ANY_VALUE and cell.type == JSON:
        return nesting_check(name, f"{cell.sql}::VARCHAR")
    else:
        return None
    return RowCheck(unless(fine, cell), message)


def unless(fine: str, cell: SqlValue) -> str:
    """SQL that is true where a cell holds something and yet is not fine."""
    return f"CASE WHEN {fine} OR {cell.sql} IS NULL THEN false ELSE {is_known(cell)} END"


def number_complaint(source: Origin, otherwise: str) -> str:
    """SQL for the message about a cell that was not read as a number."""
    marks = "in which the decimal mark is unclear. Pass decimal=',' or decimal='.'."
    ambiguous = is_ambiguous(source.cell)
    return _either(ambiguous, complaint(source.name, source.cell, marks), otherwise)


def _either(test: str, then: str, otherwise: str) -> str:
    return f"CASE WHEN {test} THEN {then} ELSE {otherwise} END"


def nesting_check(name: str, text: str) -> RowCheck:
    """JSON that is nested too deeply, which would overflow the stack of whatever reads it."""
    brackets = rf"""regexp_replace({text}, '"(?:[^"\\]|\\.)*"|[^\[\]{{}}"]+', '', 'g')"""
    steps = f"[if(mark IN ('[', '{{'), 1, -1) FOR mark IN string_split({brackets}, '')]"
    # The depth stays where it is once it has passed the limit.
    depth = f"list_reduce({steps}, lambda at_, step: if(at_ > {MAX_NESTING}, at_, at_ + step), 0)"
    many = f"strlen({text}) - strlen(replace(replace({text}, '[', ''), '{{', '')) > {MAX_NESTING}"
    many = f"if(strlen({text}) > {4 * PIECE_BYTES}, true, {many})"  # Counting copies the text.
    failed = f"""CASE WHEN strlen({text}) <= {2 * MAX_NESTING} THEN false
        WHEN {many} THEN {depth} > {MAX_NESTING} END"""
    problem = f"{name} is nested more than {MAX_NESTING} levels deep, which is the limit."
    return RowCheck(failed, literal(problem))


def constant(name: str, given: object) -> Origin:
    """A value of `defaults=`, to be read as a cell would be."""
    return Origin(SqlValue(f"{literal(to_json(given))}::JSON", JSON), name)


def canonical(cell: SqlValue) -> str:
    """A value spelled alike whether it came from CSV, JSON or a DataFrame."""
    text = cell.text
    nested = f"WHEN left({cell.json}, 1) = '{{' THEN json_normalize({cell.json})::VARCHAR"
    if cell.type == JSON:  # Each use of `text` parses it, and few values need what follows.
        raw, special = f"{cell.sql}::VARCHAR", r'^"(....-..-..|True|TRUE|False|FALSE|")'
        whole = f"""ends_with({raw}, '.0') OR ends_with({raw}, '.0"')"""
        is_plain = f"NOT (regexp_matches({raw}, '{special}') OR {whole})"
        nested += f" WHEN {is_plain} THEN {text}"
    return f"""CASE {nested if cell.type == JSON or cell.nested else ""}
        WHEN {text} LIKE '____-__-__%' AND strlen({text}) < 40
        THEN coalesce(epoch_us(try_cast({text} AS TIMESTAMPTZ))::VARCHAR, {text})
        WHEN {text} IN ('True', 'TRUE', 'False', 'FALSE') THEN lower({text})
        WHEN ends_with({text}, '.0') THEN ({text})[:-3] ELSE nullif({text}, '') END"""


def unpadded(cell: SqlValue) -> SqlValue:
    """A cell that holds structs as JSON without their nulls. Any other stays as it is."""
    if not (cell.nested and "STRUCT(" in cell.type):
        return cell
    return SqlValue(f"({_unpadded_json(cell.sql, duckdb.sqltype(cell.type), 0)})::JSON", JSON)


def _unpadded_json(value: str, kind: Any, depth: int) -> str:
    """SQL for the JSON text of a value of this DuckDB type. It is NULL if the value is."""
    if kind.id in ("list", "array") and "STRUCT(" in str(kind):
        item = _unpadded_json(f"item_{depth}", dict(kind.children)["child"], depth + 1)
        items = f"list_transform({value}, lambda item_{depth}: coalesce({item}, 'null'))"
        return f"'[' || array_to_string({items}, ',') || ']'"
    if kind.id != "struct":
        return f"to_json({value})::VARCHAR"
    entries, members = [], dict(kind.children)
    for number, (name, member) in enumerate(members.items(), 1):
        text = _unpadded_json(f"struct_extract_at({value}, {number})", member, depth)
        # A key that is null in every row pads nothing, and a message always has its content.
        if member.id == "null" or (name == "content" and "role" in members):
            text = f"coalesce({text}, 'null')"
        entries.append(f"{literal(f'{to_json(name)}:')} || {text}")
    return f"if({value} IS NULL, NULL, '{{' || concat_ws(',', {', '.join(entries)}) || '}}')"
