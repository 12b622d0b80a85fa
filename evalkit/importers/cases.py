"""Cases from a list of dicts, a DataFrame or a file."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from evalkit.core.case import Case
from evalkit.core.errors import InputError

CaseSource = Iterable[Mapping[str, Any] | Case] | pd.DataFrame | str | os.PathLike[str]


def read_cases(source: CaseSource) -> list[Case]:
    """Read cases, in the order given.

    Raises:
        InputError: If there are none, one is not a dict, or a name is used twice.
    """
    records: Iterable[Any]
    if isinstance(source, pd.DataFrame):
        records = source.to_dict("records")
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | str):
        records = source
    else:
        raise InputError(
            f"Cases must be a list of dicts, a DataFrame or a file, not {type(source).__name__}."
        )
    cases = [_case(record, number) for number, record in enumerate(records, 1)]
    if not cases:
        raise InputError("There are no cases. Give at least one, such as {'input': 'Hello'}.")
    _refuse_repeated_names(cases)
    return cases


def _case(record: object, number: int) -> Case:
    if isinstance(record, Case):
        return record
    if not isinstance(record, Mapping):
        raise InputError(
            f"Case {number} is {record!r:.80}, not a dict. Write it as {{'input': ...}}."
        )
    return Case.of(record)


def _refuse_repeated_names(cases: list[Case]) -> None:
    name, uses = Counter(case.scenario for case in cases).most_common(1)[0]
    if uses > 1:
        first, second, *_ = (n for n, case in enumerate(cases, 1) if case.scenario == name)
        raise InputError(
            f"The name {name!r} is used twice, by cases {first} and {second}. Give each case its "
            "own `scenario`; cases without one are named from their content, so equal ones clash. "
            "To run a case several times, pass repeats=."
        )
