"""Takes a page's requests to the views, and knows what the page shows."""

import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.core.errors import EvalkitError, InputError, describe, suggest
from evalkit.core.files import File
from evalkit.core.values import plain, several
from evalkit.display.cards import Card
from evalkit.display.charts import theme
from evalkit.display.views import (
    case_sets,
    compare,
    datasets,
    detail,
    evaluations,
    history,
    label,
    rows,
    topics,
)
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import Host, HostDataset, ViewScope
from evalkit.evaluators.protocol import as_evaluator
from evalkit.models.model import Model
from evalkit.store.selection import Selection

_VIEWS = {
    **dict.fromkeys(("logs", "results", "steps", "sessions"), rows.VIEW),
    "topics": topics.VIEW,
    "compare": compare.VIEW,
    "history": history.VIEW,
    "datasets": datasets.VIEW,
    "cases": case_sets.VIEW,
    "evaluations": evaluations.VIEW,
    "label": label.VIEW,
}


class Router:
    """Answers requests, and keeps each view's state so that a reloaded notebook carries on.

    A request is `{id, view, action, state, args, width}`, and its reply `{id, result}` or
    `{id, error}`. One that is marked `background` does not say what is on screen.

    Attributes:
        scope: What is explored.
        defaults: The state in which each view opens, in the order of the tabs.
        states: The state that each has now.
        view: The view on screen.
    """

    def __init__(self, scope: ViewScope, defaults: Mapping[str, Any], view: str) -> None:
        self.scope = scope
        self.defaults, self.states = dict(defaults), dict(defaults)
        self.view = self._selecting = view

    @classmethod
    def of(
        cls,
        workspace: Host,
        as_dataset: Callable[[Selection], HostDataset],
        views: Sequence[str] = (),
        *,
        only: Selection | Evidence | None = None,
        evaluators: Any = (),
        judge: Model | str | None = None,
    ) -> Self:
        """The views of a workspace, or `only` of a dataset or a comparison. See `ws.explore`."""
        if isinstance(only, Evidence):
            whole = only.given[0] if len(only.given) == 1 else only.rows
            scope = ViewScope(workspace, as_dataset, whole, comparison=only)
            return cls(scope, {"compare": compare.state_of(only)}, "compare")
        own = [as_evaluator(one) for one in several(evaluators)]
        scope = ViewScope(workspace, as_dataset, only, own, judge)
        if only is None:
            offered, usual = list(_VIEWS), list(_VIEWS)
        else:
            usual = [rows.view_of(only)]
            offered = [*usual, "topics", "compare", *["history"] * has_cases(only), "label"]
        for view in views:
            if view not in offered:
                raise InputError(f"There is no view {view!r} here. {suggest(str(view), offered)}")
        states = {
            view: rows.RowsState(view) if _VIEWS[view] is rows.VIEW else _VIEWS[view].state()
            for view in views or usual
        }
        first = next(iter(states))
        if not views and only is None and not scope.rows("logs").count() and scope.results.count():
            first = "results"
        return cls(scope, states, first)

    def selection(self) -> Selection:
        """The rows on screen or, in a view without any, those of the view before."""
        if selection := _VIEWS[self._selecting].selection:
            return selection(self.scope, self.states[self._selecting])
        return self.scope.subject()

    def code(self) -> str:
        """Python that reproduces the view on screen, given `ek` and a workspace called `ws`."""
        return _VIEWS[self.view].code(self.scope, self.states[self.view])

    def card(self) -> Card:
        """The view on screen in words, as far as it can be put in them."""
        if card := _VIEWS[self.view].card:
            with suppress(EvalkitError):  # The view itself says what is wrong.
                return card(self.scope, self.states[self.view])
        return Card(self.view.capitalize())

    def answer(self, request: Mapping[str, Any]) -> Payload:
        """The reply to a request. An error becomes a reply too, since a notebook would hide it."""
        try:
            reply = {"result": plain(self._act(request))}
        except EvalkitError as error:
            reply = {"error": str(error)}
        except Exception as error:
            traceback.print_exc()
            advice = "The terminal or JupyterLab's log console has the traceback; please report it."
            reply = {"error": f"{describe(error)}\n{advice}"}
        return {"id": request.get("id"), **reply}

    def _act(self, request: Mapping[str, Any]) -> Any:
        action, view, args = request["action"], request.get("view"), request.get("args", {})
        if action == "open":
            return {"view": self.view, "defaults": self.defaults, "states": self.states}
        if action == "file":
            reference = args["reference"]
            if not (file := self.scope.files.get(reference) or File.of(reference)):
                raise InputError("That is not the reference of a file.")
            return detail.file_content(file)
        if view not in self.states:
            raise InputError(f"This explorer has no view {view!r}.")
        shown = _VIEWS[view]
        state = shown.state(**request["state"])
        # Kept even if the action fails: `.dataset` must then raise, not give an older selection.
        if not request.get("background"):
            self.view, self.states[view] = view, state
            self._selecting = view if shown.selection else self._selecting
        if action == "keep":
            return None
        actions = {function.__name__: function for function in (*shown.actions, shown.code)}
        if action not in actions:
            raise InputError(f"The {view} view has no action {action!r}.")
        width = request["width"] if request.get("width") in theme.WIDTHS else theme.PAGE
        self.scope.forget_old_files()
        return actions[action](dataclasses.replace(self.scope, width=width), state, **args)
