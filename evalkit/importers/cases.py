"""Cases from a list of dicts, a DataFrame or a file."""

import dataclasses
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import pyarrow as pa

from evalkit.core.case import CONTENT_FIELDS, Case
from evalkit.core.credentials import name_is_credential, without_credentials
from evalkit.core.errors import InputError, warn
from evalkit.core.interrupts import interruptible
from evalkit.core.values import to_text
from evalkit.importers import assertions, conversations
from evalkit.importers.convert import convert
from evalkit.importers.files import PathLike, check_gzip, find_files, is_gzip
from evalkit.importers.formats import export
from evalkit.importers.mapping import FIELDS, map_columns
from evalkit.importers.options import Columns, Options, Spelling, checked
from evalkit.importers.padding import unpadded, without_padding
from evalkit.importers.problems import Problems
from evalkit.importers.tables.any_file import read_table
from evalkit.importers.tables.table import Cell, Reading, Table, Work
from evalkit.importers.tables.typed import read_frame, with_named_index
from evalkit.store.encoding import decode
from evalkit.store.engine import connect
from evalkit.store.schema import JSON

CaseSource = Iterable[Mapping[str, Any] | Case] | pd.DataFrame | PathLike

_API_KEY = re.compile("key|token|authorization|cookie|client.?secret|credentials", re.IGNORECASE)
_SETTINGS = re.compile("(headers|request|params|config|settings|url|error)$", re.IGNORECASE)


@interruptible
def read_cases(
    source: CaseSource, *, columns: Columns | None = None, **spelling: Unpack[Spelling]
) -> list[Case]:
    """Read cases, in the order given. Whatever takes cases takes the list that this returns.

    A file's columns are matched as an import's are, so `Question` is the input. The fields of a
    list or a DataFrame are taken as they are named, unless `columns` is given. A conversation
    becomes chat messages, and if it ends with the assistant's turn, that turn becomes `expected`.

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
        records = _records(source)
    else:
        records = source
    overruled: list[str] = []
    cases = [_case(record, number, overruled) for number, record in enumerate(records, 1)]
    if not cases:
        raise InputError("There are no cases. Give at least one, such as {'input': 'Hello'}.")
    _refuse_repeated_names(cases)
    if overruled:
        warn(
            f"The conversation of {len(overruled):,} of the cases, such as {overruled[0]!r}, ends "
            "with the assistant's turn, yet the case has another `expected`. That turn is not "
            "sent. To send it, give the case the field prefill=True."
        )
    return cases


def _records(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    records = with_named_index(frame).to_dict("records")
    for name, column in frame.items():
        if isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_nested(
            column.dtype.pyarrow_dtype
        ):
            with connect() as db:
                values = db.from_arrow(pa.table({"value": pa.array(column)}))
                cell = unpadded(Cell("value", str(values.types[0])))
                texts = values.select(cell.sql).to_arrow_table()[0].to_pylist()
            if cell.type == JSON:
                for record, text in zip(records, texts, strict=True):
                    record[name] = text and json.loads(text)
    return records


def _mapped(source: Path | pd.DataFrame, options: Options) -> list[dict[str, Any]]:
    name = str(source) if isinstance(source, Path) else "The DataFrame"
    with tempfile.TemporaryDirectory() as folder, connect() as db:
        work = Work(db, Path(folder), options, Problems(skip=None))
        with work.naming(name):
            mapping = map_columns(work, export.with_types(_table(work, source)), "cases")
            rows = convert(work, without_padding(mapping) or mapping)
            fields = ", ".join(FIELDS["cases"])
            records = decode(db.sql(f"SELECT {fields}, json_fields FROM ({rows})").to_arrow_table())
    if assertions.NOTE in work.problems.notes:
        warn(f"{name}: {assertions.NOTE}")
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


def _case(record: object, number: int, overruled: list[str]) -> Case:
    if isinstance(record, Case):
        return record
    if not isinstance(record, Mapping):
        raise InputError(
            f"Case {number} is {record!r:.80}, not a dict. Write it as {{'input': ...}}."
        )
    case = Case.of(record)
    if changes := _read_conversation(case, overruled):
        fields = {name: getattr(case, name) for name in (*CONTENT_FIELDS, "tags", "metadata")}
        fields |= {"scenario": record.get("scenario"), **changes}
        # The flag is stored, so that results give it back, but it is no part of the version.
        is_prefill = fields.pop("prefill", False)
        case = Case.of(fields)
        if is_prefill:
            case = dataclasses.replace(case, metadata=case.metadata | {"prefill": True})
    return case


def _read_conversation(case: Case, overruled: list[str]) -> dict[str, Any]:
    """The fields that change if the case has a conversation. `overruled` may gain its name."""
    own = dict(case.metadata)
    held = case.input
    if held is None:
        # With an answer of its own, a `conversation` is more likely a thing to ask about.
        names = conversations.FIELDS[: None if case.expected is None else -1]
        held = next((own.pop(name) for name in names if name in own), None)
    if (found := conversations.find_conversation(held)) is None:
        if (turn := conversations.unreadable_turn(held)) is not None:
            raise InputError(
                f"The conversation of case {case.scenario!r} has a turn that cannot be read: "
                f"{turn!r:.120}. Write it as {{'role': 'user', 'content': ...}}."
            )
        return {}
    own = {**found.beside, **own}
    changes: dict[str, Any] = {}
    asked, reply = found.split()
    if reply and str(own.get("prefill")).lower() in ("true", "1", "1.0"):
        del own["prefill"]
        changes["prefill"] = True
    # A simulated user, who has a goal, goes on from the assistant's turn.
    elif reply and case.goal is None and not found.is_marked_as_prefill:
        found = found._replace(turns=asked, converted=True)
        text, calls = conversations.answer_of(reply)
        if text and (to_text(case.expected) or text).strip() != text.strip():
            overruled.append(case.scenario)
        for name, value in (("expected", text), ("expected_tool_calls", calls)):
            if getattr(case, name) is None:
                changes[name] = value
    if found.converted or case.input is None:
        changes["input"] = found.with_system(own).turns
    return changes and changes | {"metadata": own}


def _refuse_repeated_names(cases: list[Case]) -> None:
    name, uses = Counter(case.scenario for case in cases).most_common(1)[0]
    if uses > 1:
        first, second, *_ = (n for n, case in enumerate(cases, 1) if case.scenario == name)
        raise InputError(
            f"The name {name!r} is used twice, by cases {first} and {second}. Give each case its "
            "own `scenario`; cases without one are named from their content, so equal ones clash. "
            "To run a case several times, pass repeats=."
        )
