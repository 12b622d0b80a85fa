"""What an application said and did for one result, put together from its calls to models."""

import threading
from typing import Any

from evalkit.core.message import ChatMessage, Message, to_chat
from evalkit.models.privacy import Privacy
from evalkit.models.providers.provider import Exchange


class Transcript:
    """The tool calls and the conversation in a result's calls. Either is None where unknown."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tool_calls: list[dict[str, Any]] = []
        self._longest: list[Message] = []
        self._held_by_server: dict[str | None, list[Message]] = {}
        self._calls = 0
        self._hides_tools = self._hides_messages = False

    @property
    def tool_calls(self) -> list[dict[str, Any]] | None:
        """Every tool that a model called, in order."""
        return list(self._tool_calls) if self._calls and not self._hides_tools else None

    @property
    def messages(self) -> list[ChatMessage] | None:
        """The longest conversation. An agent's grows, while a guard's or a router's stays short."""
        return None if self._hides_messages else to_chat(self._longest) or None

    def add(self, exchange: Exchange, privacy: Privacy) -> None:
        """Take in a call. What its log may not hold, its result may not either."""
        if exchange.error or exchange.api.request_type == "embeddings":
            return
        request, calls = exchange.request, exchange.tools_used or []
        turns = exchange.api.conversation(request) if privacy.store_text else []
        continued = exchange.api.continues(request)
        with self._lock:
            if earlier := self._held_by_server.get(continued):
                turns = earlier + [turn for turn in turns if not turn.is_system]
            turns.append(exchange.answer)
            for name in filter(None, (continued, exchange.body.get("id"))):
                self._held_by_server[name] = turns
            self._calls += 1
            self._tool_calls += calls
            self._longest = max(turns, self._longest, key=len)
            self._hides_tools |= not privacy.keeps(calls)
            self._hides_messages |= not privacy.keeps(to_chat(turns) if privacy.redact else None)
