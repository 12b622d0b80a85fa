"""How the candidates stand on the validation cases."""

from collections.abc import Sequence

import numpy as np

from evalkit.core.case import Case
from evalkit.optimize import race
from evalkit.optimize.beliefs import Scores
from evalkit.optimize.ledger import Ledger
from evalkit.optimize.objective import Objective
from evalkit.optimize.parts import edit_of

_SCREENS_UNDER_GUARD = 4  # A guard is often about rare cases, which one screen would miss.


class Standings:
    """Follows a ledger's validation trials.

    Attributes:
        breaches: For each candidate that breaks a guard or a cap, how.
        fewest: The cases that a candidate must be run on before it can lead.
    """

    def __init__(self, ledger: Ledger, objective: Objective, cases: Sequence[Case]) -> None:
        self._ledger = ledger
        self._objective = objective
        self._names = [case.scenario for case in cases]
        self._columns = {name: column for column, name in enumerate(self._names)}
        self._trials_read = 0
        self.scores = Scores(len(cases))
        self.beliefs = self.scores.beliefs()
        self.breaches: dict[int, str] = {}
        screens = _SCREENS_UNDER_GUARD if objective.guards else 1
        self.fewest = min(screens * race.SCREEN, len(cases))

    def update(self) -> None:
        """Take in the ledger's new candidates and trials."""
        ledger, objective = self._ledger, self._objective
        newcomers = ledger.candidates[len(self.scores.run) :]
        for candidate in newcomers:
            assert candidate.parent is not None
            edit = edit_of(candidate.changes_from(ledger.candidates[candidate.parent]))
            self.scores.add_candidate(candidate.parent, edit)
        trials = [t for t in ledger.history[self._trials_read :] if t.scenario in self._columns]
        for trial in trials:
            column = self._columns[trial.scenario]
            self.scores.record(trial.candidate, column, objective.score(trial))
        self._trials_read = len(ledger.history)
        if objective.guards or objective.caps:
            for number in {trial.candidate for trial in trials}:
                self.breaches.pop(number, None)
                if breach := objective.breach(number, self._names):
                    self.breaches[number] = breach
        if newcomers or trials:
            self.beliefs = self.scores.beliefs()

    def not_run(self, candidate: int) -> list[int]:
        """The places of the validation cases that a candidate has yet to be run on."""
        return [int(place) for place in np.flatnonzero(~self.scores.run[candidate])]
