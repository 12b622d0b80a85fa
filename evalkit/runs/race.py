"""A race: running the variants in rounds, and dropping each once it cannot be the best."""

from collections.abc import Iterator, Sequence

import numpy as np

from evalkit.core.case import Case
from evalkit.core.errors import InputError, suggest
from evalkit.core.values import Row
from evalkit.runs.case import Outcome
from evalkit.runs.early_stop import clusters_of, score_of
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.variants import Variant
from evalkit.stats.best import GROWTH, CaseScores, round_size
from evalkit.stats.estimate import PASS_FAIL, Integers, Scale

_NEEDS_BOUNDS = (
    "until_best needs a metric that is pass/fail or has a scale. Add an evaluator such as "
    "ek.ExactMatch(), or declare the scale of yours: @ek.evaluator(scale=(0, 1))."
)
_GROWTH_IN_BATCHES = 1.0  # Each round may take a day, so there are few.
_MOST_NAMED = 3


class Race:
    """Decides who runs the next round, from whole rounds alone.

    So the same answers always give the same race, and running it again finds every call cached.

    Args:
        variants: The grid.
        repeats: How often each case is run.
        scorer: The evaluators.
        cases: In the order in which they run.
        metric: What decides. By default the first metric that is pass/fail or has a scale.
        batch: Whether the calls go through a batch API.

    Attributes:
        metric: Its name, once that is known.
        dropped: For each variant that is out, how many cases it ran.
    """

    def __init__(
        self,
        variants: Sequence[Variant],
        repeats: int,
        scorer: Scorer,
        cases: Sequence[Case],
        metric: str | None,
        batch: bool = False,
    ) -> None:
        if len(variants) < 2:
            raise InputError(
                "until_best drops the variants that cannot be the best, so it needs two models or "
                "prompts or more."
            )
        self.metric = metric
        self.dropped: dict[Variant, int] = {}
        self._variants = variants
        self._scorer = scorer
        self._growth = _GROWTH_IN_BATCHES if batch else GROWTH
        self._repeats = repeats
        self._cases = len(cases)
        self._clusters = _numbered(clusters_of(cases))
        self._totals = np.zeros((len(variants), len(cases)))
        self._counts = np.zeros_like(self._totals)
        self._uncounted: list[tuple[int, Variant, Outcome]] = []
        self._kind: tuple[Scale, bool] | None = None
        evaluators = [each.evaluator for each in scorer.evaluators]
        if all(each.kind() == "unbounded" for each in evaluators):
            raise InputError(_NEEDS_BOUNDS)
        if all(each.metric_names() for each in evaluators):
            self._names()

    @property
    def contenders(self) -> list[Variant]:
        """The variants that are still in."""
        return [variant for variant in self._variants if variant not in self.dropped]

    @property
    def most_results(self) -> int:
        """How many results the race will have if no other variant is dropped."""
        return (sum(self.dropped.values()) + len(self.contenders) * self._cases) * self._repeats

    def rounds(self) -> Iterator[list[tuple[int, int, Variant]]]:
        """Each round's cases, iterations and variants. `add` its results before taking the next."""
        done, iterations = 0, range(1, self._repeats + 1)
        while done < self._cases and len(contenders := self.contenders) > 1:
            size = round_size(done, len(contenders), self._growth)
            places = range(done, done := min(done + size, self._cases))
            yield [(place, i, each) for place in places for i in iterations for each in contenders]
            self._drop_beaten(done)

    def add(self, position: int, variant: Variant, outcome: Outcome) -> None:
        """Take a result of the case at this position in the order."""
        self._uncounted.append((position, variant, outcome))

    def status(self) -> str:
        """Who is still in."""
        names = [variant.name for variant in self.contenders]
        listing = f": {', '.join(names)}" * (len(names) <= _MOST_NAMED)
        return f"{len(names)} of {len(self._variants)} still in{listing}"

    def _drop_beaten(self, cases: int) -> None:
        self._kind = self._kind or self._choose_metric()
        if self._kind is None:
            return
        scale, higher_is_better = self._kind
        self._count(worst=scale.low if higher_is_better else scale.high)
        counts = self._counts[:, :cases]
        scores = CaseScores(
            self._totals[:, :cases] / np.where(counts, counts, np.nan),
            scale,
            higher_is_better,
            [True] * len(self._variants),
            None if self._clusters is None else self._clusters[:cases],
        )
        still_in = [i for i, variant in enumerate(self._variants) if variant not in self.dropped]
        self.dropped |= {self._variants[i]: cases for i in scores.beaten(still_in)}

    def _count(self, worst: float) -> None:
        numbers = {variant: number for number, variant in enumerate(self._variants)}
        for position, variant, outcome in self._uncounted:
            row = outcome.by_metric.get(str(self.metric), {})
            failed = row.get("error") or outcome.result.get("error")
            score = worst if failed else score_of(row, outcome.result.get("expected"))
            if score is not None:
                self._totals[numbers[variant], position] += score
                self._counts[numbers[variant], position] += 1
        self._uncounted.clear()

    def _choose_metric(self) -> tuple[Scale, bool] | None:
        """Settle on the metric, and return its scale and direction. None until it has a value."""
        outcomes = [outcome for _, _, outcome in self._uncounted]
        if not any(map(_has_value, (row for outcome in outcomes for row in outcome.metrics))):
            return None
        for name in self._names():
            rows = [(o.by_metric.get(name, {}), o.result.get("expected")) for o in outcomes]
            if not any(_has_value(row) for row, _ in rows):
                return None
            row = next((row for row, expected in rows if score_of(row, expected) is not None), None)
            if row is not None and row["kind"] != "unbounded":
                self.metric = name
                if row["kind"] == "bounded":
                    scale = Scale("bounded", row["scale_low"], row["scale_high"])
                    return scale, row["higher_is_better"]
                return PASS_FAIL, row["kind"] == "label" or row["higher_is_better"]
        raise InputError(_NEEDS_BOUNDS)

    def _names(self) -> list[str]:
        """The metrics that may decide, in order."""
        # A resumed run has results that these evaluators have not scored in this process.
        rows = [row for _, _, outcome in self._uncounted for row in outcome.metrics]
        known: list[str] = []
        for grader in self._scorer.graders:
            own = (row["metric"] for row in rows if row["evaluator"] == grader.identity)
            known += dict.fromkeys([*grader.blanks, *own])
        if self.metric is not None and self.metric not in known:
            raise InputError(
                f"until_best names {self.metric!r}, which no evaluator gives. "
                f"{suggest(self.metric, known)}"
            )
        return known if self.metric is None else [self.metric]


def _has_value(row: Row) -> bool:
    return row.get("value") is not None or row.get("label") is not None


def _numbered(clusters: Sequence[str | None]) -> Integers | None:
    """A number for each case's cluster, or None if every case stands alone."""
    first: dict[str, int] = {}
    numbers = [i if name is None else first.setdefault(name, i) for i, name in enumerate(clusters)]
    return np.array(numbers) if first else None
