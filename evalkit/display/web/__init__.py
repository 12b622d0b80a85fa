"""The components that the widget, the server and the report share, and the page around them."""

import base64
import functools
import hashlib
import html
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

_STYLES = (
    "frame.css",
    "controls.css",
    "table.css",
    "detail.css",
    "views.css",
    "topics.css",
    "labels.css",
)
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async )?function|const) (\w+)", re.MULTILINE)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def style() -> str:
    """The components' CSS."""
    return "\n".join(map(_read, _STYLES))


@functools.cache
def script(host: str) -> str:
    """A host's module and those that it imports as one script, which needs no build step.

    Each module's exports are in a constant named after it, such as `$widget`.
    """
    linked: dict[str, str] = {}

    def link(name: str) -> None:
        source = _read(f"{name}.js")
        for _, imported in _IMPORT.findall(source):
            if imported not in linked:
                link(imported)
        exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
        source = _EXPORT.sub(r"\1 \2", _IMPORT.sub(r"const \1 = $\2;", source))
        linked[name] = f"const ${name} = (() => {{\n{source}\nreturn {{ {exports} }};\n}})();"

    link(host)
    return "\n".join(['"use strict";', *linked.values()])


def script_json(value: Any) -> str:
    """Compact JSON that is safe inside a script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def page(title: str, body: str, scripts: Sequence[str], *, served: bool = False) -> str:
    """A whole page. It runs no script but these, and can send nothing to another machine.

    Args:
        title: Its title, as text.
        body: Its markup, with a `main` element for the views.
        scripts: The source of each.
        served: Whether it may ask its own server for data and scripts.
    """
    digests = (base64.b64encode(hashlib.sha256(one.encode()).digest()) for one in scripts)
    allowed = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    own, asks = ("'self'", "'self'") if served else ("", "'none'")
    policy = (
        f"default-src 'none'; script-src {allowed} {own}; connect-src {asks}; "
        "style-src 'unsafe-inline'; img-src data: blob:; media-src data:; frame-src blob:; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="same-origin">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{html.escape(title)}</title>
<style>{style()}{_read("page.css")}</style>
</head>
<body class="ex-page">
{body}
{"".join(f"<script>{one}</script>" for one in scripts)}
</body>
</html>
"""
