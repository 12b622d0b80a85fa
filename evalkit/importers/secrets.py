"""SQL that keeps API keys and authorization headers out of what is stored."""

from evalkit.models.secrets import SECRET_NAME
from evalkit.store.sql import literal

# The quotes are escaped where the JSON sits inside a JSON string.
_ENTRY = rf"""(?i)(["']{SECRET_NAME}\\*["']\s*:\s*\[?\\*["'])(?:[^"'\\]|\\[^"\\])+"""
# Google takes its key in the URL, which HTTP libraries then quote in their errors.
_IN_URL = rf"(?i)([?&](?:key|{SECRET_NAME})=)[\w.%-]{{20,}}"
# Each such name has one of these words, which are found far faster than the patterns are.
WORDS = ("key", "authorization", "cookie", "token", "secret", "credentials")


def without_secrets(text: str, lowered: str) -> str:
    """SQL for text with every credential blanked that it holds in a JSON object or in a URL.

    Args:
        text: The column that holds the text.
        lowered: A column that holds it in lower case.
    """
    suspect = " OR ".join(f"contains({lowered}, '{word}')" for word in WORDS)
    return f"if({suspect}, {_blanked(_blanked(text, _ENTRY), _IN_URL)}, {text})"


def _blanked(text: str, pattern: str) -> str:
    return f"regexp_replace({text}, {literal(pattern)}, '\\1[removed]', 'g')"
