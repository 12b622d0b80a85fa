"""The kernel's side of an explorer: it answers the page, and knows what the page shows."""

import dataclasses
import traceback
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from evalkit.core.errors import EvalkitError, InputError, describe
from evalkit.core.values import plain
from evalkit.display.views import compare, datasets, evaluations, history, label, rows
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import Scope
from evalkit.store.selection import Selection

# Each module has a `State`, `selection`, `code`, and the `ACTIONS` that the page may ask for.
VIEWS: dict[str, ModuleType] = {
    "logs": rows,
    "results": rows,
    "compare": compare,
    "history": history,
    "datasets": datasets,
    "evaluations": evaluations,
    "label": label,
}


def first_state(view: str) -> Any:
    """The state in which a view opens."""
    return rows.State(view) if VIEWS[view] is rows else VIEWS[view].State()


class Session:
    """Answers requests, and keeps each view's state so that a reloaded page carries on.

    Attributes:
        scope: What is explored.
        states: The state of each view on offer, in the order of the tabs.
        view: The view on screen.
    """

    def __init__(self, scope: Scope, states: Mapping[str, Any], view: str) -> None:
        self.scope = scope
        self.states = dict(states)
        self.view = self._selecting = view

    def selection(self) -> Selection:
        """The rows on screen or, in a view without any, those of the view before."""
        for view in (self.view, self._selecting):
            found: Selection | None = VIEWS[view].selection(self.scope, self.states[view])
            if found is not None:
                return found
        return self.scope.subject()

    def code(self) -> str:
        """Python that reproduces the view on screen, given `ek` and a workspace called `ws`."""
        return str(VIEWS[self.view].code(self.scope, self.states[self.view]))

    def answer(self, request: Mapping[str, Any]) -> Payload:
        """The reply to a request. An error becomes a reply too, since a notebook would hide it."""
        try:
            return {"id": request["id"], "result": plain(self._act(request))}
        except EvalkitError as error:
            return {"id": request["id"], "error": str(error)}
        except Exception as error:
            traceback.print_exc()
            advice = "JupyterLab's log console has the traceback; please report it."
            return {"id": request["id"], "error": f"{describe(error)}\n{advice}"}

    def _act(self, request: Mapping[str, Any]) -> Any:
        action, view = request["action"], request.get("view")
        if action == "open":
            states = {name: dataclasses.asdict(state) for name, state in self.states.items()}
            return {"view": self.view, "states": states}
        if view not in self.states:
            raise InputError(f"This explorer has no view {view!r}.")
        module = VIEWS[view]
        actions = {function.__name__: function for function in (*module.ACTIONS, module.code)}
        if action not in actions:
            raise InputError(f"The {view} view has no action {action!r}.")
        # Kept even if the action fails: `.dataset` must then raise, not give an older selection.
        self.view, self.states[view] = view, module.State(**request["state"])
        if module not in (datasets, evaluations):
            self._selecting = view
        return actions[action](self.scope, self.states[view], **request.get("args", {}))
