"""Evaluate LLM applications from a notebook: `ek.open(path)` is where everything starts."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from evalkit.api.public import *  # noqa: F403
else:
    # Loaded on first use, because pytest imports this package for its plugin in every project.
    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return __dir__()
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in (names := __dir__()):
            from evalkit.core.errors import suggest

            raise AttributeError(f"evalkit has no {name!r}. {suggest(name, names)}")
        globals()[name] = getattr(importlib.import_module("evalkit.api.public"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        from evalkit.core.interrupts import interruptible

        public = vars(interruptible(importlib.import_module)("evalkit.api.public"))
        return [name for name in public if not name.startswith("_")]
