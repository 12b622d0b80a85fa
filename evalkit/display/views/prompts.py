"""What differs between the prompts of two variants."""

from typing import Any

from evalkit.analysis.groups import grouped
from evalkit.analysis.sides import Side
from evalkit.display.diff import shared_start, word_diff
from evalkit.display.transcript import clipped, readable
from evalkit.display.views.payload import Payload
from evalkit.runs.run import PROMPT_VERSIONS
from evalkit.store.store import Store

_MOST_PROMPTS = 3
_LETTERS = 12_000


def prompt_diff(store: Store, baseline: Side, candidate: Side) -> list[Payload]:
    """Each part that differs, of the prompts whose texts a run has stored."""
    old, new = _versions(baseline), _versions(candidate)
    if len(old) == len(new) == 1:
        pairs = {"": (*old.values(), *new.values())}
    else:
        pairs = {f"{name}: ": (old[name], new[name]) for name in old if name in new}
    edited = [(prefix, pair) for prefix, pair in pairs.items() if pair[0] != pair[1]]
    parts = []
    for prefix, versions in edited[:_MOST_PROMPTS]:
        before, after = (store.documents.get(PROMPT_VERSIONS, str(one)) for one in versions)
        if before and after:
            parts += [
                _part(prefix + name.replace("_", " "), _text(name, before), _text(name, after))
                for name in before | after
                if name != "name" and _text(name, before) != _text(name, after)
            ]
    return parts


def _versions(side: Side) -> dict[Any, Any]:
    return {key[0]: key[1] for key in grouped(side.cells, ["prompt", "prompt_version"])}


def _text(part: str, prompt: dict[str, Any]) -> str:
    if part != "examples":
        return readable(prompt.get(part))
    examples = prompt.get(part) or ()
    return "\n".join(" → ".join(map(readable, example.values())) for example in examples)


def _part(name: str, old: str, new: str) -> Payload:
    # In a long prompt, begin near the first edit, or cutting it short might show none.
    shared = shared_start(old, new)
    if max(len(old), len(new)) > _LETTERS and (start := shared - _LETTERS // 10) > 0:
        old, new = f"…{old[start:]}", f"…{new[start:]}"
    diff = word_diff(clipped(old, _LETTERS), clipped(new, _LETTERS))
    return {"name": name, "old": {"pieces": diff.old}, "new": {"pieces": diff.new}}
