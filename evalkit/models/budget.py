"""A limit on spending that allows for the calls in flight."""

import math
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from evalkit.core.errors import InputError
from evalkit.models.errors import BudgetError
from evalkit.models.estimate import output_cap, token_bound
from evalkit.models.prices import Price
from evalkit.models.usage import Usage

_LONG_REPLY_TOKENS = 16_384


def unpriced(model: object) -> str:
    """Why a budget refuses a model, and what to do."""
    return (
        f"budget_usd cannot be kept, because {model!r} has no known price. Give it one, as in "
        "ek.Model(name, price=ek.Price(input=0.2, output=0.8)) or ws.client(client, "
        "prices={name: ek.Price(...)}), in dollars per million tokens, or leave out budget_usd."
    )


@dataclass(eq=False)
class Hold:
    """Money set aside for one call, which may start once `granted` is done."""

    model: str
    price: Price
    tokens_in: int
    cap: int | None
    granted: Future[None] = field(default_factory=Future)
    assumed: float = 0.0


class Budget:
    """Admits calls, in order, while their worst case fits. Threads may share it.

    A call's worst case is its whole request at a token a byte, with the longest reply that it
    allows. One that allows any length is counted as very long while others are in flight. When
    that no longer fits, calls go one at a time, each counted as twice the longest reply so far.

    Attributes:
        limit: US dollars, or None for no limit.
        spent: The known cost of the calls so far.
        headroom: The most that any one call has needed to be left before it could start.
    """

    def __init__(self, limit: float | None = None) -> None:
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise InputError(f"budget_usd must be a number of dollars, 0 or more, not {limit!r}.")
        self.limit = limit
        self.spent = 0.0
        self.headroom = 0.0
        self._assumed = 0.0  # For calls that may have been billed, but did not say for how much.
        self._lock = threading.RLock()
        self._waiting: deque[Hold] = deque()
        self._in_flight: dict[Hold, float] = {}
        self._dearest: dict[str, float] = {}
        self._longest: dict[str, int] = {}

    def hold(
        self, request: Mapping[str, Any], price: Price | None, *, generates: bool, may_wait: bool
    ) -> Hold:
        """Queue a call, or unless it `may_wait`, decide at once. Every hold must be settled."""
        model = str(request.get("model"))
        if price is None:
            raise BudgetError(unpriced(model))
        hold = Hold(model, price, token_bound(request), output_cap(request) if generates else 0)
        with self._lock:
            if may_wait:
                self._waiting.append(hold)
                self._admit()
            else:
                self._decide(hold)
        return hold

    def assume(self, hold: Hold) -> None:
        """Count a call in flight as a dear one, until `settle` knows better. None waits for it."""
        with self._lock:
            if self._in_flight.pop(hold, None) is not None:
                hold.assumed = self._likely_worst(hold)
                self._assumed += hold.assumed
            self._admit()

    def settle(self, hold: Hold | None, cost: float | None, tokens_out: int | None = None) -> None:
        """Count a call that has ended.

        A cost of None is unknown, and counts as a dear call, with `tokens_out` at the least.
        """
        with self._lock:
            self.spent += cost or 0.0
            if hold is None:
                return
            hold.granted.cancel()
            started = self._in_flight.pop(hold, None) is not None or hold.assumed > 0
            self._assumed -= hold.assumed
            if cost is None:
                cost = self._worst(hold, tokens_out or 0) if started else 0.0
                self._assumed += cost
                if tokens_out:
                    self._dearest[hold.model] = cost
            elif cost or tokens_out:
                self._dearest[hold.model] = max(self._dearest.get(hold.model, 0.0), cost)
                self._longest[hold.model] = max(self._longest.get(hold.model, 0), tokens_out or 0)
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            hold = self._waiting[0]
            if self._in_flight and not hold.granted.cancelled() and not self._has_room(hold):
                return
            self._decide(self._waiting.popleft())

    def _has_room(self, hold: Hold) -> bool:
        # A model's first call goes alone, in case it is billed for more than was sent.
        untried = hold.model not in self._dearest
        if untried and any(other.model == hold.model for other in self._in_flight):
            return False
        held = sum(self._in_flight.values())
        return self._worst(hold, _LONG_REPLY_TOKENS) + held <= self._left()

    def _decide(self, hold: Hold) -> None:
        if not hold.granted.set_running_or_notify_cancel():
            return
        self.headroom = max(self.headroom, self._likely_worst(hold))
        if sum(map(self._likely_worst, (hold, *self._in_flight))) > self._left():
            hold.granted.set_exception(self._exhausted())
        else:
            self._in_flight[hold] = self._worst(hold, _LONG_REPLY_TOKENS)
            hold.granted.set_result(None)

    def _left(self) -> float:
        return (math.inf if self.limit is None else self.limit) - self.spent - self._assumed

    def _likely_worst(self, hold: Hold) -> float:
        return self._worst(hold, 0)

    def _worst(self, hold: Hold, uncapped_tokens: int) -> float:
        tokens_out = hold.cap
        if tokens_out is None:
            tokens_out = max(uncapped_tokens, 2 * self._longest.get(hold.model, 128))
        cost = hold.price.cost(Usage(hold.tokens_in, tokens_out)) or 0.0
        return max(cost, self._dearest.get(hold.model, 0.0))

    def _exhausted(self) -> BudgetError:
        message = (
            f"Stopped at ${self.spent:.4g} of the ${self.limit:.4g} budget, because the next call "
            "could exceed it. Raise budget_usd and run again: cached calls are not paid twice."
        )
        if round(self._assumed, 12):
            message += (
                f" Another ${self._assumed:.4g} is allowed for calls of unknown cost, such as "
                "timeouts, and streams without stream_options={'include_usage': True}."
            )
        return BudgetError(message)
