"""Keeping API keys and authorization headers out of what is stored."""

import re

_NAME = (
    r"(?:[\w.-]*api[-_ ]?key|(?:proxy-|cf-aig-|[\w.]*header\.)?authorization|(?:set-)?cookie"
    r"|access[-_ ]?token|secret[-_ ]?key)"
)
# The quotes are escaped where the JSON sits inside a JSON string.
_ENTRY = rf"""(?i)(["']{_NAME}\\*["']\s*:\s*\[?\\*["'])(?:[^"'\\]|\\[^"\\])+"""
# Each of those names has one of these words, which are found far faster than the pattern is.
_WORDS = ("key", "authorization", "cookie", "access")


def is_secret(name: str) -> bool:
    """Whether a column of this name holds credentials."""
    return re.fullmatch(_NAME, name.strip(), re.IGNORECASE) is not None


def without_secrets(text: str, lowered: str) -> str:
    """SQL for JSON text with the value of every such key blanked, in any object inside it.

    Args:
        text: The column that holds the text.
        lowered: A column that holds it in lower case.
    """
    pattern = _ENTRY.replace("'", "''")
    blanked = f"regexp_replace({text}, '{pattern}', '\\1[removed]', 'g')"
    suspect = " OR ".join(f"contains({lowered}, '{word}')" for word in _WORDS)
    return f"if(contains({text}, '{{') AND ({suspect}), {blanked}, {text})"
