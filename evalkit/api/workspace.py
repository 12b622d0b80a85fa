"""The workspace, from which everything else is reached."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

import pandas as pd

from evalkit.api.case_sets import CaseSets
from evalkit.api.collections import SavedPrompts
from evalkit.api.copies import documents_holding
from evalkit.api.dataset import Dataset, SavedDatasets, explorer_of
from evalkit.api.evaluation import Evaluation, Evaluations, source_in_words
from evalkit.api.execution import Execution
from evalkit.api.label_queue import ImportedLabels
from evalkit.api.optimization import Optimization, Optimizations
from evalkit.api.outcomes import DryRun, Imported, Merged
from evalkit.api.removal import Removal, clean
from evalkit.core.errors import InputError, NotFoundError, WorkspaceError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.core.metric import Metric
from evalkit.core.values import several
from evalkit.display.cards import Card, Displayable
from evalkit.display.overview import workspace_card
from evalkit.evaluators import Cost, HumanFeedback, Speed
from evalkit.importers.context import Columns, ImportOptions, MetricOptions, Spelling, checked
from evalkit.importers.formats.format import Format
from evalkit.importers.frames import with_frames
from evalkit.importers.labels import import_labels
from evalkit.importers.pipeline import ImportSource, import_source
from evalkit.models.caller import new_caller
from evalkit.models.context import Logging, check_metadata
from evalkit.models.hooks import Capture, logging_client
from evalkit.models.model import Model
from evalkit.models.prices import Price, check_prices
from evalkit.models.privacy import Privacy
from evalkit.models.prompt import Prompt
from evalkit.optimize import job
from evalkit.optimize.plan import OptimizerConfig, SearchPlan
from evalkit.runs import evaluation as evaluation_records
from evalkit.runs.conversation import SimulatedUser
from evalkit.runs.evaluate import evaluate, scorer_for
from evalkit.runs.execution import Settings, list_executions
from evalkit.runs.scoring.grading import Interpret
from evalkit.runs.scoring.scorer import Scorer
from evalkit.store.annotations import give_feedback, give_label
from evalkit.store.check import find_problems
from evalkit.store.engine import new_database
from evalkit.store.merge import combine
from evalkit.store.selection import Selection
from evalkit.store.store import Store

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor

    from evalkit.display.widget import Explorer

Client = TypeVar("Client")


@interruptible
class Workspace(Displayable):
    """One folder of logs, results and metrics, which any number of processes may share.

    >>> ws = ek.open("evals")
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def path(self) -> str:
        """Where the workspace is."""
        return self._store.path

    # The tables

    @property
    def logs(self) -> Dataset:
        """The application's calls to models."""
        return Dataset(self, Selection(self._store, "logs"))

    @property
    def steps(self) -> Dataset:
        """What the application's agents, tools and retrievers did."""
        return Dataset(self, Selection(self._store, "steps"))

    @property
    def sessions(self) -> Dataset:
        """A row for each conversation in the logs."""
        return Dataset(self, Selection(self._store, "sessions"))

    @property
    def results(self) -> Dataset:
        """The current results: those that no later run has replaced."""
        return Dataset(self, Selection(self._store, "results"))

    @property
    def history(self) -> Dataset:
        """All results, current or not."""
        return Dataset(self, Selection(self._store, "history"))

    @property
    def evaluator_logs(self) -> Dataset:
        """The calls of judges, simulated users and the optimizer."""
        return Dataset(self, Selection(self._store, "evaluator_logs"))

    def sql(
        self, query: str, params: Mapping[str, Any] | None = None, **frames: Any
    ) -> pd.DataFrame:
        """Run DuckDB SQL over the tables that are datasets, `metrics` and `runs`.

        >>> ws.sql("select model, avg(cost) from logs where cost > $least group by 1", {"least": 0})
        >>> ws.sql("select * from logs join owners using (model)", owners=owners)

        Args:
            query: The SQL.
            params: Values for the `$name` placeholders in it. One that is a frame is a table.
            **frames: More tables, by name: DataFrames of pandas, polars, Arrow or DuckDB.
        """
        # A database of its own, so that no table or setting reaches another query or workspace.
        with new_database() as db:
            params = with_frames(db, params, frames)
            rows: pd.DataFrame = self._store.read(lambda now: now.sql(query, params).df(), db)
        return rows

    # Named things

    @property
    def cases(self) -> CaseSets:
        """The case sets, by name."""
        return CaseSets(self._store, self)

    @property
    def datasets(self) -> SavedDatasets:
        """The saved datasets, by name."""
        return SavedDatasets(self._store, self)

    @property
    def evaluations(self) -> Evaluations:
        """The evaluations, by name."""
        return Evaluations(self._store, self)

    @property
    def executions(self) -> pd.DataFrame:
        """A row for each execution, oldest first.

        The counts and the cost are of its current results, and the cost is NULL if that of any
        answer is unknown. `state` is `completed`, `in_progress` or `partial`, and `not_run` is
        what its unfinished runs lack, until they are replaced.
        `git_commit` is that of the folder from which the latest run was started.
        """
        return list_executions(self._store)

    @property
    def optimizations(self) -> Optimizations:
        """The optimizations, finished or not, by name."""
        return Optimizations(self._store)

    @property
    def prompts(self) -> SavedPrompts:
        """The saved prompts, by name."""
        return SavedPrompts(self._store)

    # Adding rows

    def capture(
        self,
        metadata: Mapping[str, Any] | None = None,
        *,
        prices: Mapping[str, Price] | None = None,
        provider: str | None = None,
        store_text: bool = True,
        redact: Callable[[str], str] | None = None,
    ) -> Capture:
        """Log every call to a model that this process makes, by any SDK on httpx or aiohttp.

        Inside a run, a scenario or an evaluation the calls are also cached, budgeted and linked to
        their result. A failure to log is a warning on the `evalkit` logger, never an exception.

        >>> ws.capture()  # From now on.
        >>> with ws.capture(store_text=False):  # Or just for a block.
        ...     my_app("Where is my order?")

        Args:
            metadata: Stored with every log. `ek.log_context` adds to it for single calls.
            prices: Your own prices, by the model's name.
            provider: What logs call the provider; by default it is told from the URL.
            store_text: False keeps tokens, cost and time, but no request or response.
            redact: Each text of a request or response passes through it before it is stored.
        """
        return Capture(self._logging(metadata, prices, provider, store_text, redact))

    def client(
        self,
        client: Client,
        metadata: Mapping[str, Any] | None = None,
        *,
        prices: Mapping[str, Price] | None = None,
        provider: str | None = None,
        store_text: bool = True,
        redact: Callable[[str], str] | None = None,
    ) -> Client:
        """What `capture` does, for one client of the openai, anthropic or google-genai package.

        It returns a copy with the same settings and connections. The original stays unlogged.

        >>> client = ws.client(OpenAI(), metadata={"app": "support"})
        """
        return logging_client(client, self._logging(metadata, prices, provider, store_text, redact))

    def span_processor(
        self,
        metadata: Mapping[str, Any] | None = None,
        *,
        prices: Mapping[str, Price] | None = None,
        provider: str | None = None,
        store_text: bool = True,
        redact: Callable[[str], str] | None = None,
    ) -> "SpanProcessor":
        """An OpenTelemetry processor that stores spans as steps, and calls to models as logs.

        It takes `capture`'s options. A call that `capture` or `client` sees too is one log.

        >>> tracer_provider.add_span_processor(ws.span_processor())
        """
        how = self._logging(metadata, prices, provider, store_text, redact)
        try:
            from evalkit.models.span_processor import StepProcessor
        except ImportError as error:
            raise InputError(
                "span_processor needs evalkit's `otel` extra: run `pip install opentelemetry-sdk`."
            ) from error
        return StepProcessor(how)

    def import_logs(
        self,
        source: ImportSource,
        *,
        format: str | Format | type[Format] | None = None,
        columns: Columns | None = None,
        defaults: Mapping[str, Any] | None = None,
        metrics: MetricOptions | None = None,
        prices: Mapping[str, Price] | None = None,
        skip_bad_rows: bool = False,
        **spelling: Unpack[Spelling],
    ) -> Imported:
        """Add calls to models to `ws.logs`, whole or not at all. Rows seen before add nothing.

        >>> ws.import_logs("calls.csv", columns={"duration_ms": "secs * 1000"})

        Args:
            source: A path, a glob, a folder, a list of those, a list of dicts, or a DataFrame of
                pandas, polars, Arrow or DuckDB. Formats and the usual names of columns are
                recognized. Other columns go to metadata.
            format: A `Format` or its name, such as "langfuse", in place of recognizing one.
                "table" reads plain rows, whatever they look like.
            columns: For one of our columns or a metric, the source's column, or SQL over its
                columns: `{"duration_ms": "secs * 1000"}`. None keeps a column from being matched.
            defaults: Values for our columns where the source has none.
            metrics: The columns that are scores, or for each its options: `scale`, `threshold`,
                `higher_is_better` and `kind`.
            prices: Your own prices by model, for rows that have no cost.
            skip_bad_rows: Whether to import the other rows, and list the bad ones in `skipped`.
            **spelling: `encoding`, `delimiter`, `decimal`, `day_first` or `sheet`, where a file
                leaves it open.

        Raises:
            InputError: If a file or a row cannot be read. The workspace is then unchanged.
        """
        given = {"columns": columns, "defaults": defaults, "metrics": metrics, "prices": prices}
        return self._import(
            source, "logs", **given, format=format, skip_bad_rows=skip_bad_rows, **spelling
        )

    def import_results(
        self,
        source: ImportSource,
        *,
        format: str | Format | type[Format] | None = None,
        columns: Columns | None = None,
        defaults: Mapping[str, Any] | None = None,
        metrics: MetricOptions | None = None,
        prices: Mapping[str, Price] | None = None,
        skip_bad_rows: bool = False,
        **spelling: Unpack[Spelling],
    ) -> Imported:
        """Add outputs and their scores to `ws.results`. The arguments are those of `import_logs`.

        A case with no `scenario` is named from its content, and repeats with no `iteration` are
        numbered. An earlier result of the same execution, variant, case and iteration is replaced.

        >>> ws.import_results("graded.csv", defaults={"execution": "v1"}, metrics=["correct"])
        """
        given = {"columns": columns, "defaults": defaults, "metrics": metrics, "prices": prices}
        return self._import(
            source, "results", **given, format=format, skip_bad_rows=skip_bad_rows, **spelling
        )

    def import_file(self, source: ImportSource, **arguments: Any) -> Imported:
        """Import logs or results, whichever the source holds, with `import_logs`' arguments.

        A table holds results if it has a scenario, an execution, an iteration or an expected
        answer, or if `metrics` is given.

        >>> ws.import_file("logs/popularity.eval").table
        'results'
        """
        return self._import(source, None, **arguments)

    def import_cloudflare(
        self,
        account: str,
        gateway: str,
        *,
        token: str | None = None,
        bodies: bool = False,
        base_url: str | None = None,
    ) -> Imported:
        """Pull a Cloudflare AI Gateway's logs, feedback and saved datasets.

        Each pull fetches only what is new, and one that is cut short goes on where it stopped.

        >>> ws.import_cloudflare("your-account-id", "your-gateway")

        Args:
            account: The account's id.
            gateway: The gateway's name. Logs get it as `cloudflare_gateway` in their metadata.
            token: An API token with AI Gateway Read; by default `CLOUDFLARE_API_TOKEN`.
            bodies: Whether to fetch the request and response of each new log. That takes two
                requests a log, where the rate limit allows about 220 a minute.
            base_url: The API's address; by default `CLOUDFLARE_BASE_URL`, else Cloudflare's.
        """
        from evalkit.importers.cloudflare import Gateway, pull

        with closing(Gateway(account, gateway, token, base_url)) as api:
            return Imported(pull(self._store, api, bodies=bodies))

    def feedback(self, row_id: str | Iterable[str], value: int | None) -> None:
        """Give logs or results a thumb: 1 up, -1 down, or None to clear it.

        >>> ws.feedback(ws.logs.head(1)["id"], 1)
        """
        give_feedback(self._store, row_id, value)

    def label(
        self,
        row_id: str | Iterable[str],
        metric: str,
        value: bool | float | str | None,
        *,
        scale: tuple[float, float] | None = None,
        higher_is_better: bool | None = None,
        reason: str | None = None,
        by: str | None = None,
        expected: str | None = None,
    ) -> None:
        """Store a person's score of logs or results as a metric.

        The column holds the mean of each person's newest label or, for classes, the commonest.

        >>> ws.label(ws.results.head(1)["id"], "human_ok", True, by="ann")

        Args:
            row_id: One id or several.
            metric: The column's name, such as `"human_ok"`.
            value: A bool, a number, a label, or None to clear it.
            scale: The lowest and highest score. Later labels of this metric keep it.
            higher_is_better: True unless it, or an earlier label, says otherwise.
            reason: Why, in words.
            by: Who gives it. Labels without a name count as one person's.
            expected: The right answer, which comes along when the row is added to `ws.cases`.
        """
        give_label(
            self._store,
            row_id,
            metric,
            value,
            scale=scale,
            higher_is_better=higher_is_better,
            reason=reason,
            by=by,
            expected=expected,
        )

    def import_labels(
        self,
        source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        by: str | None = None,
    ) -> ImportedLabels:
        """Store the labels that people saved from a queue's page. It is safe to repeat.

        >>> ws.import_labels("labels-ann.json")

        Args:
            source: A path, a glob, a folder or a list of those.
            by: Who gave them, in place of the name in the file.
        """
        return ImportedLabels(*import_labels(self._store, source, by))

    # Measuring and improving

    def execution(
        self,
        name: str = "Default",
        evaluators: Iterable[Any] = (),
        judge: Model | str | None = None,
        cache: bool = True,
        cache_ttl: timedelta | None = timedelta(days=14),
        caching_keys: Iterable[Any] = (),
        interpret: Callable[[Metric], Metric | None] | None = None,
        tags: Iterable[str] = (),
    ) -> Execution:
        """A named set of results to run cases in. Using a name again adds to that execution.

        >>> build = ws.execution("build-42", [ek.ExactMatch()])

        Args:
            name: Such as a build number or a branch.
            evaluators: What scores each result.
            judge: The model for evaluators that need one, and for a simulated user.
            cache: Whether to reuse model replies. Executions and processes share the cache.
            cache_ttl: How long a reply may be reused; None for ever.
            caching_keys: Values that a cached reply must also match, such as an index's version.
            interpret: Maps each `Metric` to another, or to None to leave it.
            tags: Tags for every result.
        """
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"An execution needs a name such as 'build-42', not {name!r}.")
        settings = Settings(
            store=self._store,
            name=name,
            evaluators=several(evaluators),
            judge=judge,
            cache=cache,
            cache_ttl=cache_ttl,
            caching_keys=several(caching_keys),
            interpret=interpret,
            tags=tuple(map(str, several(tags))),
        )
        return Execution(self, settings)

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

        >>> ws.evaluation("march", [ws.logs], [ek.Cost(), ek.Speed()]).summary()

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

        evaluation_records.run(
            self._store, name, chosen, list(filter(None, names)), score if scoring else None
        )
        return Evaluation(self._store, self, name)

    @overload
    def optimize(
        self,
        name: str,
        prompt: Prompt | str | Mapping[str, Prompt | str],
        config: OptimizerConfig | None = None,
        *,
        model: Model | str | Sequence[Model | str] | None = None,
        train: Any = None,
        validation: Any = None,
        test: Any = None,
        holdout: bool | None = None,
        evaluators: Sequence[Any] | None = None,
        weights: Mapping[str, float] | None = None,
        guards: Sequence[str] | None = None,
        caps: Mapping[str, float] | None = None,
        judge: Model | str | None = None,
        proposer: Model | str | Callable[..., Any] | None = None,
        notes: str | None = None,
        target: Callable[..., Any] | None = None,
        user: SimulatedUser | None = None,
        tune: Sequence[str] | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        max_calls: int | None = None,
        max_candidates: int | None = None,
        budget_usd: float | None = None,
        seed: int | None = None,
        dry_run: Literal[False] = False,
    ) -> Optimization: ...
    @overload
    def optimize(
        self,
        name: str,
        prompt: Prompt | str | Mapping[str, Prompt | str],
        config: OptimizerConfig | None = None,
        *,
        model: Model | str | Sequence[Model | str] | None = None,
        train: Any = None,
        validation: Any = None,
        test: Any = None,
        holdout: bool | None = None,
        evaluators: Sequence[Any] | None = None,
        weights: Mapping[str, float] | None = None,
        guards: Sequence[str] | None = None,
        caps: Mapping[str, float] | None = None,
        judge: Model | str | None = None,
        proposer: Model | str | Callable[..., Any] | None = None,
        notes: str | None = None,
        target: Callable[..., Any] | None = None,
        user: SimulatedUser | None = None,
        tune: Sequence[str] | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        max_calls: int | None = None,
        max_candidates: int | None = None,
        budget_usd: float | None = None,
        seed: int | None = None,
        dry_run: Literal[True],
    ) -> DryRun: ...
    def optimize(
        self,
        name: str,
        prompt: Prompt | str | Mapping[str, Prompt | str],
        config: OptimizerConfig | None = None,
        *,
        model: Model | str | Sequence[Model | str] | None = None,
        train: Any = None,
        validation: Any = None,
        test: Any = None,
        holdout: bool | None = None,
        evaluators: Sequence[Any] | None = None,
        weights: Mapping[str, float] | None = None,
        guards: Sequence[str] | None = None,
        caps: Mapping[str, float] | None = None,
        judge: Model | str | None = None,
        proposer: Model | str | Callable[..., Any] | None = None,
        notes: str | None = None,
        target: Callable[..., Any] | None = None,
        user: SimulatedUser | None = None,
        tune: Sequence[str] | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        max_calls: int | None = None,
        max_candidates: int | None = None,
        budget_usd: float | None = None,
        seed: int | None = None,
        dry_run: bool = False,
    ) -> Optimization | DryRun:
        """Search for a better prompt, and measure its gain on cases that the search never saw.

        The same call resumes a search that was interrupted or killed, and returns a finished one
        without running anything. No result is added to `ws.results`.

        >>> found = ws.optimize("v2", prompt, model="gpt-5-mini", train=cases, evaluators=checks)

        Args:
            name: Its name in `ws.optimizations`.
            prompt: The baseline, or its name in `ws.prompts`. Or a dict of those, for a target
                with stages, which takes it as `prompts`.
            config: Settings to start from. `ek.OptimizerConfig` describes each of them, with its
                default; one that is given here, and is not None, takes its place.
            dry_run: Only estimate the calls and the cost.

        Raises:
            InputError: Before anything is spent, if the settings cannot work.
            StopError: An outage stopped the search, which is kept and can resume.
        """
        arguments = locals()
        if not isinstance(config, OptimizerConfig | None):
            raise InputError(f"config= takes an ek.OptimizerConfig(...), not {config!r:.80}.")
        settings: dict[str, Any] = {}
        for field in dataclasses.fields(OptimizerConfig):
            value = arguments[field.name]
            value = getattr(config or OptimizerConfig(), field.name) if value is None else value
            settings[field.name] = value.to_cases() if isinstance(value, Dataset) else value

        def saved(given: Prompt | str) -> Prompt:
            if isinstance(given, str) and given not in self.prompts:
                raise NotFoundError(
                    f"There is no saved prompt {given!r:.80}. {suggest(given, self.prompts)} "
                    "To start from a text, pass ek.Prompt('name', system=...)."
                )
            return self.prompts[given] if isinstance(given, str) else given

        baseline = (
            {stage: saved(given) for stage, given in prompt.items()}
            if isinstance(prompt, Mapping)
            else saved(prompt)
        )
        plan = SearchPlan(self._store, name, baseline, OptimizerConfig(**settings), dry_run)
        if dry_run:
            return DryRun.of_search(plan)
        job.optimize(self._store, plan)
        return self.optimizations[name]

    def explore(
        self, *views: str, evaluators: Sequence[Any] = (), judge: Model | str | None = None
    ) -> "Explorer[Dataset]":
        """Open the explorer in a notebook. Its `.dataset` is whatever is selected on screen.

        >>> ws.explore("results", "compare")

        Args:
            *views: The tabs to show, of "logs", "results", "steps", "sessions", "compare",
                "history", "datasets", "cases", "evaluations" and "label". By default all.
            evaluators: Your own, to offer in the Evaluations view beside the built-in ones.
            judge: The model for those that need one, unless another is named there.
        """
        return explorer_of(self, views, evaluators=evaluators, judge=judge)

    # Upkeep

    def merge(self, other: "str | os.PathLike[str] | Workspace") -> Merged:
        """Bring in another workspace, such as main's results or a shard. It is safe to repeat.

        Rows, metrics, feedback and saved things come along; the response cache does not.
        Rows that were deleted here stay deleted, and the other's deletions delete nothing here.

        >>> ws.merge("shards/2")
        """
        theirs = other._store if isinstance(other, Workspace) else Store(other, create=False)
        combined = combine(self._store, theirs, partial(documents_holding, theirs))
        logs, results = combined.rows["logs"], combined.rows["results"]
        added, duplicates = logs.added + results.added, logs.duplicates + results.duplicates
        return Merged(added, duplicates, combined.conflicts, combined.deleted, combined.left_out)

    def clean(
        self,
        *,
        replaced: bool = False,
        keep_executions: int | None = None,
        orphans: bool = False,
        dry_run: bool = False,
    ) -> Removal:
        """Drop expired cache entries and, only when asked, old results. Logs always stay.

        Before it removes any result, it prints what will go.

        >>> ws.clean(replaced=True, dry_run=True)

        Args:
            replaced: Also remove the results that later runs have replaced.
            keep_executions: Also remove the results of all but this many executions, those
                written to last.
            orphans: Also remove the metrics, feedback and judges' calls of rows that are gone,
                and accept the loss of missing files. `check` reports both.
            dry_run: Only say what would go.
        """
        return clean(self._store, replaced, keep_executions, orphans=orphans, dry_run=dry_run)

    def check(self) -> None:
        """Verify that every file is there and whole. An error lists what is wrong.

        >>> ws.check()
        """
        if problems := find_problems(self._store):
            raise WorkspaceError("\n".join(problems))

    def flush(self) -> None:
        """Write buffered rows to Parquet now, for outside readers. evalkit's own need no flush.

        >>> ws.flush()
        """
        self._store.flush()

    def close(self) -> None:
        """Write buffered rows and let go of the folder's files, as leaving a `with` block does.

        Windows moves or removes a folder only after this. Any later use opens the files again.

        >>> ws.close()
        """
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _logging(
        self,
        metadata: Mapping[str, Any] | None,
        prices: Mapping[str, Price] | None,
        provider: str | None,
        store_text: bool,
        redact: Callable[[str], str] | None,
    ) -> Logging:
        if redact is not None and not callable(redact):
            raise InputError(f"redact= takes a function from text to text, not {redact!r}.")
        privacy = Privacy(store_text, redact)
        return Logging(
            self._store, check_metadata(metadata), check_prices(prices), provider, privacy
        )

    def _import(self, source: ImportSource, table: str | None, /, **arguments: Any) -> Imported:
        options = ImportOptions(
            **{name: x for name, x in checked(arguments).items() if x is not None}
        )
        return Imported(import_source(self._store, source, table, options))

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
            label = label or dataset.name or source_in_words(dataset._rows.table, dataset.filter)
            while label in chosen:
                label += f" ({len(chosen) + 1})"
            chosen[label] = dataset._rows
        return chosen

    def _card(self) -> Card:
        return workspace_card(self._store)


@interruptible
def open(
    path: str | os.PathLike[str] = "evals",
    *,
    create: bool = True,
    read_only: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Workspace:
    """Open the workspace in a folder.

    >>> ws = ek.open("evals")

    Args:
        path: The folder, or an `s3://bucket/prefix`.
        create: Whether to make a workspace if there is none.
        read_only: Write nothing. A local folder that cannot be written opens so by itself.
        storage_options: For S3, arguments of `pyarrow.fs.S3FileSystem`, such as `region`.
    """
    store = Store(path, create=create, read_only=read_only, storage_options=storage_options)
    return Workspace(store)
