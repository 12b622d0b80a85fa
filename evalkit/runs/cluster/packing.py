"""Sending the user's functions to workers, with stand-ins for what must stay with the driver."""

import functools
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from evalkit.core.errors import InputError, describe
from evalkit.evaluators.protocol import preload
from evalkit.models.caller import Caller
from evalkit.runs.cluster.link import Link
from evalkit.runs.cluster.readings import Reader
from evalkit.runs.cluster.stand_ins import RemoteCaller, RemoteStore
from evalkit.runs.scoring.records import Recorder
from evalkit.store.store import Store

# The variables that decide where a model's calls go, and with which key.
_MODEL_VARIABLES = ("OPENAI_", "AZURE_OPENAI_")
# Evaluators load these when they are made, which unpickling does not repeat.
_SLOW_IMPORTS = ("rapidfuzz.distance", "sacrebleu", "scipy.optimize")
_LINK = "link"


@dataclass(frozen=True)
class Package:
    """An object as workers get it. It may hold keys, and so is never stored."""

    content: bytes
    variables: dict[str, str]
    modules: list[str]

    def unpack(self, link: Link) -> Any:
        """On a worker: take on the driver's variables, and make the object."""
        # Even those that the driver lacks: a worker's own base URL must not get the driver's key.
        for name in [name for name in os.environ if name.startswith(_MODEL_VARIABLES)]:
            del os.environ[name]
        os.environ.update(self.variables)
        preload(*self.modules)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, _: object) -> Link:
                return link

        return Unpickler(io.BytesIO(self.content)).load()


def pack(work: object, concurrency: int, variables: tuple[str, ...]) -> tuple[Package, list[Store]]:
    """An object's package, and the workspaces to which it may send logs.

    Args:
        work: The object.
        concurrency: The most calls that one worker may have in flight to a model.
        variables: The environment variables to send along, besides those of models.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, concurrency)
    try:
        pickler.dump(work)
    except Exception as error:
        raise InputError(
            "A target or an evaluator uses something that cannot be sent to Ray's workers "
            f"({describe(error)}). Make connections, locks, open files and clients with an "
            "http_client of your own inside the function, and not outside it."
        ) from error
    sent = {
        name: value
        for name, value in os.environ.items()
        if name in variables or name.startswith(_MODEL_VARIABLES)
    }
    modules = [name for name in _SLOW_IMPORTS if name in sys.modules]
    return Package(file.getvalue(), sent, modules), pickler.stores


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, concurrency: int) -> None:
        super().__init__(file)
        self.stores: list[Store] = []
        self._concurrency = concurrency

    def persistent_id(self, item: object) -> str | None:
        return _LINK if item is Link else None  # The class stands for the worker's own link.

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Store):
            self.stores.append(item)
            return RemoteStore, (Link, len(self.stores) - 1, item.path)
        if isinstance(item, Caller):
            return self._remote_caller(item), (Link, item.store, item.cache is not None)
        if isinstance(item, Recorder):
            return Reader, (item.evaluator.name,)
        return _reduce_client(item) or super().reducer_override(item)

    def _remote_caller(self, caller: Caller) -> Callable[..., RemoteCaller]:
        _, timeout, retries = caller.channel_settings
        return functools.partial(
            RemoteCaller,
            caching_keys=caller.caching_keys,
            budget_usd=caller.budget.limit,
            concurrency=self._concurrency,
            timeout=timeout,
            retries=retries,
        )


def _reduce_client(item: Any) -> Any:
    """An OpenAI client keeps its settings, and gets new connections and hooks on the worker."""
    if "openai" not in sys.modules:
        return None
    from openai import AsyncOpenAI, OpenAI, _base_client

    kind: Any = type(item)
    if kind in (_base_client.SyncHttpxClientWrapper, _base_client.AsyncHttpxClientWrapper):
        return functools.partial(kind, base_url=item.base_url, timeout=item.timeout), ()
    if issubclass(kind, OpenAI | AsyncOpenAI) and hasattr(item, "_evalkit_settings"):
        from evalkit.models.client import logging_client

        return logging_client, (type(item).copy(item), item._evalkit_settings)
    return None
