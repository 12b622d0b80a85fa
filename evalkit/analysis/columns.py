"""The names that users group by, as SQL."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, time
from textwrap import shorten
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from evalkit.core.errors import InputError, suggest
from evalkit.store.schema import COMMON, Table
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import identifier, literal
from evalkit.store.store import Store

PERIODS = ("hour", "day", "week", "month")
_ROWS_SAMPLED = 2000

Found = TypeVar("Found")
_found: WeakKeyDictionary[Store, dict[object, tuple[list[str], object]]] = WeakKeyDictionary()


def has_cases(rows: Selection) -> bool:
    """Whether the rows are results, whose unit is the case. A log is its own unit."""
    return rows.stored.unit == "case"


def of_files(rows: Selection, find: Callable[[Snapshot, Table], Found]) -> Found:
    """What a function finds in the stored table behind some rows, kept until its files change.

    It lets a query leave out the work for what no row has.
    """
    known, table = _found.setdefault(rows.store, {}), rows.stored

    def read(now: Snapshot) -> Found:
        files, key = list(now.files.get(table.name, ())), (table.name, find)
        if key not in known or known[key][0] != files:
            known[key] = files, find(now, table)
        return cast(Found, known[key][1])

    return rows.store.read(read)


def has_any(now: Snapshot, table: Table, column: str, test: str = "is not null") -> bool:
    """Whether a table has a column of its own by this name, and a value there that meets a test."""
    if column not in table.columns or column in now.catalog[table.name]:
        return False
    sql = f"select 1 from {now.stored(table.name)} where {column} {test} limit 1"
    return bool(now.db.execute(sql).fetchall())


def require_name(name: object) -> None:
    """Refuse anything but one name."""
    if not isinstance(name, str):
        given = shorten(repr(name), 60, placeholder="…")
        raise InputError(f"Give one column or metric by its name, as text, and not {given}.")


def column_sql(rows: Selection, name: str) -> str:
    """SQL for a column or a metadata key, as `metadata.app` or just `app`, or for a period.

    For `tags` it gives a row for each tag, so it can stand only in a select list.
    """
    require_name(name)
    own = rows.stored.shown
    if name == "tags" and name in own:
        return "unnest(if(len(tags) > 0, tags, [null]))"
    if name == "dataset" and rows.dataset:
        return rows.dataset
    if is_period(rows, name):
        # Without a zone, the calendar's arithmetic is many times as fast. Weeks start on Monday.
        start = f"date_trunc('{name}', make_timestamp(epoch_us(created_at)))"
        return f"make_timestamptz(epoch_us({start}))"
    is_added = name in rows.stored.added and name not in rows.definitions()
    if is_added and len(rows.where(metadata_key=name).query("select 1 from rows limit 1")):
        return f"coalesce({metadata_sql(name)}, {name}::varchar)"
    if name in own or name in rows.columns():
        return identifier(name)
    key = name.removeprefix("metadata.")
    found = rows.with_columns("metadata").query(
        f"select 1 from rows where {metadata_sql(key)} is not null limit 1"
    )
    if not len(found) and name in COMMON:
        return name
    if not len(found) and rows.count():
        known = [*rows.columns(), *(f"metadata.{known}" for known in metadata_keys(rows))]
        raise InputError(f"There is no column or metadata key {name!r}. {suggest(key, known)}")
    return metadata_sql(key)


def is_period(rows: Selection, name: str) -> bool:
    """Whether a name means the hour, day, week or month of `created_at`, and not the user's own."""
    if name not in PERIODS or name in rows.columns():
        return False
    has_key = f"""contains(metadata, '"{name}"') and {metadata_sql(name)} is not null"""
    return not len(rows.with_columns(name).query(f"select 1 from rows where {has_key} limit 1"))


def key_text(value: object) -> str:
    """A group's value as it is written in labels. A period goes by its start."""
    if isinstance(value, datetime) and not (value.second or value.microsecond):
        return f"{value:%Y-%m-%d}" if value.time() == time() else f"{value:%Y-%m-%d %H:%M}"
    return str(value)


def trimmed(text: str) -> str:
    """As for `ExactMatch`, a line break after an answer does not make it another class."""
    return rf"regexp_replace({text}, '^\s+|\s+$', '', 'g')"


def metadata_sql(key: str) -> str:
    """SQL for the text under a metadata key."""
    return f"(metadata ->> {_pointer(key)})"


def metadata_list_sql(keys: Sequence[str]) -> str:
    """SQL for a list of the texts under some keys, for which the metadata is parsed only once."""
    pointers = ", ".join(map(_pointer, keys))
    return f"json_extract_string(coalesce(metadata, '{{}}'), [{pointers}])"


def _pointer(key: str) -> str:
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def metadata_keys(rows: Selection, limit: int = 50) -> list[str]:
    """The commonest metadata keys. Where many rows have many, they are counted in a sample."""
    rows = rows.with_columns("metadata")

    def commonest(one_in: int) -> list[str]:
        found = rows.query(f"""select key from (
                select unnest(json_keys(metadata)) as key from rows where hash(id) % {one_in} = 0)
            group by key order by count(*) desc, key limit {limit:d}""")
        return list(found["key"].to_pylist())

    one_in = rows.count() // _ROWS_SAMPLED
    sampled = commonest(one_in) if one_in > 1 else []
    return sampled if len(sampled) == limit else commonest(1)


def key_columns(rows: Selection, by: Sequence[str]) -> dict[str, str]:
    """An alias and its SQL for each grouping column."""
    return {f"key_{index}": column_sql(rows, name) for index, name in enumerate(by)}


def select_list(columns: Mapping[str, str]) -> str:
    """SQL that gives each expression its alias."""
    return ", ".join(f"{sql} as {alias}" for alias, sql in columns.items())


def struct(parts: Mapping[str, str]) -> str:
    """SQL for one value that holds several by name, which Python gets as a dict."""
    return "{" + ", ".join(f"'{name}': {sql}" for name, sql in parts.items()) + "}"
