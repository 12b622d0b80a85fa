"""Opening the explorer."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.api.base import WorkspaceBase
from evalkit.api.rows import Rows
from evalkit.core.errors import InputError, suggest
from evalkit.evaluators.protocol import as_evaluator
from evalkit.models.model import Model
from evalkit.store.selection import Selection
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
        own = "results" if has_cases(self._rows) else "logs"
        offered = [own, "compare", *(["history"] if own == "results" else []), "label"]
        return _explorer(self._rows.store, _tabs(views or [own], offered), only=self._rows)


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
        from evalkit.display.views.session import VIEWS

        tabs = _tabs(views or list(VIEWS), list(VIEWS))
        only_results = not views and not len(self.logs) and len(self.results)
        given = evaluators if isinstance(evaluators, list | tuple) else [evaluators]
        return _explorer(
            self._store,
            tabs,
            first="results" if only_results else None,
            evaluators=[as_evaluator(one) for one in given],
            judge=judge,
        )


def explore_comparison(comparison: Evidence) -> "Explorer[Dataset]":
    """The Compare view alone, opened on a comparison."""
    from evalkit.display.views.variants import state_of

    rows = comparison.rows
    return _explorer(rows.store, {"compare": state_of(comparison)}, only=rows)


def _tabs(views: Sequence[str], offered: Sequence[str]) -> dict[str, Any]:
    from evalkit.display.views.session import first_state

    for view in views:
        if view not in offered:
            raise InputError(f"There is no view {view!r} here. {suggest(str(view), offered)}")
    return {view: first_state(view) for view in views}


def _explorer(
    store: Store,
    states: Mapping[str, Any],
    *,
    first: str | None = None,
    only: Selection | None = None,
    **tools: Any,
) -> "Explorer[Dataset]":
    from evalkit.api.dataset import Dataset
    from evalkit.api.workspace import Workspace
    from evalkit.display.views.scope import Scope
    from evalkit.display.views.session import Session
    from evalkit.display.widget import Explorer

    logs, results = (only or Selection(store, table) for table in ("logs", "results"))
    scope = Scope(Workspace(store), Dataset, logs, results, only, **tools)
    return Explorer(Session(scope, states, first or next(iter(states))))
