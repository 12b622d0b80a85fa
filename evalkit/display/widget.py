"""The explorer as a notebook widget."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import anywidget
import traitlets
from plotly.offline import get_plotlyjs

from evalkit.display.views.session import Session

D = TypeVar("D")

_STATIC = Path(__file__).with_name("web")
_STYLES = ("frame.css", "controls.css", "table.css", "conversation.css", "views.css")


class Explorer(anywidget.AnyWidget, Generic[D]):
    """An interactive view of a workspace, a dataset or a comparison."""

    _esm = (_STATIC / "loader.js").read_text("utf-8")
    _css = "\n".join((_STATIC / name).read_text("utf-8") for name in _STYLES)
    _modules = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session) -> None:
        super().__init__(_modules={p.name: p.read_text("utf-8") for p in _STATIC.glob("*.js")})
        self._session = session
        self.on_msg(self._reply)

    @property
    def dataset(self) -> D:
        """The rows that are selected on screen, as a dataset."""
        return cast(D, self._session.scope.as_dataset(self._session.selection()))

    @property
    def code(self) -> str:
        """Python that reproduces the view on screen, given `ek` and a workspace called `ws`."""
        return self._session.code()

    def __repr__(self) -> str:
        return "<evalkit explorer: run this cell in a notebook to use it>"

    def _reply(self, widget: object, request: Mapping[str, Any], buffers: object) -> None:
        if request["action"] == "plotly":
            # As a message, not as widget state, so that its 5 MB are never saved in a notebook.
            self.send({"id": request["id"]}, [get_plotlyjs().encode()])
        else:
            self.send(self._session.answer(request))
