"""A plotly Figure that keeps to this machine, and its export as PNG, SVG or PDF."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import plotly.graph_objects as go

from evalkit.core.concurrency import run_sync
from evalkit.core.errors import EvalkitError, InputError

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


FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
DEFAULT_WIDTH, DEFAULT_HEIGHT, DEFAULT_SCALE = 960, 480, 2

# Chromium calls home of its own accord, whatever the page does.
_OFFLINE = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def images(
    figures: Sequence[Mapping[str, Any]],
    format: str = "png",
    width: int | None = None,
    height: int | None = None,
    scale: float | None = None,
) -> list[bytes]:
    """Draw figures, given as dicts, in one browser, whose start takes most of the time.

    Raises:
        EvalkitError: If kaleido or a browser is not installed.
    """
    format = format.lower()
    if format not in FORMATS:
        raise InputError(f"Cannot export a chart as {format!r}. Choose from {', '.join(FORMATS)}.")
    try:
        from choreographer.browsers import Chromium
        from kaleido import Kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError as error:
        raise EvalkitError(
            "Exporting an image needs evalkit's `images` extra: run `pip install kaleido`. "
            "`write_html` works without it."
        ) from error

    class OfflineChromium(Chromium):  # type: ignore[misc]
        def get_cli(self) -> list[str]:
            return [*super().get_cli(), *_OFFLINE]

    def options(layout: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "format": format,
            "width": width or layout.get("width") or DEFAULT_WIDTH,
            "height": height or layout.get("height") or DEFAULT_HEIGHT,
            "scale": scale or (1 if format in ("svg", "pdf") else DEFAULT_SCALE),
        }

    if format in ("jpg", "jpeg"):  # JPEG has no transparency, and would make it black.
        figures = [
            {**each, "layout": {"paper_bgcolor": "white", **each["layout"]}} for each in figures
        ]

    async def draw() -> list[bytes]:
        # By default kaleido loads MathJax from a CDN.
        async with Kaleido(mathjax=False, browser_cls=OfflineChromium) as browser:
            return [await browser.calc_fig(each, opts=options(each["layout"])) for each in figures]

    try:
        return run_sync(draw())
    except ChromeNotFoundError as error:
        raise EvalkitError(
            "Exporting an image needs a Chrome or Chromium browser, and none was found. Install "
            "one (`apt install chromium`, or `plotly_get_chrome`), or set BROWSER_PATH to its "
            "executable. `write_html` works without it."
        ) from error
