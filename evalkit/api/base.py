"""What every part of a workspace builds on: its store, its tables and its saved datasets."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalkit.store.annotations import give_feedback, give_label
from evalkit.store.engine import new_database
from evalkit.store.selection import Selection
from evalkit.store.store import Store

if TYPE_CHECKING:
    from evalkit.api.dataset import Dataset


class WorkspaceBase:
    """One folder of Parquet files."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def path(self) -> str:
        """Where the workspace is."""
        return self._store.path

    @property
    def logs(self) -> "Dataset":
        """The application's calls to models."""
        return self._dataset(Selection(self._store, "logs"))

    @property
    def results(self) -> "Dataset":
        """The current results: those that no later run has replaced."""
        return self._dataset(Selection(self._store, "results"))

    @property
    def history(self) -> "Dataset":
        """All results, current or not."""
        return self._dataset(Selection(self._store, "history"))

    @property
    def evaluator_logs(self) -> "Dataset":
        """The calls of judges, simulated users and the optimizer."""
        return self._dataset(Selection(self._store, "evaluator_logs"))

    @property
    def steps(self) -> "Dataset":
        """What the application's agents, tools and retrievers did."""
        return self._dataset(Selection(self._store, "steps"))

    @property
    def sessions(self) -> "Dataset":
        """A row for each conversation in the logs."""
        return self._dataset(Selection(self._store, "sessions"))

    def sql(self, query: str, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Run DuckDB SQL over the tables that are datasets, `metrics` and `runs`.

        Args:
            query: The SQL.
            params: Values for the `$name` placeholders in it.
        """
        # A database of its own, so that no table or setting reaches another query or workspace.
        with new_database() as db:
            rows: pd.DataFrame = self._store.read(lambda now: now.sql(query, params).df(), db)
        return rows

    def feedback(self, row_id: str | Iterable[str], value: int | None) -> None:
        """Give logs or results a thumb: 1 up, -1 down, or None to clear it."""
        give_feedback(self._store, row_id, value)

    def label(
        self,
        row_id: str | Iterable[str],
        metric: str,
        value: bool | float | str | None,
        *,
        scale: tuple[float, float] | None = None,
        higher_is_better: bool | None = None,
        reason: str | None = None,
    ) -> None:
        """Store a person's score of logs or results as a metric.

        Args:
            row_id: One id or several.
            metric: The column's name, such as `"human_ok"`.
            value: A bool, a number, a label, or None to clear it.
            scale: The lowest and highest score. Later labels of this metric keep it.
            higher_is_better: True unless it, or an earlier label, says otherwise.
            reason: Why, in words.
        """
        give_label(
            self._store,
            row_id,
            metric,
            value,
            scale=scale,
            higher_is_better=higher_is_better,
            reason=reason,
        )

    def flush(self) -> None:
        """Write buffered rows to Parquet now, for outside readers. evalkit's own need no flush."""
        self._store.flush()

    @staticmethod
    def _dataset(rows: Selection, name: str | None = None) -> "Dataset":
        # Imported late: the parts of Dataset and of Workspace share some modules.
        from evalkit.api.dataset import Dataset

        return Dataset(rows, name)
