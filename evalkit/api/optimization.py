"""What `ws.optimize` returns, and `ws.optimizations` holds."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from evalkit.api.collections import Named, SavedPrompts
from evalkit.core.errors import CheckError, InputError, NotFoundError
from evalkit.core.interrupts import interruptible
from evalkit.display import optimization as view
from evalkit.display.cards import Card, Displayable
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.optimize import spending
from evalkit.optimize.gain import Gain
from evalkit.optimize.prompt_parts import unified_diff
from evalkit.optimize.record import (
    KIND,
    Record,
    candidate_of,
    finding_of,
    job_token,
    with_true_status,
)
from evalkit.optimize.state import BASELINE, Journal
from evalkit.store.store import Store

if TYPE_CHECKING:
    from evalkit.display.charts.figure import Figure


@interruptible
class Optimization(Displayable):
    """A search for a better prompt, as it stood when it was looked up.

    Attributes:
        name: Its name in `ws.optimizations`.
        status: `in_progress`, `completed`, `interrupted` or `error`.
        stop_reason: Why the search ended: `max_calls`, `max_candidates`, `budget_usd`,
            `no_failures`, `stalled`, `interrupted`, `outage` or `error`.
        error: What went wrong, if the status is `error`.
        runs: The cases run so far, which is what `max_calls` limits.
        cases: How many cases the train, validation and test sets have.
        baseline: The prompt that it started from, or the dict of prompts. So is `best`.
        best: The winner, or the best so far. It is the baseline if nothing beat that.
        gain: The winner's score less the baseline's, from the test cases alone: `diff`, `low`,
            `high` and `verdict`. Until the test has run, its figures are None.
        breaches: The guards and caps that the winner broke in the test.
    """

    def __init__(self, store: Store, name: str, record: Record) -> None:
        self._store = store
        self._record = record = with_true_status(store, name, record)
        self._finding = finding_of(record)
        self.name = name
        self.status: str = record["status"]
        self.stop_reason: str | None = record.get("stop_reason")
        self.error: str | None = record.get("error")
        self.runs: int = record["runs"]
        self.cases: dict[str, int] = record["cases"]
        self.baseline = self.prompt(BASELINE)
        self.best = self.prompt(record["best"])
        self.gain: Gain = self._finding.gain
        self.breaches = list(self._finding.breaches)

    @property
    def best_model(self) -> Model | None:
        """The winner's model, without its key, since none is stored."""
        label = candidate_of(self._record, self._record["best"]).model
        return None if label is None else Model(**self._record["models"][label])

    @property
    def candidates(self) -> pd.DataFrame:
        """A row for each candidate, with its parent, diff, rationale and validation scores.

        `score` is the search's estimate, which allows for the cases that a candidate met;
        `observed` and the metrics are plain means on those cases. `wins` and `losses` are against
        its parent. These chose the winner, and so flatter it: read `gain` for what it is worth.
        """
        return view.candidate_table(self._record)

    @property
    def metrics(self) -> pd.DataFrame:
        """The baseline and the winner on the test cases: the score, and each metric on its own."""
        return view.metric_table(self._finding)

    @property
    def test_scores(self) -> pd.DataFrame:
        """A row for each test case that was run, with both scores and any errors."""
        columns = ["scenario", "baseline_score", "score", "baseline_error", "error"]
        return pd.DataFrame(self._record.get("test", []), columns=columns)

    @property
    def usage(self) -> pd.DataFrame:
        """Calls, tokens and cost by stage (search, test), role (agent, judge...) and model."""
        return spending.usage(self._store, self._record["id"])

    def prompt(self, candidate: int) -> Any:
        """A candidate's prompt, or its dict of prompts. The baseline is number 0.

        >>> found.prompt(3).system
        """
        if candidate not in range(count := len(self._record["candidates"])):
            raise NotFoundError(f"There is no candidate {candidate!r}. The last is {count - 1}.")
        return candidate_of(self._record, int(candidate)).prompt

    def diff(self) -> str:
        """What the winner changes in the baseline, as a patch.

        >>> print(found.diff())
        """
        return unified_diff(view.winning_changes(self._record))

    def plot(self, x: str = "runs") -> "Figure":
        """Each candidate's score against the `runs`, or the `cost`, spent when it was proposed.

        >>> found.plot(x="cost")
        """
        if x not in ("runs", "cost"):
            raise InputError(f"x is 'runs' or 'cost', not {x!r}.")
        from evalkit.display.charts.search import search_chart

        return search_chart(self.name, self._record, by_cost=x == "cost")

    def promote(self, name: str | None = None, *, force: bool = False) -> Any:
        """Save the winner as the newest version of a prompt in `ws.prompts`.

        If the name is new, the baseline is saved first, so that there is a way back. Several
        prompts are each saved under their own name.

        >>> found.promote("triage")

        Args:
            name: By default the prompt's own.
            force: Save it even though the test found against it.

        Raises:
            CheckError: If the test found it worse, or that it breaks a guard or a cap.
        """
        faults = ["its score is worse"] * (self.gain.verdict == "worse") + self.breaches
        if faults and not force:
            raise CheckError(
                f"The winner of {self.name!r} was not promoted, because on the test cases "
                f"{' and '.join(faults)}. force=True promotes it all the same."
            )
        if isinstance(self.best, Prompt):
            return self._save(self.baseline, self.best, self.best.name if name is None else name)
        if name is not None or len({each.name for each in self.best.values()}) < len(self.best):
            raise InputError(
                "Several prompts are saved under their own names, which must differ. For others, "
                "save each with ws.prompts.save(prompt.replace(name=...))."
            )
        return {k: self._save(self.baseline[k], best, best.name) for k, best in self.best.items()}

    def _save(self, baseline: Prompt, best: Prompt, name: str) -> Prompt:
        prompts = SavedPrompts(self._store)
        if name not in prompts:
            prompts.save(baseline.replace(name=name))
        return prompts.save(
            best.replace(name=name),
            optimization=self.name,
            verdict=self.gain.verdict,
            model=candidate_of(self._record, self._record["best"]).model,
        )

    def _card(self) -> Card:
        return view.verdict_card(self.name, self._record)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self._card().text(), view.diff_text(self._record)]))

    def _repr_html_(self) -> str:
        return self._card().html() + view.details_html(self._record)

    def _ipython_display_(self) -> None:
        from IPython import get_ipython
        from IPython.display import HTML, display

        if hasattr(get_ipython(), "kernel"):
            display(HTML(self._card().html()), self.plot(), HTML(view.details_html(self._record)))
        else:
            print(repr(self))


class Optimizations(Named[Optimization]):
    """A workspace's optimizations, by name."""

    _kind = KIND
    _noun = "optimization"
    _columns = ("status", "stop_reason", "runs", "candidates", "diff", "low", "high", "verdict")
    _how_to_add = "Start one with ws.optimize(name, prompt, ...)."

    def _open(self, name: str, document: dict[str, Any]) -> Optimization:
        return Optimization(self._store, name, document)

    def _describe(self, item: Optimization) -> tuple[Any, ...]:
        gain, tried = item.gain, len(item._record["candidates"]) - 1
        state = (item.status, item.stop_reason, item.runs, tried)
        return *state, gain.diff, gain.low, gain.high, gain.verdict

    def _delete(self, name: str) -> None:
        if self._store.is_alive(job_token(name)):
            raise InputError(f"The optimization {name!r} is running. Stop it first.")
        job = self[name]._record["id"]
        super()._delete(name)
        Journal(self._store, job).remove()
