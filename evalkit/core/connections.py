"""Letting one async HTTP client serve both a notebook's event loop and ours."""

import contextlib
import gc
import sys


async def close_idle_connections() -> None:
    """Close the kept-alive connections of every async httpx client, which includes OpenAI's.

    A connection works only on the loop that opened it, but a client offers it to any loop. Its
    next request then opens a new one. The client may be hidden anywhere in the user's code, so
    the connections are found through the garbage collector.
    """
    modules = filter(None, map(sys.modules.get, ("httpcore2", "httpcore")))
    kinds = tuple(m.AsyncHTTP11Connection for m in modules if hasattr(m, "AsyncHTTP11Connection"))
    for found in gc.get_referrers(*kinds) if kinds else ():
        if type(found) in kinds and found.is_idle():
            with contextlib.suppress(RuntimeError):  # Its loop is closed, and so it is dead anyway.
                await found.aclose()
