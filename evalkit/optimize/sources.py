"""Where candidates come from: what a source is given, and the two that need no proposer."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evalkit.core.case import Case
from evalkit.core.errors import EvalkitError
from evalkit.core.values import plain
from evalkit.evaluators.structure import unfenced
from evalkit.evaluators.text import as_text, listed
from evalkit.optimize.ledger import Candidate, Trial

_FIRST_EXAMPLES, _MOST_EXAMPLES = 4, 8


class UnusableProposalError(EvalkitError):
    """This proposal cannot be tried. The next may be."""


@dataclass(frozen=True)
class Attempt:
    """How a candidate did on a training case."""

    case: Case
    trial: Trial
    score: float


@dataclass(frozen=True)
class Brief:
    """All that a source is told. It holds training cases and no others.

    Attributes:
        number: Of the proposal, from 0.
        parent: The candidate to improve.
        failures: A few cases that it got wrong, the worst first.
        successes: The cases that it is known to get right.
        tried: What else has been proposed for this parent, in words.
        rng: Seeded for this proposal.
    """

    number: int
    parent: Candidate
    failures: Sequence[Attempt]
    successes: Sequence[Attempt]
    tried: Sequence[str]
    rng: random.Random


@dataclass(frozen=True)
class Source:
    """A way to make a candidate from its parent.

    Attributes:
        name: What the record calls it.
        propose: Returns a candidate, or raises UnusableProposalError.
        patience: After so many proposals in a row that bring nothing new, it has run dry.
        failures: How many it wants to see. Finding each takes runs.
    """

    name: str
    propose: Callable[[Brief], Candidate]
    patience: int
    failures: int = 3


def model_source(labels: Sequence[str]) -> Source:
    """Puts the parent's prompt on each of the other models."""

    def propose(brief: Brief) -> Candidate:
        others = [label for label in labels if label != brief.parent.model]
        rationales = {label: f"Run the same prompt on {label}." for label in others}
        untried = [label for label in others if rationales[label] not in brief.tried]
        label = untried[0] if untried else others[brief.number % len(others)]
        return replace(brief.parent, model=label, rationale=rationales[label])

    return Source("model", propose, patience=len(labels), failures=0)


def example_source() -> Source:
    """Adds, swaps and drops few-shot examples, which are solved training cases."""
    return Source("examples", _propose_examples, patience=20, failures=1)


def _propose_examples(brief: Brief) -> Candidate:
    prompt, rng = brief.parent.prompt, brief.rng
    examples = list(prompt.examples)
    # Cases that the parent fails have the most to teach, so they come first.
    attempts = [
        *rng.sample(brief.failures, len(brief.failures)),
        *rng.sample(brief.successes, len(brief.successes)),
    ]
    solved = ((a.case.scenario, as_example(a, prompt.variables)) for a in attempts)
    offered = {name: example for name, example in solved if example and example not in examples}
    move = rng.choice(["add", "add", "swap", "swap", "drop"]) if len(examples) > 1 else "add"
    steps = []
    if examples and (move != "add" or len(examples) >= _MOST_EXAMPLES):
        place = rng.randrange(len(examples))
        del examples[place]
        steps.append(f"Drop example {place + 1}.")
    if move != "drop":
        if not offered:
            raise UnusableProposalError(
                "No training case can be an example: none has `expected`, or was answered well."
            )
        names = list(offered)[:1] if examples else _varied(offered)
        for name in names:
            examples.insert(rng.randint(0, len(examples)), offered[name])
        steps.append(f"Add {', '.join(names)}.")
    return replace(
        brief.parent, prompt=prompt.replace(examples=examples), rationale=" ".join(steps)
    )


def as_example(attempt: Attempt, variables: frozenset[str]) -> dict[str, Any] | None:
    """A case with its right answer: the model's own if that scored in full, else `expected`."""
    case = attempt.case
    given_output = attempt.trial.details.get("output")
    output = plain(given_output) if attempt.score >= 1 else _answer(case.expected, given_output)
    if output is None or output == "":
        return None
    fields = {**case.metadata, "context": case.context, "goal": case.goal}
    used = {name: value for name, value in fields.items() if name in variables}
    given = {name: v for name, v in {"input": case.input, **used}.items() if v is not None}
    return dict(plain({**given, "output": output}))


def _answer(expected: Any, output: Any) -> Any:
    """What a right answer looks like. A list is a choice of them, unless the model wrote one."""
    answer = plain(expected)
    wrote_list = unfenced(as_text(output)).strip().startswith("[")
    match listed(answer) or answer:
        case [str() as first, *_] if not wrote_list:
            return first
        case float():
            return as_text(answer)
    return answer


def _varied(offered: dict[str, dict[str, Any]]) -> list[str]:
    """A first few examples. Their answers differ, since a small model copies a lone answer."""
    seen: list[Any] = []
    turn = {}
    for name, example in offered.items():
        turn[name] = seen.count(example["output"])
        seen.append(example["output"])
    return sorted(offered, key=turn.__getitem__)[:_FIRST_EXAMPLES]
