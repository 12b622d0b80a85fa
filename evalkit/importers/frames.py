"""Other libraries' frames, taken through the Arrow C stream interface."""

from collections.abc import Mapping
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa

from evalkit.core.errors import InputError
from evalkit.store.engine import Connection, Params
from evalkit.store.views import VIEWS


class ArrowFrame(Protocol):
    """A polars DataFrame, an Arrow table, a DuckDB relation, or the like."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def is_frame(source: object) -> bool:
    """Whether it is a table of any library. A lazy one of polars counts."""
    kind = type(source)  # A relation takes any attribute for the name of a column.
    return hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "collect_schema")


def _is_column(source: object) -> bool:
    return isinstance(source, pa.ChunkedArray) or type(source).__name__ == "Series"


def as_arrow(frame: Any) -> pa.Table:
    """All its rows. They are read once, as a stream cannot be read again."""
    if not hasattr(type(frame), "__arrow_c_stream__"):
        frame = frame.collect()
    try:
        table = pa.RecordBatchReader.from_stream(frame).read_all()
    except (pa.ArrowException, OSError, TypeError) as error:
        raise InputError(f"The {type(frame).__name__} cannot be read as a table: {error}") from None
    # pandas has few functions for Arrow's views of text, which polars gives.
    fields = [
        each.with_type(pa.large_string()) if each.type == pa.string_view() else each
        for each in table.schema
    ]
    return table.cast(pa.schema(fields))


def as_dataframe(source: Any) -> Any:
    """Another library's frame as pandas, with its values as they are. Anything else stays."""
    if isinstance(source, pd.DataFrame | pd.Series) or not is_frame(source):
        return source
    return as_arrow(source).to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """A DataFrame with its index among its columns, if that has a name."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def with_frames(db: Connection, params: Params | None, frames: Mapping[str, Any]) -> Params | None:
    """Give a database some frames as tables, and those among `params`, of which the rest remain."""
    if isinstance(params, Mapping):
        tables = {k: v for k, v in params.items() if is_frame(v) and not _is_column(v)}
        params, frames = {k: v for k, v in params.items() if k not in tables}, {**tables, **frames}
    for name, frame in frames.items():
        if not is_frame(frame):
            raise InputError(
                f"{name}= is a {type(frame).__name__}, not a DataFrame. Values for placeholders "
                f"go in a dict, as in sql('... ${name}', {{{name!r}: ...}})."
            )
        if name.lower() in VIEWS:
            raise InputError(f"The workspace has a table {name!r}. Give the frame another name.")
        is_pandas = isinstance(frame, pd.DataFrame)
        db.register(name, with_named_index(frame) if is_pandas else as_arrow(frame))
    return params
