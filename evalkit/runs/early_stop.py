"""Deciding, while a run goes on, that its comparison is clear."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from evalkit.analysis.units import FEWEST_CONTEXTS
from evalkit.core.case import REPLAYED_SESSION, Case
from evalkit.core.errors import InputError
from evalkit.core.sessions import session_in
from evalkit.core.values import Row, to_text
from evalkit.runs.case import Outcome
from evalkit.runs.variants import Variant
from evalkit.stats.estimate import PASS_FAIL, Scale
from evalkit.stats.sequential import ConfidenceSequence

# A metric that is not clear is settled once a loss of this share of its scale is ruled out.
_SMALL_LOSS = 0.02
_NEEDS_BOUNDS = (
    "until_clear=True needs a metric that is pass/fail or has a scale. Add an evaluator such as "
    "ek.ExactMatch(), or declare the scale of yours: @ek.evaluator(scale=(0, 1))."
)


def shuffled(cases: Sequence[Case], seed: int) -> list[Case]:
    """The cases in a random order that the seed fixes, so that a rerun finds its calls cached."""
    order = sorted(cases, key=lambda case: case.scenario)
    random.Random(seed).shuffle(order)
    return order


@dataclass
class _Metric:
    """Each candidate against the baseline on one metric.

    Attributes:
        scale: As declared or, without one, from the least to the greatest value so far.
        sequences: For each candidate: over the scored results, and with errors as the worst score.
    """

    scale: Scale
    declared: bool
    higher_is_better: bool
    sequences: dict[tuple[Variant, bool], ConfidenceSequence] = field(default_factory=dict)

    def meet(self, values: Sequence[float]) -> None:
        """Stretch a scale that was not declared."""
        if values and not self.declared:
            self.scale = Scale(
                "bounded", min(self.scale.low, *values), max(self.scale.high, *values)
            )
            for sequence in self.sequences.values():
                sequence.scale = self.scale if self.scale.span else PASS_FAIL

    def is_clear(self, variant: Variant, comparisons: int) -> bool:
        """Whether a candidate is surely better or surely worse, however its errors count."""
        scored, strict = self.sequences[variant, False], self.sequences[variant, True]
        agree = scored.differences.mean * strict.differences.mean > 0
        return agree and scored.is_clear(comparisons) and strict.is_clear(comparisons)

    def hides_no_loss(self, variant: Variant, comparisons: int) -> bool:
        """Whether a candidate is at worst a little behind, however its errors count."""
        up = 1 if self.higher_is_better else -1
        both = (self.sequences[variant, strict] for strict in (False, True))
        return all(
            one.is_beyond(-up * _SMALL_LOSS * one.scale.span, up, comparisons) for one in both
        )


class EarlyStop:
    """Compares each variant with the first, on every metric.

    It counts only the unbroken stretch of finished cases from the start, since the answers that
    come first are not a random sample.

    Attributes:
        metric: The name of a metric that is clear, once `is_clear`.
    """

    def __init__(
        self, variants: Sequence[Variant], repeats: int, evaluators: int, cases: Sequence[Case]
    ) -> None:
        """`cases` are in the order in which they run."""
        if len(variants) < 2:
            raise InputError(
                "until_clear=True stops once a comparison is clear, so it needs two models or "
                "prompts or more. The first is the baseline."
            )
        if not evaluators:
            raise InputError(_NEEDS_BOUNDS)
        self.metric: str | None = None
        self._variants = variants
        self._repeats = repeats
        self._clusters = clusters_of(cases)
        self._metrics: dict[str, _Metric] = {}
        self._names: set[str] = set()
        self._failing: set[str] = set()  # Those that have had errors of their own.
        self._waiting: dict[int, list[tuple[Variant, Outcome]]] = defaultdict(list)
        self._counted = 0

    def add(self, position: int, variant: Variant, outcome: Outcome) -> None:
        """Take a result of the case at this position in the order."""
        self._names.update(outcome.by_metric)
        expected = outcome.result.get("expected")
        for row in outcome.metrics:
            if row["metric"] not in self._metrics and score_of(row, expected) is not None:
                self._metrics[row["metric"]] = self._start(row)
            elif row.get("error") and not outcome.result.get("error"):
                self._failing.add(row["metric"])
        known = all(row.get("value") is not None or row.get("label") for row in outcome.metrics)
        if outcome.metrics and known and not any(m.declared for m in self._metrics.values()):
            raise InputError(_NEEDS_BOUNDS)
        self._waiting[position].append((variant, outcome))
        per_case = len(self._variants) * self._repeats
        while self._metrics and len(self._waiting[self._counted]) == per_case:
            self._count(self._waiting.pop(self._counted), self._clusters[self._counted])
            self._counted += 1

    def is_clear(self) -> bool:
        """Whether every candidate is clear on some metric, and no metric could hide a loss."""
        candidates = self._variants[1:]
        comparisons = len(candidates) * len(self._names)
        if not self._failing <= self._metrics.keys():
            return False
        for variant in candidates:
            metrics = self._metrics.items()
            clear = [name for name, metric in metrics if metric.is_clear(variant, comparisons)]
            others = (metric for name, metric in metrics if name not in clear)
            if not clear or not all(one.hides_no_loss(variant, comparisons) for one in others):
                return False
            self.metric = clear[0]
        return True

    def _start(self, row: Row) -> _Metric:
        scale, is_label = PASS_FAIL, row["kind"] == "label"
        if row["kind"] == "bounded":
            scale = Scale("bounded", row["scale_low"], row["scale_high"])
        elif row["kind"] == "unbounded":
            scale = Scale("bounded", row["value"], row["value"])
        metric = _Metric(scale, row["kind"] != "unbounded", is_label or row["higher_is_better"])
        metric.sequences = {
            (variant, strict): ConfidenceSequence(scale if scale.span else PASS_FAIL)
            for variant in self._variants[1:]
            for strict in (False, True)
        }
        return metric

    def _count(self, results: Sequence[tuple[Variant, Outcome]], cluster: str | None) -> None:
        for name, metric in self._metrics.items():
            scores: dict[Variant, list[float]] = defaultdict(list)
            errors: dict[Variant, int] = defaultdict(int)
            for variant, outcome in results:
                row = outcome.by_metric.get(name, {})
                if row.get("error") or outcome.result.get("error"):
                    errors[variant] += 1
                elif (score := score_of(row, outcome.result.get("expected"))) is not None:
                    scores[variant].append(score)
            metric.meet([score for own in scores.values() for score in own])
            worst = metric.scale.low if metric.higher_is_better else metric.scale.high
            for (variant, strict), sequence in metric.sequences.items():
                baseline, candidate = (
                    scores[side] + [worst] * errors[side] * strict
                    for side in (self._variants[0], variant)
                )
                if baseline and candidate:
                    sequence.add(fmean(candidate) - fmean(baseline), self._repeats > 1, cluster)


def score_of(row: Row, expected: object) -> float | None:
    """A metric's number, as a comparison reads it. A label counts if it passes or is expected."""
    if row.get("label") is None:
        return row.get("value")
    if row.get("passed") is not None:
        return float(row["passed"])
    return (
        None if expected is None else float(row["label"].strip() == str(to_text(expected)).strip())
    )


def clusters_of(cases: Sequence[Case]) -> list[str | None]:
    """Each case's session or `context`, where those are many enough to be a sample."""
    sessions = [session_in(c.metadata) or c.metadata.get(REPLAYED_SESSION) for c in cases]
    ways = [sessions, [to_text(case.context) for case in cases]]
    counted = sorted(((len(set(way) - {None}), place) for place, way in enumerate(ways)))
    usable = [ways[place] for count, place in counted if count >= FEWEST_CONTEXTS]
    return [next(filter(None, (way[i] for way in usable)), None) for i in range(len(cases))]
