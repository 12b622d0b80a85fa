"""The one progress bar, for notebooks and terminals."""

from typing import Any


def progress(description: str, total: float | None, unit: str = "rows") -> Any:
    """A tqdm bar that appears only once the work has taken a second.

    tqdm's own `TQDM_DISABLE=1` turns it off.
    """
    from tqdm.auto import tqdm

    return tqdm(desc=description, total=total, unit=f" {unit}", delay=1, dynamic_ncols=True)


def end_early(bar: Any) -> None:
    """Show a bar as full where it stands, since the rest of its work is not needed."""
    bar.total = bar.n
    if hasattr(bar, "container"):  # A notebook's widget has a total of its own.
        bar.container.children[1].max = bar.n
