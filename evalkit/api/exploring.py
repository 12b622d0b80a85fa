"""Opening the explorer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from evalkit.analysis.compare import Evidence
from evalkit.api.base import WorkspaceBase
from evalkit.api.rows import Rows
from evalkit.models.model import Model
from evalkit.store.store import Store

if TYPE_CHECKING:
    from evalkit.api.dataset import Dataset
    from evalkit.display.widget import Explorer


class Exploring(Rows):
    """Exploring a dataset."""

    def explore(self, *views: str) -> "Explorer[Dataset]":
        """Filter, read and rate these rows in a notebook.

        Args:
            *views: The tabs to show. By default just the rows: "logs" or "results". The others are
                "compare", "label", and for results "history".
        """
        return explorer_of(self._rows.store, views, only=self._rows)


class ExploringWorkspace(WorkspaceBase):
    """Exploring a workspace."""

    def explore(
        self, *views: str, evaluators: Sequence[Any] = (), judge: Model | str | None = None
    ) -> "Explorer[Dataset]":
        """Open the explorer in a notebook. Its `.dataset` is whatever is selected on screen.

        Args:
            *views: The tabs to show, of "logs", "results", "compare", "history", "datasets",
                "evaluations" and "label". By default all.
            evaluators: Your own, to offer in the Evaluations view beside the built-in ones.
            judge: The model for those that need one, unless another is named there.
        """
        return explorer_of(self._store, views, evaluators=evaluators, judge=judge)


def explore_comparison(comparison: Evidence) -> "Explorer[Dataset]":
    """The Compare view alone, opened on a comparison."""
    return explorer_of(comparison.rows.store, only=comparison)


def explorer_of(store: Store, views: Sequence[str] = (), **options: Any) -> "Explorer[Dataset]":
    """The widget, with the options of `Router.of`."""
    from evalkit.api.dataset import Dataset
    from evalkit.api.workspace import Workspace
    from evalkit.display.views.router import Router
    from evalkit.display.widget import Explorer

    return Explorer(Router.of(Workspace(store), Dataset, views, **options))
