"""The one class for logs, steps, sessions, results and history."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import pandas as pd
import pyarrow as pa

from evalkit.analysis import agreement, classes, repeats
from evalkit.analysis.best import best
from evalkit.analysis.compare import Evidence, compare, compare_datasets
from evalkit.analysis.drift import find_shifts
from evalkit.analysis.failure_modes import failures_of
from evalkit.analysis.measures import MacroF1, Percentile
from evalkit.analysis.slices import find_slices
from evalkit.analysis.summary import summarize, tradeoffs
from evalkit.analysis.topics import find_topics
from evalkit.api.alignment import Alignment
from evalkit.api.best import Best
from evalkit.api.collections import Named
from evalkit.api.comparison import Agreement, Comparison, Slices
from evalkit.api.label_queue import LabelQueue
from evalkit.api.outcomes import DryRun
from evalkit.api.ranking import Ranking
from evalkit.api.removal import Removal, delete_rows, drop_metric
from evalkit.api.topics import Drift, FailureModes, Topics, modes_of
from evalkit.core.concurrency import run_sync
from evalkit.core.errors import InputError, whole_number
from evalkit.core.interrupts import interruptible
from evalkit.core.stamps import now
from evalkit.core.values import Names, several
from evalkit.display.cards import Card, Displayable
from evalkit.display.overview import dataset_card
from evalkit.evaluators.judged import Rubric
from evalkit.evaluators.pairwise import Pairwise
from evalkit.evaluators.protocol import Evaluator, as_evaluator
from evalkit.importers.export import export, frame_columns, with_definitions
from evalkit.importers.files import PathLike
from evalkit.models.caller import DEFAULT_CONCURRENCY, new_caller
from evalkit.models.embeddings import Embed
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.optimize.alignment import align
from evalkit.runs.cluster import Engine
from evalkit.runs.evaluate import estimate, evaluate, scorer_for
from evalkit.runs.replay import to_cases
from evalkit.runs.scoring import pairs
from evalkit.runs.scoring.grading import Interpret
from evalkit.runs.scoring.scorer import model_of
from evalkit.store import frames, frozen
from evalkit.store.frames import in_pieces
from evalkit.store.labels import labels_table
from evalkit.store.selection import Selection, rescored
from evalkit.store.store import Store

if TYPE_CHECKING:
    from evalkit.display.charts.plots import Plots
    from evalkit.display.views.scope import Host
    from evalkit.display.widget import Explorer

Measured = str | Evaluator | MacroF1 | Percentile
Metrics = Measured | Sequence[Measured] | None


@interruptible
class Dataset(Displayable):
    """A lazy filter over one of a workspace's tables. It reads rows only when asked about them.

    >>> slow = ws.logs.where(duration_ms=ek.gt(2000))

    Attributes:
        name: The name under which it was saved, or None.
    """

    def __init__(self, workspace: "Host", rows: Selection, name: str | None = None) -> None:
        self._workspace = workspace
        self._rows = rows
        self.name = name
        self._reported: tuple[str, ...] = ()  # Columns that `evaluate` added to the summary.

    @property
    def columns(self) -> list[str]:
        """The names of the columns, metrics last."""
        return list(self._rows.columns())

    @property
    def filter(self) -> str:
        """The filter in words; empty if there is none."""
        return self._rows.describe()

    # Choosing rows

    def where(self, /, *sql: str, **matches: Any) -> "Dataset":
        """Keep the rows that meet every condition.

        >>> ws.logs.where(model="gpt-5-mini", duration_ms=ek.gt(2000))

        Args:
            *sql: Conditions in DuckDB's SQL, such as `"tokens_out > 2 * tokens_in"`.
            **matches: For any column, metric or metadata key: a value, a list (any of), None
                (missing), or a filter such as `ek.gt(2000)`. `metadata={...}` matches pairs, and
                `metadata_key=` and `metadata_value=` match either alone.
        """
        return self._derive(self._rows.where(*sql, **matches))

    def sample(self, n: int, seed: int = 0) -> "Dataset":
        """Up to `n` random rows, the same ones for the same seed. Later rows do not join them.

        >>> ws.logs.sample(100).evaluate([ek.MaxLength(500)])
        """
        return self._derive(self._rows.sample(n, seed))

    def save(self, name: str, *, replace: bool = True) -> "Dataset":
        """Keep this filter in `ws.datasets`. It is live: rows that arrive later join it.

        >>> ws.logs.where(feedback=-1).save("complaints")

        Args:
            name: Its name.
            replace: Whether it may take the place of a saved dataset of that name.
        """
        rows = frozen.with_own_lists(self._rows, "datasets", name)
        if not rows.store.documents.put("datasets", name, rows.dump(), overwrite=replace):
            raise InputError(f"There is a dataset {name!r} already. Choose another name.")
        return Dataset(self._workspace, rows, name)

    # Reading them

    def __len__(self) -> int:
        return self._rows.count()

    def df(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """The rows in order of time, with values as they were given: metadata is a dict.

        Where some row needs them, `metric_errors` and `run_details` follow the metrics. With
        them, an import of the frame keeps errors as errors, and a partial run as partial.

        >>> ws.logs.df(["input", "output", "cost"])
        """
        rows, added = frame_columns(self._rows) if columns is None else (self._rows, {})
        table = frames.load(rows, _listed(columns), *_named(added))
        unused = [name for name in added if table[name].null_count == len(table)]
        return with_definitions(frames.to_frame(table.drop_columns(unused)), self._rows)

    def arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows in order of time, as SQL shows them: what is not text is JSON text.

        >>> ws.logs.arrow(["model", "cost"])
        """
        return frames.load(self._rows, _listed(columns)).drop_columns(["json_fields"])

    def head(self, n: int = 5) -> pd.DataFrame:
        """The first `n` rows, as `df` gives them.

        >>> ws.results.head(3)
        """
        return frames.to_frame(self._rows.page(limit=whole_number("n", n, least=0)))

    def batches(
        self, size: int = 100_000, columns: Sequence[str] | None = None
    ) -> Iterator[pd.DataFrame]:
        """The rows in DataFrames of up to `size`, for more rows than fit in memory.

        >>> longest = max(part["duration_ms"].max() for part in ws.logs.batches(50_000))
        """
        size = whole_number("size", size)
        rows, added = frame_columns(self._rows) if columns is None else (self._rows, {})
        for batch in in_pieces(rows, _listed(columns), [*_named(added), "json_fields"], size):
            yield with_definitions(frames.to_frame(pa.Table.from_batches([batch])), self._rows)

    def to_cases(self) -> pd.DataFrame:
        """These rows as cases for `run()`, to replay them on another model or prompt.

        A log's whole conversation is the `input`, and its id the `scenario`. The old answer is
        `previous_output`, never `expected`. Logs with equal inputs give one case, that of the
        first, and `times_asked` counts them. Results give back the cases that they ran.

        >>> cases = ws.logs.where(feedback=-1).to_cases()
        """
        return to_cases(self._rows)

    def export(self, path: PathLike) -> Path:
        """Write the rows, with their metrics, to a file, and return its path.

        Every format imports back to equal rows. In CSV and Excel, text that a spreadsheet
        would run as a formula stays text.

        >>> ws.results.where(execution="v2").export("v2.parquet")

        Args:
            path: Ends in .parquet, .jsonl, .csv, .tsv or .xlsx; text may be gzipped with .gz.
                A file that is there is replaced once the new one is whole.
        """
        return export(self._rows, path)

    # Scoring them

    @overload
    def evaluate(
        self,
        evaluators: Iterable[Any] | Evaluator | Callable[..., Any],
        judge: Model | str | None = None,
        *,
        interpret: Interpret | None = None,
        concurrency: int | None = None,
        budget_usd: float | None = None,
        cache: bool = True,
        batch: bool = False,
        engine: Engine = "local",
        dry_run: Literal[False] = False,
    ) -> "Dataset": ...
    @overload
    def evaluate(
        self,
        evaluators: Iterable[Any] | Evaluator | Callable[..., Any],
        judge: Model | str | None = None,
        *,
        interpret: Interpret | None = None,
        concurrency: int | None = None,
        budget_usd: float | None = None,
        cache: bool = True,
        batch: bool = False,
        engine: Engine = "local",
        dry_run: Literal[True],
    ) -> DryRun: ...
    def evaluate(
        self,
        evaluators: Iterable[Any] | Evaluator | Callable[..., Any],
        judge: Model | str | None = None,
        *,
        interpret: Interpret | None = None,
        concurrency: int | None = None,
        budget_usd: float | None = None,
        cache: bool = True,
        batch: bool = False,
        engine: Engine = "local",
        dry_run: bool = False,
    ) -> "Dataset | DryRun":
        """Score every row, and return this dataset with a column for each metric.

        A row whose own call failed gets an error and no value. So does one on which an evaluator
        fails, unless it has a score already: it keeps that, and a warning says so.
        If scoring is interrupted, what has been scored is kept. If the dataset filters on a metric
        that this call writes, the one returned holds the rows scored since the call began.

        >>> ws.results.evaluate([ek.ExactMatch(), ek.MaxLength(200)]).summary()

        Args:
            evaluators: Built-in evaluators, or functions that ask for columns by name.
            judge: The model for evaluators that need one.
            interpret: Maps each `Metric` to another, or to None to leave it.
            concurrency: How many rows to work on at once. By default 16 for judges and async
                functions, and one for plain functions.
            budget_usd: The most to spend on judges.
            cache: Whether judges' replies may come from the cache.
            batch: Send judges' calls through OpenAI's or Anthropic's batch API, at half the
                price, and wait for them. After an interrupt the same call picks them up.
            engine: "ray" spreads the rows over the cluster that `ray.init()` connected to.
            dry_run: Call no model and store nothing, but return the likely calls and cost.
        """
        evaluators = [as_evaluator(each) for each in several(evaluators)]
        scorer = scorer_for(self._rows, evaluators, judge, interpret, concurrency)
        caller = new_caller(
            self._rows.store,
            cache=cache,
            budget_usd=budget_usd,
            concurrency=concurrency,
            batch=batch,
        )
        if dry_run:
            return DryRun.of_judging(estimate(self._rows, scorer, caller))
        started = now()
        names = evaluate(self._rows, scorer, caller, engine)
        scored = rescored(self._rows, names, started)
        reports = [each.reports for each in evaluators if each.reports]
        if scored is self._rows and not reports:
            return self
        dataset = self._derive(scored)
        dataset.name = self.name if scored is self._rows else None
        dataset._reported = (*self._reported, *reports)
        return dataset

    @overload
    def rank(
        self,
        pairwise: Pairwise | None = None,
        *,
        by: str | Sequence[str] | None = None,
        judge: Model | str | None = None,
        baseline: Any = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        budget_usd: float | None = None,
        cache: bool = True,
        dry_run: Literal[False] = False,
    ) -> Ranking: ...
    @overload
    def rank(
        self,
        pairwise: Pairwise | None = None,
        *,
        by: str | Sequence[str] | None = None,
        judge: Model | str | None = None,
        baseline: Any = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        budget_usd: float | None = None,
        cache: bool = True,
        dry_run: Literal[True],
    ) -> DryRun: ...
    def rank(
        self,
        pairwise: Pairwise | None = None,
        *,
        by: str | Sequence[str] | None = None,
        judge: Model | str | None = None,
        baseline: Any = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        budget_usd: float | None = None,
        cache: bool = True,
        dry_run: bool = False,
    ) -> Ranking | DryRun:
        """Have a judge compare variants' answers to each case, and return a leaderboard.

        >>> ws.results.rank(ek.Pairwise("It is clearer."), by="prompt", judge="gpt-5-mini")

        Args:
            pairwise: The criteria, as `ek.Pairwise("...")`; by default, general helpfulness.
            by: The columns that tell variants apart; by default those that vary.
            judge: The model that chooses. It sees each pair twice, with the order swapped.
            baseline: Compare each variant only with this one, in place of all with all.
            concurrency: How many calls to make at once.
            budget_usd: The most to spend. Verdicts are cached, so calling again resumes.
            cache: Whether verdicts may come from the cache.
            dry_run: Call no model, but return the likely calls and cost.
        """
        pairwise = Pairwise() if pairwise is None else pairwise
        if not isinstance(pairwise, Pairwise):
            raise InputError(f'rank takes ek.Pairwise("criteria") and by=..., not {pairwise!r}.')
        model = model_of(pairwise, judge)
        assert model is not None
        shown = pairs.showings(self._rows, by, baseline)
        store = self._rows.store
        caller = new_caller(store, cache=cache, budget_usd=budget_usd, concurrency=concurrency)
        if dry_run:
            return DryRun.of_judging(run_sync(pairs.estimate_all(shown, pairwise, model, caller)))
        caller.check([model])
        return Ranking(pairs.judge_all(store, shown, pairwise, model, caller, concurrency))

    # Statistics

    def summary(
        self,
        by: Names = None,
        metrics: Metrics = None,
        *,
        include_errors: bool = False,
        cluster: str | None = None,
        calibrate: Mapping[str, str] | None = None,
        percentiles: bool = False,
        simultaneous: bool = False,
    ) -> pd.DataFrame:
        """Each metric's mean with its 95% interval, for each group.

        `n` counts cases for results, whose repeats are averaged first, and rows for logs. Unlike
        things, such as two texts of a prompt or two judges, get rows of their own. Rows that
        share a session, an event or a `context` widen the interval, and `clusters` counts those.

        >>> ws.results.summary(by="prompt", metrics=["exact_match", "cost"])

        Args:
            by: Columns, metadata keys, or "hour", "day", "week" or "month". By default, whichever
                of execution, target, model and prompt vary.
            metrics: Metrics, their evaluators, numeric columns, "error_rate", `ek.MacroF1` or
                `ek.Percentile`. By default, every metric present but topics or, if there is none,
                `cost`, `duration_ms` and `thumbs_up`.
            include_errors: Whether the cost, duration and tokens of failed calls count too.
            cluster: A column or metadata key whose rows are not independent, such as a user's id.
                Each cluster then weighs the same in the mean, and `n` counts those.
            calibrate: Maps a judge's metric to one that people gave, on rows chosen at random or
                by the judge's verdict. The mean is then corrected for the judge's bias.
            percentiles: Whether to add p50, p95 and p99 for what has no scale, such as duration.
            simultaneous: Whether to widen the intervals so that they hold for all groups at once,
                as they must if you then pick the best.
        """
        return summarize(
            self._rows,
            by,
            _metric_names(metrics),
            include_errors=include_errors,
            cluster=cluster,
            calibrate=calibrate,
            percentiles=percentiles,
            simultaneous=simultaneous,
            reported=self._reported,
        )

    def compare(
        self,
        by: Names = None,
        baseline: Any = None,
        metrics: Metrics = None,
        *,
        candidates: Any = None,
        include_errors: bool = False,
        cluster: str | None = None,
    ) -> "Comparison[Dataset]":
        """Say whether each variant is better than a baseline, worse, or not clearly different.

        Results are paired on the cases that have the same name and content. Logs are unpaired.

        >>> ws.results.compare(by="prompt", baseline="one-word")

        Args:
            by: The columns or metadata keys that tell variants apart, as for `summary`.
            baseline: A value of `by`, a Prompt or a Model or, for several columns, a tuple or dict
                of those. By default, the oldest variant. "previous" sets the newest against the
                one before it, and another dataset sets this one against that.
            metrics: As for `summary`.
            candidates: The variant, or a list of those, to compare with it. By default, all.
            include_errors: As for `summary`.
            cluster: As for `summary`.

        Raises:
            InputError: If something else could explain a difference, such as another judge or
                another mix of models.
        """
        if isinstance(by, Dataset):
            raise InputError(
                "To compare two datasets, name the baseline: this.compare(baseline=other)."
            )
        if isinstance(baseline, Dataset):
            if by is not None or candidates is not None:
                raise InputError(
                    "Two datasets are compared whole, without by= or candidates=. Narrow each "
                    "with where()."
                )
            sides = (baseline.name, baseline._rows), (self.name, self._rows)
            names = _metric_names(metrics)
            made = compare_datasets(*sides, names, include_errors=include_errors, cluster=cluster)
            return self._comparison(made)
        made = compare(
            self._rows,
            by,
            _variant_name(baseline),
            _metric_names(metrics),
            candidates=_variant_name(candidates),
            include_errors=include_errors,
            cluster=cluster,
        )
        return self._comparison(made)

    def best(self, metric: Measured | None = None, by: Names = None) -> Best:
        """Name the variants that may be the best. Errors count against a variant.

        >>> results.best("exact_match").contenders

        Args:
            metric: A metric, its evaluator or a numeric column. By default the one that a race
                went by, or else the only metric.
            by: The columns or metadata keys that tell variants apart, as for `summary`.
        """
        return Best(best(self._rows, next(iter(_metric_names(metric) or ()), None), by))

    def slices(self, metric: str | None = None) -> "Slices[Dataset]":
        """Search labels, tags, metadata, scenario groups and length for where a metric is worst.

        Of the slices found, at most 5% are expected to be chance. Each opens as a dataset.

        >>> ws.results.slices("exact_match").df()
        """
        return Slices(find_slices(self._rows, metric), self._derive)

    def reliability(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """For each k, the chance that a case passes any of k tries (pass@k) and all (pass^k).

        An error is a failed try. A case with fewer than k repeats is `missing`.

        >>> ws.results.reliability("exact_match")
        """
        return repeats.reliability(self._rows, metric, by)

    def flaky(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """The cases that pass in some repeats and not in others, the least predictable first.

        >>> ws.results.flaky("exact_match")
        """
        return repeats.flaky(self._rows, metric, by)

    def confusion(self, metric: str | None = None) -> pd.DataFrame:
        """How many results have each `expected` (down) and each label (across).

        >>> ws.results.confusion()

        Args:
            metric: A label metric, or "output". By default the only label metric, or the output.
        """
        return classes.confusion(self._rows, metric)

    def confusions(
        self, metric: str | None = None, by: Names = None, limit: int = 10
    ) -> pd.DataFrame:
        """Each variant's commonest mistakes, with the `share` of the expected class that they take.

        >>> results.confusions(limit=20)

        Args:
            metric: As in `confusion`.
            by: As in `summary`.
            limit: The most pairs of labels for each group.
        """
        return classes.confusions(self._rows, metric, by, limit)

    def precision_recall(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """Each class's precision, recall and F1 against `expected`; `metric` is as in `confusion`.

        An error lowers the recall of its case's class. A case's repeats share one vote.

        >>> ws.results.precision_recall(by="model")
        """
        return classes.precision_recall(self._rows, metric, by)

    def label_queue(
        self, metric: str, n: int = 300, guide: Names = None, seed: int = 0
    ) -> LabelQueue:
        """Choose the rows whose labels say most about all of these, guided by judges' verdicts.

        How each was chosen is recorded, so `summary` and `agreement` weigh the labels rightly.
        The same call opens the same queue again, and a larger `n` extends it.

        >>> results.label_queue("human_ok", n=300, guide="correct").page("label.html")

        Args:
            metric: The metric that is to hold the labels.
            n: How many rows to label.
            guide: The metric or metrics that people are checking. By default, up to three that
                evaluators gave. With `[]`, every row has the same chance.
            seed: Fixes the random choices.
        """
        return LabelQueue(self._rows, metric, n, guide, seed)

    def labels(self, metric: str | None = None) -> pd.DataFrame:
        """Each person's newest label of each row, with `by`, `reason` and `expected`.

        >>> results.labels("human_ok")
        """
        return labels_table(self._rows, metric)

    def agreement(self, judge_metric: str, human_metric: str | Sequence[str]) -> Agreement:
        """How many bad answers a judge catches, how many good ones it fails, and how far it agrees.

        >>> ws.results.agreement("right_label", "exact_match").kappa

        Args:
            judge_metric: The judge's metric.
            human_metric: The metric that a person gave, or a list of several people's.
        """
        return Agreement(agreement.agreement(self._rows, judge_metric, human_metric))

    def align(
        self,
        rubric: Rubric,
        labels: str,
        *,
        judge: Model | str | None = None,
        proposer: Model | str | Callable[..., Any] | None = None,
        notes: str | None = None,
        max_calls: int | None = None,
        budget_usd: float | None = None,
        concurrency: int | None = None,
        seed: int = 0,
    ) -> Alignment:
        """Improve a rubric's agreement with people, and measure it on held-out labels.

        The same call resumes a search that was interrupted, and recalls one that has finished.

        >>> results.align(ek.Rubric("It is right."), "human_ok", judge="gpt-5-mini").best

        Args:
            rubric: The rubric to start from.
            labels: The metric that holds people's verdicts or scores.
            judge: The model that applies the rubric.
            proposer: A model that rewrites the criteria, or a function from a Rubric and a
                DataFrame of its mistakes to new criteria. Without one, only examples are chosen.
            notes: Guidance for the proposer, in plain words.
            max_calls: The most verdicts to ask for. By default ten for each label, up to 3,000.
            budget_usd: The most to spend, on the proposer too.
            concurrency: How many calls to make at once.
            seed: Decides which mistakes and examples are drawn, but not which labels are held out.
        """
        limits = {"max_calls": max_calls, "budget_usd": budget_usd, "concurrency": concurrency}
        plan = align(self._rows, rubric, labels, judge, proposer, notes, seed=seed, **limits)
        return Alignment(self._rows.store, plan)

    def tradeoffs(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """Each variant's quality, cost and duration; `frontier` marks those that no other beats.

        A variant is beaten when another is as good on all three and better on one. For a pass/fail
        metric, errors count as failures. Only the cases that every variant ran count.

        >>> ws.results.tradeoffs("exact_match")
        """
        return tradeoffs(self._rows, metric, by)

    # What goes wrong, and for whom

    def topics(
        self,
        n: int | None = None,
        of: str = "input",
        embed: Embed = None,
        judge: Model | str | None = None,
        name: str = "topic",
        sample: int | None = 50_000,
        *,
        budget_usd: float | None = None,
    ) -> "Topics[Dataset]":
        """Group the rows by what was asked, and give each its topic as a label.

        Topics are saved. A later call places the rows that have none, and calls what fits no
        topic "new". One with another `n`, `of` or `embed` replaces them.

        >>> ws.logs.topics().df()

        Args:
            n: How many topics to find. By default as many as the texts show, up to about 100.
            of: The column or metadata key to read. Of a conversation it reads the user's turns.
            embed: An ONNX model's name on Hugging Face, or its folder; an `ek.Model`, or the name
                of one; or a function from a list of texts to their vectors. By default
                all-MiniLM-L6-v2, which runs on this machine and needs the `topics` extra.
            judge: A model that names each topic, in one call. Without one, telling words do.
            name: The label's column.
            sample: The most rows to give a topic, chosen at random. None gives every row one.
            budget_usd: The most to spend on the judge and on an endpoint's embeddings.
        """
        caller = new_caller(self._rows.store, budget_usd=budget_usd)
        found = find_topics(self._rows, caller, n, of, embed, judge, name, sample)
        return Topics(found, self._derive)

    @overload
    def failure_modes(
        self,
        metric: str | None = None,
        judge: Model | str | None = None,
        *,
        embed: Embed = None,
        sample: int | None = None,
        budget_usd: float | None = None,
        dry_run: Literal[False] = False,
    ) -> "FailureModes[Dataset]": ...
    @overload
    def failure_modes(
        self,
        metric: str | None = None,
        judge: Model | str | None = None,
        *,
        embed: Embed = None,
        sample: int | None = None,
        budget_usd: float | None = None,
        dry_run: Literal[True],
    ) -> DryRun: ...
    def failure_modes(
        self,
        metric: str | None = None,
        judge: Model | str | None = None,
        *,
        embed: Embed = None,
        sample: int | None = None,
        budget_usd: float | None = None,
        dry_run: bool = False,
    ) -> "FailureModes[Dataset] | DryRun":
        """Group the failures by their failed steps, errors and reasons. Each opens as a dataset.

        >>> ws.results.failure_modes("exact_match").df()

        Args:
            metric: What they failed: a metric, "thumbs_up" or "error_rate". By default any. A
                score with no threshold fails in the worse half of its scale.
            judge: A model that says in a line what went wrong in each. Its lines are grouped.
            embed: As for `topics`.
            sample: The most failures to read, chosen at random: by default 10,000, or 200 with
                a judge.
            budget_usd: The most to spend. Replies are cached, so calling again resumes.
            dry_run: Call no model, but return the judge's likely calls and cost.
        """
        failures = failures_of(self._rows, metric)
        return modes_of(failures, self._derive, judge, embed, sample, budget_usd, dry_run)

    def drift(self, metric: Names = None) -> Drift:
        """Say whether a metric has moved over time, from when, and by how much.

        Rows that never change raise an alarm at most 5% of the time, however often this is run as
        they grow. A session counts once. An error is a failure of a pass/fail metric.

        >>> ws.logs.drift("thumbs_up").df()

        Args:
            metric: One or several of: a metric, a label such as "topic" for its mix, a numeric
                column, "thumbs_up" and "error_rate". By default every metric, those two, `cost`
                and `duration_ms`.
        """
        return Drift(find_shifts(self._rows, metric))

    # Showing them

    @property
    def plot(self) -> "Plots":
        """The charts, such as `plot.scores(by="model")`. Each is a plotly Figure."""
        from evalkit.display.charts.plots import Plots

        return Plots(self._rows)

    def report(
        self,
        path: str | os.PathLike[str] = "report.html",
        *,
        last: int = 10,
        by: str | Sequence[str] | None = None,
        baseline: Any = None,
        metrics: str | Sequence[str] | None = None,
        title: str | None = None,
        format: str | None = None,
    ) -> Path:
        """Write a report to share: overview, comparisons, history and cases.

        By default it compares the newest execution with the one before, and the newest one's
        variants with each other. Logs are compared by model.

        >>> ws.results.report("report.html")

        Args:
            path: The file. One that ends in `.html` works offline, `.json` is for programs, and
                `.md` fits in a pull request's comment.
            last: How many of the newest executions to cover.
            by: Compare by these columns instead, as `compare` does.
            baseline: The execution or variant to compare against.
            metrics: The metrics to show; by default all that the rows have.
            title: The heading; by default the name of a saved dataset.
            format: "html", "json" or "md", where the file's name does not say.

        Returns:
            The path.
        """
        from evalkit.display.report import write_report

        file = Path(path).expanduser()
        title = title or self.name or "Evaluation report"
        write_report(
            self._rows,
            file,
            format,
            last=last,
            by=by,
            baseline=baseline,
            metrics=metrics,
            title=title,
        )
        return file

    def explore(self, *views: str) -> "Explorer[Dataset]":
        """Filter, read and rate these rows in a notebook.

        >>> ws.logs.where(feedback=-1).explore()

        Args:
            *views: The tabs to show. By default just the rows. The others are
                "topics", "compare", "label", and for results "history".
        """
        return explorer_of(self._workspace, views, only=self._rows)

    # Deleting

    def delete(self, *, dry_run: bool = False) -> Removal:
        """Remove these rows from the disk, with their metrics, feedback, calls and cached replies.

        Current results take along the earlier results that they replaced. To undo a run and
        have the one before it back, delete from `ws.history` instead.

        Things that were made from the rows stay, such as results replayed from logs, and so does
        whatever else holds a text that the filter looks for. The outcome lists them as `copies`,
        and its `delete_copies()` removes them too. Only an import brings deleted rows back.

        >>> ws.logs.where(created_at=ek.lt("2026-01-01")).delete(dry_run=True)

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

    def _derive(self, rows: Selection) -> "Dataset":
        derived = Dataset(self._workspace, rows)
        derived._reported = self._reported
        return derived

    def _comparison(self, evidence: Evidence) -> "Comparison[Dataset]":
        explore = partial(explorer_of, self._workspace, only=evidence)
        return Comparison(evidence, partial(Dataset, self._workspace), explore)

    def _card(self) -> Card:
        return dataset_card(self._rows, self.name)

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError(
            "A dataset is a lazy filter. Narrow it with .where(...), or take its rows as a "
            "DataFrame with .df() or .head()."
        )

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            hint = "" if name.startswith("_") else " For columns and pandas' methods, call .df()."
            raise AttributeError(f"A dataset has no {name!r}.{hint}", name=name, obj=self)


class SavedDatasets(Named[Dataset]):
    """Saved filters by name. Each is live, and deleting one deletes no rows."""

    _kind = "datasets"
    _noun = "saved dataset"
    _columns = ("table", "filter", "rows")
    _how_to_add = 'Save one with ws.logs.where(...).save("name").'

    def __init__(self, store: Store, workspace: "Host") -> None:
        super().__init__(store)
        self._workspace = workspace

    def _open(self, name: str, document: dict[str, Any]) -> Dataset:
        return Dataset(self._workspace, Selection.load(self._store, document), name)

    def _describe(self, item: Dataset) -> tuple[Any, ...]:
        try:
            count = len(item)
        except InputError:  # A filter on a metric whose rows are gone must not hide the others.
            count = None
        return item._rows.table, item.filter, count


def explorer_of(
    workspace: "Host", views: Sequence[str] = (), **options: Any
) -> "Explorer[Dataset]":
    """The widget, with the options of `Router.of`."""
    from evalkit.display.views.router import Router
    from evalkit.display.widget import Explorer

    return Explorer(Router.of(workspace, partial(Dataset, workspace), views, **options))


def _named(columns: dict[str, str]) -> list[str]:
    return [f"{sql} as {name}" for name, sql in columns.items()]


def _listed(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    return [columns] if isinstance(columns, str) else list(columns)


def _metric_names(metrics: Metrics) -> list[str] | None:
    def names(given: Any) -> list[str]:
        if isinstance(given, MacroF1 | Percentile):
            return [given.name]
        if not isinstance(given, Evaluator):
            return [given]
        return [given.reports] if given.reports else given.metric_names() or [given.name]

    return None if metrics is None else [name for each in several(metrics) for name in names(each)]


def _variant_name(given: Any) -> Any:
    """What names variants, with each Prompt and Model in it as its column holds it."""
    if isinstance(given, list | tuple):
        return (list if isinstance(given, list) else tuple)(map(_variant_name, given))
    if isinstance(given, Mapping):
        return {column: _variant_name(value) for column, value in given.items()}
    if isinstance(given, Prompt):
        return given.name
    return given.label if isinstance(given, Model) else given
