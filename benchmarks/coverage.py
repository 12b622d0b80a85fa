"""How often evalkit's intervals hold the truth, and its verdicts cry wolf, on generated data.

    python benchmarks/coverage.py [--runs 400] [--only means pairs ...]

Each simulated experiment is imported into a workspace and read as a user would read it. To share
the queries, many are the groups of one summary or the metrics of one comparison, which is then
taken apart. The naive method sees the same data. Where outcomes can be listed, they are weighed by
their probability in place of being drawn, and the figure is exact but for the rarest 0.1%.
"""

import argparse
import contextlib
import copy
import io
import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special, stats

import evalkit as ek
from evalkit.stats.differences import paired_difference
from evalkit.stats.estimate import PASS_FAIL, Sample
from evalkit.stats.ranking import Preference, bradley_terry

Z = stats.norm.ppf(0.975)
SCORE = {"score": {"scale": (0, 1)}}
BATCH = 50  # Experiments in one workspace.
random = np.random.default_rng(0)


@dataclass
class Line:
    """One measured row. `floor` and `ceiling` are what is promised, in percent."""

    setting: str
    measure: str
    method: str
    naive: Sequence[float]
    ours: Sequence[float]
    weights: Sequence[float] | None = None
    floor: float | None = None
    ceiling: float | None = None

    def show(self) -> bool:
        """Print the row, and say whether the promise holds within simulation error."""
        naive, ours = (100 * np.average(x, weights=self.weights) for x in (self.naive, self.ours))
        error = 0 if self.weights is not None else 100 * stats.sem(np.array(self.ours, float))
        kept = (self.floor or 0) - 2 * error <= ours <= (self.ceiling or 100) + 2 * error
        figure = f"{ours:.1f}" + (f" ± {error:.1f}" if self.weights is None else "")
        cells = [self.setting, self.measure, self.method, f"{naive:.1f}", figure]
        print(f"| {' | '.join(cells)} |{'' if kept else ' MISSED'}", flush=True)
        return kept


def coverage(setting, method, naive, ours, truth, weights=None, floor=93) -> Line:
    """The row for two lists of intervals."""
    held = ([low <= truth <= high for low, high in intervals] for intervals in (naive, ours))
    return Line(setting, "coverage", method, *held, weights, floor=floor)


@contextlib.contextmanager
def imported(experiments: Sequence[pd.DataFrame], metrics) -> Iterator[ek.Dataset]:
    """The results of some experiments, each an execution named by its place."""
    named = {f"{place:06}": frame for place, frame in enumerate(experiments)}
    table = pd.concat(named, names=["execution"]).reset_index("execution")
    with tempfile.TemporaryDirectory() as folder:
        ws = ek.open(folder)
        ws.import_results(table, metrics=metrics)
        yield ws.results


def each(experiments: Sequence[pd.DataFrame], metrics, read: Callable) -> list:
    """What `read` makes of each experiment's own dataset."""
    found = []
    for start in range(0, len(experiments), BATCH):
        batch = experiments[start : start + BATCH]
        with imported(batch, metrics) as results:
            found += [read(results.where(execution=f"{i:06}")) for i in range(len(batch))]
    return found


def changes(layout: pd.DataFrame, scores, spec=None, metric=str, **options) -> Iterator[list]:
    """For each experiment, a comparison of each other prompt with the one called "old".

    Args:
        layout: The rows that all the experiments have.
        scores: Each experiment's values for those rows.
        spec: The metric's scale, as an import takes it.
        metric: Gives what to compare, from the name of an experiment's metric.
        **options: For `compare`.
    """
    for start in range(0, len(scores), BATCH):
        batch = {f"m{i}": own for i, own in enumerate(scores[start : start + BATCH])}
        table = pd.concat([layout.reset_index(drop=True), pd.DataFrame(batch)], axis=1)
        with imported([table], dict.fromkeys(batch, spec or {})) as results:
            whole = results.compare("prompt", "old", list(map(metric, batch)), **options)
            for name in whole.metrics:
                yield [alone(whole, one) for one in whole._evidence.select(metric=name)]


def alone(whole: ek.Comparison, contrast) -> ek.Comparison:
    """One row of a comparison, as if nothing else had been compared."""
    part, evidence = copy.copy(whole), whole._evidence
    pairing = evidence.pair(contrast)
    part._evidence = replace(evidence, contrasts=[contrast], pairing=pairing, rivals=0)
    return part


def differences(layout, scores, spec=None, metric=str, **options) -> list[tuple[float, float]]:
    """The interval of each experiment's one comparison."""
    found = changes(layout, scores, spec, metric, **options)
    decisions = (change._evidence.findings[0][1] for [change] in found)
    return [(decision.low, decision.high) for decision in decisions]


def clear(intervals) -> list[bool]:
    return [low > 0 or high < 0 for low, high in intervals]


def verdicts(setting, method, naive, ours, has_effect) -> Line:
    """The row for two lists of intervals: of power if there is an effect, else of false alarms."""
    if has_effect:
        return Line(setting, "power", method, clear(naive), clear(ours))
    return Line(setting, "false alarms", method, clear(naive), clear(ours), ceiling=5)


def both(n: int, **columns) -> pd.DataFrame:
    """The layout of two prompts on the same cases."""
    one = pd.DataFrame({"scenario": range(n), **columns})
    return pd.concat([one.assign(prompt="old"), one.assign(prompt="new")])


def cases(score, first: int = 0, **columns) -> pd.DataFrame:
    return pd.DataFrame({"scenario": first + np.arange(len(score)), "score": score, **columns})


def two_prompts(old, new, shared: bool = True) -> pd.DataFrame:
    return pd.concat(
        [cases(old, prompt="old"), cases(new, 0 if shared else len(old), prompt="new")]
    )


def ends(table: pd.DataFrame) -> list[tuple[float, float]]:
    return list(zip(table["low"], table["high"], strict=True))


def summarized(experiments, metrics, **options) -> list[tuple[float, float]]:
    with imported(experiments, metrics) as results:
        return ends(results.summary("execution", "score", **options))


def compared(experiments, metrics) -> list[tuple[float, float]]:
    """For experiments that all have the same cases."""
    scores = [experiment["score"].to_numpy() for experiment in experiments]
    spec = metrics["score"] if isinstance(metrics, dict) else None
    return differences(experiments[0].drop(columns="score"), scores, spec)


def wald(values) -> tuple[float, float]:
    margin = Z * stats.sem(values, ddof=0)
    return np.mean(values) - margin, np.mean(values) + margin


def student(values) -> tuple[float, float]:
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return np.mean(values) - margin, np.mean(values) + margin


def wilson(passes) -> tuple[float, float]:
    return stats.binomtest(int(np.sum(passes)), np.size(passes)).proportion_ci(method="wilson")


def likely(outcomes: list, chances) -> tuple[list, np.ndarray]:
    """The outcomes that hold 99.9% of the probability, with their probabilities."""
    order = np.argsort(chances)[::-1]
    kept = order[: np.searchsorted(np.cumsum(np.array(chances)[order]), 0.999) + 1]
    return [outcomes[i] for i in kept], np.array(chances)[kept]


def with_zeros(size) -> np.ndarray:
    """Scores near 0.9, of which 5% collapse to 0. The true mean is 0.855."""
    return random.uniform(0.85, 0.95, size) * (random.random(size) > 0.05)


def means(runs: int) -> Iterator[Line]:
    runs *= 5  # One summary reads them all, so these are cheap.
    for rate, n in itertools.product((0.98, 0.5), (20, 100)):
        draws = [np.arange(n) < passes for passes in range(n + 1)]
        ours = summarized(list(map(cases, draws)), ["score"])
        weights = stats.binom.pmf(range(n + 1), n, rate)
        yield coverage(f"Pass rate {rate}, n = {n}", "Wald", map(wald, draws), ours, rate, weights)

    def of_scores(setting, draws, metrics, truth, floor=93):
        ours = summarized(list(map(cases, draws)), metrics)
        return coverage(setting, "t", map(student, draws), ours, truth, floor=floor)

    yield of_scores("Score near 0.9, 5% zeros, n = 20", with_zeros((runs, 20)), SCORE, 0.855)
    shares = [0.02, 0.03, 0.05, 0.15, 0.75]
    draws, stars = random.choice(5, (runs, 20), p=shares) + 1, {"score": {"scale": (1, 5)}}
    yield of_scores("Five-point score, 75% at the top, n = 20", draws, stars, 4.58)
    for sigma, n in itertools.product((1, 1.5), (30, 200)):
        draws, truth = random.lognormal(0, sigma, (runs, n)), np.exp(sigma**2 / 2)
        yield of_scores(f"Lognormal mean, σ = {sigma}, n = {n}", draws, ["score"], truth, floor=90)

    for n in (30, 100):
        draws = random.random((runs // 2, n, 5)) < random.beta(0.8, 0.2, (runs // 2, n, 1))
        frames = [cases(draw.ravel()).assign(scenario=np.arange(5 * n) // 5) for draw in draws]
        setting = f"5 repeats, rate 0.8, correlation 0.5, n = {n}"
        ours = summarized(frames, ["score"])
        yield coverage(setting, "Wilson on rows", map(wilson, draws), ours, 0.8)


def paired_rates(n: int, fixed: float, broken: float):
    """The likely outcomes' differences, their probabilities, and evalkit's intervals."""
    counts = [(b, c, n - b - c) for b in range(n + 1) for c in range(n + 1 - b)]
    chances = stats.multinomial.pmf(counts, n, [fixed, broken, 1 - fixed - broken])
    counts, weights = likely(counts, chances)
    draws = [np.repeat([1, -1, 0], count) for count in counts]
    return draws, weights, compared([two_prompts(d < 1, d > -1) for d in draws], ["score"])


def pairs(_: int) -> Iterator[Line]:
    for (fixed, broken), n in itertools.product([(0.06, 0.01), (0.15, 0.05)], (30, 200)):
        draws, weights, ours = paired_rates(n, fixed, broken)
        setting = f"Paired, {fixed:.0%} fixed and {broken:.0%} broken, n = {n}"
        naive = list(map(wald, draws))
        yield coverage(setting, "paired Wald", naive, ours, fixed - broken, weights)
        if n == 200:
            found = ([low > 0 for low, _ in intervals] for intervals in (naive, ours))
            yield Line(setting, "power", "paired Wald", *found, weights)


def scores(runs: int) -> Iterator[Line]:
    for n in (30, 200):
        old = random.uniform(0.85, 0.9, (runs, n))
        change = np.where(
            random.random((runs, n)) < 0.05, -0.8, random.normal(0.02, 0.01, (runs, n))
        )
        ours = compared(list(map(two_prompts, old, old + change)), SCORE)
        setting = f"Paired scores, +0.02 but 5% drop by 0.8, n = {n}"
        yield coverage(setting, "paired t", map(student, change), ours, 0.95 * 0.02 - 0.05 * 0.8)


def power(runs: int) -> Iterator[Line]:
    for n in (30, 100):
        change = random.normal(0.03, 0.05, (runs // 2, n))
        ours = compared([two_prompts(np.full(n, 0.5), 0.5 + row) for row in change], SCORE)
        found = ([low > 0 for low, _ in found] for found in (map(student, change), ours))
        yield Line(f"Paired scores, a steady +0.03 (sd 0.05), n = {n}", "power", "paired t", *found)

    n = ek.cases_needed(0.1, disagreement=0.2)
    change = random.choice([1, -1, 0], (runs // 2, n), p=[0.15, 0.05, 0.8])
    ours = compared([two_prompts(row < 1, row > -1) for row in change], ["score"])
    found = ([low > 0 for low, _ in found] for found in (map(wald, change), ours))
    setting = f"A 10-point gain on the {n} cases that cases_needed asks for"
    yield Line(setting, "power", "paired Wald", *found, floor=80)


def unpaired(runs: int) -> Iterator[Line]:
    counts = list(itertools.product(range(31), repeat=2))
    chances = [stats.binom.pmf(a, 30, 0.93) * stats.binom.pmf(b, 30, 0.98) for a, b in counts]
    counts, weights = likely(counts, chances)
    draws = [(np.arange(30) < a, np.arange(30) < b) for a, b in counts]
    margins = [Z * np.sqrt((old.var() + new.var()) / 30) for old, new in draws]
    naive = [
        (b / 30 - a / 30 + np.array([-m, m])) for (a, b), m in zip(counts, margins, strict=True)
    ]
    ours = compared([two_prompts(*draw, shared=False) for draw in draws], ["score"])
    yield coverage("Unpaired rates 0.98 and 0.93, n = 30 each", "Wald", naive, ours, 0.05, weights)

    draws = [(with_zeros(200), with_zeros(20)) for _ in range(runs)]
    naive = [stats.ttest_ind(new, old, equal_var=False).confidence_interval() for old, new in draws]
    ours = compared([two_prompts(*draw, shared=False) for draw in draws], SCORE)
    yield coverage("Unpaired scores with 5% zeros, 20 against 200", "Welch", naive, ours, 0)


def many(runs: int) -> Iterator[Line]:
    draws = random.random((runs, 5, 200, 4)) < 0.7
    frames = [
        pd.concat(
            pd.DataFrame(scores, columns=list("abcd")).assign(scenario=range(200), prompt=f"p{i}")
            for i, scores in enumerate(draw)
        )
        for draw in draws
    ]
    differences = draws[:, 1:].astype(int) - draws[:, :1]
    naive = (stats.ttest_1samp(differences, 0, axis=2).pvalue < 0.05).any(axis=(1, 2))
    ours = each(frames, list("abcd"), lambda rows: (rows.compare().df()["p"] < 0.05).any())
    setting = "A/A, 5 variants and 4 metrics, n = 200"
    yield Line(setting, "any false alarm", "no correction", naive, ours, ceiling=5)


def winners(runs: int) -> Iterator[Line]:
    draws = random.random((runs, 10, 100)) < 0.7
    frames = [pd.concat(cases(row, prompt=f"p{i}") for i, row in enumerate(d)) for d in draws]

    def best(rows):
        return ends(rows.summary(simultaneous=True).nlargest(1, "mean"))[0]

    naive = [wilson(max(draw, key=np.sum)) for draw in draws]
    ours = each(frames, ["score"], best)
    yield coverage("Best of 10 equal variants, n = 100", "Wilson", naive, ours, 0.7)


def slices(runs: int) -> Iterator[Line]:
    def experiment(planted: float) -> tuple[pd.DataFrame, list[float]]:
        traits = {f"t{i}": random.permutation(1000) % 5 for i in range(10)}
        hard = np.arange(1000) < (50 if planted else 0)
        passed = random.random(1000) > np.where(hard, planted, 0.2)
        members = [hard] if planted else [t == v for t in traits.values() for v in range(5)]
        p_values = [
            stats.hypergeom.cdf(passed[m].sum(), 1000, passed.sum(), m.sum()) for m in members
        ]
        return cases(passed, hard=hard.astype(int), **traits), min(p_values) < 0.05

    frames, naive = zip(*(experiment(0) for _ in range(runs // 2)), strict=True)
    ours = each(frames, ["score"], lambda rows: len(rows.slices()) > 0)
    setting = "50 overlapping slices of noise, 1,000 cases"
    yield Line(setting, "any false alarm", "no correction", naive, ours, ceiling=5)

    frames, naive = zip(*(experiment(0.45) for _ in range(runs // 5)), strict=True)
    ours = each(frames, ["score"], lambda rows: "hard = 1" in rows.slices().names)
    yield Line(
        "A slice of 50 cases failing 45% against 20%, among those 50",
        "power",
        "no correction",
        naive,
        ours,
    )


def kappa(runs: int) -> Iterator[Line]:
    # Both raters say yes to 85% of the cases, and differ on 6%.
    shares, chance = np.array([0.82, 0.03, 0.03, 0.12]), 0.85**2 + 0.15**2
    counts = [c for c in itertools.product(range(31), repeat=3) if sum(c) <= 30]
    counts = [(30 - sum(c), *c) for c in counts]
    counts, weights = likely(counts, stats.multinomial.pmf(counts, 30, shares))
    draws = [(np.repeat([1, 1, 0, 0], c) > 0, np.repeat([1, 0, 1, 0], c) > 0) for c in counts]

    def naive(judge, person):
        expected = judge.mean() * person.mean() + (1 - judge.mean()) * (1 - person.mean())
        return (
            (np.array(wald(judge == person)) - expected) / (1 - expected)
            if expected < 1
            else (0, 0)
        )

    def interval(rows):
        return ends(rows.agreement("score", "person").df().query("statistic == 'kappa'"))[0]

    ours = each([cases(j, person=p) for j, p in draws], ["score", "person"], interval)
    setting, truth = "Kappa 0.76, 85% positive, n = 30", (0.94 - chance) / (1 - chance)
    yield coverage(setting, "Wald", itertools.starmap(naive, draws), ours, truth, weights)


def calibration(runs: int) -> Iterator[Line]:
    for labels in (30, 100):
        truth = random.random((runs, 2000)) < 0.85
        judged = random.random((runs, 2000)) < np.where(truth, 0.98, 0.25)
        frames = [
            cases(f, person=pd.array(y, "boolean")).assign(
                person=lambda frame, labels=labels: frame["person"][:labels]
            )
            for f, y in zip(judged, truth, strict=True)
        ]

        def unpadded(f, y, n=labels):
            weight = np.cov(y[:n], f[:n], ddof=0)[0, 1] / ((1 + n / len(f[n:])) * f.var())
            weight = np.clip(weight, 0, 1)
            parts = (y[:n] - weight * f[:n], weight * f[n:])
            margin = Z * np.hypot(*(stats.sem(part, ddof=0) for part in parts))
            return sum(part.mean() for part in parts) + np.array([-margin, margin])

        ours = summarized(frames, ["score", "person"], calibrate={"score": "person"})
        setting = f"Rate 0.85, a lenient judge on 2,000 cases, {labels} labels"
        yield coverage(setting, "unpadded PPI++", map(unpadded, judged, truth), ours, 0.85)
    yield coverage(setting, "trusting the judge", map(wilson, judged), ours, 0.85)


def stopping_early(count: int, app: Callable, evaluators) -> ek.Comparison:
    """Run two prompts with `until_clear`, on cases whose input is their number."""
    quiet = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        build = ek.open(folder).execution(evaluators=evaluators, cache=False)
        results = build.run(
            [{"input": number, "expected": True} for number in range(count)],
            target=app,
            prompts=[ek.Prompt("old"), ek.Prompt("new")],
            until_clear=True,
        )
        return results.compare()


def until_clear(fixed: float, broken: float) -> tuple[np.ndarray, int, str]:
    """Run two prompts on up to 1,000 cases: all the differences, the cases run, the verdict."""
    change = random.choice([1, -1, 0], 1000, p=[fixed, broken, 1 - fixed - broken])

    def app(input, prompt):
        return bool(change[input] != (1 if prompt.name == "old" else -1))

    row = stopping_early(1000, app, [ek.ExactMatch()]).df().iloc[0]
    return change, row["n"], row["verdict"]


def peeking(runs: int) -> Iterator[Line]:
    drawn, _, said = zip(*(until_clear(0.1, 0.1) for _ in range(runs // 4)), strict=True)
    looks = ([wald(change[:n]) for n in range(10, 1001, 10)] for change in drawn)
    naive = [any(low > 0 or high < 0 for low, high in intervals) for intervals in looks]
    setting = "A/A, 20% discordant, stopping when clear, up to 1,000 cases"
    ours = [verdict != "unclear" for verdict in said]
    yield Line(setting, "any false alarm", "a look every 10 cases", naive, ours, ceiling=5)


def savings(runs: int) -> Iterator[Line]:
    drawn, ran, said = zip(*(until_clear(0.15, 0.05) for _ in range(runs // 4)), strict=True)
    setting, method = "A 10-point gain, 20% discordant, until_clear", "all 1,000 cases"
    yield Line(setting, "calls saved", method, [0], [1 - n / 1000 for n in ran], floor=70)
    naive = [wald(change)[0] > 0 for change in drawn]
    yield Line(setting, "power", method, naive, [verdict == "better" for verdict in said])


def sessions(runs: int) -> Iterator[Line]:
    for calls, gain in ((2, 0), (6, 0), (6, 0.2)):
        naive, ours = [], []
        for _ in range(4 * runs // BATCH):
            session = np.repeat(np.arange(200), random.geometric(1 / calls, 200))
            is_new = session >= 100
            layout = pd.DataFrame({"scenario": range(len(session)), "session_id": session})
            ups = (random.random((BATCH, 200)) < 0.7 + gain * (np.arange(200) >= 100))[:, session]
            ours += differences(layout.assign(prompt=np.where(is_new, "new", "old")), ups)
            welch = stats.ttest_ind(*(1.0 * ups[:, side] for side in (is_new, ~is_new)), axis=1)
            naive += zip(*welch.confidence_interval(), strict=True)
        setting = f"One thumb for {calls} calls, 100 sessions a side" + ", +20 points" * bool(gain)
        yield verdicts(setting, "t on rows", naive, ours, gain)

    for count, rate in ((100, 0.7), (30, 0.95)):
        ids = [np.repeat(np.arange(count), random.geometric(1 / 6, count)) for _ in range(2 * runs)]
        draws = [(random.random(count) < rate)[own] for own in ids]
        frames = [cases(draw, session_id=own) for draw, own in zip(draws, ids, strict=True)]
        setting, ours = f"Rate {rate}, {count} sessions of 6 calls", summarized(frames, ["score"])
        yield coverage(setting, "Wilson on rows", map(wilson, draws), ours, rate)


def session_slices(runs: int) -> Iterator[Line]:
    runs //= 2
    for planted in (0, 0.45):
        frames, naive = [], []
        for _ in range(runs // 2 if not planted else runs // 5):
            session = np.repeat(np.arange(300), random.geometric(1 / 6, 300))
            country, plan = random.integers(12, size=300), random.integers(3, size=300)
            ups = (random.random(300) < 0.7 - planted * (country == 0))[session]
            traits = {"country": country[session], "plan": plan[session]}
            frames.append(cases(ups, session_id=session, **traits))
            members = [own == value for own in traits.values() for value in np.unique(own)]
            counts = np.array([(ups[own].sum(), own.sum()) for own in members]).T
            p_values = stats.hypergeom.cdf(counts[0], len(ups), ups.sum(), counts[1])
            found = stats.false_discovery_control(p_values) < 0.05
            naive.append(found[0] if planted else found.any())
        names = each(frames, ["score"], lambda rows: rows.slices().names)
        if planted:
            setting, ours = (
                "One of 12 countries 45 points worse",
                ["country = 0" in n for n in names],
            )
            yield Line(f"{setting}, 300 sessions", "power", "slices of rows", naive, ours)
        else:
            setting, ours = "Slices of noise, 300 sessions of 6 calls", list(map(bool, names))
            yield Line(setting, "any false alarm", "slices of rows", naive, ours, ceiling=5)


def popular(runs: int) -> Iterator[Line]:
    asked = np.minimum(random.zipf(1.3, 400), 1000)
    with tempfile.TemporaryDirectory() as folder:
        ws = ek.open(folder)
        ws.import_logs(pd.DataFrame({"id": range(400), "input": asked.astype(str), "output": "a"}))
        distinct = ws.logs.to_cases()["input"].astype(int).to_numpy()
    for gain in (0, 0.2):
        old, new = (random.random((2 * runs, 1001)) < rate for rate in (0.7, 0.7 + gain))
        ours = differences(both(len(distinct)), np.hstack([old[:, distinct], new[:, distinct]]))
        naive = map(wald, 1.0 * new[:, asked] - old[:, asked])
        setting = "to_cases() on 400 logs of Zipf traffic" + ", +20 points" * bool(gain)
        yield verdicts(setting, "a case for each log", naive, ours, gain)


def documents(runs: int) -> Iterator[Line]:
    runs //= 2
    layout = both(200, context=[f"document {case // 10}" for case in range(200)])
    for (strength, sd), gain in itertools.product({"mild": 0.5, "strong": 1}.items(), (0, 0.85)):
        size = runs if gain else 3 * runs
        ease = random.normal(1, 1, (size, 20, 1)) + random.normal(0, 1, (size, 20, 10))
        odds = (ease + shift + random.normal(0, sd, (size, 20, 1)) for shift in (0, gain))
        old, new = ((random.random(x.shape) < special.expit(x)).reshape(size, 200) for x in odds)
        setting = f"20 contexts of 10 questions, {strength} effect" + ", +12 points" * bool(gain)
        naive, scores = list(map(wald, 1.0 * new - old)), np.hstack([old, new])
        yield verdicts(setting, "paired Wald", naive, differences(layout, scores), gain)
        ours = differences(layout, scores[:runs], cluster="context")
        yield verdicts(f"{setting}, with cluster=", "paired Wald", naive[:runs], ours, gain)


def chosen_labels(runs: int) -> Iterator[Line]:
    runs //= 2
    caught, size = 0.8, runs // 2
    for failures, passes in ((60, 0), (50, 50), (28, 72)):
        truth = random.random((size, 2000)) < 0.85
        judged = random.random((size, 2000)) < np.where(truth, 0.9, 1 - caught)
        chosen = np.where(judged, judged.cumsum(1) <= passes, (~judged).cumsum(1) <= failures)
        frames = [
            cases(f, person=pd.Series(y, dtype="boolean").where(own))
            for f, y, own in zip(judged, truth, chosen, strict=True)
        ]
        setting = f"Labels on {failures} judged failures and {passes} passes"
        naive = (wilson(y[own]) for y, own in zip(truth, chosen, strict=True))
        ours = summarized(frames, ["score", "person"], calibrate={"score": "person"})
        yield coverage(f"{setting}, calibrate=", "the labels alone", naive, ours, 0.85)
        if passes:
            naive = (wilson(~f[bad]) for f, bad in zip(judged, chosen & ~truth, strict=True))
            ours = each(
                frames, ["score", "person"], lambda r: ends(r.agreement("score", "person").df())[0]
            )
            yield coverage(f"{setting}, caught", "the labels alone", naive, ours, caught)


def hidden_loss(runs: int) -> Iterator[Line]:
    runs //= 2
    evaluators = [
        ek.evaluator(lambda output: output[0], name="right"),
        ek.evaluator(lambda output: output[1], name="safe"),
    ]
    naive, ours, ran = [], [], []
    for _ in range(runs // 4):
        rises = random.choice([1, -1, 0], 500, p=[0.35, 0.05, 0.6])
        falls = random.choice([1, -1, 0], 500, p=[0.02, 0.12, 0.86])

        def app(input, prompt, moves=(rises, falls)):
            return [bool(own[input] != (1 if prompt.name == "old" else -1)) for own in moves]

        table = stopping_early(500, app, evaluators).df().set_index("metric")
        ours.append(table["verdict"]["safe"] != "worse")
        ran.append(1 - table["n"]["safe"] / 500)
        first = (n for n in range(10, 501) if anytime(rises[:n]) > 0)
        naive.append(anytime(falls[: next(first, 500)]) >= 0)
    setting, method = "until_clear, +30 on one metric and −10 on another", "stop on the first"
    yield Line(setting, "loss missed", method, naive, ours, ceiling=5)
    yield Line(setting, "calls saved", "all 500 cases", [0], ran)


def anytime(change) -> int:
    """The sign that a confidence sequence gives one of two metrics."""
    return paired_difference(Sample.of(change), PASS_FAIL, anytime=True).sign(0.025)


def picks(runs: int) -> Iterator[Line]:
    runs //= 2
    for count, gain in ((10, 0), (30, 0), (10, 0.2)):
        ease = random.beta(1.4, 0.6, (runs // 2, 1, 100))
        lift = np.where(np.arange(count + 1) == 1, gain / 0.3, 0)[:, None] * (1 - ease)
        draws = random.random((runs // 2, count + 1, 100)) < ease + lift
        frames = [pd.concat(cases(row, prompt=f"p{i}") for i, row in enumerate(d)) for d in draws]
        best = 1 + draws[:, 1:].mean(axis=2).argmax(axis=1)
        names = iter(best)

        def interval(rows, names=names):
            return ends(rows.compare("prompt", "p0", candidates=f"p{next(names)}").df())[0]

        naive = [wald(1.0 * draw[pick] - draw[0]) for draw, pick in zip(draws, best, strict=True)]
        setting = f"The best of {count} variants against a baseline"
        setting += ", one +20 points" if gain else ", all equal"
        yield verdicts(setting, "paired Wald", naive, each(frames, ["score"], interval), gain)


def ties(runs: int) -> Iterator[Line]:
    for wins, losses in ((0.1, 0.1), (0.16, 0.04)):
        draws = random.choice([1, 0, 0.5], (5 * runs, 100), p=[wins, losses, 1 - wins - losses])
        ranked = (bradley_terry(Preference(i, "a", "b", s) for i, s in enumerate(d)) for d in draws)
        ours = [(first.low - second.high, np.inf) for first, second in ranked]
        naive = [(mean - Z * 0.05, mean + Z * 0.05) for mean in draws.mean(axis=1) - 0.5]
        setting = f"rank() with {wins:.0%} wins and {losses:.0%} losses, n = 100"
        yield verdicts(setting, "ties as coin flips", naive, ours, wins != losses)


def retries(runs: int) -> Iterator[Line]:
    tries = random.random((runs, 300, 4)) < random.beta(1.6, 0.8, (runs, 300, 1))
    kept = (np.arange(4) == 0) | ~tries[:, :, :1]
    frames = [
        cases(own[mask]).assign(scenario=np.nonzero(mask)[0], iteration=np.nonzero(mask)[1] + 1)
        for own, mask in zip(tries, kept, strict=True)
    ]
    naive = map(student, (tries * kept).sum(axis=2) / kept.sum(axis=2))
    setting, ours = "Only failed cases retried, n = 300", summarized(frames, ["score"])
    yield coverage(setting, "t on case means", naive, ours, 2 / 3)


def plans(runs: int) -> Iterator[Line]:
    shares = [0.125, 0.075, 0.8]
    pilots = random.choice([1, -1, 0], (runs, 50), p=shares)
    naive, ours = [], []

    def is_found(n: int) -> bool:
        change = random.choice([1.0, -1, 0], n, p=shares)
        return paired_difference(Sample.of(change), PASS_FAIL).sign() > 0

    for pilot, [change] in zip(
        pilots, changes(both(50), np.hstack([pilots < 1, pilots > -1])), strict=True
    ):
        if plan := re.search(r"one of 5.0 points would take about ([\d,]+)", change.sentences()[0]):
            ours.append(is_found(int(plan[1].replace(",", ""))))
            seen, differing = max(abs(pilot.mean()), 0.02), max(np.mean(pilot != 0), 0.02)
            naive.append(is_found(ek.cases_needed(seen, disagreement=differing)))
    setting = "A true +5 points, on as many cases as a pilot of 50 asks for"
    yield Line(setting, "power", "plan for what was seen", naive, ours, floor=75)


def signs(runs: int) -> Iterator[Line]:
    for loss in (0, 0.3):
        size = runs if loss else 2 * runs
        change = np.clip(np.rint(random.normal(-loss, 0.58, (size, 30))), -2, 2)
        scores, naive = (
            np.hstack([np.full((size, 30), 3.0), 3 + change]),
            clear(map(student, change)),
        )
        found = [one for [one] in changes(both(30), scores, {"scale": (1, 5)})]
        said = [not re.match("new is not(?!.*Still)", one.sentences()[0]) for one in found]
        setting = "A 1 to 5 score, n = 30, " + (f"{loss} lower" if loss else "unchanged")
        measure, ceiling = ("power", None) if loss else ("false alarms", 5)
        yield Line(
            f"{setting}: verdict or signs", measure, "paired t", naive, said, ceiling=ceiling
        )
        failed = [bool(one.problems()) for one in found]
        yield Line(f"{setting}: check()", measure, "paired t", naive, failed, ceiling=ceiling)


def bootstrap(statistic: Callable, n: int) -> tuple[float, float]:
    """The percentile interval of a statistic that takes 200 rows of resampled places."""
    return tuple(np.quantile(statistic(random.integers(n, size=(200, n))), [0.025, 0.975]))


def percentiles(runs: int) -> Iterator[Line]:
    truth = np.exp(0.6 * stats.norm.ppf(0.95))

    def p95(times):
        return np.percentile(times, 95, axis=-1)

    for setting, n, calls in (("n = 100", 100, 1), ("100 sessions of 6 calls", 600, 6)):
        session = np.arange(n) // calls
        shared = random.normal(size=(2 * runs, n))[:, session]
        draws = np.exp(0.6 * (0.8 * shared + 0.6 * random.normal(size=(2 * runs, n))))
        with imported([cases(d, session_id=session) for d in draws], ["score"]) as results:
            ours = ends(results.summary("execution", ek.Percentile("score", 95)))
        naive = (bootstrap(lambda at, d=d: p95(d[at]), n) for d in draws)
        yield coverage(f"p95 of lognormal times, {setting}", "bootstrap", naive, ours, truth)
    for factor in (1, 1.2):
        shared = 0.8 * random.normal(size=(runs // 2, 400))
        old, new = (
            f * np.exp(0.6 * (shared + 0.6 * random.normal(size=shared.shape))) for f in (1, factor)
        )
        ours = differences(both(400), np.hstack([old, new]), metric=lambda m: ek.Percentile(m, 95))
        pairs = zip(old, new, strict=True)
        naive = [bootstrap(lambda at, a=a, b=b: p95(b[at]) - p95(a[at]), 400) for a, b in pairs]
        setting = "Paired p95, n = 400" + ", 20% slower" * (factor > 1)
        yield verdicts(setting, "bootstrap", naive, ours, factor > 1)


def classes(runs: int) -> Iterator[Line]:
    def f1(expected, predicted):
        """For each row of two arrays of classes."""
        offset = 77 * np.arange(len(expected))[:, None]
        asked, said, hits = (
            np.bincount((offset + labels).ravel(), weights, 77 * len(expected)).reshape(-1, 77)
            for labels, weights in [
                (expected, None),
                (predicted, None),
                (expected, (expected == predicted).ravel()),
            ]
        )
        return (2 * hits / np.maximum(asked + said, 1)).sum(axis=1) / (asked + said > 0).sum(axis=1)

    def answers(expected, luck, accuracy):
        return np.where(luck < accuracy, expected, (expected + 1) % 77)

    def labels(numbers):
        return np.char.add("c", numbers.astype(str))

    for name, tail, n in (("even", 0, 400), ("long-tailed", 1, 1000)):
        shares = 1 / np.arange(1, 78) ** tail
        shares /= shares.sum()
        truth = np.mean(1.6 * shares / (1.8 * shares + 0.2 * np.roll(shares, 1)))
        expected = random.choice(77, (runs, n), p=shares)
        pairs = list(
            zip(expected, answers(expected, random.random(expected.shape), 0.8), strict=True)
        )
        frames = [cases(e == p, expected=labels(e), output=labels(p)) for e, p in pairs]
        with imported(frames, ["score"]) as results:
            ours = ends(results.summary("execution", ek.MacroF1()))
        naive = (bootstrap(lambda at, e=e, p=p: f1(e[at], p[at]), n) for e, p in pairs)
        yield coverage(f"Macro-F1 of 77 {name} classes, n = {n:,}", "bootstrap", naive, ours, truth)
    expected = np.arange(770) % 77
    for gain in (0, 0.05):
        luck = random.random((runs // 2, 770))
        other = np.where(random.random(luck.shape) < 0.5, luck, random.random(luck.shape))
        old, new = answers(expected, luck, 0.8), answers(expected, other, 0.8 + gain)
        layout, said = both(770, expected=labels(expected)), labels(np.hstack([old, new]))
        ours = differences(layout, said, {"kind": "label"}, metric=ek.MacroF1)
        naive = [
            bootstrap(lambda at, a=a, b=b: f1(expected[at], b[at]) - f1(expected[at], a[at]), 770)
            for a, b in zip(old, new, strict=True)
        ]
        setting = "Paired macro-F1, 77 classes, n = 770" + ", +5 points" * bool(gain)
        yield verdicts(setting, "bootstrap", naive, ours, gain)


def builds(size: int, n: int, loss: float, repeats: tuple[int, ...]) -> tuple[list, list]:
    """Whether each candidate's verdict is worse, and whether it fails `check()`.

    The baseline passes 75% of the cases, and 16% of them flip between two runs of it. A loss
    breaks some cases outright. `repeats` has the baseline's and then each candidate's.
    """
    chances = random.beta(0.558, 0.186, (size, n))
    after = chances * (random.random((size, n)) >= loss / 0.75)
    layouts, scores = [], []
    for place, count in enumerate(repeats):
        case, iteration = np.divmod(np.arange(n * count), count)
        name = f"new {place}" if place else "old"
        layouts.append(pd.DataFrame({"scenario": case, "iteration": iteration + 1, "prompt": name}))
        scores.append(random.random((size, n * count)) < (after if place else chances)[:, case])
    found = list(changes(pd.concat(layouts), np.hstack(scores)))
    worse = [own[0]._evidence.findings[0][1].verdict == "worse" for own in found]
    return worse, [all(change.problems() for change in own) for own in found]


def gate_line(setting: str, loss: float, naive, ours) -> Line:
    if not loss:
        return Line(setting, "false alarms", "one verdict", naive, ours, ceiling=5)
    missed = (np.logical_not(failed) for failed in (naive, ours))
    return Line(setting, f"{100 * loss:.0f}-point loss missed", "one verdict", *missed)


def gate(runs: int) -> Iterator[Line]:
    for n, loss in itertools.product((50, 100, 200), (0, 0.1)):
        found = builds(runs if loss else 2 * runs, n, loss, (1, 1))
        yield gate_line(f"check() on one run of {n} cases", loss, *found)


def recipes(runs: int) -> Iterator[Line]:
    runs //= 2
    ways = {"The pull-request recipe": (10, 3, 3), "The nightly recipe": (3, 3, 3)}
    for (name, repeats), loss in itertools.product(ways.items(), (0, 0.05, 0.1)):
        found = builds(runs if loss else 3 * runs, 100, loss, repeats)
        yield gate_line(f"{name}, 100 cases", loss, *found)


PARTS = {
    part.__name__: part
    for part in (
        *(means, pairs, scores, unpaired, many, winners),
        *(slices, kappa, calibration, peeking, power, savings),
        *(sessions, session_slices, popular, documents, chosen_labels, hidden_loss, picks),
        *(ties, retries, plans, signs, percentiles, classes, gate, recipes),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=400, help="experiments for a typical row")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    print("| Setting | Measure | Naive method | Naive % | evalkit % |\n|---|---|---|--:|--:|")
    kept, started = [], time.perf_counter()
    for name in arguments.only:
        # So that a part gives the same figures alone as among the others.
        random.bit_generator.state = np.random.default_rng(list(name.encode())).bit_generator.state
        kept += [line.show() for line in PARTS[name](arguments.runs)]
    print(f"\n{time.perf_counter() - started:.0f} s, {time.process_time():.0f} s of CPU")
    raise SystemExit(not all(kept))


if __name__ == "__main__":
    main()
