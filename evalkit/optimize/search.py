"""The search: propose or compare, whichever promises more for a run, then test the winner once."""

import contextlib
import itertools
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

import numpy as np

from evalkit.core.case import Case
from evalkit.core.errors import BudgetError
from evalkit.optimize import acquisition
from evalkit.optimize.objective import Objective
from evalkit.optimize.posterior import ScoreMatrix
from evalkit.optimize.prompt_parts import edit_of, objection
from evalkit.optimize.proposers import (
    Attempt,
    CandidateSource,
    ProposalContext,
    UnusableProposalError,
)
from evalkit.optimize.splits import Splits
from evalkit.optimize.state import BASELINE, Batch, NewLeader, Proposal, SearchEnd, SearchState

DUPLICATE = "It repeats an earlier candidate."
# Each proposal in a row that holds no new edit makes the next worth this much less.
_STALENESS = 0.95
_NEGLIGIBLE_GAIN_PER_RUN = 1e-7
_DEARER_THAN_SEEN = 1.25  # Cases that have not been run may cost more than those that have.
_SPARE_RUNS, _SPARE_SHARE = 8, 0.02  # Left over after the test, to check on errors in it.
_CASES_A_TURN = 6

Task = tuple[int, Case]


class TrialRunner(Protocol):
    """Runs cases, and keeps the budget in dollars."""

    def run(self, runs: Sequence[Task], spare: int) -> None:
        """Add a trial to the state for each run. Up to `spare` more may check for an outage."""

    def set_aside(self, dollars: float) -> None:
        """Raise BudgetError from now on rather than leave less than this."""

    @property
    def left(self) -> float:
        """The dollars that may yet be spent; infinite with no budget."""

    @property
    def spent(self) -> float:
        """The dollars spent so far."""


@dataclass(frozen=True)
class Rules:
    """What a search may change, and how long it may go on."""

    tune: Collection[str]
    max_calls: int
    max_candidates: int
    seed: int
    always_tests: bool = False  # Whether a baseline that nothing beat is tested all the same.


class Search:
    """Carries a search's state on from wherever it has got to.

    Attributes:
        validation: How the candidates stand.
    """

    def __init__(
        self,
        state: SearchState,
        objective: Objective,
        splits: Splits,
        sources: Sequence[CandidateSource],
        runner: TrialRunner,
        rules: Rules,
    ) -> None:
        self._state = state
        self._objective = objective
        self._splits = splits
        self._sources = sources
        self._runner = runner
        self._rules = rules
        self._training = Training(state, objective, splits.train)
        self.validation = ValidationScores(state, objective, splits.validation)
        spare = min(_SPARE_RUNS, math.ceil(rules.max_calls * _SPARE_SHARE))
        self._search_runs = rules.max_calls - 2 * len(splits.test) - spare

    def choose(self) -> str:
        """Search until the search's leader is the winner, and return why the search stopped."""
        if self._state.end:
            return self._state.end.reason
        try:
            self._start()
            while not (reason := self._step()):
                pass
        except BudgetError:
            reason = "budget_usd"
        with contextlib.suppress(BudgetError):
            self._validate_leader()
        self._rank()
        self._state.add(SearchEnd(reason))
        return reason

    def test(self) -> None:
        """Run the baseline and the winner on the test cases."""
        if self._state.leader == BASELINE and not self._rules.always_tests:
            return
        self._runner.set_aside(0.0)
        cases = self._splits.test or self._splits.validation
        runs = self._missing(dict.fromkeys((BASELINE, self._state.leader)), cases)
        left = self._rules.max_calls - self._state.runs
        with contextlib.suppress(BudgetError):  # The cases that both have finished still count.
            self._runner.run(runs[:left], max(0, left - len(runs)))

    def test_dollars(self, winner: int) -> float:
        """What it would take to test a candidate against the baseline."""
        per_case = self._dollars_a_run(BASELINE) + self._dollars_a_run(winner)
        return len(self._splits.test) * per_case

    def _start(self) -> None:
        """Measure the baseline, and finish the batch that an earlier process left undone."""
        unfinished = self._state.last_batch.runs
        if not self._state.proposals:
            self._run(self._missing([BASELINE], self._splits.validation[: acquisition.SCREEN]))
        self._runner.set_aside(self.test_dollars(self._state.leader))
        cases = {case.scenario: case for case in (*self._splits.train, *self._splits.validation)}
        runs = [run for n, name in unfinished for run in self._missing([n], [cases[name]])]
        self._run(runs[: self._room()])

    def _step(self) -> str | None:
        """Run one batch or ask for one candidate. Returns the reason to stop, if there is one."""
        leader = self._rank()
        owed = len(self.validation.not_run(leader))
        room = self._room() - owed
        self._runner.set_aside(self.test_dollars(leader) + owed * self._dollars_a_run(leader))
        challenger, per_run = self._challenger(leader)
        source = self._next_source(leader)
        is_full = len(self._state.candidates) > self._rules.max_candidates
        if source and not is_full and per_run <= self._gain_from_proposing():
            if room < self.validation.fewest:
                return "max_calls"
            self._propose(source, leader, room)
        elif per_run > _NEGLIGIBLE_GAIN_PER_RUN:
            if not self._compare(challenger, leader, room):
                return "max_calls"
        elif is_full:
            return "max_candidates"
        else:
            return "stalled" if self._training.failures(leader, self._rng()) else "no_failures"
        return None

    def _rank(self) -> int:
        validation, state = self.validation, self._state
        validation.update()
        leader = acquisition.choose_leader(
            validation.scores,
            validation.posterior,
            state.leader,
            self._infeasible(),
            validation.fewest,
        )
        if leader != state.leader:
            state.add(NewLeader(leader, state.runs, self._runner.spent))
        return leader

    def _infeasible(self) -> set[int]:
        """The candidates that break a guard or a cap, or whose test could not be paid for."""
        infeasible = set(self.validation.breaches)
        if (left := self._runner.left) < math.inf:
            others = set(range(len(self._state.candidates))) - {BASELINE, self._state.leader}
            infeasible |= {n for n in others if self.test_dollars(n) > left}
        return infeasible

    def _challenger(self, leader: int) -> tuple[int, float]:
        validation = self.validation
        per_run = acquisition.gain_from_comparing(validation.scores, validation.posterior, leader)
        if leader in validation.breaches:  # Any candidate that keeps the rules would be better.
            per_run[validation.scores.run.sum(1) < validation.fewest] = math.inf
        per_run[list(self._infeasible())] = 0
        return int(np.argmax(per_run)), float(per_run.max())

    def _gain_from_proposing(self) -> float:
        is_new = iter(self.validation.scores.first_of_its_edit[::-1])
        stale = itertools.takewhile(
            lambda proposal: not (proposal.candidate and next(is_new)),
            reversed(self._state.proposals),
        )
        return acquisition.gain_from_proposing(self.validation.posterior) * _STALENESS ** len(
            list(stale)
        )

    def _compare(self, challenger: int, leader: int, room: int) -> bool:
        """Pair a challenger with the leader on more cases, and say whether there was room."""
        validation = self.validation
        places = acquisition.next_cases(
            validation.scores, validation.posterior, challenger, leader, room
        )
        cases = [self._splits.validation[place] for place in places]
        runs = self._missing(self._with_guard(challenger, leader), cases)
        # The leader's own runs are already set aside.
        if room <= 0 or sum(number != leader for number, _ in runs) > room:
            return False
        self._run(runs)
        return True

    def _next_source(self, leader: int) -> CandidateSource | None:
        """Of the sources that are not exhausted on this leader, the one asked least lately."""
        proposals = self._state.proposals
        has_failures = self._training.failures(leader, self._rng())
        learnt_all = not (has_failures or self._training.to_run(leader, wanted=1))
        waited = {}
        for source in self._sources:
            own = (n for n in reversed(range(len(proposals))) if proposals[n].source == source.name)
            last = list(itertools.islice(own, source.patience))
            fruitless = [
                n for n in last if proposals[n].parent == leader and not proposals[n].candidate
            ]
            if len(fruitless) < source.patience and not (learnt_all and source.failures):
                waited[source] = last[0] if last else -1
        return min(waited, key=waited.__getitem__, default=None)

    def _propose(self, source: CandidateSource, leader: int, room: int) -> None:
        state = self._state
        if source.failures and (cases := self._training.to_run(leader, source.failures)):
            self._run(self._missing([leader], cases[:room]))
            return
        parent, rng = state.candidates[leader], self._rng()
        tried = [
            text
            for proposal in state.proposals
            if proposal.parent == leader and proposal.fault != DUPLICATE
            if (text := proposal.candidate.rationale if proposal.candidate else proposal.fault)
        ]
        failures, successes = self._training.failures(leader, rng), self._training.successes(leader)
        try:
            child = source.propose(
                ProposalContext(len(state.proposals), parent, failures, successes, tried, rng)
            )
            if child.key in state.known:
                raise UnusableProposalError(DUPLICATE)
            if fault := objection(parent.prompt, child.prompt, self._rules.tune):
                raise UnusableProposalError(fault)
            candidate, fault = replace(child, parent=leader), None
        except UnusableProposalError as error:
            candidate, fault = None, str(error)
        state.add(Proposal(source.name, leader, state.runs, self._runner.spent, candidate, fault))

    def _validate_leader(self) -> None:
        """Run the leader on the rest of the validation cases, on which it may yet lose the lead."""
        while (leader := self._rank()) != BASELINE:
            self._runner.set_aside(self.test_dollars(leader))
            places = self.validation.not_run(leader)[: 4 * acquisition.SCREEN]
            cases = [self._splits.validation[place] for place in places]
            if not (runs := self._missing(self._with_guard(leader), cases)[: self._room()]):
                return
            self._run(runs)

    def _with_guard(self, *candidates: int) -> Collection[int]:
        """The candidates, and the baseline if a guard needs it on the same cases."""
        return dict.fromkeys((BASELINE, *candidates)) if self._objective.guards else candidates

    def _missing(self, candidates: Collection[int], cases: Sequence[Case]) -> list[Task]:
        """The runs that have not been made. Candidates take turns, a few cases at a time.

        So they meet the same conditions, and a server can still reuse each prompt's prefix.
        """
        return [
            (number, case)
            for start in range(0, len(cases), _CASES_A_TURN)
            for number in candidates
            for case in cases[start : start + _CASES_A_TURN]
            if case.scenario not in self._state.trials[number]
        ]

    def _run(self, runs: Sequence[Task]) -> None:
        if runs:
            self._state.add(Batch([(number, case.scenario) for number, case in runs]))
            self._runner.run(runs, max(0, self._room() - len(runs)))

    def _room(self) -> int:
        """The runs that the search has left."""
        return max(0, self._search_runs - self._state.runs)

    def _dollars_a_run(self, candidate: int) -> float:
        costs = [t.dollars for t in self._state.trials[candidate].values() if t.error is None]
        return _DEARER_THAN_SEEN * fmean(costs) if costs else 0.0

    def _rng(self) -> random.Random:
        return random.Random(f"{self._rules.seed} {len(self._state.proposals)}")


# How the candidates stand on the validation cases

_SCREENS_UNDER_GUARD = 4  # A guard is often about rare cases, which one screen would miss.


class ValidationScores:
    """Follows a search's validation trials.

    Attributes:
        breaches: For each candidate that breaks a guard or a cap, how.
        fewest: The cases that a candidate must be run on before it can lead.
    """

    def __init__(self, state: SearchState, objective: Objective, cases: Sequence[Case]) -> None:
        self._state = state
        self._objective = objective
        self._names = [case.scenario for case in cases]
        self._columns = {name: column for column, name in enumerate(self._names)}
        self._trials_read = 0
        self.scores = ScoreMatrix(len(cases))
        self.posterior = self.scores.posterior()
        self.breaches: dict[int, str] = {}
        screens = _SCREENS_UNDER_GUARD if objective.guards else 1
        self.fewest = min(screens * acquisition.SCREEN, len(cases))

    def update(self) -> None:
        """Take in the search's new candidates and trials."""
        state, objective = self._state, self._objective
        newcomers = state.candidates[len(self.scores.run) :]
        for candidate in newcomers:
            assert candidate.parent is not None
            edit = edit_of(candidate.changes_from(state.candidates[candidate.parent]))
            self.scores.add_candidate(candidate.parent, edit)
        trials = [t for t in state.history[self._trials_read :] if t.scenario in self._columns]
        for trial in trials:
            column = self._columns[trial.scenario]
            self.scores.record(trial.candidate, column, objective.score(trial))
        self._trials_read = len(state.history)
        if objective.guards or objective.caps:
            for number in {trial.candidate for trial in trials}:
                self.breaches.pop(number, None)
                if breach := objective.breach(number, self._names):
                    self.breaches[number] = breach
        if newcomers or trials:
            self.posterior = self.scores.posterior()

    def not_run(self, candidate: int) -> list[int]:
        """The places of the validation cases that a candidate has yet to be run on."""
        return [int(place) for place in np.flatnonzero(~self.scores.run[candidate])]


# Finding training cases that the leader fails, in as few runs as possible

_MOST_FAILURES = 8
_BATCH = 4
_MOST_SEARCHED = 200  # A leader that passes so many has nothing left to learn from them.


class Training:
    """The training cases, and how candidates have done on them."""

    def __init__(self, state: SearchState, objective: Objective, cases: Sequence[Case]) -> None:
        self._state = state
        self._objective = objective
        self._cases = {case.scenario: case for case in cases}
        self._order = cases
        self._attempts: dict[int, list[Attempt]] = {}
        self._failed: dict[str, None] = {}  # By any candidate, oldest first.
        self._trials_read = 0

    def to_run(self, leader: int, wanted: int) -> list[Case]:
        """What to run for a proposal that wants so many failures. Ask until there is nothing."""
        attempts = self._attempts_of(leader)
        done = self._state.trials[leader]
        # Each new candidate brings one more case, so that proposals do not all see the same few.
        turn = self._order[len(self._state.candidates) % len(self._order)]
        failures = sum(attempt.score < 1 for attempt in attempts)
        if failures >= wanted or len(attempts) >= _MOST_SEARCHED:
            return [] if turn.scenario in done else [turn]
        # What an earlier candidate failed is the likeliest to fail again.
        names = itertools.chain([turn.scenario], reversed(self._failed), self._cases)
        batch = itertools.islice((name for name in names if name not in done), _BATCH)
        return [self._cases[name] for name in dict.fromkeys(batch)]

    def failures(self, leader: int, rng: random.Random) -> list[Attempt]:
        """A sample of the leader's failures, leaning to the lowest scores, which come first."""
        found = [attempt for attempt in self._attempts_of(leader) if attempt.score < 1]
        drawn = rng.sample(found, min(len(found), 2 * _MOST_FAILURES))
        return sorted(drawn, key=lambda attempt: attempt.score)[:_MOST_FAILURES]

    def successes(self, leader: int) -> list[Attempt]:
        """The cases on which the leader has scored in full."""
        return [attempt for attempt in self._attempts_of(leader) if attempt.score >= 1]

    def _attempts_of(self, candidate: int) -> list[Attempt]:
        for trial in self._state.history[self._trials_read :]:
            case = self._cases.get(trial.scenario)
            if case is None or (score := self._objective.score(trial)) is None:
                continue
            self._attempts.setdefault(trial.candidate, []).append(Attempt(case, trial, score))
            if score < 1:
                self._failed.setdefault(trial.scenario)
        self._trials_read = len(self._state.history)
        return self._attempts.get(candidate, [])
