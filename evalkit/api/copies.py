"""What still holds the text of deleted rows: things that were made from them, and may be wanted.

They are traced by ids and names of cases, and searched for by the texts of the deletion's filter.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, TypeGuard

import pyarrow as pa

from evalkit.analysis import tuning_labels
from evalkit.analysis.evaluator_records import EVALUATORS
from evalkit.api.optimization import Optimizations
from evalkit.core.values import plain, to_text
from evalkit.display.formats import counted
from evalkit.evaluators.verdicts import ABOUT_EXAMPLES
from evalkit.optimize import state
from evalkit.optimize.record import KIND as OPTIMIZATIONS
from evalkit.optimize.spending import calls_of
from evalkit.optimize.state import Journal
from evalkit.runs import evaluation
from evalkit.runs.evaluation import KIND as EVALUATIONS
from evalkit.runs.run import PROMPT_VERSIONS
from evalkit.store import case_sets, deletion, schema, text_search, tombstones, topics
from evalkit.store.case_sets import CASE_SETS, CaseLog
from evalkit.store.deletion_plan import CALLS, CLEANED_SCENARIO, Deletion, is_marked
from evalkit.store.encoding import decode
from evalkit.store.engine import Params, execute, relation
from evalkit.store.filters import Condition, Match, dump
from evalkit.store.labels import ROW_DIGEST
from evalkit.store.merge import Document
from evalkit.store.selection import Selection
from evalkit.store.sessions import SESSION_OF_LOG
from evalkit.store.sql import literal
from evalkit.store.store import Store

# Each costs a search of the workspace. A filter with more lists cases, which are traced by name.
_MOST_QUOTES = 20
# The parts of documents that evalkit fills, in whose digits a text could turn up by chance.
_GENERATED = {"id", "job", "path", "fingerprint", "dtypes", "created_at", "started_at", "saved_at"}
_OWNED = (*CALLS, "steps")  # The tables whose rows name the row for which they were made.
_JOB = "(metadata ->> 'optimization_id')"
_MESSAGE = "(details ->> 'message')"


@dataclass(frozen=True)
class Copy:
    """Something that holds the text.

    Attributes:
        words: What it is.
        rows: Rows to delete in order to be rid of it.
        discard: Removes whatever else it consists of.
        document: The named thing that it is in, if any.
        is_replaced: Whether its rows are replaced results, whose going must revive no others.
    """

    words: str
    rows: Selection | None = None
    discard: Callable[[], object] | None = None
    document: Document | None = None
    is_replaced: bool = False


def find_copies(plan: Deletion, rows: Selection) -> list[Copy]:
    """The copies that the deletion of a selection would leave."""
    search = _Search(rows.store, plan)
    traced = [*search.replaced_results(rows), *search.traced_rows(rows)]
    if words := topics.words_of_deleted(plan):
        in_names = f"the names of topics, which have {counted(len(words), 'word')} of theirs alone"
        traced.append(Copy(in_names, discard=partial(topics.remove_words, rows.store, words)))
    return [*traced, *search.holders(search.texts_of(rows)), *search.calls_with_examples()]


def find_texts(rows: Selection) -> list[Copy]:
    """What holds the texts of a selection's filter, once its rows have been deleted."""
    if not text_search.searched_texts(rows.conditions) and not text_search.quoted_texts(
        rows.conditions
    ):
        return []
    with deletion.planning(rows.store, dry_run=True) as plan:
        search = _Search(rows.store, plan)
        return search.holders(search.texts_of(rows))


def documents_holding(store: Store, plan: Deletion) -> set[Document]:
    """The named things that hold the text of a deletion's rows."""
    return {copy.document for copy in _Search(store, plan).holders([]) if copy.document}


class _Search:
    """One deletion's search. It lists no row twice."""

    def __init__(self, store: Store, plan: Deletion) -> None:
        self._store, self._plan, self._stored = store, plan, plan.now.stored
        plan.run("create temp table listed (id varchar, row_table varchar)")
        # A log's id is the name of the case made from it. A case that other results have stays.
        plan.run(f"""create temp table gone_cases as
            select id as scenario from marked where row_table = 'logs' union all
            select scenario from {self._stored("results")} group by scenario, case_version
            having bool_and({is_marked("results")})""")
        # The rows for which calls were made, and that were cleaned away or never stored.
        owners = " union ".join(f"select result_id from {self._stored(t)}" for t in _OWNED)
        stored = "".join(f" except select id from {self._stored(t)}" for t in schema.with_ids())
        plan.run(
            f"create temp table absent as from ({owners}) where result_id is not null {stored}"
        )

    def replaced_results(self, rows: Selection) -> Iterator[Copy]:
        """Those that match the filter, or are of a case that is to have no current result."""
        if rows.table != "results" or (replaced := self._plan.now.replaced()) is None:
            return
        matching, params = replace(rows, table="history").compile(
            self._plan.now, "select id from rows"
        )
        is_replaced, goes = f"id in (from {replaced})", is_marked("results")
        of_gone_case = f"""select id from {self._stored("results")} window w as (
            partition by execution, scenario
        ) qualify bool_or({goes}) over w and bool_and({goes} or {is_replaced}) over w"""
        found = f"{is_replaced} and (id in ({matching}) or id in ({of_gone_case}))"
        for copy in self._rows("results", found, "replaced result", "of these cases", params):
            yield replace(copy, is_replaced=True)

    def traced_rows(self, rows: Selection) -> Iterator[Copy]:
        """The results and calls that ids and names of cases lead to."""
        self._add_named_cases(rows)
        made = f"""{is_marked("logs", "scenario")}
            or id in (select result_id from {self._stored("logs")} where {is_marked("logs")})"""
        yield from self._rows(
            "results", made, "result", "that these logs produced or were replayed as"
        )
        yield from self._rest_of_traces()
        if not self._plan.count("absent"):
            return
        cleaned = f"(metadata ->> '{CLEANED_SCENARIO}')"
        is_left = f"result_id in (from absent) and {_JOB} is null"
        # An id from `new_result_id` ends in a digest of its case's name. One from an earlier
        # release does not, so its case is known only by a marked call with the same input.
        self._plan.run(f"""create temp table unfinished as
            select result_id from {self._stored("logs")} where {is_left} and {cleaned} is null
            and input in (select input from {self._stored("logs")} where {is_marked("logs")})
            union from absent
            where result_id[27:] in (select '-' || left(md5(scenario), 8) from gone_cases)""")
        for table in CALLS:
            self._plan.run(f"""insert into unfinished select result_id from {self._stored(table)}
                where {is_left} and {is_marked(table)}""")
        for table in _OWNED:
            noun = "step" if table == "steps" else "call"
            of_gone_case = f"result_id is not null and {cleaned} in (from gone_cases)"
            where = f"in {table}, for results that clean() removed"
            yield from self._rows(table, of_gone_case, noun, where)
            where = f"in {table}, for tries of these cases that left no result"
            yield from self._rows(
                table, f"{is_left} and result_id in (from unfinished)", noun, where
            )

    def texts_of(self, rows: Selection) -> list[str]:
        """The texts that a filter searches for, or else those that only its rows had."""
        if searched := text_search.searched_texts(rows.conditions):
            return searched
        quoted = text_search.quoted_texts(rows.conditions)
        return [
            text for text in quoted if len(quoted) <= _MOST_QUOTES and not self._others_have(text)
        ]

    def holders(self, texts: Sequence[str]) -> list[Copy]:
        """The named things that were made from the rows, and whatever holds one of some texts."""
        return [
            *self._optimizations(texts),
            *self._rows_with(texts),
            *self._scores(texts),
            *self._messages(texts),
            *self._case_sets(texts),
            *self._datasets(texts),
            *self._evaluations(texts),
            *self._prompts_and_evaluators(texts),
        ]

    def calls_with_examples(self) -> Iterator[Copy]:
        """The calls in which an aligned judge was shown a marked row, to score another by."""
        digests = list(tuning_labels.examples(self._store))
        texts: list[str] = []
        for table in ("results", "logs", "steps") if digests else ():
            found = relation(
                self._plan.now.db,
                f"""select input, output, json_fields from {self._stored(table)}
                where {is_marked(table)} and {ROW_DIGEST} in (from unnest($all::bigint[]))""",
                {"all": digests},
            )
            for row in decode(found.to_arrow_table()):
                # A request lays out a conversation or an object anew, so one text in it is sought.
                strings = (_strings(row[name], skip=()) for name in ("input", "output"))
                texts += filter(None, (max(each, key=len, default="") for each in strings))
        if texts:
            quoting = " and ".join(
                text_search.in_row("evaluator_logs", any_of) for any_of in ([ABOUT_EXAMPLES], texts)
            )
            words = "in evaluator_logs, which showed a judge these rows as examples"
            yield from self._rows("evaluator_logs", quoting, "call", words)

    def _rest_of_traces(self) -> Iterator[Copy]:
        """What one step of a trace was given or found, the others pass on."""
        steps, goes = self._stored("steps"), is_marked("steps")
        if self._plan.count(steps, goes):
            same = f"event_id in (select event_id from {steps} where {goes})"
            yield from self._rows("steps", same, "other step", "of the same traces")
            yield from self._rows("logs", same, "other call", "of the same traces")
            made = f"id in (select result_id from {steps} where {goes})"
            yield from self._rows("results", made, "result", "that these steps produced")

    def _add_named_cases(self, rows: Selection) -> None:
        """A case that the filter names may have left calls, though it has no result."""
        for condition in rows.conditions:
            if isinstance(condition, Match) and condition.column == "scenario":
                self._plan.run(
                    f"""insert into gone_cases select unnest($names::varchar[])
                    except select scenario from {self._plan.staying("results")}""",
                    {"names": _values(condition)},
                )

    def _rows_with(self, texts: Sequence[str]) -> Iterator[Copy]:
        if texts:
            found = text_search.in_row("steps", texts)
            yield from self._rows("steps", found, "other step", "with the filter's text")
        for table in ("results", *CALLS) if texts else ():
            found = text_search.in_row(table, texts)
            if table in CALLS:  # A case's other calls may have the text in other words.
                left = f"from {self._stored(table)} where result_id in (from absent) and {found}"
                found += f" or result_id in (select result_id {left})"
            noun, where = ("result", "") if table == "results" else ("call", f"in {table} ")
            yield from self._rows(table, found, f"other {noun}", f"{where}with the filter's text")

    def _scores(self, texts: Sequence[str]) -> Iterator[Copy]:
        found = (
            f"{text_search.in_row('metrics', texts)} and (row_id, row_table) not in (from listed)"
        )
        if texts and (count := self._plan.count(self._plan.staying("metrics"), found)):
            words = f"{counted(count, 'score')} of other rows, with the filter's text"
            yield Copy(words, discard=partial(_discard_scores, self._store, texts))

    def _messages(self, texts: Sequence[str]) -> Iterator[Copy]:
        stopped = f"select distinct run, {_MESSAGE} from {self._plan.staying('runs')}"
        failures = self._plan.now.db.execute(f"{stopped} where (details ->> 'stopped') = 'error'")
        for run, message in failures.fetchall():
            if _holds([message], texts) or self._quotes_an_input(message):
                discard = partial(_discard_message, self._store, run)
                yield Copy(f"the error that stopped the run {run}", discard=discard)

    def _optimizations(self, texts: Sequence[str]) -> Iterator[Copy]:
        store, calls = self._store, "evaluator_logs"
        of_gone_case = "result_id is not null and (metadata ->> 'scenario') in (from gone_cases)"
        telling = f"""from {self._stored(calls)} where {_JOB} is not null
            and ({of_gone_case} and not {is_marked(calls)} or {text_search.in_row(calls, texts)})"""
        jobs = f"select distinct {_JOB}, metadata ->> 'optimization' {telling}"
        names = dict(self._plan.now.db.execute(jobs).fetchall())
        for name, record in store.documents.all(OPTIMIZATIONS).items():
            # The cases that align a judge are named by their rows' ids.
            used = """select 1 from (from gone_cases union all select id from marked)
                where scenario in (select unnest($names::varchar[]))"""
            is_used = self._column(f"{used} limit 1", names=record.get("scenarios", []))
            if is_used or (texts and _holds([name, record, _journal(store, record)], texts)):
                names[record["id"]] = name
        prompts = store.documents.all("prompts") if names else {}
        for job, name in names.items():
            # All of its calls: examples and proposals carry one case's text into those of others.
            self._list(calls, f"{_JOB} = $job", {"job": job})
            yield Copy(
                f"the optimization {name!r} and its calls, which used these rows as cases",
                calls_of(store, job),
                partial(_discard_optimization, store, name, job),
                (OPTIMIZATIONS, name),
            )
            for prompt, saved in prompts.items():
                if any(version["optimization"] == name for version in saved["versions"]):
                    yield Copy(
                        f"perhaps the prompt {prompt!r}, promoted from it, and the results and "
                        "calls made with that prompt, which are for you to read and delete"
                    )

    def _case_sets(self, texts: Sequence[str]) -> Iterator[Copy]:
        for name in self._store.documents.all(CASE_SETS):
            entries = case_sets.everything_of(CaseLog.read(self._store, name))
            keys = self._cases_of_marked_rows(entries)
            if texts:
                joined = ["\n".join(_strings(said, skip=())) for said in entries.values()]
                keys.update(compress(entries, text_search.which_hold(texts, joined)))
            if keys:
                words = f"{counted(len(keys), 'case')} of the case set {name!r}"
                discard = partial(case_sets.erase, self._store, name, keys)
                yield Copy(words, discard=discard, document=(CASE_SETS, name))

    def _cases_of_marked_rows(self, entries: dict[str, list[Any]]) -> set[str]:
        """The keys of the cases that came from the rows, or that ask what one of them does."""
        clues = []
        for key, said in entries.items():
            for entry in said:
                clues += [(key, table, row_id) for table, row_id in entry.get("sources", ())]
                fields = entry.get("add") or entry.get("edit") or {}
                if "scenario" in fields:
                    kind = "logs" if fields["input"] is not None else "scenario"
                    clues.append((key, kind, fields["scenario"]))
                if fields.get("input") is not None:
                    clues.append((key, "input", to_text(fields["input"])))
        if not clues:
            return set()
        table = pa.table(list(zip(*clues, strict=True)), names=["key", "kind", "clue"])
        self._plan.now.db.register("case_clues", table)
        logs, results = (f"{self._stored(t)} where {is_marked(t)}" for t in ("logs", "results"))
        theirs = f"""select row_table, id from marked
            union all select 'sessions', {SESSION_OF_LOG} from {logs}
            union all select 'input', input from {logs}
            union all select 'input', input from {results}
            union all select 'scenario', scenario from {results} and input is null"""
        found = (
            f"select key from case_clues semi join ({theirs}) as t(kind, clue) using (kind, clue)"
        )
        return set(self._column(found))

    def _datasets(self, texts: Sequence[str]) -> Iterator[Copy]:
        datasets = self._store.documents.all("datasets")
        gone_topics = topics.names_of_deleted(self._plan) if datasets else set()
        for name, saved in datasets.items():
            conditions = Selection.load(self._store, saved).conditions
            listed = [each for each in conditions if _is_list_of_ids(each)]
            rest = [each for each in conditions if not _is_list_of_ids(each)]
            quotes, filters = text_search.quoted_texts(rest), list(map(dump, rest))
            words, document = f"the filter of the saved dataset {name!r}", ("datasets", name)
            if (
                _holds([name, filters], texts)
                or any(map(self._is_theirs, quotes))
                or gone_topics.intersection(_strings(filters))
            ):
                discard = partial(self._store.documents.delete, *document)
                yield Copy(words, discard=discard, document=document)
            elif ids := self._own_ids(
                [row_id for each in listed for row_id in _values(each)], texts
            ):
                discard = partial(_discard_ids, self._store, name, ids)
                yield Copy(f"{words}, which has their ids", discard=discard, document=document)

    def _evaluations(self, texts: Sequence[str]) -> Iterator[Copy]:
        for name, record in self._store.documents.all(EVALUATIONS).items():
            filters = " ".join(entry["filter"] for entry in record.get("datasets", ()))
            quotes, document = list(text_search.quotes_in(filters)), (EVALUATIONS, name)
            labels = evaluation.labels_of(record)
            unlabelled = record | {"summary": record.get("summary", {}) | {"label": None}}
            if (
                _holds([name, unlabelled, quotes], texts)
                or any(map(self._is_theirs, quotes))
                or self._quotes_an_input(record.get("error"))
            ):
                discard = partial(self._store.documents.delete, *document)
                yield Copy(f"the evaluation {name!r}", discard=discard, document=document)
            elif labels and (gone := self._gone_labels(labels, texts)):
                yield Copy(
                    f"{counted(len(gone), 'label')} of deleted rows in the evaluation {name!r}",
                    discard=partial(evaluation.blank_labels, self._store, name, gone),
                    document=document,
                )

    def _prompts_and_evaluators(self, texts: Sequence[str]) -> Iterator[Copy]:
        if not texts:
            return
        documents, going = self._store.documents, self._plan.prompt_versions()
        for version, prompt in documents.all(PROMPT_VERSIONS).items():
            if version not in going and _holds(prompt, texts):
                discard = partial(documents.delete, PROMPT_VERSIONS, version)
                yield Copy(f"the version {version} of a prompt that was run", discard=discard)
        for identity, record in documents.all(EVALUATORS).items():
            if _holds(record, texts):
                discard = partial(documents.delete, EVALUATORS, identity)
                yield Copy(f"the recorded settings of the evaluator {identity}", discard=discard)
        for name, saved in documents.all("prompts").items():
            if _holds([name, saved], texts):
                yield Copy(f"the saved prompt {name!r}, which is for you to read and delete")

    def _rows(
        self, table: str, condition: str, noun: str, words: str, params: Params | None = None
    ) -> Iterator[Copy]:
        """A copy of the rows that meet a condition, if any are neither marked nor listed yet."""
        if ids := self._list(table, condition, params):
            rows = Selection(self._store, table).everything().matching({"id": ids})
            yield Copy(f"{counted(len(ids), noun)} {words}", rows)

    def _list(self, table: str, condition: str, params: Params | None) -> list[str]:
        return self._column(
            f"""insert into listed select id, '{table}' from {self._unlisted(table)}
            where {condition} returning id""",
            **(params or {}),
        )

    def _unlisted(self, table: str) -> str:
        listed = f"select id from listed where row_table = '{table}'"
        return f"(from {self._plan.staying(table)} where id not in ({listed}))"

    def _others_have(self, text: str) -> bool:
        """A text that other rows have too, such as an app's name, tells nothing of these."""
        for table in ("results", "logs"):
            is_left = "result_id in (from absent)" if table == "logs" else "false"
            others = f"from {self._unlisted(table)} where ({is_left}) is not true"
            if self._column(f"select 1 {others} and {text_search.in_row(table, [text])} limit 1"):
                return True
        return False

    def _is_theirs(self, text: str) -> bool:
        """Whether only the marked rows and their copies have a text."""
        queries = (
            f"select 1 from {self._stored(t)} "
            f"where {is_marked(t)} and {text_search.in_row(t, [text])}"
            for t in ("results", "logs")
        )
        is_in_marked = any(self._column(f"{query} limit 1") for query in queries)
        return is_in_marked and not self._others_have(text)

    def _quotes_an_input(self, message: str | None) -> bool:
        quoting = (
            f"""select 1 from {self._stored(table)} where {is_marked(table)}
            and length(input) >= {text_search.SHORTEST} and contains($message, input) limit 1"""
            for table in ("results", "logs")
        )
        return bool(message) and any(self._column(sql, message=message) for sql in quoting)

    def _own_ids(self, ids: list[str], texts: Sequence[str]) -> list[str]:
        """Those of some ids that users chose, and that are of marked rows or hold a text."""
        return self._column(
            f"""select id from unnest($ids::varchar[]) as t(id)
            where not {tombstones.is_generated("id")}
            and (id in (select id from marked) or {text_search.in_values(["id"], texts)})""",
            ids=ids,
        )

    def _gone_labels(self, labels: Iterable[str], texts: Sequence[str]) -> list[str]:
        in_use = f"""select label from {self._plan.staying("metrics")}
            where label is not null and not {text_search.in_values(["label"], texts)}"""
        return self._column(f"select unnest($all::varchar[]) except {in_use}", all=list(labels))

    def _column(self, sql: str, /, **params: Any) -> list[Any]:
        return [value for (value,) in execute(self._plan.now.db, sql, params).fetchall()]


def _holds(data: Any, texts: Sequence[str]) -> bool:
    """Whether the strings within some JSON data hold any of some texts."""
    return bool(texts) and any(text_search.which_hold(texts, list(_strings(data))))


def _strings(data: Any, skip: Collection[str] = _GENERATED) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict):
        yield from _strings([value for key, value in data.items() if key not in skip], skip)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from _strings(item, skip)


def _values(match: Match) -> list[str]:
    wanted = match.wanted if isinstance(match.wanted, list) else [match.wanted]
    return [str(value) for value in wanted if isinstance(value, str | int)]


def _is_list_of_ids(condition: Condition) -> TypeGuard[Match]:
    return isinstance(condition, Match) and condition.column == "id" and bool(_values(condition))


def _journal(store: Store, record: dict[str, Any]) -> list[Any]:
    if record["status"] == "completed":
        return []
    with closing(Journal(store, record["id"])) as journal:
        return list(plain(list(map(state.dump, journal.entries()))))


def _discard_optimization(store: Store, name: str, job: str) -> None:
    if (store.documents.get(OPTIMIZATIONS, name) or {}).get("id") == job:
        del Optimizations(store)[name]


def _discard_ids(store: Store, name: str, ids: list[str]) -> None:
    if saved := store.documents.get("datasets", name):
        rows, gone = Selection.load(store, saved), set(ids)
        conditions = tuple(
            replace(each, wanted=[row_id for row_id in _values(each) if row_id not in gone])
            if _is_list_of_ids(each)
            else each
            for each in rows.conditions
        )
        store.documents.put("datasets", name, saved | replace(rows, conditions=conditions).dump())


def _discard_scores(store: Store, texts: Sequence[str]) -> None:
    """With the earlier values of each, which would otherwise count again."""
    with deletion.planning(store) as plan:
        score, stored = "row_id, row_table, metric", plan.now.stored("metrics")
        telling = f"select {score} from {stored} where {text_search.in_row('metrics', texts)}"
        plan.add_exactly("metrics", f"from {stored} where ({score}) in ({telling})")
        deletion.carry_out(store, plan)


def _discard_message(store: Store, run: str) -> None:
    with deletion.planning(store) as plan:
        telling = f"""from {plan.now.stored("runs")}
            where run = {literal(run)} and {_MESSAGE} is not null"""
        plan.add_exactly("runs", telling)
        # A moment later, so that the tombstones of the old records do not cover the new ones.
        plan.write(
            "runs",
            f"""select * replace (created_at + to_microseconds(1) as created_at,
                json_merge_patch(details, '{{"message": "(deleted)"}}')::varchar as details)
            {telling}""",
        )
        deletion.carry_out(store, plan)
