"""The one mechanism behind every judged metric, and its forms for your own criteria."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from evalkit.core.errors import InputError, suggest
from evalkit.core.message import new_tool_calls
from evalkit.core.metric import Kind, Metric
from evalkit.core.values import plain, to_text
from evalkit.evaluators.judge import Judge
from evalkit.evaluators.protocol import Evaluator, checked_scale, is_number
from evalkit.evaluators.text import as_text
from evalkit.evaluators.verdicts import Example, Question
from evalkit.models.model import Model

EVERYTHING = ("input", "messages", "context", "retrieved", "tool_calls", "output", "expected")


@dataclass(kw_only=True, eq=False)
class Judged(Evaluator):
    """Shows a judge some fields of the row and asks for a score by `criteria`.

    Attributes:
        judge: The model to ask, if not the judge of the whole evaluation.
    """

    judge: Model | str | None = None

    criteria = ""
    # The fields that the judge sees, of those that the row has, and those that it must have.
    shows: ClassVar[tuple[str, ...]] = ("input", "output")
    requires: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # Whether an empty answer gets the worst score without a call.
    fails_empty: ClassVar[bool] = False

    def inputs(self) -> dict[str, Any]:
        return dict.fromkeys(("judge", *self.shows))

    def needs(self) -> list[tuple[str, ...]]:
        return list(self.requires)

    def own_model(self) -> Model | str | None:
        return self.judge

    def metric_names(self) -> list[str]:
        return [self.name]

    def kind(self) -> Kind | None:
        return "bounded" if self.scale else "pass_fail"

    async def __call__(self, judge: Judge, **row: Any) -> Any:
        if self.fails_empty and not as_text(row["output"]).strip():
            worst = self.scale[not self.higher_is_better] if self.scale else False
            return Metric(worst, reason="The answer is empty.")
        return await judge.score(self.criteria, scale=self.scale, **material(row))


def material(row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields to show a judge: those with a value, each thing once, and always the answer."""
    shown = {name: value for name, value in row.items() if value is not None or name == "output"}
    if shown.get("messages"):
        turns = [turn for turn in shown["messages"] if isinstance(turn, Mapping)]
        if shown.get("input") in [turn.get("content") for turn in turns]:
            shown.pop("input", None)
        if new_tool_calls(turns, row.get("input")):
            shown.pop("tool_calls", None)
    return shown


async def together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Await calls side by side. If one fails the rest still end, so that what is paid is cached."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def check_criteria(criteria: Any) -> None:
    """Refuse criteria that say nothing."""
    if not isinstance(criteria, str) or not criteria.strip():
        raise InputError(f"Give the judge its criteria in plain words, not {criteria!r}.")


@dataclass(eq=False)
class Rubric(Judged):
    """Your own criteria in plain words, scored from 1 to 5 and passing from 4.

    Attributes:
        criteria: What a good answer is like.
        fields: The columns or case fields that the judge sees. By default, all that a row has of
            the input, conversation, context, retrieved documents, tool calls, output and expected.
        scale: Another scale, on which the best quarter passes; or None for pass or fail.
        examples: Scored rows for the judge to go by. Each is a dict of fields such as `input` and
            `output`, with its `score` and perhaps a `reason`. `Dataset.align` chooses some.
    """

    criteria: str
    _: KW_ONLY
    fields: Sequence[str] | None = None
    scale: tuple[float, float] | None = (1, 5)
    examples: Sequence[Mapping[str, Any]] = ()

    takes_scale = True

    def __post_init__(self) -> None:
        check_criteria(self.criteria)
        if self.scale is not None and self.threshold is None:
            low, high = checked_scale(self.scale)
            self.threshold = low + (high - low) * (0.75 if self.higher_is_better else 0.25)
        super().__post_init__()
        if not isinstance(self.examples, list | tuple):
            raise InputError(f"examples= takes a list of dicts, not {self.examples!r:.80}.")
        for example in self.examples:
            _example(example, self.scale)
        self.examples = tuple(map(dict, self.examples))

    def inputs(self) -> dict[str, Any]:
        return dict.fromkeys(("judge", *_listed(self.fields or EVERYTHING)))

    def needs(self) -> list[tuple[str, ...]]:
        return [(name,) for name in _listed(self.fields or ()) if name != "output"]

    async def __call__(self, judge: Judge, **row: Any) -> Any:
        if self.scale is None:
            how = "Score true if the criteria hold for the output, and false if they do not."
        else:
            how = "The more fully the criteria hold for the output, the higher the score."
        criteria = f"Criteria: {self.criteria}\n{how}"
        if not self.examples:
            return await judge.score(criteria, scale=self.scale, **material(row))
        examples = [_example(example, self.scale) for example in self.examples]
        return await judge._verdict(Question(criteria, material(row), self.scale, None, examples))


@dataclass(eq=False)
class Classify(Judged):
    """Has the judge choose one of your labels for each row.

    Attributes:
        labels: The labels, or a dict from each to its meaning.
        criteria: What the labels describe.
        passing: The labels that pass. Without it, rows neither pass nor fail.
        fields: The columns or case fields that the judge sees.
    """

    labels: Sequence[str] | Mapping[str, str] = ()
    _: KW_ONLY
    criteria: str = "Choose the label that best describes the output."
    passing: Sequence[str] | None = None
    fields: Sequence[str] = ("input", "output")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_criteria(self.criteria)
        names = _listed(self.labels)
        if len(set(names)) < 2 or not all(isinstance(name, str) and name.strip() for name in names):
            raise InputError(f"Classify needs two or more labels of text, not {self.labels!r}.")
        for label in _listed(self.passing or ()):
            if label not in names:
                raise InputError(f"{label!r} is not one of the labels. {suggest(label, names)}")

    def inputs(self) -> dict[str, Any]:
        return dict.fromkeys(("judge", *_listed(self.fields)))

    def needs(self) -> list[tuple[str, ...]]:
        return [(name,) for name in _listed(self.fields) if name not in ("input", "output")]

    def kind(self) -> Kind:
        return "label"

    async def __call__(self, judge: Judge, **row: Any) -> Any:
        meanings = self.labels.items() if isinstance(self.labels, Mapping) else ()
        criteria = "\n".join([self.criteria, *(f"{name}: {text}" for name, text in meanings)])
        verdict = await judge.score(criteria, labels=list(self.labels), **material(row))
        if self.passing is None:
            return verdict
        passed = verdict.value in _listed(self.passing)
        return replace(verdict, passed=passed, rating="exceptional" if passed else "unacceptable")


def _example(given: Any, scale: tuple[float, float] | None) -> Example:
    score: Any = plain(given.get("score")) if isinstance(given, Mapping) else None
    if scale is None:
        score, allowed = bool(score) if score in (0, 1) else None, "True or False"
    else:
        low, high = scale
        score = scale[score] if isinstance(score, bool) else score
        score = score if is_number(score) and low <= score <= high else None
        allowed = f"from {low:g} to {high:g}"
    if score is None or not given.keys() - {"score", "reason"}:
        raise InputError(
            "A Rubric's example is a dict of what the judge sees, such as `input` and "
            f"`output`, with a `score` that is {allowed}. This is not: {given!r:.80}"
        )
    shown = {name: value for name, value in given.items() if name not in ("score", "reason")}
    reason = to_text(plain(given.get("reason"))) or "This is the score that a person gave."
    return Example(shown, int(score) if scale and score % 1 == 0 else score, reason)


def _listed(names: Sequence[str] | Mapping[str, str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
