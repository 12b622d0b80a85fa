"""Reading what an evaluator returned: splitting it into metrics, checking and grading each."""

import math
import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from evalkit.core.metric import RATINGS, Metric
from evalkit.evaluators.protocol import Evaluator, checked_scale
from evalkit.evaluators.replies import REASON_KEYS


class BadValueError(ValueError):
    """An evaluator returned something that cannot be a score."""


def split(returned: Any, name: str) -> dict[str, Metric]:
    """The metrics in a return value, by name."""
    if isinstance(returned, Mapping) and "score" in returned:
        rest = list(returned.keys() - {"score", "passed"})
        if len(rest) == 1 and rest[0] in REASON_KEYS:  # A judge's reply.
            passed = returned.get("passed")
            returned = Metric(returned["score"], passed=passed, reason=returned[rest[0]])
    if isinstance(returned, Mapping):
        return {str(key): _as_metric(item) for key, item in returned.items()}
    if not isinstance(returned, list | tuple | Iterator):
        metric = _as_metric(returned)
        return {metric.name or name: metric}
    items = list(returned)
    metrics = {item.name or name: item for item in items if isinstance(item, Metric)}
    if len(metrics) < len(items):
        raise BadValueError(
            "Several metrics need a name each: return a dict, or ek.Metric(value, name=...) "
            "for each. To give a reason, return ek.Metric(value, reason=...)."
        )
    return metrics


def graded(metric: Metric, name: str, evaluator: Evaluator) -> Metric:
    """The metric with its value checked, and all that it left out filled in from the options."""
    value = _plain_value(metric.value)
    scale = evaluator.scale if metric.scale is None else checked_scale(metric.scale)
    higher = metric.higher_is_better
    higher = bool(evaluator.higher_is_better if higher is None else higher)
    passed, rating = None, None
    if isinstance(value, str):
        if scale is not None or (evaluator.threshold is not None and not evaluator.adds_label):
            raise BadValueError(f"Expected a number, but got the text {value[:80]!r}.")
    elif value is not None:
        passed, rating = grade(value, scale, evaluator.threshold, higher)
    if metric.rating is not None and metric.rating not in RATINGS:
        raise BadValueError(f"A rating is one of {', '.join(RATINGS)}, not {metric.rating!r}.")
    if metric.passed is not None:
        if metric.passed not in (True, False):
            raise BadValueError(f"`passed` is True or False, not {metric.passed!r}.")
        passed = bool(metric.passed)
        value = passed == higher if value is None and scale is None else value
    reason = evaluator.fault if metric.reason is None and value is False else metric.reason
    return Metric(
        value,
        name=name,
        passed=passed,
        rating=metric.rating or rating,
        reason=None if reason is None else str(reason),
        scale=scale,
        higher_is_better=higher,
    )


def grade(
    value: float, scale: tuple[float, float] | None, threshold: float | None, higher_is_better: bool
) -> tuple[bool | None, str | None]:
    """Whether a number or a bool passes, and its rating, as far as the options can tell."""
    if not math.isfinite(value):
        raise BadValueError(f"{value} is not a score. Return None where there is none.")
    if scale is not None and not scale[0] <= value <= scale[1]:
        raise BadValueError(f"{value!r} is outside the scale {scale[0]:g} to {scale[1]:g}.")
    passed = None
    if threshold is not None:
        passed = bool(value >= threshold if higher_is_better else value <= threshold)
    if scale is None and isinstance(value, bool):
        scale, passed = (0, 1), value == higher_is_better if passed is None else passed
    return passed, scale and _rating(value, scale, higher_is_better)


def reinterpreted(original: Metric, changed: Any, evaluator: Evaluator) -> Metric:
    """What `interpret` made of a graded metric. What it left out is kept, or graded again."""
    if changed is None:
        return original
    if not isinstance(changed, Metric):
        raise BadValueError(f"`interpret` must return an ek.Metric or None, not {changed!r}.")
    kept = {
        field: getattr(original, field)
        for field in ("reason", "scale", "higher_is_better")
        if getattr(changed, field) is None
    }
    if changed.value == original.value:
        kept |= {
            f: getattr(original, f) for f in ("passed", "rating") if getattr(changed, f) is None
        }
    if isinstance(changed.value, bool | str) and type(changed.value) is not type(original.value):
        # A score turned into a verdict or a label has left its scale and threshold behind.
        evaluator, kept = Evaluator(), {"reason": changed.reason or original.reason}
    return graded(replace(changed, **kept), changed.name or str(original.name), evaluator)


def _as_metric(value: Any) -> Metric:
    return value if isinstance(value, Metric) else Metric(value)


def _plain_value(value: Any) -> bool | float | str | None:
    if value is None or type(value) in (bool, float, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, str):  # Such as a member of an enum.
        return str(getattr(value, "value", value))
    if not isinstance(value, float | int | Decimal | numbers.Real):
        hint = " For pass or fail, wrap it in bool()." if isinstance(value, re.Match) else ""
        raise BadValueError(
            f"A value is a bool, a number, a label or None, not {type(value).__name__}.{hint}"
        )
    return float(value)


def _rating(value: float, scale: tuple[float, float], higher_is_better: bool) -> str:
    """The fifth of the scale that a value is in; a value on a border gets the worse one."""
    low, high = scale
    share = (value - low if higher_is_better else high - value) / (high - low)
    return RATINGS[max(math.ceil(round(share * 5, 9)) - 1, 0)]
