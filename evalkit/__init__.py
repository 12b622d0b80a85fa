"""Evaluate LLM applications from a notebook: `ek.open(path)` is where everything starts."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from evalkit.api.public import *  # noqa: F403
    from evalkit.display.charts.figure import Figure as Figure
    from evalkit.display.charts.plots import Plots as Plots
    from evalkit.display.widget import Explorer as Explorer
else:
    # These load plotly or ipywidgets, so they wait until they are asked for by name.
    _HEAVY = {
        "Figure": "evalkit.display.charts.figure",
        "Plots": "evalkit.display.charts.plots",
        "Explorer": "evalkit.display.widget",
    }

    # Loaded on first use, because pytest imports this package for its plugin in every project.
    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return __dir__()
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _HEAVY and name not in (names := __dir__()):
            from evalkit.core.errors import suggest

            raise AttributeError(f"evalkit has no {name!r}. {suggest(name, names)}")
        globals()[name] = getattr(
            importlib.import_module(_HEAVY.get(name, "evalkit.api.public")), name
        )
        return globals()[name]

    def __dir__() -> list[str]:
        from evalkit.core.interrupts import interruptible

        public = vars(interruptible(importlib.import_module)("evalkit.api.public"))
        return [name for name in public if name[0].isalpha()]
