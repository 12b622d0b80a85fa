"""The errors that evalkit raises. Each message names the cause and the mend."""

import difflib
import operator
import sys
import warnings
from collections.abc import Iterable
from typing import Any


class EvalkitError(Exception):
    """The base of every error that evalkit raises."""


class InputError(EvalkitError, ValueError):
    """An argument or a file cannot be used as given."""


class NotFoundError(EvalkitError, KeyError):
    """Nothing has the name or id that was asked for."""

    # KeyError would print the message in quotes, with its line breaks escaped.
    __str__ = Exception.__str__


class WorkspaceError(EvalkitError):
    """The workspace's files cannot be read or written."""


class CallError(EvalkitError):
    """One call failed. Others may still succeed.

    Attributes:
        status: The HTTP status, or None if no reply came.
        transient: Whether the endpoint was busy or down, rather than the request at fault.
    """

    def __init__(self, message: str, status: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.transient = transient


class StopError(EvalkitError):
    """There is no point in making more calls. What has finished is kept."""


class EndpointError(StopError):
    """The key is wrong, the model unknown, the credit used up or the endpoint down."""


class BudgetError(StopError):
    """The next call could take the spending over `budget_usd`."""


class ClusterError(EvalkitError):
    """The Ray cluster cannot do the work."""


class CheckError(EvalkitError, AssertionError):
    """A comparison did not pass its check."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a misspelt one, or lists them."""
    names = list(known)
    folded = {option.lower(): option for option in names}
    near = [folded[match] for match in difflib.get_close_matches(name.lower(), folded)]
    near += [option for key, option in folded.items() if name.lower() in key and option not in near]
    if near:
        return f"Did you mean {' or '.join(map(repr, near[:3]))}?"
    if not names:
        return "There are none yet."
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return f"Choose from {', '.join(map(repr, names[:40]))}{more}."


def whole_number(name: str, given: Any, least: int = 1) -> int:
    """An argument that counts something, from Python or NumPy."""
    if not hasattr(given, "__index__") or isinstance(given, bool) or given < least:
        raise InputError(f"{name} must be a whole number from {least}, not {given!r}.")
    return operator.index(given)


def describe(error: BaseException) -> str:
    """An exception as the text that an `error` column holds."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def warn(message: str) -> None:
    """Give a warning that points at the user's own line, however deep in evalkit it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("evalkit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
