"""Asking a judge which of two answers is better, in both orders."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from evalkit.core.metric import Kind, Metric
from evalkit.core.thoughts import answer_only
from evalkit.evaluators.judge import Judge
from evalkit.evaluators.judged import Judged, check_criteria, material, together

# The share of a win that each of the judge's answers gives to the output that it saw first.
FIRST_WINS = {"A": 1.0, "B": 0.0, "tie": 0.5}
BACKGROUND = ("goal", "input", "context", "expected")

_HOW = """\
Two outputs, A and B, answer the same input. Choose the one that better meets these criteria: \
{criteria}
Neither their order nor their length is a merit. Choose "tie" only if neither is better."""


@dataclass(eq=False)
class Pairwise(Judged):
    """Which of two answers a judge prefers. It is asked twice, with the order swapped.

    Give it to `dataset.rank` to compare variants. As an evaluator it compares each row's output
    with another of its fields, and gives two metrics: `pairwise`, the share of the two verdicts
    that the output won, and `pairwise_position`, the place that the judge favoured whichever
    answer stood there ("first", "second" or "neither"). It passes from 0.5, but never when the
    judge picked the same place in both orders.

    Attributes:
        criteria: What makes one answer better.
        against: The field that holds the other answer. `to_cases()` fills in the default.
    """

    criteria: str = "It does exactly what was asked, and is correct and helpful."
    _: KW_ONLY
    against: str = "previous_output"

    adds_label = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_criteria(self.criteria)

    def inputs(self) -> dict[str, Any]:
        return dict.fromkeys(("judge", *BACKGROUND, "output", self.against))

    def needs(self) -> list[tuple[str, ...]]:
        return [(self.against,)]

    def metric_names(self) -> list[str]:
        return [self.name, f"{self.name}_position"]

    def kind(self) -> Kind | None:
        return None

    async def __call__(self, judge: Judge, **row: Any) -> dict[str, Metric]:
        ours, theirs = row.pop("output"), answer_only(row.pop(self.against))
        ahead, behind = await together(
            [self.ask(judge, row, ours, theirs), self.ask(judge, row, theirs, ours)]
        )
        first, second = FIRST_WINS[ahead.value], FIRST_WINS[behind.value]
        won, lean = (first + 1 - second) / 2, first + second - 1
        reason = f"With the output as A: {ahead.reason} With the output as B: {behind.reason}"
        # A judge that picks the same place in both orders has said nothing about the answers.
        by_position = abs(lean) == 1
        passed = not by_position and won >= (0.5 if self.threshold is None else self.threshold)
        position = "first" if lean > 0 else "second" if lean < 0 else "neither"
        metrics = Metric(won, passed=passed, reason=reason, scale=(0, 1)), Metric(position)
        return dict(zip(self.metric_names(), metrics, strict=True))

    async def ask(self, judge: Judge, row: Mapping[str, Any], first: Any, second: Any) -> Metric:
        """The verdict on two answers in one order, as one of the labels in `FIRST_WINS`."""
        if first == second:
            return Metric("tie", reason="The two answers are the same.")
        background = material({name: row.get(name) for name in BACKGROUND})
        if "expected" in background:
            background["expected"] = answer_only(background["expected"])
        verdict: Metric = await judge.score(
            _HOW.format(criteria=self.criteria),
            labels=list(FIRST_WINS),
            **background,
            output_A=first,
            output_B=second,
        )
        return verdict
