"""The winner against the baseline, on cases that had no part in choosing it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from evalkit.core.case import Case
from evalkit.optimize.objective import USAGE, Objective, PairedScores
from evalkit.optimize.splits import Splits, question
from evalkit.optimize.state import BASELINE, SearchState
from evalkit.runs.early_stop import clusters_of
from evalkit.stats.clusters import Sums
from evalkit.stats.differences import paired_difference
from evalkit.stats.estimate import ALPHA, PASS_FAIL, Sample, Scale
from evalkit.stats.verdicts import Verdict, decide


@dataclass(frozen=True)
class Gain:
    """The winner's value less the baseline's. Unknown figures are None.

    Attributes:
        diff: The mean difference, with `low` and `high` the ends of its 95% interval.
        verdict: `better`, `worse` or `unclear`.
        n: The cases that it rests on. Those with equal inputs count as one.
        wins: The cases on which the winner did better, and `losses` worse.
    """

    diff: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    verdict: Verdict = "unclear"
    n: int = 0
    baseline_mean: float | None = None
    mean: float | None = None
    wins: int = 0
    losses: int = 0

    def __repr__(self) -> str:
        shown = (
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in vars(self).items()
        )
        return f"Gain({', '.join(shown)})"


@dataclass(frozen=True)
class Finding:
    """What the test showed.

    Attributes:
        gain: In the score.
        metrics: The same for each metric on its own.
        breaches: The guards and caps that the winner broke.
    """

    gain: Gain
    metrics: Mapping[str, Gain]
    breaches: Sequence[str]


def find(state: SearchState, objective: Objective, splits: Splits) -> Finding:
    """Compare the leader with the baseline on the test cases that both have been run on."""
    winner = state.leader
    if winner == BASELINE:
        return Finding(Gain(0.0, 0.0, 0.0, 1.0), {}, [])
    cases = splits.test or splits.validation
    names = [case.scenario for case in cases]
    # With no holdout the winner is the luckiest of all those tried, which the interval allows for.
    alpha = ALPHA if splits.test else ALPHA / (len(state.candidates) - 1)
    kinds = [objective.definition(name).kind for name in objective.scored]
    scale = PASS_FAIL if set(kinds) == {"pass_fail"} else Scale("bounded", 0.0, 1.0)
    gain = gain_of(objective.score_pairs(winner, names), cases, scale, True, alpha, len(kinds) > 1)
    metrics = {}
    for metric in (*state.definitions, *USAGE):
        definition = objective.definition(metric)
        if pairs := objective.pairs(metric, winner, names):
            scale, higher = Scale.of(definition), definition.higher_is_better
            metrics[metric] = gain_of(pairs, cases, scale, higher, alpha)
    breaches = [
        f"{name} is worse than the baseline's"
        for name in objective.guards
        if name in metrics and metrics[name].verdict == "worse"
    ]
    breaches += filter(None, [objective.over_cap(winner, names)])
    if not splits.test:
        metrics = {name: replace(each, verdict="unclear", p=None) for name, each in metrics.items()}
        gain = replace(gain, verdict="unclear", p=None)
    elif breaches and gain.verdict == "better":
        gain = replace(gain, verdict="unclear")
    return Finding(gain, metrics, breaches)


def gain_of(
    pairs: PairedScores,
    cases: Sequence[Case],
    scale: Scale,
    higher_is_better: bool,
    alpha: float,
    averaged: bool = False,
) -> Gain:
    """The gain over some paired cases, of which those with equal inputs count as one.

    Those of one session or `context` widen its interval, as in any comparison.
    """
    groups, clusters = defaultdict(list), {}
    for case, cluster in zip(cases, clusters_of(cases), strict=True):
        if case.scenario in pairs:
            groups[asked := question(case)].append(pairs[case.scenario])
            clusters[asked] = hash(cluster or asked)
    if not groups:
        return Gain()
    before = [fmean(old for old, _ in group) for group in groups.values()]
    after = [fmean(new for _, new in group) for group in groups.values()]
    differences = [new - old for old, new in zip(before, after, strict=True)]
    sample = Sample.of(differences, averaged or len(groups) < len(pairs))
    together = Sums.of(np.array(differences), np.array(list(clusters.values()))).sample()
    sample = replace(sample, clusters=together.clusters)
    decision = decide(paired_difference(sample, scale), higher_is_better, alpha)
    sign = 1 if higher_is_better else -1
    return Gain(
        **vars(decision),
        n=len(groups),
        baseline_mean=fmean(before),
        mean=fmean(after),
        wins=sum(sign * difference > 0 for difference in differences),
        losses=sum(sign * difference < 0 for difference in differences),
    )
