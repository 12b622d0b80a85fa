"""How often evalkit's intervals hold the truth, and its verdicts cry wolf, on generated data.

    python benchmarks/coverage.py [--runs 400] [--only means pairs ...]

Each simulated experiment is imported into a workspace and read through the public API. The naive
method sees the same data. Where outcomes can be listed, they are weighed by their probability in
place of being drawn, and the figure is exact but for the rarest 0.1%.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

import evalkit as ek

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
    return each(experiments, metrics, lambda rows: ends(rows.compare(baseline="old").df())[0])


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


def until_clear(fixed: float, broken: float) -> tuple[np.ndarray, int, str]:
    """Run two prompts on up to 1,000 cases: all the differences, the cases run, the verdict."""
    change = random.choice([1, -1, 0], 1000, p=[fixed, broken, 1 - fixed - broken])

    def app(input, prompt):
        return bool(change[input] != (1 if prompt.name == "old" else -1))

    quiet = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        build = ek.open(folder).execution(evaluators=[ek.ExactMatch()], cache=False)
        results = build.run(
            [{"input": number, "expected": True} for number in range(1000)],
            target=app,
            prompts=[ek.Prompt("old"), ek.Prompt("new")],
            until_clear=True,
        )
        return change, len(results) // 2, results.compare().df()["verdict"][0]


def peeking(runs: int) -> Iterator[Line]:
    changes, _, verdicts = zip(*(until_clear(0.1, 0.1) for _ in range(runs // 4)), strict=True)
    looks = ([wald(change[:n]) for n in range(10, 1001, 10)] for change in changes)
    naive = [any(low > 0 or high < 0 for low, high in intervals) for intervals in looks]
    setting = "A/A, 20% discordant, stopping when clear, up to 1,000 cases"
    ours = [verdict != "unclear" for verdict in verdicts]
    yield Line(setting, "any false alarm", "a look every 10 cases", naive, ours, ceiling=5)


def savings(runs: int) -> Iterator[Line]:
    changes, ran, verdicts = zip(*(until_clear(0.15, 0.05) for _ in range(runs // 4)), strict=True)
    setting, method = "A 10-point gain, 20% discordant, until_clear", "all 1,000 cases"
    yield Line(setting, "calls saved", method, [0], [1 - n / 1000 for n in ran], floor=70)
    naive = [wald(change)[0] > 0 for change in changes]
    yield Line(setting, "power", method, naive, [verdict == "better" for verdict in verdicts])


PARTS = {
    part.__name__: part
    for part in (
        *(means, pairs, scores, unpaired, many, winners),
        *(slices, kappa, calibration, peeking, power, savings),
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
