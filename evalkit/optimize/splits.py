"""Which cases teach the proposer, which choose the winner, and which measure its gain."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

from evalkit.core.case import Case
from evalkit.core.errors import InputError
from evalkit.core.values import to_text

# A case's place from 0 to 1 decides its set, so that adding cases moves no other.
_TEST_BELOW = 0.3
_VALIDATION_BELOW = 0.75
_VALIDATION_BELOW_WITH_OWN_TEST = 0.6
# Of `max_calls`, the most that a test which is split off may take, and one round of validation.
_TEST_SHARE = 1 / 3
_VALIDATION_SHARE = 1 / 5
FEWEST_SEARCH_RUNS = 12


@dataclass(frozen=True)
class Splits:
    """The three sets, each in an order that does not depend on how the cases were listed.

    Without a holdout, `validation` holds training cases and `test` is empty.
    """

    train: Sequence[Case]
    validation: Sequence[Case]
    test: Sequence[Case]

    def cut(self, validation: int, test: int) -> "Splits":
        """The same sets, with only so many validation and test cases."""
        return Splits(self.train, self.validation[:validation], self.test[:test])


def split(
    train: Sequence[Case],
    validation: Sequence[Case] | None = None,
    test: Sequence[Case] | None = None,
    holdout: bool = True,
) -> Splits:
    """Split off from `train` the sets that are not given.

    Raises:
        InputError: If the given sets overlap, or a set would be empty.
    """
    if not holdout:
        if validation is not None or test is not None:
            raise InputError("holdout=False uses `train` alone. Leave out validation= and test=.")
        return Splits(_shuffled(train), _shuffled(train), [])
    _refuse_overlap({"train": train, "validation": validation or [], "test": test or []})
    sets = {"train": [], "validation": list(validation or []), "test": list(test or [])}
    validation_below = _VALIDATION_BELOW if test is None else _VALIDATION_BELOW_WITH_OWN_TEST
    for case in train:
        place = _place(question(case), "set")
        if test is None and place < _TEST_BELOW:
            sets["test"].append(case)
        elif validation is None and place < validation_below:
            sets["validation"].append(case)
        else:
            sets["train"].append(case)
    if empty := [name for name, cases in sets.items() if not cases]:
        inputs = len({question(case) for case in train})
        raise InputError(
            f"Too few cases: with {inputs:,} distinct inputs, none is left for {empty[0]}, and no "
            "gain could be proved. Add cases, or pass holdout=False to search without proof."
        )
    return Splits(*map(_shuffled, sets.values()))


def fit(splits: Splits, max_calls: int, whole_test: bool) -> Splits:
    """As much of the sets as `max_calls` can put to use.

    Args:
        splits: All the cases.
        max_calls: The runs that the search and the test have between them.
        whole_test: Whether the user chose the test cases, which are then all run.

    Raises:
        InputError: If the test would leave nothing to search with.
    """
    test = len(splits.test)
    if not whole_test:
        test = min(test, max(1, int(max_calls * _TEST_SHARE / 2)))
    if max_calls - 2 * test < FEWEST_SEARCH_RUNS:
        raise InputError(
            f"max_calls={max_calls:,} leaves too little for a search, since {2 * test:,} runs are "
            f"set aside to test the baseline and the winner on {test:,} cases. Raise it to at "
            f"least {2 * test + 10 * FEWEST_SEARCH_RUNS:,}, or give fewer test cases."
        )
    return splits.cut(max(4, int((max_calls - 2 * test) * _VALIDATION_SHARE)), test)


def question(case: Case) -> str:
    """What a case asks, but for letter case, Unicode form and spacing. It decides the set."""
    asked = [case.input, case.goal]
    if asked == [None, None]:
        asked = [case.context, case.metadata]
    texts = (to_text(part, sort_keys=True) or "" for part in asked)
    return "\0".join(" ".join(normalize("NFKC", text).casefold().split()) for text in texts)


def is_held_out(case: Case) -> bool:
    """Whether a case falls to the test, where that is split off."""
    return _place(question(case), "set") < _TEST_BELOW


def _place(text: str, purpose: str) -> float:
    digest = hashlib.sha256(f"{purpose}:{text}".encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _shuffled(cases: Sequence[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: (_place(question(case), "order"), case.scenario))


def _refuse_overlap(sets: dict[str, Sequence[Case]]) -> None:
    for (name, cases), (other_name, others) in itertools.combinations(sets.items(), 2):
        if not others:
            continue
        asked = {question(case): case.scenario for case in cases}
        if shared := [case for case in others if question(case) in asked]:
            raise InputError(
                f"The {name} and {other_name} cases overlap, which would overstate the gain: "
                f"{len(shared):,} of the {other_name} cases have an input that is in {name} too, "
                f"such as {shared[0].scenario!r}. Remove them from one set, leave out "
                f"{other_name}= to have it split off, or pass holdout=False to do without proof."
            )
        if names := {case.scenario for case in cases} & {case.scenario for case in others}:
            raise InputError(
                f"The name {min(names)!r} is used twice, in the {name} and {other_name} cases. "
                "Give each case its own `scenario`."
            )
