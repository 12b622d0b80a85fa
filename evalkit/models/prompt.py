"""A named prompt, and the messages that it makes of a case."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from evalkit.core.case import Case
from evalkit.core.errors import InputError, suggest
from evalkit.core.files import File
from evalkit.core.message import (
    ChatMessage,
    Link,
    Text,
    as_chat,
    chat_part,
    read_messages,
    split_files,
)
from evalkit.core.values import plain, to_json, to_text
from evalkit.models.model import as_response_format

_NAME = r"[^\W\d]\w*"
_TEMPLATE = re.compile(
    rf"""
    \{{%\s*raw\s*%\}} (?P<raw>.*?) \{{%\s*endraw\s*%\}}
    # A LaTeX command with its arguments. Outside a raw string, Python makes one character of the
    # start of `\boxed` and of `\frac`. And `\n{{input}}` is a line break that was left as text.
    | (?P<latex>
        (?: \\(?![nrt]\{{) | [\x08\x0c] ) (?:b?oxed\ +|[A-Za-z]+\*?) (?:\[[^\]\n]*\])?
        (?: \{{ (?: [^{{}}] | (?<=[A-Za-z^_}}])\{{[^{{}}]*\}} )* \}} )+
    )
    # Jinja's and Mustache's placeholders, and those of Python's that do more than name a field.
    | (?P<foreign>
        \{{\{{[{{-]?\s* (?P<doubled>{_NAME}) \s*(?:[.|\[][^{{}}]*)?-?\}}\}}
        | \{{ (?P<formatted>{_NAME}) (?:![rsa]|\.{_NAME}|\[\w+\]|:[<>^,+\d]*[.,]\d*[a-z%]?)+ \}}
    )
    | \{{ (?P<variable>{_NAME}) \}}
    """,
    re.VERBOSE | re.DOTALL,
)
_WORDING = re.compile(rf"\{{{_NAME}\}}|\n| .*[.?!:]$")
_ANSWER_KEYS = ("expected", "expected_tool_calls")


@dataclass(frozen=True)
class Prompt:
    """A prompt. Only `{identifier}` is filled in, once; every other brace is literal.

    An identifier names the case's `input`, `context`, `goal`, `scenario` or any field of your
    own, or a key of an `input` that is a dict. The expected answer is never available.

    The arguments of a LaTeX command, as in `\\boxed{answer}`, are not filled in. Nor is anything
    between `{% raw %}` and `{% endraw %}`, which is the way to write any literal brace.

    Attributes:
        name: What results call it.
        system: The system message. It replaces that of an input that is a conversation.
        user: The user's message. In a conversation it is applied to the last user turn.
        tools: Tool definitions, as the chat API takes them.
        response_format: As the chat API takes it, or a pydantic class.
        examples: Solved cases, sent as earlier turns. Each has an `output` and the variables
            of `user`.
        skills: Named blocks of instructions, which follow the system message.
    """

    name: str
    system: str | None = None
    user: str = "{input}"
    tools: Sequence[Mapping[str, Any]] | None = None
    response_format: Any = None
    examples: Sequence[Mapping[str, Any]] = ()
    skills: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"A prompt needs a name, not {self.name!r}.")
        texts = (self.system or "", self.user, *self.skills.values())
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"The system, user and skills of prompt {self.name!r} must be text.")
        if not all(isinstance(each, Mapping) and "output" in each for each in self.examples):
            raise InputError(
                f"Each example of prompt {self.name!r} must be a dict such as "
                "{'input': 'Great value.', 'output': 'positive'}."
            )
        is_bare = self.user == "{input}" and not (self.instructions or self.examples or self.params)
        if is_bare and _WORDING.search(self.name):
            raise InputError(
                f"A prompt's first argument is its name, so {self.name!r:.80} would never reach "
                "the model. Write ek.Prompt('a-name', system=..., user='... {input}')."
            )
        # Copies, so that changing the caller's lists cannot change a prompt under its version.
        copies = {
            "tools": plain(self.tools) or None,
            "response_format": plain(as_response_format(self.response_format)),
            "examples": tuple(plain(self.examples)),
            "skills": dict(self.skills),
        }
        for name, value in copies.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return hash((self.name, self.version))

    @functools.cached_property
    def version(self) -> str:
        """A digest of everything but the name."""
        content = to_json({**self.to_dict(), "name": None})
        return hashlib.sha256(content.encode()).hexdigest()[:12]

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """The identifiers that a case must supply."""
        return _variables_in(self.instructions) | _variables_in(self.user)

    @functools.cached_property
    def instructions(self) -> str:
        """The system message followed by the skills, before it is filled in."""
        blocks = [self.system, *(f"## {name}\n{text}" for name, text in self.skills.items())]
        return "\n\n".join(block for block in blocks if block)

    @property
    def params(self) -> dict[str, Any]:
        """The request's fields besides its messages."""
        fields = {"tools": self.tools, "response_format": self.response_format}
        return {name: value for name, value in fields.items() if value is not None}

    def messages(
        self, case: Case | Mapping[str, Any] | None = None, /, **values: Any
    ) -> list[ChatMessage]:
        """The chat messages for a case, or for the values given by name.

        >>> prompt.messages(input="Where is my order?")
        """
        values = _variables(case, values)
        files: list[File | Link] = []
        instructions = self._fill(self.instructions, values, files)
        turns = self._turns(values, files)
        if not (self.instructions or self.examples):
            return turns
        opening = [turn for turn in turns if _is_system(turn)]
        if self.instructions:
            opening = [{"role": "system", "content": instructions}]
        return [*opening, *self._example_turns, *(turn for turn in turns if not _is_system(turn))]

    def check(self, cases: Iterable[Case]) -> None:
        """Raise an InputError unless every case can fill in the prompt.

        >>> prompt.check(ek.read_cases("cases.jsonl"))
        """
        self._example_turns  # noqa: B018
        found = [*_TEMPLATE.finditer(self.instructions), *_TEMPLATE.finditer(self.user)]
        for case in cases:
            values = _variables(case, {})
            for match in found:
                self._check_placeholder(match, values)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        >>> terse = prompt.replace(name="terse", system="Be brief.")
        """
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """The prompt in JSON's own types.

        >>> ek.Prompt.from_dict(prompt.to_dict())
        """
        return {each.name: plain(getattr(self, each.name)) for each in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The prompt that `to_dict` described."""
        return cls(**fields)

    @functools.cached_property
    def _example_turns(self) -> list[ChatMessage]:
        turns = []
        for number, example in enumerate(self.examples, 1):
            values = _variables(example, {"scenario": f"example {number}"})
            turns += [turn for turn in self._turns(values, []) if not _is_system(turn)]
            turns.append({"role": "assistant", "content": to_text(example["output"])})
        return turns

    def _turns(self, values: Mapping[str, Any], files: list[File | Link]) -> list[ChatMessage]:
        """The conversation. The `files` of the instructions join those of the user's last turn."""
        given = values.get("input")
        if self.user == "{input}" and "input" in values and not files:
            return as_chat(given)
        is_conversation = "input" in _variables_in(self.user) and read_messages(given)
        turns: list[ChatMessage] = as_chat(given) if is_conversation else [{"role": "user"}]
        last = next((turn for turn in reversed(turns) if turn["role"] == "user"), {})
        others: list[Any] = []
        if is_conversation:
            given = last.get("content")
            if isinstance(given, list):  # Parts, such as a question and its image.
                others = [part for part in given if "text" not in part]
                given = "\n".join(part["text"] for part in given if "text" in part)
            values = {**values, "input": given}
        text = self._fill(self.user, values, files)
        others += map(chat_part, files)
        is_parts = others or isinstance(last.get("content"), list)
        last["content"] = [chat_part(Text(text)), *others] if is_parts else text
        return turns

    def _fill(self, template: str, values: Mapping[str, Any], files: list[File | Link]) -> str:
        """A template filled in with the text of some values, whose files are added to `files`."""

        def text(match: re.Match[str]) -> str:
            self._check_placeholder(match, values)
            if not match["variable"]:
                return match[0] if match["raw"] is None else match["raw"]
            parts = split_files(values[match["variable"]])
            files.extend(p for p in parts if isinstance(p, File | Link) and p not in files)
            return "\n".join(part.text for part in parts if isinstance(part, Text))

        return _TEMPLATE.sub(text, template)

    def _check_placeholder(self, match: re.Match[str], values: Mapping[str, Any]) -> None:
        name = match["variable"] or match["doubled"] or match["formatted"]
        if name is None or (match["variable"] and name in values):
            return
        uses = f"Prompt {self.name!r} uses {match[0]}"
        as_text = f"To send it as text, write {{% raw %}}{match[0]}{{% endraw %}}."
        if name in _ANSWER_KEYS:
            raise InputError(f"{uses}, which would give the answer away. Take it out. {as_text}")
        if name in values and match["doubled"]:
            raise InputError(
                f"{uses}, which is a placeholder in Jinja but literal braces in Python. To fill "
                f"in the case's {name}, write {{{name}}}, or {{ {{{name}}} }} for braces around "
                f"it. To send the braces and the name, write {{% raw %}}{{{name}}}{{% endraw %}}."
            )
        if name in values:
            raise InputError(
                f"{uses}, but a placeholder is only a name, such as {{{name}}}. Give the cases "
                f"a field with the text that you want. {as_text}"
            )
        if match[0].strip("{}") == name:
            case = f"case {values['scenario']!r}" if "scenario" in values else "the case"
            raise InputError(
                f"{uses}, which {case} does not have. {suggest(name, values)} {as_text}"
            )


@functools.lru_cache(maxsize=256)
def _variables_in(template: str) -> frozenset[str]:
    return frozenset(filter(None, (match["variable"] for match in _TEMPLATE.finditer(template))))


def _is_system(turn: ChatMessage) -> bool:
    return turn["role"] in ("system", "developer")


def _variables(case: Case | Mapping[str, Any] | None, given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(case, Case):
        own = {name: getattr(case, name) for name in ("scenario", "input", "context", "goal")}
        case = {**case.metadata, **{key: value for key, value in own.items() if value is not None}}
    values = {**(case or {}), **given}
    for name in ("input", "metadata"):
        if isinstance(values.get(name), Mapping):
            values = {**values[name], **values}
    for name in _ANSWER_KEYS:
        values.pop(name, None)
    return values
