"""Sending the user's functions to workers, with stand-ins for what must stay with the driver."""

import functools
import io
import os
import pickle
import sys
from dataclasses import dataclass, replace
from typing import Any

from ray import cloudpickle

from evalkit.core.errors import InputError, describe
from evalkit.core.internals import is_default_http_client
from evalkit.evaluators.protocol import preload
from evalkit.models.caller import Caller
from evalkit.models.context import captures
from evalkit.models.hooks import Capture, load_http_libraries, logging_client, logging_of
from evalkit.runs.cluster.calls import RemoteLog, remote_caller
from evalkit.runs.cluster.link import Channel
from evalkit.runs.scoring.bound import Failure, error_text
from evalkit.store.store import Store

# The variables that decide where a model's calls go, and with which key.
_MODEL_VARIABLES: tuple[str, ...] = (
    "OPENAI_",
    "AZURE_OPENAI_",
    "ANTHROPIC_",
    "GEMINI_",
    "GOOGLE_API_KEY",
)
_MODEL_VARIABLES += ("GOOGLE_GEMINI_",)
# Evaluators load these when they are made, which unpickling does not repeat.
_SLOW_IMPORTS = ("rapidfuzz.distance", "sacrebleu", "scipy.optimize")
_LINK = "link"


@dataclass(frozen=True)
class Package:
    """An object as workers get it. It may hold keys, and so is never stored."""

    content: bytes
    variables: dict[str, str]
    modules: list[str]

    def unpack(self, link: Channel) -> Any:
        """On a worker: take on the driver's variables, and make the object."""
        # Even those that the driver lacks: a worker's own base URL must not get the driver's key.
        for name in [name for name in os.environ if name.startswith(_MODEL_VARIABLES)]:
            del os.environ[name]
        os.environ.update(self.variables)
        preload(*self.modules)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, _: object) -> Channel:
                return link

        work, capturing = Unpickler(io.BytesIO(self.content)).load()
        load_http_libraries()
        for how in capturing:
            Capture(how)
        return work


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
        pickler.dump((work, captures[-1:]))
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


def sendable(values: list[Any]) -> list[Any]:
    """Evaluators' return values, with a failure for each that cannot be sent to the driver."""
    try:
        cloudpickle.dumps(values)
    except Exception as error:
        if len(values) == 1:
            return [Failure(error_text(error))]
        return [sendable([value])[0] for value in values]
    return values


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, concurrency: int) -> None:
        super().__init__(file)
        self.stores: list[Store] = []
        self._concurrency = concurrency

    def persistent_id(self, item: object) -> str | None:
        return _LINK if item is Channel else None  # The class stands for the worker's own link.

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Store):
            self.stores.append(item)
            return RemoteLog, (Channel, len(self.stores) - 1, item.path)
        if isinstance(item, Caller):
            limits = replace(item.limits, concurrency=self._concurrency)
            settings = (item.cache is not None, item.budget.limit, limits, item.caching_keys)
            return remote_caller, (Channel, *settings)
        return _reduce_client(item) or super().reducer_override(item)


def _reduce_client(item: Any) -> Any:
    """An SDK's client keeps its settings, and gets new connections and hooks on the worker."""
    if is_default_http_client(item):
        return functools.partial(item.__class__, base_url=item.base_url, timeout=item.timeout), ()
    if not isinstance(item, type) and (how := logging_of(item)) and hasattr(item, "with_options"):
        return logging_client, (type(item).copy(item), how)
    return None
