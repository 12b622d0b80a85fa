"""Shorthand for the tests of model calls."""

import asyncio
import contextlib
from pathlib import Path

from evalkit.core.concurrency import run_sync
from evalkit.models import caller
from evalkit.models.hooks import watching
from evalkit.store.encoding import decode


def says(text):
    return [{"role": "user", "content": text}]


@contextlib.contextmanager
def answering(scope):
    """The scope as a run enters it."""
    with watching(), scope:
        yield scope


def new_caller(ws, **options):
    return caller.new_caller(ws._store, **options)


def ask(scope, model, text="hello", **params):
    return run_sync(scope.chat(model, says(text), **params))


def ask_all(calls, model, count):
    """Each of `count` calls made at once, as its reply or its error."""

    async def together():
        each = (calls.scope(f"case-{n}").chat(model, says(f"q{n}")) for n in range(count))
        return await asyncio.gather(*each, return_exceptions=True)

    return run_sync(together())


def chat(client, text="hello", **params):
    return client.chat.completions.create(**{"model": "gpt-4o-mini", **params}, messages=says(text))


def logged(ws, table="logs"):
    """The logs as dicts, oldest first."""
    return decode(getattr(ws, table)._rows.page(limit=1000))


def on_disk(ws):
    """Every byte of the workspace, and every stored log as text, since Parquet is compressed."""
    text = repr([logged(ws), logged(ws, "evaluator_logs")]).encode()
    return text + b"".join(path.read_bytes() for path in Path(ws.path).rglob("*") if path.is_file())
