"""Amazon Bedrock's Converse API, which is only read."""

import re
from urllib.parse import unquote

from evalkit.core.message import Message, read_messages, read_parts
from evalkit.models.prices import Usage, count
from evalkit.models.providers.provider import Exchange, Json, Provider


class Bedrock(Provider):
    """Converse, not streamed."""

    name = "bedrock"
    path = re.compile(r"/model/([^/]+)/converse$")

    def is_request(self, request: Json) -> bool:
        return "messages" in request

    def recognizes(self, request: Json, reply: Json) -> bool:
        return "stopReason" in reply or "inferenceConfig" in request

    def requested_model(self, request: Json, url: str) -> str | None:
        found = self.path.search(url)
        return unquote(found[1]) if found else request.get("modelId")

    def conversation(self, request: Json) -> list[Message]:
        system = tuple(read_parts(request.get("system")))
        return [Message("system", system)] * bool(system) + read_messages(request.get("messages"))

    def cap(self, request: Json) -> tuple[str, int] | None:
        tokens = (request.get("inferenceConfig") or {}).get("maxTokens")
        return ("maxTokens", tokens) if isinstance(tokens, int) else None

    def read_reply(self, exchange: Exchange) -> None:
        body, usage = exchange.body, exchange.body.get("usage") or {}
        content = (body.get("output") or {}).get("message", {}).get("content")
        exchange.answer = Message("assistant", tuple(read_parts(content)))
        exchange.finish(body.get("stopReason"))
        fresh = count(usage.get("inputTokens"))
        cached = count(usage.get("cacheReadInputTokens"))
        written = count(usage.get("cacheWriteInputTokens"))
        exchange.usage = Usage(
            tokens_in=None if fresh is None else fresh + (cached or 0) + (written or 0),
            tokens_out=count(usage.get("outputTokens")),
            tokens_total=count(usage.get("totalTokens")),
            cached=cached,
            cache_write=written,
        ).reconciled()
