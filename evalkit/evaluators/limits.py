"""Length, time, money and feedback: limits on each row, and what an evaluation reports."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from evalkit.core.errors import InputError
from evalkit.evaluators.protocol import Check, Evaluator, check_choice, is_number
from evalkit.evaluators.text import as_text


@dataclass(eq=False)
class _Limit(Check):
    limit: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_number(self.limit) or self.limit < 0:
            raise InputError(f"{self.name!r} needs a limit of 0 or more, not {self.limit!r}.")
        self.limit = float(self.limit)


@dataclass(eq=False)
class MaxLength(_Limit):
    """Whether the output has at most `limit` characters, or words with `unit="words"`."""

    _: KW_ONLY
    unit: Literal["characters", "words"] = "characters"

    fault = "The output is too long."

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("unit", self.unit, ("characters", "words"))

    def __call__(self, output: Any) -> bool:
        text = as_text(output)
        return len(text.split() if self.unit == "words" else text) <= self.limit


class MaxDuration(_Limit):
    """Whether the call took at most `limit` milliseconds."""

    fault = "The call took too long."

    def __call__(self, duration_ms: float) -> bool:
        return duration_ms <= self.limit


class MaxCost(_Limit):
    """Whether the call cost at most `limit` US dollars."""

    fault = "The call cost too much."

    def __call__(self, cost: float) -> bool:
        return cost <= self.limit


@dataclass(kw_only=True, eq=False)
class Cost(Evaluator):
    """Has an evaluation report `cost`. It stores nothing per row."""

    higher_is_better: bool = False

    reports = "cost"


@dataclass(kw_only=True, eq=False)
class Speed(Evaluator):
    """Has an evaluation report `duration_ms`, with percentiles. It stores nothing per row."""

    higher_is_better: bool = False

    reports = "duration_ms"


class HumanFeedback(Evaluator):
    """Has an evaluation report `thumbs_up`, from 0 to 1. It stores nothing per row."""

    reports = "thumbs_up"
