"""A selection's rows in memory, as Arrow or pandas."""

import pandas as pd
import pyarrow as pa

from evalkit.core.errors import InputError, suggest
from evalkit.store.encoding import JSON_COLUMNS, decode_columns
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.sql import identifier

# pandas' own types for these have no missing value: counts would turn into floats.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def select_list(rows: Selection, columns: list[str] | None) -> str:
    """SQL for the chosen columns, or for all that users see."""
    known = rows.columns()
    for name in columns or ():
        if name not in known:
            raise InputError(f"There is no column {name!r}. {suggest(name, known)}")
    return ", ".join(map(identifier, columns or known))


def load(rows: Selection, columns: list[str] | None = None) -> pa.Table:
    """Every row in order, with `json_fields`."""
    select = select_list(rows, columns)
    return rows.query(f"select {select}, json_fields from rows order by {IN_ORDER}")


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Stored rows as a DataFrame of the values that were given: a dict is a dict, 1 is 1."""
    marked = table["json_fields"].combine_chunks().flatten().unique().to_pylist()
    names = [n for n in table.column_names if n in JSON_COLUMNS or n in marked or n == "tags"]
    frame: pd.DataFrame = table.drop_columns(["json_fields"]).to_pandas(types_mapper=_NULLABLE.get)
    for name, values in decode_columns(table, names).items():
        frame[name] = pd.Series(values, dtype=object)
    return frame
