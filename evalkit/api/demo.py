"""The bundled data: real calls to two small local models, on cases that a model wrote."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

from evalkit.api.workspace import Workspace, open
from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.models.prompt import Prompt
from evalkit.runs.run import PROMPT_VERSIONS

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package, and a checkout beside it.
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"


def demo_file(name: str) -> Path:
    """The path of a bundled file: cases.jsonl, prompts.json, logs.jsonl or results.jsonl."""
    files = {file.name: file for file in _DATA.iterdir()}
    if name not in files:
        raise NotFoundError(f"No bundled file is called {name!r}. {suggest(name, sorted(files))}")
    return files[name]


@interruptible
def demo(path: str | os.PathLike[str] | None = None) -> Workspace:
    """A workspace with the bundled logs and results, to try things on.

    The calls are real. Their prices are assumed, and their feedback is generated.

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
