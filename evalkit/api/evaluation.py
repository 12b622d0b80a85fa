"""Evaluations, and the part of a workspace that makes them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from evalkit.api.base import WorkspaceBase
from evalkit.api.dataset import Dataset
from evalkit.api.named import Named
from evalkit.api.saved import SavedDatasets
from evalkit.core.errors import EvalkitError, InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.core.values import several
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import units_of
from evalkit.evaluators import Cost, HumanFeedback, Speed
from evalkit.models.caller import new_caller
from evalkit.models.model import Model
from evalkit.runs import evaluation as records
from evalkit.runs.scoring.grading import Interpret
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.scoring.stored import evaluate, scorer_for
from evalkit.store import frozen
from evalkit.store.selection import Selection
from evalkit.store.store import Store

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@interruptible
class Evaluation(Displayable):
    """A measurement of datasets that later logs, feedback and scores never change."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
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
                frozen.thaw(self._store, entry["table"], entry["path"], covered)
            )
            for entry in self._completed()["datasets"]
        }

    def rows(self, dataset: str | None = None) -> pd.DataFrame:
        """The rows that it covered, of one dataset or of all, with a `dataset` column."""
        covered = self.datasets
        if dataset is not None and dataset not in covered:
            raise NotFoundError(f"It has no dataset {dataset!r}. {suggest(dataset, covered)}")
        frames = {label: rows.df() for label, rows in covered.items() if dataset in (None, label)}
        return pd.concat(frames, names=["dataset"]).reset_index(0).reset_index(drop=True)

    def summary(self) -> pd.DataFrame:
        """A row for each dataset and metric: the mean, its interval and the rows that it used."""
        return records.summary_of(self._completed())

    def plot(self) -> "Figure":
        """Each metric of each dataset, with its interval."""
        from evalkit.display import charts

        return charts.scores(self.summary())

    def _record(self) -> records.Record:
        if (record := records.load(self._store, self.name)) is None:
            raise NotFoundError(f"The evaluation {self.name!r} has been deleted.")
        return record

    def _completed(self) -> records.Record:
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

    def _open(self, name: str, document: dict[str, Any]) -> Evaluation:
        return Evaluation(self._store, name)

    def _describe(self, item: Evaluation) -> tuple[Any, ...]:
        record = item._record()
        labels = ", ".join(entry["label"] for entry in record.get("datasets", ()))
        return record["status"], item.created_at, labels, record.get("error")

    def _delete(self, name: str) -> None:
        if self[name].status == "in_progress":
            raise InputError(f"The evaluation {name!r} is in progress. Stop it, or wait for it.")
        super()._delete(name)


class Evaluating(WorkspaceBase):
    """Saving datasets and measuring them."""

    @property
    def datasets(self) -> SavedDatasets:
        """The saved datasets, by name."""
        return SavedDatasets(self._store)

    @property
    def evaluations(self) -> Evaluations:
        """The evaluations, by name."""
        return Evaluations(self._store)

    def evaluation(
        self,
        name: str,
        datasets: Dataset | str | Sequence[Dataset | str] | Mapping[str, Dataset],
        evaluators: Sequence[Any] | None = None,
        *,
        judge: Model | str | None = None,
        interpret: Interpret | None = None,
        concurrency: int | None = None,
        budget_usd: float | None = None,
    ) -> Evaluation:
        """Measure datasets as they are now, and keep the outcome under a name.

        If it fails, the cause is recorded and raised, and the name may be used again.

        Args:
            name: A name that no other evaluation has.
            datasets: Datasets or the names of saved ones; or a dict, to choose their labels.
            evaluators: Evaluators, functions, or the names of metrics that the rows have.
                By default `Cost`, `Speed` and `HumanFeedback`.
            judge: The model for evaluators that need one.
            interpret: As for `Dataset.evaluate`.
            concurrency: As for `Dataset.evaluate`.
            budget_usd: The most to spend on judges, for all the datasets together.
        """
        chosen = self._labelled(datasets)
        if evaluators is None:
            evaluators = [Cost(), Speed(), HumanFeedback()]
        listed = several(evaluators)
        if not chosen or not listed:
            raise InputError("An evaluation needs at least one dataset and one evaluator.")
        names = [
            each if isinstance(each, str) else getattr(each, "reports", None) for each in listed
        ]
        scoring = [each for each, reported in zip(listed, names, strict=True) if not reported]
        for rows in chosen.values():  # So that a mistake is refused before anything is recorded.
            Scorer(self._store, scoring, judge, interpret, rows.stored_table, concurrency)
        caller = new_caller(self._store, budget_usd=budget_usd, concurrency=concurrency)

        def score(rows: Selection) -> list[str]:
            scorer = scorer_for(rows, scoring, judge, interpret, concurrency)
            return evaluate(rows, scorer, caller, strict=True)

        records.run(
            self._store, name, chosen, list(filter(None, names)), score if scoring else None
        )
        return Evaluation(self._store, name)

    def _labelled(self, datasets: Any) -> dict[str, Selection]:
        if not isinstance(datasets, list | tuple | Mapping):
            datasets = [datasets]
        pairs = datasets.items() if isinstance(datasets, Mapping) else ((None, d) for d in datasets)
        chosen: dict[str, Selection] = {}
        for label, given in pairs:
            dataset = self.datasets[given] if isinstance(given, str) else given
            if not isinstance(dataset, Dataset) or dataset._rows.store.path != self.path:
                raise InputError(
                    "An evaluation measures datasets of its own workspace, such as "
                    f"ws.logs.where(...); got a {type(dataset).__name__} that is not one."
                )
            label = label or dataset.name or _source(dataset._rows.table, dataset.filter)
            while label in chosen:
                label += f" ({len(chosen) + 1})"
            chosen[label] = dataset._rows
        return chosen


def _coverage(entry: records.Record) -> str:
    source = _source(entry["table"], entry["filter"])
    covered = f"{entry['rows']:,} {source}"
    return covered if entry["label"] == source else f"{entry['label']}: {covered}"


def _source(table: str, words: str) -> str:
    return f"{table} where {words}" if words else table
