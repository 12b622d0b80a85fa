"""An exception from the user's code, as text that is safe to store."""

import contextlib
import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from evalkit.core.credentials import credentials_in, hide_credentials, without_credentials
from evalkit.core.errors import describe

_LIBRARIES = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))


def failure_text(error: BaseException, sent: Iterable[str] = ()) -> str:
    """What the `error` column says of an exception, less any key that its message quotes.

    Args:
        error: The exception.
        sent: The keys that failed calls to models sent.
    """
    known = [*sent, *(v for name, v in os.environ.items() if name.endswith(("_KEY", "_TOKEN")))]
    for cause in (error, error.__cause__, error.__context__):
        with contextlib.suppress(AttributeError, RuntimeError):  # An HTTP library's error.
            known += credentials_in(dict(getattr(cause, "request").headers))  # noqa: B009
    return str(without_credentials(hide_credentials(describe(error), known)))


def raised_at(error: BaseException) -> str | None:
    """The last line of the user's own code that an exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if not own:
        return None
    return ": ".join(filter(None, (f"{own[-1].name}, line {own[-1].lineno}", own[-1].line)))
