"""A named set of results, and the two ways to add to it: `run` and `scenario`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

from evalkit.api.dataset import Dataset
from evalkit.api.outcomes import DryRun
from evalkit.api.scenario import Scenario
from evalkit.core.errors import InputError, whole_number
from evalkit.core.interrupts import interruptible
from evalkit.core.stamps import new_run_id
from evalkit.core.values import several
from evalkit.display.cards import Card, Displayable
from evalkit.importers.cases import CaseSource, read_cases
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.runs.case import CaseRunner
from evalkit.runs.cluster import Engine
from evalkit.runs.conversation import SimulatedUser
from evalkit.runs.early_stop import EarlyStop, shuffled
from evalkit.runs.evaluate import prepare_for_batches
from evalkit.runs.execution import HandRun, Settings, list_executions
from evalkit.runs.race import Race
from evalkit.runs.resume import find_unfinished
from evalkit.runs.run import Kept, Plan, Run
from evalkit.runs.variants import Models, Prompts, Variant, variants
from evalkit.store.selection import Selection

if TYPE_CHECKING:
    from evalkit.display.views.scope import Host


@interruptible
class Execution(Displayable):
    """A named set of results, such as a CI build. `Workspace.execution` makes one."""

    def __init__(self, workspace: "Host", settings: Settings) -> None:
        # Made once here, so that a wrong evaluator or cache setting is refused at once.
        settings.scorer()
        settings.caller()
        self._workspace = workspace
        self._settings = settings
        self._by_hand = HandRun(settings, new_run_id())

    @property
    def name(self) -> str:
        """What the `execution` column of its results holds."""
        return self._settings.name

    @property
    def results(self) -> Dataset:
        """Its current results, from all of its runs and scenarios."""
        return Dataset(
            self._workspace, Selection(self._settings.store, "results").where(execution=self.name)
        )

    @overload
    def run(
        self,
        cases: CaseSource,
        *,
        models: Models = None,
        prompts: Prompts = None,
        target: Callable[..., Any] | None = None,
        label: str | None = None,
        user: SimulatedUser | None = None,
        repeats: int = 1,
        concurrency: int | None = None,
        timeout: float | None = 600,
        retries: int = 4,
        budget_usd: float | None = None,
        append: bool = False,
        resume: bool = False,
        until_clear: bool = False,
        until_best: bool | str = False,
        batch: bool = False,
        seed: int = 0,
        engine: Engine = "local",
        dry_run: Literal[False] = False,
    ) -> Dataset: ...
    @overload
    def run(
        self,
        cases: CaseSource,
        *,
        models: Models = None,
        prompts: Prompts = None,
        target: Callable[..., Any] | None = None,
        label: str | None = None,
        user: SimulatedUser | None = None,
        repeats: int = 1,
        concurrency: int | None = None,
        timeout: float | None = 600,
        retries: int = 4,
        budget_usd: float | None = None,
        append: bool = False,
        resume: bool = False,
        until_clear: bool = False,
        until_best: bool | str = False,
        batch: bool = False,
        seed: int = 0,
        engine: Engine = "local",
        dry_run: Literal[True],
    ) -> DryRun: ...
    def run(
        self,
        cases: CaseSource,
        *,
        models: Models = None,
        prompts: Prompts = None,
        target: Callable[..., Any] | None = None,
        label: str | None = None,
        user: SimulatedUser | None = None,
        repeats: int = 1,
        concurrency: int | None = None,
        timeout: float | None = 600,
        retries: int = 4,
        budget_usd: float | None = None,
        append: bool = False,
        resume: bool = False,
        until_clear: bool = False,
        until_best: bool | str = False,
        batch: bool = False,
        seed: int = 0,
        engine: Engine = "local",
        dry_run: bool = False,
    ) -> Dataset | DryRun:
        """Run every case with every model and prompt, or through your own function, and score it.

        Each result is stored as it finishes. To resume after an interrupt, call this again: the
        calls that were answered come from the cache.

        >>> build.run(cases, models=["gpt-5-mini", "gpt-5"], prompts=[prompt]).compare()

        Args:
            cases: A list of dicts, a DataFrame or a file.
            models: Models or their names.
            prompts: Prompts. With none, a case's `input` is the user's message.
            target: A function, sync or async, that asks by parameter name for `input`, any case
                field but the expected ones, `model`, `prompt`, `messages`, `iteration` or
                `client`. It returns its output, or an `ek.Output`.
            label: The target's name in results; by default the function's own.
            user: An `ek.SimulatedUser`, to turn each case's `goal` into a conversation.
            repeats: How often to run each case.
            concurrency: The cases under way at once: by default 16, but 1 for a sync target.
            timeout: The seconds that a target may take over a case, or a model over one attempt.
            retries: How often to repeat a call after a 5xx or a timeout; a 429 gets twice as many.
            budget_usd: The most to spend, judges included. At the limit, the run ends as partial.
            append: Replace only the results that this run repeats, not earlier runs as a whole.
            resume: If the last run of these variants stopped short, keep its results and run only
                the rest. That spares work which the cache cannot replay, such as your own tools'.
            until_clear: Stop once every variant is surely better or worse than the first.
            until_best: Race the variants: drop each once it cannot be the best, and stop when one
                is left. True goes by the first metric that is pass/fail or has a scale; a
                metric's name goes by that. `best()` on the results names the contenders.
            batch: Send the calls, judges' too, through OpenAI's or Anthropic's batch API, at half
                the price, and wait for them. After an interrupt the same call picks them up.
            seed: Fixes the order of the cases under `until_clear` and `until_best`.
            engine: "ray" spreads the cases over the cluster that `ray.init()` connected to.
            dry_run: Call nothing and store nothing, but estimate the calls and their cost.

        Returns:
            A `Dataset` of this run's own results, or the estimate.

        Raises:
            InputError: Before any call, if the arguments cannot work.
            EndpointError: The key is wrong, the model unknown or the endpoint down.
        """
        settings = self._settings
        repeats = whole_number("repeats", repeats)
        concurrency = None if concurrency is None else whole_number("concurrency", concurrency)
        if not isinstance(until_best, bool | str):
            raise InputError(f"until_best takes True or a metric's name, not {until_best!r:.80}.")
        if until_clear and until_best:
            raise InputError(
                "until_clear compares each variant with the first, and until_best looks for the "
                "best of all. Choose one."
            )
        if batch and target is not None:
            raise InputError(
                "batch=True cannot run a target, which makes its own calls and waits for each "
                "reply. Pass models= and prompts= instead, or run without batch= and send the "
                "judges' calls with results.evaluate(..., batch=True)."
            )
        if batch and until_clear:
            raise InputError(
                "batch=True sends every case at once, so until_clear could spare none. Leave one "
                "out, or use until_best, which sends a batch for each round."
            )
        listed = read_cases(cases)
        grid = variants(listed, models, prompts, target, label, simulated=user is not None)
        caller = settings.caller(
            budget_usd=budget_usd,
            concurrency=concurrency,
            timeout=timeout,
            retries=whole_number("retries", retries, least=0),
            batch=batch,
        )
        unfinished = find_unfinished(settings, grid, listed, repeats) if resume else None
        run_id = unfinished.run if unfinished else new_run_id()
        labels = {"execution": self.name, "run": run_id, "tags": settings.tags}
        runner = CaseRunner(
            caller,
            settings.scorer(concurrency=concurrency),
            user,
            settings.judge,
            timeout,
            labels=labels,
        )
        if batch:
            prepare_for_batches(runner.scorer, caller, engine)
        runner.check(grid, listed, dry_run)
        order = shuffled(listed, seed) if until_clear or until_best else listed
        early_stop = race = None
        if until_clear:
            early_stop = EarlyStop(grid, repeats, len(runner.scorer.evaluators), order)
        if until_best:
            metric = until_best if isinstance(until_best, str) else None
            race = Race(grid, repeats, runner.scorer, order, metric, batch)
        plan = Plan(
            execution=self.name,
            run=run_id,
            cases=order,
            variants=grid,
            repeats=repeats,
            concurrency=concurrency,
            append=append,
            early_stop=early_stop,
            race=race,
            reports=settings.reports,
            kept=unfinished.kept(settings, None if dry_run else caller) if unfinished else Kept(),
        )
        if dry_run:
            return DryRun.of_run(plan, runner)
        return Dataset(self._workspace, Run(settings.store, plan, runner, engine).execute())

    def scenario(
        self,
        name: str,
        iteration: int = 1,
        *,
        tags: Iterable[str] = (),
        caching_keys: Iterable[Any] = (),
        label: str | None = None,
        model: Model | str | None = None,
        prompt: Prompt | None = None,
    ) -> Scenario:
        """One case that your own code answers, in a `with` block that calls `evaluate`.

        >>> with build.scenario("refunds.late") as scenario:
        ...     scenario.evaluate("Late?", output=my_app("Late?"), expected="30 days")

        Args:
            name: The case's name. Dots group names into a tree.
            iteration: Which repeat this is. Each has its own replies in the cache.
            tags: Tags besides the execution's.
            caching_keys: Values that a cached reply must match, besides the execution's.
            label: What the result's `target` column holds.
            model: The model that your code uses, for the `model` column.
            prompt: The prompt that your code uses, for the `prompt` column.
        """
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A scenario needs a name such as 'refunds.late', not {name!r}.")
        if not isinstance(prompt, Prompt | None):
            raise InputError(f"prompt= takes an ek.Prompt, not {prompt!r:.80}.")
        return Scenario(
            self._by_hand,
            name,
            whole_number("iteration", iteration),
            Variant(None, label, model, prompt, by_hand=True),
            [str(tag) for tag in several(tags)],
            several(caching_keys),
        )

    def _card(self) -> Card:
        listed = list_executions(self._settings.store)
        found = listed[listed["execution"] == self.name].drop(columns="execution")
        title = f"Execution {self.name}"
        if found.empty:
            return Card(title, sentences=["No results yet. Add some with run() or scenario()."])
        known = found.iloc[0].dropna().items()
        facts = {str(name).replace("_", " "): value for name, value in known}
        if not facts["not run"]:
            del facts["not run"]
        return Card(title, facts=facts)
