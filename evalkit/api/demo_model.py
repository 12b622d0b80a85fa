"""The bundled recordings as models, so that runs can be tried with no key and no network."""

import json
from typing import Any

from evalkit.api.demo import demo_file
from evalkit.core.errors import NotFoundError, suggest
from evalkit.core.message import as_chat
from evalkit.core.values import to_json
from evalkit.models.model import Model

_NOT_RECORDED = (
    "A demo model only replays the bundled cases under the bundled prompts. For anything else, "
    "use a live model: ek.Model(name, base_url=...)."
)


def demo_model(name: str) -> Model:
    """A model that replays what smollm2-135m or smollm2-360m said to the bundled cases.

    Its answers and token counts are the recorded ones, and its cost is the assumed one. Its
    durations are those of the replay, and say nothing about the model.
    """
    import httpx2
    from openai import AsyncOpenAI

    logs = [json.loads(line) for line in demo_file("logs.jsonl").read_bytes().splitlines()]
    recorded = {to_json(as_chat(log["input"])): log for log in logs if log["model"] == name}
    if not recorded:
        known = sorted({log["model"] for log in logs})
        raise NotFoundError(f"There is no recording of {name!r}. {suggest(name, known)}")

    def replay(request: httpx2.Request) -> httpx2.Response:
        log = recorded.get(to_json(json.loads(request.content).get("messages")))
        if log is None:
            return httpx2.Response(400, json={"error": {"message": _NOT_RECORDED}})
        return httpx2.Response(200, json=_completion(log))

    offline = httpx2.AsyncClient(transport=httpx2.MockTransport(replay), trust_env=False)
    client = AsyncOpenAI(base_url="http://replay.invalid/v1", api_key="none", http_client=offline)
    return Model(name, client=client, provider="replay")


def _completion(log: dict[str, Any]) -> dict[str, Any]:
    usage = {"prompt_tokens": log["tokens_in"], "completion_tokens": log["tokens_out"]}
    return {
        "object": "chat.completion",
        "model": log["model"],
        "choices": [{"index": 0, "message": {"role": "assistant", "content": log["output"]}}],
        "usage": {**usage, "cost": log["cost"]},
    }
