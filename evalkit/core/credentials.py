"""The one rule for what is a credential, which logging, results and imports all apply.

A credential is told by the name that it goes under. Some names leave no doubt, such as `password`.
Others, such as `token` or `search_key`, count only if the value looks like a key too.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlsplit

REMOVED = "[removed]"

# Names are matched in lower case, with their words joined by underscores.
_SURE_WORDS = (
    r"pass(?:word|wd|phrase)s?|(?:db|smtp|admin)_?pass|pwd|secrets?|auth|authorization|authentication|cookies?"
    r"|credentials?|bearer|jwt|connection_?string|access_key_id"
    r"|(?:access|secret|private|subscription|auth|master|virtual|functions)_?key"
    r"|(?:api|access|auth|refresh|session|security|bearer|ad|id)_?token"
)
_HARMLESS_WORDS = (
    r"(?:cache|caching|idempotency|primary|foreign|sort|partition|group|row|object|file|s3|answer"
    r"|public|page|next|stop|eos|bos|pad|unk|special)_(?:key|token)s?"
)
# These say which of several credentials it is, or in what form, as in `api_key_prod`.
_WHICH = (
    r"\d+|value|header|pem|b64|base64|prod|production|staging|dev|test|live|old|new|backup"
    r"|primary|secondary|openai|anthropic|azure|google|gemini"
)
_SURE = re.compile(rf"(?:^|_)(?:{_SURE_WORDS})$|api_?keys?$")
_POSSIBLE = re.compile(
    r"(?:key|token|(?:^|_)(?:sig|pat)|(?:amz|goog|hub|x)_signature)s?$"
    rf"|(?:(?:^|_)(?:{_SURE_WORDS})|api_?key)_?(?:{_WHICH})$"
)
_HARMLESS = re.compile(f"{_HARMLESS_WORDS}$")
_APPROVAL = re.compile(r"(?:^|_)(?:prior|pre|payment|work)_auth(?:orization)?$")
# What `cost_per_token` or `first_token` holds in a CSV file.
_MEASURED = r"\d+\.\d+(?:e[-+]?\d+)?|\d{4}-\d\d-\d\d[Tt][\d:.+Zz-]+"
_KEY_LIKE = re.compile(  # Bytes are stored as Python writes them, b'so'.
    rf"(?!(?:{_MEASURED})$)(b')?(?:(?i:bearer|basic|token) )?[\w.~+/=%:|$!-]{{16,}}(?(1)')",
    re.ASCII,
)
_AUTHORIZATION = re.compile(r"Bearer (?P<name>)(?P<value>[\w.~+/=-]{16,})")
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])")

# Credentials within text: an entry of JSON or of a Python dict, perhaps with its quotes escaped
# once more; a parameter of a URL or of a function; a header's line; a line of YAML; a command's
# option; curl's login; a key that a server quotes; and the password or token before a URL's host.
_IN_TEXT = (
    re.compile(
        r"""["'](?P<name>[\w .-]{1,80})\\*["']\s*:\s*\[?b?\\*(?P<quote>["'])"""
        r"""(?P<value>(?:(?!(?P=quote))[^\\]|\\[^"'\\])+)"""
    ),
    re.compile(
        r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:=| = (?=b?\\*["']))(?!None\b)(?:b?\\*["'])?"""
        r"(?P<value>(?:Basic |Bearer )?[\w.~+/=%!$*-]+)"
    ),
    re.compile(r"^(?P<name>\w+(?:-\w+)+|Authorization|Cookie): ?(?P<value>[^\r\n]+)", re.MULTILINE),
    re.compile(r"^ *(?P<name>\w{1,80}): [\"']?(?P<value>[^\s\"']+)[\"']?$", re.MULTILINE),
    re.compile(r"(?<!\S)--(?P<name>[\w-]{1,80}) (?!-)(?P<value>[\w.~+/=-]{16,})"),
    re.compile(
        r"""\bcurl\b[^|;]{0,2000}?\s(?:-u ?|--user[ =])\\*["']?(?P<name>)"""
        r"""(?:[^\s:"']*:(?=[^\s"'\\]))?(?P<value>[^\s"'\\]+)"""
    ),
    re.compile(
        r"(?i:api[ _-]?key|[ -]token|authorization)(?: provided)?: (?:Basic )?(?P<name>)"
        r"(?=[a-zA-Z]*[\d_-])(?P<value>[\w~+/=-]{16,}(?:\.[\w-]+)*)"
    ),
    re.compile(r'://[^\s/:@"]*:(?P<value>[^\s/@"]+)@(?P<name>)'),
    re.compile(r"https?://(?=[a-zA-Z_-]*\d)(?P<value>[\w-]{20,})@(?P<name>)"),
)

# With these, a bulk import chooses in SQL the few rows that need the rule. Text in lower case,
# plain or JSON, holds a credential only if it has one of HINTS, and if it matches SUSPECT even
# when a 0 takes the place of what matches NOT_SUSPECT.
HINTS = (
    *("key", "token", "auth", "secret", "pass", "pwd", "cookie", "credential", "sig", "jwt"),
    *("bearer", "connection", "@", "curl", "pat"),
)
_SURE_END = (
    re.sub(r"_\??", "[^a-z0-9]*", f"(?:{_SURE_WORDS}|api_keys?)(?:_(?:{_WHICH}))?")
    + "[^a-z0-9]{0,4}"
)
_POSSIBLE_END = "(?:key|token|sig|signature|pat)s?(?: provided)?[^a-z0-9]{0,12}"
SUSPECT = "|".join(
    (
        rf"""{_SURE_END}(?:["':=]|\\u003d)""",
        rf"""{_POSSIBLE_END}(?:[:=,]|\\u003d)[\s\\"']*"""
        r"(?:\[|b\\*'|bearer |basic |token |[\w.~+/=%:|$!\\-]{16})",
        rf"""(?:name|key)[\\"]+\s*:[\s\\"]+[^"]*{_POSSIBLE_END}["]""",
        rf"--[\w-]*(?:{_SURE_END}|{_POSSIBLE_END})[\w.~+/=\\-]{{16}}|/[\w-]{{20,}}@",
        r'bearer [\w.~+/=\\-]{16}|/[^\s/:@"]*:[^\s/@"]+@|curl\b[^|;]*(?:-u|--user)',
    )
)
NOT_SUSPECT = rf'"\w*{_HARMLESS_WORDS}"|: ?"?(?:{_MEASURED})"?[,}}]'
_HINT = re.compile("|".join(HINTS))

# The fields of a request or a reply that hold what was said, or the schema to say it in.
CONTENT = frozenset(
    {
        *("messages", "input", "prompt", "instructions", "system", "contents", "prediction"),
        *("choices", "output", "content", "candidates", "data"),
        *("response_format", "text", "functions", "stop"),
    }
)
_TOOL_DEFINITION = frozenset({"function", "description", "input_schema", "functionDeclarations"})
_SPEAKERS = ("system", "developer", "user", "assistant", "model", "tool")
_SAID = ("content", "parts", "tool_calls")
_SHORTEST_KEY = 8  # Anything shorter is a placeholder such as "none", and a common word.


@functools.lru_cache(maxsize=4096)
def name_is_credential(name: str) -> Literal["surely", "possibly"] | None:
    """What a name alone says. `is_credential` settles "possibly" by the value."""
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    if _SURE.search(words):
        return "possibly" if _APPROVAL.search(words) else "surely"
    return "possibly" if _POSSIBLE.search(words) and not _HARMLESS.search(words) else None


def is_credential(name: str, value: Any) -> bool:
    """Whether a field, a column, a header or a parameter of a URL holds a credential."""
    if isinstance(value, str) and _AUTHORIZATION.fullmatch(value):
        return True
    if (verdict := name_is_credential(name)) is None:
        return False
    if verdict == "possibly":
        values = value if isinstance(value, list | tuple) else [value]
        return any(isinstance(each, str) and _KEY_LIKE.fullmatch(each) for each in values)
    if isinstance(value, str) and value.lower() in ("true", "false", REMOVED):
        return False
    return not (value is None or isinstance(value, bool))


def without_credentials(value: Any) -> Any:
    """Metadata, parameters or headers without their credentials, at any depth.

    An entry of a dict is left out. A credential within a text becomes "[removed]".
    """
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, str):
        return _text_without_credentials(value)
    match value:
        case {"type": "object", "properties": _}:  # A schema only names a field such as "password".
            return value
        case {"role": str(role)} if role in _SPEAKERS and not value.keys().isdisjoint(_SAID):
            rest = without_credentials({k: v for k, v in value.items() if k not in _SAID})
            return {k: rest.get(k, v) for k, v in value.items() if k in _SAID or k in rest}
        case {"name": str(name), "value": held} | {"key": str(name), "value": held} if len(
            value
        ) == 2 or is_credential(name, held):
            hidden = REMOVED if is_credential(name, held) else without_credentials(held)
            return {**value, "value": hidden}
        case Mapping():
            return {
                name: without_credentials(item)
                for name, item in value.items()
                if not is_credential(str(name), item)
            }
        case [*items]:
            return [_pair_without_credential(item) for item in items]
    return value


def body_without_credentials(body: Mapping[str, Any]) -> dict[str, Any]:
    """A request or a reply without headers and credentials. Messages and tools stay as they are."""
    kept = {}
    for name, value in body.items():
        if name in CONTENT and not (name == "data" and isinstance(value, Mapping)):
            kept[name] = value
        elif name == "tools" and isinstance(value, list):
            kept[name] = [_tool_without_credentials(tool) for tool in value]
        elif name not in ("headers", "extra_headers") and not is_credential(name, value):
            kept[name] = without_credentials(value)
    return kept


def public_url(url: str) -> str:
    """A URL without its user, password and query, any of which may be a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def credentials_in(value: Any) -> list[str]:
    """The credentials that a request's headers or fields hold, at any depth."""
    entries = value.items() if isinstance(value, Mapping) else ()
    found = [
        item.rpartition(" ")[2]
        for name, item in entries
        if isinstance(item, str) and (name_is_credential(name) or is_credential(name, item))
    ]
    nested = [item for name, item in entries if name not in CONTENT]
    for item in value if isinstance(value, list) else nested:
        found += credentials_in(item)
    return found


def hide_credentials(text: str, credentials: Iterable[str]) -> str:
    """A text without these credentials, which some servers quote in their errors."""
    for credential in credentials:
        if len(credential) >= _SHORTEST_KEY:
            text = text.replace(credential, "[key]")
    return text


def _pair_without_credential(item: Any) -> Any:
    match item:
        case [str(name), str(held)] if is_credential(name, held):  # Headers as a list of pairs.
            return [name, REMOVED]
    return without_credentials(item)


def _tool_without_credentials(tool: Any) -> Any:
    """A remote tool's address comes with a key. What a function is and takes does not."""
    if not isinstance(tool, Mapping) or tool.get("type") == "function":
        return tool
    settings = without_credentials({k: v for k, v in tool.items() if k != "headers"})
    return {
        name: value if name in _TOOL_DEFINITION else settings[name]
        for name, value in tool.items()
        if name in settings
    }


def _text_without_credentials(text: str) -> str:
    if not _HINT.search(text.casefold()):  # Several times as fast as a search that ignores case.
        return text
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            if (public := without_credentials(held := json.loads(text))) == held:
                return text
            separators = None if '": ' in text else (",", ":")
            return json.dumps(_marked(held, public), ensure_ascii=False, separators=separators)
    for pattern in (_AUTHORIZATION, *_IN_TEXT):
        text = pattern.sub(_blank, text)
    return text


def _marked(given: Any, public: Any) -> Any:
    """A value without its credentials, with "[removed]" for each entry that was left out."""
    if isinstance(given, dict) and isinstance(public, dict):
        return {name: _marked(item, public.get(name, REMOVED)) for name, item in given.items()}
    if isinstance(given, list) and isinstance(public, list):
        return list(map(_marked, given, public))
    return public


def _blank(found: re.Match[str]) -> str:
    if found["name"] and not is_credential(found["name"], found["value"]):
        return found[0]
    start, end = (at - found.start() for at in found.span("value"))
    return found[0][:start] + REMOVED + found[0][end:]
