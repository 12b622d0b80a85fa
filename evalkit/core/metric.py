"""What an evaluator says about one row."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

# The declared kind picks the statistical method; the observed values never do.
Kind = Literal["pass_fail", "bounded", "unbounded", "label"]
RATINGS = ("unacceptable", "poor", "average", "good", "exceptional")


@dataclass(frozen=True)
class Metric:
    """One measurement of one row. What is left out comes from the evaluator's options.

    Attributes:
        value: A bool (pass or fail), a number, a label, or None where it does not apply.
        name: The column's name; by default the evaluator's.
        passed: Whether the value is good enough.
        rating: One of unacceptable, poor, average, good and exceptional.
        reason: Why, in words.
        scale: The lowest and highest possible value.
        higher_is_better: The direction in which verdicts are read.
    """

    value: bool | float | str | None
    _: KW_ONLY
    name: str | None = None
    passed: bool | None = None
    rating: str | None = None
    reason: str | None = None
    scale: tuple[float, float] | None = None
    higher_is_better: bool | None = None


@dataclass(frozen=True)
class Definition:
    """How a stored metric was measured. Values with unlike definitions are never pooled."""

    metric: str
    kind: Kind
    scale_low: float | None = None
    scale_high: float | None = None
    higher_is_better: bool = True
    evaluator: str | None = None  # None where unknown, as for imported scores.
