"""From estimates to verdicts, allowing for how many questions were asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from evalkit.stats.estimate import ALPHA, Estimate

Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Decision:
    """A difference with its interval, p-value and verdict, which always agree."""

    diff: float | None
    low: float | None
    high: float | None
    p: float | None
    verdict: Verdict


def decide(estimate: Estimate, higher_is_better: bool = True, alpha: float = ALPHA) -> Decision:
    """The verdict on one difference: clear when its interval leaves out zero."""
    return _decision(estimate, higher_is_better, alpha, estimate.p)


def decide_together(
    estimates: Sequence[Estimate], higher_is_better: Sequence[bool], unseen: int = 0
) -> tuple[list[Decision], float]:
    """Verdicts whose chance of holding any false alarm is 5%, by Holm's method.

    Args:
        estimates: The differences.
        higher_is_better: The direction of each.
        unseen: How many more differences these were chosen from.

    Returns:
        The decisions, with adjusted p-values, and the error rate at which each interval is drawn:
        that of Holm's last step, at which exactly the rejected differences leave out zero.
    """
    adjusted = holm([estimate.p for estimate in estimates], unseen)
    alpha = ALPHA / max(1, unseen + sum(p is not None and p >= ALPHA for p in adjusted))
    rows = zip(estimates, higher_is_better, adjusted, strict=True)
    return [_decision(estimate, higher, alpha, p) for estimate, higher, p in rows], alpha


def holm(p_values: Sequence[float | None], unseen: int = 0) -> list[float | None]:
    """Holm's adjusted p-values. A None stays None and does not count as a test."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(tested):
        highest = max(highest, min(1.0, (len(tested) + unseen - rank) * p))
        adjusted[index] = highest
    return adjusted


def _decision(
    estimate: Estimate, higher_is_better: bool, alpha: float, p: float | None
) -> Decision:
    gain = estimate.sign(alpha) * (1 if higher_is_better else -1)
    verdict: Verdict = "better" if gain > 0 else "worse" if gain < 0 else "unclear"
    low, high = estimate.interval(alpha)
    return Decision(estimate.value, low, high, p, verdict)
