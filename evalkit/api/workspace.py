"""The workspace, put together from one class for each of its jobs."""

import os
from collections.abc import Mapping
from typing import Any

from evalkit.api.evaluation import Evaluating
from evalkit.api.exploring import ExploringWorkspace
from evalkit.api.importing import Importing
from evalkit.api.logging import Logging
from evalkit.api.optimizing import Optimizing
from evalkit.api.overview import workspace_card
from evalkit.api.running import Running
from evalkit.api.upkeep import Upkeep
from evalkit.core.interrupts import interruptible
from evalkit.display.cards import Card, Displayable
from evalkit.store.store import Store


@interruptible
class Workspace(
    Importing, Logging, Evaluating, Running, Optimizing, ExploringWorkspace, Upkeep, Displayable
):
    """One folder of logs, results and metrics, which any number of processes may share."""

    def _card(self) -> Card:
        return workspace_card(self._store)


@interruptible
def open(
    path: str | os.PathLike[str] = "evals",
    *,
    create: bool = True,
    read_only: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Workspace:
    """Open the workspace in a folder.

    Args:
        path: The folder, or an `s3://bucket/prefix`.
        create: Whether to make a workspace if there is none.
        read_only: Write nothing. A local folder that cannot be written opens so by itself.
        storage_options: For S3, arguments of `pyarrow.fs.S3FileSystem`, such as `region`.
    """
    store = Store(path, create=create, read_only=read_only, storage_options=storage_options)
    return Workspace(store)
