"""Finding training cases that the leader fails, in as few runs as possible."""

import itertools
import random
from collections.abc import Sequence

from evalkit.core.case import Case
from evalkit.optimize.ledger import Ledger
from evalkit.optimize.objective import Objective
from evalkit.optimize.sources import Attempt

_MOST_FAILURES = 8
_BATCH = 4
_MOST_SEARCHED = 200  # A leader that passes so many has nothing left to learn from them.


class Training:
    """The training cases, and how candidates have done on them."""

    def __init__(self, ledger: Ledger, objective: Objective, cases: Sequence[Case]) -> None:
        self._ledger = ledger
        self._objective = objective
        self._cases = {case.scenario: case for case in cases}
        self._order = cases
        self._attempts: dict[int, list[Attempt]] = {}
        self._failed: dict[str, None] = {}  # By any candidate, oldest first.
        self._trials_read = 0

    def to_run(self, leader: int, wanted: int) -> list[Case]:
        """What to run for a proposal that wants so many failures. Ask until there is nothing."""
        attempts = self._attempts_of(leader)
        done = self._ledger.trials[leader]
        # Each new candidate brings one more case, so that proposals do not all see the same few.
        turn = self._order[len(self._ledger.candidates) % len(self._order)]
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
        for trial in self._ledger.history[self._trials_read :]:
            case = self._cases.get(trial.scenario)
            if case is None or (score := self._objective.score(trial)) is None:
                continue
            self._attempts.setdefault(trial.candidate, []).append(Attempt(case, trial, score))
            if score < 1:
                self._failed.setdefault(trial.scenario)
        self._trials_read = len(self._ledger.history)
        return self._attempts.get(candidate, [])
