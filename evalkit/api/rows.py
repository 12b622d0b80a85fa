"""What every dataset can do: filter its rows, read them and be saved."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import pandas as pd
import pyarrow as pa

from evalkit.api.removal import Removal, delete_rows, drop_metric
from evalkit.core.errors import InputError, whole_number
from evalkit.importers.export import frame_columns, with_definitions
from evalkit.runs.replay import to_cases
from evalkit.store import frames, frozen
from evalkit.store.pieces import in_pieces
from evalkit.store.selection import Selection

if TYPE_CHECKING:
    from evalkit.api.workspace import Workspace

# Not `Self`, which tab completion reads as this class, without the methods that others add.
_Same = TypeVar("_Same", bound="Rows")


class Rows:
    """A lazy filter over logs or results.

    Attributes:
        name: The name under which it was saved, or None.
    """

    def __init__(self, rows: Selection, name: str | None = None) -> None:
        self._rows = rows
        self.name = name
        self._reported: tuple[str, ...] = ()  # Columns that `evaluate` added to the summary.

    def _derive(self, rows: Selection) -> Self:
        derived = type(self)(rows)
        derived._reported = self._reported
        return derived

    @property
    def workspace(self) -> "Workspace":
        """The workspace that holds these rows."""
        from evalkit.api.workspace import Workspace

        return Workspace(self._rows.store)

    @property
    def columns(self) -> list[str]:
        """The names of the columns, metrics last."""
        return list(self._rows.columns())

    @property
    def filter(self) -> str:
        """The filter in words; empty if there is none."""
        return self._rows.describe()

    def where(self: _Same, /, *sql: str, **matches: Any) -> _Same:
        """Keep the rows that meet every condition.

        Args:
            *sql: Conditions in DuckDB's SQL, such as `"tokens_out > 2 * tokens_in"`.
            **matches: For any column, metric or metadata key: a value, a list (any of), None
                (missing), or a filter such as `ek.gt(2000)`. `metadata={...}` matches pairs, and
                `metadata_key=` and `metadata_value=` match either alone.
        """
        return self._derive(self._rows.where(*sql, **matches))

    def sample(self: _Same, n: int, seed: int = 0) -> _Same:
        """Up to `n` random rows, the same ones for the same seed. Later rows do not join them."""
        return self._derive(self._rows.sample(n, seed))

    def save(self: _Same, name: str, *, replace: bool = True) -> _Same:
        """Keep this filter in `ws.datasets`. It is live: rows that arrive later join it.

        Args:
            name: Its name.
            replace: Whether it may take the place of a saved dataset of that name.
        """
        rows = frozen.with_own_lists(self._rows, "datasets", name)
        if not rows.store.documents.put("datasets", name, rows.dump(), overwrite=replace):
            raise InputError(f"There is a dataset {name!r} already. Choose another name.")
        return type(self)(rows, name)

    def __len__(self) -> int:
        return self._rows.count()

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError(
            "A dataset is a lazy filter. Narrow it with .where(...), or take its rows as a "
            "DataFrame with .df() or .head()."
        )

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            hint = "" if name.startswith("_") else " For columns and pandas' methods, call .df()."
            raise AttributeError(f"A dataset has no {name!r}.{hint}", name=name, obj=self)

    def df(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The rows in order of time, with values as they were given: metadata is a dict.

        Where some row needs them, `metric_errors` and `run_details` follow the metrics. With
        them, an import of the frame keeps errors as errors, and a partial run as partial.
        """
        rows, added = frame_columns(self._rows) if columns is None else (self._rows, {})
        table = frames.load(rows, _listed(columns), *_named(added))
        unused = [name for name in added if table[name].null_count == len(table)]
        return with_definitions(frames.to_frame(table.drop_columns(unused)), self._rows)

    def arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows in order of time, as SQL shows them: what is not text is JSON text."""
        return frames.load(self._rows, _listed(columns)).drop_columns(["json_fields"])

    def head(self, n: int = 5) -> pd.DataFrame:
        """The first `n` rows, as `df` gives them."""
        return frames.to_frame(self._rows.page(limit=whole_number("n", n, least=0)))

    def batches(
        self, size: int = 100_000, columns: Sequence[str] | None = None
    ) -> Iterator[pd.DataFrame]:
        """The rows in DataFrames of up to `size`, for more rows than fit in memory."""
        size = whole_number("size", size)
        rows, added = frame_columns(self._rows) if columns is None else (self._rows, {})
        for batch in in_pieces(rows, _listed(columns), [*_named(added), "json_fields"], size):
            yield with_definitions(frames.to_frame(pa.Table.from_batches([batch])), self._rows)

    def to_cases(self) -> pd.DataFrame:
        """These rows as cases for `run()`, to replay them on another model or prompt.

        A log's whole conversation is the `input`, and its id the `scenario`. The old answer is
        `previous_output`, never `expected`. Logs with equal inputs give one case, that of the
        first, and `times_asked` counts them. Results give back the cases that they ran.
        """
        return to_cases(self._rows)

    def delete(self, *, dry_run: bool = False) -> Removal:
        """Remove these rows from the disk, with their metrics, feedback, calls and cached replies.

        Current results take along the earlier results that they replaced. To undo a run and
        have the one before it back, delete from `ws.history` instead.

        Things that were made from the rows stay, such as results replayed from logs, and so does
        whatever else holds a text that the filter looks for. The outcome lists them as `copies`,
        and its `delete_copies()` removes them too. Only an import brings deleted rows back.

        Args:
            dry_run: Only say what would go.
        """
        return delete_rows(self._rows, dry_run=dry_run)

    def drop_metric(self, name: str, *, dry_run: bool = False) -> Removal:
        """Remove a metric's values and reasons from these rows. They and any judge's calls stay.

        >>> ws.results.drop_metric("first_try_at_a_rubric")

        Args:
            name: The metric. Its column goes once no row has it.
            dry_run: Only say what would go.
        """
        return drop_metric(self._rows, name, dry_run=dry_run)


def _named(columns: dict[str, str]) -> list[str]:
    return [f"{sql} as {name}" for name, sql in columns.items()]


def _listed(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    return [columns] if isinstance(columns, str) else list(columns)
