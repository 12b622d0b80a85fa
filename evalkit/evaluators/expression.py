"""An evaluator written in SQL."""

import json
from collections.abc import Iterator
from typing import Any

from evalkit.core.errors import InputError
from evalkit.evaluators.protocol import Evaluator
from evalkit.store.engine import connect


class Sql(Evaluator):
    """A DuckDB expression over one row's columns, giving a boolean, a number or a label.

    NULL is a missing value. A row on which the expression fails gets an error.

    Args:
        name: The metric's name.
        expression: Such as `"tokens_out / duration_ms * 1000"`.
        **options: `scale`, `threshold` and `higher_is_better`, as for `Evaluator`.
    """

    takes_scale = True

    def __init__(self, name: str, expression: str, **options: Any) -> None:
        super().__init__(name=name, **options)
        self.expression = expression
        self._columns = _columns_named(expression)

    def __repr__(self) -> str:
        return f"Sql({self.name!r}, {self.expression!r})"

    def inputs(self) -> dict[str, Any]:
        return dict.fromkeys(self._columns)

    def metric_names(self) -> list[str]:
        return [self.name]


def _columns_named(expression: str) -> list[str]:
    """The names in an expression that may be columns, by DuckDB's own parser."""
    with connect() as db:
        query = [f"select {expression}\n"]
        [(tree,)] = db.execute("select json_serialize_sql(?::varchar)", query).fetchall()
    parsed = json.loads(tree)
    if parsed["error"]:
        raise InputError(f"Cannot read {expression!r} as SQL: {parsed['error_message']}")
    return list(dict.fromkeys(_references(parsed)))


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and node.get("class") == "COLUMN_REF":
        yield node["column_names"][0]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _references(child)
