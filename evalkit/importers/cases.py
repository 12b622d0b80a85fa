"""Cases from a list of dicts, a DataFrame or a file."""

import ast
import dataclasses
import functools
import itertools
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa

from evalkit.core.case import CONTENT_FIELDS, Case
from evalkit.core.credentials import name_is_credential, without_credentials
from evalkit.core.errors import InputError, warn
from evalkit.core.files import File
from evalkit.core.interrupts import interruptible
from evalkit.core.message import Message, ToolCall, ToolResult, read_messages, to_chat
from evalkit.core.thoughts import without_thoughts
from evalkit.core.values import plain, to_text
from evalkit.importers.cells import SourceTable, SqlValue, unpadded
from evalkit.importers.context import (
    Columns,
    ImportContext,
    ImportOptions,
    Problems,
    Reading,
    Spelling,
    checked,
)
from evalkit.importers.convert import convert
from evalkit.importers.files import PathLike, check_gzip, find_files, is_gzip
from evalkit.importers.formats import export
from evalkit.importers.frames import ArrowFrame, as_dataframe, with_named_index
from evalkit.importers.mapping import ASSERTION_NOTE, FIELDS, map_columns, without_padding
from evalkit.importers.tables import read_table, use_placed_table
from evalkit.store.encoding import decode
from evalkit.store.engine import bounded_database, connect
from evalkit.store.schema import JSON

CaseSource = Iterable[Mapping[str, Any] | Case] | pd.DataFrame | ArrowFrame | PathLike

_PART_KEYS = ("image_url", "file", "file_data")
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

    >>> cases = ek.read_cases("questions.csv", columns={"expected": "gold"})

    Args:
        source: A list of dicts, a DataFrame of pandas, polars, Arrow or DuckDB, or a path, glob
            or folder.
        columns: For a field of a case, the source's column or SQL over its columns.
        **spelling: `encoding`, `delimiter` or `sheet`, where a file leaves it open.

    Raises:
        InputError: If there are none, one is not a dict, or a name is used twice.
    """
    cases = cases_in(source, columns=columns, **spelling)
    _refuse_repeated_names(cases)
    return cases


def cases_in(
    source: CaseSource, *, columns: Columns | None = None, **spelling: Unpack[Spelling]
) -> list[Case]:
    """What `read_cases` gives, even if names repeat."""
    options = ImportOptions(columns=columns or {}, **checked(spelling))
    source = as_dataframe(source)
    records: Iterable[Any]
    if isinstance(source, str | os.PathLike):
        records = [
            _with_files(row) for path in find_files(source) for row in _mapped(path, options)
        ]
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
    if not (cases := as_cases(records)):
        raise InputError("There are no cases. Give at least one, such as {'input': 'Hello'}.")
    return cases


def as_cases(records: Iterable[Any]) -> list[Case]:
    """A case for each dict."""
    overruled: list[str] = []
    cases = [_case(record, number, overruled) for number, record in enumerate(records, 1)]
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
                cell = unpadded(SqlValue("value", str(values.types[0])))
                texts = values.select(cell.sql).to_arrow_table()[0].to_pylist()
            if cell.type == JSON:
                for record, text in zip(records, texts, strict=True):
                    record[name] = text and json.loads(text)
    return records


def _mapped(source: Path | pd.DataFrame, options: ImportOptions) -> list[dict[str, Any]]:
    name = str(source) if isinstance(source, Path) else "The DataFrame"
    if isinstance(source, Path) and is_gzip(source):
        check_gzip(source)
    with tempfile.TemporaryDirectory() as folder, bounded_database(Path(folder)) as db:
        ctx = ImportContext(db, Path(folder), options, Problems(skip=None))
        with ctx.naming(name):
            table = export.with_types(read_table(ctx, [source], Reading.PLACED))
            records = use_placed_table(ctx, table, functools.partial(_converted, ctx))
    if ASSERTION_NOTE in ctx.problems.notes:
        warn(f"{name}: {ASSERTION_NOTE}")
    return [record | {"metadata": _without_api_keys(record["metadata"])} for record in records]


def _with_files(value: Any) -> Any:
    """A value from a file of cases, with a `File` for each data URL.

    A part of a chat message stays as it is, so that a target can still hand it to an SDK.
    """
    if isinstance(value, dict):
        is_part = not value.keys().isdisjoint(_PART_KEYS) and "type" in value
        return value if is_part else {key: _with_files(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_files, value))
    is_url = isinstance(value, str) and value.startswith("data:")
    return (File.of(value) or value) if is_url else value


def _without_api_keys(fields: dict[str, Any] | None) -> dict[str, Any] | None:
    """A file's spare columns, less the API keys that a file of logs brings along.

    The rest are the case's own values, which may well include a password.
    """
    return fields and {
        name: without_credentials(value) if _SETTINGS.search(name) else value
        for name, value in fields.items()
        if not (_API_KEY.search(name) and name_is_credential(name) == "surely")
    }


def _converted(ctx: ImportContext, table: SourceTable) -> list[dict[str, Any]]:
    mapping = map_columns(ctx, table, "cases")
    rows = convert(ctx, without_padding(mapping) or mapping)
    fields = ", ".join(FIELDS["cases"])
    return decode(ctx.db.sql(f"SELECT {fields}, json_fields FROM ({rows})").to_arrow_table())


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
        names = _TURN_FIELDS[: None if case.expected is None else -1]
        held = next((own.pop(name) for name in names if name in own), None)
    if (found := find_conversation(held)) is None:
        if (turn := unreadable_turn(held)) is not None:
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
        text, calls = answer_of(reply)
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


# The conversations among cases. The assistant's last turn is the answer, and is never sent

# The fields that hold the turns in fine-tuning files and in requests.
_TURN_FIELDS = ("messages", "conversations", "contents", "conversation")
_SYSTEM_FIELDS = ("system", "systemInstruction", "system_instruction")
_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_EXCHANGES = ({"human", "assistant"}, {"user", "assistant"})  # A question and its answer in one.
_MAY_BE_TURNS = re.compile(
    r"""\s*[\[{(].*?["'](role|from|type|parts|speaker|author|sender|human|user)["']""", re.S
)


class FoundConversation(NamedTuple):
    """A conversation that was found in a value.

    Attributes:
        turns: As chat messages. Those that came in that form are kept as they were given.
        converted: Whether it came in another form.
        beside: The other entries of a dict that wrapped it.
    """

    turns: list[Any]
    converted: bool
    beside: Mapping[str, Any]

    def with_system(self, fields: Mapping[str, Any]) -> "FoundConversation":
        """With the instructions that some formats keep beside the turns, if it has none."""
        given = next((fields[name] for name in _SYSTEM_FIELDS if name in fields), None)
        if not to_text(given) or read_messages(self.turns[:1])[0].is_system:
            return self
        given = (isinstance(given, str) and _parsed(given)) or given
        content = given.get("parts") if isinstance(given, Mapping) else given
        system = to_chat(read_messages([{"role": "system", "content": content}]))
        return self._replace(turns=[*system, *self.turns])

    def split(self) -> tuple[list[Any], list[Message]]:
        """The turns that ask, and those of the assistant with which it ends."""
        asked = len(self.turns)
        while asked and read_messages([self.turns[asked - 1]])[0].role == "assistant":
            asked -= 1
        # A lone greeting answers nothing.
        return (
            (self.turns[:asked], read_messages(self.turns[asked:])) if asked else (self.turns, [])
        )

    @property
    def is_marked_as_prefill(self) -> bool:
        """Whether its last turn is one to go on from, as DeepSeek, Mistral and Kimi mark it."""
        last = self.turns[-1]
        return isinstance(last, Mapping) and True in (last.get("prefix"), last.get("partial"))


def find_conversation(value: Any) -> FoundConversation | None:
    """The conversation in a value of any usual shape: also wrapped, or as JSON text."""
    turns, beside = _unwrapped(value)
    if not (messages := read_messages(turns)):
        return None
    if all(map(_is_chat_message, turns)):
        return FoundConversation(list(turns), not _is_same(turns, value), beside)
    if any(message.role == "user" and message.parts for message in messages):
        return FoundConversation(to_chat(_with_call_ids(messages), thoughts=False), True, beside)
    return None


def unreadable_turn(value: Any) -> Any:
    """Of a value that is no conversation only because of some turn, that turn. Else None."""
    turns = [turn for turn in _unwrapped(value)[0] if isinstance(turn, Mapping)]
    # Records of other things have roles and senders too, but nothing that an assistant says.
    said = [(turn, next(iter(read_messages([turn])), None)) for turn in turns]
    if any(message and message.role == "assistant" and message.text for _, message in said):
        return next((turn for turn, message in said if not (message and message.parts)), None)
    return None


def answer_of(reply: list[Message]) -> tuple[str | None, list[dict[str, Any]] | None]:
    """What the assistant's turns say last, without thoughts, and the tools that they call."""
    texts = [text for message in reply if (text := without_thoughts(message.text or "")).strip()]
    calls = [
        {"name": call.name, "arguments": call.parsed_arguments}
        for message in reply
        for call in message.tool_calls
    ]
    return texts[-1] if texts else None, calls or None


def _parsed(text: str) -> Any:
    if _MAY_BE_TURNS.match(text):
        # pandas writes a list to a CSV file as Python does.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text.strip())
    return None


def _unwrapped(value: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The list in a value that may be of turns, and the other entries of a dict around it."""
    beside = {}
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, Mapping):
        # Beside other entries, a `conversation` is more likely a thing to ask about.
        names = (
            _TURN_FIELDS[:-1]
            if len(value) > 1
            else (*_TURN_FIELDS, "turns", "chat", "chat_history", "dialog", "dialogue")
        )
        name = next((name for name in names if name in value), None)
        beside = {key: item for key, item in value.items() if name and key != name}
        value = value[name] if name else [value] if "role" in value else None
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":  # A list that was in Parquet.
        value = plain(value)
    if not isinstance(value, list | tuple):
        return [], beside
    if value and all(isinstance(each, Mapping) and each.keys() in _EXCHANGES for each in value):
        return [
            {"role": role, "content": each.get(role, each.get("human"))}
            for each in value
            for role in ("user", "assistant")
        ], beside
    if value and all(
        isinstance(each, list) and each and not isinstance(each[0], str) for each in value
    ):
        # One list within a list, or several with only questions, as in BFCL.
        turns = list(itertools.chain(*value))
        if len(value) == 1 or all(message.role != "assistant" for message in read_messages(turns)):
            return turns, beside
    return value, beside


def _is_chat_message(turn: Any) -> bool:
    fields = turn if isinstance(turn, Mapping) else plain(turn)
    return (
        isinstance(fields, Mapping)
        and fields.get("role") in _CHAT_ROLES
        and all(fields.get(other) is None for other in ("parts", "contents", "text", "message"))
    )


def _is_same(turns: Any, given: Any) -> bool:
    return turns is given or (isinstance(given, np.ndarray) and turns == plain(given))


def _with_call_ids(messages: list[Message]) -> Iterator[Message]:
    """ShareGPT and Gemini pair a tool's call and its result by order. The chat API needs ids."""
    numbers, unanswered = itertools.count(1), []
    for message in messages:
        parts = []
        for part in message.parts:
            ids = {}
            if isinstance(part, ToolCall) and part.id is None:
                ids["id"] = f"call_{next(numbers)}"
                unanswered.append(ids["id"])
            elif isinstance(part, ToolResult) and part.call_id is None and unanswered:
                ids["call_id"] = unanswered.pop(0)
            parts.append(dataclasses.replace(part, **ids) if ids else part)  # type: ignore[type-var]
        yield Message(message.role, tuple(parts))
