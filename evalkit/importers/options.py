"""What the user can say about an import, and the limits on what it reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from evalkit.core.errors import InputError, suggest
from evalkit.models.prices import Price, check_prices

MAX_ROW_BYTES = 64 << 20
MAX_DOCUMENT_BYTES = 1 << 30  # What is read into memory whole: a JSON document, a ZIP entry.
MAX_NESTING = 200
MAX_COLUMNS = 2000
# A packed file may unpack to this many times its size, or to the floor if that is more.
MAX_UNPACK_RATIO, UNPACK_FLOOR_BYTES = 500, 256 << 20

_PANDAS_NAMES = {"sep": "delimiter", "sheet_name": "sheet", "dayfirst": "day_first"}

Columns = Mapping[str, str | None]
Metrics = str | Sequence[str] | Mapping[str, Mapping[str, Any]]


class Spelling(TypedDict, total=False):
    """The keyword arguments that settle what a file leaves open.

    Attributes:
        encoding: The text's encoding, if it is not UTF-8, such as "cp1252".
        delimiter: What separates the fields of a text table.
        decimal: The decimal mark, "." or ",".
        day_first: Whether 01/02/2026 is the first of February.
        sheet: The name of the workbook's sheet to read.
    """

    encoding: str | None
    delimiter: str | None
    decimal: str | None
    day_first: bool | None
    sheet: str | None


@dataclass(frozen=True)
class Options:
    """The arguments of one import."""

    columns: Columns = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    metrics: Metrics = ()
    prices: Mapping[str, Price] | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.metrics, str):
            object.__setattr__(self, "metrics", [self.metrics])
        elif isinstance(self.metrics, Iterable) and not isinstance(self.metrics, Mapping):
            object.__setattr__(self, "metrics", list(self.metrics))  # Such as a frame's columns.
        if not isinstance(self.columns, Mapping) or not all(
            isinstance(theirs, str | None) for theirs in self.columns.values()
        ):
            raise InputError(
                "columns= maps each of our columns to a column of the file or to SQL, as in "
                "{'tokens_in': 'Prompt Tokens'}. Constants go in defaults=."
            )
        if not isinstance(self.defaults, Mapping):
            raise InputError("defaults= maps our columns to values, as in {'provider': 'acme'}.")
        check_prices(self.prices)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal= is '.' or ',', not {self.decimal!r}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"delimiter= is one character, such as ';', not {self.delimiter!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"There is no encoding {self.encoding!r}. Usual ones are 'cp1252' and 'utf-16'."
            ) from None


def checked(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keyword arguments for `Options`, refused if one is unknown."""
    known = [option.name for option in fields(Options)]
    for name in arguments:
        if name not in known:
            ours = _PANDAS_NAMES.get(name)
            hint = f"Pass {ours}= instead." if ours else suggest(name, known)
            raise InputError(f"There is no argument {name}=. {hint}")
    return arguments
