"""SQL that reads times as people write them. What it cannot read is NULL."""

from evalkit.importers.tables.table import Cell, Table, Work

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


def moment(cell: Cell, day_first: bool | None) -> str:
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


def has_day_and_month(cell: Cell) -> str:
    """SQL that tells whether a cell starts like 01/02/2026."""
    return f"regexp_matches({cell.text}, '{_DAY_AND_MONTH}')"


def find_day_first(work: Work, table: Table, cell: Cell) -> bool | None:
    """Whether days come before months, if some date in the column settles it."""
    first, second, year_first = work.row(f"""
        SELECT max({_part(cell.text, 1)}) > 12, max({_part(cell.text, 2)}) > 12,
            bool_and(regexp_matches({cell.text}, '{_MAYBE_YEAR_FIRST}'))
                FILTER ({has_day_and_month(cell)})
        FROM ({table.sql})""")
    return None if first == second or year_first else bool(first)
