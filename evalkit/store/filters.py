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
    """Greater than, or later than.

    >>> ws.logs.where(cost=ek.gt(0.01))
    """
    return Filter("gt", (value,))


def ge(value: Any) -> Filter:
    """At least.

    >>> ws.logs.where(created_at=ek.ge("2026-12-01"))
    """
    return Filter("ge", (value,))


def lt(value: Any) -> Filter:
    """Less than, or earlier than.

    >>> ws.logs.where(created_at=ek.lt("2026-01-01"))
    """
    return Filter("lt", (value,))


def le(value: Any) -> Filter:
    """At most.

    >>> ws.logs.where(tokens_out=ek.le(5))
    """
    return Filter("le", (value,))


def between(low: Any, high: Any) -> Filter:
    """From `low` to `high`, both included.

    >>> ws.logs.where(duration_ms=ek.between(500, 2000))
    """
    return Filter("between", (low, high))


def contains(text: str) -> Filter:
    """Holds exactly this text somewhere, however JSON escapes it. On `tags`: has this tag.

    >>> ws.logs.where(input=ek.contains("refund"))
    """
    return Filter("contains", (text,))


def ne(value: Any) -> Filter:
    """Every row that `value`, which may be a list or another filter, would not match.

    So it keeps missing values, unless `value` is None.

    >>> ws.steps.where(error=ek.ne(None))
    """
    return Filter("ne", (value,))
