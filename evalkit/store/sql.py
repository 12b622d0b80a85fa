"""Quoting, for the places where DuckDB takes no bound parameter."""

from datetime import datetime


def identifier(name: str) -> str:
    """A column's name, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """A string constant, whatever it holds."""
    quoted = "'" + text.replace("'", "''") + "'"
    # The parser stops at a NUL, even inside quotes.
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def constant(value: str | float | datetime | list[str]) -> str:
    """Any value that a filter binds."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, datetime):
        return f"'{value.isoformat()}'::timestamptz"
    if isinstance(value, float):
        return f"'{value}'::double"
    return literal(value) if isinstance(value, str) else str(value)
