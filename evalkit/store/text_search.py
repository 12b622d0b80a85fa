"""The texts that a filter looks for, and SQL that finds them in any row.

A deletion by "Jane Doe" is about that text wherever it is, also where no id leads to it.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from evalkit.store import schema, tombstones
from evalkit.store.engine import connect
from evalkit.store.filters import ENTRIES, Condition, Expression, Filter, Match, holds
from evalkit.store.sql import literal
from evalkit.store.views import mentions

# A shorter text turns up by chance.
SHORTEST = 4
# These name a variant or are made by evalkit. The other text columns hold what users wrote.
_NOT_CONTENT = {
    *("execution", "target", "provider", "model", "prompt", "request_type", "cost_source"),
    *("run", "result_id", "case_version", "prompt_version", "json_fields"),
    *("finish_reason", "row_id", "row_table", "kind", "evaluator", "parent_id", "log_id"),
}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_QUOTED_IN_SQL = re.compile(r"'((?:[^']|'')*)'")


def searched_texts(conditions: Sequence[Condition]) -> list[str]:
    """The texts of a filter that is one `ek.contains`, or a list of them, and nothing more."""
    match conditions:
        case [Match(column, wanted)] if column in _filtered() and column != "tags":
            while isinstance(wanted, dict) and len(wanted) == 1:
                [wanted] = wanted.values()
            tests = wanted if isinstance(wanted, list) else [wanted]
            if all(isinstance(test, Filter) and test.operator == "contains" for test in tests):
                return [text for test in tests if (text := str(test.operands[0]))]
    return []


def quoted_texts(conditions: Iterable[Condition]) -> list[str]:
    """Every text that a filter wants in a column of users' text, apart from whole ids."""
    found: list[str] = []
    for condition in conditions:
        match condition:
            case Match("id", Filter("contains", (str() as text,))):
                found.append(text)
            case Match(column, wanted) if column in _filtered() and column != "id":
                found += _wanted_texts(wanted)
            case Expression(sql) if any(mentions(sql, column) for column in _filtered()):
                quotes = _QUOTED_IN_SQL.findall(sql)
                found += [part for quote in quotes for part in quote.replace("''", "'").split("%")]
    return [text for text in dict.fromkeys(found) if len(text) >= SHORTEST]


def quotes_in(words: str) -> Iterator[str]:
    """The texts that a filter in words quotes, which is all that an evaluation keeps of it."""
    is_on_text = any(mentions(words, column) for column in _filtered())
    for quoted in _QUOTED.findall(words) if is_on_text else ():
        with suppress(SyntaxError, ValueError):
            if len(text := ast.literal_eval(quoted).strip("%")) >= SHORTEST:
                yield text


def in_row(table: str, texts: Iterable[str]) -> str:
    """SQL for whether a row of a stored table holds any of some texts."""
    special = {
        "id": f"if({tombstones.is_generated('id')}, null, id)",
        "tags": "array_to_string(tags, chr(10))",
    }
    return in_values([special.get(name, name) for name in _columns(table)], texts)


def in_values(values: Sequence[str], texts: Iterable[str]) -> str:
    """SQL for whether any of some SQL values holds any of some texts."""
    tests = (holds(value, text, literal) for text in texts for value in values)
    return f"({' or '.join(tests) or 'false'})"


def which_hold(texts: Sequence[str], values: list[str]) -> list[bool]:
    """For each of some values, whether it holds any of some texts."""
    with connect() as db:
        db.register("given", pa.table({"value": pa.array(values, pa.large_string())}))
        found = db.execute(f"select {in_values(['value'], texts)} from given").fetchall()
    return [bool(is_found) for (is_found,) in found]


def _wanted_texts(wanted: Any) -> list[str]:
    match wanted:
        case (str() as text) | Filter("contains", (str() as text,)):
            return [text]
        case dict():
            return _wanted_texts(list(wanted.values()))
        case list():
            return [text for item in wanted for text in _wanted_texts(item)]
    return []


def _columns(table: str) -> list[str]:
    texts = (schema.TEXT, schema.JSON, schema.TAGS)
    columns = schema.TABLES[table].columns.items()
    return [name for name, kind in columns if kind in texts and name not in _NOT_CONTENT]


def _filtered() -> set[str]:
    """The names by which a filter asks for users' text."""
    return {*ENTRIES, *(name for table in schema.with_ids() for name in _columns(table))}
