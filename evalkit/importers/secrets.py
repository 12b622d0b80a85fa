"""Keeping API keys and authorization headers out of what is stored."""

import re

_NAME = (
    r"(?:[\w.-]*api[-_ ]?key|(?:proxy-|cf-aig-|[\w.]*header\.)?authorization|(?:set-)?cookie"
    r"|access[-_ ]?token|secret[-_ ]?key)"
)
# The quotes are escaped where the JSON sits inside a JSON string.
_ENTRY = rf"""(?i)(["']{_NAME}\\*["']\s*:\s*\[?\\*["'])(?:[^"'\\]|\\[^"\\])+"""


def is_secret(name: str) -> bool:
    """Whether a column of this name holds credentials."""
    return re.fullmatch(_NAME, name.strip(), re.IGNORECASE) is not None


def without_secrets(text: str) -> str:
    """SQL for JSON text with the value of every such key blanked, in any object inside it."""
    pattern = _ENTRY.replace("'", "''")
    blanked = f"regexp_replace({text}, '{pattern}', '\\1[removed]', 'g')"
    return f"if(contains({text}, '{{'), {blanked}, {text})"
