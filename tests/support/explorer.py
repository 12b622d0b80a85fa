"""The page's side of an explorer's messages, for tests and benchmarks that need no browser."""

import json


class RefusedError(Exception):
    """The kernel answered with an error, which the page would show."""


class Page:
    """Sends what the page would send through the widget, and reads the replies as JSON.

    Attributes:
        received: The bytes of all replies so far.
    """

    def __init__(self, explorer):
        self.explorer = explorer
        self.received = 0
        explorer.send = self._receive
        opened = self._request({"action": "open"})
        self.states, self.view = opened["states"], opened["view"]

    @property
    def state(self):
        return self.states[self.view]

    def show(self, view=None, **changes):
        """Go to a view, or stay, and change its state."""
        self.view = view or self.view
        self.state.update(changes)
        return self

    def ask(self, action, **args):
        message = {"view": self.view, "action": action, "state": self.state, "args": args}
        return self._request(message)

    def _request(self, message):
        self.explorer._handle_custom_msg(json.loads(json.dumps({"id": "1", **message})), [])
        if "error" in self._reply:
            raise RefusedError(self._reply["error"])
        return self._reply["result"]

    def _receive(self, reply):
        text = json.dumps(reply, allow_nan=False, ensure_ascii=False).encode()
        self.received += len(text)
        self._reply = json.loads(text)


def where(field, operator, *values):
    """A filter as its control sends it."""
    return {"field": field, "operator": operator, "values": list(values)}
