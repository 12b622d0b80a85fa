"""The progress bar of a run."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from evalkit.core.progress import progress
from evalkit.models.caller import LocalCaller
from evalkit.runs.results import Outcome
from evalkit.runs.variants import Variant

_REDRAW_SECONDS = 0.2
_SCORES_SHOWN = 4
# Shorter than the usual line, so that a narrow terminal does not cut off the spending.
_FORMAT = "{desc} {n:,}/{total:,} {bar} {remaining} left{postfix}"


class Meter:
    """Counts a run's results as they come. No summary reads these counts; it reads the rows.

    Attributes:
        done: How many results there are.
        errors: How many of them failed, or could not be scored.
        first_error: What went wrong with the first of those.
        unanswered: How many have neither an answer of any kind nor an error.
    """

    def __init__(self, variants: Sequence[Variant], caller: LocalCaller) -> None:
        self.done = self.errors = self.unanswered = 0
        self.first_error: str | None = None
        self._variants = variants
        self._caller = caller
        self._metric: dict[str, Any] | None = None
        self._sums: dict[Variant, float] = defaultdict(float)
        self._counts: Counter[Variant] = Counter()

    def add(self, variant: Variant, outcome: Outcome) -> None:
        """Count a result. The running score is that of the first metric with a number."""
        self.done += 1
        said = (outcome.result[name] for name in ("output", "tool_calls", "retrieved", "error"))
        self.unanswered += all(part is None for part in said)
        rows = (outcome.result, *outcome.metrics)
        if error := next((row["error"] for row in rows if row.get("error")), None):
            self.errors += 1
            place = f"\n  in {outcome.raised_at}" if outcome.raised_at else ""
            described = f"{outcome.result['scenario']}: {error:.300}{place}"
            self.first_error = self.first_error or described
        for row in outcome.metrics:
            if row.get("value") is not None:
                self._metric = self._metric or row
                if row["metric"] == self._metric["metric"]:
                    self._sums[variant] += row["value"]
                    self._counts[variant] += 1

    async def show(self, title: str, total: int) -> None:
        """Draw the bar until cancelled. It moves on the clock, so that retries show too."""
        with progress(title, total, "cases") as bar:
            bar.bar_format = _FORMAT
            bar.miniters, bar.dynamic_miniters = 0, False
            try:
                while True:
                    await asyncio.sleep(_REDRAW_SECONDS)
                    self._draw(bar)
            finally:
                self._draw(bar)

    def status(self) -> str:
        """The running score of each variant, the errors, the cache's hits and the spending."""
        caller = self._caller
        parts = [self._scores(), f"errors {self.errors:,}", f"cached {caller.hits:,}"]
        parts += [f"retries {caller.retried:,}"] * bool(caller.retried)
        return ", ".join(filter(None, [*parts, caller.spending()]))

    def _draw(self, bar: Any) -> None:
        bar.set_postfix_str(self.status(), refresh=False)
        bar.update(self.done - bar.n)

    def _scores(self) -> str:
        if self._metric is None:
            return ""
        style = ".0%" if self._metric["kind"] == "pass_fail" else ".3g"
        means = [
            format(self._sums[variant] / self._counts[variant], style)
            if self._counts[variant]
            else "–"
            for variant in self._variants[:_SCORES_SHOWN]
        ]
        more = ["…"] * (len(self._variants) > _SCORES_SHOWN)
        return f"{self._metric['metric']} {'|'.join(means + more)}"
