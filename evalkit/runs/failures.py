"""An exception from the user's code, as text that is safe to store."""

import contextlib
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from evalkit.core.credentials import credentials_in, hide_credentials, without_credentials
from evalkit.core.errors import describe

_LIBRARIES = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))


def failure_text(error: BaseException) -> str:
    """What the `error` column says of an exception, less any key that its message quotes."""
    known = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    for cause in filter(None, (error, error.__cause__, error.__context__)):
        known += credentials_in([{str(name): value} for name, value in _sent_by(cause)])
    return str(without_credentials(hide_credentials(describe(error), known)))


def raised_at(error: BaseException) -> str | None:
    """The last line of the user's own code that an exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    if not own:
        return None
    return ": ".join(filter(None, (f"{own[-1].name}, line {own[-1].lineno}", own[-1].line)))


def _sent_by(error: Any) -> Iterator[tuple[object, object]]:
    """The headers, query parameters, body and key of the HTTP request that raised an error."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        yield from error.request.headers.items()
        yield from parse_qsl(urlsplit(str(error.request.url)).query)
        yield "body", json.loads(error.request.content)
    # The OpenAI SDK takes the key out of its error's request, but not out of the server's words.
    if openai := sys.modules.get("openai"):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(client := frame.f_locals.get("self"), openai.OpenAI | openai.AsyncOpenAI):
                yield "key", client.api_key
