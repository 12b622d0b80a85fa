"""Figures as PNG, SVG or PDF, drawn by a browser that has no network."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.core.errors import EvalkitError, InputError
from evalkit.core.loop import run_sync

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
