"""One prompt or several as named pieces of text, which is how they are rewritten and compared."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from evalkit.core.values import to_json, to_text
from evalkit.models.prompt import Prompt

TEXT_KINDS = ("system", "user", "tools", "skills")
KINDS = (*TEXT_KINDS, "examples", "model")

Edit = frozenset[tuple[tuple[str, str], int]]
# What a search improves: a prompt, or those of a target's stages by name.
Tuned = Prompt | dict[str, Prompt]


def by_prefix(tuned: Tuned) -> dict[str, Prompt]:
    """Each prompt by what the names of its parts start with: nothing, or its stage and a slash."""
    if isinstance(tuned, Prompt):
        return {"": tuned}
    return {f"{stage}/": prompt for stage, prompt in tuned.items()}


def version(tuned: Tuned) -> str:
    """Equal for prompts that say the same."""
    return " ".join(prefix + prompt.version for prefix, prompt in by_prefix(tuned).items())


def dump_prompts(tuned: Tuned) -> dict[str, Any]:
    """One prompt or several in JSON's own types."""
    if isinstance(tuned, Prompt):
        return tuned.to_dict()
    return {"stages": {stage: prompt.to_dict() for stage, prompt in tuned.items()}}


def load_prompts(dumped: Mapping[str, Any]) -> Tuned:
    """What `dump_prompts` described."""
    if "stages" not in dumped:
        return Prompt.from_dict(dumped)
    return {stage: Prompt.from_dict(prompt) for stage, prompt in dumped["stages"].items()}


def texts(prompt: Tuned) -> dict[str, str]:
    """The parts: `system`, `user`, `skills.NAME`, `tools.NAME` and `tools.NAME.PARAMETER`."""
    if not isinstance(prompt, Prompt):
        prompts = by_prefix(prompt).items()
        return {at + name: text for at, one in prompts for name, text in texts(one).items()}
    found = {"system": prompt.system or "", "user": prompt.user}
    found |= {f"skills.{name}": text for name, text in prompt.skills.items()}
    return found | {name: node.get("description") or "" for name, node in _described(prompt.tools)}


def kind_of(part: str) -> str:
    """The entry of `tune` that a part belongs to."""
    return part.partition(".")[0].rpartition("/")[2]


def reworded(tuned: Tuned, changes: Mapping[str, str]) -> Tuned:
    """The prompts with new texts for some parts. A skill is added by naming it, or emptied out."""
    if isinstance(tuned, Prompt):
        return _reworded(tuned, changes)
    own: dict[str, dict[str, str]] = {stage: {} for stage in tuned}
    for name, text in changes.items():
        stage, _, part = name.partition("/")
        own[stage][part] = text
    return tuned | {stage: _reworded(tuned[stage], new) for stage, new in own.items() if new}


def _reworded(prompt: Prompt, changes: Mapping[str, str]) -> Prompt:
    tools = prompt.to_dict()["tools"]
    for name, node in _described(tools):
        if name in changes and changes[name] != node.get("description", ""):
            node["description"] = changes[name]
    skills = {
        name.removeprefix("skills."): text
        for name, text in (texts(prompt) | dict(changes)).items()
        if kind_of(name) == "skills" and (text or name not in changes)
    }
    system = changes.get("system", prompt.system) or None
    return prompt.replace(
        system=system, user=changes.get("user", prompt.user), tools=tools, skills=skills
    )


def objection(parent: Tuned, child: Tuned, tune: Collection[str]) -> str | None:
    """Why a proposal may not be tried, if it changes what must stay."""
    pairs = zip(by_prefix(parent).values(), by_prefix(child).values(), strict=True)
    return next(filter(None, (_objection(old, new, tune) for old, new in pairs)), None)


def _objection(parent: Prompt, child: Prompt, tune: Collection[str]) -> str | None:
    before, after = parent.to_dict(), child.to_dict()
    for name in before:
        if name not in ("name", *tune) and (before[name] or None) != (after[name] or None):
            return f"It changes `{name}`, which is not in tune=."
    if _bare_tools(parent) != _bare_tools(child):
        return "It changes the tools' names or types. Only their descriptions may change."
    templates = [Prompt("user", user=prompt.user).variables for prompt in (parent, child)]
    if changed := (templates[0] ^ templates[1]) | (parent.variables ^ child.variables):
        return f"It adds or drops the variable {{{min(changed)}}}. The variables must stay."
    return None


def contents(tuned: Tuned, model: str | None) -> dict[str, str]:
    """All that a search can change, as text."""
    examples = {
        f"{prefix}examples": "\n".join(map(_example_line, prompt.examples))
        for prefix, prompt in by_prefix(tuned).items()
    }
    return texts(tuned) | examples | {"model": model or ""}


def changed_parts(
    before: Mapping[str, str], after: Mapping[str, str]
) -> dict[str, tuple[str, str]]:
    """The old and new text of each part that differs between two `contents`."""
    pairs = {name: (before.get(name, ""), after.get(name, "")) for name in {**before, **after}}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def unified_diff(changes: Mapping[str, tuple[str, str]]) -> str:
    """Changed parts as a patch."""
    patches = (
        difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, lineterm="", n=1)
        for name, (old, new) in changes.items()
    )
    return "\n".join(line for patch in patches for line in patch)


def edit_of(changes: Mapping[str, tuple[str, str]]) -> Edit:
    """The words that were added and removed: equal for one edit, whichever prompt it is made to."""
    words: Counter[tuple[str, str]] = Counter()
    for name, (old, new) in changes.items():
        words.update((name, word) for word in new.split())
        words.subtract((name, word) for word in old.split())
    return frozenset((word, count) for word, count in words.items() if count)


def _example_line(example: Mapping[str, Any]) -> str:
    given = {name: value for name, value in example.items() if name != "output"}
    shown = given["input"] if given.keys() == {"input"} else given
    return " ".join(f"{to_text(shown)} → {to_text(example['output'])}".split())


def _bare_tools(prompt: Prompt) -> str:
    if not prompt.tools:
        return ""
    tools = prompt.to_dict()["tools"]
    for _, node in _described(tools):
        node.pop("description", None)
    return to_json(tools, sort_keys=True)


def _described(tools: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each function and parameter, as the dict that holds its description."""
    for tool in tools or ():
        function = tool.get("function") or tool.get("custom") or tool
        if "name" in function:
            yield f"tools.{function['name']}", function
            yield from _parameters(f"tools.{function['name']}", function.get("parameters"))


def _parameters(path: str, schema: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(schema, dict):
        return
    for name, node in schema.get("properties", {}).items():
        if isinstance(node, dict):
            yield f"{path}.{name}", node
            yield from _parameters(f"{path}.{name}", node)
    for name, node in schema.get("$defs", {}).items():
        yield from _parameters(f"{path}.{name}", node)
    for node in (schema.get("items"), *schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _parameters(path, node)
