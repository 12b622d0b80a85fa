"""One score from many metrics, and the limits that no score makes up for."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from evalkit.core.metric import Definition
from evalkit.optimize.acquisition import SCREEN
from evalkit.optimize.state import BASELINE, SearchState, Trial
from evalkit.stats.estimate import Sample

# What every run measures of itself. Less is better.
USAGE = ("cost", "duration_ms")

PairedScores = Mapping[str, tuple[float, float]]


class Objective:
    """Scores trials from 0 to 1: the weighted mean of their metrics, each rescaled.

    Args:
        state: The search, which knows the metrics' scales and the baseline's trials.
        weights: By metric. A metric that is left out weighs 1, but cost and duration weigh 0.
        guards: The metrics that may not be worse than the baseline's.
        caps: The highest mean that a metric may have.
    """

    def __init__(
        self,
        state: SearchState,
        weights: Mapping[str, float] | None = None,
        guards: Sequence[str] = (),
        caps: Mapping[str, float] | None = None,
    ) -> None:
        self._state = state
        self._weights = dict(weights or {})
        self.guards = guards
        self.caps = dict(caps or {})

    def weight(self, metric: str) -> float:
        """How much a metric counts in the score."""
        return self._weights.get(metric, 0.0 if metric in USAGE else 1.0)

    def definition(self, metric: str) -> Definition:
        """A metric's scale and direction."""
        unknown = Definition(metric, "unbounded", higher_is_better=metric not in USAGE)
        return self._state.definitions.get(metric, unknown)

    @property
    def scored(self) -> list[str]:
        """The metrics in the score."""
        return [name for name in (*self._state.definitions, *USAGE) if self.weight(name)]

    def score(self, trial: Trial) -> float | None:
        """The trial's score, in which an error is 0. None if no metric applies to the case."""
        total = weight = 0.0
        for name, value in trial.values.items():
            if share := self.weight(name):
                total += share * self.rescaled(name, value)
                weight += share
        weight += sum(map(self.weight, trial.failed))
        if weight:
            return total / weight
        return None if trial.error is None else 0.0

    def rescaled(self, metric: str, value: float) -> float:
        """A value from 0, the worst, to 1, the best."""
        if metric in USAGE:
            # The baseline's first runs score a half; twice their cost scores a third.
            first = itertools.islice(self._state.trials[BASELINE].values(), SCREEN)
            usual = mean_of(metric, first) or 0.0
            return usual / (usual + value) if usual + value else 0.5
        definition = self._state.definitions[metric]
        low, high = _ends(definition)
        share = (value - low) / (high - low)
        return share if definition.higher_is_better else 1 - share

    def pairs(self, metric: str, candidate: int, scenarios: Iterable[str]) -> PairedScores:
        """The baseline's value and the candidate's, on each case for which both have one."""
        return self._paired(lambda trial: self._value(metric, trial), candidate, scenarios)

    def score_pairs(self, candidate: int, scenarios: Iterable[str]) -> PairedScores:
        """Like `pairs`, for the score."""
        return self._paired(self.score, candidate, scenarios)

    def breach(self, candidate: int, scenarios: Sequence[str]) -> str | None:
        """The guard or cap that a candidate breaks on these cases, in words."""
        for metric in self.guards:
            sign = 1 if self.definition(metric).higher_is_better else -1
            pairs = self.pairs(metric, candidate, scenarios).values()
            gains = Sample.of(sign * (new - old) for old, new in pairs)
            # One standard error: a single broken case is enough, unless others were mended.
            if gains.n and gains.mean + (gains.variance / gains.n) ** 0.5 < 0:
                return f"{metric} is worse than the baseline's"
        return self.over_cap(candidate, scenarios)

    def over_cap(self, candidate: int, scenarios: Sequence[str]) -> str | None:
        """The cap that a candidate exceeds on these cases, in words."""
        trials = self._state.trials[candidate]
        for metric, cap in self.caps.items():
            mean = mean_of(metric, [trials[name] for name in scenarios if name in trials])
            if mean is not None and mean > cap:
                return f"{metric} averages {mean:.3g}, over its cap of {cap:g}"
        return None

    def _paired(
        self, read: Callable[[Trial], float | None], candidate: int, scenarios: Iterable[str]
    ) -> PairedScores:
        old, new = self._state.trials[BASELINE], self._state.trials[candidate]
        found = {}
        for name in scenarios:
            if name in old and name in new:
                before, after = read(old[name]), read(new[name])
                if before is not None and after is not None:
                    found[name] = before, after
        return found

    def _value(self, metric: str, trial: Trial) -> float | None:
        """An error takes the worst value, so that no guard is kept by crashing."""
        definition = self.definition(metric)
        # A number with no scale can be weighed only if it lies from 0 to 1.
        if metric in trial.failed and (definition.kind != "unbounded" or self.weight(metric)):
            return _ends(definition)[not definition.higher_is_better]
        return trial.values.get(metric)


def mean_of(metric: str, trials: Iterable[Trial]) -> float | None:
    """The mean of a metric over the trials that have a value for it."""
    values = [trial.values[metric] for trial in trials if metric in trial.values]
    return fmean(values) if values else None


def _ends(definition: Definition) -> tuple[float, float]:
    if definition.scale_low is None or definition.scale_high is None:
        return 0.0, 1.0
    return definition.scale_low, definition.scale_high
