"""The page's side of an explorer's messages, for tests and benchmarks that need no browser."""

import copy
import json
from datetime import UTC, datetime, timedelta

from tests.support.results import add_logs, add_results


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
        self._defaults = opened["defaults"]

    @property
    def state(self):
        return self.states[self.view]

    def show(self, view=None, **changes):
        """Go to a view, or stay, and change its state."""
        self.view = view or self.view
        self.state.update(changes)
        return self

    def step(self, **clicked):
        """Click a point or a cell of the History view, and go where it leads."""
        found = self.ask("step", **clicked)
        self.states[found["view"]] = copy.deepcopy(self._defaults[found["view"]])
        return self.show(found["view"], **found["state"])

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


def add_examples(ws):
    """60 logs, an hour apart, and two prompts on two models. Chatty breaks 20 cases on one."""
    start = datetime(2026, 3, 1, tzinfo=UTC)
    logs = [
        {
            "id": f"log-{n}",
            "created_at": start + timedelta(hours=n),
            "model": "large" if n % 3 else "small",
            "duration_ms": 10 * n,
            "cost": 0.5,
            "input": f"Question {n}",
            "output": f"Answer {n}",
            "metadata": {"app": "support"},
        }
        for n in range(60)
    ]
    add_logs(ws, logs)
    for prompt, system in (("terse", "Answer in one word."), ("chatty", "Answer in a sentence.")):
        ws._store.documents.put("prompt_versions", prompt, {"name": prompt, "system": system})
        for model in ("small", "large"):
            broken = 20 * ((prompt, model) == ("chatty", "small"))
            add_results(
                ws,
                {"brief": [True] * 40, "right": [n >= broken for n in range(40)]},
                each=lambda n, broken=broken: {
                    "output": f"It is {'Rome' if n < broken else 'Paris'}."
                },
                definition={"reason": "The capital is Paris."},
                model=model,
                prompt=prompt,
                prompt_version=prompt,
            )
