"""The workspace, put together from one class for each of its jobs."""

import os

from evalkit.api.exploring import ExploringWorkspace
from evalkit.api.importing import Importing
from evalkit.api.logging import Logging
from evalkit.api.optimizing import Optimizing
from evalkit.api.running import Running
from evalkit.store.store import Store


class Workspace(Importing, Logging, Running, Optimizing, ExploringWorkspace):
    """One folder of logs, results and metrics, which any number of processes may share."""


def open(path: str | os.PathLike[str] = "evals", *, create: bool = True) -> Workspace:
    """Open the workspace in a folder.

    Args:
        path: The folder.
        create: Whether to make a workspace if there is none.
    """
    return Workspace(Store(path, create=create))
