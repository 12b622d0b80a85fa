"""The explorer as a notebook widget, with a picture of itself for when there is no kernel."""

import base64
import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import anywidget
import traitlets
from IPython.display import display
from plotly.offline import get_plotlyjs

from evalkit.display import web
from evalkit.display.views.router import Router

D = TypeVar("D")

_NOTE = "This is what the explorer showed. Run the cell to use it."
# A widget without its kernel is an error message, and JupyterLab prefers that to any other form of
# the same output. So the picture is an output of its own, and hides the one before it if that is
# not alive. A live explorer hides the picture.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .ek-picture):not(:has([data-live]))"
    "{display:none}"
)


class Explorer(anywidget.AnyWidget, Generic[D]):
    """An interactive view of a workspace, a dataset or a comparison."""

    _esm = f"{web.script('widget')}\nexport default $widget;"
    _css = web.style()
    _token = traitlets.Unicode().tag(sync=True)

    def __init__(self, router: Router) -> None:
        super().__init__(_token=os.urandom(8).hex())
        self._router = router
        self._pictures: list[Any] = []
        self.on_msg(self._reply)

    @property
    def dataset(self) -> D:
        """The rows that are selected on screen, as a dataset.

        >>> explorer.dataset.evaluate([ek.MaxLength(200)])
        """
        return cast(D, self._router.scope.as_dataset(self._router.selection()))

    @property
    def code(self) -> str:
        """Python that reproduces the view on screen, given `ek` and a workspace called `ws`.

        >>> print(explorer.code)
        """
        return self._router.code()

    def __repr__(self) -> str:
        return "<evalkit explorer: run this cell in a notebook to use it>"

    def _ipython_display_(self) -> None:
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data | {"text/plain": ""}, metadata=metadata, raw=True)
        self._pictures.append(display(self._picture(None), raw=True, display_id=True))

    def _picture(self, png: str | None) -> dict[str, str]:
        card = self._router.card()
        card, image = dataclasses.replace(card, notes=[*card.notes, _NOTE]), ""
        shown = card
        if png:
            shown = dataclasses.replace(card, table=None, facts={}, notes=[_NOTE])
            source = base64.b64encode(base64.b64decode(png)).decode()  # So it can be nothing else.
            image = f'<img alt="The explorer" src="data:image/png;base64,{source}">'
        content = f"<style>{_HIDE_DEAD_WIDGET}</style>{shown.html()}{image}"
        markup = f'<div class="ek-picture ek-picture-{self._token}">{content}</div>'
        return {"text/html": markup, "text/plain": card.text()}

    def _reply(self, widget: object, request: Mapping[str, Any], buffers: object) -> None:
        if request["action"] == "plotly":
            # As a message, not as widget state, so that its 5 MB are never saved in a notebook.
            self.send({"id": request["id"]}, [get_plotlyjs().encode()])
        elif request["action"] == "picture":
            for output in filter(None, self._pictures):
                output.update(self._picture(request["png"]), raw=True)
            self.send({"id": request["id"]})
        else:
            self.send(self._router.answer(request))
