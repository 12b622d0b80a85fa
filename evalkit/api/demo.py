"""The bundled data: real calls to two small local models, on cases that a model wrote."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from evalkit.api.workspace import Workspace, open
from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.core.message import as_chat
from evalkit.core.values import to_json
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.runs.run import PROMPT_VERSIONS

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package, and a checkout beside it.
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"


def demo_file(name: str) -> Path:
    """The path of a bundled file: cases.jsonl, prompts.json, logs.jsonl or results.jsonl.

    >>> cases = ek.read_cases(ek.demo_file("cases.jsonl"))
    """
    files = {file.name: file for file in _DATA.iterdir()}
    if name not in files:
        raise NotFoundError(f"No bundled file is called {name!r}. {suggest(name, sorted(files))}")
    return files[name]


@interruptible
def demo(path: str | os.PathLike[str] | None = None) -> Workspace:
    """A workspace with the bundled logs and results, to try things on.

    The calls are real. Their prices are assumed, and their feedback is generated.

    >>> ws = ek.demo()

    Args:
        path: Where to keep it. By default, a temporary folder that goes when Python exits.

    Raises:
        InputError: If `path` is a workspace of your own, whose numbers these rows would change.
    """
    if path is None:
        temporary = tempfile.mkdtemp(prefix="evalkit-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        path = Path(temporary, "demo")
    ws = open(path)
    if _holds_only_other_rows(ws):
        raise InputError(
            f"The workspace at {ws.path} holds rows of your own, and the demo's would be counted "
            "with them. Give the demo another folder."
        )
    ws.import_logs(demo_file("logs.jsonl"))
    ws.import_results(demo_file("results.jsonl"), metrics=["exact_match", "right_label"])
    for fields in json.loads(demo_file("prompts.json").read_bytes()):
        prompt = Prompt(**fields)  # Kept as a run keeps them, so that their texts can be compared.
        ws._store.documents.put(PROMPT_VERSIONS, prompt.version, prompt.to_dict())
    return ws


def _holds_only_other_rows(ws: Workspace) -> bool:
    first_log = json.loads(demo_file("logs.jsonl").read_bytes().splitlines()[0])
    return bool(len(ws.logs) or len(ws.history)) and not len(ws.logs.where(id=first_log["id"]))


_NOT_RECORDED = (
    "A demo model only replays the bundled cases under the bundled prompts. For anything else, "
    "use a live model: ek.Model(name, base_url=...)."
)


def demo_model(name: str) -> Model:
    """A model that replays what smollm2-135m or smollm2-360m said to the bundled cases.

    Its answers and token counts are the recorded ones, and its cost is the assumed one. Its
    durations are those of the replay, and say nothing about the model.

    >>> build.run(cases, models=[ek.demo_model("smollm2-360m")], prompts=[prompt])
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
