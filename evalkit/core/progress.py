"""The one progress bar: in a terminal, in a notebook, or for a watcher in another thread."""

import functools
import html
import io
import sys
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Self


class Watcher:
    """Takes the place of the bars of work in the background, and can interrupt that work.

    Attributes:
        n: How much of the present bar is done.
        total: How much there is to do.
        status: What would stand beside the bar, such as the spending.
        stop: Given a message, it interrupts the work as Ctrl-C would.
    """

    def __init__(self) -> None:
        self.n: float = 0
        self.total: float | None = None
        self.status = ""
        self.stop: Future[str] = Future()
        self._interrupted = False

    def interrupt_if_stopped(self) -> None:
        """Raise the interrupt, but only once, so that the work can store what it has."""
        if self.stop.done() and not self._interrupted:
            self._interrupted = True
            raise KeyboardInterrupt(self.stop.result())

    def update(self, n: float) -> None:
        self.n += n
        self.interrupt_if_stopped()

    def set_postfix_str(self, status: str, refresh: bool = True) -> None:
        self.status = status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def progress(description: str, total: float | None, unit: str = "rows") -> Any:
    """A tqdm bar that appears only once the work has taken a second.

    tqdm's own `TQDM_DISABLE=1` turns it off.
    """
    if watching := watcher.get():
        watching.n, watching.total = 0, total
        return watching
    from tqdm import tqdm

    options = {"desc": description, "total": total, "unit": f" {unit}", "delay": 1}
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _notebook_bar()(**options, file=io.StringIO())
    return tqdm(**options, dynamic_ncols=True)


def end_early(bar: Any) -> None:
    """Show a bar as full where it stands, since the rest of its work is not needed."""
    bar.total = bar.n


@functools.cache
def _notebook_bar() -> Any:
    from IPython.display import display
    from tqdm import tqdm

    class NotebookBar(tqdm):  # type: ignore[misc]
        """Plain HTML, since tqdm's widget shows as an error once its kernel is gone."""

        output: Any = None

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            usual = "{l_bar}{bar}{r_bar}" if self.total else None
            layout = self.bar_format or usual
            text = self.format_meter(
                **self.format_dict
                | {"ncols": None, "bar_format": layout and layout.replace("{bar}", "\0")}
            )
            before, _, after = (html.escape(part).strip("| ") for part in text.partition("\0"))
            bar = f'<progress value="{self.n}" max="{self.total}"></progress>' * bool(self.total)
            line = f"{before} {bar} {after}"
            shown = {
                "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{line}</div>',
                "text/plain": text.replace("\0", ""),
            }
            if self.output:
                self.output.update(shown, raw=True)
            else:
                self.output = display(shown, raw=True, display_id=True)
            return True

    return NotebookBar
