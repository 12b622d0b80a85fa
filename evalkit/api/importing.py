"""Importing logs and results."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from evalkit.api.base import WorkspaceBase
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import counted
from evalkit.importers.context import Columns, ImportOptions, MetricOptions, Spelling, checked
from evalkit.importers.formats.format import Format
from evalkit.importers.pipeline import ImportOutcome, ImportSource, import_source
from evalkit.models.prices import Price

_SKIPPED_SHOWN = 5


class Imported(Displayable):
    """What an import did.

    Attributes:
        table: "logs" or "results".
        added: How many rows were new.
        duplicates: How many were in the workspace already, or came twice.
        replaced: How many earlier results gave way to these. They stay in `ws.history`.
        format: The name of the format, or of each.
        mapping: For each of our columns that was filled, where it came from.
        metrics: The names of the metrics that came with the rows.
        higher_is_better: For each metric that has numbers, the direction that it was given.
        datasets: The names of the datasets that were saved.
        skipped: The `file`, `place` and `problem` of each row that `skip_bad_rows` left out.
        notes: What else there is to know.
    """

    def __init__(self, outcome: ImportOutcome) -> None:
        self.table = outcome.table
        self.added = outcome.added
        self.duplicates = outcome.duplicates
        self.replaced = outcome.replaced
        self.format = ", ".join(dict.fromkeys(outcome.sources.values()))
        sources = defaultdict(list)
        for ours, theirs in outcome.mapping:
            sources[ours].append(theirs)
        self.mapping = {ours: ", ".join(theirs) for ours, theirs in sources.items()}
        self.metrics = outcome.metrics
        self.higher_is_better = outcome.higher_is_better
        self.datasets = outcome.datasets
        self.skipped = pd.DataFrame(outcome.skipped, columns=["file", "place", "problem"])
        self.notes = outcome.notes
        self._outcome = outcome

    def _card(self) -> Card:
        first, *others = self._outcome.sources
        source = counted(len(others) + 1, "file") if others else Path(first).name
        facts = {"format": self.format, "added": self.added, "duplicates": self.duplicates}
        if len(self.skipped):
            facts["skipped"] = len(self.skipped)
        if self.metrics:
            facts["metrics"] = ", ".join(self.metrics)
        if self.datasets:
            facts["datasets"] = ", ".join(self.datasets)
        renamed = [pair for pair in self.mapping.items() if pair[0] != pair[1]]
        table = pd.DataFrame(renamed, columns=["column", "taken from"])
        return Card(
            f"Imported {counted(self.added, self.table[:-1])} from {source}",
            table if len(table) else None,
            facts=facts,
            sentences=self._sentences(),
            notes=self.notes,
        )

    def _sentences(self) -> list[str]:
        beside = self._outcome.beside
        sentences = []
        if same := [ours for ours, theirs in self.mapping.items() if ours == theirs]:
            sentences.append(f"Taken as named: {', '.join(same)}.")
        for word, direction in (("Higher", True), ("Lower", False)):
            if names := [name for name, x in self.higher_is_better.items() if x == direction]:
                sentences.append(f"{word} is better: {', '.join(names)}.")
        if self.replaced:
            earlier = counted(self.replaced, "earlier result")
            sentences.append(f"This replaced {earlier}, which ws.history keeps.")
        if not self.added and beside.get("metrics"):
            sentences.append(f"It stored {counted(beside['metrics'], 'new or changed score')}.")
        sentences += [
            f"It added {counted(beside[table], noun)} to ws.{table}."
            for table, noun in (("logs", "model call"), ("evaluator_logs", "judge call"))
            if table in beside
        ]
        if "feedback" in beside:
            sentences.append(f"The feedback on {counted(beside['feedback'], 'log')} changed.")
        for file, place, problem in self._outcome.skipped[:_SKIPPED_SHOWN]:
            sentences.append(
                f"Skipped {', '.join(filter(None, (Path(file).name, place)))}: {problem}"
            )
        if len(self.skipped) > _SKIPPED_SHOWN:
            sentences.append(f"`.skipped` lists all {len(self.skipped):,}.")
        return sentences


class Importing(WorkspaceBase):
    """Importing logs and results."""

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
            source: A path, a glob, a folder, a list of those, a DataFrame or a list of dicts.
                Formats and the usual names of columns are recognized. Other columns go to metadata.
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

    def _import(self, source: ImportSource, table: str | None, /, **arguments: Any) -> Imported:
        options = ImportOptions(
            **{name: x for name, x in checked(arguments).items() if x is not None}
        )
        return Imported(import_source(self._store, source, table, options))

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
