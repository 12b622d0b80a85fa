"""The named things of a workspace, as dicts that read the disk and show themselves as tables."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import pandas as pd

from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.core.stamps import now
from evalkit.display.cards import Card, Displayable
from evalkit.models.prompt import Prompt
from evalkit.store.store import Store

T = TypeVar("T")

_ABOUT = ("optimization", "verdict", "model")


@interruptible
class Named(Displayable, Mapping[str, T]):
    """The documents of one kind. `del` removes one."""

    _kind: ClassVar[str]
    _noun: ClassVar[str]
    _columns: ClassVar[tuple[str, ...]]
    _how_to_add: ClassVar[str]

    def __init__(self, store: Store) -> None:
        self._store = store

    @abstractmethod
    def _open(self, name: str, document: dict[str, Any]) -> T:
        """The thing that a document stands for."""

    @abstractmethod
    def _describe(self, item: T) -> tuple[Any, ...]:
        """Its values for `_columns`."""

    def _delete(self, name: str) -> None:
        self._store.documents.delete(self._kind, name)

    def __getitem__(self, name: str) -> T:
        if (document := self._store.documents.get(self._kind, name)) is None:
            raise NotFoundError(f"There is no {self._noun} {name!r}. {suggest(str(name), self)}")
        return self._open(name, document)

    def __delitem__(self, name: str) -> None:
        self[name]
        self._delete(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.documents.all(self._kind))

    def __len__(self) -> int:
        return len(self._store.documents.all(self._kind))

    def df(self) -> pd.DataFrame:
        """A row for each, in order of name.

        >>> ws.datasets.df()
        """
        rows = [(name, *self._describe(item)) for name, item in self.items()]
        return pd.DataFrame(rows, columns=["name", *self._columns])

    def _card(self) -> Card:
        table = self.df()
        hints = [f"There are none yet. {self._how_to_add}"] if table.empty else []
        return Card(self._kind.capitalize(), table, sentences=hints)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


@interruptible
class SavedPrompts(Named[Prompt]):
    """`ws.prompts[name]` is the newest version of a prompt."""

    _kind = "prompts"
    _noun = "prompt"
    _columns = ("prompt_version", "system", "user")
    _how_to_add = "Add one with ws.prompts.save(prompt), or promote() an optimization's winner."

    def save(
        self,
        prompt: Prompt,
        *,
        optimization: str | None = None,
        verdict: str | None = None,
        model: str | None = None,
    ) -> Prompt:
        """Make a prompt the newest version of its name, unless it already is.

        >>> ws.prompts.save(ek.Prompt("triage", system="Name the team."))

        Args:
            prompt: The prompt. Saving an older version again rolls back to it.
            optimization: The optimization that it came from.
            verdict: What that optimization's test said of it.
            model: The model that it is meant for.
        """
        if not isinstance(prompt, Prompt):
            raise InputError(f"save() takes an ek.Prompt('name', system=...), not {prompt!r:.80}.")
        about = {"optimization": optimization, "verdict": verdict, "model": model}
        documents = self._store.documents
        with self._store.writing(exclusive=True):
            versions = (documents.get(self._kind, prompt.name) or {"versions": []})["versions"]
            is_newest = versions and Prompt.from_dict(versions[-1]["prompt"]) == prompt
            if not (is_newest and model in (None, versions[-1]["model"])):
                versions.append({"prompt": prompt.to_dict(), "saved_at": now(), **about})
                documents.put(self._kind, prompt.name, {"versions": versions})
        return prompt

    def versions(self, name: str) -> pd.DataFrame:
        """A row for each version of a prompt, the oldest first.

        >>> ws.prompts.versions("triage")
        """
        return pd.DataFrame(
            {
                "version": number,
                "prompt_version": Prompt.from_dict(saved["prompt"]).version,
                "saved_at": pd.Timestamp(saved["saved_at"]),
                **{key: saved[key] for key in _ABOUT},
            }
            for number, saved in enumerate(self._versions(name), 1)
        )

    def version(self, name: str, number: int) -> Prompt:
        """One version of a prompt. They are numbered from 1.

        >>> ws.prompts.version("triage", 1)
        """
        versions = self._versions(name)
        if number not in range(1, len(versions) + 1):
            raise NotFoundError(
                f"The prompt {name!r} has no version {number!r}. Its newest is {len(versions)}."
            )
        return Prompt.from_dict(versions[int(number) - 1]["prompt"])

    def _versions(self, name: str) -> list[dict[str, Any]]:
        self[name]
        return list((self._store.documents.get(self._kind, name) or {})["versions"])

    def _open(self, name: str, document: dict[str, Any]) -> Prompt:
        return Prompt.from_dict(document["versions"][-1]["prompt"])

    def _describe(self, item: Prompt) -> tuple[Any, ...]:
        return item.version, item.system, item.user
