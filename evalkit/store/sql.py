"""Quoting, for the places where DuckDB takes no bound parameter."""


def identifier(name: str) -> str:
    """A column's name, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """A string constant, whatever it holds."""
    quoted = "'" + text.replace("'", "''") + "'"
    # The parser stops at a NUL, even inside quotes.
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted
