"""Named, versioned sets of cases."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import pandas as pd

from evalkit.api.collections import Named
from evalkit.api.dataset import Dataset
from evalkit.core.case import SOURCE_FIELDS, Case
from evalkit.core.errors import InputError, NotFoundError, whole_number
from evalkit.core.interrupts import interruptible
from evalkit.core.values import Row, several
from evalkit.display.cards import Card, Displayable
from evalkit.display.transcript import last_asked
from evalkit.importers.case_export import export_cases, is_given
from evalkit.importers.cases import CaseSource, as_cases, cases_in
from evalkit.importers.context import Columns, Spelling
from evalkit.importers.files import PathLike
from evalkit.models.model import Model
from evalkit.runs import case_sets
from evalkit.runs.case_rescoring import with_answers
from evalkit.runs.scoring.scorer import Scorer
from evalkit.store.case_sets import CASE_SETS, CaseLog
from evalkit.store.store import Store

if TYPE_CHECKING:
    from evalkit.display.views.scope import Host

_ALWAYS = ("scenario", "input", "expected", "metadata")
_CHANGES = ("added", "edited", "removed")
_ROWS_SHOWN = 8


@interruptible
class CaseSet(Displayable):
    """Cases that are kept in a workspace. Whatever takes cases takes one of these.

    It is always the newest version, whoever made that, unless it came from `at`.

    >>> build.run(ws.cases["regressions"], target=my_app)

    Attributes:
        name: Its name in `ws.cases`.
    """

    def __init__(self, workspace: "Host", name: str, version: int | None = None) -> None:
        self._workspace, self._store = workspace, workspace._store
        self.name = name
        self._version = version

    @property
    def version(self) -> int:
        """Its number, from 1. Results have it as `case_set_version` in their metadata."""
        return self._version or self._log().version

    def __len__(self) -> int:
        return len(self._log().cases(self._version))

    def __iter__(self) -> Iterator[Case]:
        return iter(as_cases(self._records()))

    def df(self) -> pd.DataFrame:
        """A row for each case. `source_table` and `source_id` name the row that it came from.

        >>> ws.cases["regressions"].df()
        """
        records = self._records(with_sources=True)
        return pd.DataFrame(records, columns=[*_columns(records), *SOURCE_FIELDS], dtype=object)

    def edit(self, scenario: str, /, **fields: Any) -> Self:
        """Change a case, as a new version.

        >>> ws.cases["regressions"].edit("refunds.late", expected="30 days")

        Args:
            scenario: The case's name.
            **fields: Its `expected`, `input`, `tags` or any field of your own. None clears one.
        """
        if "scenario" in fields:
            raise InputError("A case keeps its name, by which its results are paired.")
        case_sets.edit(self._store, self._newest(), scenario, fields)
        return self

    def remove(self, scenario: str | Iterable[str]) -> Self:
        """Leave out one case or several, as a new version. Earlier versions keep them.

        >>> ws.cases["regressions"].remove("refunds.late")
        """
        case_sets.remove(self._store, self._newest(), several(scenario))
        return self

    def at(self, version: int) -> "CaseSet":
        """The set as it was in one version.

        >>> build.run(ws.cases["regressions"].at(3), target=my_app)
        """
        return CaseSet(self._workspace, self.name, self._known(version, 1))

    def versions(self) -> pd.DataFrame:
        """A row for each version, with how many cases it added, edited and removed.

        >>> ws.cases["regressions"].versions()
        """
        rows = []
        for change in sorted(self._log().changes, key=lambda change: change.version):
            time = pd.Timestamp(change.time, unit="us", tz="UTC")
            rows.append((change.version, time, *change.counts().values()))
        return pd.DataFrame(rows, columns=["version", "created_at", *_CHANGES])

    def diff(self, old: int | None = None, new: int | None = None) -> pd.DataFrame:
        """A row for each case that was added or removed, and for each field that was edited.

        >>> ws.cases["regressions"].diff(3, 4)

        Args:
            old: The version under `before`; by default the one before `new`.
            new: The version under `after`; by default this one.
        """
        log, new = self._log(), self.version if new is None else self._known(new, 0)
        old = new - 1 if old is None else self._known(old, 0)
        rows = list(case_sets.differences(log.cases(old), log.cases(new)))
        columns = ["scenario", "change", "field", "before", "after"]
        return pd.DataFrame(rows, columns=columns, dtype=object)

    def export(self, path: PathLike) -> Path:
        """Write the cases, with their images and other files, and return the path.

        >>> ws.cases["regressions"].export("cases.jsonl")

        Args:
            path: Ends as for `Dataset.export`. `run` and `ws.cases.add` take the file.
        """
        records = self._records()
        return export_cases(records, _columns(records), path)

    def rescore(
        self,
        results: Dataset,
        evaluators: Iterable[Any],
        judge: Model | str | None = None,
        *,
        concurrency: int | None = None,
        budget_usd: float | None = None,
    ) -> Dataset:
        """Score old outputs against this version's answers. Only judges are called.

        A result whose answer has been corrected is replaced by a copy with the new one, so it pairs
        with later runs of the set. `ws.history` keeps the original.

        >>> ws.cases["regressions"].rescore(ws.results, [ek.ExactMatch()]).summary()

        Args:
            results: Those to score. Results of other cases are passed over.
            evaluators: As for `Dataset.evaluate`. A copy keeps people's labels, and the scores of
                evaluators that do not read the answer.
            judge: The model for evaluators that need one.
            concurrency: As for `Dataset.evaluate`.
            budget_usd: The most to spend on judges.
        """
        if not isinstance(results, Dataset):
            raise InputError(f"rescore() takes a dataset such as ws.results, not {results!r:.80}.")
        evaluators = several(evaluators)
        if not Scorer(self._store, evaluators, judge, None, "results", concurrency).evaluators:
            raise InputError("rescore() needs the evaluators, such as [ek.ExactMatch()].")
        rows = Dataset(self._workspace, with_answers(results._rows, self._log(), self.version))
        return rows.evaluate(evaluators, judge, concurrency=concurrency, budget_usd=budget_usd)

    def _log(self) -> CaseLog:
        return CaseLog.read(self._store, self.name)

    def _records(self, *, with_sources: bool = False) -> list[Row]:
        log = self._log()
        version, records = self._version or log.version, []
        for case in log.cases(version).values():
            source = next(iter(case.sources), (None, None))
            records.append(case_sets.record_of(case, self.name, version))
            records[-1] |= dict(zip(SOURCE_FIELDS, source, strict=True)) if with_sources else {}
        return records

    def _newest(self) -> str:
        if self._version is not None:
            raise InputError(f"A version never changes. Change ws.cases[{self.name!r}] instead.")
        return self.name

    def _known(self, version: int, least: int) -> int:
        if (version := whole_number("A version", version, least)) > (newest := self._log().version):
            raise NotFoundError(f"{self.name!r} has no version {version}. Its newest is {newest}.")
        return version

    def _card(self) -> Card:
        table = self.df()[["scenario", "input", "expected"]]
        unanswered = int(table["expected"].isna().sum())
        facts = {"version": self.version, "cases": len(table)}
        facts |= {"without an expected answer": unanswered} if unanswered else {}
        table["input"] = table["input"].head(_ROWS_SHOWN).map(last_asked)
        return Card(f"Case set {self.name}", table, facts=facts, max_rows=_ROWS_SHOWN)


def _columns(records: Sequence[Row]) -> list[str]:
    return [
        name
        for name in case_sets.FIELDS
        if name in _ALWAYS or any(is_given(record, name) for record in records)
    ]


@interruptible
class CaseSets(Named[CaseSet]):
    """The case sets by name. `del` removes one with all its versions."""

    _kind = CASE_SETS
    _noun = "case set"
    _columns = ("version", "cases")
    _how_to_add = 'Make one with ws.cases.add("regressions", ws.logs.where(feedback=-1)).'

    def __init__(self, store: Store, workspace: "Host") -> None:
        super().__init__(store)
        self._workspace = workspace

    def add(
        self,
        name: str,
        source: Dataset | CaseSource,
        *,
        columns: Columns | None = None,
        **spelling: Unpack[Spelling],
    ) -> CaseSet:
        """Create a set, or extend it as a new version. Duplicates are merged.

        Adding the same cases again undoes no edit, but brings back any that were removed.

        >>> kept = ws.cases.add("regressions", ws.logs.where(feedback=-1))

        Args:
            name: The set's name.
            source: Logs, results, steps or sessions, whose corrected answers come along as
                `expected`; or whatever `ek.read_cases` takes.
            columns: As for `ek.read_cases`.
            **spelling: As for `ek.read_cases`.
        """
        if not isinstance(source, Dataset):
            offers = case_sets.offers_of_cases(cases_in(source, columns=columns, **spelling))
        elif columns or spelling:
            raise InputError("A dataset's columns need no mapping. Give just the name and it.")
        else:
            offers = case_sets.offers_of_rows(source._rows)
        case_sets.add(self._store, name, offers)
        return self[name]

    def _open(self, name: str, document: dict[str, Any]) -> CaseSet:
        return CaseSet(self._workspace, name)

    def _describe(self, item: CaseSet) -> tuple[Any, ...]:
        return item.version, len(item)
