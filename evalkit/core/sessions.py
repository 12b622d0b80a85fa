"""The usual names for the id of a conversation, which becomes a log's `session_id`."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

# In lower case and without punctuation, so that `sessionId` and `session.id` are the first.
SESSION_NAMES: tuple[str, ...] = (
    "sessionid",
    "conversationid",
    "threadid",
    "chatid",
    "session",
    "conversation",
)
SESSION_NAMES += ("genaiconversationid", "litellmsessionid", "langfusesessionid")
_ENDS = ("_id", "Id", "ID", ".id", "-id")
# Their usual spellings, for SQL, in which folding every key would be slow.
SESSION_KEYS = (
    *(f"{stem}{end}" for stem in ("session", "conversation", "thread", "chat") for end in _ENDS),
    *("session", "conversation", "gen_ai.conversation.id", "litellm_session_id"),
)


def session_in(fields: Mapping[str, Any]) -> str | None:
    """The id of a conversation in some metadata, or in a request's fields or its `metadata`."""
    found = [
        (_rank(name), str(value))
        for name, value in fields.items()
        if type(value) in (str, int) and _rank(name) is not None and _is_id(name, str(value))
    ]
    if found:
        return min(found)[1]
    within = fields.get("metadata")
    return session_in(within) if isinstance(within, Mapping) else None


def session_keys(names: Iterable[str]) -> list[str]:
    """Those of some keys that name a conversation's id, the likeliest first."""
    ranked = ((_rank(name), name) for name in names)
    return [name for _, name in sorted(pair for pair in ranked if pair[0] is not None)]


def _is_id(name: str, text: str) -> bool:
    # A field `conversation` may hold the conversation itself.
    return bool(text) and (
        name.lower().endswith("id") or bool(re.fullmatch(r"[^\s[{]{1,200}", text))
    )


@functools.lru_cache(maxsize=1024)
def _rank(name: str) -> int | None:
    folded = re.sub(r"[\W_]", "", name.lower())
    return SESSION_NAMES.index(folded) if folded in SESSION_NAMES else None
