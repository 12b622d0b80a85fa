"""A dataset's charts and report."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.api.rows import Rows

if TYPE_CHECKING:
    from evalkit.display.charts.plots import Plots


class Plotting(Rows):
    """A dataset's charts and report."""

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
