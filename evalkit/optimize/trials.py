"""Running candidates on cases, and telling an outage from a candidate's own errors."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from evalkit.core.concurrency import run_sync, work_through
from evalkit.core.errors import BudgetError, EndpointError, InputError, StopError
from evalkit.core.metric import Definition
from evalkit.core.thoughts import answer_only
from evalkit.core.values import Row, plain
from evalkit.optimize.objective import USAGE
from evalkit.optimize.plan import SearchPlan
from evalkit.optimize.search import Task
from evalkit.optimize.state import ControlRuns, SearchState, Trial
from evalkit.runs.case import Outcome, pace

# Errors that point at a service and not at the prompt. A target's arrive here as text.
_TRANSIENT = re.compile(
    r"^\w*(Connect\w*|Timeout\w*|RateLimitError|InternalServerError|SimulationError)\b"
    r"|\(tried \d+ times\)$"
)
# So many runs that once worked must fail to show an outage, since a target may be merely flaky.
_CONTROLS, _CONTROLS_AFTER_TRANSIENT_ERRORS = 8, 3
_LONG_STREAK = 4
_MOST_UNSCORED = 48  # An evaluator may apply to only some cases, so a few prove nothing.


class LiveTrialRunner:
    """Runs a search's cases through the target or the model, and scores them."""

    def __init__(self, plan: SearchPlan, state: SearchState) -> None:
        self._plan = plan
        self._state = state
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

    def run(self, runs: Sequence[Task], spare: int) -> None:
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
                self._state.add(trial)
        self._plan.check_metric_names()
        if len(self._state.history) >= _MOST_UNSCORED:
            self.require_scores()

    def require_scores(self) -> None:
        """Refuse to go on if cases have been run, and no evaluator has given any a value."""
        if self._state.history and not self._state.definitions:
            raise InputError(
                f"No evaluator gave a score to any of {len(self._state.history):,} answers, so "
                "there is nothing to improve. Check that each returns a bool or a number, and "
                "that the cases have the fields that it reads."
            )

    def _retry(self, runs: Sequence[Task], trials: list[Trial], places: Sequence[int]) -> int:
        """Replace some trials by running them again, as far as is spare. Returns how many work."""
        places = places[: self._spare]
        self._count_spare(len(places))
        retried = self._attempt([runs[place] for place in places])
        self._rule_out_outage(retried)
        for place, trial in zip(places, retried, strict=True):
            trials[place] = trial
        return sum(trial.error is None for trial in retried)

    def _attempt(self, runs: Sequence[Task], is_control: bool = False) -> list[Trial]:
        """The trials of some runs. Those that work go into the state at once, but for controls."""
        if not runs:
            return []
        plan = self._plan
        trials: dict[int, Trial] = {}
        # An iteration of its own keeps the cache from answering a control.
        iteration = 1 + self._state.runs if is_control else 1
        variants = {n: plan.variant_of(self._state.candidates[n]) for n in dict(runs)}
        judged = plan.runner.scorer.uses_models
        workers, turn = pace(plan.variants[plan.baseline.model], plan.config.concurrency, judged)

        async def attempt(place: int) -> None:
            number, case = runs[place]
            outcome = await plan.runner.run(variants[number], case, iteration, turn)
            trial = read_outcome(plan, self._state, number, outcome)
            if case.scenario not in self._training:
                trial = replace(trial, details={})
            if trial.error is None and not is_control:
                self._state.add(trial)
            trials[place] = trial

        try:
            run_sync(work_through(iter(range(len(runs))), attempt, min(workers, len(runs))))
        except BudgetError as error:
            if not self._budget.headroom:  # No call was even weighed: its model has no price.
                raise InputError(str(error)) from error
            # Nothing is left to check on errors with, and they must not go uncounted.
            for trial in trials.values():
                if trial.error and not is_control:
                    self._state.add(trial)
            raise
        return [trials[place] for place in range(len(runs))]

    def _rule_out_outage(self, trials: Sequence[Trial]) -> None:
        """If errors may be an outage's, see whether what worked before works still."""
        transient = [trial for trial in trials if _is_transient(trial)]
        if not (transient or (trials and trials[-1].error)):
            return
        suspect = (transient or trials)[-1]
        if all(trial.error for trial in self._state.history):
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

    def _controls(self, suspect: Trial) -> list[Task]:
        """Runs on the same model that have worked, the latest first."""
        candidates = self._state.candidates
        return [
            (trial.candidate, self._searched[trial.scenario])
            for trial in reversed(self._state.history)
            if trial.error is None and trial.scenario in self._searched
            if candidates[trial.candidate].model == candidates[suspect.candidate].model
        ]

    def _all_fail(self, controls: Sequence[Task]) -> bool:
        self._count_spare(len(controls))
        return all(trial.error for trial in self._attempt(controls, is_control=True))

    def _count_spare(self, runs: int) -> None:
        if runs:
            self._spare -= runs
            self._state.add(ControlRuns(runs))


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


# A scored result, reduced to what a search keeps of it


def read_outcome(plan: SearchPlan, state: SearchState, candidate: int, outcome: Outcome) -> Trial:
    """The trial of an outcome. What it shows of its metrics' scales goes into the state."""
    result = outcome.result
    # An evaluator that has never yet succeeded has no metric to put its error under.
    rows = [*outcome.metrics, *plan.runner.scorer.reconcile()]
    values = {}
    for row in rows:
        if reading := _reading(row, is_capped=row["metric"] in (plan.config.caps or ())):
            definition, values[row["metric"]] = reading
            if state.definitions.get(definition.metric) != definition:
                state.add(definition)
    if result["error"] is None:  # A call that failed fast is neither fast nor cheap.
        values |= {name: result[name] for name in USAGE if result[name] is not None}
        _check(plan, state, result["scenario"], values)
    errors = {row["metric"]: row["error"] for row in rows if row["error"]}
    reasons = [f"{row['metric']}: {row['reason']}" for row in rows if row["reason"]]
    details = {name: result[name] for name in ("output", "tool_calls", "retrieved")}
    # An answer may become an example in the prompt, which should not teach thinking aloud.
    details["output"] = answer_only(details["output"])
    if plan.config.user or plan.config.target:  # Otherwise they only repeat the prompt.
        details["messages"] = result["messages"]
    plan.caller.write_hits()
    steps = plan.log.take_steps(result["id"])
    if plan.config.target and (len(steps) > 1 or any(s["kind"] != "model" for s in steps)):
        details["steps"] = plain(steps)
    return Trial(
        candidate,
        result["scenario"],
        values,
        failed=tuple(errors),
        error=result["error"] or next(iter(errors.values()), None),
        dollars=outcome.dollars,
        details=details | {"reason": "\n".join(reasons) or None},
    )


def _check(plan: SearchPlan, state: SearchState, scenario: str, values: dict[str, float]) -> None:
    """Refuse what only a result can show to be unusable."""
    if plan.needs_cost and "cost" not in values:
        raise InputError(
            f"Cost cannot be weighed or limited, because that of the case {scenario!r} is "
            "unknown. Have the target call priced models through ws.client()."
        )
    for name, definition in state.definitions.items():
        is_weighed = definition.kind == "unbounded" and plan.weights.get(name, 1)
        if is_weighed and not 0 <= values.get(name, 0) <= 1:
            raise InputError(
                f"{name!r} gave {values[name]:g}, but has no scale by which to weigh it. Declare "
                f"one, as in ek.evaluator(..., scale=(0, 10)), or pass weights={{{name!r}: 0}}."
            )


def _reading(row: Row, is_capped: bool) -> tuple[Definition, float] | None:
    """A metric as a number. One with no scale counts by whether it passed, if it says."""
    name, kind = row["metric"], row["kind"]
    if kind in ("label", "unbounded") and row["passed"] is not None and not is_capped:
        return Definition(name, "pass_fail"), float(row["passed"])
    if row["value"] is None:
        return None
    scale = row["scale_low"], row["scale_high"]
    return Definition(name, kind, *scale, row["higher_is_better"]), float(row["value"])
