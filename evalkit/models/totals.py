"""The sums over the calls of one result."""

import threading
import time

from evalkit.models.bodies import Call


class Totals:
    """Adds up calls, from any thread. A cached reply counts as the original call did.

    Attributes:
        cost: Like `tokens_in` and `tokens_out`, None if no call was answered or any call's
            share is unknown.
        cost_source: "reported" if the provider gave every share of the cost, else "computed".
        last: The call that gave the latest reply, embeddings aside.
        extra_ms: What to add to the time on the clock: the original time of cached replies,
            less the time spent queueing for the budget or for an identical call.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.cost: float | None = None
        self.tokens_in: int | None = None
        self.tokens_out: int | None = None
        self.cost_source: str | None = None
        self.last: Call | None = None
        self.extra_ms = 0.0
        self._lock = threading.RLock()
        self._summed = False
        self._in_flight = 0
        self._counted_until = 0.0

    def call_started(self, queued_ms: float) -> None:
        """Note that a call is in flight."""
        with self._lock:
            if not self._in_flight:
                self._counted_until = time.perf_counter()
                self.extra_ms -= queued_ms
            self._in_flight += 1

    def call_ended(self) -> float:
        """The time that a call added. Calls side by side share theirs, so that it adds up."""
        with self._lock:
            self._in_flight -= 1
            since, self._counted_until = self._counted_until, time.perf_counter()
            return (self._counted_until - since) * 1000

    def add(self, call: Call, cost: float | None, replayed_ms: float = 0.0) -> None:
        """Count a call that has ended."""
        with self._lock:
            self.calls += 1
            self.extra_ms += replayed_ms
            if call.error and call.status != 200:
                return  # It generated nothing, so the sums of the others still stand.
            if call.request_type != "embeddings":
                self.last = call
            tokens_out = 0 if call.request_type == "embeddings" else call.usage.tokens_out
            shares = {"cost": cost, "tokens_in": call.usage.tokens_in, "tokens_out": tokens_out}
            for name, share in shares.items():
                total = getattr(self, name) if self._summed else 0
                setattr(self, name, None if total is None or share is None else total + share)
            reported = cost == call.reported_cost and self.cost_source != "computed"
            self.cost_source = None if self.cost is None else "reported" if reported else "computed"
            self._summed = True
