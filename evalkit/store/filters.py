"""The tests that `where` takes beside plain values: `ek.gt(2000)` and its kin."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Filter:
    """A test of one column's value."""

    operator: str
    operands: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"ek.{self.operator}({', '.join(map(repr, self.operands))})"


def gt(value: Any) -> Filter:
    """Greater than, or later than."""
    return Filter("gt", (value,))


def ge(value: Any) -> Filter:
    """At least."""
    return Filter("ge", (value,))


def lt(value: Any) -> Filter:
    """Less than, or earlier than."""
    return Filter("lt", (value,))


def le(value: Any) -> Filter:
    """At most."""
    return Filter("le", (value,))


def between(low: Any, high: Any) -> Filter:
    """From `low` to `high`, both included."""
    return Filter("between", (low, high))


def contains(text: str) -> Filter:
    """Holds exactly this text somewhere, however JSON escapes it. On `tags`: has this tag."""
    return Filter("contains", (text,))


def ne(value: Any) -> Filter:
    """Every row that `value`, which may be a list or another filter, would not match.

    So it keeps missing values, unless `value` is None.
    """
    return Filter("ne", (value,))
