"""Running candidates on cases for real, and telling an outage from a candidate's own errors."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from evalkit.core.errors import InputError
from evalkit.core.loop import run_sync
from evalkit.models.errors import BudgetError, EndpointError, StopError
from evalkit.optimize.ledger import Ledger, Probe, Trial
from evalkit.optimize.plan import Plan
from evalkit.optimize.readings import read_outcome
from evalkit.optimize.search import Run
from evalkit.runs.schedule import pace, work_through

# Errors that point at a service and not at the prompt. A target's arrive here as text.
_TRANSIENT = re.compile(
    r"^\w*(Connect\w*|Timeout\w*|RateLimitError|InternalServerError|SimulationError)\b"
    r"|\(tried \d+ times\)$"
)
# So many runs that once worked must fail to show an outage, since a target may be merely flaky.
_CONTROLS, _CONTROLS_AFTER_TRANSIENT_ERRORS = 8, 3
_LONG_STREAK = 4
_MOST_UNSCORED = 48  # An evaluator may apply to only some cases, so a few prove nothing.


class LiveBench:
    """Runs a search's cases through the target or the model, and scores them."""

    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._ledger = ledger
        self._budget = plan.caller.budget
        self._total = plan.config.budget_usd
        self._training = {case.scenario for case in plan.splits.train}
        self._searched = {c.scenario: c for c in (*plan.splits.train, *plan.splits.validation)}
        self._spare = 0

    @property
    def spent(self) -> float:
        """The dollars spent so far."""
        return self._budget.spent

    @property
    def left(self) -> float:
        """The dollars that may yet be spent; infinite with no budget."""
        return math.inf if self._total is None else self._total - self._budget.spent

    def set_aside(self, dollars: float) -> None:
        """Keep so much of the budget, and the room that the last call needs to be admitted."""
        if self._total is not None:
            self._budget.limit = self._total - (dollars and dollars + self._budget.headroom)

    def run(self, runs: Sequence[Run], spare: int) -> None:
        """Add a trial for each run. An error is added only once it is known not to be an outage's.

        Raises:
            StopError: The budget is spent, or nothing works any more.
        """
        self._spare = spare
        trials = self._attempt(runs)
        self._rule_out_outage(trials)
        streak = _in_long_streaks(trials)
        # A streak of errors was an outage that has passed if its first case works now.
        was_outage = bool(self._retry(runs, trials, streak[:1]))
        transient = [place for place, trial in enumerate(trials) if _is_transient(trial)]
        self._retry(
            runs, trials, sorted({*transient, *(streak if was_outage else ())} - {*streak[:1]})
        )
        if was_outage and not self._spare and (left := [p for p in streak if trials[p].error]):
            raise _outage(trials[left[0]])
        for trial in trials:
            if trial.error:
                self._ledger.add(trial)
        self._plan.check_metric_names()
        if len(self._ledger.history) >= _MOST_UNSCORED:
            self.require_scores()

    def require_scores(self) -> None:
        """Refuse to go on if cases have been run, and no evaluator has given any a value."""
        if self._ledger.history and not self._ledger.definitions:
            raise InputError(
                f"No evaluator gave a score to any of {len(self._ledger.history):,} answers, so "
                "there is nothing to improve. Check that each returns a bool or a number, and "
                "that the cases have the fields that it reads."
            )

    def _retry(self, runs: Sequence[Run], trials: list[Trial], places: Sequence[int]) -> int:
        """Replace some trials by running them again, as far as is spare. Returns how many work."""
        places = places[: self._spare]
        self._count_spare(len(places))
        retried = self._attempt([runs[place] for place in places])
        self._rule_out_outage(retried)
        for place, trial in zip(places, retried, strict=True):
            trials[place] = trial
        return sum(trial.error is None for trial in retried)

    def _attempt(self, runs: Sequence[Run], is_control: bool = False) -> list[Trial]:
        """The trials of some runs. Those that work go into the ledger at once, but for controls."""
        if not runs:
            return []
        plan = self._plan
        trials: dict[int, Trial] = {}
        # An iteration of its own keeps the cache from answering a control.
        iteration = 1 + self._ledger.runs if is_control else 1
        variants = {}
        for number in {number for number, _ in runs}:
            candidate = self._ledger.candidates[number]
            variants[number] = replace(plan.variants[candidate.model], prompt=candidate.prompt)
        judged = plan.runner.scorer.uses_models
        workers, turn = pace(plan.variants[plan.baseline.model], plan.config.concurrency, judged)

        async def attempt(place: int) -> None:
            number, case = runs[place]
            outcome = await plan.runner.run(variants[number], case, iteration, turn)
            trial = read_outcome(plan, self._ledger, number, outcome)
            if case.scenario not in self._training:
                trial = replace(trial, details={})
            if trial.error is None and not is_control:
                self._ledger.add(trial)
            trials[place] = trial

        try:
            run_sync(work_through(iter(range(len(runs))), attempt, min(workers, len(runs))))
        except BudgetError as error:
            if not self._budget.headroom:  # No call was even weighed: its model has no price.
                raise InputError(str(error)) from error
            # Nothing is left to check on errors with, and they must not go uncounted.
            for trial in trials.values():
                if trial.error and not is_control:
                    self._ledger.add(trial)
            raise
        return [trials[place] for place in range(len(runs))]

    def _rule_out_outage(self, trials: Sequence[Trial]) -> None:
        """If errors may be an outage's, see whether what worked before works still."""
        transient = [trial for trial in trials if _is_transient(trial)]
        if not (transient or (trials and trials[-1].error)):
            return
        suspect = (transient or trials)[-1]
        if all(trial.error for trial in self._ledger.history):
            raise StopError(
                "Stopped, because the baseline failed on every case that was tried, so there is "
                f"nothing to improve on. The last error is {suspect.error}"
            )
        most = _CONTROLS_AFTER_TRANSIENT_ERRORS if transient else _CONTROLS
        controls = self._controls(suspect)[: min(most, self._spare)]
        if controls:
            is_down = self._all_fail(controls[:1]) and self._all_fail(controls[1:])
        elif self._spare:  # Its model has never answered.
            is_down = len(transient) == len(trials)
        else:  # There is no run left to check with.
            is_down = len(trials) >= _LONG_STREAK and all(
                map(_is_transient, trials[-_LONG_STREAK:])
            )
        if is_down:
            raise _outage(suspect)

    def _controls(self, suspect: Trial) -> list[Run]:
        """Runs on the same model that have worked, the latest first."""
        candidates = self._ledger.candidates
        return [
            (trial.candidate, self._searched[trial.scenario])
            for trial in reversed(self._ledger.history)
            if trial.error is None and trial.scenario in self._searched
            if candidates[trial.candidate].model == candidates[suspect.candidate].model
        ]

    def _all_fail(self, controls: Sequence[Run]) -> bool:
        self._count_spare(len(controls))
        return all(trial.error for trial in self._attempt(controls, is_control=True))

    def _count_spare(self, runs: int) -> None:
        if runs:
            self._spare -= runs
            self._ledger.add(Probe(runs))


def _is_transient(trial: Trial) -> bool:
    return bool(trial.error and _TRANSIENT.search(trial.error))


def _in_long_streaks(trials: Sequence[Trial]) -> list[int]:
    """The places of errors that came one after another."""
    groups = itertools.groupby(range(len(trials)), lambda place: trials[place].error is not None)
    streaks = (list(places) for is_error, places in groups if is_error)
    return [place for streak in streaks if len(streak) >= _LONG_STREAK for place in streak]


def _outage(trial: Trial) -> EndpointError:
    return EndpointError(
        f"Stopped by an outage, which counts against no candidate: {trial.error}\n"
        "Once it is over, call optimize() with the same name to resume."
    )
