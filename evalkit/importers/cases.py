"""Cases from a list of dicts, a DataFrame or a file."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from evalkit.core.case import Case
from evalkit.core.credentials import name_is_credential, without_credentials
from evalkit.core.errors import InputError
from evalkit.core.interrupts import interruptible
from evalkit.importers.convert import convert
from evalkit.importers.files import PathLike, check_gzip, find_files, is_gzip
from evalkit.importers.mapping import FIELDS, map_columns
from evalkit.importers.options import Columns, Options, Spelling, checked
from evalkit.importers.problems import Problems
from evalkit.importers.tables.any_file import read_table
from evalkit.importers.tables.table import Reading, Table, Work
from evalkit.importers.tables.typed import read_frame, with_named_index
from evalkit.store.encoding import decode
from evalkit.store.engine import connect

CaseSource = Iterable[Mapping[str, Any] | Case] | pd.DataFrame | PathLike

_API_KEY = re.compile("key|token|authorization|cookie|client.?secret|credentials", re.IGNORECASE)
_SETTINGS = re.compile("(headers|request|params|config|settings|url|error)$", re.IGNORECASE)


@interruptible
def read_cases(
    source: CaseSource, *, columns: Columns | None = None, **spelling: Unpack[Spelling]
) -> list[Case]:
    """Read cases, in the order given. Whatever takes cases takes the list that this returns.

    A file's columns are matched as an import's are, so `Question` is the input. The fields of a
    list or a DataFrame are taken as they are named, unless `columns` is given.

    Args:
        source: A list of dicts, a DataFrame, or a path, glob or folder.
        columns: For a field of a case, the source's column or SQL over its columns.
        **spelling: `encoding`, `delimiter` or `sheet`, where a file leaves it open.

    Raises:
        InputError: If there are none, one is not a dict, or a name is used twice.
    """
    options = Options(columns=columns or {}, **checked(spelling))
    records: Iterable[Any]
    if isinstance(source, str | os.PathLike):
        records = [record for path in find_files(source) for record in _mapped(path, options)]
    elif isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            f"Cases must be a list of dicts, a DataFrame or a file, not {type(source).__name__}."
        )
    elif columns:
        rows: Any = source
        records = _mapped(pd.DataFrame(rows, dtype=object), options)
    elif isinstance(source, pd.DataFrame):
        records = with_named_index(source).to_dict("records")
    else:
        records = source
    cases = [_case(record, number) for number, record in enumerate(records, 1)]
    if not cases:
        raise InputError("There are no cases. Give at least one, such as {'input': 'Hello'}.")
    _refuse_repeated_names(cases)
    return cases


def _mapped(source: Path | pd.DataFrame, options: Options) -> list[dict[str, Any]]:
    name = str(source) if isinstance(source, Path) else "The DataFrame"
    with tempfile.TemporaryDirectory() as folder, connect() as db:
        work = Work(db, Path(folder), options, Problems(skip=None))
        with work.naming(name):
            rows = convert(work, map_columns(work, _table(work, source), "cases"))
            fields = ", ".join(FIELDS["cases"])
            records = decode(db.sql(f"SELECT {fields}, json_fields FROM ({rows})").to_arrow_table())
    return [record | {"metadata": _without_api_keys(record["metadata"])} for record in records]


def _without_api_keys(fields: dict[str, Any] | None) -> dict[str, Any] | None:
    """A file's spare columns, less the API keys that a file of logs brings along.

    The rest are the case's own values, which may well include a password.
    """
    return fields and {
        name: without_credentials(value) if _SETTINGS.search(name) else value
        for name, value in fields.items()
        if not (_API_KEY.search(name) and name_is_credential(name) == "surely")
    }


def _table(work: Work, source: Path | pd.DataFrame) -> Table:
    if isinstance(source, pd.DataFrame):
        return read_frame(work, source, placed=True)
    if is_gzip(source):
        check_gzip(source)
    return read_table(work, source, Reading.PLACED)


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
