"""What `ws.evaluation` returns, and `ws.evaluations` holds."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from evalkit.api.collections import Named
from evalkit.api.dataset import Dataset
from evalkit.core.errors import EvalkitError, InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import units_of
from evalkit.runs import evaluation as records
from evalkit.store import frozen
from evalkit.store.store import Store

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from evalkit.display.views.scope import Host


@interruptible
class Evaluation(Displayable):
    """A measurement of datasets that later logs, feedback and scores never change."""

    def __init__(self, store: Store, workspace: "Host", name: str) -> None:
        self._store = store
        self._workspace = workspace
        self.name = name

    @property
    def status(self) -> Literal["in_progress", "completed", "error"]:
        """How far it is. One whose process died reads as an error."""
        return self._record()["status"]  # type: ignore[no-any-return]

    @property
    def error(self) -> str | None:
        """The cause, if its status is "error"."""
        return self._record().get("error")

    @property
    def created_at(self) -> datetime:
        """When it was started."""
        return datetime.fromisoformat(self._record()["created_at"])

    @property
    def datasets(self) -> dict[str, Dataset]:
        """The rows that it covered, by dataset. They show their metrics and feedback of today."""
        covered = f"covered by the evaluation {self.name!r}"
        return {
            entry["label"]: Dataset(
                self._workspace, frozen.thaw(self._store, entry["table"], entry["path"], covered)
            )
            for entry in self._completed()["datasets"]
        }

    def rows(self, dataset: str | None = None) -> pd.DataFrame:
        """The rows that it covered, of one dataset or of all, with a `dataset` column.

        >>> ws.evaluations["march"].rows()
        """
        covered = self.datasets
        if dataset is not None and dataset not in covered:
            raise NotFoundError(f"It has no dataset {dataset!r}. {suggest(dataset, covered)}")
        frames = {label: rows.df() for label, rows in covered.items() if dataset in (None, label)}
        return pd.concat(frames, names=["dataset"]).reset_index(0).reset_index(drop=True)

    def summary(self) -> pd.DataFrame:
        """A row for each dataset and metric: the mean, its interval and the rows that it used.

        >>> ws.evaluations["march"].summary()
        """
        return records.summary_of(self._completed())

    def plot(self) -> "Figure":
        """Each metric of each dataset, with its interval.

        >>> ws.evaluations["march"].plot()
        """
        from evalkit.display import charts

        return charts.scores(self.summary())

    def _record(self) -> records.EvaluationRecord:
        if (record := records.load(self._store, self.name)) is None:
            raise NotFoundError(f"The evaluation {self.name!r} has been deleted.")
        return record

    def _completed(self) -> records.EvaluationRecord:
        record = self._record()
        if record["status"] != "completed":
            cause = record.get("error") or "It is still in progress; ask again later."
            raise EvalkitError(f"The evaluation {self.name!r} has no results. {cause}")
        return record

    def _card(self) -> Card:
        record = self._record()
        title = f"Evaluation {self.name}"
        facts = {"status": record["status"], "started": self.created_at}
        if record["status"] != "completed":
            return Card(title, facts=facts, sentences=list(filter(None, [record.get("error")])))
        summary, notes = self.summary(), list(map(_coverage, record["datasets"]))
        table = summary.dropna(axis=1, how="all")
        if "pass_rate" in table and table["pass_rate"].fillna(table["mean"]).equals(table["mean"]):
            table = table.drop(columns="pass_rate")
        problems = record.get("problems", ())
        return Card(
            title, table, facts=facts, sentences=problems, notes=notes, units=units_of(summary)
        )


class Evaluations(Named[Evaluation]):
    """Evaluations by name. Deleting one leaves the rows and their metrics."""

    _kind = records.KIND
    _noun = "evaluation"
    _columns = ("status", "created_at", "datasets", "error")
    _how_to_add = 'Make one with ws.evaluation("name", [ws.logs]).'

    def __init__(self, store: Store, workspace: "Host") -> None:
        super().__init__(store)
        self._workspace = workspace

    def _open(self, name: str, document: dict[str, Any]) -> Evaluation:
        return Evaluation(self._store, self._workspace, name)

    def _describe(self, item: Evaluation) -> tuple[Any, ...]:
        record = item._record()
        labels = ", ".join(entry["label"] for entry in record.get("datasets", ()))
        return record["status"], item.created_at, labels, record.get("error")

    def _delete(self, name: str) -> None:
        if self[name].status == "in_progress":
            raise InputError(f"The evaluation {name!r} is in progress. Stop it, or wait for it.")
        super()._delete(name)


def _coverage(entry: records.EvaluationRecord) -> str:
    source = source_in_words(entry["table"], entry["filter"])
    covered = f"{entry['rows']:,} {source}"
    return covered if entry["label"] == source else f"{entry['label']}: {covered}"


def source_in_words(table: str, words: str) -> str:
    """A table with its filter."""
    return f"{table} where {words}" if words else table
