"""The drop-downs that narrow a view to one execution, target, model or prompt."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evalkit.analysis.groups import Cell, grouped, survey
from evalkit.display.executions import in_time_order
from evalkit.display.views import payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import Scope
from evalkit.store.selection import Selection

# For each column, None for all its values, or a list of one value, which may itself be None.
Within = Mapping[str, Sequence[Any] | None]


def narrowed(rows: Selection, within: Within) -> Selection:
    """The rows that have the chosen values."""
    return rows.matching({column: chosen[0] for column, chosen in within.items() if chosen})


def rows_with(rows: Selection, values: Mapping[str, Any]) -> Selection:
    """The rows of a variant, whose values may be of columns or of metadata keys."""
    columns = rows.columns()
    for name, value in values.items():
        key = name.removeprefix("metadata.")
        rows = rows.matching({name: value} if name in columns else {"metadata": {key: value}})
    return rows


def executions_of(scope: Scope, rows: Selection) -> list[str]:
    """The executions that the rows hold, oldest first."""
    return scope.remember(("executions", rows.dump()), lambda: list(in_time_order(rows)))


def cells_of(scope: Scope, rows: Selection, by: Sequence[str] = ()) -> list[Cell]:
    """The variants that the rows hold."""
    return scope.remember(("cells", rows.dump(), by), lambda: survey(rows, by))


def values_of(cells: Sequence[Cell], column: str) -> list[Any]:
    """A column's values, in order of name."""
    return sorted((value for (value,) in grouped(cells, [column])), key=str)


def drop_downs(cells: Sequence[Cell], columns: Iterable[str], within: Within) -> list[Payload]:
    """A drop-down for each of the columns that has more than one value."""
    found = {column: values_of(cells, column) for column in columns}
    return [
        {
            "column": column,
            "chosen": within.get(column),
            "options": [
                {"value": None, "label": "All"},
                *(one | {"value": [one["value"]]} for one in payload.options(values)),
            ],
        }
        for column, values in found.items()
        if len(values) > 1
    ]
