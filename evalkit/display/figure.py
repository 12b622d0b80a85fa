"""A plotly Figure that keeps to this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import plotly.graph_objects as go

from evalkit.display.images import images

CONFIG: dict[str, Any] = {
    "showSendToCloud": False,
    "displaylogo": False,
    "typesetMath": False,
    "responsive": True,
    "modeBarButtonsToRemove": ["select2d", "lasso2d", "zoomIn2d", "zoomOut2d", "autoScale2d"],
}


class Figure(go.Figure):  # type: ignore[misc]
    """A plotly Figure with two other defaults.

    It has no button that uploads the chart to plotly's cloud, and it exports images without
    fetching anything. Plotly keeps both settings outside the figure, hence the subclass.
    """

    def show(self, *args: Any, **options: Any) -> None:
        """Show the figure, as `plotly.io.show` does."""
        super().show(*args, **_configured(options))

    def to_html(self, config: Mapping[str, Any] | None = None, *args: Any, **options: Any) -> str:
        """The figure as HTML, as `plotly.io.to_html` gives it."""
        return str(super().to_html({**CONFIG, **(config or {})}, *args, **options))

    def write_html(
        self, file: Any, config: Mapping[str, Any] | None = None, *args: Any, **options: Any
    ) -> None:
        """Write a page that works offline, as `plotly.io.write_html` does."""
        super().write_html(file, {**CONFIG, **(config or {})}, *args, **options)

    def to_image(
        self,
        format: str | None = None,
        width: int | None = None,
        height: int | None = None,
        scale: float | None = None,
        validate: bool = True,
    ) -> bytes:
        """The figure as PNG (the default), SVG, PDF, JPEG or WebP. Needs the `images` extra."""
        return images([self.to_dict()], format or "png", width, height, scale)[0]

    def write_image(
        self,
        file: str | Path | IO[bytes],
        format: str | None = None,
        scale: float | None = None,
        width: int | None = None,
        height: int | None = None,
        validate: bool = True,
    ) -> None:
        """Write an image, in the format that the file's name ends with."""
        if isinstance(file, str | Path):
            path = Path(file)
            path.write_bytes(self.to_image(format or path.suffix[1:], width, height, scale))
        else:
            file.write(self.to_image(format, width, height, scale))

    def _ipython_display_(self) -> None:
        import plotly.io

        if plotly.io.renderers.render_on_display and plotly.io.renderers.default:
            self.show()
        else:
            super()._ipython_display_()

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> Any:
        return super()._repr_mimebundle_(*args, **_configured(options))

    def _repr_html_(self) -> str:
        # Plotly's own falls back on a script from its CDN.
        return self._repr_mimebundle_().get("text/html") or self.to_html(full_html=False)


def _configured(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, "config": CONFIG | (options.get("config") or {})}
